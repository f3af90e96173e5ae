//! One run, in phases: warm-up, faults, recovery, a lasting fault, and the final reading.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use tracing::info;

use super::faults::{Injector, Losses};
use super::history::records::Records;
use super::history::{History, Violation};
use super::plan::{Cleanup, Plan};
use super::replicas;
use super::trace::Trace;
use super::workload::{self, Context};
use crate::cluster::Cluster;

/// Whatever a healthy cluster owes its clients must happen within this time.
const LIVENESS_LIMIT: Duration = Duration::from_secs(60);
/// The cluster runs undisturbed for this long after each recovery.
const CALM_PERIOD: Duration = Duration::from_secs(2);
/// The clients work for at least this much longer than the faults last.
const LEAST_OVERTIME: Duration = Duration::from_secs(12);
/// A condition is looked at only after so many steps, because that is costly.
const STEPS_PER_LOOK: usize = 20;

pub struct Outcome {
    pub violation: Option<Violation>,
    pub simulated: Duration,
    pub acknowledged: usize,
    /// This covers every log line and every byte that was sent, with their times.
    pub checksum: u64,
    /// How often the statement at each file and line has logged.
    pub counts: BTreeMap<(&'static str, u32), u64>,
}

struct Run {
    cluster: Cluster,
    injector: Injector,
    context: Arc<Context>,
    on_step: fn(Duration),
}

/// Runs a plan, and calls `on_step` whenever the simulated time has moved.
pub fn run(plan: Plan, prints_trace: bool, on_step: fn(Duration)) -> Outcome {
    let mut random = Rng::with_seed(plan.seed);
    let cluster = Cluster::start_with(random.u64(..), plan.layout.clone(), plan.settings.clone());
    cluster.network().set_latency(plan.latency, random.fork());
    let (trace, _collecting) = Trace::start(cluster.clock().clone(), prints_trace);
    let mut records = Records::default();
    plan.partitions().iter().for_each(|partition| records.add_partition(partition.clone(), plan.cleanup(partition)));
    let history = History::new(cluster.clock().clone(), records, plan.losses != Losses::WithinPromise);
    let injector = Injector::new(&plan);
    let context = Arc::new(Context::new(plan, history, cluster.network().clone()));
    let mut run = Run { cluster, injector, context, on_step };

    let violation = run.phases(random).err();
    let totals = trace.totals();
    let acknowledged = run.context.history.records.lock().acknowledged();
    let checksum = u64::from(totals.checksum) << 32 | u64::from(run.cluster.network().checksum());
    Outcome { violation, simulated: run.cluster.elapsed(), acknowledged, checksum, counts: totals.counts }
}

impl Run {
    fn phases(&mut self, mut random: Rng) -> Result<(), Violation> {
        let context = self.context.clone();
        let Context { plan, history, .. } = &*context;
        let runtime = self.cluster.client_runtime().clone();
        self.finish("the topics were not created", workload::create_topics(context.clone()))?;
        let clients = workload::start(&context, &runtime, &mut random);
        self.wait_until_served("the new cluster did not serve")?;
        self.wait_until_whole()?;

        self.injector.schedule(&plan.faults, history.now());
        self.run_for(plan.fault_period)?;
        self.recover()?;

        if let Some(fault) = &plan.lasting_fault {
            self.injector.schedule(std::slice::from_ref(fault), history.now());
            self.run_for(Duration::from_secs(1))?;
            self.wait_until_served("the cluster did not serve without one node")?;
            self.recover()?;
        }

        self.run_for((plan.fault_period + LEAST_OVERTIME).saturating_sub(self.cluster.elapsed()))?;
        info!("the clients stop");
        context.stop.cancel();
        self.finish("the clients did not stop", futures_util::future::join_all(clients))?;
        let ends = self.finish("the final reading did not end", workload::read_everything(context.clone()))?;
        self.wait_until_whole()?;
        let replicas = self.finish("the replicas were not listed", workload::list_replicas(context.clone()))?;
        for (partition, mut brokers) in replicas {
            // The files of a compaction may overlap, and damage below the log start is never repaired.
            match plan.cleanup(&partition) {
                Cleanup::None => replicas::compare(&self.cluster, &brokers, &partition)?,
                Cleanup::Retention => brokers.retain(|&broker| !self.injector.has_flipped_bits(broker)),
                Cleanup::Compaction => brokers.clear(),
            }
            for broker in brokers {
                history.check(replicas::check(&self.cluster, history, broker, &partition, ends[&partition]));
            }
            history.check(history.records.lock().check_log(&partition));
        }
        let reported = self.finish("the events were not listed", workload::reported_losses(context.clone()))?;
        history.check_losses(&reported)
    }

    fn recover(&mut self) -> Result<(), Violation> {
        self.injector.heal();
        self.wait("a node did not come back", |run| {
            Vec::from_iter((!run.injector.is_calm(&run.cluster)).then(|| "the end of a stop".to_owned()))
        })?;
        self.wait_until_served("the cluster did not serve after the faults")?;
        self.wait_until_whole()?;
        self.run_for(CALM_PERIOD)
    }

    fn wait_until_served(&mut self, check: &'static str) -> Result<(), Violation> {
        let since = self.cluster.elapsed();
        self.wait(check, |run| run.context.history.stalled_since(since))?;
        info!("every client is served, after {:?}", self.cluster.elapsed() - since);
        Ok(())
    }

    fn wait_until_whole(&mut self) -> Result<(), Violation> {
        let since = self.cluster.elapsed();
        self.wait("an ISR did not become full", |Self { context, .. }| {
            let brokers = context.plan.layout.brokers.iter();
            let doubting = brokers.filter(|&&broker| !context.history.was_whole_after(broker, since));
            doubting.map(|broker| format!("broker {broker} to say so")).collect()
        })
    }

    /// Runs the cluster until some work of the clients is done.
    fn finish<T: Send + 'static>(
        &mut self,
        check: &'static str,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Violation> {
        let work = self.cluster.client_runtime().spawn(work);
        self.wait(check, |_| Vec::from_iter((!work.is_finished()).then(|| "the clients".to_owned())))?;
        Ok(work.now_or_never().expect("the work is finished").expect("a panic ends the process"))
    }

    /// Runs the cluster until nothing is `missing`.
    fn wait(&mut self, check: &'static str, missing: impl Fn(&Self) -> Vec<String>) -> Result<(), Violation> {
        let deadline = self.cluster.elapsed() + LIVENESS_LIMIT;
        loop {
            (0..STEPS_PER_LOOK).try_for_each(|_| self.step())?;
            let missing = missing(self);
            if missing.is_empty() {
                return Ok(());
            }
            if self.cluster.elapsed() >= deadline {
                return Err(Violation::new(check, format!("waited {LIVENESS_LIMIT:?} for {}", missing.join(", "))));
            }
        }
    }

    fn run_for(&mut self, duration: Duration) -> Result<(), Violation> {
        let end = self.cluster.elapsed() + duration;
        while self.cluster.elapsed() < end {
            self.step()?;
        }
        Ok(())
    }

    fn step(&mut self) -> Result<(), Violation> {
        self.injector.step(&mut self.cluster, &self.context.history);
        self.cluster.step();
        (self.on_step)(self.cluster.elapsed());
        self.context.history.verdict()
    }
}
