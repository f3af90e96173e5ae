//! Asks one broker, again and again, whether every ISR is full. The Rust client would choose the broker itself.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use highwater_wire::{decode_response, encode_request};
use kafka_protocol::messages::metadata_response::MetadataResponsePartition;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::{CHECKER_HOST, Context, REQUEST_TIMEOUT};
use crate::cluster::{broker_address, ip};

const INTERVAL: Duration = Duration::from_secs(1);
const METADATA_VERSION: i16 = 12;

pub async fn run(context: Arc<Context>, broker: u8) {
    loop {
        let asked = context.history.now();
        if let Ok(Some(metadata)) = timeout(REQUEST_TIMEOUT, ask(&context, broker)).await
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

async fn ask(context: &Context, broker: u8) -> Option<MetadataResponse> {
    let mut frame = BytesMut::new();
    encode_request(&mut frame, 1, "probe", METADATA_VERSION, &MetadataRequest::default().with_topics(None)).unwrap();
    let mut socket = context.network.interface(ip(CHECKER_HOST)).connect(broker_address(broker)).await.ok()?;
    socket.write_all(&frame).await.ok()?;
    let mut response = vec![0; socket.read_u32().await.ok()? as usize];
    socket.read_exact(&mut response).await.ok()?;
    Some(decode_response::<MetadataRequest>(response.into(), METADATA_VERSION).expect("the response is valid").1)
}
