//! The task that runs a coordinator on one partition of the offsets topic, from loading to the end of its epoch.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use highwater_metadata::{Image, LeaderEpoch, Offset, PartitionId};
use highwater_wire::batch::{DEFAULT_MAX_DECOMPRESSED_BYTES, Rules, batches, validate};
use kafka_protocol::ResponseError;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, error, warn};

use super::coordinator::{
    Config, Coordinator, GroupId, Listing, Loader, Now, OffsetSample, Outcome, Request, SubscriptionCount, Ticket,
};
use super::limits::Account;
use crate::context::{Context, wall_clock};
use crate::error::PartitionError;
use crate::partition::Partition;
use crate::view::View;

/// More waiting requests than this are told to come back later.
const QUEUE: usize = 8192;
/// So many requests are taken at once, and their records share a batch.
const ROUND: usize = 256;
/// How long requests wait for a coordinator that is loading or in doubt, which is mostly over before a client's retry.
const PATIENCE: Duration = Duration::from_secs(1);
const LOAD_BYTES: usize = 1 << 20;
/// A failed read starts a repair, which is mostly quick. The pause before the next try doubles up to the limit.
const FIRST_LOAD_RETRY: Duration = Duration::from_millis(100);
const LONGEST_LOAD_RETRY: Duration = Duration::from_secs(5);
/// Less lost time than this may be the gap between reading two clocks.
const FREEZE: Duration = Duration::from_millis(100);

/// The way to a running coordinator.
#[derive(Clone)]
pub struct Shard {
    partition: PartitionId,
    epoch: LeaderEpoch,
    commands: mpsc::Sender<Command>,
}

pub enum Command {
    Request { group: GroupId, request: Request, reply: oneshot::Sender<Outcome> },
    List(Reply<Vec<Listing>>),
    Offsets(SubscriptionCount, Reply<OffsetSample>),
}

type Reply<T> = oneshot::Sender<Result<T, ResponseError>>;

impl Shard {
    pub fn start(context: &Arc<Context>, partition: Arc<Partition>, epoch: LeaderEpoch) -> Self {
        let (commands, receiver) = mpsc::channel(QUEUE);
        let shard = Self { partition: partition.id, epoch, commands };
        let log = OffsetsLog { context: context.clone(), partition, epoch, moved: Arc::default() };
        context.spawn(async move {
            coordinate(&log, receiver).await;
            debug!("no longer coordinating the groups of {}", log.partition);
        });
        shard
    }

    pub fn serves(&self, partition: PartitionId, epoch: LeaderEpoch) -> bool {
        (self.partition, self.epoch) == (partition, epoch)
    }

    /// A coordinator whose epoch ends drops its replies, which gives NOT_COORDINATOR.
    pub async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T, ResponseError> {
        let (reply, answer) = oneshot::channel();
        if let Err(mpsc::error::TrySendError::Full(_)) = self.commands.try_send(command(reply)) {
            return Err(ResponseError::CoordinatorLoadInProgress);
        }
        answer.await.unwrap_or(Err(ResponseError::NotCoordinator))
    }
}

impl Command {
    fn refuse(self, error: ResponseError) {
        match self {
            Self::Request { reply, .. } => _ = reply.send(Err(error)),
            Self::List(reply) => _ = reply.send(Err(error)),
            Self::Offsets(_, reply) => _ = reply.send(Err(error)),
        }
    }
}

/// Returns when the epoch ends.
async fn coordinate(log: &OffsetsLog, mut commands: mpsc::Receiver<Command>) -> Option<()> {
    let context = &log.context;
    let mut freezes = FreezeDetector::new(context);
    let turn_away = async {
        sleep(PATIENCE).await;
        while let Some(command) = commands.recv().await {
            // Loading never ends on a broker that was replaced and is cut off from the controller.
            let is_deserted = log.partition.is_deserted();
            command.refuse(if is_deserted {
                ResponseError::NotCoordinator
            } else {
                ResponseError::CoordinatorLoadInProgress
            });
        }
    };
    let loader = tokio::select! {
        loader = log.load() => loader?,
        () = turn_away => return None,
    };
    let mut views = context.views.subscribe();
    let image = log.image(&views.borrow_and_update())?;
    let coordinator = loader.finish(Config::new(&context.settings), image, fastrand::u64(..), log.now());
    let account = Account::new(context.groups.limits.clone());
    let mut desk = Desk { coordinator, account, tickets: 0, waiting: BTreeMap::new() };

    let (mut inbox, mut watching, mut patience) = (Vec::new(), false, Instant::now());
    loop {
        let high_watermark = log.high_watermark(!watching)?;
        watching = true;
        let now = log.now();
        desk.coordinator.committed(high_watermark, now);
        // A broker that was frozen, or that is cut off from the controller, is the last to hear of its successor.
        if freezes.noticed(context) || (desk.coordinator.is_sure() && !inbox.is_empty() && log.partition.is_deserted())
        {
            desk.coordinator.doubt(now);
            patience = Instant::now() + PATIENCE;
        }
        desk.coordinator.set_image(log.image(&views.borrow_and_update())?);
        if desk.coordinator.is_sure() || Instant::now() >= patience {
            inbox.drain(..).for_each(|command| desk.serve(command, now));
        }
        desk.coordinator.poll(now);
        desk.flush(log);

        let due = desk.coordinator.deadline().map(|deadline| Instant::now() + (deadline - now.moment));
        let wake = due.into_iter().chain((!inbox.is_empty()).then_some(patience)).min();
        tokio::select! {
            1.. = commands.recv_many(&mut inbox, ROUND), if inbox.is_empty() => {}
            () = log.moved.notified() => watching = false,
            _ = views.changed() => {}
            () = sleep_until(wake.unwrap_or(patience)), if wake.is_some() => {}
        }
    }
}

/// A coordinator, and the clients that wait for it.
struct Desk {
    coordinator: Coordinator,
    account: Account,
    tickets: u64,
    waiting: BTreeMap<Ticket, oneshot::Sender<Outcome>>,
}

impl Desk {
    fn serve(&mut self, command: Command, now: Now) {
        match command {
            Command::Request { group, request, reply } => {
                self.account.settle(&mut self.coordinator);
                self.tickets += 1;
                self.waiting.insert(Ticket(self.tickets), reply);
                self.coordinator.handle(Ticket(self.tickets), &group, request, now);
            }
            _ if !self.coordinator.is_sure() => command.refuse(ResponseError::CoordinatorLoadInProgress),
            Command::List(reply) => _ = reply.send(Ok(self.coordinator.list())),
            Command::Offsets(room, reply) => _ = reply.send(Ok(self.coordinator.offsets(room))),
        }
    }

    fn flush(&mut self, log: &OffsetsLog) {
        self.account.settle(&mut self.coordinator);
        while let Some(batch) = self.coordinator.poll_batch() {
            match log.append(batch) {
                Ok(end) => self.coordinator.appended(end),
                Err(error) => {
                    debug!("cannot write to {}: {error}", log.partition);
                    self.coordinator.refused();
                }
            }
        }
        self.account.settle(&mut self.coordinator);
        for (ticket, outcome) in self.coordinator.take_replies() {
            _ = self.waiting.remove(&ticket).expect("a ticket is answered once").send(outcome);
        }
        for report in self.coordinator.take_reports() {
            log.context.groups.reports.lock().push(report);
            log.context.groups.reported.notify_one();
        }
    }
}

/// One partition of the offsets topic in one leader epoch. `None` from a method means that the epoch has ended.
struct OffsetsLog {
    context: Arc<Context>,
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    moved: Arc<Notify>,
}

impl OffsetsLog {
    /// Reads to the log's end, since the last leader may have acknowledged all of it, and waits until that is committed.
    async fn load(&self) -> Option<Loader> {
        let mut pause = FIRST_LOAD_RETRY;
        let (loader, end) = loop {
            let (partition, epoch) = (self.partition.clone(), self.epoch);
            let outcome = self.context.blocking(move || replay(&partition, epoch)).await;
            self.high_watermark(false)?;
            match outcome {
                Ok(loaded) => break loaded,
                Err(error) => {
                    error!("cannot load the consumer groups in {}, and will try again: {error}", self.partition)
                }
            }
            sleep(pause).await;
            pause = LONGEST_LOAD_RETRY.min(pause * 2);
        };
        while self.high_watermark(true)? < end {
            self.moved.notified().await;
        }
        Some(loader)
    }

    /// A view without this replica, such as that of a broker which is stopping, says nothing about the groups' topics.
    fn image(&self, view: &View) -> Option<Arc<Image>> {
        view.replica(self.partition.id).map(|_| view.image.clone())
    }

    /// With `watch`, `moved` is notified once when it moves or the epoch ends.
    fn high_watermark(&self, watch: bool) -> Option<Offset> {
        self.partition.high_watermark_in(self.epoch, watch.then_some(&self.moved)).ok()
    }

    fn append(&self, batch: BytesMut) -> Result<Offset, PartitionError> {
        self.partition.append_in(self.epoch, validate(batch, &Rules::default())?)
    }

    fn now(&self) -> Now {
        Now { moment: self.context.clock.now(), wall: wall_clock() }
    }
}

/// Returns the groups and the log's end. It blocks.
fn replay(partition: &Partition, epoch: LeaderEpoch) -> Result<(Loader, Offset), PartitionError> {
    let (mut next, end) = partition.inspect(|state| (state.log.start(), state.log.end()));
    let (mut loader, mut skipped) = (Loader::default(), 0);
    while let Some(slice) = partition.read_in(epoch, next, LOAD_BYTES)? {
        for batch in batches(&slice.read().map_err(PartitionError::storage)?) {
            let batch = batch?;
            batch.verify_crc()?;
            // The checksum does not cover the offsets, and a wrong one would make this skip batches.
            if !(next.0..end.0).contains(&batch.last_offset()) {
                return Err(PartitionError::storage(format_args!("the batch after offset {next} has a wrong offset")));
            }
            for record in batch.payload(DEFAULT_MAX_DECOMPRESSED_BYTES)?.records() {
                skipped += usize::from(!loader.replay(&record?));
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
    awake: highwater_metadata::Moment,
}

impl FreezeDetector {
    fn new(context: &Context) -> Self {
        Self { real: Instant::now(), awake: context.clock.now() }
    }

    /// Whether there was a freeze since the last call.
    fn noticed(&mut self, context: &Context) -> bool {
        let before = std::mem::replace(self, Self::new(context));
        self.real - before.real > (self.awake - before.awake) + FREEZE
    }
}
