//! The runtime with a shard that has nothing to do with groups.

use std::collections::VecDeque;
use std::sync::Arc;

use highwater_metadata::{MetadataImage, MonotonicTime, NodeId, Offset};
use highwater_wire::batch::{Producer, RecordRef, ValidationConfig, validate};
use kafka_protocol::ResponseError;

use super::{CoordinatorRuntime, Now, Reply, Shard, ShardBatch, ShardHandle, java_hash};
use crate::error::PartitionError;
use crate::replication::testing::{TestReplicas, batch, soon};

/// Each command appends a record, and is answered with the number of records once that one is committed.
#[derive(Default)]
struct Counter {
    count: usize,
    unwritten: Vec<Reply<usize>>,
    uncommitted: VecDeque<(Offset, Reply<usize>)>,
}

impl Shard for Counter {
    const TOPIC: &str = "counters";
    const CONTENTS: &str = "counters";

    type Shared = ();
    type Loader = usize;
    type Command = Reply<usize>;

    fn replay(count: &mut usize, _: &RecordRef<'_>, _: Option<Producer>) -> bool {
        *count += 1;
        true
    }

    fn start(count: usize, _: Arc<()>, _: ShardHandle<Self>, _: Arc<MetadataImage>, _: Now) -> Self {
        Self { count, ..Self::default() }
    }

    fn reject(reply: Reply<usize>, error: ResponseError) {
        _ = reply.send(Err(error));
    }

    fn handle_command(&mut self, reply: Reply<usize>, _: Now) {
        self.unwritten.push(reply);
    }

    fn handle_high_watermark(&mut self, high_watermark: Offset, _: Now) {
        while let Some((_, reply)) = self.uncommitted.pop_front_if(|(end, _)| *end <= high_watermark) {
            self.count += 1;
            _ = reply.send(Ok(self.count));
        }
    }

    fn handle_metadata(&mut self, _: Arc<MetadataImage>) {}

    /// Every reply waits for a write of its own, so it needs no other check.
    fn require_leadership_check(&mut self, _: Now) {}

    fn is_confirmed(&self) -> bool {
        true
    }

    fn poll(&mut self, _: Now, mut append: impl FnMut(ShardBatch) -> Result<Offset, PartitionError>) {
        for reply in self.unwritten.drain(..) {
            let batch = validate(batch("+1"), &ValidationConfig::default()).unwrap();
            self.uncommitted.extend(append(ShardBatch { batch, verification: None }).map(|end| (end, reply)));
        }
    }

    fn poll_timeout(&self) -> Option<MonotonicTime> {
        None
    }
}

fn start() -> (TestReplicas, CoordinatorRuntime<Counter>) {
    let replicas = TestReplicas::new(1, Counter::TOPIC);
    let runtime = CoordinatorRuntime::new(NodeId(1), replicas.env.clone(), replicas.snapshots.clone(), Arc::new(()));
    (replicas, runtime)
}

/// Retries while the shard is loading, as a client does.
async fn increment(runtime: &CoordinatorRuntime<Counter>) -> Result<usize, ResponseError> {
    loop {
        match runtime.shard_for("key").unwrap().request(|reply| reply).await {
            Err(ResponseError::CoordinatorLoadInProgress) => {}
            result => return result,
        }
    }
}

#[tokio::test]
async fn each_leader_epoch_gets_a_new_shard_that_has_replayed_the_log() {
    let (mut replicas, runtime) = start();
    replicas.set_isr(1, &[1]);
    assert_eq!(soon(increment(&runtime)).await, Ok(1));
    let old = runtime.shard_for("key").unwrap();

    replicas.set_isr(2, &[2]);
    assert!(runtime.shard_for("key").is_none());
    replicas.set_isr(3, &[1]);
    assert_eq!(soon(old.request(|reply| reply)).await, Err(ResponseError::NotCoordinator));
    assert_eq!(soon(increment(&runtime)).await, Ok(2));
}

#[tokio::test]
async fn a_command_whose_write_is_not_committed_fails_when_the_epoch_ends() {
    let (mut replicas, runtime) = start();
    let partition = replicas.set_isr(1, &[1]);
    assert_eq!(soon(increment(&runtime)).await, Ok(1));
    // The follower never acknowledges anything.
    replicas.set_isr(1, &[1, 2]);
    let depose = async {
        while partition.inspect(|state| state.log.end()) < Offset(2) {
            tokio::task::yield_now().await;
        }
        replicas.set_isr(2, &[2]);
    };
    let (result, ()) = soon(async { tokio::join!(increment(&runtime), depose) }).await;
    assert_eq!(result, Err(ResponseError::NotCoordinator));
}

#[test]
fn keys_hash_as_in_java() {
    let hashes = ["", "hello", "polygenelubricants", "\u{1f600}"].map(java_hash);
    assert_eq!(hashes, [0, 99_162_322, i32::MIN, 1_772_899]);
}
