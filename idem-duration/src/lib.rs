//! The durations that idem's attributes and its command take, such as `1h30m`.

const UNITS: [(&str, u64); 5] =
    [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", DAY)];
const DAY: u64 = 86_400_000;
const LONGEST: u64 = 3650 * DAY;

/// The duration in milliseconds.
///
/// # Errors
///
/// `text` is not a duration. The error says what to write instead.
pub fn millis(text: &str) -> Result<u64, &'static str> {
    const FORM: &str =
        "write whole numbers of `ms`, `s`, `m`, `h` or `d`, as in \"30m\" or \"1h30m\"";
    let mut rest = text.trim();
    let mut total = 0_u64;
    loop {
        let (digits, tail) = split(rest, |c| c.is_ascii_digit());
        let (unit, tail) = split(tail, char::is_alphabetic);
        let (_, scale) =
            UNITS.iter().find(|(name, _)| *name == unit && !digits.is_empty()).ok_or(FORM)?;
        total = (digits.parse::<u64>().ok())
            .and_then(|count| count.checked_mul(*scale)?.checked_add(total))
            .filter(|total| *total <= LONGEST)
            .ok_or("write at most \"3650d\"")?;
        rest = tail.trim_start();
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

fn split(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn parts_add_up(parts in prop::collection::vec((0..500u64, 0..5usize, " ?"), 1..5)) {
            let text: String = parts.iter().map(|(count, unit, gap)| format!("{count}{}{gap}", UNITS[*unit].0)).collect();
            let total = parts.iter().map(|(count, unit, _)| count * UNITS[*unit].1).sum();
            prop_assert_eq!(millis(&text), Ok(total));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "30",
            "m",
            "30M",
            "1.5h",
            "-1s",
            "30 m",
            "30min",
            "1h30",
            "3651d",
            "٣s",
            "99999999999999999999s",
        ] {
            assert!(millis(text).is_err(), "{text}");
        }
    }
}
