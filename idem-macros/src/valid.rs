//! The mistakes that take both the options and the function to see.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Error, Expr, Ident, ReceiverKind, Result};

use crate::function::{Function, is_named};
use crate::options::{Fingerprint, Key, Options, Scope};

pub(crate) fn handler(options: &Options, function: &Function) -> Result<()> {
    if function.is_under_async_trait() {
        let message = "`#[idempotent]` cannot protect an `#[async_trait]` method; put it on the handler that calls this one";
        return Err(Error::new(function.sig.ident.span(), message));
    }
    if function.sig.asyncness.is_none() {
        return Err(Error::new_spanned(
            function.sig.fn_token,
            "a handler must be async; write `async fn`",
        ));
    }
    if let Some(receiver) = function.sig.receiver()
        && matches!(receiver.kind, ReceiverKind::Reference(..))
    {
        return Err(Error::new_spanned(
            receiver,
            "a handler cannot borrow `self`; take `State<Self>` instead",
        ));
    }
    if let Some(again) = function.attrs.iter().find(|attr| is_named(attr, "idempotent")) {
        return Err(Error::new_spanned(
            again,
            "`#[idempotent]` is given twice; put all its options in one",
        ));
    }
    expressions(options, &function.names())
}

fn expressions(options: &Options, names: &[Ident]) -> Result<()> {
    let listed = || match names {
        [] => "this function has none".to_owned(),
        _ => names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", "),
    };
    if let Some(Key::Value(key)) = &options.key
        && !mentions(key.to_token_stream(), names)
    {
        let message = format!(
            "this key names no argument ({}), so it cannot tell a retry from a new request; \
             write an expression such as `order.id`, or `header(\"Name\")`",
            listed()
        );
        return Err(Error::new_spanned(key, message));
    }
    if let Some(Scope::Value(scope @ Expr::Lit(_))) = &options.scope {
        let message = "a literal is one scope for every caller; write an expression such as `user.id`, \
                       or `credentials` or `global` without quotes";
        return Err(Error::new_spanned(scope, message));
    }

    let scope = if let Some(Scope::Credentials(word) | Scope::Global(word)) = &options.scope {
        Some(word)
    } else {
        None
    };
    let fingerprint =
        if let Some(Fingerprint::None(word)) = &options.fingerprint { Some(word) } else { None };
    match scope.into_iter().chain(fingerprint).find(|word| names.contains(word)) {
        Some(word) => Err(Error::new(
            word.span(),
            format!(
                "`{word}` is both a keyword here and an argument; write `&{word}` for the argument, or rename it"
            ),
        )),
        None => Ok(()),
    }
}

/// Whether `tokens` use one of `names`, if only inside a format string.
fn mentions(tokens: TokenStream, names: &[Ident]) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => names.contains(&ident),
        TokenTree::Group(group) => mentions(group.stream(), names),
        TokenTree::Literal(text) => {
            names.iter().any(|name| text.to_string().contains(&format!("{{{name}")))
        }
        TokenTree::Punct(_) => false,
    })
}
