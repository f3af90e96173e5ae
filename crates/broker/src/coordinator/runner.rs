//! The task that runs one shard, from loading to the end of its leader epoch.

use std::sync::Arc;
use std::time::Duration;

use highwater_env::Env;
use highwater_metadata::{MetadataImage, MonotonicTime, Offset};
use highwater_wire::batch::{DEFAULT_MAX_DECOMPRESSED_BYTES, Marker, batches};
use kafka_protocol::ResponseError;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, error, warn};

use super::shard::{Now, Shard, ShardHandle};
use crate::error::PartitionError;
use crate::replication::{BrokerSnapshot, PartitionWriter, Snapshots};

/// Up to this many commands are handled at once, and their records share a batch.
const COMMANDS_PER_PASS: usize = 256;
/// Commands wait this long for a shard that is loading or checking its leadership. That mostly ends sooner than a
/// client would retry.
const LOAD_WAIT: Duration = Duration::from_secs(1);
const LOAD_BYTES: usize = 1 << 20;
/// A failed read starts a repair, which is mostly quick. The pause before the next try doubles up to the limit.
const FIRST_LOAD_RETRY: Duration = Duration::from_millis(100);
const MAX_LOAD_RETRY: Duration = Duration::from_secs(5);
/// A shorter loss of time is not a freeze, because it may be only the gap between reading the two clocks.
const FREEZE: Duration = Duration::from_millis(100);

/// `None` from one of its methods means that the leader epoch has ended.
struct ShardRunner<S: Shard> {
    env: Env,
    snapshots: Snapshots,
    shared: Arc<S::Shared>,
    handle: ShardHandle<S>,
    writer: PartitionWriter,
    high_watermark_moved: Arc<Notify>,
}

pub fn start<S: Shard>(
    env: &Env,
    snapshots: Snapshots,
    shared: Arc<S::Shared>,
    writer: PartitionWriter,
) -> ShardHandle<S> {
    let (handle, commands) = ShardHandle::new(writer.partition.id, writer.epoch);
    let runner = ShardRunner {
        env: env.clone(),
        snapshots,
        shared,
        handle: handle.clone(),
        writer,
        high_watermark_moved: Arc::default(),
    };
    env.spawn(async move {
        runner.run(commands).await;
        debug!("no longer coordinating the {} of {}", S::CONTENTS, runner.writer.partition);
    });
    handle
}

impl<S: Shard> ShardRunner<S> {
    /// Returns when the epoch ends.
    async fn run(&self, mut commands: mpsc::Receiver<S::Command>) -> Option<()> {
        let mut freezes = FreezeDetector::new(&self.env);
        let (loader, loaded_end) = tokio::select! {
            loaded = self.load() => loaded?,
            () = self.reject_while_loading(&mut commands) => return None,
        };
        let mut snapshot_updates = self.snapshots.subscribe();
        let image = self.image(&snapshot_updates.borrow_and_update())?;
        let mut shard = S::start(loader, self.shared.clone(), self.handle.clone(), image, self.now());

        let mut inbox = Vec::new();
        let mut is_watching = false;
        let mut hold_until = Instant::now();
        loop {
            let high_watermark = self.high_watermark(!is_watching)?;
            is_watching = true;
            let now = self.now();
            for (offset, marker) in self.writer.take_markers(high_watermark) {
                if offset >= loaded_end {
                    shard.handle_high_watermark(offset, now);
                    shard.handle_marker(&marker);
                }
            }
            shard.handle_high_watermark(high_watermark, now);
            // A broker that was frozen, or that is cut off from the controller, is the last to hear of its successor.
            if freezes.was_frozen(&self.env)
                || (shard.is_confirmed() && !inbox.is_empty() && self.writer.partition.no_isr_follower_responding())
            {
                shard.require_leadership_check(now);
                hold_until = Instant::now() + LOAD_WAIT;
            }
            shard.handle_metadata(self.image(&snapshot_updates.borrow_and_update())?);
            if shard.is_confirmed() || Instant::now() >= hold_until {
                inbox.drain(..).for_each(|command| shard.handle_command(command, now));
            }
            shard.poll(now, |batch| {
                let appended = self.writer.append(batch.batch, batch.verification);
                appended.inspect_err(|error| debug!("cannot write to {}: {error}", self.writer.partition))
            });

            let due = shard.poll_timeout().map(|deadline| Instant::now() + (deadline - now.moment));
            let wake = due.into_iter().chain((!inbox.is_empty()).then_some(hold_until)).min();
            tokio::select! {
                1.. = commands.recv_many(&mut inbox, COMMANDS_PER_PASS), if inbox.is_empty() => {}
                () = self.high_watermark_moved.notified() => is_watching = false,
                _ = snapshot_updates.changed() => {}
                () = sleep_until(wake.unwrap_or(hold_until)), if wake.is_some() => {}
            }
        }
    }

    async fn reject_while_loading(&self, commands: &mut mpsc::Receiver<S::Command>) {
        sleep(LOAD_WAIT).await;
        while let Some(command) = commands.recv().await {
            // Loading never ends on a broker that was replaced and is cut off from the controller.
            let error = if self.writer.partition.no_isr_follower_responding() {
                ResponseError::NotCoordinator
            } else {
                ResponseError::CoordinatorLoadInProgress
            };
            S::reject(command, error);
        }
    }

    /// Reads to the log end, because the last leader may have acknowledged all of it, and waits until that is
    /// committed.
    async fn load(&self) -> Option<(S::Loader, Offset)> {
        let mut pause = FIRST_LOAD_RETRY;
        let (loader, end) = loop {
            let writer = self.writer.clone();
            let result = self.env.disk_job(move || replay::<S>(&writer)).await;
            self.high_watermark(false)?;
            match result {
                Ok(loaded) => break loaded,
                Err(error) => {
                    error!("cannot load the {} in {}, and will try again: {error}", S::CONTENTS, self.writer.partition)
                }
            }
            sleep(pause).await;
            pause = MAX_LOAD_RETRY.min(pause * 2);
        };
        while self.high_watermark(true)? < end {
            self.high_watermark_moved.notified().await;
        }
        Some((loader, end))
    }

    /// A snapshot without this replica, such as that of a stopping broker, must not be shown to the shard.
    fn image(&self, snapshot: &BrokerSnapshot) -> Option<Arc<MetadataImage>> {
        snapshot.replica(self.writer.partition.id).map(|_| snapshot.image.clone())
    }

    /// With `watch`, `high_watermark_moved` is notified once, when the high watermark moves or the epoch ends.
    fn high_watermark(&self, watch: bool) -> Option<Offset> {
        self.writer.high_watermark(watch.then_some(&self.high_watermark_moved)).ok()
    }

    fn now(&self) -> Now {
        Now { moment: self.env.clock.now(), wall: self.env.wall_clock() }
    }
}

/// Returns the loaded state and the log end. This blocks.
fn replay<S: Shard>(writer: &PartitionWriter) -> Result<(S::Loader, Offset), PartitionError> {
    let partition = &writer.partition;
    let (mut next, end) = partition.inspect(|state| (state.log.start(), state.log.end()));
    let mut loader = S::Loader::default();
    let mut skipped = 0;
    while let Some(slice) = writer.read(next..end, LOAD_BYTES)? {
        for batch in batches(&slice.read().map_err(PartitionError::storage)?) {
            let batch = batch?;
            batch.verify_crc()?;
            // The checksum does not cover the offsets, and a wrong one would make this skip batches.
            if !(next.0..end.0).contains(&batch.last_offset()) {
                return Err(PartitionError::storage(format_args!("the batch after offset {next} has a wrong offset")));
            }
            if batch.is_control() {
                Marker::parse(batch).inspect(|marker| S::replay_marker(&mut loader, marker));
            } else {
                let transaction = batch.producer().filter(|_| batch.is_transactional());
                for record in batch.payload(DEFAULT_MAX_DECOMPRESSED_BYTES)?.records() {
                    skipped += usize::from(!S::replay(&mut loader, &record?, transaction));
                }
            }
            next = Offset(batch.last_offset() + 1);
        }
    }
    if skipped > 0 {
        warn!("skipped {skipped} records of an unknown format in {partition}");
    }
    Ok((loader, end))
}

/// Notices when the broker's clock, which stops with the process, falls behind the real one.
struct FreezeDetector {
    real: Instant,
    awake: MonotonicTime,
}

impl FreezeDetector {
    fn new(env: &Env) -> Self {
        Self { real: Instant::now(), awake: env.clock.now() }
    }

    /// Returns whether there was a freeze since the last call.
    fn was_frozen(&mut self, env: &Env) -> bool {
        let before = std::mem::replace(self, Self::new(env));
        self.real - before.real > (self.awake - before.awake) + FREEZE
    }
}
