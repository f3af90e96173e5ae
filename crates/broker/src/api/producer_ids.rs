//! Hands out producer ids from a block that the controller has given to this broker alone.

use std::ops::Range;
use std::time::Duration;

use highwater_metadata::protocol::{BrokerRequest, Reply};
use tokio::sync::Mutex;

use crate::controller_channel::ControllerChannel;

pub const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct ProducerIds(Mutex<Range<i64>>);

impl ProducerIds {
    /// Gets a block before it is needed, so that producers can start while no controller answers.
    pub async fn prefetch(&self, controller: &ControllerChannel) {
        refill(&mut *self.0.lock().await, controller).await;
    }

    pub async fn next(&self, controller: &ControllerChannel) -> Option<i64> {
        let mut block = self.0.lock().await;
        refill(&mut block, controller).await;
        block.next()
    }
}

async fn refill(block: &mut Range<i64>, controller: &ControllerChannel) {
    if block.is_empty()
        && let Ok(answer) = controller.request(BrokerRequest::AllocateProducerIds, ALLOCATION_TIMEOUT).await
        && let Reply::ProducerIds { first, count } = answer.reply
    {
        *block = first.0..first.0 + count;
    }
}
