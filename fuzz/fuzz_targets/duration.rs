#![no_main]

#[path = "../../idem-macros/src/duration.rs"]
mod duration;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(millis) = duration::millis(text) {
        assert_eq!(duration::millis(&format!("{millis}ms")), Ok(millis));
    }
});
