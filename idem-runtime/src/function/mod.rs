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
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::arguments::Arguments;
pub use self::name::{Site, scope_of_named};
pub use self::probe::Fallback;
pub use self::returns::{Fallible, retry};
use self::returns::{Results, Returns};
use crate::call::options::Options;
use crate::call::{Call, Ending, Recorded, ambient, execute, observe};
use crate::{Error, Idempotency, Outcome};

/// One call of an annotated function, whose store and operation are known.
#[derive(Debug)]
#[doc(hidden)]
pub struct Function<'a> {
    idem: Cow<'a, Idempotency>,
    operation: Cow<'static, str>,
    options: &'a Options,
}

impl<'a> Function<'a> {
    pub fn new(options: &'a Options, site: Site) -> Result<Self, Error> {
        let operation =
            options.name.map_or_else(|| name::of_function(site), |name| Ok(name.into()));
        let operation = operation.inspect_err(|error| observe::early_refusal(site.path, error))?;
        let idem = match ambient::scoped().filter(|_| options.store.is_none()) {
            Some(scoped) => Ok(Cow::Owned(scoped)),
            None => ambient::store(options, &None).map(Cow::Borrowed),
        };
        let idem = idem.inspect_err(|error| observe::early_refusal(&operation, error))?;
        Ok(Self { idem, operation, options })
    }

    pub fn call(&self) -> Call<'_> {
        Call::new(&self.idem, &self.operation, self.options)
    }

    /// What becomes of the key. `returned` is `None` if the body was asked to recover, and could not.
    pub fn ending<R, T, E>(
        &self,
        returns: &Returns<R, T, E, impl Fn(&E) -> bool>,
        returned: Option<R>,
    ) -> Ending<Result<T, E>, Recorded> {
        let Some(returned) = returned else { return Ending::StillUnknown };
        returns.results.ending((returns.open)(returned), self.idem.engine().max_result_size())
    }
}

/// Executes a body whose `Ok` is stored as JSON, and whose `Err` frees the key.
fn run<T: Serialize + DeserializeOwned, E>(
    call: Call<'_>,
    body: impl Future<Output = Result<T, E>>,
) -> impl Future<Output = Result<Outcome<Result<T, E>>, Error>> {
    let limit = call.idem.engine().max_result_size();
    let ending = move |result| Results::RETRY.ending(result, limit);
    execute(call, move |_| body.map(ending), Results::RETRY.replay())
}

/// A body that is given no `Grant` could not use the transaction, and would run again after a crash.
fn refuse_transaction(options: &Options) -> Result<(), Error> {
    match options.transaction {
        None => Ok(()),
        Some(_) => Err(Error::misconfigured("only `execute` can give its body a `transaction`")),
    }
}
