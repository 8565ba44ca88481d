//! Expanding `#[idempotent]`.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::Ident;

use crate::arguments::Arguments;
use crate::expand::{Defaults, borrow_as, inside, local};
use crate::item::{Function, cfg, condition};
use crate::options::{OnError, Options};

/// As many as axum takes.
const MOST_EXTRACTORS: usize = 16;

pub(crate) fn rewrite(options: &Options, function: &Function) -> TokenStream {
    let Function { attrs, vis, sig, .. } = function;
    let safety = &sig.safety;
    let abi = &sig.abi;
    let fn_token = sig.fn_token;
    let name = &sig.ident;
    let generics = &sig.generics;
    let where_clause = &generics.where_clause;
    let output = function.output();
    let private = options.private();
    let mut arguments = Arguments::new(options, function);
    let (parameters, bindings) = extractors(options, function, &mut arguments);
    let call = call(options, function, &arguments);
    let accept = local("accept");
    let after = options.accept_after.map_or(
        quote!(None),
        |millis| quote!(Accept::after(#private::Duration::from_millis(#millis))),
    );
    let future = quote!(#private::HandlerFuture::new(#private::#after, move |#accept| async move { #bindings #call }));

    // `debug_handler` wants the `async` keyword. Without it, `Send` is checked only where the
    // handler is routed, which generic handlers need.
    let (asyncness, output, future) = if function.has_debug_handler() {
        (sig.asyncness, quote!(#private::HandlerResponse<#output>), quote!(#future.await))
    } else {
        (
            None,
            quote!(#private::HandlerFuture<impl #private::Future<Output = #private::HandlerResponse<#output>>>),
            future,
        )
    };
    quote! {
        #(#attrs)*
        #vis #asyncness #safety #abi #fn_token #name #generics(#parameters) -> #output #where_clause { #future }
    }
}

/// The new parameters, and the statements that unwrap them.
///
/// The last extractor is wrapped in `Seen`. `#[cfg]` may decide which one that is.
fn extractors(
    options: &Options,
    function: &Function,
    arguments: &mut Arguments,
) -> (TokenStream, TokenStream) {
    let private = options.private();
    let head = local("head");
    let buffer = options.fingerprint.is_none();
    let key = options.key_header().map_or(0, |name| name.value().len());
    let optional = options.optional;
    let blind = |value: &Ident, ty: &dyn ToTokens| {
        let borrowed = borrow_as(value, &ty);
        options.scope.is_none().then(|| quote!(#private::blind(#borrowed);))
    };
    let mut parameters = TokenStream::new();
    let mut bindings = TokenStream::new();
    if let Some(receiver) = function.sig.receiver() {
        let span = receiver.self_token.span;
        parameters.extend(quote!(#receiver,));
        bindings.extend(blind(&Ident::new("self", span), &receiver.self_token));
    }

    let extractors: Vec<_> =
        function.arguments().filter(|argument| !options.supplies(argument)).collect();
    let conditions: Vec<_> =
        extractors.iter().map(|extractor| condition(&extractor.attrs)).collect();
    // `debug_handler` looks for `State` by name, and a conditional argument may not be there. Then
    // `First` wraps nothing, and takes a place of its own if one is left.
    let is_first_apart = extractors.len() > 1
        && extractors.len() + usize::from(function.sig.receiver().is_some()) < MOST_EXTRACTORS
        && (function.has_debug_handler() || conditions[0].is_some());
    if is_first_apart {
        parameters.extend(quote!(_: #private::First<(), #optional>,));
    }
    for (index, extractor) in extractors.iter().enumerate() {
        let ty = &extractor.ty;
        let value = local(&format!("argument{index}"));
        let exists = &conditions[index];
        let later = &conditions[index + 1..];
        let may_be_last = later.iter().all(Option::is_some);
        if index == 0 && !may_be_last && !is_first_apart {
            let exists = cfg(exists, None);
            parameters.extend(quote!(#exists #value: #private::First<#ty, #optional>,));
            bindings.extend(quote!(#exists let #private::First(#value) = #value;));
        } else if !later.is_empty() {
            let not_last = cfg(exists, may_be_last.then(|| quote!(any(#(#later),*))));
            parameters.extend(quote!(#not_last #value: #ty,));
        }
        if may_be_last {
            let last = cfg(exists, (!later.is_empty()).then(|| quote!(not(any(#(#later),*)))));
            parameters.extend(quote!(#last #value: #private::Seen<#ty, #buffer, #key, #optional>,));
            bindings.extend(quote!(#last let #private::Seen(#value, #head) = #value;));
        }
        let exists = cfg(exists, None);
        let blind = blind(&value, ty);
        bindings.extend(quote!(#exists { #blind }));
        arguments.add(options, extractor, &value, false);
    }
    if conditions.iter().all(Option::is_some) {
        let none = cfg(&None, (!conditions.is_empty()).then(|| quote!(not(any(#(#conditions),*)))));
        let value = local("request");
        parameters.extend(quote!(#none #value: #private::Seen<(), #buffer, #key, #optional>));
        bindings.extend(quote!(#none let #head = #value.1;));
    }
    (parameters, bindings)
}

fn call(options: &Options, function: &Function, arguments: &Arguments) -> TokenStream {
    let private = options.private();
    let [head, evaluated, accept, grant, result] =
        ["head", "options", "accept", "grant", "result"].map(local);
    let defaults = Defaults {
        scope: quote!(#private::Ok(#private::Scope::Credentials)),
        fingerprint: quote!(Request),
    };
    let options_value = options.evaluate(function, defaults);

    let retry = match &options.on_error {
        None | Some(OnError::Replay) => quote!(|_| false),
        Some(OnError::Retry) => quote!(|_| true),
        Some(OnError::RetryIf(predicate)) => quote!(#predicate),
    };
    let is_err = match &options.on_error {
        _ if options.transaction.is_some() => {
            let returned = borrow_as(&result, &function.output());
            quote!(#private::failed(#returned))
        }
        None | Some(OnError::Replay) => quote!(false),
        _ => quote!({ use #private::NotAResult as _; #private::Returned(&#result).is_err() }),
    };
    let block = options.block(function, arguments);
    let returned = Ident::new(&result.to_string(), inside(&function.output()));
    let run = quote!(let #result = #block.await; #private::ran(#is_err, #returned));
    let body = options.with_grant(
        function,
        arguments,
        &run,
        &quote!(#private::Ran::recovered(#result)),
        &quote!(#private::Ran::unknown()),
    );
    let for_options = &arguments.for_options;
    let pack = arguments.pack();
    quote! {
        #for_options
        let #evaluated = #options_value;
        #pack
        #private::handle(#head, &#evaluated, #accept, #retry, move |#grant| #body).await
    }
}
