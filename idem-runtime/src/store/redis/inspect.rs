//! Listing and checking a Redis store, on connections of their own so that no call waits behind them.

use bytes::Bytes;
use redis::RedisResult;

use super::RedisStore;
use super::health::Info;
use super::link::connect;
use super::node::failure;
use crate::store::{Finding, Page};

impl RedisStore {
    /// A cursor is the primary's place in the list, and that primary's own cursor.
    pub(super) async fn page(&self, after: Option<Bytes>) -> RedisResult<Page> {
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
        let (cursor, keys): (u64, Vec<Vec<u8>>) =
            scan.query_async(&mut connect(primary).await?).await?;

        let id = |key: &Vec<u8>| str::from_utf8(key).ok()?.strip_prefix(prefix)?.parse().ok();
        let index = index + usize::from(cursor == 0);
        let next = (index < primaries.len()).then(|| format!("[{index},{cursor}]").into());
        Ok(Page { ids: keys.iter().filter_map(id).collect(), next })
    }

    pub(super) async fn findings(&self) -> RedisResult<Vec<Finding>> {
        let mut findings = Vec::new();
        for primary in self.0.primaries() {
            let info = Info(redis::cmd("INFO").query_async(&mut connect(&primary).await?).await?);
            let (is_logged, is_replicated) =
                (info.has_append_only_file(), info.has_online_replica());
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
                finding(
                    "persistence",
                    is_logged,
                    if is_logged {
                        "appendonly is on"
                    } else {
                        "a restart loses records; set appendonly to yes"
                    },
                ),
                finding(
                    "replicas",
                    is_waited_for || !is_replicated,
                    match (is_replicated, is_waited_for) {
                        (false, _) => "none is online, so there is none to fail over to",
                        (true, true) => "a replica acknowledges each claim",
                        (true, false) => "a failover can lose claims; remove `replicas=0`",
                    },
                ),
            ]);
        }
        Ok(findings)
    }
}
