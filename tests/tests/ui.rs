//! Compile errors, and code that must compile. `TRYBUILD=overwrite` rewrites the expected output.

#[test]
fn each_mistake_gives_its_error() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("tests/ui/fail/*.rs");
    cases.pass("tests/ui/pass/*.rs");
}

// Part of this crate as well, so that clippy checks it.
#[expect(dead_code)]
#[path = "ui/pass/lints.rs"]
mod lints;
