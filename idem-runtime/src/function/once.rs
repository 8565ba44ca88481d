//! Running a future once for a key, without a macro.

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::call::Call;
use crate::call::options::evaluate;
use crate::{Error, Operation, Outcome};

impl Operation {
    /// Runs `body` unless `key` has a result. Whatever it returns is final, an `Err` included.
    ///
    /// # Errors
    ///
    /// The call was refused. [`Error::is_transient`] says whether to try it again.
    pub async fn once<T>(
        &self,
        key: &(impl Serialize + ?Sized),
        body: impl Future<Output = T>,
    ) -> Result<Outcome<T>, Error>
    where
        T: Serialize + DeserializeOwned,
    {
        self.try_once(key, body.map(Ok)).await
    }

    /// Like [`once`](Self::once), but an `Err` frees the key, as `on_error = retry` does.
    ///
    /// # Errors
    ///
    /// `body` failed, or the call was refused.
    pub async fn try_once<T, E>(
        &self,
        key: &(impl Serialize + ?Sized),
        body: impl Future<Output = Result<T, E>>,
    ) -> Result<Outcome<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        let options = self.options(evaluate(key));
        super::refuse_transaction(&options)?;
        let call = Call::new(&self.idem, &self.name, &options);
        super::run(call, body).await?.transpose()
    }
}
