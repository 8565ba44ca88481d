//! Serializes a value with the items of each `HashSet` in a fixed order.
//!
//! To serde a set is a list, and a hashed one comes out in another order in each process.

use std::fmt::Display;

use serde::ser::{self, Error as _, Serialize, Serializer};

use super::json::{self, Equality};

/// `T`, with its hashed sets in the order of their items' canonical JSON.
pub(super) struct Sorted<T>(pub(super) T);

impl<T: Serialize> Serialize for Sorted<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Sorting(serializer))
    }
}

/// Passes each call on to `S`, with the values inside it wrapped in [`Sorted`].
struct Sorting<S>(S);

type Name = &'static str;

/// Methods with nothing inside them.
macro_rules! plain {
    ($($method:ident($($argument:ident: $ty:ty),*)),*) => {$(
        fn $method(self, $($argument: $ty),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

/// Methods whose last argument is the one value inside them.
macro_rules! wrapping {
    ($($method:ident($($argument:ident: $ty:ty),*)),*) => {$(
        fn $method<T: Serialize + ?Sized>(self, $($argument: $ty,)* value: &T) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument,)* &Sorted(value))
        }
    )*};
}

/// Methods that start a value of several parts.
macro_rules! compound {
    ($($method:ident($($argument:ident: $ty:ty),*) -> $compound:ident),*) => {$(
        type $compound = Sorting<S::$compound>;

        fn $method(self, $($argument: $ty),*) -> Result<Self::$compound, S::Error> {
            self.0.$method($($argument),*).map(Sorting)
        }
    )*};
}

impl<S: Serializer> Serializer for Sorting<S> {
    type Ok = S::Ok;
    type Error = S::Error;

    plain! {
        serialize_bool(value: bool), serialize_char(value: char), serialize_str(value: &str),
        serialize_bytes(value: &[u8]), serialize_f32(value: f32), serialize_f64(value: f64),
        serialize_i8(value: i8), serialize_i16(value: i16), serialize_i32(value: i32),
        serialize_i64(value: i64), serialize_i128(value: i128), serialize_u8(value: u8),
        serialize_u16(value: u16), serialize_u32(value: u32), serialize_u64(value: u64),
        serialize_u128(value: u128), serialize_none(), serialize_unit(), serialize_unit_struct(name: Name),
        serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    wrapping! {
        serialize_some(), serialize_newtype_struct(name: Name),
        serialize_newtype_variant(name: Name, index: u32, variant: Name)
    }

    compound! {
        serialize_seq(length: Option<usize>) -> SerializeSeq,
        serialize_map(length: Option<usize>) -> SerializeMap,
        serialize_tuple(length: usize) -> SerializeTuple,
        serialize_struct(name: Name, length: usize) -> SerializeStruct,
        serialize_tuple_struct(name: Name, length: usize) -> SerializeTupleStruct,
        serialize_tuple_variant(name: Name, index: u32, variant: Name, length: usize) -> SerializeTupleVariant,
        serialize_struct_variant(name: Name, index: u32, variant: Name, length: usize) -> SerializeStructVariant
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.collect_str(value)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<S::Ok, S::Error> {
        let items = items.into_iter().map(Sorted);
        // Only the type's name tells a set from a list.
        let collection = std::any::type_name::<I>().split('<').next().unwrap_or_default();
        if !collection.ends_with("HashSet") {
            return self.0.collect_seq(items);
        }
        let keyed = items.map(|item| sort_key(&item).map(|key| (key, item)));
        let mut keyed = keyed.collect::<Result<Vec<_>, _>>().map_err(S::Error::custom)?;
        keyed.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        self.0.collect_seq(keyed.into_iter().map(|(_, item)| item))
    }
}

fn sort_key(item: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let written = serde_json::to_vec(item)?;
    let canonical = json::canonical(&written, json::MAX_DEPTH, Equality::NumericWithoutNulls);
    // Items that are equal but for their nulls are ordered by those.
    let canonical = canonical.ok().flatten().map(|canonical| canonical.bytes).unwrap_or_default();
    Ok([canonical, written].concat())
}

macro_rules! parts {
    ($($compound:ident: $($method:ident($($name:ident)?))*;)*) => {$(
        impl<S: ser::$compound> ser::$compound for Sorting<S> {
            type Ok = S::Ok;
            type Error = S::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? part: &T) -> Result<(), S::Error> {
                self.0.$method($($name,)? &Sorted(part))
            })*

            fn end(self) -> Result<S::Ok, S::Error> {
                self.0.end()
            }
        }
    )*};
}

parts! {
    SerializeSeq: serialize_element();
    SerializeMap: serialize_key() serialize_value();
    SerializeTuple: serialize_element();
    SerializeStruct: serialize_field(name);
    SerializeTupleStruct: serialize_field();
    SerializeTupleVariant: serialize_field();
    SerializeStructVariant: serialize_field(name);
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashSet};

    use super::*;

    #[derive(serde::Serialize)]
    enum Holder<T> {
        Fields { inner: Option<T> },
    }

    fn deep(items: impl Serialize) -> impl Serialize {
        vec![BTreeMap::from([(1, (Holder::Fields { inner: Some(items) }, 2.5))])]
    }

    #[test]
    fn a_set_is_sorted_at_any_depth_and_nothing_else_changes() {
        let set: HashSet<_> = ('a'..='z').collect();
        let sorted = serde_json::to_string(&Sorted(deep(set))).unwrap();
        assert_eq!(sorted, serde_json::to_string(&deep(Vec::from_iter('a'..='z'))).unwrap());

        let list = deep(vec![3, 1, 2]);
        assert_eq!(serde_json::to_vec(&Sorted(&list)).unwrap(), serde_json::to_vec(&list).unwrap());
    }
}
