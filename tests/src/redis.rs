//! Real Redis servers: alone, under sentinels, or as a cluster.
//!
//! `IDEM_REDIS_SERVER` names another binary to test, such as `valkey-server`.

use std::process::{Command, Stdio};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::process::{Process, free_port};
use crate::{eventually, until};

pub struct Redis {
    pub process: Process,
    pub port: u16,
    pub dir: TempDir,
}

impl Redis {
    /// Starts a server with an append-only file, and then these lines of configuration.
    pub async fn start(config: &str) -> Self {
        Self::launch(
            &format!("save \"\"\nappendonly yes\nrepl-diskless-sync-delay 0\n{config}"),
            &[],
        )
        .await
    }

    async fn launch(config: &str, flags: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let port = free_port();
        let file = dir.path().join("redis.conf");
        std::fs::write(&file, format!("bind 127.0.0.1\nport {port}\n{config}\n")).unwrap();
        let mut command =
            Command::new(std::env::var("IDEM_REDIS_SERVER").unwrap_or("redis-server".into()));
        command.arg(file).args(flags).current_dir(dir.path()).stdout(Stdio::null());
        let mut process = Process::start(command);
        process.listens(port).await;
        Self { process, port, dir }
    }

    /// Starts a replica, and waits until it acknowledges writes.
    pub async fn replica(&self) -> Self {
        let replica = Self::start(&format!("replicaof 127.0.0.1 {}", self.port)).await;
        self.is_replicated().await;
        replica
    }

    pub async fn is_replicated(&self) {
        until("a replica to catch up", async || {
            let mut probe = redis::pipe();
            probe.cmd("PUBLISH").arg("probe").arg(1).ignore().cmd("WAIT").arg(1).arg(100);
            let Ok(mut connection) = self.connection().await else { return false };
            self.shows("INFO replication", "state=online").await
                && probe.query_async(&mut connection).await == Ok((1,))
                && !self.shows("INFO replication", ",offset=0,").await
        })
        .await;
    }

    pub async fn restart(&mut self) {
        self.process.restart();
        self.process.listens(self.port).await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    async fn connection(&self) -> RedisResult<redis::aio::MultiplexedConnection> {
        let config = redis::AsyncConnectionConfig::new()
            .set_response_timeout(Some(std::time::Duration::from_secs(5)));
        redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let words: Vec<_> = command.split(' ').collect();
        redis::Cmd::new().arg(words).query_async(&mut self.connection().await?).await
    }

    pub async fn run(&self, command: &str) {
        self.query::<redis::Value>(command)
            .await
            .unwrap_or_else(|error| panic!("{command}: {error}"));
    }

    pub async fn shows(&self, command: &str, text: &str) -> bool {
        self.query::<String>(command).await.is_ok_and(|reply| reply.contains(text))
    }

    pub async fn is_primary(&self) -> bool {
        self.shows("INFO replication", "role:master").await
    }

    pub async fn id(&self) -> String {
        self.query("CLUSTER MYID").await.unwrap()
    }
}

fn hosts(servers: &[Redis]) -> String {
    servers.iter().map(|server| format!("127.0.0.1:{}", server.port)).collect::<Vec<_>>().join(",")
}

/// A primary, its replica and three sentinels.
pub struct Sentinels {
    pub servers: [Redis; 2],
    pub sentinels: Vec<Redis>,
}

impl Sentinels {
    pub async fn start() -> Self {
        let primary = Redis::start("").await;
        let replica = primary.replica().await;
        let config = format!(
            "sentinel monitor shop 127.0.0.1 {} 2\nsentinel down-after-milliseconds shop 2000\nsentinel failover-timeout shop 5000",
            primary.port
        );
        let mut sentinels = Vec::new();
        for _ in 0..3 {
            sentinels.push(Redis::launch(&config, &["--sentinel"]).await);
        }
        for sentinel in &sentinels {
            until("sentinels to meet", async || {
                sentinel.shows("INFO sentinel", "slaves=1,sentinels=3").await
            })
            .await;
        }
        Self { servers: [primary, replica], sentinels }
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/shop", hosts(&self.sentinels))
    }
}

/// Three primaries, and then a replica of each.
pub struct Cluster(pub Vec<Redis>);

impl Cluster {
    pub async fn start() -> Self {
        Self::with(String::new).await
    }

    /// Gives each node the further lines of configuration that `more` makes.
    pub async fn with(more: impl Fn() -> String) -> Self {
        let mut nodes = Vec::new();
        let mut buses = Vec::new();
        for _ in 0..6 {
            let bus = free_port();
            let config = "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-replica-validity-factor 0\nrepl-ping-replica-period 1";
            nodes.push(Redis::start(&format!("{config}\ncluster-port {bus}\n{}", more())).await);
            buses.push(bus);
        }
        for (index, slots) in ["0 5460", "5461 10922", "10923 16383"].iter().enumerate() {
            nodes[index].run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1)).await;
            nodes[index].run(&format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
        }
        for (node, bus) in nodes.iter().zip(buses).skip(1) {
            nodes[0].run(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port)).await;
        }
        for (primary, replica) in nodes.iter().zip(&nodes[3..]) {
            let command = format!("CLUSTER REPLICATE {}", primary.id().await);
            eventually("nodes to meet", async || replica.query::<()>(&command).await.ok()).await;
        }
        let cluster = Self(nodes);
        cluster.is_whole().await;
        cluster
    }

    /// Waits until every node sees three primaries, each with a replica that has caught up.
    pub async fn is_whole(&self) {
        for node in &self.0 {
            until("the cluster to be whole", async || {
                let nodes = node.query::<String>("CLUSTER NODES").await.unwrap_or_default();
                nodes.matches("slave").count() == 3
                    && !nodes.contains("fail")
                    && node.shows("CLUSTER INFO", "cluster_state:ok").await
            })
            .await;
            if node.is_primary().await {
                node.is_replicated().await;
            }
        }
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", hosts(&self.0))
    }
}
