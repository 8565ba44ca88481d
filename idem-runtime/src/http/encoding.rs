//! Keeps a compressed answer from a retry that cannot read it.

use http::header::{CONTENT_ENCODING, VARY};

use super::headers::{Headers, Role, items};
use crate::framework::Response;
use crate::{Error, Id};

/// Refuses `replay` if its encoding was chosen for a first request that accepted more than this one.
pub(super) fn check(id: Id, replay: Response, request: &Headers) -> Result<Response, Error> {
    let Some(coding) = replay.headers().get(CONTENT_ENCODING) else { return Ok(replay) };
    let is_negotiated = replay.headers().get_all(VARY).iter().any(|vary| {
        items(vary.as_bytes(), b",").any(|name| name.eq_ignore_ascii_case(b"accept-encoding"))
    });
    if !is_negotiated || accepts(request, coding.as_bytes()) {
        return Ok(replay);
    }
    let outcome = format!(
        "status {} in the encoding {}, which this request does not accept",
        replay.status().as_u16(),
        coding.as_bytes().escape_ascii()
    );
    Err(Error::NotReplayable { id, outcome })
}

fn accepts(request: &Headers, coding: &[u8]) -> bool {
    let headers = request.with(Role::AcceptEncoding);
    let is_accepted = |wanted: &[u8]| {
        headers.clone().flat_map(|(_, value)| items(value, b",")).find_map(|choice| {
            let mut parts = items(choice, b";");
            parts.next().filter(|name| name.eq_ignore_ascii_case(wanted))?;
            // A weight such as `q=0.0` refuses it.
            Some(
                parts
                    .next()
                    .is_none_or(|weight| weight.iter().any(|byte| matches!(byte, b'1'..=b'9'))),
            )
        })
    };
    // With no such header, any coding will do.
    is_accepted(coding).or_else(|| is_accepted(b"*")).unwrap_or(headers.clone().count() == 0)
}
