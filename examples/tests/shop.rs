//! The shop, as its users meet it. With `servers`, two processes of it share Postgres.

use std::process::{Command, Stdio};

use axum::http::Method;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hmac::{KeyInit, Mac};
use idem_tests::client::{Call, Client, persist};
use idem_tests::process::{Process, free_port};
use idem_tests::sql::Database;
use idem_tests::until;
use serde_json::json;

const TEA: &str = r#"{"sku":"tea","quantity":2}"#;

struct Shop(Process, Client);

impl Shop {
    async fn start(database: &Database, flags: &[&str]) -> Self {
        let port = free_port();
        let mut command = Command::new(env!("CARGO_BIN_EXE_shop"));
        command
            .args(["--listen", &format!("127.0.0.1:{port}"), "--database", &database.url])
            .args(flags);
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let mut process = Process::start(command);
        process.listens(port).await;
        Self(process, Client::new(format!("http://127.0.0.1:{port}")))
    }

    fn send(&self, user: usize, path: &str, key: &str) -> Call {
        self.1
            .keyless(path)
            .header("x-idempotency-key", key)
            .header("authorization", format!("Bearer demo-{user}"))
    }

    async fn order(&self, key: &str) -> String {
        self.send(1, "/orders", key).json(TEA).await.json()["id"].as_str().unwrap().to_owned()
    }
}

#[tokio::test]
async fn orders_payments_and_refunds_are_safe_to_retry() {
    let database = Database::sqlite().await;
    let mut shop = Shop::start(&database, &["--store", "memory://"]).await;
    let id = shop.order("k").await;
    assert_eq!(shop.order("k").await, id);
    shop.send(2, "/orders", "k").json(TEA).await.ran(201);
    shop.send(2, &format!("/orders/{id}/pay"), "k").await.ran(404);
    for action in ["pay", "refund"] {
        let first = shop.send(1, &format!("/orders/{id}/{action}"), action).await.ran(200);
        shop.send(1, &format!("/orders/{id}/{action}"), action).await.replays(&first);
    }
    assert_eq!((database.count("orders").await, database.count("events").await), (2, 2));
    assert!(
        shop.1
            .get("/metrics")
            .await
            .text()
            .contains(r#"idem_calls_total{operation="POST /orders",outcome="replayed"} 1"#)
    );
    shop.0.terminate();
    assert!(shop.0.exit().await.success());
}

#[tokio::test]
async fn a_bulk_upload_and_a_callback_can_be_sent_again() {
    let database = Database::sqlite().await;
    let shop = Shop::start(&database, &[]).await;
    let lines = |count| {
        json!(Vec::from_iter(
            (0..count).map(|n| json!({ "reference": n.to_string(), "sku": "tea", "quantity": 1 }))
        ))
    };
    let first = shop.send(1, "/orders/bulk", "").json(lines(2)).await.json();
    let second = shop.send(1, "/orders/bulk", "").json(lines(3)).await.json();
    assert_eq!(
        (&second[1]["id"], &second[1]["new"], &second[2]["new"]),
        (&first[1]["id"], &false.into(), &true.into())
    );
    assert_eq!(database.count("orders").await, 3);

    let order = first[0]["id"].as_str().unwrap();
    let deliver = |cents: u32, timestamp: u32, secret: &[u8]| {
        let mac = hmac::Hmac::<sha2::Sha256>::new_from_slice(secret)
            .unwrap()
            .chain_update(format!("{order}.{cents}.{timestamp}"));
        let signature = hex::encode(mac.finalize().into_bytes());
        shop.1.keyless("/callbacks/payment").json(json!({ "order_no": order, "cents": cents, "timestamp": timestamp, "signature": signature }))
    };
    deliver(1, 1, b"forged").await.ran(401);
    let first = deliver(500, 2, b"demo-secret").await.ran(200);
    deliver(500, 3, b"demo-secret").await.replays(&first);
    deliver(501, 4, b"demo-secret").await.refused(422, "key_reused");
    assert_eq!(database.count("events").await, 1);
}

#[tokio::test]
async fn a_checkout_killed_between_steps_resumes() {
    let database = Database::sqlite().await;
    for (pauses, step) in [(1, "reserve"), (2, "charge")] {
        let shop = Shop::start(&database, &["--pause-after", step]).await;
        until("the checkout to pause", async || {
            shop.send(1, "/checkout", "k").json(TEA).await.ran(202);
            database.count("events WHERE what = 'paused'").await == pauses
        })
        .await;
    }
    let shop = Shop::start(&database, &[]).await;
    assert_eq!(persist(|| shop.send(1, "/checkout", "k").json(TEA)).await.status, 200);
    for rows in [
        "orders",
        "orders WHERE status = 'paid'",
        "events WHERE what = 'charged'",
        "events WHERE what = 'paid'",
    ] {
        assert_eq!(database.count(rows).await, 1, "{rows}");
    }
}

#[tokio::test]
async fn guards_hold_across_two_processes() {
    let database = if cfg!(feature = "servers") {
        Database::postgres().await
    } else {
        Database::sqlite().await
    };
    let shops = [Shop::start(&database, &[]).await, Shop::start(&database, &[]).await];
    a_form_submitted_twice_makes_one_order(&database, &shops).await;
    a_hundred_are_sold_by_lock(&database, &shops).await;
    a_hundred_are_sold_by_version(&database, &shops).await;
    racing_moves_reach_no_illegal_state(&database, &shops).await;
}

async fn a_form_submitted_twice_makes_one_order(database: &Database, shops: &[Shop; 2]) {
    let page = shops[0].send(1, "/orders/form", "").method(Method::GET).await;
    let form = format!("token={}&sku=tea&quantity=1", page.text().split('\'').nth(1).unwrap());
    let submit = |shop: &Shop, user| {
        shop.send(user, "/orders/form", "").body("application/x-www-form-urlencoded", form.clone())
    };
    let (a, b) = tokio::join!(submit(&shops[0], 1), submit(&shops[1], 1));
    assert_eq!((a.status, a.body), (200, b.body));
    submit(&shops[1], 2).await.refused(422, "token_invalid");
    assert_eq!(database.count("orders").await, 1);
}

async fn a_hundred_are_sold_by_lock(database: &Database, shops: &[Shop; 2]) {
    let replies = join_all((0..500).map(|buyer| {
        persist(move || shops[buyer % 2].send(buyer, "/products/mug/buy", &buyer.to_string()))
    }))
    .await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 100);
    assert_eq!(replies.iter().filter(|reply| reply.text() == "sold out\n").count(), 400);
    assert_eq!(
        (
            database.count("orders WHERE sku = 'mug'").await,
            database.count("products WHERE stock = 0").await
        ),
        (100, 1)
    );
}

async fn a_hundred_are_sold_by_version(database: &Database, shops: &[Shop; 2]) {
    let buy = async |buyer: usize| loop {
        let shop = &shops[buyer % 2];
        let read = shop.1.get("/products/tea").await;
        let left = read.json().as_u64().unwrap().checked_sub(1)?;
        let take = || {
            let call =
                shop.send(buyer, "/products/tea", &format!("{buyer} {left}")).method(Method::PUT);
            call.header("if-match", &read.headers["etag"]).json(left)
        };
        let reply = persist(take).await;
        if reply.status == 204 {
            return Some(persist(take).await.replays(&reply));
        }
        reply.refused(412, "version_stale");
    };
    let sold = stream::iter(0..500)
        .map(buy)
        .buffer_unordered(16)
        .filter_map(async |sold| sold)
        .count()
        .await;
    assert_eq!(
        (sold, database.count("products WHERE stock = 0 AND version = 101").await),
        (100, 2)
    );
}

async fn racing_moves_reach_no_illegal_state(database: &Database, shops: &[Shop; 2]) {
    for round in 0..25 {
        let id = &shops[0].order(&format!("race {round}")).await;
        let act = |(n, action): (usize, &'static str)| {
            persist(move || {
                shops[n % 2].send(1, &format!("/orders/{id}/{action}"), &format!("{id} {n}"))
            })
        };
        let actions = ["pay", "refund", "ship", "complete", "pay", "ship", "refund"]
            .into_iter()
            .cycle()
            .skip(round)
            .take(14);
        join_all(actions.enumerate().map(act)).await;

        let events = sqlx::query_scalar::<_, String>(
            "SELECT what FROM events WHERE order_id = $1 ORDER BY what",
        );
        let events = events.bind(id).fetch_all(&database.pool).await.unwrap().join(" ");
        let status = shops[1]
            .send(1, &format!("/orders/{id}"), "")
            .method(Method::GET)
            .await
            .json()["status"]
            .take();
        let legal = [
            ("paid", "paid"),
            ("paid refunded", "refunded"),
            ("paid shipped", "shipped"),
            ("completed paid shipped", "completed"),
        ];
        assert!(legal.contains(&(&events, status.as_str().unwrap())), "{events} ended in {status}");
    }
}
