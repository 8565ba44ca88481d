//! Canonical JSON: no white space, members in order of name, and one spelling of each string.
//!
//! Numbers keep their digits, which a parse into floats would round. Members of one name keep
//! their order. Tokens are not validated: two texts come out alike only if they hold the same
//! tokens in the same structure, and that is all a fingerprint needs.

use std::ops::Range;

use crate::Error;

/// The deepest nesting that any setting allows. The scanner recurses once per level.
pub(crate) const MAX_DEPTH: usize = 1024;

pub(crate) struct Canonical {
    pub(crate) bytes: Vec<u8>,
    /// It holds a null, an empty string or an empty collection.
    pub(crate) has_blank: bool,
}

/// The canonical form of `input`, or `None` if it is not JSON.
pub(crate) fn canonical(input: &[u8], max_depth: usize) -> Result<Option<Canonical>, Error> {
    let mut scanner = Scanner {
        rest: input,
        out: Vec::with_capacity(input.len()),
        members: Vec::new(),
        scratch: Vec::new(),
        has_blank: false,
    };
    match scanner.value(max_depth) {
        Ok(()) if scanner.peek().is_none() => {
            Ok(Some(Canonical { bytes: scanner.out, has_blank: scanner.has_blank }))
        }
        Err(Stop::TooDeep) => Err(Error::TooDeep { limit: max_depth }),
        _ => Ok(None),
    }
}

enum Stop {
    Malformed,
    TooDeep,
}

/// Where a member of an open object stands in the output.
struct Member {
    name: Range<usize>,
    end: usize,
}

struct Scanner<'a> {
    rest: &'a [u8],
    out: Vec<u8>,
    /// The members of every open object, innermost last.
    members: Vec<Member>,
    scratch: Vec<u8>,
    has_blank: bool,
}

impl<'a> Scanner<'a> {
    fn value(&mut self, depth: usize) -> Result<(), Stop> {
        let start = self.out.len();
        match self.peek() {
            Some(b'{' | b'[') if depth == 0 => return Err(Stop::TooDeep),
            Some(b'{') => self.object(depth - 1)?,
            Some(b'[') => self.list(b'[', b']', |scanner| scanner.value(depth - 1))?,
            Some(b'"') => self.string()?,
            _ => self.scalar()?,
        }
        self.has_blank |= matches!(&self.out[start..], b"null" | b"\"\"" | b"[]" | b"{}");
        Ok(())
    }

    fn object(&mut self, depth: usize) -> Result<(), Stop> {
        let (start, first) = (self.out.len() + 1, self.members.len());
        self.list(b'{', b'}', |scanner| {
            let name_start = scanner.out.len();
            scanner.string()?;
            let name = name_start..scanner.out.len();
            scanner.expect(b':')?;
            scanner.value(depth)?;
            scanner.members.push(Member { name, end: scanner.out.len() });
            Ok(())
        })?;

        let members = &mut self.members[first..];
        let name = |member: &Member| &self.out[member.name.clone()];
        if !members.is_sorted_by_key(name) {
            members.sort_by_key(name);
            self.scratch.clear();
            for member in members {
                self.scratch.extend_from_slice(&self.out[member.name.start..member.end]);
                self.scratch.push(b',');
            }
            self.scratch.pop();
            self.out[start..][..self.scratch.len()].copy_from_slice(&self.scratch);
        }
        self.members.truncate(first);
        Ok(())
    }

    fn list(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.expect(open)?;
        if self.peek() != Some(close) {
            item(self)?;
            while self.expect(b',').is_ok() {
                item(self)?;
            }
        }
        self.expect(close)
    }

    fn string(&mut self) -> Result<(), Stop> {
        if self.peek() != Some(b'"') {
            return Err(Stop::Malformed);
        }
        let (mut end, mut respell) = (1, false);
        loop {
            let tail = self.rest.get(end..).ok_or(Stop::Malformed)?;
            end += memchr::memchr2(b'"', b'\\', tail).ok_or(Stop::Malformed)? + 1;
            if self.rest[end - 1] == b'"' {
                break;
            }
            // Every other escape is already the one that serde_json would write.
            respell |= matches!(self.rest.get(end), Some(b'u' | b'/'));
            end += 1;
        }
        let written = self.take(end);
        if respell {
            serde_json::from_slice::<String>(written)
                .and_then(|text| serde_json::to_writer(&mut self.out, &text))
                .map_err(|_| Stop::Malformed)
        } else {
            self.out.extend_from_slice(written);
            Ok(())
        }
    }

    fn scalar(&mut self) -> Result<(), Stop> {
        let part = |byte: &&u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.');
        let written = self.take(self.rest.iter().take_while(part).count());
        self.out.extend_from_slice(written);
        if written.is_empty() { Err(Stop::Malformed) } else { Ok(()) }
    }

    fn expect(&mut self, byte: u8) -> Result<(), Stop> {
        if self.peek() != Some(byte) {
            return Err(Stop::Malformed);
        }
        self.take(1);
        self.out.push(byte);
        Ok(())
    }

    /// Skips white space, and returns the byte after it.
    fn peek(&mut self) -> Option<u8> {
        while let [b' ' | b'\t' | b'\n' | b'\r', rest @ ..] = self.rest {
            self.rest = rest;
        }
        self.rest.first().copied()
    }

    fn take(&mut self, count: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(count);
        self.rest = rest;
        taken
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn text(input: &str) -> Option<String> {
        let canonical = canonical(input.as_bytes(), 128).unwrap()?;
        Some(String::from_utf8(canonical.bytes).unwrap())
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            "[a-c/\\\\\"\n\u{1}\u{7f}é😀]{0,4}".prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 32, 5, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec(("[a-c \"é]{0,2}", inner), 0..5).prop_map(Value::from_iter),
            ]
        })
    }

    /// Writes `value` with its members reversed, every character escaped and spaces throughout.
    fn respelled(value: &Value) -> String {
        let string = |text: &str| {
            let escapes: String =
                text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect();
            format!("\"{escapes}\"")
        };
        match value {
            Value::String(text) => string(text),
            Value::Array(items) => {
                format!("[\r\n{} ]", items.iter().map(respelled).collect::<Vec<_>>().join(" ,\t"))
            }
            Value::Object(members) => {
                let member = |(name, value): (&String, _)| string(name) + " : " + &respelled(value);
                format!("{{ {} }}", members.iter().rev().map(member).collect::<Vec<_>>().join(", "))
            }
            other => format!(" {other} "),
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn spelling_does_not_count_and_meaning_is_kept(value in any_json()) {
            let plain = text(&value.to_string()).unwrap();
            prop_assert_eq!(&text(&respelled(&value)).unwrap(), &plain);
            prop_assert_eq!(serde_json::from_str::<Value>(&plain).unwrap(), value);
        }

        #[test]
        fn a_canonical_text_is_its_own_form(input in "[\\[\\]{}\",:\\\\u/01a ]{0,12}") {
            if let Some(once) = text(&input) {
                prop_assert_eq!(text(&once), Some(once));
            }
        }
    }

    #[test]
    fn numbers_and_repeated_names_are_kept() {
        let input = r#"{"b":9007199254740993,"a":0.10000000000000000001,"a":1e400}"#;
        let sorted = r#"{"a":0.10000000000000000001,"a":1e400,"b":9007199254740993}"#;
        assert_eq!(text(input).unwrap(), sorted);
    }

    #[test]
    fn other_text_has_no_form() {
        for input in
            ["", "[1 2]", "[1,]", "{1:2}", "\"a", "\"\\", "1 1", "\"\\ud800\"", "\u{feff}1"]
        {
            assert_eq!(text(input), None, "{input}");
        }
    }

    #[test]
    fn depth_is_limited() {
        let nested = |depth| "{\"a\":".repeat(depth) + "1" + &"}".repeat(depth);
        assert!(canonical(nested(MAX_DEPTH).as_bytes(), MAX_DEPTH).unwrap().is_some());
        assert!(canonical(nested(MAX_DEPTH + 1).as_bytes(), MAX_DEPTH).is_err());
    }
}
