//! What the transaction APIs share.

use highwater_metadata::access::{Operation, Resource};
use highwater_metadata::{FeatureLevel, PartitionId, ProducerId, TRANSACTIONS_TOPIC};
use kafka_protocol::ResponseError;
use tokio::time::timeout;

use super::catch_up::SHORT_CATCH_UP;
use super::coordinator_routing::{RequestKind, send_to_coordinator};
use super::producer_ids::ALLOCATION_TIMEOUT;
use super::request::{Disconnect, RequestContext};
use crate::error::AdminError;
use crate::replica::transactions::ProducerIdAndEpoch;
use crate::transaction::Command;
use crate::transaction::state::{End, TransactionRequest, TransactionResponse, TransactionResult};

/// Checks the ACL that the request needs on the transactional id, and sends the request to the id's coordinator.
pub async fn send_to_transaction(cx: &RequestContext<'_>, id: &str, request: TransactionRequest) -> TransactionResult {
    let operation = if let TransactionRequest::Describe = request { Operation::Describe } else { Operation::Write };
    cx.client.require(operation, Resource::TransactionalId(id))?;
    send_authorized(cx, id, request).await
}

/// Sends a request to the id's coordinator, for a client whose rights the caller has checked.
pub async fn send_authorized(cx: &RequestContext<'_>, id: &str, mut request: TransactionRequest) -> TransactionResult {
    if id.is_empty() {
        return Err(ResponseError::InvalidRequest);
    }
    check_enabled(cx).await.map_err(|refusal| refusal.error)?;
    loop {
        let command = |reply| Command::Request { id: id.into(), request: request.clone(), reply };
        match send_to_coordinator(cx, &cx.services.transactions.runtime, id, RequestKind::Other, command).await? {
            TransactionResponse::NeedsProducerId => {
                let (TransactionRequest::InitProducer { unused_id, .. }
                | TransactionRequest::End(End { unused_id, .. })) = &mut request
                else {
                    unreachable!("{request:?} cannot need a producer id");
                };
                *unused_id = Some(unused_producer_id(cx).await?);
            }
            TransactionResponse::AbandonedConnection => return Err(close_abandoned(cx)),
            response => return Ok(response),
        }
    }
}

/// Adds partitions to a producer's transaction.
pub async fn add_partitions(
    cx: &RequestContext<'_>,
    id: &str,
    producer: ProducerIdAndEpoch,
    partitions: Vec<PartitionId>,
) -> Result<(), ResponseError> {
    let request = TransactionRequest::AddPartitions { producer, partitions, connection: cx.client.id };
    send_to_transaction(cx, id, request).await.map(drop)
}

/// Fails while some node of the cluster may be too old for transactions, or retention could delete their state.
pub async fn check_enabled(cx: &RequestContext<'_>) -> Result<(), AdminError> {
    let is_enabled = || cx.services.snapshot().image.feature_level >= FeatureLevel::TRANSACTIONS;
    if !is_enabled() {
        cx.catch_up(SHORT_CATCH_UP).await;
    }
    // An earlier release let applications make a topic of that name.
    if cx.services.snapshot().topic_named(TRANSACTIONS_TOPIC).is_ok_and(|topic| topic.settings.delete) {
        let message = format!("transactions need cleanup.policy=compact on the topic {TRANSACTIONS_TOPIC}");
        return Err(AdminError::new(ResponseError::CoordinatorNotAvailable, message));
    }
    let message = "transactions start to work once every broker and controller runs a release that has them";
    is_enabled().then_some(()).ok_or_else(|| AdminError::new(ResponseError::CoordinatorNotAvailable, message))
}

pub async fn unused_producer_id(cx: &RequestContext<'_>) -> Result<ProducerId, ResponseError> {
    let next = timeout(ALLOCATION_TIMEOUT, cx.services.producer_ids.next(&cx.services.controller)).await;
    next.ok().flatten().map(ProducerId).ok_or(ResponseError::CoordinatorLoadInProgress)
}

/// Ends a connection that its client has abandoned. Returns an error for the response, which is never sent.
pub fn close_abandoned(cx: &RequestContext<'_>) -> ResponseError {
    _ = cx.client.disconnect.set(Disconnect::Abandoned);
    ResponseError::CoordinatorNotAvailable
}

pub fn producer(id: kafka_protocol::messages::ProducerId, epoch: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { id: ProducerId(id.0), epoch }
}

/// Returns the code for an error. A request from before PRODUCER_FENCED gets the error that came before that one.
pub fn code_for(error: ResponseError, knows_fenced: bool) -> i16 {
    if error == ResponseError::ProducerFenced && !knows_fenced { ResponseError::InvalidProducerEpoch } else { error }
        .code()
}
