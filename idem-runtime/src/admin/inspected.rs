//! A record, as an operator sees it.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::Id;
use crate::engine::{
    Cipher, ClaimRecord, Details, Front, Kept, MissingSecret, Protection, Protector, Record,
    Secrets, Stage, decrypt_payload,
};
use crate::identity::RecordSecret;
use crate::payload;
use crate::store::inspector::Listed;

/// A record, as an operator sees it. What the record does not have is `None`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspected {
    /// The record's id.
    pub id: Id,
    /// What it holds.
    pub state: State,
    /// Its operation, or for a step its body's. A long one is cut at 255 bytes.
    pub operation: Option<String>,
    /// When its last attempt started, to the second, by that process's clock.
    pub started: Option<SystemTime>,
    /// While it is running or unknown: the id of its request or trace.
    pub request_id: Option<String>,
    /// While it is running or unknown: the text of its `note`.
    pub note: Option<String>,
    /// While it is running or unknown: the step that it is, or that it is stuck on.
    pub step: Option<String>,
    /// For a step, the record of its body.
    pub parent: Option<Id>,
    /// The secret without which its details and its result cannot be read.
    pub missing_secret: Option<MissingSecret>,
    /// Its size in the store, in bytes.
    pub size: usize,
    /// How long the store will keep it.
    pub expires_in: Duration,
}

/// What a record holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// A body is running.
    #[non_exhaustive]
    Running {
        /// The operation's name.
        operation: String,
        /// The attempt's number.
        attempt: u64,
    },
    /// A body was interrupted, or is stuck on a step that was.
    #[non_exhaustive]
    Unknown {
        /// The operation's name.
        operation: String,
        /// The attempt's number.
        attempt: u64,
    },
    /// A body finished.
    #[non_exhaustive]
    Done {
        /// How: a status such as `201`, or `ok` or `err` for a function. Otherwise `encrypted`, `withheld`,
        /// `erased` or `not kept`.
        outcome: String,
        /// The response's body or the function's JSON, if it was kept and can be read. A scan gives none.
        body: Option<Bytes>,
    },
    /// The key may run: it was freed, or is an unused token or a free lock.
    Free,
    /// This program cannot decode it.
    Unreadable,
}

impl State {
    /// `running`, `unknown`, `done`, `free` or `unreadable`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Running { .. } => "running",
            Self::Unknown { .. } => "unknown",
            Self::Done { .. } => "done",
            Self::Free => "free",
            Self::Unreadable => "unreadable",
        }
    }

    fn done(outcome: &str) -> Self {
        Self::Done { outcome: outcome.to_owned(), body: None }
    }
}

impl Inspected {
    /// Describes `listed`. Its result is read only if `listed` is whole, and `secret` is given or not needed.
    pub(super) fn new(listed: &Listed, secrets: &Secrets, secret: Option<RecordSecret>) -> Self {
        let record = Record::decode(&listed.head);
        let header = record.and_then(|record| record.header());
        let protection = header.map(|header| header.protection).unwrap_or_default();
        let protector = Protector::new(listed.id, protection, secrets);
        let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let [request_id, note, step] = match (record, &protector) {
            (Some(Record::Claim(claim)), Ok(protector)) => {
                Details::decrypt(claim.details, protector, |details| {
                    [details.request_id, details.note, details.step].map(text)
                })
            }
            _ => Default::default(),
        };
        let started = header.map(|header| header.started).filter(|seconds| *seconds > 0);
        Self {
            id: listed.id,
            state: match record {
                None => State::Unreadable,
                Some(Record::Freed { .. }) => State::Free,
                Some(Record::Claim(claim)) => claim_state(claim, listed.expires_in),
                Some(Record::Result { header, kept, payload }) => {
                    let protector = protector.ok().filter(|_| listed.head.len() == listed.size);
                    let cipher = protector.and_then(|protector| match kept {
                        Kept::KeylessPayload => Some(protector.keyless_cipher()),
                        _ => protector.cipher_if_known(secret),
                    });
                    result_state(&listed.head, header.protection, kept, payload, cipher)
                }
            },
            operation: header.and_then(|header| text(header.operation)),
            started: started
                .map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())),
            request_id,
            note,
            step,
            parent: header.and_then(|header| header.parent),
            missing_secret: protector.err(),
            size: listed.size,
            expires_in: listed.expires_in,
        }
    }
}

fn claim_state(claim: ClaimRecord<'_>, left: Duration) -> State {
    let operation = claim.header.operation.to_owned();
    let attempt = claim.attempt.max(1);
    match (claim.stage, claim.front) {
        _ if Record::Claim(claim).is_running(left) => State::Running { operation, attempt },
        (Stage::Committed, _) => State::done("ok"),
        (_, Front::Lock) => State::Free,
        _ => State::Unknown { operation, attempt },
    }
}

/// `cipher` is there if `record` is whole, and can be decrypted.
fn result_state(
    record: &Bytes,
    protection: Protection,
    kept: Kept,
    payload: &[u8],
    cipher: Option<Cipher>,
) -> State {
    let state = match (kept, payload, cipher) {
        (Kept::Withheld, ..) => Some(State::done("withheld")),
        (Kept::Erased, ..) => Some(State::done("erased")),
        (_, [], _) => Some(State::done("not kept")),
        (_, _, Some(cipher)) => decrypt_payload(record, payload, &cipher).and_then(|payload| {
            Some(State::Done { outcome: payload::outcome(&payload)?, body: payload::body(payload) })
        }),
        _ if protection == Protection::None => {
            payload::outcome(payload).map(|outcome| State::done(&outcome))
        }
        _ => Some(State::done("encrypted")),
    };
    state.unwrap_or(State::Unreadable)
}
