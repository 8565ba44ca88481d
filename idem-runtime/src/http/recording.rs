//! From a response to a record's payload, and back.
//!
//! ```text
//! recorded    1  status:2  header count:2  (name length:2  name  value length:4  value)*  body
//! unrecorded  2  status:2
//! ```
//!
//! A name length of zero, with nothing after it, stands for `content-type: application/json`.

use axum::body::Body;
use axum::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use axum::http::{StatusCode, response::Parts};
use axum::response::Response;
use bytes::{Buf, BufMut, Bytes};
use futures_util::{StreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::{BodyStream, StreamBody};

use super::{REPLAYED, body};
use crate::front::{Ending, Payload};
use crate::{Error, Id};

const RECORDED: u8 = 1;
const UNRECORDED: u8 = 2;
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// What is kept of a response.
pub(crate) struct Recording {
    head: Vec<u8>,
    body: Bytes,
}

impl Payload for Recording {
    fn parts(&self) -> [&[u8]; 2] {
        [&self.head, &self.body]
    }
}

/// `response`, without any claim of its own to be a replay.
pub(super) fn unmarked(mut response: Response) -> Response {
    response.headers_mut().remove(REPLAYED);
    response
}

/// Records `response`. Its body is kept if its size is known and within `limit`, and is otherwise
/// left unread.
pub(crate) async fn record(response: Response, limit: usize) -> Ending<Response, Recording> {
    let (parts, body) = unmarked(response).into_parts();
    let fits = body.size_hint().exact().is_some_and(|size| size <= limit as u64);
    let read =
        if fits && !parts.status.is_informational() { read(body, limit).await } else { Err(body) };
    let (body, recording) = match read {
        Ok(body) => {
            (Body::from(body.clone()), encode_head(&parts).map(|head| Recording { head, body }))
        }
        Err(body) => (body, None),
    };
    let recording = recording.unwrap_or_else(|| {
        let [high, low] = parts.status.as_u16().to_be_bytes();
        Recording { head: vec![UNRECORDED, high, low], body: Bytes::new() }
    });
    Ending::Keep(Response::from_parts(parts, body), recording)
}

/// Reads a whole body. If it fails, has trailers or passes `limit`, returns a body that does the same.
async fn read(mut body: Body, limit: usize) -> Result<Bytes, Body> {
    let (data, stray) = body::read(&mut body, limit).await;
    let Some(stray) = stray else { return Ok(data) };
    let frames = stream::iter([Ok(Frame::data(data)), stray]).chain(BodyStream::new(body));
    Err(Body::new(StreamBody::new(frames)))
}

fn encode_head(parts: &Parts) -> Option<Vec<u8>> {
    let mut head = Vec::with_capacity(64);
    head.put_u8(RECORDED);
    head.put_u16(parts.status.as_u16());
    head.put_u16(0);
    let mut count = 0_usize;
    for (name, value) in parts.headers.iter().filter(|(name, _)| is_stored(name, &parts.headers)) {
        count += 1;
        if name == header::CONTENT_TYPE && value == JSON {
            head.put_u16(0);
            continue;
        }
        head.put_u16(name.as_str().len().try_into().ok()?);
        head.put_slice(name.as_ref());
        head.put_u32(value.len().try_into().ok()?);
        head.put_slice(value.as_bytes());
    }
    head[3..5].copy_from_slice(&u16::try_from(count).ok()?.to_be_bytes());
    Some(head)
}

fn is_stored(name: &HeaderName, headers: &HeaderMap) -> bool {
    !matches!(*name, header::SET_COOKIE | header::DATE) && !is_hop_by_hop(name, headers)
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
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    ) || listed.any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_ref()))
}

/// The response that `payload` holds, marked as a replay.
pub(crate) fn replay(id: Id, payload: Bytes) -> Result<Response, Error> {
    match decode(payload).ok_or(Error::RecordUnreadable(id))? {
        (status, None) => {
            Err(Error::NotReplayable { id, outcome: format!("status {}", status.as_u16()) })
        }
        (status, Some((headers, body))) => {
            let mut response = Response::new(Body::from(body));
            (*response.status_mut(), *response.headers_mut()) = (status, headers);
            Ok(response)
        }
    }
}

/// The status, and the headers and body if they were kept.
pub(crate) fn decode(mut payload: Bytes) -> Option<(StatusCode, Option<(HeaderMap, Bytes)>)> {
    let kind = payload.try_get_u8().ok()?;
    let status = StatusCode::from_u16(payload.try_get_u16().ok()?).ok()?;
    if kind != RECORDED {
        return (kind == UNRECORDED && payload.is_empty()).then_some((status, None));
    }
    let count = payload.try_get_u16().ok()?;
    // Room for the mark, and for the length that axum adds.
    let mut headers = HeaderMap::with_capacity(usize::from(count.min(64)) + 2);
    for _ in 0..count {
        let length = payload.try_get_u16().ok()?.into();
        if length == 0 {
            headers.try_append(header::CONTENT_TYPE, JSON).ok()?;
            continue;
        }
        let name = HeaderName::from_bytes(payload.get(..length)?).ok()?;
        payload.advance(length);
        let length = usize::try_from(payload.try_get_u32().ok()?)
            .ok()
            .filter(|length| *length <= payload.len())?;
        headers
            .try_append(name, HeaderValue::from_maybe_shared(payload.split_to(length)).ok()?)
            .ok()?;
    }
    headers.try_insert(REPLAYED, HeaderValue::from_static("true")).ok()?;
    Some((status, Some((headers, payload))))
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
            let Some(Ending::Keep(first, recording)) = record(response, 1000).now_or_never() else { panic!() };

            let mut again = replay(Id::from_bytes([0; 16]), recording.parts().concat().into()).unwrap();
            again.headers_mut().remove(REPLAYED).unwrap();
            prop_assert_eq!((again.status(), again.headers()), (first.status(), first.headers()));
            prop_assert_eq!(again.collect().now_or_never().unwrap().unwrap().to_bytes(), body);

            let head = Bytes::from(recording.head);
            prop_assert!(decode(head.slice(..cut.index(head.len()))).is_none());
        }
    }
}
