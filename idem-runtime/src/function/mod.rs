//! The front end for functions: `#[idempotent_fn]`, [`Operation`] and steps.

mod arguments;
mod batch;
mod name;
mod once;
mod probe;
mod returns;
mod step;

use std::borrow::Cow;

use futures_util::FutureExt;

pub use self::arguments::Arguments;
pub use self::name::{Site, scope_of_named};
pub use self::probe::Fallback;
pub use self::returns::{Fallible, retry};
use self::returns::{Results, Returns};
use crate::call::options::Options;
use crate::call::{Call, Ending, Grant, ambient, execute, observe};
use crate::{Error, Idempotency, Outcome};

/// Runs a function's `body` at most once for its key.
pub async fn call<R, T, E, Body: Future<Output = Option<R>>>(
    options: &Options,
    site: Site,
    returns: Returns<R, T, E, impl Fn(&E) -> bool>,
    body: impl FnOnce(Grant) -> Body,
) -> R {
    let Returns { results, open, close, refused } = returns;
    let body = |grant| body(grant).map(move |ran| ran.map(open));
    let scoped = ambient::scoped();
    let outcome = match locate(options, site, &scoped) {
        Ok((idem, operation)) => run(&Call::new(idem, &operation, options), results, body).await,
        Err(error) => Err(error),
    };
    close(outcome.map_or_else(|error| Err(refused(error)), Outcome::into_inner))
}

/// A function's store and operation.
fn locate<'a>(
    options: &'a Options,
    site: Site,
    scoped: &'a Option<Idempotency>,
) -> Result<(&'a Idempotency, Cow<'static, str>), Error> {
    let operation = options.name.map_or_else(|| name::of_function(site), |name| Ok(name.into()));
    let operation = operation.inspect_err(|error| observe::early_refusal(site.path, error))?;
    let idem = ambient::store(options, scoped);
    Ok((idem.inspect_err(|error| observe::early_refusal(&operation, error))?, operation))
}

/// Executes a body whose result is stored as JSON. It gives `None` if it was asked to recover, and
/// could not.
fn run<T, E, Body: Future<Output = Option<Result<T, E>>>>(
    call: &Call<'_>,
    results: Results<T, E, impl Fn(&E) -> bool>,
    body: impl FnOnce(Grant) -> Body,
) -> impl Future<Output = Result<Outcome<Result<T, E>>, Error>> {
    let limit = call.idem.engine().max_result_size();
    let replay = results.replay();
    let ending = move |ran| match ran {
        Some(result) => results.ending(result, limit),
        None => Ending::StillUnknown,
    };
    execute(call, move |grant| body(grant).map(ending), replay)
}

/// A body that is given no `Grant` could not use the transaction, and would run again after a crash.
fn refuse_transaction(options: &Options) -> Result<(), Error> {
    match options.transaction {
        None => Ok(()),
        Some(_) => Err(Error::misconfigured("only `execute` can give its body a `transaction`")),
    }
}
