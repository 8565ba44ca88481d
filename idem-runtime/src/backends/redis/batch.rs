//! The wire form of a batch of calls: pipelines out, one reply per call back.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, ErrorKind, Pipeline, RedisError, RedisResult, Script, Value};

use super::Settings;
use super::node::{Command, KeyCall, Reply};
use crate::store::Write;

pub(super) static WRITE: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("write.lua")));
pub(super) static READ: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("read.lua")));

enum Form<'a> {
    /// A first claim: one native `SET NX GET`.
    Native(&'a Write),
    /// Any other write, in a script call of its own: a sharded server refuses keys of several slots.
    Scripted(&'a Write),
    /// The same, in the one script call that ends the pipeline.
    Merged(&'a Write),
    Read,
}

impl KeyCall {
    fn form(&self, is_sharded: bool) -> Form<'_> {
        match &self.command {
            Command::Read => Form::Read,
            // A claim that may have landed is written again, so that `WAIT` covers it.
            Command::Write(write) if write.claim && write.over.is_none() && !self.maybe_sent => {
                Form::Native(write)
            }
            Command::Write(write) if is_sharded => Form::Scripted(write),
            Command::Write(write) => Form::Merged(write),
        }
    }
}

/// The pipelines are all sent at once. They are short so that a slow link shows its progress: any
/// reply may be a large result.
pub(super) fn encode(calls: &[KeyCall], settings: &Settings, is_sharded: bool) -> Vec<Pipeline> {
    const COMMANDS: usize = 16;
    let new_pipeline = || Pipeline::with_capacity(calls.len().min(COMMANDS) + 2);
    let mut pipelines = Vec::new();
    let mut pipeline = new_pipeline();
    let mut merged = Vec::new();
    let keys = settings.keys(calls.iter().map(|call| call.id));
    for (call, key) in calls.iter().zip(keys.chunks(settings.key_length())) {
        if pipeline.len() >= COMMANDS {
            pipelines.push(std::mem::replace(&mut pipeline, new_pipeline()));
        }
        if call.asking {
            pipeline.cmd("ASKING");
        }
        match call.form(is_sharded) {
            Form::Native(write) => {
                let mut set = Cmd::with_capacity(7, 32 + key.len() + write.value.len());
                set.arg("SET")
                    .arg(key)
                    .arg(&write.value[..])
                    .arg("NX")
                    .arg("GET")
                    .arg("PX")
                    .arg(millis(write));
                pipeline.add_command(set);
            }
            Form::Scripted(write) => _ = pipeline.add_command(script(&[(key, write)])),
            Form::Merged(write) => merged.push((key, write)),
            Form::Read => _ = pipeline.cmd("EVALSHA").arg(READ.get_hash()).arg(1).arg(key),
        }
    }
    if !merged.is_empty() {
        pipeline.add_command(script(&merged));
    }
    pipelines.push(pipeline);
    pipelines
}

fn script(writes: &[(&[u8], &Write)]) -> Cmd {
    let size = writes.iter().map(|(key, write)| key.len() + write.value.len() + 128).sum::<usize>();
    let mut script = Cmd::with_capacity(3 + 4 * writes.len(), 64 + size);
    script.arg("EVALSHA").arg(WRITE.get_hash()).arg(writes.len());
    for (key, _) in writes {
        script.arg(*key);
    }
    for (_, write) in writes {
        script
            .arg(write.over.as_deref().unwrap_or_default())
            .arg(&write.value[..])
            .arg(millis(write));
    }
    script
}

fn millis(write: &Write) -> u64 {
    write.keep.as_millis().max(1).try_into().unwrap_or(u64::MAX)
}

/// Splits the replies to `encode(calls)` among the calls.
pub(super) fn decode(
    calls: &[KeyCall],
    is_sharded: bool,
    mut values: Vec<Value>,
) -> Vec<RedisResult<Reply>> {
    let has_merged = calls.iter().any(|call| matches!(call.form(is_sharded), Form::Merged(_)));
    let mut merged = in_the_way(if has_merged { values.pop() } else { Some(Value::Nil) });
    let mut values = values.into_iter();
    let reply = |call: &KeyCall| {
        if call.asking {
            values.next();
        }
        match call.form(is_sharded) {
            Form::Native(_) => found(values.next()),
            Form::Scripted(_) => found(in_the_way(values.next())?.next()),
            Form::Merged(_) => found(merged.as_mut().map_err(|error| error.clone())?.next()),
            Form::Read => {
                let mut pair = array(values.next())?;
                match (found(pair.next())?, pair.next()) {
                    // A negative time means no key, or one that never expires.
                    (reply, Some(Value::Int(left))) => Ok(Reply {
                        expires_in: left.try_into().map_or(Duration::MAX, Duration::from_millis),
                        ..reply
                    }),
                    (_, other) => Err(unexpected(other)),
                }
            }
        }
    };
    calls.iter().map(reply).collect()
}

fn found(value: Option<Value>) -> RedisResult<Reply> {
    match value {
        Some(Value::Nil) => Ok(Reply::default()),
        Some(Value::BulkString(bytes)) => {
            Ok(Reply { found: Some(bytes.into()), ..Reply::default() })
        }
        other => Err(unexpected(other)),
    }
}

/// For each write of a script call, the value in its way or nil. Mostly there is none at all.
fn in_the_way(reply: Option<Value>) -> RedisResult<impl Iterator<Item = Value>> {
    let (listed, rest) = match reply {
        Some(Value::Nil) => (Vec::new().into_iter(), Some(Value::Nil)),
        other => (array(other)?, None),
    };
    Ok(listed.chain(rest.into_iter().cycle()))
}

fn array(value: Option<Value>) -> RedisResult<std::vec::IntoIter<Value>> {
    match value {
        Some(Value::Array(items)) => Ok(items.into_iter()),
        other => Err(unexpected(other)),
    }
}

fn unexpected(value: Option<Value>) -> RedisError {
    match value {
        Some(Value::ServerError(error)) => error.into(),
        _ => (ErrorKind::UnexpectedReturnType, "the server's reply has an unexpected type").into(),
    }
}
