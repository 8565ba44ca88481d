//! The attributes of idem. Depend on `idem-runtime`, which re-exports them.
//!
//! Each attribute parses (`options`, `item`), validates (`valid`), and then expands to one call
//! into the runtime. The expansion cannot fail, and knows no store.

mod arguments;
mod attribute;
mod expand;
mod function;
mod guide;
mod handler;
mod item;
mod options;
mod valid;

use proc_macro::TokenStream;

use crate::attribute::Attribute;

#[proc_macro_attribute]
pub fn idempotent(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Handler, options, item, false)
}

#[proc_macro_attribute]
pub fn idempotent_fn(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Function, options, item, false)
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn idempotent_last(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Handler, options, item, true)
}

#[doc(hidden)]
#[proc_macro_attribute]
pub fn idempotent_fn_last(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Function, options, item, true)
}

#[doc(hidden)]
#[proc_macro]
pub fn guide(name: TokenStream) -> TokenStream {
    let page = syn::parse::<syn::LitStr>(name).and_then(|name| {
        guide::read(&name.value()).map_err(|cause| syn::Error::new(name.span(), cause))
    });
    page.map_or_else(syn::Error::into_compile_error, |page| quote::quote!(#page)).into()
}

/// On an error the item is emitted beside it, so that its callers and the editor keep working.
fn expand(
    attribute: Attribute,
    options: TokenStream,
    item: TokenStream,
    is_last: bool,
) -> TokenStream {
    match attribute.expand(options.into(), item.clone().into(), is_last) {
        Ok(expanded) => expanded.into(),
        Err(error) => TokenStream::from_iter([error.into_compile_error().into(), item]),
    }
}

/// Makes property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
