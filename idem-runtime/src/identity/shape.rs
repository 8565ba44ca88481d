//! A value as serde describes it, which says more than its JSON does.
//!
//! `Some(())` and `None` are both `null`, and two variants of an untagged enum may be one object.
//! Their shapes differ, so comparing shapes shows whether a value survived its round trip.

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use serde::ser::{self, Serialize, Serializer};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Shape {
    /// Of every type, name and value in it. The items of a list or a map count in no order, since
    /// a hashed collection reads back in another.
    digest: u64,
    /// It holds a variant that is written as `{"Name":null}`, which is no absent member.
    pub(crate) has_null_variant: bool,
    is_null: bool,
}

type Result<T = Shape> = std::result::Result<T, std::fmt::Error>;
type Name = &'static str;

impl Shape {
    /// Fails only for a value that fails as JSON too.
    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> Result {
        value.serialize(Self::default())
    }

    fn then(self, next: impl Hash) -> Self {
        Self { digest: FixedState::default().hash_one((self.digest, next)), ..self }
    }

    /// Adds a part whose place counts.
    fn push<T: Serialize + ?Sized>(&mut self, part: &T) -> Result<()> {
        let part = Self::of(part)?;
        *self = self.then(part.digest);
        self.note(part);
        Ok(())
    }

    /// Adds a part whose place does not count.
    fn insert(&mut self, part: Self) {
        self.digest = self.digest.wrapping_add(part.digest);
        self.note(part);
    }

    fn note(&mut self, part: Self) {
        self.has_null_variant |= part.has_null_variant;
    }

    fn null_if(self, is_null: bool) -> Self {
        Self { is_null, ..self }
    }

    /// Adds a part that JSON writes in this one's place.
    fn wrapping<T: Serialize + ?Sized>(mut self, inner: &T) -> Result {
        let inner = Self::of(inner)?;
        self.note(inner);
        Ok(self.then(inner.digest).null_if(inner.is_null))
    }
}

/// Methods whose arguments are all there is to hash.
macro_rules! hashed {
    ($($method:ident($($argument:ident: $ty:ty),*)),*) => {$(
        fn $method(self, $($argument: $ty),*) -> Result {
            Ok(self.then((stringify!($method), $($argument),*)))
        }
    )*};
}

impl Serializer for Shape {
    type Ok = Self;
    type Error = std::fmt::Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = MapShape;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    hashed! {
        serialize_unit_variant(name: Name, index: u32, variant: Name), serialize_bool(value: bool),
        serialize_char(value: char), serialize_str(value: &str), serialize_bytes(value: &[u8]),
        serialize_i8(value: i8), serialize_i16(value: i16), serialize_i32(value: i32),
        serialize_i64(value: i64), serialize_i128(value: i128), serialize_u8(value: u8),
        serialize_u16(value: u16), serialize_u32(value: u32), serialize_u64(value: u64),
        serialize_u128(value: u128), serialize_tuple(length: usize),
        serialize_tuple_struct(name: Name, length: usize), serialize_struct(name: Name, length: usize),
        serialize_tuple_variant(name: Name, index: u32, variant: Name, length: usize),
        serialize_struct_variant(name: Name, index: u32, variant: Name, length: usize)
    }

    fn serialize_none(self) -> Result {
        Ok(self.then("none").null_if(true))
    }

    fn serialize_unit(self) -> Result {
        self.serialize_unit_struct("")
    }

    fn serialize_unit_struct(self, name: Name) -> Result {
        Ok(self.then(("unit", name)).null_if(true))
    }

    fn serialize_f32(self, value: f32) -> Result {
        Ok(self.then(("f32", value.to_bits())).null_if(!value.is_finite()))
    }

    fn serialize_f64(self, value: f64) -> Result {
        Ok(self.then(("f64", value.to_bits())).null_if(!value.is_finite()))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.then("some").wrapping(value)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Result {
        self.then(name).wrapping(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        _: Name,
        value: &T,
    ) -> Result {
        let mut variant = self.then((name, index)).wrapping(value)?;
        variant.has_null_variant |= variant.is_null;
        Ok(variant.null_if(false))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result {
        Ok(self.then("list"))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<MapShape> {
        Ok(MapShape { entries: self.then("map"), key: Self::default() })
    }
}

impl ser::SerializeSeq for Shape {
    type Ok = Self;
    type Error = std::fmt::Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, item: &T) -> Result<()> {
        Self::of(item).map(|item| self.insert(item))
    }

    fn end(self) -> Result {
        Ok(self.then("end"))
    }
}

pub(crate) struct MapShape {
    entries: Shape,
    /// The key whose value comes next.
    key: Shape,
}

impl ser::SerializeMap for MapShape {
    type Ok = Shape;
    type Error = std::fmt::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        Shape::of(key).map(|key| self.key = key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        self.key.wrapping(value).map(|entry| self.entries.insert(entry))
    }

    fn end(self) -> Result {
        Ok(self.entries.then("end"))
    }
}

/// Tuples and structs, whose parts have their places.
macro_rules! ordered {
    ($($compound:ident::$method:ident($($name:ident)?)),*) => {$(
        impl ser::$compound for Shape {
            type Ok = Self;
            type Error = std::fmt::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? part: &T) -> Result<()> {
                $(*self = self.then($name);)?
                self.push(part)
            }

            fn end(self) -> Result {
                Ok(self)
            }
        }
    )*};
}

ordered! {
    SerializeTuple::serialize_element(), SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(), SerializeStruct::serialize_field(name),
    SerializeStructVariant::serialize_field(name)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn shape(value: impl Serialize) -> Shape {
        Shape::of(&value).unwrap()
    }

    #[test]
    fn values_with_the_same_json_differ_at_any_depth() {
        let deep = |value: Option<Option<u8>>| shape([(1, Ok::<_, ()>(vec![value]))]);
        assert!(deep(Some(None)) != deep(None) && deep(None) == deep(None));
        assert!(shape(Some(f32::NAN)) != shape(None::<f32>) && shape(1_u8) != shape(1_i8));
    }

    #[test]
    fn an_item_belongs_to_its_own_list_and_key() {
        assert!(shape(vec![vec![1], vec![2, 3]]) != shape(vec![vec![1, 2], vec![3]]));
        assert!(shape(BTreeMap::from([(1, 2), (3, 4)])) != shape(BTreeMap::from([(1, 4), (3, 2)])));
    }
}
