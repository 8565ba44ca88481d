//! A Redis server across a network, where round trips count for more than CPU time.

use std::time::Duration;

use idem_tests::redis::Redis;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep_until};

use crate::apps::Who;
use crate::load::Load;
use crate::report::Report;
use crate::throughput::compare;

/// tokio's timer rounds this up to its next millisecond.
const DELAY: Duration = Duration::from_millis(1);

pub async fn all(report: &mut Report) {
    let server = Redis::start("").await;
    let url = far(server.port);
    let rivals = &[Who::Idem, Who::Peer];
    for (tasks, requests) in [(1, 200), (8, 1600), (64, 12_800), (1024, 64_000)] {
        let name = format!("distant Redis, {tasks} at once");
        compare(report, &name, &Load::payments(tasks, requests), &url, rivals, true).await;
    }
    let _replica = server.replica().await;
    let name = "distant Redis with a replica, 64 at once";
    compare(report, name, &Load::payments(64, 12_800), &url, rivals, false).await;
}

/// The URL of a relay to the server at `port`.
fn far(port: u16) -> String {
    let listener = idem_tests::app::listen(0);
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(carry(client, port));
        }
    });
    url
}

/// Delays each request, and lets any number be on their way at once.
async fn carry(client: TcpStream, port: u16) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) =
        (client.into_split(), server.into_split());
    let (wire, mut arrivals) = unbounded_channel::<(Instant, Vec<u8>)>();
    tokio::spawn(async move { tokio::io::copy(&mut replies, &mut to_client).await });
    tokio::spawn(async move {
        while let Some((due, bytes)) = arrivals.recv().await {
            sleep_until(due).await;
            to_server.write_all(&bytes).await?;
        }
        std::io::Result::Ok(())
    });
    let mut buffer = vec![0; 1 << 16];
    while let count @ 1.. = requests.read(&mut buffer).await? {
        _ = wire.send((Instant::now() + DELAY, buffer[..count].to_vec()));
    }
    Ok(())
}
