//! The real engine, in virtual time, over a store that delays, drops and repeats calls.
//!
//! `IDEM_SCHEDULES` sets how many seeds are run.

use std::collections::{HashMap, HashSet};
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{Request, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use futures_util::future::join_all;
use idem_runtime::http::{Callers, Problem};
use idem_runtime::store::{Bytes, Entry, Store, StoreError, Write};
use idem_runtime::{Attempt, Error, Id, Idempotency, Outcome, Recovery, idempotent};
use idem_tests::client::Reply;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, timeout};
use tower::ServiceExt;

/// Each path is also a key, with its own options. A schedule sends one of these pairs.
const PAIRS: [[&str; 2]; 7] = [
    ["/default", "/retry"],
    ["/default", "/recover"],
    ["/retry", "/recover"],
    ["/lock/a", "/lock/b"],
    ["/token", "/steps"],
    ["/batch/a", "/batch/b"],
    ["/layer", "/layer/annotated"],
];

/// The effects of a path, in the order of its answer. The two batches overlap.
fn effects_of(path: &str) -> Vec<&str> {
    match path {
        "/steps" => vec!["first step", "second step"],
        "/batch/a" => vec!["item 1", "item 2", "item 3"],
        "/batch/b" => vec!["item 3", "item 2", "item 4"],
        _ => vec![path],
    }
}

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
    /// The effects after which a body panicked.
    panicked: Vec<String>,
    fences: Vec<u64>,
    token: String,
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
            let process = self.clone();
            let apply = apply.clone();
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

    /// A body. It has the effect `name`, and answers with a receipt that no other run would give.
    async fn work(&self, name: &str, may_fail: bool) -> Result<String, Failure> {
        self.pause().await;
        let receipt = format!("{} by {}", self.with(|world| world.effects.len()), self.1);
        let fails = may_fail && self.with(|world| world.chance(50));
        self.with(|world| {
            world.effects.extend((!fails).then(|| (name.to_owned(), receipt.clone())))
        });
        self.pause().await;
        if self.with(|world| world.chance(8)) {
            self.with(|world| world.panicked.push(name.to_owned()));
            std::panic::resume_unwind(Box::new(()));
        }
        if fails { Err(Failure(None)) } else { Ok(receipt) }
    }
}

/// A refusal, or else a failure that had no effect.
struct Failure(Option<Error>);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(Some(error))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        self.0.map(Problem::from).ok_or(StatusCode::BAD_GATEWAY).into_response()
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

async fn plain(process: State<Process>, uri: Uri) -> Result<String, Failure> {
    process.work(uri.path(), false).await
}

#[idempotent]
async fn default(process: State<Process>, uri: Uri) -> Result<String, Failure> {
    process.work(uri.path(), false).await
}

#[idempotent(on_error = retry)]
async fn retry(process: State<Process>, uri: Uri) -> Result<String, Failure> {
    process.work(uri.path(), true).await
}

#[idempotent(lock = "stock", on_error = retry)]
async fn lock(process: State<Process>, uri: Uri, attempt: Attempt) -> Result<String, Failure> {
    process.with(|world| world.fences.extend(attempt.fence()));
    process.work(uri.path(), true).await
}

#[idempotent(key = token(process.with(|world| world.token.clone())), scope = 1 + 1, on_error = retry)]
async fn token(process: State<Process>, uri: Uri) -> Result<String, Failure> {
    process.work(uri.path(), true).await
}

#[idempotent(on_error = retry, on_crash = retry)]
async fn steps(process: State<Process>, attempt: Attempt) -> Result<String, Failure> {
    let mut receipts = Vec::new();
    for name in effects_of("/steps") {
        receipts.push(attempt.step(name, process.work(name, true)).await?);
    }
    Ok(receipts.join(", "))
}

/// In a task of its own, since a batch that is dropped counts as a crash.
async fn batch(
    State(process): State<Process>,
    Extension(idem): Extension<Idempotency>,
    uri: Uri,
) -> Result<String, Failure> {
    let run = tokio::spawn(async move {
        let bulk = async |new: Vec<String>| {
            // A panic takes every item of the bulk call with it.
            process.with(|world| world.panicked.extend(new.clone()));
            let results = join_all(new.iter().map(|name| process.work(name, true))).await;
            process.with(|world| world.panicked.retain(|name| !new.contains(name)));
            results
        };
        let items: Vec<_> = effects_of(uri.path()).into_iter().map(String::from).collect();
        idem.operation("import").batch(items, String::clone, bulk).await
    });
    let outcomes = run.await.map_err(|_| Failure(None))?;
    let receipts: Result<Vec<_>, _> =
        outcomes.into_iter().map(|outcome| outcome.map(Outcome::into_inner)).collect();
    Ok(receipts?.join(", "))
}

/// Knows an effect once it has happened. In the storm it cannot rule one out: a slow owner may yet start.
async fn look_up(process: &Process, key: &str) -> Recovery<String> {
    process.pause().await;
    let effect = process.with(|world| world.effects.iter().find(|(ran, _)| ran == key).cloned());
    let none = if process.with(|world| world.is_calm) { Recovery::Run } else { Recovery::Unknown };
    effect.map_or(none, |(_, receipt)| Recovery::Done(receipt))
}

#[idempotent(on_crash = recover(look_up(&process, attempt.key())))]
async fn recover(process: State<Process>, attempt: Attempt) -> Result<String, Failure> {
    process.work(attempt.key(), false).await
}

fn router(process: &Process, idem: &Idempotency) -> Router {
    Router::new()
        .route("/layer", post(plain))
        .route("/layer/annotated", post(retry))
        .route_layer(idem.protect(Callers::credentials()))
        .route("/default", post(default))
        .route("/retry", post(retry))
        .route("/recover", post(recover))
        .route("/lock/{key}", post(lock))
        .route("/token", post(token))
        .route("/steps", post(steps))
        .route("/batch/{key}", post(batch))
        .layer(idem.clone())
        .with_state(process.clone())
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
        stormy: false,
        is_calm: false,
        dead: Default::default(),
        cut_off_until: [Instant::now(); PROCESSES + 1],
        claimants: Vec::new(),
        effects: Vec::new(),
        panicked: Vec::new(),
        fences: Vec::new(),
        token: String::new(),
        answers: Vec::new(),
    }));
    let processes: [_; PROCESSES + 1] = std::array::from_fn(|index| {
        let process = Process(Arc::clone(&world), index);
        let idem = Idempotency::new(process.clone());
        (router(&process, &idem), process, idem)
    });

    let mut rng = SmallRng::seed_from_u64(!seed);
    let keys = PAIRS[rng.random_range(0..PAIRS.len())];
    let issued = processes[PROCESSES].2.issue_token(&2, Duration::from_secs(86_400)).await.unwrap();
    processes[PROCESSES].1.with(|world| {
        world.token = issued;
        world.claimants.clear();
        world.stormy = true;
    });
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
        let names = effects_of(key);
        let mut receipts = Vec::new();
        for name in &names {
            let mut effects = world.effects.iter().filter(|(ran, _)| ran == name);
            receipts.extend(effects.next().map(|(_, receipt)| receipt.as_str()));
            if effects.next().is_some() {
                return Err(format!("{name} ran twice"));
            }
        }
        if world
            .answers
            .iter()
            .any(|(asked, answer)| *asked == key && *answer != receipts.join(", "))
        {
            return Err(format!("{key} got an answer other than the first"));
        }
        if world.fences.iter().collect::<HashSet<_>>().len() < world.fences.len() {
            return Err("two holders of the lock had one fencing number".into());
        }
        if last.status != 200 {
            if last.code().as_deref() != Some("outcome_unknown") {
                return Err(format!("{key} is refused in the calm: {}", last.text()));
            }
            let id: Id = last.json()["id"].as_str().unwrap().parse().unwrap();
            let has_panicked = world.panicked.iter().any(|name| names.contains(&&**name));
            let owner_died =
                world.claimants.iter().any(|(claimed, by)| *claimed == id && world.dead[*by]);
            if key == "/recover" || !(owner_died || has_panicked) {
                return Err(format!("{key} is stuck: {}", last.text()));
            }
        }
    }
    Ok(())
}

fn first_failure(checks_owner: bool) -> Option<String> {
    (0..idem_tests::size("IDEM_SCHEDULES", 4000)).find_map(|seed| {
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
