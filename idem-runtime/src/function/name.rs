//! A function's operation: its full path, `Self` type included.

use std::borrow::Cow;

use crate::Error;
use crate::identity::Scope;

/// The scope of a function that has a `name` and no `scope`.
///
/// The parameters of its `impl` block or trait are hidden from the attribute. They are part of a function's
/// path, but not of a `name`, so `Queue::<Email>::send` would share results with `Queue::<Sms>::send`.
pub fn scope_of_named(closure: &'static str) -> Result<Scope, Error> {
    // `<impl Type>` is only how a method from another module is written.
    let has_parameters =
        closure.contains('<') && of_function(closure).replace("<impl ", "").contains('<');
    if has_parameters {
        return Err(Error::misconfigured(
            "this function has a `name` and is in a trait or a generic `impl`, so one type's call could get \
             another's result; write a `scope` that tells them apart, or `scope = global`",
        ));
    }
    Ok(Scope::Global)
}

/// Takes the type name of a closure in the function.
///
/// The function's own generic arguments are dropped, so that calling it with a `&str` or a `String`
/// is one operation. So are lifetimes, which compilers print differently.
pub(super) fn of_function(closure: &'static str) -> Cow<'static, str> {
    let mut name = closure;
    while let Some(outer) = name.strip_suffix("::{{closure}}") {
        name = outer;
    }
    if name.ends_with('>') {
        let mut depth = 0;
        let opens = name.char_indices().rfind(|&(at, bracket)| {
            match bracket {
                '>' if !name[..at].ends_with('-') => depth += 1,
                '<' => depth -= 1,
                _ => {}
            }
            depth == 0
        });
        name = opens.map_or(name, |(at, _)| &name[..at]);
    }
    if memchr::memchr(b'\'', name.as_bytes()).is_none() {
        return name.into();
    }
    ["'_, ", "<'_>", "'_ "]
        .iter()
        .fold(name.to_owned(), |name, lifetime| name.replace(lifetime, ""))
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Records depend on these names, and the compiler does not promise the text they come from.
    #[test]
    fn names_are_pinned() {
        macro_rules! name {
            () => {
                of_function(std::any::type_name_of_val(&|| ())).replace(module_path!(), "m")
            };
        }
        struct Repo<'a, T>(#[expect(dead_code)] &'a T);
        trait Consumer {
            fn provided(&self) -> String {
                name!()
            }
        }
        impl<T> Consumer for Repo<'_, T> {}
        impl<T> Repo<'_, T> {
            fn save(_: impl Sized) -> String {
                name!()
            }
        }
        let repo = "m::names_are_pinned::Repo<u8>";
        assert_eq!(name!(), "m::names_are_pinned");
        assert_eq!(Repo::<u8>::save(u8::from as fn(bool) -> u8), format!("{repo}::save"));
        assert_eq!(
            Repo(&0_u8).provided(),
            format!("<{repo} as m::names_are_pinned::Consumer>::provided")
        );
    }
}
