//! Expanding `#[idempotent_fn]`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{FnArg, Pat, PatIdent, Signature, parse_quote};

use crate::arguments::{Arguments, allowed};
use crate::expand::{Defaults, borrow_as, inferred, inside, local};
use crate::item::{Function, cfg, condition};
use crate::options::{OnError, Options};

pub(crate) fn rewrite(options: &Options, function: &Function) -> TokenStream {
    let Function { attrs, vis, .. } = function;
    let private = options.private();
    let [fingerprint, evaluated] = ["fingerprint", "options"].map(local);

    let mut arguments = Arguments::new(options, function);
    let (sig, fingerprinted) = signature(options, function, &mut arguments);
    let fingerprinted = (options.fingerprint.is_none())
        .then(|| quote!(let #fingerprint = #private::Arguments::default(); #fingerprinted));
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
        fingerprint: quote!(Value(#fingerprint.json())),
    };
    let options_value = options.evaluate(function, defaults);

    let for_options = &arguments.for_options;
    let pack = arguments.pack();
    let call = call(options, function, &arguments, &site);
    let mut statements = quote! {
        #fingerprinted
        #for_options
        let #evaluated = #options_value;
        #pack
        #call
    };
    if function.is_under_async_trait() {
        statements = quote!(#private::Box::pin(async move { #statements }));
    }
    quote!(#(#attrs)* #vis #sig { #statements })
}

/// The signature without the arguments that idem supplies, and the statements that add the others to
/// the fingerprint.
fn signature(
    options: &Options,
    function: &Function,
    arguments: &mut Arguments,
) -> (Signature, TokenStream) {
    let fingerprint = local("fingerprint");
    let mut sig = function.sig.clone();
    let mut fingerprinted = TokenStream::new();
    for (index, mut input) in std::mem::take(&mut sig.inputs).into_iter().enumerate() {
        if let FnArg::Typed(argument) = &mut input {
            if options.supplies(argument) {
                continue;
            }
            // The signature names the whole value, and the body binds the pattern.
            let value = match &*argument.pat {
                Pat::Ident(PatIdent { by_ref: None, subpat: None, ident, .. })
                    if !ident.to_string().starts_with('_') =>
                {
                    ident.clone()
                }
                _ => local(&format!("argument{index}")),
            };
            arguments.add(options, argument, &value, options.fingerprint.is_none());
            *argument.pat = parse_quote!(#value);
            let allowed = allowed(&argument.attrs);
            argument.attrs.retain(|attr| attr.path().is_ident("cfg"));
            argument.attrs.extend(allowed);

            let exists = cfg(&condition(&argument.attrs), None);
            let borrowed = borrow_as(&value, &argument.ty);
            fingerprinted.extend(quote!(#exists let #fingerprint = #fingerprint.and(#borrowed);));
        }
        sig.inputs.push(input);
    }
    (sig, fingerprinted)
}

fn call(
    options: &Options,
    function: &Function,
    arguments: &Arguments,
    site: &TokenStream,
) -> TokenStream {
    let private = options.private();
    let [evaluated, returned, grant, result] = ["options", "returns", "grant", "result"].map(local);
    let [call, refusal, outcome, id] = ["call", "refusal", "outcome", "id"].map(local);
    let returns = returns(options, function);
    let block = options.block(function, arguments);
    let needs_grant = options.recovery().is_some()
        || function.arguments().any(|argument| options.supplies(argument));
    let in_closure = |future| quote!(#private::in_closure(move || #future));
    // Without a future around it, the body adds less to the depth of a chain of calls.
    let (body, output) = if needs_grant {
        let run = quote!(#private::Some(#block.await));
        let done = quote!(#private::Some(#result));
        (
            options.with_grant(function, arguments, &run, &done, &quote!(#private::unknown())),
            quote!(#result),
        )
    } else {
        (in_closure(block), quote!(#private::Some(#result)))
    };
    let body = in_closure(body);
    quote! {
        let #returned = #returns;
        let #outcome = match #private::Function::new(&#evaluated, #site) {
            #private::Ok(#call) => #private::execute_here!(
                #call.call(),
                #grant => #body,
                |#result| #call.ending(&#returned, #output),
                |#id, #result| #returned.replay_stored(#id, #result)
            ),
            #private::Err(#refusal) => #private::Err(#refusal),
        };
        #returned.close(#outcome)
    }
}

/// The runtime's `Returns`: how the function's results are stored.
fn returns(options: &Options, function: &Function) -> TokenStream {
    let private = options.private();
    let output = inferred(function.output());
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
    quote!(#private::retry::<#output>() #on_error .compared(#equality, #equality))
}
