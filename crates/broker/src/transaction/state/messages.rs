//! The requests and responses of the transaction state machine, independent of protocol versions.

use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::{LeaderEpoch, PartitionId, ProducerId, Timestamp};
use kafka_protocol::ResponseError;

use super::metadata::{TransactionMetadata, TransactionState};
use crate::coordinator::ConnectionId;
use crate::replica::transactions::{MarkerRequest, ProducerIdAndEpoch};

pub type TransactionalId = Arc<str>;
pub type TransactionResult = Result<TransactionResponse, ResponseError>;

/// A request about one transactional id.
#[derive(Clone, Debug)]
pub enum TransactionRequest {
    /// This is answered by [`TransactionResponse::Producer`]. `current` is what the producer had until now, if it asks
    /// for a new epoch instead of starting anew.
    InitProducer { timeout: Duration, current: Option<ProducerIdAndEpoch>, unused_id: Option<ProducerId> },
    /// This is answered by [`TransactionResponse::Done`].
    AddPartitions { producer: ProducerIdAndEpoch, partitions: Vec<PartitionId>, connection: ConnectionId },
    /// A leader asks whether its partitions are in the ongoing transaction, and with `add` has them added. This is
    /// answered by [`TransactionResponse::Verified`].
    Verify { producer: ProducerIdAndEpoch, partitions: Vec<PartitionToVerify>, add: bool },
    /// This is answered by [`TransactionResponse::Producer`].
    End(End),
    /// An operator aborts the transaction. This is answered by [`TransactionResponse::Owned`].
    Abort { producer: ProducerIdAndEpoch, partition: PartitionId },
    /// This is answered by [`TransactionResponse::Described`].
    Describe,
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    pub producer: ProducerIdAndEpoch,
    pub commit: bool,
    /// Whether the producer takes a new epoch for each transaction.
    pub raises_epoch: bool,
    pub connection: ConnectionId,
    pub unused_id: Option<ProducerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PartitionToVerify {
    pub id: PartitionId,
    /// The leader epoch that the partition's latest unclean election began. The coordinator may not have heard of it.
    pub unclean_epoch: Option<LeaderEpoch>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TransactionResponse {
    Done,
    /// The id and epoch that the producer is to use from now on.
    Producer(ProducerIdAndEpoch),
    /// For each partition, whether it is in the ongoing transaction.
    Verified(Vec<bool>),
    /// Whether the coordinator will send the partition a marker for the transaction in question.
    Owned(bool),
    Described(Box<TransactionMetadata>),
    /// The request is to be sent again, with an `unused_id`.
    NeedsProducerId,
    /// The request came on a connection that its producer has abandoned, and had no effect.
    AbandonedConnection,
}

/// A leader's question about a transaction that is open in its log, whose transactional id it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inquiry {
    pub producer: ProducerIdAndEpoch,
    pub partition: PartitionId,
    /// Whether an operator wants the transaction aborted.
    pub abort: bool,
}

/// The markers that end one transaction. The shell must have each partition commit its own, unless its topic is gone.
#[derive(Clone, Debug, PartialEq)]
pub struct MarkerDelivery {
    pub id: TransactionalId,
    pub request: MarkerRequest,
    pub partitions: Vec<PartitionId>,
}

/// One line in a list of transactional ids.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub id: TransactionalId,
    pub producer_id: ProducerId,
    pub state: TransactionState,
    /// When the current transaction began, if there is one.
    pub started: Option<Timestamp>,
}
