//! From a response to a record's payload, and back. `docs/format.md` has the layout.

use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream};
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{StatusCode, response::Parts};
use http_body::{Body as _, Frame};
use http_body_util::{BodyStream, StreamBody};

use super::{Payload, Rest, Start};
use crate::framework::body::{self, End};
use crate::framework::{Body, Response};
use crate::{Error, Id};

/// The header that marks a replayed response, with the value `true`.
pub const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");

pub(super) const RECORDED: u8 = 1;
const UNRECORDED: u8 = 2;
pub(super) const WITH_TRAILERS: u8 = 7;
const UNRENDERED: u8 = 8;
const JSON: HeaderValue = HeaderValue::from_static("application/json");

impl Payload {
    /// Says only that there was a response.
    pub(crate) fn unrecorded(status: StatusCode) -> Self {
        Self::only_status(UNRECORDED, status)
    }

    fn only_status(kind: u8, status: StatusCode) -> Self {
        let [high, low] = status.as_u16().to_be_bytes();
        Self::of_response(vec![kind, high, low], Bytes::new())
    }

    fn of_response(start: Vec<u8>, body: Bytes) -> Self {
        Self { start: Start::Response(start), rest: Rest::Shared(body) }
    }
}

/// A recording that has its status and headers, and waits for its HTTP body.
pub(crate) struct Recorder {
    status: StatusCode,
    /// `None` if the headers do not fit the format.
    start: Option<Vec<u8>>,
    /// With no HTTP body, the response is something for middleware to render from its extensions.
    may_be_unrendered: bool,
}

impl Recorder {
    pub(crate) fn new(response: &Parts) -> Self {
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

    pub(crate) fn finish(self, body: Bytes, trailers: Option<&HeaderMap>) -> Payload {
        if self.may_be_unrendered && body.is_empty() && trailers.is_none() {
            return Payload::only_status(UNRENDERED, self.status);
        }
        let start = self.start.and_then(|mut start| {
            if let Some(trailers) = trailers {
                start[0] = WITH_TRAILERS;
                encode_fields(&mut start, trailers, |_| true)?;
            }
            Some(start)
        });
        start.map_or_else(
            || Payload::unrecorded(self.status),
            |start| Payload::of_response(start, body),
        )
    }
}

/// `response`, without any claim of its own to be a replay.
pub(crate) fn unmarked(mut response: Response) -> Response {
    response.headers_mut().remove(REPLAYED);
    response
}

/// Records `response`. Its HTTP body is kept if its size is known and within `limit`, and is
/// otherwise left unread.
pub(crate) async fn record(response: Response, limit: usize) -> (Response, Payload) {
    let (parts, mut body) = unmarked(response).into_parts();
    let fits = body.size_hint().exact().is_some_and(|size| size <= limit as u64);
    if !fits || parts.status.is_informational() {
        let payload = Payload::unrecorded(parts.status);
        return (Response::from_parts(parts, body), payload);
    }
    let (data, end) = body::read(&mut body, |size| size <= limit).await;
    let next = match end {
        End::Whole(trailers) => {
            let payload = Recorder::new(&parts).finish(data.clone(), trailers.as_ref());
            return (Response::from_parts(parts, body::whole(data, trailers)), payload);
        }
        End::NoRoom(data) => Ok(Frame::data(data)),
        End::Failed(error) => Err(error),
    };
    let frames = stream::iter([Ok(Frame::data(data)), next]).chain(BodyStream::new(body));
    let payload = Payload::unrecorded(parts.status);
    (Response::from_parts(parts, Body::new(StreamBody::new(frames))), payload)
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
#[doc(hidden)]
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

pub(super) fn body(payload: Bytes) -> Option<Bytes> {
    if let Stored::Whole { body, .. } = decode(payload)?.1 { Some(body) } else { None }
}

/// What a payload has besides its status.
enum Stored {
    Whole { headers: HeaderMap, body: Bytes, trailers: Option<Box<HeaderMap>> },
    Unrecorded,
    Unrendered,
}

fn decode(mut payload: Bytes) -> Option<(StatusCode, Stored)> {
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
            let builder = http::Response::builder().status(status);
            let builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value.as_bytes()));
            let response = builder.body(Body::from(body.clone())).unwrap();
            let (first, recording) = record(response, 1000).now_or_never().unwrap();

            let mut again = replay(Id::from_bytes([0; 16]), recording.parts().concat().into()).unwrap();
            again.headers_mut().remove(REPLAYED).unwrap();
            prop_assert_eq!((again.status(), again.headers()), (first.status(), first.headers()));
            prop_assert_eq!(again.collect().now_or_never().unwrap().unwrap().to_bytes(), body);

            let head = Bytes::copy_from_slice(recording.parts()[0]);
            prop_assert!(decode(head.slice(..cut.index(head.len()))).is_none());
        }
    }
}
