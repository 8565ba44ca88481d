//! From a response to a record's payload, and back. `docs/format.md` has the layout.

use axum::body::Body;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, response::Parts};
use axum::response::Response;
use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::{BodyStream, StreamBody};

use super::{REPLAYED, body};
use crate::call::options::Payload;
use crate::{Error, Id};

const RECORDED: u8 = 1;
const UNRECORDED: u8 = 2;
const WITH_TRAILERS: u8 = 7;
const UNRENDERED: u8 = 8;
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// What is kept of a response.
pub(crate) struct Recording {
    /// All that comes before the HTTP body.
    start: Vec<u8>,
    body: Bytes,
}

impl Payload for Recording {
    fn parts(&self) -> [&[u8]; 2] {
        [&self.start, &self.body]
    }
}

impl Recording {
    /// Says only that there was a response.
    pub(super) fn unrecorded(status: StatusCode) -> Self {
        Self::only_status(UNRECORDED, status)
    }

    fn only_status(kind: u8, status: StatusCode) -> Self {
        let [high, low] = status.as_u16().to_be_bytes();
        Self { start: vec![kind, high, low], body: Bytes::new() }
    }
}

/// A recording that has its status and headers, and waits for its HTTP body.
pub(super) struct Recorder {
    status: StatusCode,
    /// `None` if the headers do not fit the format.
    start: Option<Vec<u8>>,
    /// With no HTTP body, the response is something for middleware to render from its extensions.
    may_be_unrendered: bool,
}

impl Recorder {
    pub(super) fn new(response: &Parts) -> Self {
        let Parts { status, headers, extensions, .. } = response;
        let mut start = Vec::with_capacity(64);
        start.put_u8(RECORDED);
        start.put_u16(status.as_u16());
        let is_stored = |name: &HeaderName| {
            !matches!(*name, header::SET_COOKIE | header::DATE) && !is_hop_by_hop(name, headers)
        };
        let start = encode_fields(&mut start, headers, is_stored).map(|()| start);
        let expects_body = !matches!(status.as_u16(), 204 | 205 | 300..400);
        Self { status: *status, start, may_be_unrendered: expects_body && !extensions.is_empty() }
    }

    pub(super) fn finish(self, body: Bytes, trailers: Option<&HeaderMap>) -> Recording {
        if self.may_be_unrendered && body.is_empty() && trailers.is_none() {
            return Recording::only_status(UNRENDERED, self.status);
        }
        let start = self.start.and_then(|mut start| {
            if let Some(trailers) = trailers {
                start[0] = WITH_TRAILERS;
                encode_fields(&mut start, trailers, |_| true)?;
            }
            Some(start)
        });
        start.map_or_else(|| Recording::unrecorded(self.status), |start| Recording { start, body })
    }
}

/// `response`, without any claim of its own to be a replay.
pub(super) fn unmarked(mut response: Response) -> Response {
    response.headers_mut().remove(REPLAYED);
    response
}

/// Records `response`. Its HTTP body is kept if its size is known and within `limit`, and is
/// otherwise left unread.
pub(crate) async fn record(response: Response, limit: usize) -> (Response, Recording) {
    let (parts, mut body) = unmarked(response).into_parts();
    let fits = body.size_hint().exact().is_some_and(|size| size <= limit as u64);
    let (body, recording) = if fits && !parts.status.is_informational() {
        match body::read(&mut body, |size| size <= limit).await {
            (data, Ok(trailers)) => {
                let recording = Recorder::new(&parts).finish(data.clone(), trailers.as_ref());
                (body::whole(data, trailers), recording)
            }
            (data, Err(stray)) => {
                let read = stream::iter([Ok(Frame::data(data)), stray.map(Frame::data)]);
                let body = Body::new(StreamBody::new(read.chain(BodyStream::new(body))));
                (body, Recording::unrecorded(parts.status))
            }
        }
    } else {
        (body, Recording::unrecorded(parts.status))
    };
    (Response::from_parts(parts, body), recording)
}

fn encode_fields(
    out: &mut Vec<u8>,
    fields: &HeaderMap,
    is_stored: impl Fn(&HeaderName) -> bool,
) -> Option<()> {
    let count_at = out.len();
    out.put_u16(0);
    let mut count = 0_usize;
    for (name, value) in fields.iter().filter(|(name, _)| is_stored(name)) {
        count += 1;
        if name == header::CONTENT_TYPE && value == JSON {
            out.put_u16(0);
            continue;
        }
        out.put_u16(name.as_str().len().try_into().ok()?);
        out.put_slice(name.as_ref());
        out.put_u32(value.len().try_into().ok()?);
        out.put_slice(value.as_bytes());
    }
    out[count_at..count_at + 2].copy_from_slice(&u16::try_from(count).ok()?.to_be_bytes());
    Some(())
}

/// Whether the header `name` is for one connection only, and so is neither stored nor forwarded.
pub fn is_hop_by_hop(name: &HeaderName, headers: &HeaderMap) -> bool {
    let listed = headers.get_all(header::CONNECTION).iter();
    let mut listed = listed.flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    ) || listed.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
}

/// The response that `payload` holds, marked as a replay.
pub(crate) fn replay(id: Id, payload: Bytes) -> Result<Response, Error> {
    let (status, stored) = decode(payload).ok_or(Error::RecordUnreadable(id))?;
    let (mut headers, body, trailers) = match stored {
        Stored::Whole { headers, body, trailers } => (headers, body, trailers),
        Stored::Unrecorded => {
            return Err(Error::NotReplayable {
                id,
                outcome: format!("status {}", status.as_u16()),
            });
        }
        Stored::Unrendered => {
            let outcome = "a response that middleware completed".to_owned();
            return Err(Error::NotReplayable { id, outcome });
        }
    };
    // Waiting will not change a replay.
    headers.remove(header::RETRY_AFTER);
    let mark = headers.try_insert(REPLAYED, HeaderValue::from_static("true"));
    mark.map_err(|_| Error::RecordUnreadable(id))?;
    let mut response = Response::new(body::whole(body, trailers.map(|trailers| *trailers)));
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    Ok(response)
}

/// What a payload has besides its status.
pub(crate) enum Stored {
    Whole { headers: HeaderMap, body: Bytes, trailers: Option<Box<HeaderMap>> },
    Unrecorded,
    Unrendered,
}

pub(crate) fn decode(mut payload: Bytes) -> Option<(StatusCode, Stored)> {
    let kind = payload.try_get_u8().ok()?;
    let status = StatusCode::from_u16(payload.try_get_u16().ok()?).ok()?;
    let stored = match kind {
        RECORDED | WITH_TRAILERS => Stored::Whole {
            headers: decode_fields(&mut payload)?,
            trailers: if kind == RECORDED {
                None
            } else {
                Some(decode_fields(&mut payload)?.into())
            },
            body: payload,
        },
        UNRECORDED if payload.is_empty() => Stored::Unrecorded,
        UNRENDERED if payload.is_empty() => Stored::Unrendered,
        _ => return None,
    };
    Some((status, stored))
}

fn decode_fields(payload: &mut Bytes) -> Option<HeaderMap> {
    let count = payload.try_get_u16().ok()?;
    // Room for the mark, and for the length that axum adds.
    let mut fields = HeaderMap::with_capacity(usize::from(count.min(64)) + 2);
    for _ in 0..count {
        let length = payload.try_get_u16().ok()?.into();
        if length == 0 {
            fields.try_append(header::CONTENT_TYPE, JSON).ok()?;
            continue;
        }
        let name = HeaderName::from_bytes(payload.get(..length)?).ok()?;
        payload.advance(length);
        let length = usize::try_from(payload.try_get_u32().ok()?)
            .ok()
            .filter(|length| *length <= payload.len())?;
        fields
            .try_append(name, HeaderValue::from_maybe_shared(payload.split_to(length)).ok()?)
            .ok()?;
    }
    Some(fields)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http_body_util::BodyExt;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_response_reads_back_and_a_cut_head_does_not(
            status in 200..1000u16,
            headers in prop::collection::vec(("x-[ab]|content-type", "[ -~é]{0,9}|application/json"), 0..6),
            body: Vec<u8>,
            cut: prop::sample::Index,
        ) {
            let builder = Response::builder().status(status);
            let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value.as_bytes()));
            let response = builder.body(Body::from(body.clone())).unwrap();
            let (first, recording) = record(response, 1000).now_or_never().unwrap();

            let mut again = replay(Id::from_bytes([0; 16]), recording.parts().concat().into()).unwrap();
            again.headers_mut().remove(REPLAYED).unwrap();
            prop_assert_eq!((again.status(), again.headers()), (first.status(), first.headers()));
            prop_assert_eq!(again.collect().now_or_never().unwrap().unwrap().to_bytes(), body);

            let head = Bytes::from(recording.start);
            prop_assert!(decode(head.slice(..cut.index(head.len()))).is_none());
        }
    }
}
