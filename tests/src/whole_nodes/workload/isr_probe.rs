//! Asks one broker, again and again, whether every ISR is full. The Rust client would choose the broker itself.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use tokio::time::sleep;

use super::{Context, raw_request};

const INTERVAL: Duration = Duration::from_secs(1);
const METADATA_VERSION: i16 = 12;

pub async fn run(context: Arc<Context>, broker: u8) {
    let request = MetadataRequest::default().with_topics(None);
    loop {
        let asked = context.history.now();
        if let Some(metadata) = raw_request::send(&context, broker, METADATA_VERSION, &request).await
            && metadata.brokers.len() == context.plan.layout.brokers.len()
            && metadata.topics.iter().all(|topic| topic.error_code == 0 && topic.partitions.iter().all(is_whole))
        {
            context.history.note_whole(broker, asked);
        }
        sleep(INTERVAL).await;
    }
}

fn is_whole(partition: &MetadataResponsePartition) -> bool {
    partition.leader_id.0 >= 0 && partition.isr_nodes.len() == partition.replica_nodes.len()
}
