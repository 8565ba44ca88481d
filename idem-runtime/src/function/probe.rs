//! Lets generated code use a trait that a type may not have.
//!
//! An inherent method wins where its bound holds. Elsewhere the call goes to [`Fallback`].

#![expect(missing_docs, reason = "it is public only for generated code")]

use std::marker::PhantomData;

use super::returns::{Codec, Equal, Stored};

#[derive(Debug)]
pub struct Probe<T>(PhantomData<T>);

impl<T> Probe<T> {
    pub(super) fn new() -> Self {
        Self(PhantomData)
    }
}

impl<T: PartialEq> Probe<T> {
    pub fn equality(self) -> Equal<T> {
        T::eq
    }
}

impl<T: Stored> Probe<T> {
    pub fn codec(self) -> Codec<T> {
        Codec::JSON
    }
}

pub trait Fallback<T>: Sized {
    fn equality(self) -> Equal<T> {
        |_, _| true
    }

    fn codec(self) -> Codec<T> {
        Codec::NONE
    }
}

impl<T> Fallback<T> for Probe<T> {}
