//! Expanding `#[idempotent_fn]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{FnArg, Pat, PatIdent, parse_quote};

use crate::expand::{Defaults, borrow_as, inferred, inside, local};
use crate::item::{Function, cfg, condition};
use crate::options::{OnError, Options};

pub(crate) fn rewrite(options: &Options, function: &Function) -> TokenStream {
    let Function { attrs, vis, body, .. } = function;
    let private = options.private();
    let [arguments, evaluated, result] = ["arguments", "options", "result"].map(local);

    let mut sig = function.sig.clone();
    let (mut fingerprinted, mut bindings) = (TokenStream::new(), TokenStream::new());
    let inputs = std::mem::take(&mut sig.inputs).into_iter().enumerate();
    for (index, mut input) in inputs {
        if let FnArg::Typed(argument) = &mut input {
            if options.supplies(argument) {
                continue;
            }
            let exists = cfg(&condition(&argument.attrs), None);
            // A pattern may not name the whole value, which the fingerprint needs.
            let value = match &*argument.pat {
                Pat::Ident(PatIdent { by_ref: None, subpat: None, ident, .. }) => ident.clone(),
                _ => {
                    let (value, attrs) = (local(&format!("argument{index}")), &argument.attrs);
                    let pattern = std::mem::replace(&mut *argument.pat, parse_quote!(#value));
                    bindings.extend(
                        quote!(#exists let mut #value = #value; #(#attrs)* let #pattern = #value;),
                    );
                    argument.attrs.retain(|attr| attr.path().is_ident("cfg"));
                    value
                }
            };
            let borrowed = borrow_as(&value, &argument.ty);
            fingerprinted.extend(quote!(#exists let #arguments = #arguments.and(#borrowed);));
        }
        sig.inputs.push(input);
    }
    let fingerprinted = options
        .fingerprint
        .is_none()
        .then(|| quote!(let #arguments = #private::Arguments::default(); #fingerprinted));
    let name = function.sig.ident.to_string();
    let site = quote!(#private::Site {
        path: #private::concat!(#private::module_path!(), "::", #name),
        closure: #private::type_name_of_val(&|| ()),
    });
    let defaults = Defaults {
        scope: match options.name {
            None => quote!(#private::Ok(#private::Scope::Global)),
            Some(_) => quote!(#private::scope_of_named(#site)),
        },
        fingerprint: quote!(Value(#arguments.json())),
    };
    let options_value = options.evaluate(function, defaults);

    let (output, is_boxed) = (inferred(function.output()), function.is_under_async_trait());
    let probe = local("probe");
    let probed = |method| quote!(|#probe| { use #private::Fallback as _; #probe.#method() });
    let on_error = match &options.on_error {
        None | Some(OnError::Retry) => None,
        Some(OnError::Replay) => Some(quote_spanned!(inside(&output)=> .replay())),
        Some(OnError::RetryIf(predicate)) => {
            let codec = probed(quote!(codec));
            Some(quote_spanned!(inside(&output)=> .only_if(#predicate, #codec)))
        }
    };
    let equality = probed(quote!(equality));
    let returns = quote!(#private::retry::<#output>() #on_error .compared(#equality, #equality));
    // `async_trait` has already made the body a boxed future.
    let block = if is_boxed { quote!((#body)) } else { options.block(function) };
    let (run, done) = (quote!(#private::Some(#block.await)), quote!(#private::Some(#result)));
    let closure = options.closure(function, &run, &done, &quote!(#private::unknown()));
    let mut statements = quote! {
        #fingerprinted
        #bindings
        let #evaluated = #options_value;
        #private::call(&#evaluated, #site, #returns, #closure).await
    };
    if is_boxed {
        statements = quote!(#private::Box::pin(async move { #statements }));
    }
    quote!(#(#attrs)* #vis #sig { #statements })
}
