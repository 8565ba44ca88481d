//! The pieces of an expansion that both attributes share.

use proc_macro2::{Delimiter, Group, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Ident, PatType, Type};

use crate::arguments::Arguments;
use crate::item::{Function, borrowed_type, is_attempt};
use crate::options::{Fingerprint, Key, OnCrash, Options, Scope};

/// A name that the user's code can neither see nor shadow.
pub(crate) fn local(name: &str) -> Ident {
    Ident::new(&format!("__idem_{name}"), Span::mixed_site())
}

/// What an attribute does where its options are silent.
pub(crate) struct Defaults {
    pub(crate) scope: TokenStream,
    pub(crate) fingerprint: TokenStream,
}

impl Options {
    /// The path to the support code.
    pub(crate) fn private(&self) -> TokenStream {
        let runtime = &self.runtime;
        quote!(#runtime::__private)
    }

    /// Whether the library supplies `argument`, which then leaves the signature.
    pub(crate) fn supplies(&self, argument: &PatType) -> bool {
        is_attempt(&argument.ty) || self.is_transaction(argument)
    }

    /// The runtime's `Options`. Each expression is evaluated here, once.
    pub(crate) fn evaluate(&self, function: &Function, defaults: Defaults) -> TokenStream {
        let private = self.private();
        let value = |expr| {
            let borrowed = borrow(expr);
            quote!(#private::value(#borrowed))
        };
        let some = |value: Option<TokenStream>| {
            value.map_or(quote!(#private::None), |value| quote!(#private::Some(#value)))
        };
        let key = match &self.key {
            Some(Key::Value(expr)) => call(quote!(Value), value(expr)),
            _ => call(quote!(header), self.key_header()),
        };
        let scope = match &self.scope {
            None => defaults.scope,
            Some(Scope::Credentials(_)) => quote!(#private::Ok(#private::Scope::Credentials)),
            Some(Scope::Global(_)) => quote!(#private::Ok(#private::Scope::Global)),
            Some(Scope::Value(expr)) => {
                value(expr).into_iter().chain(quote!(.map(#private::Scope::Value))).collect()
            }
        };
        let fingerprint = match &self.fingerprint {
            None => defaults.fingerprint,
            Some(Fingerprint::None(_)) => quote!(None),
            Some(Fingerprint::Value(expr)) => {
                call(quote!(Value), call(quote!(#private::json), borrow(expr)))
            }
        };
        let lock = some(self.lock.as_ref().map(value));
        let name = some(self.name.as_ref().map(ToTokens::to_token_stream));
        let store =
            self.store.as_ref().map_or(quote!(None), |store| call(quote!(store), borrow(store)));
        let connection = function.arguments().find(|argument| self.is_transaction(argument));
        let transaction = connection
            .and_then(|argument| borrowed_type(&argument.ty))
            .map_or(quote!(None), |ty| quote!(transaction::<#ty, _>()));

        let is_token = self.token.is_some();
        let optional = self.optional;
        let note = some(self.note.as_ref().map(value));
        let replays = self.replays;
        let takes_attempt = function.arguments().any(|argument| is_attempt(&argument.ty));
        let duration = |millis: u64| quote!(#private::Duration::from_millis(#millis));
        let [ttl, mut wait, lease] =
            [(self.ttl, quote!(ttl)), (self.wait, quote!(wait)), (self.lease, quote!(lease))].map(
                |(millis, name)| millis.map_or(quote!(#private::Policy::DEFAULT.#name), duration),
            );
        // A duplicate is accepted as soon as the original would have been.
        if let Some(after) = self.accept_after.filter(|_| self.lock.is_none()).map(duration) {
            wait = quote!(#private::min(#wait, #after));
        }
        let on_crash = match self.on_crash {
            None | Some(OnCrash::Refuse) => quote!(Refuse),
            _ => quote!(TakeOver),
        };
        quote! {
            #private::Options {
                key: #private::Key::#key,
                is_token: #is_token,
                scope: #scope,
                fingerprint: #private::Fingerprint::#fingerprint,
                lock: #lock,
                note: #note,
                optional: #optional,
                replays: #replays,
                takes_attempt: #takes_attempt,
                name: #name,
                store: #private::#store,
                transaction: #private::#transaction,
                policy: #private::Policy { ttl: #ttl, wait: #wait, lease: #lease, on_crash: #private::OnCrash::#on_crash },
            }
        }
    }

    /// The future that uses the `Grant`. It binds the supplied arguments, asks `recover` about an
    /// interrupted attempt, and then does `run`. `done` makes an answer from the recovered `result`,
    /// and `unknown` is the answer when there is none.
    pub(crate) fn with_grant(
        &self,
        function: &Function,
        arguments: &Arguments,
        run: &TokenStream,
        done: &TokenStream,
        unknown: &TokenStream,
    ) -> TokenStream {
        let runtime = &self.runtime;
        let private = self.private();
        let [grant, result] = ["grant", "result"].map(local);
        let mut bound = TokenStream::new();
        for (index, argument) in
            function.arguments().filter(|argument| self.supplies(argument)).enumerate()
        {
            let PatType { attrs, pat, ty, .. } = argument;
            let value = local(&format!("supplied{index}"));
            bound.extend(match borrowed_type(ty) {
                None => quote! {
                    let #private::Some(#value) = #grant.attempt() else { return #unknown };
                    #(#attrs)* let #pat: #ty = #value;
                },
                Some(connection) => quote! {
                    let #private::Some(mut #value) = #grant.connection::<#connection>() else { return #unknown };
                    #(#attrs)* let #pat: &mut #connection = &mut #value;
                },
            });
        }
        if let Some(recovery) = self.recovery() {
            let unpack = arguments.unpack();
            let pack = arguments.pack();
            let recovery = quote_spanned!(inside(recovery)=> (#recovery).await);
            bound.extend(quote! {
                #unpack
                if #grant.follows_crash() {
                    match #recovery {
                        #runtime::Recovery::Done(#result) => return #done,
                        #runtime::Recovery::Run => {}
                        _ => return #unknown,
                    }
                }
                #pack
            });
        }
        quote!(async move { #bound #run })
    }

    /// The body as an async block, whose return type is pinned before `?` and coercions need it.
    pub(crate) fn block(&self, function: &Function, arguments: &Arguments) -> TokenStream {
        let private = self.private();
        let never = local("never");
        let unpack = arguments.unpack_for_body();
        let mut body = function.body.clone();
        body.set_span(inside(&body));
        // `async_trait` has already made the body a boxed future.
        if function.is_under_async_trait() {
            return quote!({ #unpack #body });
        }
        let output = inferred(function.output());
        quote! {
            async move {
                #unpack
                if let #private::Some(#never) = #private::None::<#output> {
                    return #never;
                }
                #body
            }
        }
    }
}

fn call(function: TokenStream, argument: impl ToTokens) -> TokenStream {
    quote!(#function(#argument))
}

/// Points errors at `tokens`, while lints still know the code for a macro's.
pub(crate) fn inside(tokens: &impl ToTokens) -> Span {
    Span::mixed_site().located_at(tokens.span())
}

/// `&(expr)`. A tuple borrows each of its members, which would otherwise be moved into it.
fn borrow(expr: &Expr) -> TokenStream {
    match expr {
        Expr::Group(group) => return borrow(&group.expr),
        Expr::Tuple(tuple) => {
            let members = tuple.elems.iter().map(borrow);
            return quote_spanned!(inside(expr)=> &(#(#members,)*));
        }
        _ => {}
    }
    let mut group = Group::new(Delimiter::Parenthesis, expr.to_token_stream());
    group.set_span(inside(&expr.to_token_stream().into_iter().last()));
    quote_spanned!(inside(expr)=> &#group)
}

/// `&value`, with any error on all of `ty`.
pub(crate) fn borrow_as(value: &Ident, ty: &impl ToTokens) -> TokenStream {
    let last = ty.to_token_stream().into_iter().last().span();
    let value = Ident::new(&value.to_string(), value.span().located_at(last));
    quote_spanned!(inside(ty)=> &#value)
}

/// `ty`, with each `impl Trait` left to inference.
pub(crate) fn inferred(mut ty: Type) -> Type {
    struct InferImplTrait;

    impl VisitMut for InferImplTrait {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(_) => *ty = syn::parse_quote!(_),
                _ => visit_mut::visit_type_mut(self, ty),
            }
        }
    }

    InferImplTrait.visit_type_mut(&mut ty);
    ty
}
