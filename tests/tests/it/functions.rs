//! `#[idempotent_fn]`, operations, batches and steps.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use futures_util::future::join_all;
use idem_runtime::store::{MemoryStore, Store, Write};
use idem_runtime::{Attempt, Error, Idempotency, Limits, Outcome, Recovery, idempotent_fn};
use idem_tests::app::World;
use idem_tests::hooked::Hooked;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, PartialEq, Serialize)]
enum Failure {
    Declined(usize),
    Busy,
    /// A refusal's code, and whether to try later.
    #[serde(skip)]
    Refused(Code, bool),
}

type Code = &'static str;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error.code(), error.is_transient())
    }
}

fn set_aside<T>(code: &'static str) -> Result<T, Failure> {
    Err(Failure::Refused(code, false))
}

#[derive(Serialize)]
struct Order<'a> {
    id: Option<u32>,
    note: &'a str,
}

const ORDER: Order<'_> = Order { id: Some(1), note: "" };

struct Service<T = ()> {
    idem: Idempotency,
    world: World,
    _kind: T,
}

fn service() -> Service {
    Service { idem: Idempotency::memory(), world: World::default(), _kind: () }
}

impl<T> Service<T> {
    #[idempotent_fn(key = order.id, on_error = retry, store = self.idem, scope = global)]
    async fn ship(&self, order: &Order<'_>, _: impl Serialize) -> Result<usize, Failure> {
        Ok(self.world.effect().await)
    }

    /// Its first run fails.
    #[idempotent_fn(key = id, on_error = retry, store = self.idem, scope = global)]
    #[tracing::instrument(skip(self))]
    async fn consume(&self, id: u8) -> Result<usize, Failure> {
        Some(self.world.effect().await).filter(|run| *run > 1).ok_or(Failure::Busy)
    }
}

#[tokio::test]
async fn a_method_runs_once_per_key_and_compares_its_arguments() {
    let service = service();
    let map = || (0..20).map(|n| (n, n)).collect::<HashMap<_, _>>();
    assert_eq!(
        join_all((0..100).map(|_| service.ship(&ORDER, map()))).await,
        Vec::from_iter((0..100).map(|_| Ok(1)))
    );
    assert_eq!(service.ship(&ORDER, BTreeMap::from_iter(map())).await, Ok(1));
    assert_eq!(service.ship(&ORDER, 0).await, set_aside("key_reused"));
    assert_eq!(
        service.ship(&Order { note: "changed", ..ORDER }, map()).await,
        set_aside("key_reused")
    );
    assert_eq!(service.ship(&Order { id: None, ..ORDER }, map()).await, set_aside("key_missing"));

    let other_type = Service { idem: service.idem, world: service.world, _kind: 0_u8 };
    assert_eq!(other_type.ship(&ORDER, map()).await, Ok(2));
}

#[tokio::test]
async fn trait_implementations_and_patterns() {
    trait Native {
        async fn go(&self, pair: (u8, &str)) -> anyhow::Result<String>;
    }
    impl Native for Service {
        #[idempotent_fn(key = id, on_error = retry, store = self.idem, scope = global)]
        async fn go(&self, (mut id, _): (u8, &str)) -> anyhow::Result<String> {
            id += "1".parse::<u8>()?;
            Ok(format!("{id} {}", self.world.effect().await))
        }
    }
    #[async_trait::async_trait]
    trait Boxed: Sync {
        async fn run(&mut self, order: &Order<'_>, mut extra: usize) -> Result<usize, Failure>;
    }
    #[async_trait::async_trait]
    impl Boxed for Service {
        #[idempotent_fn(key = order.id, on_error = replay, store = self.idem, scope = global)]
        async fn run(&mut self, order: &Order<'_>, mut extra: usize) -> Result<usize, Failure> {
            extra += self.world.effect().await;
            Ok(extra)
        }
    }
    let mut service = service();
    for _ in 0..2 {
        assert_eq!(service.go((1, "a")).await.unwrap(), "2 1");
        assert_eq!((&mut service as &mut dyn Boxed).run(&ORDER, 10).await, Ok(12));
    }
    assert!(matches!(service.go((1, "b")).await.unwrap_err().downcast(), Ok(Error::KeyReused(_))));
}

#[tokio::test]
async fn errors_are_stored_or_retried_as_chosen() {
    #[idempotent_fn(key = busy, on_error = replay, store = service.idem, fingerprint = none)]
    async fn withdraw(service: &Service, busy: bool) -> Result<(), Failure> {
        Err(Failure::Declined(service.world.effect().await))
    }
    #[idempotent_fn(key = busy, on_error = retry_if(|error| *error == Failure::Busy), store = service.idem, fingerprint = none)]
    async fn charge(service: &Service, busy: bool) -> Result<(), Failure> {
        let run = service.world.effect().await;
        Err(if busy { Failure::Busy } else { Failure::Declined(run) })
    }
    let service = service();
    for _ in 0..2 {
        assert_eq!(withdraw(&service, true).await, Err(Failure::Declined(1)));
        assert_eq!(charge(&service, false).await, Err(Failure::Declined(2)));
        assert_eq!(charge(&service, true).await, Err(Failure::Busy));
    }
    assert_eq!(service.world.runs(), 4);
}

#[tokio::test]
async fn results_round_trip_or_else_still_mark_the_key() {
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    #[serde(untagged)]
    enum Odd {
        Float(f64),
        Flat {
            #[serde(skip_serializing_if = "Option::is_none")]
            note: Option<String>,
            #[serde(flatten)]
            rest: BTreeMap<String, u64>,
        },
    }
    let operation =
        Idempotency::memory().limits(Limits::default().stored_size(99)).operation("odd");
    let odd = vec![
        Odd::Float(0.1 + 0.2),
        Odd::Flat { note: None, rest: [("a".into(), u64::MAX)].into() },
    ];
    assert_eq!(
        operation.once("k", async { odd.clone() }).await.unwrap(),
        Outcome::Ran(odd.clone())
    );
    assert_eq!(operation.once("k", async { Vec::new() }).await.unwrap(), Outcome::Replayed(odd));
    // As after a deploy that changes the type.
    assert_eq!(
        operation.once::<u8>("k", async { unreachable!() }).await.unwrap_err().code(),
        "record_unreadable"
    );

    let tuple_keys = || async { BTreeMap::from([((1, 2), 3)]) };
    assert!(operation.once("unwritable", tuple_keys()).await.is_ok());
    assert_eq!(
        operation.once("unwritable", tuple_keys()).await.unwrap_err().code(),
        "not_replayable"
    );
    assert!(operation.once("lossy", async { Some(()) }).await.is_ok());
    assert_eq!(
        operation.once("lossy", async { Some(()) }).await.unwrap_err().code(),
        "not_replayable"
    );
    assert!(operation.once("large", async { "x".repeat(99) }).await.is_ok());
    assert_eq!(
        operation.once("large", async { String::new() }).await.unwrap_err().code(),
        "not_replayable"
    );
}

#[tokio::test]
async fn a_redelivery_is_never_ok_for_a_first_delivery_that_fails() {
    let service = service();
    service.world.hold(1);
    let impatient = async {
        service.world.started(1).await;
        let name = format!("{}::Service::consume", module_path!());
        let operation = service.idem.operation(name).fingerprint(&1).wait(Duration::ZERO);
        let refusal = operation.try_once::<usize, Failure>(&1, async { unreachable!() }).await;
        service.world.release();
        refusal
    };
    let (first, redelivered, impatient) =
        tokio::join!(biased; service.consume(1), service.consume(1), impatient);
    assert_eq!(
        (first, redelivered, impatient),
        (Err(Failure::Busy), Ok(2), Err(Failure::Refused("in_progress", true)))
    );
}

/// Drops `call` in the effect numbered `runs`.
async fn cut_off(world: &World, runs: usize, call: impl Future) {
    world.hold_only(runs);
    tokio::select! { _ = call => panic!("the body was not held"), () = world.started(runs) => {} }
    world.release();
}

#[tokio::test]
async fn a_dropped_call_is_a_crash() {
    #[idempotent_fn(key = id, on_error = retry, store = service.idem, fingerprint = none, on_crash = recover(Recovery::Done(Ok(9))))]
    async fn recovered(service: &Service, id: u8) -> Result<usize, Failure> {
        Ok(service.world.effect().await)
    }
    let service = service();
    cut_off(&service.world, 1, service.consume(1)).await;
    assert_eq!(service.consume(1).await, set_aside("outcome_unknown"));
    cut_off(&service.world, 2, recovered(&service, 1)).await;
    assert_eq!((recovered(&service, 1).await, service.world.runs()), (Ok(9), 2));
}

#[tokio::test]
async fn a_body_resumes_after_its_finished_steps() {
    #[idempotent_fn(key = id, on_error = retry, on_crash = retry, store = service.idem, fingerprint = none)]
    async fn checkout(
        service: &Service,
        id: &str,
        attempt: Attempt,
    ) -> Result<[usize; 2], Failure> {
        let effect = async || Ok(service.world.effect().await);
        let first = attempt.repeatable_step("reserve", effect()).await?;
        let flaky = async {
            if id == "fails" && attempt.number() == 1 { Err(Failure::Busy) } else { effect().await }
        };
        Ok([first, attempt.step("charge", flaky).await?])
    }
    let service = service();
    assert_eq!(checkout(&service, "fails").await, Err(Failure::Busy));
    assert_eq!(checkout(&service, "fails").await, Ok([1, 2]));
    cut_off(&service.world, 3, checkout(&service, "repeatable")).await;
    assert_eq!(checkout(&service, "repeatable").await, Ok([4, 5]));

    cut_off(&service.world, 7, checkout(&service, "cut")).await;
    assert_eq!(
        (checkout(&service, "cut").await, service.world.runs()),
        (set_aside("outcome_unknown"), 7)
    );
}

#[tokio::test]
async fn a_finished_step_outlasts_retries_and_refuses_another_request() {
    #[idempotent_fn(key = id, on_error = retry, store = service.idem, fingerprint = note)]
    async fn checkout(
        service: &Service,
        id: u8,
        note: &str,
        attempt: Attempt,
    ) -> Result<(), Failure> {
        attempt.step("charge", async { Ok::<_, Failure>(service.world.effect().await) }).await?;
        Err(Failure::Busy)
    }
    let (store, idem) = Hooked::over(MemoryStore::new());
    let service = Service { idem, ..service() };
    assert_eq!(checkout(&service, 1, "first").await, Err(Failure::Busy));
    let step = store.writes.lock().unwrap()[2].clone();
    let nearly_expired =
        Write::replace(step.id, step.value.clone(), step.value, Duration::from_secs(600));
    assert_eq!(store.write(nearly_expired).await.unwrap(), None);

    assert_eq!(checkout(&service, 1, "first").await, Err(Failure::Busy));
    assert!(store.read(step.id).await.unwrap().unwrap().expires_in > Duration::from_secs(3600));
    assert_eq!(
        (checkout(&service, 1, "changed").await, service.world.runs()),
        (set_aside("key_reused"), 1)
    );
}

#[tokio::test]
async fn a_batch_in_memory() {
    batches(MemoryStore::new()).await;
}

pub async fn batches(store: impl Store + Clone) {
    use Outcome::{Ran, Replayed};
    let name = format!("batch {}", rand::random::<u64>());
    let [here, there] = [(); 2].map(|()| Idempotency::new(store.clone()).operation(name.clone()));
    // Items are a key and an amount, and an amount of zero fails.
    let key = |item: &(Option<u32>, u32)| item.0;
    let charge = async |new: Vec<(Option<u32>, u32)>| {
        new.iter()
            .map(|(_, amount)| Some(*amount).filter(|amount| *amount > 0).ok_or(Failure::Busy))
            .collect::<Vec<_>>()
    };
    let items = [(Some(1), 5), (Some(2), 0), (Some(1), 5), (Some(1), 6), (Some(2), 0), (None, 1)];
    let later = Err(Failure::Refused("in_progress", true));
    let expected = [
        Ok(Ran(5)),
        Err(Failure::Busy),
        Ok(Replayed(5)),
        set_aside("key_reused"),
        later,
        set_aside("key_missing"),
    ];
    assert_eq!(here.batch(items, key, charge).await, expected);
    assert_eq!(
        there.batch([(Some(2), 7), (Some(1), 5)], key, charge).await,
        [Ok(Ran(7)), Ok(Replayed(5))]
    );

    let miscounted = here.batch([(Some(3), 1), (Some(4), 1)], key, async |_| vec![Ok(1)]).await;
    assert_eq!(miscounted, [set_aside("outcome_unknown"), set_aside("outcome_unknown")]);

    let items: Vec<_> = (10..1210).map(|number| (Some(number), number)).collect();
    let (up, down) = tokio::join!(
        here.batch(items.clone(), key, charge),
        there.batch(items.iter().rev().copied(), key, charge)
    );
    for ((up, down), (_, amount)) in up.into_iter().zip(down.into_iter().rev()).zip(items) {
        assert!(
            [(Ok(Ran(amount)), Ok(Replayed(amount))), (Ok(Replayed(amount)), Ok(Ran(amount)))]
                .contains(&(up, down))
        );
    }
}

#[tokio::test]
async fn a_slow_bulk_call_keeps_its_leases_and_a_dropped_one_is_a_crash() {
    let shared = MemoryStore::new();
    let (store, idem) = Hooked::over(shared.clone());
    let operation = idem.operation("slow").lease(Duration::from_millis(900));
    let hung = operation.batch(
        0..3,
        |n| *n,
        async |_| std::future::pending::<Vec<Result<(), Failure>>>().await,
    );
    let rival = Idempotency::new(shared).operation("slow").wait(Duration::ZERO);
    let never = async |_: Vec<i32>| -> Vec<Result<(), Failure>> { unreachable!() };
    let past_the_first_lease = async {
        // A claim and four renewals for each item. Renewals are a third of a lease apart.
        idem_tests::until("renewals", async || store.calls() >= 3 * 5).await;
        rival.batch(0..3, |n| *n, never).await
    };
    let seen = tokio::select! { _ = hung => unreachable!(), seen = past_the_first_lease => seen };
    assert_eq!(seen, [(); 3].map(|()| Err(Failure::Refused("in_progress", true))));
    let again = operation.batch(0..3, |n| *n, never).await;
    assert_eq!(again, [(); 3].map(|()| set_aside("outcome_unknown")));
}

#[tokio::test]
async fn a_tuple_borrows_its_members_and_names_the_same_record_as_its_value() {
    struct Auth {
        tenant: String,
        user: String,
    }
    #[idempotent_fn(name = "greet", key = (id, (auth.user, 1)), scope = (auth.tenant, auth.user), fingerprint = none, on_error = retry)]
    async fn greet(auth: Auth, id: String) -> Result<String, Error> {
        Ok(id + &auth.tenant + &auth.user)
    }
    let idem = Idempotency::memory();
    let auth = Auth { tenant: "t".into(), user: "u".into() };
    assert_eq!(idem.scope(greet(auth, "k".into())).await.unwrap(), "ktu");
    let by_value = idem.operation("greet").scope(&("t", "u"));
    let again = by_value.once(&("k", ("u", 1)), async { String::new() }).await;
    assert_eq!(again.unwrap(), Outcome::Replayed("ktu".into()));
}

/// Stored records depend on these bytes.
#[tokio::test]
async fn golden_vectors() {
    let (store, idem) = Hooked::over(MemoryStore::new());
    let written = || (store.last_write().id.to_string(), hex::encode(store.last_write().value));
    idem.operation("ship").fingerprint(&ORDER).once(&1, async { 7 }).await.unwrap();
    let (id, record) = written();
    assert_eq!(id, "2dd53f3f79307740beeb2c4283945f01");
    assert_eq!(record[..70], format!("020200{:032}519e6c7aec8f9a3b056e946fb04ac078", 0));
    assert_eq!(record[94..], format!("04{}0337", hex::encode("ship")));
    let Write { id, value, keep, .. } = store.last_write();
    let format_1 = hex::decode(format!("0102{:032}e7610715b32c95a941631d0c6bb166e60338", 0));
    store.write(Write::replace(id, value, format_1.unwrap(), keep)).await.unwrap();
    let replayed = idem.operation("ship").fingerprint(&ORDER).once(&1, async { 7 }).await;
    assert_eq!(replayed.unwrap(), Outcome::Replayed(8));

    idem.lock(&("sku", 1)).run(async |_| ()).await.unwrap();
    assert_eq!(written().0, "3dea9426817b8268442a903e58b0c60f");
}

#[tokio::test]
async fn a_deploy_may_add_an_optional_field_to_an_argument() {
    #[derive(Serialize)]
    struct Later<'a> {
        coupon: Option<u8>,
        id: u32,
        note: &'a str,
    }
    let idem = Idempotency::memory();
    let service = Service { idem: idem.clone(), ..service() };
    let later = |coupon| Later { coupon, id: 1, note: "" };
    assert_eq!(service.ship(&ORDER, (ORDER, 2)).await, Ok(1));
    assert_eq!(service.ship(&ORDER, (later(None), 2.0)).await, Ok(1));
    assert_eq!(service.ship(&ORDER, (later(Some(0)), 2)).await, set_aside("key_reused"));

    let command = |command: Result<Option<u8>, ()>| idem.operation("set").fingerprint(&[command]);
    command(Ok(None)).once("k", async {}).await.unwrap();
    assert_eq!(command(Err(())).once("k", async {}).await.unwrap_err().code(), "key_reused");

    let import = idem.operation("import");
    let first = import.batch([ORDER], |_| 1, async |_| vec![Ok::<_, Failure>(1)]).await;
    let again = import.batch([later(None)], |_| 1, async |_| vec![Ok::<_, Failure>(2)]).await;
    assert_eq!([first, again], [[Ok(Outcome::Ran(1))], [Ok(Outcome::Replayed(1))]]);
}

#[tokio::test]
async fn a_scope_tells_apart_what_the_arguments_do_not() {
    struct Tenant(&'static str, Idempotency);
    impl Tenant {
        #[idempotent_fn(key = id, on_error = retry, scope = self.0, store = self.1)]
        async fn invoice(&self, id: u8) -> Result<String, Failure> {
            Ok(format!("{} {id}", self.0))
        }
    }
    struct Channel<const NUMBER: u8>;
    impl<const NUMBER: u8> Channel<NUMBER> {
        #[idempotent_fn(key = id, on_error = retry, store = idem, fingerprint = id)]
        async fn by_path(idem: &Idempotency, id: u8) -> Result<u8, Failure> {
            Ok(NUMBER + id)
        }

        #[idempotent_fn(key = id, on_error = retry, store = idem, fingerprint = id, name = "send")]
        async fn by_name(idem: &Idempotency, id: u8) -> Result<u8, Failure> {
            Ok(NUMBER + id)
        }
    }
    let idem = Idempotency::memory();
    assert_eq!(Tenant("a", idem.clone()).invoice(1).await.unwrap(), "a 1");
    assert_eq!(Tenant("b", idem.clone()).invoice(1).await.unwrap(), "b 1");
    assert_eq!(Channel::<10>::by_path(&idem, 1).await, Ok(11));
    assert_eq!(Channel::<20>::by_path(&idem, 1).await, Ok(21));
    assert_eq!(Channel::<10>::by_name(&idem, 1).await, set_aside("misconfigured"));
}

#[tokio::test]
async fn a_hash_set_is_the_same_in_any_order() {
    #[idempotent_fn(key = seats, on_error = retry, store = service.idem, fingerprint = extras)]
    async fn book(
        service: &Service,
        seats: HashSet<u8>,
        extras: Vec<HashSet<u8>>,
    ) -> Result<usize, Failure> {
        Ok(service.world.effect().await)
    }
    let service = service();
    let set = |size| (0..size).collect::<HashSet<u8>>();
    for _ in 0..5 {
        assert_eq!(book(&service, set(50), vec![set(40)]).await, Ok(1));
    }
    assert_eq!(book(&service, set(50), vec![set(41)]).await, set_aside("key_reused"));
    assert_eq!(book(&service, set(51), vec![set(40)]).await, Ok(2));
}
