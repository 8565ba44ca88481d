#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(millis) = idem_duration::millis(text) {
        assert_eq!(idem_duration::millis(&format!("{millis}ms")), Ok(millis));
    }
});
