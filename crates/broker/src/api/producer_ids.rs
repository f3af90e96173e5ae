//! InitProducerId: hands out ids from a block that the controller has given to this broker alone.

use std::ops::Range;
use std::time::Duration;

use highwater_metadata::protocol::{BrokerRequest, Reply};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Call;
use crate::context::Context;

const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ProducerIds(Mutex<Range<i64>>);

impl ProducerIds {
    /// Gets a block before it is needed, so that producers can start while no controller answers.
    pub async fn prefetch(&self, context: &Context) {
        refill(&mut *self.0.lock().await, context).await;
    }

    async fn next(&self, context: &Context) -> Option<i64> {
        let mut block = self.0.lock().await;
        refill(&mut block, context).await;
        block.next()
    }
}

/// A producer that names its old id gets a new one too, as from Kafka.
pub async fn init_producer_id(call: &Call<'_>, _: InitProducerIdRequest) -> InitProducerIdResponse {
    match timeout(ALLOCATION_TIMEOUT, call.context.producer_ids.next(call.context)).await {
        Ok(Some(id)) => InitProducerIdResponse::default().with_producer_id(id.into()).with_producer_epoch(0),
        Ok(None) | Err(_) => InitProducerIdResponse::default()
            .with_error_code(ResponseError::CoordinatorLoadInProgress.code())
            .with_producer_epoch(-1),
    }
}

async fn refill(block: &mut Range<i64>, context: &Context) {
    if block.is_empty()
        && let Ok(answer) = context.ask(BrokerRequest::AllocateProducerIds, ALLOCATION_TIMEOUT).await
        && let Reply::ProducerIds { first, count } = answer.reply
    {
        *block = first.0..first.0 + count;
    }
}
