//! Listing and checking a Redis store, on connections of their own so that no call waits behind them.

use std::time::Duration;

use bytes::Bytes;
use redis::RedisResult;

use super::RedisStore;
use super::dial::within_limit;
use super::health::Info;
use super::node::failure;
use crate::Id;
use crate::store::inspector::{Finding, Inspector, Listed, Page};
use crate::store::{Reply, StoreError};

impl Inspector for RedisStore {
    fn scan(&self, after: Option<Bytes>, head: usize) -> Reply<'_, Page> {
        Box::pin(async move { self.page(after, head).await.map_err(StoreError::refused) })
    }

    fn check(&self) -> Reply<'_, Vec<Finding>> {
        Box::pin(async { self.findings().await.map_err(StoreError::refused) })
    }
}

impl RedisStore {
    /// A cursor is the primary's place in the list, and that primary's own cursor.
    async fn page(&self, after: Option<Bytes>, head: usize) -> RedisResult<Page> {
        let primaries = self.0.primaries();
        let (index, cursor): (usize, u64) =
            after.and_then(|after| serde_json::from_slice(&after).ok()).unwrap_or_default();
        let primary =
            primaries.get(index).ok_or_else(|| failure("the cluster changed during the scan"))?;
        let prefix = &self.0.settings.prefix;
        let pattern: String =
            prefix.chars().flat_map(|literal| ['\\', literal]).chain(['*']).collect();
        let scan =
            redis::cmd("SCAN").arg(cursor).arg("MATCH").arg(pattern).arg("COUNT").arg(1000).take();
        let mut connection = self.0.settings.dialer.connect(primary).await?;
        let (cursor, keys): (u64, Vec<Vec<u8>>) =
            within_limit(scan.query_async(&mut connection)).await?;
        let id = |key: &Vec<u8>| str::from_utf8(key).ok()?.strip_prefix(prefix)?.parse::<Id>().ok();
        let keys: Vec<_> = keys.iter().filter_map(|key| Some((id(key)?, key))).collect();

        let mut questions = redis::pipe();
        for (_, key) in &keys {
            questions.cmd("GETRANGE").arg(key).arg(0).arg(head.saturating_sub(1));
            questions.cmd("STRLEN").arg(key).cmd("PTTL").arg(key);
        }
        let answers: Vec<(Vec<u8>, usize, i64)> = match questions.is_empty() {
            true => Vec::new(),
            false => within_limit(questions.query_async(&mut connection)).await?,
        };
        // -2 means that the key has expired since the scan, and -1 that it never will.
        let live = keys.iter().zip(answers).filter(|(_, (_, _, left))| *left != -2);
        let records = live.map(|((id, _), (head, size, left))| {
            Listed::new(
                *id,
                head.into(),
                size,
                left.try_into().map_or(Duration::MAX, Duration::from_millis),
            )
        });
        let index = index + usize::from(cursor == 0);
        let next = (index < primaries.len()).then(|| format!("[{index},{cursor}]").into());
        Ok(Page::new(records.collect(), next))
    }

    async fn findings(&self) -> RedisResult<Vec<Finding>> {
        let mut findings = Vec::new();
        for primary in self.0.primaries() {
            let info = Info(self.0.settings.dialer.ask(&primary, &redis::cmd("INFO")).await?);
            let is_logged = info.has_append_only_file();
            let is_replicated = info.has_online_replica();
            let is_waited_for = is_replicated && self.0.settings.replicas != Some(0);
            let finding = |subject, is_safe, detail: &str| {
                Finding::new(subject, is_safe, format!("{}: {detail}", primary.addr()))
            };
            let eviction = info.evicts(false);
            findings.extend([
                finding(
                    "eviction",
                    eviction.is_none(),
                    eviction.as_deref().unwrap_or("no record is evicted"),
                ),
                match (info.forgets(), is_logged) {
                    (Some(fix), _) => finding("persistence", false, &fix),
                    (None, true) => finding("persistence", true, "appendonly is on"),
                    (None, false) => finding(
                        "persistence",
                        false,
                        "a primary that restarts before a failover empties its replicas; set appendonly to yes",
                    ),
                },
                match (is_replicated, is_waited_for) {
                    _ if !info.reports_replicas() => {
                        finding("replicas", false, "the server does not say whether it has any")
                    }
                    (false, _) if info.has_replica() => {
                        finding("replicas", false, "one is still loading, and is not waited for")
                    }
                    (false, _) => finding("replicas", true, "none is online, so there is none to fail over to"),
                    (true, true) => finding("replicas", true, "a replica acknowledges each claim"),
                    (true, false) => finding("replicas", false, "a failover can lose claims; remove `replicas=0`"),
                },
            ]);
        }
        Ok(findings)
    }
}
