//! Removing what is stored of a caller, without letting any key run again.

use futures_util::future::join_all;

use super::{Progress, RecordRef, RepairError, Scan};
use crate::engine::limits::positive;
use crate::engine::{ClaimRecord, Format, Header, Kept, Protection, Record, Request};
use crate::store::{Entry, Write};

/// What an erasure did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Erased {
    /// How many records it changed, steps included.
    pub records: u64,
    /// How many it left because they are running. Their results are still to come, so erase again.
    pub running: u64,
}

impl RecordRef<'_> {
    /// Removes the record's result and those of its steps. The key stays done, and retries get
    /// `not_replayable`. A key whose outcome is unknown stays so, without its note and request id.
    ///
    /// # Errors
    ///
    /// As for [`forget`](Self::forget).
    pub async fn erase(&self) -> Result<Erased, RepairError> {
        let (entry, _) = self.read_finished().await?;
        let mut records = self.steps(&entry).await?;
        records.push(self.clone());
        let mut erased = Erased::default();
        erased.add(records).await.map(|()| erased)
    }

    /// Returns whether there was anything to erase.
    async fn erase_alone(&self) -> Result<bool, RepairError> {
        let (Entry { value, expires_in }, _) = self.read_finished().await?;
        let erased = match Record::decode(&value) {
            Some(Record::Result { header, .. }) => {
                let request = Request { format: Format::Two, ..Request::ANY };
                // With no secret, so that it still says what it is when that secret is gone.
                let has_secret = matches!(header.protection, Protection::KeyAndSecret(_));
                let key_tag = if has_secret { Default::default() } else { header.key_tag };
                let header = Header {
                    request,
                    protection: Protection::None,
                    key_tag,
                    scope_tag: None,
                    ..header
                };
                header.empty_result(Kept::Erased)
            }
            // Any change also stops a frozen owner from saving its result later. The scope's tag stays, so
            // that a result given to `resolve` can be found and erased in its turn.
            Some(Record::Claim(claim)) => {
                ClaimRecord { details: &[], owner: [0; 16], ..claim }.encode()
            }
            Some(Record::Freed { owner, attempts, binding: Some(mut binding) }) => {
                binding.header.scope_tag = None;
                Record::Freed { owner, attempts, binding: Some(binding) }.encode()
            }
            Some(Record::Freed { .. }) => return Ok(false),
            None => return Err(RepairError::Refused("this program cannot decode the record")),
        };
        if erased == value {
            return Ok(false);
        }
        self.replace(Write::replace(self.id, value, erased, positive(expires_in)))
            .await
            .map(|()| true)
    }
}

impl Scan<'_> {
    /// [Erases](RecordRef::erase) each record that the scan finds, or only those of `operation`, and calls
    /// `report` after each page. [`progress`](Self::progress) then says what could not be searched.
    ///
    /// ```
    /// use idem_runtime::Idempotency;
    ///
    /// async fn erase_customer(idem: &Idempotency, customer: u64) -> Result<bool, Box<dyn std::error::Error>> {
    ///     let mut scan = idem.scan().scope(&customer)?;
    ///     let erased = scan.erase(None, |_| ()).await?;
    ///     Ok(erased.running == 0 && scan.progress().missing_secrets.is_empty())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// The scan has neither a key nor a scope, a record changed meanwhile, or the store failed. It is safe
    /// to run again.
    pub async fn erase(
        &mut self,
        operation: Option<&str>,
        mut report: impl FnMut(&Progress),
    ) -> Result<Erased, RepairError> {
        if !self.is_filtered() {
            return Err(RepairError::Refused(
                "name the scope or the key whose records are to be erased",
            ));
        }
        let idem = self.idem;
        let mut erased = Erased::default();
        while let Some(mut page) = self.next_page().await? {
            page.retain(|record| operation.is_none() || record.operation.as_deref() == operation);
            erased.add(page.iter().map(|record| idem.record(record.id)).collect()).await?;
            report(self.progress());
        }
        Ok(erased)
    }
}

impl Erased {
    async fn add(&mut self, records: Vec<RecordRef<'_>>) -> Result<(), RepairError> {
        // Few at a time, because each is read whole.
        for records in records.chunks(32) {
            for erased in join_all(records.iter().map(RecordRef::erase_alone)).await {
                match erased {
                    Ok(is_changed) => self.records += u64::from(is_changed),
                    Err(RepairError::Running) => self.running += 1,
                    Err(RepairError::Missing) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }
}
