//! The steps of a transaction. Each asks the [`TransactionState`] what to send, sends it, and reports the result back.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, Notify};
use tokio::time::sleep;

use super::config::TransactionProtocol;
use super::delivery::SendError;
use super::transaction_error::TransactionError;
use super::transaction_state::{AbortStep, Protocol, Session, TransactionState};
use super::{Producer, Shared, transaction_requests as requests};
use crate::cluster::Cluster;
use crate::coordinator::{Coordinator, GroupMetadata};
use crate::error::{Error, ErrorCode};
use crate::partition::TopicPartition;

/// The connections of a transactional producer.
///
/// A coordinator ignores a request on an older connection than the last that the producer used, since that request may
/// have been delayed from an earlier transaction. So requests never overlap, and each coordinator has one connection.
pub(super) struct Transactions {
    /// Each step holds this lock from start to end. It guards the coordinator of the group that had the last offsets.
    step: Mutex<Option<Coordinator>>,
    /// The steps share this with the task that adds partitions.
    coordinator: Mutex<Coordinator>,
    pub partitions_wanted: Notify,
}

/// Ties a call of `send` to the transaction that was open when it began, however the call ends.
pub(super) struct PendingSend<'a> {
    shared: &'a Shared,
    transaction: u64,
}

type Step<'a> = BoxFuture<'a, Result<(), TransactionError>>;

/// The methods of a producer with a [`transactional_id`](super::ProducerBuilder::transactional_id).
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use highwater_client::{Producer, Record};
///
/// let producer = Producer::builder("localhost:9092").transactional_id("transfers-1").build()?;
/// producer.init_transactions().await?;
/// producer.begin_transaction()?;
/// producer.send(Record::new("debits").value("alice 10")).await?;
/// producer.send(Record::new("credits").value("bob 10")).await?;
/// producer.commit_transaction().await?;
/// # Ok(()) }
/// ```
impl<KS, VS> Producer<KS, VS> {
    /// Takes over the transactional id: fences any earlier producer, and aborts what that left open. Call it once, first.
    ///
    /// If it is cancelled or returns [`TransactionError::Unavailable`], call it again.
    pub async fn init_transactions(&self) -> Result<(), TransactionError> {
        init(&self.shared).await
    }

    /// Opens a transaction. This sends nothing, and the transaction's timeout starts only with its first write.
    pub fn begin_transaction(&self) -> Result<(), TransactionError> {
        self.shared.transactions()?;
        self.shared.transaction(TransactionState::begin)
    }

    /// Makes a group's offsets part of the transaction, so that they are committed with its records or not at all. Each
    /// is the next to read, as [`Control::positions`](crate::consumer::Control::positions) returns them.
    ///
    /// `group` is a consumer's [`GroupMetadata`], or a plain group id as a `&str`. If this call fails or is cancelled,
    /// the transaction can only be aborted.
    pub async fn send_offsets_to_transaction(
        &self,
        offsets: impl IntoIterator<Item = (TopicPartition, i64)>,
        group: impl Into<GroupMetadata>,
    ) -> Result<(), TransactionError> {
        send_offsets(&self.shared, offsets.into_iter().collect(), group.into()).await
    }

    /// Waits until every record of the transaction is delivered, and commits. It never succeeds if one has failed.
    ///
    /// Every call of [`send`](Self::send) must have returned. If this call is cancelled, call it again: an abort is
    /// refused once the commit may have been sent.
    pub async fn commit_transaction(&self) -> Result<(), TransactionError> {
        commit(&self.shared).await
    }

    /// Drops the unsent records, waits for those in flight, and aborts. If it is cancelled, call it again.
    pub async fn abort_transaction(&self) -> Result<(), TransactionError> {
        abort(&self.shared).await
    }
}

impl Transactions {
    pub fn new(cluster: &Arc<Cluster>, id: &str) -> Self {
        let coordinator = Mutex::new(Coordinator::of_transaction(cluster.clone(), id));
        Self { step: Mutex::default(), coordinator, partitions_wanted: Notify::new() }
    }
}

impl<'a> PendingSend<'a> {
    /// Returns `None` for a producer that is not transactional.
    #[inline]
    pub fn begin(shared: &'a Shared) -> Result<Option<Self>, SendError> {
        if shared.transactions.is_none() {
            return Ok(None);
        }
        let transaction = shared.transaction(TransactionState::start_send).map_err(SendError::not_stored)?;
        Ok(Some(Self { shared, transaction }))
    }

    pub fn transaction(&self) -> u64 {
        self.transaction
    }

    pub fn fail(&self, error: &SendError) {
        self.shared.transaction(|state| state.fail_send(self.transaction, error.clone().into()));
        self.shared.wake_sender.notify_one();
    }
}

impl Drop for PendingSend<'_> {
    fn drop(&mut self) {
        self.shared.transaction(|state| state.finish_send(self.transaction));
    }
}

impl Shared {
    fn transactions(&self) -> Result<&Transactions, TransactionError> {
        self.transactions.as_ref().ok_or(TransactionError::Misuse("this needs a producer with a transactional.id"))
    }

    fn transaction<T>(&self, with: impl FnOnce(&mut TransactionState) -> T) -> T {
        with(self.accumulator.lock().transaction.as_mut().expect("the producer has a transactional id"))
    }

    async fn retry<T, F>(&self, doing: &'static str, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.cluster.retry_within(self.config.max_block, doing, attempt).await
    }
}

/// Adds the partitions that batches wait for, in version 1 of the protocol. This never returns.
pub(super) async fn add_partitions(shared: &Shared) {
    let Some(transactions) = &shared.transactions else { return std::future::pending().await };
    loop {
        transactions.partitions_wanted.notified().await;
        // An abort takes this lock too, so the result cannot reach a later transaction.
        let coordinator = transactions.coordinator.lock().await;
        let Some((session, partitions)) = shared.transaction(TransactionState::start_adding) else { continue };
        match requests::add_partitions(&coordinator, session, &partitions).await {
            Ok(()) => shared.transaction(|state| state.finish_adding(partitions)),
            // The sender asks again, for as long as batches wait.
            Err(error) if error.is_retriable() => {
                shared.accumulator.lock().report_send_error(None, &error);
                drop(coordinator);
                sleep(shared.config.retry_backoff).await;
            }
            Err(error) => shared.transaction(|state| state.fail(error.into())),
        }
        shared.wake_sender.notify_one();
    }
}

fn init(shared: &Shared) -> Step<'_> {
    Box::pin(async move {
        let transactions = shared.transactions()?;
        let _step = transactions.step.lock().await;
        shared.transaction(|state| state.start_init())?;
        let coordinator = transactions.coordinator.lock().await;
        let attempt = || async {
            let protocol = match shared.config.transaction_protocol {
                TransactionProtocol::Negotiated => requests::newest_protocol(&coordinator).await?,
                TransactionProtocol::V1 => Protocol::V1,
            };
            let producer = requests::init_producer_id(&coordinator, shared.config.transaction_timeout, None).await?;
            Ok(Session { producer, protocol })
        };
        let result = shared.retry("asking for a producer id", attempt).await;
        shared.transaction(|state| state.finish_init(result))
    })
}

fn send_offsets(shared: &Shared, offsets: BTreeMap<TopicPartition, i64>, metadata: GroupMetadata) -> Step<'_> {
    Box::pin(async move {
        let transactions = shared.transactions()?;
        if offsets.values().any(|offset| *offset < 0) {
            return Err(TransactionError::Misuse("an offset cannot be negative"));
        }
        let mut last_group = transactions.step.lock().await;
        // A consumer that has lost its partitions has no positions either, and its transaction must still fail.
        if offsets.is_empty() && metadata.membership.is_some() {
            return shared.transaction(|state| state.check_open());
        }
        let session = shared.transaction(TransactionState::start_offsets)?;
        last_group.take_if(|group| group.group().as_str() != metadata.group);
        let group = &*last_group.get_or_insert_with(|| Coordinator::new(shared.cluster.clone(), &metadata.group));
        let sending = async {
            let member =
                metadata.membership.as_ref().ok_or_else(|| Error::refused(ErrorCode::UNKNOWN_MEMBER_ID, group))?;
            let coordinator = transactions.coordinator.lock().await;
            let id = coordinator.transactional_id();
            if session.protocol == Protocol::V1 {
                shared
                    .retry("adding a group to a transaction", || {
                        requests::add_offsets(&coordinator, session, group.group())
                    })
                    .await?;
            }
            drop(coordinator);
            shared
                .retry("sending offsets", || requests::commit_offsets(group, id.clone(), session, member, &offsets))
                .await
        };
        let result = sending.await;
        shared.transaction(|state| state.finish_offsets(result)).inspect_err(|_| shared.wake_sender.notify_one())
    })
}

fn commit(shared: &Shared) -> Step<'_> {
    Box::pin(async move {
        let transactions = shared.transactions()?;
        let _step = transactions.step.lock().await;
        shared.transaction(TransactionState::start_flush)?;
        shared.flush().await;
        let Some(session) = shared.transaction(TransactionState::start_commit)? else { return Ok(()) };
        let coordinator = transactions.coordinator.lock().await;
        let attempt = || {
            shared.transaction(TransactionState::note_commit_attempt);
            requests::end(&coordinator, session, true)
        };
        let result = shared.retry("committing a transaction", attempt).await;
        shared.transaction(|state| state.finish_commit(result))
    })
}

fn abort(shared: &Shared) -> Step<'_> {
    Box::pin(async move {
        let transactions = shared.transactions()?;
        let _step = transactions.step.lock().await;
        shared.transaction(TransactionState::start_abort)?;
        shared.room.notify_one();
        shared.flush().await;
        let coordinator = transactions.coordinator.lock().await;
        loop {
            let result = match shared.transaction(TransactionState::next_abort_step)? {
                AbortStep::EndTransaction(session) => {
                    shared.retry("aborting a transaction", || requests::end(&coordinator, session, false)).await
                }
                AbortStep::RaiseEpoch(Session { producer, .. }) => {
                    let timeout = shared.config.transaction_timeout;
                    shared
                        .retry("asking for a new epoch", || {
                            requests::init_producer_id(&coordinator, timeout, Some(producer))
                        })
                        .await
                }
                AbortStep::Done => return Ok(()),
            };
            shared.transaction(|state| state.finish_abort_step(result))?;
        }
    })
}
