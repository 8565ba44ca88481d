//! A real RabbitMQ.

use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::process::{Process, free_port, program};

pub struct Rabbit {
    pub url: String,
    _processes: [Process; 2],
    _dir: TempDir,
}

impl Rabbit {
    pub async fn start() -> Self {
        let (dir, [port, peers, names]) = (TempDir::new().unwrap(), [(); 3].map(|()| free_port()));
        // Erlang would start its name server by itself, and leave it running.
        let mut epmd = Command::new("epmd");
        epmd.args(["-address", "127.0.0.1", "-port", &names.to_string()]).stderr(Stdio::null());
        let mut epmd = Process::start(epmd);
        epmd.listens(names).await;

        let mut server = program(Path::new("/usr/lib/rabbitmq/bin"), "rabbitmq-server");
        let erlang = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none";
        server.envs([
            ("HOME", dir.path()),
            ("RABBITMQ_MNESIA_BASE", dir.path()),
            ("RABBITMQ_LOG_BASE", dir.path()),
        ]);
        server.envs(
            [("ERL_EPMD_PORT", names), ("RABBITMQ_NODE_PORT", port), ("RABBITMQ_DIST_PORT", peers)]
                .map(|(name, port)| (name, port.to_string())),
        );
        server.envs([
            ("RABBITMQ_NODENAME", "test@localhost"),
            ("RABBITMQ_NODE_IP_ADDRESS", "127.0.0.1"),
            ("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", erlang),
        ]);
        server
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", dir.path().join("plugins"))
            .current_dir(dir.path())
            .stdout(Stdio::null());
        let mut server = Process::start(server).ended_by(Signal::TERM);
        server.listens(port).await;
        Self { url: format!("amqp://127.0.0.1:{port}"), _processes: [server, epmd], _dir: dir }
    }
}
