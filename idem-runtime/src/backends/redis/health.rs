//! What a server's `INFO` says about its fitness to keep records.

pub(super) struct Info(pub(super) String);

impl Info {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
    }

    /// Why a new connection cannot be used at all, with the fix.
    pub(super) fn unusable(&self, as_cluster: bool) -> Option<String> {
        let major = self
            .get("redis_version")
            .and_then(|version| version.split('.').next()?.parse::<u32>().ok());
        let mode = self.get("redis_mode").or(self.get("server_mode"));
        Some(match (major, mode) {
            (Some(major @ ..7), _) => {
                format!("this server is Redis {major}; upgrade to Redis 7 or later, or to Valkey")
            }
            (_, Some("sentinel")) => {
                "this server is a Sentinel; write redis+sentinel://host:port/name".to_owned()
            }
            (_, Some("cluster")) if !as_cluster => {
                "this server is a cluster node; write redis+cluster://".to_owned()
            }
            _ if self.is_replica() => "this server is a replica; connect to its primary".to_owned(),
            _ => return None,
        })
    }

    /// Why an absent key does not prove that no body ran, with the fix.
    pub(super) fn evicts(&self, accepted: bool) -> Option<String> {
        let fault = match self.get("maxmemory_policy") {
            _ if accepted => return None,
            Some("noeviction") => return None,
            None | Some("") => "this server does not report its eviction policy".to_owned(),
            Some(_) if self.get("maxmemory") == Some("0") => return None,
            Some(policy) => format!(
                "this server may evict records (maxmemory-policy {})",
                policy.escape_debug()
            ),
        };
        Some(format!(
            "{fault}, and an evicted key would run again; set maxmemory-policy to noeviction, or take \
             the risk with `eviction=accept`"
        ))
    }

    /// Why killing the server would lose its recent records, with the fix.
    pub(super) fn forgets(&self) -> Option<String> {
        (!self.has_append_only_file() && !self.has_replica()).then(|| {
            "this server reports neither an append-only file nor a replica, so if it is killed its \
             recent keys will run again; configure it with `appendonly yes`, or take the risk with \
             `persistence=optional`"
                .to_owned()
        })
    }

    pub(super) fn has_append_only_file(&self) -> bool {
        self.get("aof_enabled") == Some("1")
    }

    pub(super) fn reports_replicas(&self) -> bool {
        self.get("connected_slaves").is_some()
    }

    pub(super) fn has_replica(&self) -> bool {
        self.get("connected_slaves").is_some_and(|count| count != "0")
    }

    fn is_replica(&self) -> bool {
        self.get("role").is_some_and(|role| role != "master")
    }

    /// Whether a replica can acknowledge a write. One that is loading its snapshot is `online`
    /// already, but has acknowledged nothing.
    pub(super) fn has_online_replica(&self) -> bool {
        let has_written = self.get("master_repl_offset") != Some("0");
        let is_ready = |line: &str| {
            let has = |wanted| line.split(',').any(|field| field == wanted);
            has("state=online") && !(has_written && has("offset=0"))
        };
        self.0.lines().any(|line| line.starts_with("slave") && is_ready(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_server_is_refused() {
        let unusable =
            |version| Info(format!("redis_version:{version}\r\nrole:master\r\n")).unusable(false);
        assert!(unusable("6.2.14").unwrap().contains("upgrade to Redis 7"));
        assert_eq!((unusable("7.0.0"), unusable("10.1.0")), (None, None));
    }
}
