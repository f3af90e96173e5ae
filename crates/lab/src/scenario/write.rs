//! The `write` step: one attempt at one broker, so that a lesson shows the answer that a client would hide by retrying.

use std::time::{Duration, SystemTime};

use highwater_client::producer::Acks;
use highwater_metadata::Timestamp;
use highwater_wire::batch::{BatchBuilder, Codec, Producer};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use tokio::time::{Instant, sleep, timeout};

use super::{Batch, WRITER_ID};
use crate::checker::{HEADER, Ledger, Outcome};
use crate::client_relay::error_name;
use crate::values::millis;
use crate::{Cluster, Error, Node, probe};

const PRODUCE_VERSION: i16 = 7;
/// Requests are small, so that a topic with small segments rolls them.
const RECORDS_PER_REQUEST: usize = 10;
/// How long a new leader gets to learn that it leads.
const LEADER_WAIT_LIMIT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Batch {
    /// Writes the records, and describes the outcome. This stops at the first request that is not acknowledged.
    pub(super) async fn write(&self, cluster: &Cluster, ledger: &Ledger) -> Result<String, Error> {
        let Some(id) = self.broker(cluster).await? else { return Ok("refused: there is no leader".to_owned()) };
        let node = cluster.node(id)?;
        let mut offsets = None;
        for done in (0..self.count).step_by(RECORDS_PER_REQUEST) {
            let mut batch = BatchBuilder::new();
            let mut numbers = Vec::new();
            for _ in 0..RECORDS_PER_REQUEST.min(self.count - done) {
                let (number, value) = ledger.open(0, self.partition.partition());
                let key = self.keys.map(|keys| format!("key {}", number % keys));
                let now = Timestamp::from(SystemTime::now());
                let header = (HEADER.as_bytes(), Some(ledger.tag.as_bytes()));
                batch.append(now.0, key.as_ref().map(String::as_bytes), Some(value.as_bytes()), [header]);
                numbers.push(number);
            }
            match self.send(node, batch).await {
                Ok(base) => {
                    for (offset, number) in (base..).zip(numbers) {
                        ledger.close(number, Outcome::Acknowledged(Some(offset)));
                        offsets.get_or_insert((offset, offset)).1 = offset;
                    }
                }
                Err((outcome, why)) => {
                    numbers.into_iter().for_each(|number| ledger.close(number, outcome));
                    let fate = if outcome == Outcome::Failed { "refused" } else { "unknown" };
                    return Ok(format!("{fate}: broker {id} {why}"));
                }
            }
        }
        let (first, last) = offsets.unwrap_or_default();
        Ok(format!("acknowledged by broker {id} at offsets {first} to {last}"))
    }

    async fn broker(&self, cluster: &Cluster) -> Result<Option<i32>, Error> {
        let deadline = Instant::now() + LEADER_WAIT_LIMIT;
        while self.via.is_none() {
            let explanation = cluster.evidence(&self.partition).await?.map(|evidence| evidence.explain());
            let leader = explanation.as_ref().and_then(|explanation| explanation.leader).map(|id| id.0);
            let is_away = |id| cluster.answering().all(|node| node.id() != id);
            let is_known = explanation.is_some_and(|it| it.high_watermark.is_some() || leader.is_none_or(is_away));
            if is_known || Instant::now() > deadline {
                return Ok(leader);
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(self.via)
    }

    /// Returns the first offset.
    async fn send(&self, node: &Node, batch: BatchBuilder) -> Result<i64, (Outcome, String)> {
        let records = batch.finish(Codec::None, Producer::NONE).freeze();
        let data = PartitionProduceData::default().with_index(self.partition.partition()).with_records(Some(records));
        let topic = TopicProduceData::default().with_name(probe::topic_name(self.partition.topic()));
        let request = ProduceRequest::default()
            .with_transactional_id(None)
            .with_acks(if self.acks == Acks::All { -1 } else { 1 })
            .with_timeout_ms(millis(self.timeout).try_into().unwrap_or(i32::MAX))
            .with_topic_data(vec![topic.with_partition_data(vec![data])]);
        let socket =
            probe::connect(node.advertised_port()).await.ok_or((Outcome::Failed, "is not listening".to_owned()))?;
        let response =
            timeout(self.timeout + probe::TIMEOUT, probe::exchange(socket, WRITER_ID, PRODUCE_VERSION, &request)).await;
        let answer = response.ok().flatten().and_then(|mut it| it.responses.pop()?.partition_responses.pop());
        let answer = answer.ok_or((Outcome::Unknown, "did not answer".to_owned()))?;
        let Some(error) = ResponseError::try_from_code(answer.error_code) else { return Ok(answer.base_offset) };
        let may_follow_append = matches!(
            error,
            ResponseError::RequestTimedOut
                | ResponseError::NotLeaderOrFollower
                | ResponseError::NotEnoughReplicasAfterAppend
                | ResponseError::KafkaStorageError
        );
        Err((
            if may_follow_append { Outcome::Unknown } else { Outcome::Failed },
            format!("answered {}", error_name(error)),
        ))
    }
}
