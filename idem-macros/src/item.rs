//! Parsing the annotated function. Its body stays unparsed, so a half-written one still expands.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::visit::Visit;
use syn::{
    Attribute, Error, FnArg, Ident, PatIdent, PatType, Result, ReturnType, Signature, Type,
    TypeImplTrait, Visibility,
};

pub(crate) struct Function {
    pub(crate) attrs: Vec<Attribute>,
    pub(crate) vis: Visibility,
    pub(crate) sig: Signature,
    pub(crate) body: Group,
}

impl Parse for Function {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let attrs = input.call(Attribute::parse_outer)?;
        let vis = input.parse()?;
        let rest = input.fork().parse::<TokenStream>()?;
        if !rest
            .into_iter()
            .take(5)
            .any(|token| matches!(token, TokenTree::Ident(word) if word == "fn"))
        {
            return Err(input.error("this attribute goes on an `async fn`"));
        }
        let sig: Signature = input.parse()?;
        match braces(input.parse()?) {
            Some(body) => Ok(Self { attrs, vis, sig, body }),
            None => Err(Error::new(
                sig.ident.span(),
                "this function has no body; put the attribute on its implementation",
            )),
        }
    }
}

fn braces(token: TokenTree) -> Option<Group> {
    match token {
        // `macro_rules!` passes a `$body:block` in an invisible group.
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
            braces(group.stream().into_iter().next()?)
        }
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group),
        _ => None,
    }
}

impl ToTokens for Function {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { attrs, vis, sig, body } = self;
        tokens.extend(quote!(#(#attrs)* #vis #sig #body));
    }
}

impl Function {
    /// The arguments other than `self`.
    pub(crate) fn arguments(&self) -> impl Iterator<Item = &PatType> {
        self.sig.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(argument) => Some(argument),
            FnArg::Receiver(_) => None,
        })
    }

    /// The names that the arguments bind.
    pub(crate) fn names(&self) -> Vec<Ident> {
        let receiver =
            self.sig.receiver().map(|receiver| Ident::new("self", receiver.self_token.span));
        receiver.into_iter().chain(self.arguments().flat_map(bindings)).collect()
    }

    pub(crate) fn output(&self) -> Type {
        match &self.sig.output {
            ReturnType::Default => syn::parse_quote!(()),
            ReturnType::Type(_, output) if self.is_under_async_trait() => future_output(output),
            ReturnType::Type(_, output) => (**output).clone(),
        }
    }

    pub(crate) fn has_debug_handler(&self) -> bool {
        self.attrs.iter().any(|attr| is_named(attr, "debug_handler"))
    }

    pub(crate) fn is_under_async_trait(&self) -> bool {
        self.sig.generics.lifetimes().any(|parameter| parameter.lifetime.ident == "async_trait")
    }
}

/// The `T` of `Pin<Box<dyn Future<Output = T>>>`.
fn future_output(future: &Type) -> Type {
    struct Output(Type);

    impl Visit<'_> for Output {
        fn visit_assoc_type(&mut self, output: &syn::AssocType) {
            self.0 = output.ty.clone();
        }
    }

    let mut output = Output(future.clone());
    output.visit_type(future);
    output.0
}

/// The `T` of `&mut T`.
pub(crate) fn borrowed_type(ty: &Type) -> Option<&Type> {
    match ty {
        Type::Group(group) => borrowed_type(&group.elem),
        Type::Reference(reference) if reference.mutability.is_some() => Some(&reference.elem),
        _ => None,
    }
}

/// The first `impl Trait` in `ty`, which is a type parameter with no name.
pub(crate) fn impl_trait(ty: &Type) -> Option<&TypeImplTrait> {
    struct First<'t>(Option<&'t TypeImplTrait>);

    impl<'t> Visit<'t> for First<'t> {
        fn visit_type_impl_trait(&mut self, ty: &'t TypeImplTrait) {
            self.0.get_or_insert(ty);
        }
    }

    let mut first = First(None);
    first.visit_type(ty);
    first.0
}

/// The names that `argument`'s pattern binds.
pub(crate) fn bindings(argument: &PatType) -> Vec<Ident> {
    struct Bindings(Vec<Ident>);

    impl Visit<'_> for Bindings {
        fn visit_pat_ident(&mut self, binding: &PatIdent) {
            self.0.push(binding.ident.clone());
            syn::visit::visit_pat_ident(self, binding);
        }
    }

    let mut bindings = Bindings(Vec::new());
    bindings.visit_pat(&argument.pat);
    bindings.0
}

/// Whether the library supplies this argument, as the body's `Attempt`.
pub(crate) fn is_attempt(ty: &Type) -> bool {
    match ty {
        Type::Group(group) => is_attempt(&group.elem),
        Type::Path(ty) => ty
            .path
            .segments
            .last()
            .is_some_and(|last| last.ident == "Attempt" && last.arguments.is_none()),
        _ => false,
    }
}

/// Whether `attr`'s path ends in `name`.
pub(crate) fn is_named(attr: &Attribute, name: &str) -> bool {
    attr.path().segments.last().is_some_and(|last| last.ident == name)
}

/// The condition under which an argument exists, if it has one.
pub(crate) fn condition(attrs: &[Attribute]) -> Option<TokenStream> {
    let cfgs = attrs.iter().filter(|attr| attr.path().is_ident("cfg"));
    let cfgs: Vec<_> = cfgs.filter_map(|cfg| Some(&cfg.meta.require_list().ok()?.tokens)).collect();
    (!cfgs.is_empty()).then(|| quote!(all(#(all(#cfgs)),*)))
}

/// A `#[cfg]` for both conditions. With neither there is none, since other macros do not evaluate it.
pub(crate) fn cfg(first: &Option<TokenStream>, second: Option<TokenStream>) -> TokenStream {
    first.iter().chain(&second).map(|condition| quote!(#[cfg(#condition)])).collect()
}

/// Whether `tokens` use one of `names`, if only inside a format string.
pub(crate) fn mentions(tokens: TokenStream, names: &[Ident]) -> bool {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is_dot = |at: Option<usize>| matches!(at.map(|at| &tokens[at]), Some(TokenTree::Punct(dot)) if dot.as_char() == '.');
    // After one dot it is a field or a method. After two it ends a range.
    let is_member = |at: usize| is_dot(at.checked_sub(1)) && !is_dot(at.checked_sub(2));
    tokens.iter().enumerate().any(|(at, token)| match token {
        TokenTree::Ident(ident) => names.contains(ident) && !is_member(at),
        TokenTree::Group(group) => mentions(group.stream(), names),
        TokenTree::Literal(text) => {
            let text = text.to_string();
            let is_used = |name: Ident| {
                text.contains(&format!("{{{name}")) || text.contains(&format!("{name}$"))
            };
            names.iter().map(IdentExt::unraw).any(is_used)
        }
        TokenTree::Punct(_) => false,
    })
}
