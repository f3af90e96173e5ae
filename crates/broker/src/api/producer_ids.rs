//! Hands out producer ids from a block that the controller has given to this broker alone.

use std::ops::Range;
use std::time::Duration;

use highwater_metadata::protocol::{BrokerRequest, Reply};
use tokio::sync::Mutex;

use crate::context::Context;

pub const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ProducerIds(Mutex<Range<i64>>);

impl ProducerIds {
    /// Gets a block before it is needed, so that producers can start while no controller answers.
    pub async fn prefetch(&self, context: &Context) {
        refill(&mut *self.0.lock().await, context).await;
    }

    pub async fn next(&self, context: &Context) -> Option<i64> {
        let mut block = self.0.lock().await;
        refill(&mut block, context).await;
        block.next()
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
