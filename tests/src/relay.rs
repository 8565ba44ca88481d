//! A TCP relay in front of a test's server, which can lose, hold up or change bytes on cue.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::Instant;

/// What becomes of a connection, given the bytes that its client just sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Cut {
    None,
    /// It is closed, and the server never gets them.
    Before,
    /// It is closed once the server has answered them. The client gets no answer.
    After,
    /// The server gets them, and from then on the client gets nothing.
    Deafen,
    /// The server gets them, and the client gets its answer only after `Relay::resume`.
    Stall,
}

/// What to pass on in place of the bytes that were read.
type Rewrite = Box<dyn FnMut(&[u8]) -> Vec<u8> + Send>;
type Rule = Box<dyn FnMut(&[u8]) -> Cut + Send>;

pub struct Relay {
    pub port: u16,
    shared: Arc<Shared>,
}

struct Shared {
    server: AtomicU16,
    rule: Mutex<Rule>,
    requests: Mutex<Option<Rewrite>>,
    answers: Mutex<Option<Rewrite>>,
    resumed: watch::Sender<bool>,
    /// How many bytes a second go to all clients together, and when the link is next free.
    link: Mutex<Option<(f64, Instant)>>,
}

impl Relay {
    pub fn to(server: u16) -> Self {
        let listener = crate::app::listen(0);
        let shared = Arc::new(Shared {
            server: server.into(),
            rule: Mutex::new(Box::new(|_| Cut::None)),
            requests: Mutex::default(),
            answers: Mutex::default(),
            resumed: watch::Sender::new(false),
            link: Mutex::default(),
        });
        let relay =
            Self { port: listener.local_addr().unwrap().port(), shared: Arc::clone(&shared) };
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, Arc::clone(&shared)));
            }
        });
        relay
    }

    pub fn resume(&self) {
        self.shared.resumed.send_replace(true);
    }

    pub fn rewrite_requests(&self, rewrite: impl FnMut(&[u8]) -> Vec<u8> + Send + 'static) {
        *self.shared.requests.lock().unwrap() = Some(Box::new(rewrite));
    }

    pub fn rewrite_answers(&self, rewrite: impl FnMut(&[u8]) -> Vec<u8> + Send + 'static) {
        *self.shared.answers.lock().unwrap() = Some(Box::new(rewrite));
    }

    pub fn limit_answers(&self, bytes_a_second: f64) {
        *self.shared.link.lock().unwrap() = Some((bytes_a_second, Instant::now()));
    }

    /// Sends new connections to another server, as a change of DNS would.
    pub fn point_to(&self, server: u16) {
        self.shared.server.store(server, SeqCst);
    }

    pub fn rule(&self, rule: impl FnMut(&[u8]) -> Cut + Send + 'static) {
        *self.shared.rule.lock().unwrap() = Box::new(rule);
    }

    /// Applies `cut` to the next connection that sends `text`.
    pub fn once(&self, text: &'static str, mut cut: Cut) {
        self.rule(move |sent| {
            if contains(sent, text) { std::mem::replace(&mut cut, Cut::None) } else { Cut::None }
        });
    }
}

pub fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

/// `bytes`, with each `from` replaced by `to`.
pub fn replace(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    match bytes.windows(from.len()).position(|window| window == from.as_bytes()) {
        Some(at) => {
            [&bytes[..at], to.as_bytes(), &replace(&bytes[at + from.len()..], from, to)].concat()
        }
        None => bytes.to_vec(),
    }
}

fn rewritten<'b>(rewrite: &Mutex<Option<Rewrite>>, bytes: &'b [u8]) -> Cow<'b, [u8]> {
    rewrite.lock().unwrap().as_mut().map_or(bytes.into(), |rewrite| rewrite(bytes).into())
}

impl Shared {
    /// Waits until the link has carried `count` more bytes.
    async fn pace(&self, count: usize) {
        let due = self.link.lock().unwrap().as_mut().map(|(rate, free)| {
            // Some slack, because timers are coarse.
            let start = (*free).max(Instant::now() - Duration::from_millis(20));
            *free = start + Duration::from_secs_f64(count as f64 / *rate);
            *free
        });
        if let Some(due) = due.filter(|due| *due > Instant::now()) {
            tokio::time::sleep_until(due).await;
        }
    }
}

async fn carry(mut client: TcpStream, shared: Arc<Shared>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", shared.server.load(SeqCst))).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let mut sent = vec![0; 1 << 16];
    let mut answered = vec![0; 1 << 16];
    let mut cut = Cut::None;
    loop {
        tokio::select! {
            count = client.read(&mut sent) => {
                let sent = &sent[..count?];
                if cut == Cut::None && !sent.is_empty() {
                    cut = shared.rule.lock().unwrap()(sent);
                }
                if sent.is_empty() || cut == Cut::Before {
                    return Ok(());
                }
                server.write_all(&rewritten(&shared.requests, sent)).await?;
            }
            count = server.read(&mut answered) => match (count?, cut) {
                (0, _) | (_, Cut::After) => return Ok(()),
                (_, Cut::Deafen) => {}
                (count, _) => {
                    if std::mem::replace(&mut cut, Cut::None) == Cut::Stall {
                        _ = shared.resumed.subscribe().wait_for(|resumed| *resumed).await;
                    }
                    shared.pace(count).await;
                    client.write_all(&rewritten(&shared.answers, &answered[..count])).await?;
                }
            }
        }
    }
}
