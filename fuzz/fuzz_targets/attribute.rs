//! Whatever the options, each attribute gives an error or a well-formed function.

#![no_main]

#[path = "../../idem-macros/src"]
mod macros {
    pub mod arguments;
    pub mod attribute;
    pub mod expand;
    pub mod function;
    pub mod handler;
    pub mod item;
    pub mod options;
    pub mod valid;
}
use macros::attribute::Attribute;
use macros::{arguments, expand, function, handler, item, options, valid};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // syn recurses once for each level of nesting, as rustc does.
    let Some(options) = text.parse::<proc_macro2::TokenStream>().ok().filter(|_| text.len() <= 200)
    else {
        return;
    };
    let item = quote::quote!(
        async fn pay(tx: &mut Connection, order: Order) -> Result<(), Error> {}
    );
    for attribute in [Attribute::Handler, Attribute::Function] {
        if let Ok(expanded) = attribute.expand(options.clone(), item.clone(), true) {
            assert!(syn::parse2::<item::Function>(expanded).is_ok());
        }
    }
});
