//! The steps that both attributes take.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Result, parse_quote};

use crate::item::{Function, is_named};
use crate::options::Options;
use crate::{function, handler, valid};

#[derive(Clone, Copy)]
pub(crate) enum Attribute {
    Handler,
    Function,
}

impl Attribute {
    /// Unless it `is_last` already, the attribute moves below the others, so that they see the
    /// function as it was written. `debug_handler` calls the function, so it stays below if the
    /// number of arguments changes.
    pub(crate) fn expand(
        self,
        tokens: TokenStream,
        item: TokenStream,
        is_last: bool,
    ) -> Result<TokenStream> {
        let (mut item, options): (Function, Options) =
            (syn::parse2(item)?, syn::parse2(tokens.clone())?);
        let last = match self {
            Self::Handler => valid::handler(&options, &item).map(|()| quote!(idempotent_last))?,
            Self::Function => {
                valid::function(&options, &item).map(|()| quote!(idempotent_fn_last))?
            }
        };
        if is_last || item.attrs.iter().all(|attr| is_named(attr, "doc")) {
            return Ok(match self {
                Self::Handler => handler::rewrite(&options, &item),
                Self::Function => function::rewrite(&options, &item),
            });
        }
        let private = options.private();
        item.attrs.push(parse_quote!(#[#private::#last(#tokens)]));
        if item.sig.inputs.is_empty() || item.arguments().any(|argument| options.supplies(argument))
        {
            item.attrs.sort_by_key(|attr| is_named(attr, "debug_handler"));
        }
        Ok(quote!(#item))
    }
}
