//! The real engine, in virtual time, over a store that delays, drops and repeats calls.
//!
//! `IDEM_SCHEDULES` sets how many seeds are run.

use std::collections::HashMap;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::routing::post;
use idem_runtime::store::{Bytes, Entry, Store, StoreError, Write};
use idem_runtime::{Attempt, Id, Idempotency, Recovery, idempotent};
use idem_tests::client::Reply;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

/// Each path is also a key, with its own options.
const KEYS: [&str; 3] = ["/default", "/retry", "/recover"];
const PROCESSES: usize = 3;
/// Longer than any delay, lease or body.
const CALM: Duration = Duration::from_secs(120);

struct World {
    rng: SmallRng,
    records: HashMap<Id, (Bytes, Instant)>,
    checks_owner: bool,
    stormy: bool,
    /// The storm ended so long ago that nothing is in flight.
    is_calm: bool,
    dead: [bool; PROCESSES + 1],
    cut_off_until: [Instant; PROCESSES + 1],
    /// The processes whose claims have landed on each id.
    claimants: Vec<(Id, usize)>,
    effects: Vec<(String, String)>,
    panicked: Vec<Id>,
    answers: Vec<(&'static str, Bytes)>,
}

impl World {
    fn chance(&mut self, percent: u32) -> bool {
        self.stormy && self.rng.random_ratio(percent, 100)
    }

    /// Mostly brief, and now and then longer than a store timeout or a lease.
    fn delay(&mut self) -> Duration {
        let longest = if self.chance(12) { 25_000 } else { 20 };
        Duration::from_millis(self.rng.random_range(0..longest))
    }

    fn live_record(&self, id: Id) -> Option<Entry> {
        let (value, expires) = self.records.get(&id)?;
        Some(Entry {
            value: value.clone(),
            expires_in: expires.checked_duration_since(Instant::now())?,
        })
    }
}

/// One process, which is also its connection to the store.
#[derive(Clone)]
struct Process(Arc<Mutex<World>>, usize);

impl Process {
    fn with<T>(&self, act: impl FnOnce(&mut World) -> T) -> T {
        act(&mut self.0.lock().unwrap())
    }

    /// Lets time pass. A dead process never gets further.
    async fn pause(&self) {
        sleep(self.with(World::delay)).await;
        if self.with(|world| world.dead[self.1]) {
            pending().await
        }
    }

    async fn call<T: Send + 'static>(
        &self,
        apply: impl Fn(&mut World) -> T + Clone + Send + 'static,
    ) -> Result<T, StoreError> {
        if self.with(|world| {
            world.dead[self.1] || world.cut_off_until[self.1] > Instant::now() || world.chance(4)
        }) {
            return pending().await;
        }
        if self.with(|world| world.chance(3)) {
            return Err(StoreError::refused("refused"));
        }
        let deliver = || {
            let (process, apply) = (self.clone(), apply.clone());
            tokio::spawn(async move {
                sleep(process.with(World::delay)).await;
                process.with(apply)
            })
        };
        if self.with(|world| world.chance(15)) {
            deliver();
        }
        let reply = deliver();
        if self.with(|world| world.chance(8)) {
            return Err(StoreError::uncertain("reset"));
        }
        let reply = reply.await.unwrap();
        self.pause().await;
        Ok(reply)
    }

    /// A body. Its side effect is the answer that it gives.
    async fn work(&self, attempt: &Attempt, may_fail: bool) -> Result<String, StatusCode> {
        self.pause().await;
        let receipt = format!("{} by {}", attempt.number(), self.1);
        let fails = may_fail && self.with(|world| world.chance(50));
        self.with(|world| {
            world.effects.extend((!fails).then(|| (attempt.key().to_owned(), receipt.clone())))
        });
        self.pause().await;
        if self.with(|world| world.chance(8)) {
            self.with(|world| world.panicked.push(attempt.id()));
            std::panic::resume_unwind(Box::new(()));
        }
        if fails { Err(StatusCode::BAD_GATEWAY) } else { Ok(receipt) }
    }
}

impl Store for Process {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        let process = self.1;
        self.call(move |world| match world.live_record(write.id) {
            Some(held)
                if write
                    .over
                    .as_ref()
                    .is_none_or(|over| world.checks_owner && *over != held.value) =>
            {
                Some(held.value)
            }
            _ => {
                world.claimants.extend(write.claim.then_some((write.id, process)));
                world.records.insert(write.id, (write.value.clone(), Instant::now() + write.keep));
                None
            }
        })
        .await
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.call(move |world| world.live_record(id)).await
    }
}

#[idempotent]
async fn default(process: State<Process>, attempt: Attempt) -> Result<String, StatusCode> {
    process.work(&attempt, false).await
}

#[idempotent(on_error = retry)]
async fn retry(process: State<Process>, attempt: Attempt) -> Result<String, StatusCode> {
    process.work(&attempt, true).await
}

/// Knows an effect once it has happened. In the storm it cannot rule one out: a slow owner may yet start.
async fn look_up(process: &Process, key: &str) -> Recovery<String> {
    process.pause().await;
    let effect = process.with(|world| world.effects.iter().find(|(ran, _)| ran == key).cloned());
    let none = if process.with(|world| world.is_calm) { Recovery::Run } else { Recovery::Unknown };
    effect.map_or(none, |(_, receipt)| Recovery::Done(receipt))
}

#[idempotent(on_crash = recover(look_up(&process, attempt.key())))]
async fn recover(process: State<Process>, attempt: Attempt) -> Result<String, StatusCode> {
    process.work(&attempt, false).await
}

async fn send(process: Process, router: Router, key: &'static str) -> Reply {
    let request = Request::post(key).header("idempotency-key", key).body(Body::empty()).unwrap();
    let reply = Reply::read(router.oneshot(request).await.unwrap()).await.unwrap();
    process.with(|world| {
        world.answers.extend((reply.status == 200).then(|| (key, reply.body.clone())))
    });
    reply
}

/// Runs one schedule, and returns the rule that it broke.
async fn schedule(seed: u64, checks_owner: bool) -> Result<(), String> {
    let world = Arc::new(Mutex::new(World {
        rng: SmallRng::seed_from_u64(seed),
        records: HashMap::new(),
        checks_owner,
        stormy: true,
        is_calm: false,
        dead: Default::default(),
        cut_off_until: [Instant::now(); PROCESSES + 1],
        claimants: Vec::new(),
        effects: Vec::new(),
        panicked: Vec::new(),
        answers: Vec::new(),
    }));
    let routes = Router::new()
        .route(KEYS[0], post(default))
        .route(KEYS[1], post(retry))
        .route(KEYS[2], post(recover));
    let processes: [_; PROCESSES + 1] = std::array::from_fn(|index| {
        let process = Process(Arc::clone(&world), index);
        let idem = Idempotency::new(process.clone());
        (routes.clone().layer(idem.clone()).with_state(process.clone()), process, idem)
    });

    let mut rng = SmallRng::seed_from_u64(!seed);
    let keys = [KEYS[rng.random_range(0..3)], KEYS[rng.random_range(0..3)]];
    for _ in 0..12 {
        let (router, process, _) = processes[rng.random_range(0..PROCESSES)].clone();
        let key = keys[rng.random_range(0..2)];
        let some_time =
            Duration::from_millis(rng.random_range(0..20_000) >> rng.random_range(0..12));
        match rng.random_range(0..24) {
            0 => process.with(|world| world.dead[process.1] = true),
            1 | 2 => process
                .with(|world| world.cut_off_until[process.1] = Instant::now() + some_time * 2),
            3..9 => drop(tokio::spawn(timeout(some_time / 8, send(process, router, key)))),
            _ => drop(tokio::spawn(send(process, router, key))),
        }
        sleep(some_time / 2).await;
    }

    // The storm passes. Dead processes are cut off, so the last one asks.
    world.lock().unwrap().stormy = false;
    sleep(CALM).await;
    world.lock().unwrap().is_calm = true;
    for (_, process, idem) in &processes {
        if !process.with(|world| world.dead[process.1]) && idem.drain(Duration::ZERO).await > 0 {
            return Err("a living process still holds a key".into());
        }
    }
    let (router, process, _) = &processes[PROCESSES];
    for key in keys {
        let last = send(process.clone(), router.clone(), key).await;
        let world = world.lock().unwrap();
        let effects: Vec<_> = world.effects.iter().filter(|(ran, _)| ran == key).collect();
        if effects.len() > 1 {
            return Err(format!("{key} ran twice"));
        }
        let is_first =
            |answer: &Bytes| effects.first().is_some_and(|(_, receipt)| answer == receipt);
        if world.answers.iter().any(|(asked, answer)| *asked == key && !is_first(answer)) {
            return Err(format!("{key} got an answer other than the first"));
        }
        if last.status != 200 {
            let id: Id = last.json()["id"].as_str().unwrap().parse().unwrap();
            let owner_died =
                world.claimants.iter().any(|(claimed, by)| *claimed == id && world.dead[*by]);
            if key == "/recover" || !(owner_died || world.panicked.contains(&id)) {
                return Err(format!("{key} is stuck: {}", last.text()));
            }
        }
    }
    Ok(())
}

fn first_failure(checks_owner: bool) -> Option<String> {
    (0..idem_tests::size("IDEM_SCHEDULES", 2000)).find_map(|seed| {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let broken = runtime.unwrap().block_on(schedule(seed, checks_owner)).err()?;
        Some(format!("seed {seed}: {broken}"))
    })
}

#[test]
fn every_schedule_keeps_the_promise() {
    assert_eq!(first_failure(true), None);
}

#[test]
fn a_removed_token_check_is_caught() {
    let failure = first_failure(false).expect("no schedule noticed");
    println!("{failure}");
}
