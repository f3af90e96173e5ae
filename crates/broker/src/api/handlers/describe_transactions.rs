//! DescribeTransactions gives the state of transactional ids, and the partitions of their transactions.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse};

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::unexpected;
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::api::transactions::send_to_transaction;
use crate::error::AdminError;
use crate::transaction::state::{TransactionMetadata, TransactionRequest, TransactionResponse};

pub struct DescribeTransactions;

impl Api for DescribeTransactions {
    type Request = DescribeTransactionsRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access =
        Access::PerResource("Describe on the transactional id. Lists the topics that the caller may describe.");

    fn check_limits(_: &RequestContext<'_>, request: &DescribeTransactionsRequest) -> Result<(), AdminError> {
        check_name_count(request.transactional_ids.len(), "transactional ids")
    }

    fn error_response(
        request: &DescribeTransactionsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> DescribeTransactionsResponse {
        let failed = TransactionState::default().with_error_code(error.code);
        let states = request.transactional_ids.iter().map(|id| failed.clone().with_transactional_id(id.clone()));
        DescribeTransactionsResponse::default().with_transaction_states(states.collect())
    }

    /// An id that is named twice is answered once, so that a small request cannot make a huge response.
    async fn handle(cx: &RequestContext<'_>, request: DescribeTransactionsRequest) -> DescribeTransactionsResponse {
        let mut seen = BTreeSet::new();
        let mut states = Vec::new();
        for id in &request.transactional_ids {
            if seen.insert(id) {
                let state = match send_to_transaction(cx, id, TransactionRequest::Describe).await {
                    Ok(TransactionResponse::Described(metadata)) => describe(cx, &metadata),
                    Ok(other) => unexpected(&other),
                    Err(error) => TransactionState::default().with_error_code(error.code()),
                };
                states.push(state.with_transactional_id(id.clone()));
            }
        }
        DescribeTransactionsResponse::default().with_transaction_states(states)
    }
}

fn describe(cx: &RequestContext<'_>, metadata: &TransactionMetadata) -> TransactionState {
    let mut topics = BTreeMap::<&str, Vec<i32>>::new();
    metadata.partitions.iter().for_each(|(id, added)| topics.entry(&added.topic).or_default().push(id.index));
    let snapshot = cx.services.snapshot();
    topics.retain(|topic, _| cx.client.permissions(&snapshot).may_describe(topic));
    let topics = topics
        .into_iter()
        .map(|(topic, it)| TopicData::default().with_topic(copy_text(topic).into()).with_partitions(it));
    TransactionState::default()
        .with_transaction_state(metadata.state.name().into())
        .with_transaction_timeout_ms(metadata.timeout.as_millis() as i32)
        .with_transaction_start_time_ms(metadata.started.map_or(-1, |started| started.0))
        .with_producer_id(metadata.producer.id.0.into())
        .with_producer_epoch(metadata.producer.epoch)
        .with_topics(topics.collect())
}
