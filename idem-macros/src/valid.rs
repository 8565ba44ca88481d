//! The mistakes that take both the options and the function to see.

use proc_macro2::Span;
use quote::ToTokens;
use syn::{Error, Expr, GenericParam, Ident, ReceiverKind, Result, ReturnType};

use crate::item::{Function, borrowed_type, impl_trait, is_named, mentions};
use crate::options::{Fingerprint, Key, OnCrash, OnError, Options, Scope};

pub(crate) fn handler(options: &Options, function: &Function) -> Result<()> {
    if function.is_under_async_trait() {
        let message = "`#[idempotent]` cannot protect an `#[async_trait]` method; write `#[idempotent_fn]`, or put it on the handler that calls this one";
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
    if options.name.is_some()
        && options.scope.is_none()
        && let Some(parameter) = type_parameter(function)
    {
        let message = "every instance of this handler has the same `name`, so one could replay \
                       another's answer; leave `name` out, write a scope that tells them apart, or \
                       write `scope = credentials` if they are one operation";
        return Err(Error::new_spanned(parameter, message));
    }
    shared(options, function, "idempotent")
}

pub(crate) fn function(options: &Options, function: &Function) -> Result<()> {
    let missing = |message| Err(Error::new(Span::call_site(), message));
    if function.sig.asyncness.is_none() && !function.is_under_async_trait() {
        return Err(Error::new_spanned(
            function.sig.fn_token,
            "this function must be async; write `async fn`",
        ));
    }
    if let ReturnType::Default = function.sig.output {
        let message = "this function must return `Result<T, E>`, with `E: From<idem_runtime::Error>`, so that a call can be refused";
        return Err(Error::new(function.sig.ident.span(), message));
    }
    match &options.key {
        None => return missing("a function needs a key; write, say, `key = order.id`"),
        Some(Key::Header(name)) => {
            return Err(Error::new(
                name.span(),
                "a function has no headers; write an expression such as `order.id`",
            ));
        }
        Some(Key::Value(_)) => {}
    }
    if options.on_error.is_none() && options.transaction.is_none() {
        return missing(
            "choose what an `Err` does: `on_error = retry` frees the key, as a queue needs; \
             `on_error = replay` makes it final, as a withdrawal needs",
        );
    }
    if let Some(Scope::Credentials(word)) = &options.scope {
        return Err(Error::new(
            word.span(),
            "a function has no credentials; write an expression such as `user.id`, or `global`",
        ));
    }
    if options.scope.is_none() {
        unseen_inputs(function)?;
    }
    refuse(
        options,
        "accept_after",
        "`accept_after` is for handlers; a function's caller can use a timeout on a spawned task",
    )?;
    shared(options, function, "idempotent_fn")
}

/// Refuses an input that no fingerprint can see, since calls that differ in it would share results.
fn unseen_inputs(function: &Function) -> Result<()> {
    let error = |input: &dyn ToTokens, cause: &str| {
        let message = format!(
            "{cause}, so one call could get another's result; write a scope that tells them apart, as in \
             `scope = self.tenant`, or `scope = global` if they are the same call, \
             which also keeps existing records"
        );
        Err(Error::new_spanned(input, message))
    };
    if let Some(receiver) = function.sig.receiver() {
        return error(receiver, "`self` is not part of the key or the fingerprint");
    }
    let cause = "a type or const parameter is not part of the key or the fingerprint";
    type_parameter(function).map_or(Ok(()), |parameter| error(parameter, cause))
}

/// The first type or const parameter, or `impl Trait` argument.
fn type_parameter(function: &Function) -> Option<&dyn ToTokens> {
    let is_lifetime = |parameter: &&GenericParam| matches!(parameter, GenericParam::Lifetime(_));
    match function.sig.generics.params.iter().find(|parameter| !is_lifetime(parameter)) {
        Some(parameter) => Some(parameter),
        None => Some(function.arguments().find_map(|argument| impl_trait(&argument.ty))?),
    }
}

/// An error on `option`, if it is given.
fn refuse(options: &Options, option: &str, message: &str) -> Result<()> {
    let given = options.given.iter().find(|given| *given == option);
    given.map_or(Ok(()), |given| Err(Error::new(given.span(), message)))
}

fn shared(options: &Options, function: &Function, attribute: &str) -> Result<()> {
    if let Some(again) = function.attrs.iter().find(|attr| is_named(attr, attribute)) {
        return Err(Error::new_spanned(
            again,
            format!("`#[{attribute}]` is given twice; put all its options in one"),
        ));
    }
    if let Some(token) = &options.token
        && !matches!(options.scope, Some(Scope::Value(_)))
    {
        return Err(Error::new_spanned(
            token,
            "a token is issued to one caller; add a scope that names the caller, as in `scope = user.id`",
        ));
    }
    if let Some(name) = &options.transaction {
        let argument = function.arguments().find(|argument| options.is_transaction(argument));
        let argument = argument.ok_or_else(|| {
            Error::new(
                name.span(),
                format!("no argument is called `{name}`; add `{name}: &mut PgConnection`"),
            )
        })?;
        if borrowed_type(&argument.ty).is_none() {
            return Err(Error::new_spanned(
                &argument.ty,
                "the transaction is lent as a sqlx connection; write, say, `&mut PgConnection`",
            ));
        }
        if !matches!(options.on_error, None | Some(OnError::Retry)) {
            refuse(
                options,
                "on_error",
                "in a transaction an `Err` rolls back and frees the key; leave `on_error` out",
            )?;
        }
        if !matches!(options.on_crash, None | Some(OnCrash::Retry)) {
            refuse(
                options,
                "on_crash",
                "in a transaction a crash rolls back and frees the key; leave `on_crash` out",
            )?;
        }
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
