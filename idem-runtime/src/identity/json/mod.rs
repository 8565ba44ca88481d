//! Canonical JSON: no white space, members in order of name, and one spelling of each string.
//!
//! Numbers are never parsed into floats, which would round them. Members of one name keep
//! their order. Tokens are not validated: two texts come out alike only if they hold the same
//! tokens in the same structure, and that is all a fingerprint needs.

mod number;

use std::ops::Range;

use super::ValueError;

/// The deepest nesting that any setting allows. The scanner recurses once per level.
pub(crate) const MAX_DEPTH: usize = 1024;

/// Which texts count as equal, beyond their white space, member order and string escapes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Equality {
    /// Numbers count as they are written. Ids depend on this, and so does all of format 1.
    Written,
    /// Numbers count by their exact decimal value.
    Numeric,
    /// As `Numeric`, and a null member equals an absent one.
    NumericWithoutNulls,
}

pub(crate) struct Canonical {
    pub(crate) bytes: Vec<u8>,
    /// It holds a null, an empty string or an empty collection.
    pub(crate) has_blank: bool,
}

/// The canonical form of `input`, or `None` if it is not JSON.
pub(crate) fn canonical(
    input: &[u8],
    max_depth: usize,
    equality: Equality,
) -> Result<Option<Canonical>, ValueError> {
    let mut scanner = Scanner {
        input,
        equality,
        copied: 0,
        out: Vec::with_capacity(input.len() + input.len().min(1024)),
        members: Vec::with_capacity(16),
        has_blank: false,
    };
    match scanner.value(0, max_depth).map(|end| scanner.skip(end)) {
        Ok((end, None)) => {
            scanner.flush(end);
            Ok(Some(Canonical { bytes: scanner.out, has_blank: scanner.has_blank }))
        }
        Err(Stop::TooDeep) => Err(ValueError::TooDeep { limit: max_depth }),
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
///
/// Each method takes a place in the input, and returns the place after what it has read.
struct Scanner<'a> {
    input: &'a [u8],
    equality: Equality,
    /// The input that has been read since here belongs at the end of `out`, and is not there yet.
    copied: usize,
    out: Vec<u8>,
    /// The members of every open object, innermost last.
    members: Vec<Member>,
    has_blank: bool,
}

impl Scanner<'_> {
    #[inline(always)]
    fn value(&mut self, at: usize, depth: usize) -> Result<usize, Stop> {
        match self.skip(at) {
            (at, Some(b'"')) => {
                let end = self.string(at)?;
                self.has_blank |= end == at + 2;
                Ok(end)
            }
            (_, Some(b'{' | b'[')) if depth == 0 => Err(Stop::TooDeep),
            (at, Some(b'{')) => self.object(at, depth - 1),
            (at, Some(b'[')) => self.array(at, depth - 1),
            (at, _) => self.scalar(at),
        }
    }

    fn array(&mut self, at: usize, depth: usize) -> Result<usize, Stop> {
        self.list(at, b']', |scanner, at| scanner.value(at, depth))
    }

    fn object(&mut self, at: usize, depth: usize) -> Result<usize, Stop> {
        let start = self.position(at) + 1;
        let first = self.members.len();
        let mut has_dropped_member = false;
        let end = self.list(at, b'}', |scanner, at| {
            let (at, Some(b'"')) = scanner.skip(at) else { return Err(Stop::Malformed) };
            let start = scanner.position(at);
            let at = scanner.string(at)?;
            let name = start..scanner.position(at);
            let (at, Some(b':')) = scanner.skip(at) else { return Err(Stop::Malformed) };
            let at = scanner.value(at + 1, depth)?;
            if scanner.equality == Equality::NumericWithoutNulls
                && scanner.input[..at].ends_with(b"null")
            {
                has_dropped_member = true;
            } else {
                scanner.members.push(Member { name, end: scanner.position(at), initials: 0 });
            }
            Ok(at)
        })?;
        if self.members.len() > first + 1 || has_dropped_member {
            self.flush(end);
            let members = &mut self.members[first..];
            if sort(members, &self.out) || has_dropped_member {
                rewrite_object(members, &mut self.out, start);
            }
        }
        self.members.truncate(first);
        Ok(end)
    }

    #[inline(always)]
    fn list(
        &mut self,
        at: usize,
        close: u8,
        mut item: impl FnMut(&mut Self, usize) -> Result<usize, Stop>,
    ) -> Result<usize, Stop> {
        let (mut at, first) = self.skip(at + 1);
        if first == Some(close) {
            self.has_blank = true;
            return Ok(at + 1);
        }
        loop {
            let end = item(self, at)?;
            match self.skip(end) {
                (comma, Some(b',')) => at = comma + 1,
                (end, byte) if byte == Some(close) => return Ok(end + 1),
                _ => return Err(Stop::Malformed),
            }
        }
    }

    #[inline(always)]
    fn string(&mut self, at: usize) -> Result<usize, Stop> {
        match quote_or_escape(self.input, at + 1) {
            Some((end, b'"')) => Ok(end + 1),
            _ => self.escaped_string(at),
        }
    }

    #[cold]
    fn escaped_string(&mut self, at: usize) -> Result<usize, Stop> {
        let mut next = at + 1;
        let mut respell = false;
        let end = loop {
            match quote_or_escape(self.input, next).ok_or(Stop::Malformed)? {
                (quote, b'"') => break quote + 1,
                (escape, _) => next = escape + 2,
            }
            // Every other escape is already the one that serde_json would write.
            respell |= matches!(self.input.get(next - 1), Some(b'u' | b'/'));
        };
        if respell {
            self.flush(at);
            self.copied = end;
            serde_json::from_slice::<String>(&self.input[at..end])
                .and_then(|text| serde_json::to_writer(&mut self.out, &text))
                .map_err(|_| Stop::Malformed)?;
        }
        Ok(end)
    }

    fn scalar(&mut self, at: usize) -> Result<usize, Stop> {
        let rest = &self.input[at..];
        let part =
            |byte: &&u8| matches!(byte, b'0'..=b'9' | b'a'..=b'z' | b'E' | b'-' | b'+' | b'.');
        self.has_blank |= rest.starts_with(b"null");
        let token = &rest[..rest.iter().take_while(part).count()];
        if token.is_empty() {
            return Err(Stop::Malformed);
        }
        if self.equality != Equality::Written
            && let Some(respelled) = number::respell(token)
        {
            self.flush(at);
            self.copied = at + token.len();
            self.out.extend_from_slice(respelled.as_bytes());
        }
        Ok(at + token.len())
    }

    /// Drops white space. Also returns the byte after it.
    #[inline(always)]
    fn skip(&mut self, at: usize) -> (usize, Option<u8>) {
        match self.input.get(at) {
            Some(byte) if *byte <= b' ' => self.drop_spaces(at),
            byte => (at, byte.copied()),
        }
    }

    fn drop_spaces(&mut self, at: usize) -> (usize, Option<u8>) {
        self.flush(at);
        let is_space = |byte: &&u8| matches!(byte, b' ' | b'\t' | b'\n' | b'\r');
        self.copied += self.input[at..].iter().take_while(is_space).count();
        (self.copied, self.input.get(self.copied).copied())
    }

    fn flush(&mut self, at: usize) {
        self.out.extend_from_slice(&self.input[self.copied..at]);
        self.copied = at;
    }

    /// Where the input at `at` will stand in the output.
    fn position(&self, at: usize) -> usize {
        self.out.len() + at - self.copied
    }
}

/// Puts `members` in order of name, and returns whether any moved.
fn sort(members: &mut [Member], out: &[u8]) -> bool {
    for member in &mut *members {
        member.initials = initials(&out[member.name.start + 1..], member.name.len() - 1);
    }
    let order = |a: &Member, b: &Member| {
        a.initials.cmp(&b.initials).then_with(|| out[a.name.clone()].cmp(&out[b.name.clone()]))
    };
    if members.is_sorted_by(|a, b| order(a, b).is_le()) {
        return false;
    }
    members.sort_by(order);
    true
}

/// Makes `members` the content of the object that ends `out`, whose first member is at `start`.
fn rewrite_object(members: &[Member], out: &mut Vec<u8>, start: usize) {
    // Lay the members out again past the end, and then move them back.
    let end = out.len();
    for member in members {
        if out.len() > end {
            out.push(b',');
        }
        out.extend_from_within(member.name.start..member.end);
    }
    out.push(b'}');
    out.drain(start..end);
}

/// The first eight of `length` bytes, as a number that sorts as they do.
fn initials(text: &[u8], length: usize) -> u64 {
    let word = text.first_chunk().copied();
    let word = word.unwrap_or_else(|| std::array::from_fn(|at| *text.get(at).unwrap_or(&0)));
    u64::from_be_bytes(word) & !u64::MAX.unbounded_shr(8 * length.min(8) as u32)
}

/// The place of the next quote or backslash from `start`, and which it is.
///
/// Most strings are shorter than a call to `memchr` is worth, so their start is searched by words.
#[inline(always)]
fn quote_or_escape(text: &[u8], start: usize) -> Option<(usize, u8)> {
    const ONES: u64 = u64::MAX / 255;
    let mut at = start;
    while let Some(word) = text.get(at..)?.first_chunk().filter(|_| at < start + 40) {
        // The lowest bit set is in the first byte that matches.
        let matches = |byte: u8| {
            let zeroed = u64::from_le_bytes(*word) ^ (ONES * u64::from(byte));
            zeroed.wrapping_sub(ONES) & !zeroed & (ONES << 7)
        };
        let found = (matches(b'"') | matches(b'\\')).trailing_zeros() as usize / 8;
        match word.get(found) {
            Some(byte) => return Some((at + found, *byte)),
            None => at += 8,
        }
    }
    at += memchr::memchr2(b'"', b'\\', &text[at..])?;
    Some((at, text[at]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn text(input: &str) -> Option<String> {
        let canonical = canonical(input.as_bytes(), 128, Equality::Written).unwrap()?;
        Some(String::from_utf8(canonical.bytes).unwrap())
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            "(#{5,50})?[a-c/\\\\\"\n\u{1}\u{7f}é😀]{0,4}".prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 32, 5, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec(("(n{5,8})?[a-c \"é]{0,2}", inner), 0..5)
                    .prop_map(Value::from_iter),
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
    fn null_members_can_be_dropped_at_any_depth() {
        let input =
            br#"[null, {"z": {"a": null}, "n": null, "b": [{"c": 1.0, "d": null}], "a": "null"}]"#;
        let dropped = canonical(input, 128, Equality::NumericWithoutNulls).unwrap().unwrap();
        assert_eq!(dropped.bytes, br#"[null,{"a":"null","b":[{"c":1}],"z":{}}]"#);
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
        assert!(
            canonical(nested(MAX_DEPTH).as_bytes(), MAX_DEPTH, Equality::Written)
                .unwrap()
                .is_some()
        );
        assert!(canonical(nested(MAX_DEPTH + 1).as_bytes(), MAX_DEPTH, Equality::Written).is_err());
    }
}
