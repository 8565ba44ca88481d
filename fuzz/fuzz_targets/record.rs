#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| idem_runtime::http::fuzz::record(input));
