//! What a record gives away, the application's secrets, and `replay = never`.

use idem_runtime::admin::RepairError;
use idem_runtime::store::{Bytes, Entry, MemoryStore, Store, StoreError, Write};
use idem_runtime::{Attempt, Error, Id, Idempotency, Outcome, idempotent_fn};
use idem_tests::app::App;
use idem_tests::hooked::Hooked;

use crate::{counted, pay};

/// Memory that is taken for a shared store, and so is encrypted.
#[derive(Clone, Default)]
pub struct Encrypted(MemoryStore);

impl Store for Encrypted {
    async fn write(&self, write: Write) -> Result<Option<Bytes>, StoreError> {
        self.0.write(write).await
    }

    async fn read(&self, id: Id) -> Result<Option<Entry>, StoreError> {
        self.0.read(id).await
    }

    fn inspector(&self) -> Option<&dyn idem_runtime::store::inspector::Inspector> {
        self.0.inspector()
    }
}

/// A list of secrets, such as `2,1`, in which each is a repeat of its id or of the letter after a `=`.
pub fn secrets(list: &str) -> String {
    let entry = |entry: &str| match entry.split_once('=') {
        _ if entry == "none" => entry.to_owned(),
        Some((id, letter)) => format!("{id}:{}", letter.repeat(32)),
        None => format!("{entry}:{}", entry.repeat(32)),
    };
    list.split(',').map(entry).collect::<Vec<_>>().join(",")
}

pub fn with_secrets(store: &Encrypted, list: &str) -> Idempotency {
    Idempotency::new(store.clone()).secrets(secrets(list).parse().unwrap())
}

#[tokio::test]
async fn a_ciphertext_decrypts_only_whole_and_under_its_own_id() {
    let (store, idem) = Hooked::over(Encrypted::default());
    // With no fingerprint, the digests of the two records are the same.
    let ship = idem.operation("ship");
    let mut records = Vec::new();
    for key in ["ann", "bob"] {
        ship.once(key, async { format!("for {key}") }).await.unwrap();
        records.push(store.last_write());
    }
    let Write { id, value: own, keep, .. } = records[1].clone();
    let mut flipped = own.to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    let mut held = own.clone();
    for (value, expected) in [
        (records[0].value.clone(), Err("record_unreadable")),
        (flipped.into(), Err("record_unreadable")),
        (own, Ok(Outcome::Replayed("for bob".to_owned()))),
    ] {
        assert_eq!(store.write(Write::replace(id, held, value.clone(), keep)).await.unwrap(), None);
        held = value;
        let again = ship.once("bob", async { unreachable!() }).await;
        assert_eq!(again.map_err(|error| error.code()), expected);
    }
}

/// In memory a record's digests are unsalted, so they are what someone would compute from a guess.
#[tokio::test]
async fn no_digest_of_a_request_is_stored_as_a_guess_would_give_it() {
    #[idempotent_fn(key = key, on_error = retry)]
    async fn charge(key: &str, cents: u8, attempt: Attempt) -> Result<(), Error> {
        attempt.step("provider", async { Ok(()) }).await
    }
    let (plain, idem) = Hooked::over(MemoryStore::new());
    idem.scope(charge("k", 5)).await.unwrap();
    let (encrypted, idem) = Hooked::over(Encrypted::default());
    idem.scope(charge("k", 5)).await.unwrap();

    let plain = plain.writes.lock().unwrap();
    let [claim, step] = [&plain[0].value, &plain[1].value];
    let guesses = [&claim[19..35], &claim[claim.len() - 16..], &step[19..35]];
    assert!(guesses.iter().all(|guess| *guess != [0; 16]));
    for write in encrypted.writes.lock().unwrap().iter() {
        assert!(!write.value.windows(16).any(|part| guesses.contains(&part)));
    }
}

#[tokio::test]
async fn the_first_secret_encrypts_and_a_missing_or_wrong_one_runs_and_destroys_nothing() {
    let store = Encrypted::default();
    let app = App::serve(
        &with_secrets(&store, "none"),
        pay(counted!(on_crash = retry, on_error = retry)),
    )
    .await;
    let before = app.post("/pay", "before").await.ran(200);
    let first = app.twin(&with_secrets(&store, "1,2")).await.post("/pay", "k").await.ran(200);
    for list in ["2,1", "1", "none,1"] {
        let other = app.twin(&with_secrets(&store, list)).await;
        other.post("/pay", "before").await.replays(&before);
        other.post("/pay", "k").await.replays(&first);
        other.post("/pay", "k").json(1).await.refused(422, "key_reused");
    }
    for (list, is_wrong) in [("none", false), ("2", false), ("1=x", true)] {
        let idem = with_secrets(&store, list);
        let refusal =
            app.twin(&idem).await.post("/pay", "k").await.refused(500, "record_unreadable");
        let record = idem.record(refusal.json()["id"].as_str().unwrap().parse().unwrap());
        for error in [record.forget().await.unwrap_err(), record.erase().await.unwrap_err()] {
            assert!(
                matches!(error, RepairError::Secret(missing) if (missing.id, missing.is_wrong) == (1, is_wrong))
            );
        }
    }
    app.twin(&with_secrets(&store, "1")).await.post("/pay", "k").await.replays(&first);
    assert_eq!(app.runs(), 2);
}

#[tokio::test]
async fn an_answer_that_never_replays_is_not_stored_and_its_key_stays_done() {
    #[idem_runtime::idempotent(replay = never)]
    async fn streamed(world: crate::Counted) -> axum::body::Body {
        world.effect().await;
        axum::body::Body::from_stream(futures_util::stream::iter([Ok::<_, Error>("sk_live")]))
    }
    #[idempotent_fn(key = user, on_error = retry, replay = never)]
    async fn issue(user: u8) -> Result<String, Error> {
        Ok("sk_live".to_owned())
    }
    let (store, idem) = Hooked::over(MemoryStore::new());
    let layer = idem.protect(idem_runtime::http::Callers::global()).never_replay();
    let router = pay(counted!(replay = never))
        .route("/streamed", axum::routing::post(streamed))
        .route("/layer", axum::routing::post(crate::plain).layer(layer));
    let app = App::serve(&idem, router).await;
    for path in ["/pay", "/streamed", "/layer"] {
        app.post(path, "k").json("sk_live").await.ran(200);
        app.post(path, "k").json("sk_live").await.refused(410, "not_replayable");
    }
    assert_eq!(idem.scope(issue(1)).await.unwrap(), "sk_live");
    assert_eq!(idem.scope(issue(1)).await.unwrap_err().code(), "not_replayable");
    assert_eq!(app.runs(), 3);
    let writes = store.writes.lock().unwrap();
    assert!(writes.iter().all(|write| !write.value.windows(7).any(|part| part == b"sk_live")));
}
