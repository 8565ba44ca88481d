//! Finds what JSON would lose of a value, which its text alone cannot show.

use serde::ser::{self, Serialize, Serializer};

#[derive(Default)]
pub(crate) struct Losses {
    /// It holds something written as `null` that would read back as another value: `Some(())`,
    /// `Some(None)`, or a float that is not finite.
    pub(crate) meaning: bool,
    /// It holds a `HashSet`, whose order differs each time.
    pub(crate) order: bool,
    /// The value last seen is written as `null`.
    was_null: bool,
}

impl Losses {
    pub(crate) fn of<T: Serialize + ?Sized>(value: &T) -> Self {
        let mut losses = Self::default();
        // A value that fails here fails as JSON too, and is reported there.
        _ = value.serialize(&mut losses);
        losses
    }

    fn saw(&mut self, is_null: bool) -> Done {
        self.was_null = is_null;
        Ok(())
    }
}

type Done<T = ()> = Result<T, std::fmt::Error>;

macro_rules! leaves {
    ($($method:ident($($argument:ty),*) $is_null:literal),*) => {$(
        fn $method(self, $(_: $argument),*) -> Done {
            self.saw($is_null)
        }
    )*};
}

macro_rules! openings {
    ($($method:ident($($argument:ty),*) $compound:ident),*) => {$(
        type $compound = Self;

        fn $method(self, $(_: $argument),*) -> Done<Self> {
            Ok(self)
        }
    )*};
}

type Name = &'static str;

impl Serializer for &mut Losses {
    type Ok = ();
    type Error = std::fmt::Error;

    leaves! {
        serialize_none() true, serialize_unit() true, serialize_unit_struct(Name) true,
        serialize_unit_variant(Name, u32, Name) false, serialize_bool(bool) false,
        serialize_char(char) false, serialize_str(&str) false, serialize_bytes(&[u8]) false,
        serialize_i8(i8) false, serialize_i16(i16) false, serialize_i32(i32) false,
        serialize_i64(i64) false, serialize_i128(i128) false, serialize_u8(u8) false,
        serialize_u16(u16) false, serialize_u32(u32) false, serialize_u64(u64) false,
        serialize_u128(u128) false
    }

    openings! {
        serialize_seq(Option<usize>) SerializeSeq, serialize_tuple(usize) SerializeTuple,
        serialize_tuple_struct(Name, usize) SerializeTupleStruct,
        serialize_tuple_variant(Name, u32, Name, usize) SerializeTupleVariant,
        serialize_map(Option<usize>) SerializeMap, serialize_struct(Name, usize) SerializeStruct,
        serialize_struct_variant(Name, u32, Name, usize) SerializeStructVariant
    }

    fn serialize_f32(self, float: f32) -> Done {
        self.serialize_f64(float.into())
    }

    fn serialize_f64(self, float: f64) -> Done {
        self.meaning |= !float.is_finite();
        self.saw(false)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        value.serialize(&mut *self)?;
        self.meaning |= self.was_null;
        Ok(())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        value: &T,
    ) -> Done {
        value.serialize(&mut *self)?;
        self.saw(false)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Done {
        // To serde a set is a list, and only the type's name tells them apart.
        self.order |= std::any::type_name::<I>()
            .split('<')
            .next()
            .is_some_and(|name| name.ends_with("HashSet"));
        items.into_iter().try_for_each(|item| item.serialize(&mut *self))?;
        self.saw(false)
    }
}

macro_rules! compounds {
    ($($compound:ident { $($method:ident($($name:ty)?))* })*) => {$(
        impl ser::$compound for &mut Losses {
            type Ok = ();
            type Error = std::fmt::Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Done {
                value.serialize(&mut **self)
            })*

            fn end(self) -> Done {
                self.saw(false)
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key() serialize_value() }
    SerializeStruct { serialize_field(Name) }
    SerializeStructVariant { serialize_field(Name) }
}

/// Writes a key, scope, lock or fingerprint, which must come out the same every time.
pub(crate) fn write_identity<T: Serialize + ?Sized>(
    out: &mut Vec<u8>,
    value: &T,
) -> serde_json::Result<()> {
    if Losses::of(value).order {
        let fix = "a `HashSet` has no fixed order, so it cannot identify a call; use a `BTreeSet`, or name the other fields";
        return Err(ser::Error::custom(fix));
    }
    serde_json::to_writer(out, value)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, HashSet};

    use super::*;

    #[test]
    fn losses_are_found_at_any_depth() {
        let deep = [(1, Ok::<_, ()>(Some(None::<u8>)))];
        assert!(
            Losses::of(&deep).meaning
                && Losses::of(&Some(())).meaning
                && Losses::of(&[f32::NAN]).meaning
        );
        assert!(!Losses::of(&(None::<u8>, Some(1.5), Some([()]), Some(Ok::<_, ()>(())))).meaning);
        assert!(Losses::of(&vec![Some(HashSet::from([1]))]).order);
        assert!(!Losses::of(&(BTreeSet::from([1]), Vec::<HashSet<u8>>::new())).order);
    }
}
