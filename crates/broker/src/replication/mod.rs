//! This broker's replicas: their logs, the gRPC streams between leaders and followers, and the background work on them.
//!
//! [`ReplicaManager`] owns it all. The modules import each other in one direction:
//!
//! 1. [`codec`], [`throttle`] and the two send queues know only messages.
//! 2. A [`partition`] writes to the send queues, and leaves work for the tasks in its shared queues.
//! 3. A [`snapshot`] lists the partitions.
//! 4. The tasks find partitions in the snapshot or in those queues: [`leader_stream`], [`fetcher`],
//!    [`controller_reporter`], [`timers`], [`checkpoint`], [`health_monitor`], [`maintenance`] and [`metadata_applier`].
//! 5. The [`manager`] starts and stops the tasks.

mod background_loop;
mod checkpoint;
mod closed_streams;
mod codec;
mod controller_reporter;
mod cpu_sharing;
mod directory_changes;
mod disk_space;
mod disk_waits;
mod fetcher;
mod follower_queue;
mod health_monitor;
mod leader_queue;
mod leader_stream;
mod maintenance;
mod manager;
mod metadata_applier;
#[cfg(test)]
mod obstructed_fs;
mod partition;
mod peer_contacts;
mod recovery;
mod snapshot;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod throttle;
mod timers;

pub use self::closed_streams::{ClosedStreams, SUSPECTED_FOR};
pub use self::manager::{ReplicaManager, ReplicaManagerConfig};
pub use self::partition::{
    AbortReports, Acks, ChangedPartitions, Deletion, FetchWatcher, Isolation, Partition, PartitionState,
    PartitionWriter, PendingAppend, Read, ReadRequest,
};
pub use self::recovery::recover;
pub use self::snapshot::{BrokerSnapshot, LocalTopic, Snapshots};
