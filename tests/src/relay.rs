//! A TCP relay in front of a test's server, which can lose bytes on cue.

use std::sync::atomic::{AtomicU16, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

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
}

type Rule = Box<dyn FnMut(&[u8]) -> Cut + Send>;

pub struct Relay {
    pub port: u16,
    server: Arc<AtomicU16>,
    rule: Arc<Mutex<Rule>>,
}

impl Relay {
    pub fn to(server: u16) -> Self {
        let listener = crate::app::listen(0);
        let rule: Rule = Box::new(|_| Cut::None);
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            server: Arc::new(server.into()),
            rule: Arc::new(rule.into()),
        };
        let (server, rule) = (Arc::clone(&relay.server), Arc::clone(&relay.rule));
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server.load(SeqCst), Arc::clone(&rule)));
            }
        });
        relay
    }

    /// Sends new connections to another server, as a change of DNS would.
    pub fn point_to(&self, server: u16) {
        self.server.store(server, SeqCst);
    }

    pub fn rule(&self, rule: impl FnMut(&[u8]) -> Cut + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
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

async fn carry(mut client: TcpStream, server: u16, rule: Arc<Mutex<Rule>>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", server)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut sent, mut answered, mut cut) = (vec![0; 1 << 16], vec![0; 1 << 16], Cut::None);
    loop {
        tokio::select! {
            count = client.read(&mut sent) => {
                let sent = &sent[..count?];
                if cut == Cut::None && !sent.is_empty() {
                    cut = rule.lock().unwrap()(sent);
                }
                if sent.is_empty() || cut == Cut::Before {
                    return Ok(());
                }
                server.write_all(sent).await?;
            }
            count = server.read(&mut answered) => match (count?, cut) {
                (0, _) | (_, Cut::After) => return Ok(()),
                (_, Cut::Deafen) => {}
                (count, _) => client.write_all(&answered[..count]).await?,
            }
        }
    }
}
