//! Expanding `#[idempotent]`.

use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, LitStr, PatType, Result, parse_quote};

use crate::expand::{inside, local};
use crate::function::{Function, cfg, condition, is_attempt, is_named};
use crate::options::{Fingerprint, Key, OnError, Options};
use crate::valid;

/// Moves the attribute below the others, so that they see the function as it was written.
/// `debug_handler` stays below it, to check the function that axum will get.
pub(crate) fn go_last(tokens: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let (options, mut function) = parse(tokens.clone(), item)?;
    if function.attrs.iter().all(|attr| is_named(attr, "doc")) {
        return Ok(rewrite(&options, &function));
    }
    let private = options.private();
    function.attrs.push(parse_quote!(#[#private::idempotent_last(#tokens)]));
    function.attrs.sort_by_key(|attr| is_named(attr, "debug_handler"));
    Ok(quote!(#function))
}

pub(crate) fn expand(tokens: TokenStream, item: TokenStream) -> Result<TokenStream> {
    parse(tokens, item).map(|(options, function)| rewrite(&options, &function))
}

fn parse(options: TokenStream, item: TokenStream) -> Result<(Options, Function)> {
    let (function, options) = (syn::parse2(item)?, syn::parse2(options)?);
    valid::handler(&options, &function)?;
    Ok((options, function))
}

fn rewrite(options: &Options, function: &Function) -> TokenStream {
    let Function { attrs, vis, sig, .. } = function;
    let (safety, abi, fn_token, name, generics) =
        (&sig.safety, &sig.abi, sig.fn_token, &sig.ident, &sig.generics);
    let (where_clause, output, private) =
        (&generics.where_clause, function.output(), options.private());
    let (parameters, bindings) = arguments(options, function);
    let call = call(options, function);
    let unit = quote!(#private::Unit::new(async move { #bindings #call }));

    // `debug_handler` wants the `async` keyword. Without it, `Send` is checked only where the
    // handler is routed, which generic handlers need.
    let (asyncness, output, unit) = if attrs.iter().any(|attr| is_named(attr, "debug_handler")) {
        (sig.asyncness, quote!(#private::Answer<#output>), quote!(#unit.await))
    } else {
        (
            None,
            quote!(#private::Unit<impl #private::Future<Output = #private::Answer<#output>>>),
            unit,
        )
    };
    quote! {
        #(#attrs)*
        #vis #asyncness #safety #abi #fn_token #name #generics(#parameters) -> #output #where_clause { #unit }
    }
}

/// The new parameters, and the statements that bind the old patterns to them.
///
/// The last extractor is wrapped in `Seen`. `#[cfg]` may decide which one that is.
fn arguments(options: &Options, function: &Function) -> (TokenStream, TokenStream) {
    let (private, head, buffer) = (options.private(), local("head"), options.fingerprint.is_none());
    let key = key_header(options).map_or(0, |name| name.value().len());
    let blind = |value: &Ident, first: Span, last: Span| {
        let value = Ident::new(&value.to_string(), value.span().located_at(last));
        let borrowed = quote_spanned!(Span::mixed_site().located_at(first)=> &#value);
        options.scope.is_none().then(|| quote!(#private::blind(#borrowed);))
    };
    let (mut parameters, mut bindings) = (TokenStream::new(), TokenStream::new());
    if let Some(receiver) = function.sig.receiver() {
        let span = receiver.self_token.span;
        parameters.extend(quote!(#receiver,));
        bindings.extend(blind(&Ident::new("self", span), span, span));
    }

    let extractors: Vec<_> =
        function.arguments().filter(|argument| !is_attempt(&argument.ty)).collect();
    let conditions: Vec<_> =
        extractors.iter().map(|extractor| condition(&extractor.attrs)).collect();
    for (index, PatType { attrs, pat, ty, .. }) in extractors.iter().enumerate() {
        let (value, exists, later) =
            (local(&format!("argument{index}")), &conditions[index], &conditions[index + 1..]);
        let may_be_last = later.iter().all(Option::is_some);
        // Moved whole, so that even an argument bound to `_` lives as long as the body.
        if !later.is_empty() {
            let not_last = cfg(exists, may_be_last.then(|| quote!(any(#(#later),*))));
            parameters.extend(quote!(#not_last #value: #ty,));
            bindings.extend(quote!(#not_last let mut #value = #value;));
        }
        if may_be_last {
            let last = cfg(exists, (!later.is_empty()).then(|| quote!(not(any(#(#later),*)))));
            parameters.extend(quote!(#last #value: #private::Seen<#ty, #buffer, #key>,));
            bindings.extend(quote!(#last let #private::Seen(mut #value, #head) = #value;));
        }
        let (exists, blind) =
            (cfg(exists, None), blind(&value, ty.span(), quote!(#ty).into_iter().last().span()));
        bindings.extend(quote!(#exists { #blind } #(#attrs)* let #pat = #value;));
    }
    if conditions.iter().all(Option::is_some) {
        let none = cfg(&None, (!conditions.is_empty()).then(|| quote!(not(any(#(#conditions),*)))));
        let value = local("request");
        parameters.extend(quote!(#none #value: #private::Seen<(), #buffer, #key>));
        bindings.extend(quote!(#none let #head = #value.1;));
    }
    (parameters, bindings)
}

fn key_header(options: &Options) -> Option<LitStr> {
    match &options.key {
        None => Some(parse_quote!("Idempotency-Key")),
        Some(Key::Header(name)) => Some(name.clone()),
        Some(Key::Value(_)) => None,
    }
}

fn call(options: &Options, function: &Function) -> TokenStream {
    let private = options.private();
    let [head, evaluated, attempt, result] = ["head", "options", "attempt", "result"].map(local);
    let key = match &options.key {
        Some(Key::Value(expr)) => {
            let value = options.value(expr);
            quote!(#private::Key::Value(#value))
        }
        _ => {
            let name = key_header(options);
            let lower_case = name.as_ref().map(|name| name.value().to_ascii_lowercase());
            quote!(const { #private::Key::header(#lower_case, #name) })
        }
    };
    let fingerprint = match &options.fingerprint {
        None => quote!(Request),
        Some(Fingerprint::None(_)) => quote!(None),
        Some(Fingerprint::Value(expr)) => {
            let value = options.value(expr);
            quote!(Value(#value))
        }
    };
    let name = options.name.as_ref().map_or_else(|| quote!(None), |name| quote!(Some(#name)));
    let (scope, optional) = (options.scope(&quote!(Credentials)), options.optional);
    let (store, policy) = (options.store(), options.policy());

    let is_err = quote!({ use #private::NotAResult as _; #private::Returned(&#result).is_err() });
    let (retry, is_err) = match &options.on_error {
        None | Some(OnError::Replay) => (quote!(|_| false), quote!(false)),
        Some(OnError::Retry) => (quote!(|_| true), is_err),
        Some(OnError::RetryIf(predicate)) => (quote!(#predicate), is_err),
    };
    let prelude = options.prelude(
        function,
        &quote!(#private::Ran::recovered(#result)),
        &quote!(#private::Ran::unknown()),
    );
    let block = options.block(function);
    let returned = Ident::new(&result.to_string(), inside(&function.output()));
    quote! {
        let #evaluated = #private::Options {
            key: #key,
            scope: #scope,
            fingerprint: #private::Fingerprint::#fingerprint,
            optional: #optional,
            name: #private::#name,
            store: #store,
            policy: #policy,
        };
        #private::handle(&#head, &#evaluated, #retry, move |#attempt| async move {
            #prelude
            let #result = #block.await;
            #private::ran(#is_err, #returned)
        })
        .await
    }
}
