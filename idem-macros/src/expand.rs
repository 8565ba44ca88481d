//! The pieces of an expansion that do not depend on HTTP.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Ident, Type};

use crate::function::{Function, is_attempt};
use crate::options::{OnCrash, Options, Scope};

/// A name that the user's code can neither see nor shadow.
pub(crate) fn local(name: &str) -> Ident {
    Ident::new(&format!("__idem_{name}"), Span::mixed_site())
}

impl Options {
    /// The path to the support code.
    pub(crate) fn private(&self) -> TokenStream {
        let runtime = &self.runtime;
        quote!(#runtime::__private)
    }

    /// Serializes `expr`, with any error on `expr` itself.
    pub(crate) fn value(&self, expr: &Expr) -> TokenStream {
        let (private, borrowed) = (self.private(), borrow(expr));
        quote!(#private::value(#borrowed))
    }

    pub(crate) fn scope(&self, default: &TokenStream) -> TokenStream {
        let private = self.private();
        match &self.scope {
            None => quote!(#private::Ok(#private::Scope::#default)),
            Some(Scope::Credentials(_)) => quote!(#private::Ok(#private::Scope::Credentials)),
            Some(Scope::Global(_)) => quote!(#private::Ok(#private::Scope::Global)),
            Some(Scope::Value(expr)) => {
                let value = self.value(expr);
                quote!(#value.map(#private::Scope::Value))
            }
        }
    }

    pub(crate) fn store(&self) -> TokenStream {
        let private = self.private();
        match self.store.as_ref().map(borrow) {
            Some(store) => quote!(#private::store(#store)),
            None => quote!(#private::None),
        }
    }

    pub(crate) fn policy(&self) -> TokenStream {
        let private = self.private();
        let [ttl, wait, lease] = [self.ttl, self.wait, self.lease]
            .map(|millis| quote!(#private::Duration::from_millis(#millis)));
        let on_crash =
            if let OnCrash::Refuse = self.on_crash { quote!(Refuse) } else { quote!(TakeOver) };
        quote!(#private::Policy { ttl: #ttl, wait: #wait, lease: #lease, on_crash: #private::OnCrash::#on_crash })
    }

    /// Binds the body's `Attempt` argument, and asks `recover` about an interrupted attempt.
    /// `done` makes the answer from `result`, and `unknown` is the answer when there is none.
    pub(crate) fn prelude(
        &self,
        function: &Function,
        done: &TokenStream,
        unknown: &TokenStream,
    ) -> TokenStream {
        let (runtime, private) = (&self.runtime, self.private());
        let (attempt, interrupted, result) =
            (local("attempt"), local("interrupted"), local("result"));
        let bindings =
            function.arguments().filter(|argument| is_attempt(&argument.ty)).map(|argument| {
                let (attrs, pattern, ty) = (&argument.attrs, &argument.pat, &argument.ty);
                quote!(#(#attrs)* let #pattern: #ty = #attempt;)
            });
        let OnCrash::Recover(recovery) = &self.on_crash else { return quote!(#(#bindings)*) };
        let recovery = quote_spanned!(inside(recovery)=> (#recovery).await);
        quote! {
            let #interrupted = #private::interrupted(&#attempt);
            #(#bindings)*
            if #interrupted {
                match #recovery {
                    #runtime::Recovery::Done(#result) => return #done,
                    #runtime::Recovery::Unknown => return #unknown,
                    #runtime::Recovery::Run => {}
                }
            }
        }
    }

    /// The body as an async block, whose return type is pinned before `?` and coercions need it.
    pub(crate) fn block(&self, function: &Function) -> TokenStream {
        let (private, mut body, never) = (self.private(), function.body.clone(), local("never"));
        body.set_span(inside(&body));
        let mut output = function.output();
        InferImplTrait.visit_type_mut(&mut output);
        quote! {
            async move {
                if let #private::Some(#never) = #private::None::<#output> {
                    return #never;
                }
                #body
            }
        }
    }
}

/// Points errors at `tokens`, while lints still know the code for a macro's.
pub(crate) fn inside(tokens: &impl ToTokens) -> Span {
    Span::mixed_site().located_at(tokens.span())
}

fn borrow(expr: &Expr) -> TokenStream {
    let mut group =
        proc_macro2::Group::new(proc_macro2::Delimiter::Parenthesis, expr.to_token_stream());
    group.set_span(Span::mixed_site().located_at(expr.to_token_stream().into_iter().last().span()));
    quote_spanned!(inside(expr)=> &#group)
}

struct InferImplTrait;

impl VisitMut for InferImplTrait {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) => *ty = syn::parse_quote!(_),
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
