//! A function's operation: its full path, `Self` type included.
//!
//! Records depend on it, so it must not change with the compiler. A free function's comes from the
//! source alone. A method's must be read from `type_name`, whose text Rust does not promise, so it is
//! used only where it is known to be what Rust 1.95 gives. Otherwise the call is refused.

use std::borrow::Cow;
use std::sync::LazyLock;

use crate::Error;
use crate::identity::Scope;

/// Where a function is written.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    /// Its module's path and its name.
    pub path: &'static str,
    /// The type name of a closure in it.
    pub closure: &'static str,
}

/// The scope of a function that has a `name` and no `scope`.
///
/// The parameters of its `impl` block or trait are hidden from the attribute. They are part of a function's
/// path, but not of a `name`, so `Queue::<Email>::send` would share results with `Queue::<Sms>::send`.
pub fn scope_of_named(Site { closure, .. }: Site) -> Result<Scope, Error> {
    // `<impl Type>` is only how a method from another module is written.
    let has_parameters =
        closure.contains('<') && enclosing_function(closure).replace("<impl ", "").contains('<');
    if has_parameters {
        return Err(Error::misconfigured(
            "this function has a `name` and is in a trait or a generic `impl`, so one type's call could get \
             another's result; write a `scope` that tells them apart, or `scope = global`",
        ));
    }
    Ok(Scope::Global)
}

/// The operation of a function that has no `name`.
pub(super) fn of_function(site: Site) -> Result<Cow<'static, str>, Error> {
    let closures = site.closure.strip_prefix(site.path).and_then(|rest| rest.strip_prefix("::"));
    if closures.is_some_and(|closures| closures.split("::").all(|closure| closure.starts_with('{')))
    {
        return Ok(site.path.into());
    }
    let name = enclosing_function(site.closure);
    if !*PRINTS_KNOWN_NAMES {
        return Err(Error::misconfigured(format!(
            "this compiler prints types in a new way, so {name} may not find its records; give it a \
             `name`, and to keep them, use the operation that its spans had in the last build"
        )));
    }
    match unknown_std_type(&name) {
        None => Ok(name),
        Some(path) => Err(Error::misconfigured(format!(
            "the path of {path} can change with the compiler, and this function's records would be lost \
             with it; write `name = \"{name}\"` and a `scope` to keep them, or use a type of your own"
        ))),
    }
}

/// The standard library's common types. If one moves, its new path is refused.
const STD_TYPES: [&str; 14] = [
    "alloc::borrow::Cow",
    "alloc::boxed::Box",
    "alloc::collections::btree::map::BTreeMap",
    "alloc::collections::btree::set::BTreeSet",
    "alloc::rc::Rc",
    "alloc::string::String",
    "alloc::sync::Arc",
    "alloc::vec::Vec",
    "core::marker::Send",
    "core::marker::Sync",
    "core::option::Option",
    "core::result::Result",
    "std::collections::hash::map::HashMap",
    "std::collections::hash::set::HashSet",
];

fn unknown_std_type(name: &str) -> Option<&str> {
    let types = &name[name.find('<')?..];
    types.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter)).find(|path| {
        let is_std = matches!(path.split_once("::"), Some(("std" | "core" | "alloc", _)));
        is_std && !STD_TYPES.contains(path)
    })
}

/// Takes the type name of a closure in the function.
///
/// The function's own generic arguments are dropped, so that calling it with a `&str` or a `String`
/// is one operation. So are lifetimes, which compilers print differently.
fn enclosing_function(closure: &'static str) -> Cow<'static, str> {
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

/// Whether this compiler names a sample of each kind of function as Rust 1.95 does.
static PRINTS_KNOWN_NAMES: LazyLock<bool> = LazyLock::new(|| {
    samples::all().into_iter().all(|(closure, expected)| {
        enclosing_function(closure).replace(concat!(module_path!(), "::samples"), "m") == expected
    })
});

mod samples {
    use std::any::type_name_of_val;

    struct Repo<'a, T, const N: i8>(#[expect(dead_code)] &'a T);

    trait Consumer {
        fn provided() -> &'static str {
            type_name_of_val(&|| ())
        }

        fn required() -> &'static str;
    }

    impl<T, const N: i8> Consumer for Repo<'_, T, N> {
        fn required() -> &'static str {
            type_name_of_val(&|| ())
        }
    }

    impl<T, const N: i8> Repo<'_, T, N> {
        fn generic(_: impl Sized) -> &'static str {
            fn nested() -> &'static str {
                type_name_of_val(&|| ())
            }
            if N == 0 { nested() } else { type_name_of_val(&|| ()) }
        }
    }

    mod other {
        impl super::Repo<'_, u8, 1> {
            pub(super) fn elsewhere() -> &'static str {
                std::any::type_name_of_val(&|| ())
            }
        }
    }

    /// The type name of a closure in each, and the operation that it must give.
    pub(super) fn all() -> [(&'static str, &'static str); 6] {
        type Plain = Repo<'static, u8, 1>;
        type Mixed = (&'static mut [u8], [bool; 2], fn(u8) -> u8, Vec<&'static (dyn Send + Sync)>);
        [
            (Plain::generic(u8::from as fn(bool) -> u8), "m::Repo<u8, 1>::generic"),
            (Repo::<u8, 0>::generic(()), "m::Repo<_, N>::generic::nested"),
            (Plain::provided(), "<m::Repo<u8, 1> as m::Consumer>::provided"),
            (Plain::required(), "<m::Repo<u8, 1> as m::Consumer>::required"),
            (Plain::elsewhere(), "m::other::<impl m::Repo<u8, 1>>::elsewhere"),
            (
                Repo::<Mixed, -1>::generic(()),
                "m::Repo<(&mut [u8], [bool; 2], fn(u8) -> u8, alloc::vec::Vec<&dyn core::marker::Send + core::marker::Sync>), -1>::generic",
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(closure: &'static str) -> Option<Cow<'static, str>> {
        of_function(Site { path: "shop::pay", closure }).ok()
    }

    #[test]
    fn this_compiler_prints_the_known_names() {
        let printed = samples::all().map(|(closure, _)| enclosing_function(closure));
        assert!(*PRINTS_KNOWN_NAMES, "{printed:#?}");
    }

    #[test]
    fn a_name_is_the_same_under_another_compiler_or_is_refused() {
        assert_eq!(name("shop::pay::{closure#0}::{closure#1}").unwrap(), "shop::pay");
        assert_eq!(
            name("shop::pay::{{closure}}::A::pay::{{closure}}").unwrap(),
            "shop::pay::{{closure}}::A::pay"
        );
        let known = name("shop::Repo<alloc::string::String>::pay::{{closure}}");
        assert_eq!(known.unwrap(), "shop::Repo<alloc::string::String>::pay");
        assert_eq!(name("shop::Repo<alloc::string::owned::String>::pay::{{closure}}"), None);
        assert_eq!(
            name("shop::Repo<alloc::vec::Vec<u8, alloc::alloc::Global>>::pay::{{closure}}"),
            None
        );
    }
}
