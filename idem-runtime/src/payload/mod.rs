//! The part of a record that holds a body's result. Its first byte says what kind of result follows.
//! `docs/format.md` has the layouts.

#[cfg(feature = "http")]
pub(crate) mod response;

use bytes::Bytes;

use crate::{Error, Id};

// Responses have the kinds 1, 2, 7 and 8.
const OK: u8 = 3;
const ERR: u8 = 4;
const OK_UNKEPT: u8 = 5;
const ERR_UNKEPT: u8 = 6;
const BYTES: u8 = 9;

/// A result on its way into a record, in two parts so that a large one is copied only once.
#[expect(missing_debug_implementations)]
pub struct Payload {
    start: Start,
    rest: Rest,
}

enum Start {
    Kind([u8; 1]),
    Response(Vec<u8>),
}

enum Rest {
    Owned(Vec<u8>),
    Shared(Bytes),
}

impl Payload {
    pub(crate) fn parts(&self) -> [&[u8]; 2] {
        let start: &[u8] = match &self.start {
            Start::Kind(kind) => kind,
            Start::Response(start) => start,
        };
        match &self.rest {
            Rest::Owned(rest) => [start, rest],
            Rest::Shared(rest) => [start, rest],
        }
    }

    /// Whether it is an `Err`, or a response of 400 or above.
    pub(crate) fn is_failure(&self) -> bool {
        match &self.start {
            Start::Kind([kind]) => matches!(*kind, ERR | ERR_UNKEPT),
            Start::Response(start) => status(start).is_some_and(|status| status >= 400),
        }
    }

    /// A function's `Ok` or `Err`. With no `json`, or more than `limit`, it says only which it was.
    pub(crate) fn of_json(is_ok: bool, json: Option<Vec<u8>>, limit: usize) -> Self {
        let json = json.filter(|json| json.len() <= limit);
        let kind = match (is_ok, json.is_some()) {
            (true, true) => OK,
            (false, true) => ERR,
            (true, false) => OK_UNKEPT,
            (false, false) => ERR_UNKEPT,
        };
        Self { start: Start::Kind([kind]), rest: Rest::Owned(json.unwrap_or_default()) }
    }

    /// The result of a front end outside this crate.
    pub(crate) fn of_bytes(bytes: Bytes, limit: usize) -> Self {
        if bytes.len() > limit {
            return Self::of_json(true, None, limit);
        }
        Self { start: Start::Kind([BYTES]), rest: Rest::Shared(bytes) }
    }
}

/// The JSON of a function's `Ok` or `Err`.
pub(crate) fn json(id: Id, payload: &[u8]) -> Result<Result<&[u8], &[u8]>, Error> {
    match payload {
        [OK, json @ ..] => Ok(Ok(json)),
        [ERR, json @ ..] => Ok(Err(json)),
        _ => Err(refusal(id, payload)),
    }
}

/// What [`Payload::of_bytes`] was given.
pub(crate) fn bytes(id: Id, payload: &[u8]) -> Result<&[u8], Error> {
    payload.strip_prefix(&[BYTES]).ok_or_else(|| refusal(id, payload))
}

fn refusal(id: Id, payload: &[u8]) -> Error {
    match payload {
        [OK_UNKEPT] => Error::NotReplayable { id, outcome: "success".to_owned() },
        [ERR_UNKEPT] => Error::NotReplayable { id, outcome: "an error".to_owned() },
        _ => Error::RecordUnreadable(id),
    }
}

fn status(response: &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(*response.get(1..)?.first_chunk()?))
}

/// For an operator: how the body finished. The first three bytes of `payload` are enough.
pub(crate) fn outcome(payload: &[u8]) -> Option<String> {
    match *payload.first()? {
        OK | OK_UNKEPT | BYTES => Some("ok".to_owned()),
        ERR | ERR_UNKEPT => Some("err".to_owned()),
        _ => status(payload).map(|status| status.to_string()),
    }
}

/// For an operator: the JSON, the bytes or the HTTP body, if that was kept.
pub(crate) fn body(payload: Bytes) -> Option<Bytes> {
    match *payload.first()? {
        OK | ERR | BYTES => Some(payload.slice(1..)),
        #[cfg(feature = "http")]
        response::RECORDED | response::WITH_TRAILERS => response::body(payload),
        _ => None,
    }
}
