//! Feeds the service and keeps it running, while a trial waits for something.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use highwater_client::{Admin, OffsetSpec, Producer, Record, TopicPartition};
use highwater_metadata::display::Seconds;
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::journal::{Journal, SharedJournal};
use super::observer::ServiceObserver;
use super::service::{Instance, ServiceLog};
use super::topology::ClusterWait;
use super::trial::{Trial, TrialRun};
use super::{Check, CheckError, leftovers, reader, topology};
use crate::client_relay::LAB_CLIENT_ID;
use crate::values::millis;
use crate::{Cluster, Error, recording};

const TICK: Duration = Duration::from_millis(25);
/// A service that keeps ending is started at most this often.
const RESTART_INTERVAL: Duration = Duration::from_millis(500);
/// How long a group member may take from its assignment to its first fetch.
const FIRST_FETCH_LIMIT: Duration = Duration::from_secs(15);

pub(super) struct Runner<'a> {
    pub check: &'a Check,
    pub cluster: &'a Cluster,
    pub journal: SharedJournal,
    /// The trial that is being played.
    pub run: TrialRun,
    /// The service's processes. There are two only in a rebalance.
    pub instances: Vec<Instance>,
    /// The exit codes of the processes that ended by themselves.
    pub exit_codes: BTreeMap<u32, i32>,
    /// What keeps the service waiting in a trial that measures a stall.
    pub stall_cause: Option<StallCause>,
    /// Whether the service committed all that it had read without being given more.
    pub commits_when_idle: bool,
    pub log: ServiceLog,
    started_at: Instant,
    admin: Admin,
    producer: Producer,
    _reader: AbortOnDropHandle<()>,
}

pub(super) enum StallCause {
    FrozenBroker(i32),
    /// The group members and transactions of this process.
    Leftovers(u32),
}

impl<'a> Runner<'a> {
    pub async fn start(check: &'a Check, cluster: &'a Cluster) -> Result<Self, Error> {
        let journal = Arc::new(Mutex::new(Journal::new(check.output_key.clone())));
        let input_id = topology::input_id(check, cluster).await?;
        cluster.observe(Arc::new(ServiceObserver {
            journal: journal.clone(),
            input: check.input.clone(),
            input_id,
            output: check.output.clone(),
            partitions: check.partitions,
        }));
        let producer = Producer::builder(cluster.bootstrap_servers()).client_id(LAB_CLIENT_ID).build();
        let mut runner = Self {
            check,
            cluster,
            run: TrialRun::begin(Trial::Baseline),
            instances: Vec::new(),
            exit_codes: BTreeMap::new(),
            stall_cause: None,
            commits_when_idle: true,
            log: ServiceLog::create(check, cluster)?,
            started_at: Instant::now(),
            admin: cluster.admin(),
            producer: producer.map_err(|error| Error::Invalid(error.to_string()))?,
            _reader: reader::start(check, cluster, journal.clone())?,
            journal,
        };
        runner.start_instance(1)?;
        Ok(runner)
    }

    /// Stops the service, and reads the output to its end.
    pub async fn finish(&mut self) -> Result<(), Error> {
        while let Some(mut instance) = self.instances.pop() {
            instance.stop().await;
            self.remove_leftovers(instance.process).await;
        }
        let wait = ClusterWait::begin();
        let partitions = topology::output_partitions(self.check);
        while !self.has_read_to(self.admin.list_offsets(&partitions, OffsetSpec::Latest).await) {
            wait.pause("the output could not be read to its end").await?;
        }
        Ok(())
    }

    /// Waits until the reader has every committed record, so that none counts towards the next trial.
    pub async fn catch_up(&mut self) -> Result<(), Error> {
        let wait = ClusterWait::begin();
        let partitions = topology::output_partitions(self.check);
        while !self.has_read_to(self.admin.last_stable_offsets(&partitions).await) {
            wait.pause("the output could not be read").await?;
        }
        Ok(())
    }

    /// Feeds records, to each partition in turn. Returns their indexes.
    pub async fn feed(&mut self, count: usize) -> Result<Range<usize>, Error> {
        let first = self.journal.lock().records.len();
        let mut deliveries = Vec::new();
        for index in first..first + count {
            let fed = self.check.feed.record(index);
            let partition = (index % self.check.partitions as usize) as i32;
            self.journal.lock().add_record(fed.key.clone(), partition);
            let record = Record::new(&self.check.input).partition(partition).key(&fed.key).value(fed.value.as_ref());
            let record = fed.headers.iter().fold(record, |record, it| record.raw_header(&it.0, it.1.as_deref()));
            deliveries.push(self.producer.send(record).await);
        }
        for (index, delivery) in (first..).zip(deliveries) {
            let receipt = async { delivery?.await }.await;
            let record = &mut self.journal.lock().records[index];
            let failed = |error| Error::Unavailable(format!("cannot feed the record {}: {error}", record.name()));
            // A retry may be acknowledged without an offset. It is the next one, unless the service writes there too.
            record.offset = receipt.map_err(failed)?.offset.unwrap_or(index as i64 / i64::from(self.check.partitions));
        }
        Ok(first..first + count)
    }

    /// Feeds two records to each partition.
    pub async fn feed_round(&mut self) -> Result<Range<usize>, Error> {
        self.feed(2 * self.check.partitions as usize).await
    }

    /// Returns whether the condition came to hold within the limit.
    pub async fn wait_until(
        &mut self,
        limit: Duration,
        mut condition: impl FnMut(&Self, &Journal) -> bool,
    ) -> Result<bool, Error> {
        let began = Instant::now();
        while !condition(self, &self.journal.lock()) {
            if began.elapsed() > limit {
                return Ok(false);
            }
            self.tick().await?;
        }
        Ok(true)
    }

    /// Lets a moment pass. It starts the service again if that has ended, and ends a stall that has lasted long enough.
    pub async fn tick(&mut self) -> Result<(), Error> {
        if let Some(exit) = self.cluster.unexpected_exit() {
            return Err(Error::Exited(exit));
        }
        let ended: Vec<_> = self.instances.extract_if(.., |instance| instance.exit_code().is_some()).collect();
        for mut instance in ended {
            let code = instance.exit_code().unwrap_or_default();
            self.exit_codes.insert(instance.process, code);
            self.journal.lock().note(format!("The service ended by itself, with exit code {code}."));
            self.remove_leftovers(instance.process).await;
        }
        if self.ignores_assignment() && !std::mem::replace(&mut self.run.restarted_idle, true) {
            self.kill_service("The service had joined its group but read nothing, and was restarted.", false).await;
            self.journal.lock().progress_at = Instant::now();
        }
        // Instances that share a transactional id fence each other, so one is not restarted while the other runs.
        if self.instances.is_empty() && self.started_at.elapsed() >= RESTART_INTERVAL {
            self.start_instance(1)?;
        }
        self.watch_stall().await?;
        sleep(TICK).await;
        Ok(())
    }

    /// Starts a process, and returns its number.
    pub fn start_instance(&mut self, instance: u8) -> Result<u32, Error> {
        let process = self.journal.lock().add_process();
        let started = Instance::start(self.check, &self.cluster.bootstrap_servers(), &self.log, instance, process)?;
        self.started_at = started.started_at;
        self.instances.push(started);
        Ok(process)
    }

    /// Kills the service, which the next tick starts again.
    pub async fn kill_service(&mut self, note: &str, measures_stall: bool) {
        self.journal.lock().note(note);
        self.check.recording.add(recording::note("service", "killed"));
        while let Some(mut instance) = self.instances.pop() {
            instance.kill().await;
            if measures_stall {
                self.stall_cause = Some(StallCause::Leftovers(instance.process));
            } else {
                self.remove_leftovers(instance.process).await;
            }
        }
        self.journal.lock().forget_fetches();
    }

    pub async fn remove_leftovers(&self, process: u32) {
        leftovers::remove(self.cluster, &self.admin, &self.journal, process).await;
    }

    pub async fn end_stall(&mut self) -> Result<(), Error> {
        match self.stall_cause.take() {
            Some(StallCause::FrozenBroker(id)) => self.cluster.resume(id).await?,
            Some(StallCause::Leftovers(process)) => {
                let left = self.journal.lock().transactional_ids.values().find(|id| id.process == process).cloned();
                self.run.transaction_left_open = left.map(|id| id.timeout);
                self.run.start_time = self.start_time();
                self.run.had_started = self.journal.lock().client.connected_at.is_some();
                self.remove_leftovers(process).await;
            }
            None => {}
        }
        Ok(())
    }

    /// Returns whether the service has asked for every partition of the input since it last started.
    pub fn is_reading(&self, journal: &Journal) -> bool {
        (0..self.check.partitions).all(|partition| journal.fetched.contains(&partition))
    }

    /// Returns how long the latest process took to send its first request, or has taken so far.
    pub fn start_time(&self) -> Duration {
        self.journal.lock().client.connected_at.unwrap_or_else(Instant::now).saturating_duration_since(self.started_at)
    }

    pub fn cannot_test(&self, reason: String) -> CheckError {
        CheckError::Service { reason, output: self.log.tail() }
    }

    pub fn timeout_text(&self) -> Seconds {
        Seconds(millis(self.check.timeout))
    }

    /// Some libraries now and then drop an assignment that arrives between two polls. That says nothing of the promise,
    /// so it costs one restart in a trial before the service counts as stuck.
    fn ignores_assignment(&self) -> bool {
        let journal = self.journal.lock();
        let assigned_at = journal.members.values().filter_map(|member| member.assigned_at).max();
        let is_overdue = assigned_at.is_some_and(|at| at.max(journal.fetched_since).elapsed() > FIRST_FETCH_LIMIT);
        is_overdue && self.instances.len() == 1 && self.stall_cause.is_none() && !self.is_reading(&journal)
    }

    async fn watch_stall(&mut self) -> Result<(), Error> {
        let (Some(cause), Some(fault_at)) = (&self.stall_cause, self.run.fault_at) else { return Ok(()) };
        if let (&StallCause::FrozenBroker(id), None) = (cause, self.run.failover) {
            let leader = self.cluster.leader(&TopicPartition::new(&*self.check.output, 0)).await?;
            self.run.failover = leader.is_some_and(|leader| leader != id).then(|| fault_at.elapsed());
            sleep(4 * TICK).await;
        }
        let stalled_since = self.journal.lock().progress_at.max(fault_at);
        if stalled_since.elapsed() >= self.check.max_stall {
            self.run.stall_cut_at = Some(self.check.max_stall);
            self.end_stall().await?;
            self.journal.lock().progress_at = Instant::now();
        }
        Ok(())
    }

    fn has_read_to<E>(&self, ends: BTreeMap<TopicPartition, Result<i64, E>>) -> bool {
        let journal = self.journal.lock();
        let read_to = |partition: &TopicPartition| journal.read_to.get(&partition.partition()).copied().unwrap_or(0);
        ends.into_iter().all(|(partition, end)| end.is_ok_and(|end| read_to(&partition) >= end))
    }
}
