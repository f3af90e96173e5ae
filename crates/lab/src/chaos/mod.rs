//! Injects random faults while the checker runs, within what the cluster promises to survive.
//!
//! A round applies up to three faults, waits for a while, and then heals them all. At most one node in a round loses or
//! damages data, and only while every replica is complete and intact. The seed determines the rounds, but not the
//! nodes' timing. In some rounds an operator meanwhile adds a node and removes one.

mod availability;
mod change;
mod draw;
mod recovery;
mod round;
mod watch;

use std::cell::RefCell;
use std::time::Instant;

use fastrand::Rng;
use futures_util::future::{FusedFuture, FutureExt, LocalBoxFuture};
use highwater_client::IsolationLevel;
use highwater_client::admin::NewTopic;
use highwater_client::consumer::GroupProtocol;
use highwater_client::producer::Acks;

use self::availability::Availability;
pub use self::draw::KINDS;
use self::draw::Pool;
use self::round::Player;
use self::watch::Watch;
use crate::checker::copy_topic;
use crate::{Cluster, Error};

const TOPIC: &str = "chaos";
/// Segments are small, so that faults also hit rolls and checkpoints.
const SEGMENT_BYTES: u32 = 256 << 10;
/// How many transactions each writer must commit once the faults have ended.
const FINAL_COMMITS: usize = 3;

#[derive(Clone, Debug)]
pub struct Chaos {
    pub seed: u64,
    /// Some of [`KINDS`], and at least one.
    pub kinds: Vec<String>,
    pub partitions: i32,
    pub workload: Workload,
    pub rate: u32,
}

/// Which checker runs under the faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Writes(Acks),
    /// The protocol is that of the copier's group.
    Transactions(IsolationLevel, GroupProtocol),
}

/// The verdict of either checker.
#[derive(Clone, Debug)]
pub struct Report {
    pub text: String,
    pub is_clean: bool,
}

impl Chaos {
    /// Applies faults until `end`, then heals the cluster and returns the checker's verdict. `report` is called for each
    /// step.
    pub fn run<'a>(
        &'a self,
        cluster: &'a Cluster,
        end: LocalBoxFuture<'a, ()>,
        report: &'a mut dyn FnMut(&str),
    ) -> LocalBoxFuture<'a, Result<Report, Error>> {
        Box::pin(async move {
            let began = Instant::now();
            self.create_topic(cluster, TOPIC).await?;
            match self.workload {
                Workload::Writes(acks) => {
                    let checker = cluster.checker(TOPIC).acks(acks).rate(self.rate).start().await?;
                    let availability = self.watch_faults(cluster, began, end, report).await?;
                    checker.wait_for(self.partitions as usize).await?;
                    let verdict = checker.finish().await?;
                    Ok(Report::new(&verdict.to_string(), verdict.is_clean(), availability))
                }
                Workload::Transactions(isolation, protocol) => {
                    self.create_topic(cluster, &copy_topic(TOPIC)).await?;
                    let checker = cluster.transaction_checker(TOPIC).isolation(isolation).group_protocol(protocol);
                    let checker = checker.rate(self.rate).start().await?;
                    let availability = self.watch_faults(cluster, began, end, report).await?;
                    checker.wait_for_writers(FINAL_COMMITS).await?;
                    let verdict = checker.finish().await?;
                    Ok(Report::new(&verdict.to_string(), verdict.is_clean(), availability))
                }
            }
        })
    }

    async fn create_topic(&self, cluster: &Cluster, name: &str) -> Result<(), Error> {
        let topic = NewTopic::new(name).partitions(self.partitions).setting("segment.bytes", SEGMENT_BYTES.to_string());
        cluster.ensure_topic(name, &topic).await.map(drop)
    }

    /// Applies the faults, and meanwhile watches which partitions take writes. Only a run at `acks=all` does that.
    async fn watch_faults(
        &self,
        cluster: &Cluster,
        began: Instant,
        end: LocalBoxFuture<'_, ()>,
        report: &mut dyn FnMut(&str),
    ) -> Result<Option<Availability>, Error> {
        let is_watched = self.workload != Workload::Writes(Acks::Leader);
        let watch = Watch::new(cluster, if is_watched { self.partitions } else { 0 }, began).await?;
        tokio::select! {
            // The watch comes first, so that it sees a heal before the next round repeats the same fault.
            biased;
            () = watch.run(), if is_watched => unreachable!("it runs until it is dropped"),
            applied = self.apply_faults(cluster, &watch, end, report) => applied?,
        }
        Ok(is_watched.then(|| watch.finish()))
    }

    /// Applies rounds of faults until `end`, and then waits until the cluster has recovered.
    async fn apply_faults(
        &self,
        cluster: &Cluster,
        watch: &Watch<'_>,
        end: LocalBoxFuture<'_, ()>,
        report: &mut dyn FnMut(&str),
    ) -> Result<(), Error> {
        cluster.relays().faults.hit_checker();
        let report = RefCell::new(report);
        let report = &|step: &str| report.borrow_mut()(step);
        let mut player = Player { cluster, watch, report, end: end.fuse(), damaged: Vec::new() };
        let mut random = Rng::with_seed(self.seed);
        while !player.end.is_terminated() {
            let racks = cluster.racks().into_iter().map(str::to_owned).collect();
            let pool = Pool::new(&cluster.shared.membership.ids(), racks);
            player.play(&self.draw(&pool, &mut random)).await?;
        }
        player.recover().await
    }
}

impl Report {
    /// Puts the lines on availability before the last line of a checker's verdict.
    fn new(verdict: &str, is_clean: bool, availability: Option<Availability>) -> Self {
        let Some(availability) = availability else { return Self { text: verdict.to_owned(), is_clean } };
        let (findings, conclusion) = verdict.rsplit_once('\n').expect("a verdict has several lines");
        let conclusion = if is_clean && !availability.is_clean() { "verdict      NOT CLEAN" } else { conclusion };
        Self {
            text: format!("{findings}\n{availability}\n{conclusion}"),
            is_clean: is_clean && availability.is_clean(),
        }
    }
}
