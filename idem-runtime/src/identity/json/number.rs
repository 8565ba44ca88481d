//! One spelling for each exact decimal value.
//!
//! A number is its digits, with no zero at either end, times a power of ten. It is written in plain
//! notation if that power is within ±20, and otherwise as `<digits>e<power>`.

const MAX_PLAIN_POWER: usize = 20;

/// The canonical spelling of `token`, or `None` to keep it as it is written.
#[inline]
pub(super) fn respell(token: &[u8]) -> Option<String> {
    // Most numbers are short and plain, and so canonical already.
    let is_plain = token.len() <= MAX_PLAIN_POWER && !token.iter().any(|byte| byte | 0x20 == b'e');
    let has_spare_zero = token.ends_with(b"0") && (token.contains(&b'.') || token == b"-0");
    if is_plain && !has_spare_zero {
        return None;
    }
    canonical(str::from_utf8(token).ok()?)
}

/// `None` if `token` is not a number, or its exponent does not fit 64 bits.
fn canonical(token: &str) -> Option<String> {
    let (sign, unsigned) = token.split_at(usize::from(token.starts_with('-')));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(whole) || !is_digits(fraction) {
        return None;
    }
    let exponent: i64 = exponent.parse().ok()?;

    let written = [whole, fraction].concat();
    let without_trailing_zeros = written.trim_end_matches('0');
    let digits = without_trailing_zeros.trim_start_matches('0');
    if digits.is_empty() {
        return Some("0".to_owned());
    }
    let power = i128::from(exponent) + whole.len() as i128 - without_trailing_zeros.len() as i128;
    let places = usize::try_from(power.unsigned_abs()).unwrap_or(usize::MAX);
    Some(if places > MAX_PLAIN_POWER {
        format!("{sign}{digits}e{power}")
    } else if power >= 0 {
        format!("{sign}{digits}{:0<places$}", "")
    } else if places < digits.len() {
        let (whole, fraction) = digits.split_at(digits.len() - places);
        format!("{sign}{whole}.{fraction}")
    } else {
        format!("{sign}0.{digits:0>places$}")
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn spelled(token: &str) -> String {
        respell(token.as_bytes()).unwrap_or_else(|| token.to_owned())
    }

    #[test]
    fn spellings() {
        for (token, expected) in [
            ("19.90", "19.9"),
            ("-0.0", "0"),
            ("-0", "0"),
            ("0e999", "0"),
            ("1.5E+3", "1500"),
            ("-15e-3", "-0.015"),
            ("1000000000000000000000", "1e21"),
            ("1e400", "1e400"),
            ("1e99999999999999999999", "1e99999999999999999999"),
            ("true", "true"),
            ("1.e1", "1.e1"),
        ] {
            assert_eq!(spelled(token), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_has_one_spelling_and_keeps_it(digits in "[1-9][05]{0,24}", power in -30..30_i32, zeros in 0..30_usize) {
            let canonical = spelled(&format!("{digits}e{power}"));
            let shifted = format!("0.{:0<zeros$}{digits}0e{}", "", power + (zeros + digits.len()) as i32);
            prop_assert_eq!(&spelled(&shifted), &canonical);
            prop_assert_eq!(&spelled(&canonical), &canonical);
            prop_assert_eq!(spelled(&format!("{digits}{:0<zeros$}", "")), spelled(&format!("{digits}e{zeros}")));
            prop_assert_eq!(canonical.parse::<f64>(), shifted.parse::<f64>());
            prop_assert_ne!(spelled(&format!("{digits}1e{}", power - 1)), canonical);
        }
    }
}
