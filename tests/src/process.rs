//! Child processes that end with their test.

use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};

use crate::{eventually, until};

/// A free loopback port. It is below the range that outgoing connections draw from, so it stays
/// free while its server starts or restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| rand::random_range(10_000..28_000).into());
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Relaxed));
    // It must not listen: a child that another test is starting would keep it open for a moment.
    let is_free = |port: &u16| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], *port).into()).is_ok()
    };
    ports.find(is_free).unwrap()
}

pub(crate) fn allow_many_sockets() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(maximum.unwrap_or(10_240)), maximum })
        .unwrap();
}

pub struct Process {
    command: Command,
    child: Child,
    last_signal: Signal,
}

impl Process {
    pub fn start(mut command: Command) -> Self {
        command.stdin(Stdio::null());
        Self { child: spawn(&mut command), command, last_signal: Signal::KILL }
    }

    /// Ends it with `signal` when killed or dropped, for a server that has children of its own to end.
    pub fn ended_by(mut self, signal: Signal) -> Self {
        self.last_signal = signal;
        self
    }

    /// Waits until the process accepts connections on `port`.
    pub async fn listens(&mut self, port: u16) {
        until("a server to listen", async || {
            assert_eq!(self.child.try_wait().unwrap(), None, "{:?} exited", self.command);
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
    }

    pub fn kill(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            _ = kill_process(Pid::from_child(&self.child), self.last_signal);
        }
        _ = self.child.wait();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&mut self.command);
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("a process to exit", async || self.child.try_wait().unwrap()).await
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

/// A process's resident memory in KiB.
pub fn memory(process: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

fn spawn(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| {
        panic!("cannot start {command:?}: {error}; `tests/run` installs the servers")
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The program `name` in the folder where Debian keeps it, or else on the path.
pub fn program(folder: &std::path::Path, name: &str) -> Command {
    Command::new(Some(folder.join(name)).filter(|path| path.exists()).unwrap_or(name.into()))
}
