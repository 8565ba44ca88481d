//! Reading the key header.

use std::borrow::Cow;

use crate::Error;

/// The key in the key header's `values`, if there is such a header.
pub(crate) fn read<'h>(
    values: impl Iterator<Item = &'h [u8]>,
) -> Result<Option<Cow<'h, str>>, Error> {
    let mut keys = values.map(parse);
    let first = keys.next().transpose()?;
    for key in keys {
        if Some(key?) != first {
            return Err(invalid("its header is repeated with different values; send one"));
        }
    }
    Ok(first)
}

/// Reads a bare key, or an RFC 9651 string, whose parameters do not count.
pub(crate) fn parse(value: &[u8]) -> Result<Cow<'_, str>, Error> {
    let text = str::from_utf8(value.trim_ascii())
        .ok()
        .filter(|text| text.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~')))
        .ok_or_else(|| invalid("use printable ASCII only"))?;
    let key = if text.starts_with('"') {
        unquote(text).map(Cow::Owned).ok_or_else(|| {
            invalid("a quoted key is one RFC 9651 string, which escapes only `\\\"` and `\\\\`")
        })?
    } else {
        Cow::Borrowed(text)
    };
    if key.len() > 255 {
        return Err(invalid("use at most 255 characters"));
    }
    Ok(key)
}

fn unquote(quoted: &str) -> Option<String> {
    let item: sfv::Item = sfv::Parser::new(quoted).parse().ok()?;
    Some(item.bare_item.as_string()?.as_str().to_owned())
}

fn invalid(reason: &'static str) -> Error {
    Error::KeyInvalid { reason }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn quoted_and_bare_are_one_key(key in "[!#-~]([ -~]{0,253}[!-~])?") {
            let quoted = format!("\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""));
            prop_assert_eq!(parse(quoted.as_bytes()).unwrap(), &*key);
            prop_assert_eq!(parse(key.as_bytes()).unwrap(), &*key);
        }

        #[test]
        fn an_accepted_key_is_short_and_printable(value in "[ \t\"\\\\aé\u{7f}]{0,6}|a{250,260}") {
            if let Ok(key) = parse(value.as_bytes()) {
                prop_assert!(key.len() <= 255 && key.bytes().all(|byte| (32..127).contains(&byte)));
            }
        }
    }
}
