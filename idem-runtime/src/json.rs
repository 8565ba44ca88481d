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
        input,
        at: 0,
        copied: 0,
        out: Vec::with_capacity(input.len() + input.len().min(1024)),
        members: Vec::with_capacity(16),
        has_blank: false,
    };
    match scanner.value(max_depth) {
        Ok(()) if scanner.peek().is_none() => {
            scanner.flush();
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
    /// The start of the name, which settles most comparisons.
    initials: u64,
}

/// Most input is canonical as it stands, so it is copied late and in long runs.
struct Scanner<'a> {
    input: &'a [u8],
    at: usize,
    /// `input[copied..at]` belongs at the end of `out`, and is not there yet.
    copied: usize,
    out: Vec<u8>,
    /// The members of every open object, innermost last.
    members: Vec<Member>,
    has_blank: bool,
}

impl Scanner<'_> {
    #[inline(always)]
    fn value(&mut self, depth: usize) -> Result<(), Stop> {
        match self.peek() {
            Some(b'"') => self.has_blank |= self.string()? == 2,
            Some(b'{' | b'[') if depth == 0 => return Err(Stop::TooDeep),
            Some(b'{') => self.object(depth - 1)?,
            Some(b'[') => self.array(depth - 1)?,
            _ => self.scalar()?,
        }
        Ok(())
    }

    fn array(&mut self, depth: usize) -> Result<(), Stop> {
        self.list(b']', |scanner| scanner.value(depth))
    }

    fn object(&mut self, depth: usize) -> Result<(), Stop> {
        let (start, first) = (self.position() + 1, self.members.len());
        self.list(b'}', |scanner| {
            let length = if scanner.peek() == Some(b'"') { scanner.string()? } else { 0 };
            let name = scanner.position() - length..scanner.position();
            if length == 0 || !scanner.eat(b':') {
                return Err(Stop::Malformed);
            }
            scanner.value(depth)?;
            scanner.members.push(Member { name, end: scanner.position(), initials: 0 });
            Ok(())
        })?;
        self.flush();

        let (members, out) = (&mut self.members[first..], &mut self.out);
        for member in &mut *members {
            let initials = out[member.name.clone()].iter().take(8).zip((0..8).rev());
            member.initials =
                initials.fold(0, |all, (byte, place)| all | u64::from(*byte) << (8 * place));
        }
        let order = |a: &Member, b: &Member| {
            a.initials.cmp(&b.initials).then_with(|| out[a.name.clone()].cmp(&out[b.name.clone()]))
        };
        if !members.is_sorted_by(|a, b| order(a, b).is_le()) {
            members.sort_by(order);
            // Lay the members out again past the end, and then move them back.
            let end = out.len();
            for member in members {
                out.extend_from_within(member.name.start..member.end);
                out.push(b',');
            }
            out.pop();
            out.copy_within(end.., start);
            out.truncate(end);
        }
        self.members.truncate(first);
        Ok(())
    }

    fn list(
        &mut self,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.at += 1;
        if self.eat(close) {
            self.has_blank = true;
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.eat(b',') {
                return if self.eat(close) { Ok(()) } else { Err(Stop::Malformed) };
            }
        }
    }

    /// Returns the length of the string in the output, with its quotes.
    fn string(&mut self) -> Result<usize, Stop> {
        let (mut end, mut respell) = (self.at + 1, false);
        loop {
            let rest = self.input.get(end..).ok_or(Stop::Malformed)?;
            end += memchr::memchr2(b'"', b'\\', rest).ok_or(Stop::Malformed)? + 1;
            if self.input[end - 1] == b'"' {
                break;
            }
            // Every other escape is already the one that serde_json would write.
            respell |= matches!(self.input.get(end), Some(b'u' | b'/'));
            end += 1;
        }
        let start = self.position();
        if respell {
            self.flush();
            serde_json::from_slice::<String>(&self.input[self.at..end])
                .and_then(|text| serde_json::to_writer(&mut self.out, &text))
                .map_err(|_| Stop::Malformed)?;
            self.copied = end;
        }
        self.at = end;
        Ok(self.position() - start)
    }

    fn scalar(&mut self) -> Result<(), Stop> {
        let rest = &self.input[self.at..];
        let part =
            |byte: &&u8| matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b'E' | b'-' | b'+' | b'.');
        let length = rest.iter().take_while(part).count();
        self.has_blank |= rest.starts_with(b"null");
        self.at += length;
        if length == 0 { Err(Stop::Malformed) } else { Ok(()) }
    }

    #[inline(always)]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    /// Drops white space, and returns the byte after it.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        if self.input.get(self.at).is_some_and(is_space) {
            self.drop_spaces();
        }
        self.input.get(self.at).copied()
    }

    fn drop_spaces(&mut self) {
        self.flush();
        self.at += self.input[self.at..].iter().take_while(|byte| is_space(byte)).count();
        self.copied = self.at;
    }

    fn flush(&mut self) {
        self.out.extend_from_slice(&self.input[self.copied..self.at]);
        self.copied = self.at;
    }

    /// Where the next byte of input will stand in the output.
    fn position(&self) -> usize {
        self.out.len() + self.at - self.copied
    }
}

fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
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
