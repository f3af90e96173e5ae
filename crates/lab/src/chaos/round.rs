//! Plays one round: its faults, the change that runs beside them, and the healing.

use std::time::Duration;

use futures_util::future::{Fuse, FusedFuture, LocalBoxFuture, try_join};
use highwater_client::TopicPartition;
use highwater_metadata::display::Count;
use tokio::time::sleep;

use super::draw::Round;
use super::recovery::{self, RECOVERY_TIMEOUT};
use super::watch::Watch;
use crate::client_relay::{Action, ArmedFault};
use crate::fault::Fault;
use crate::{Applied, Cluster, Error};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Player<'a, 'b> {
    pub cluster: &'a Cluster,
    pub watch: &'a Watch<'a>,
    pub report: &'a dyn Fn(&str),
    /// This completes when the run is to end.
    pub end: Fuse<LocalBoxFuture<'b, ()>>,
    /// The replicas that were damaged and have not been repaired yet.
    pub damaged: Vec<(i32, TopicPartition)>,
}

/// What the faults of a round leave for its healing.
#[derive(Default)]
struct Leftovers {
    armed: Vec<ArmedFault>,
    failed_disks: Vec<i32>,
}

impl Player<'_, '_> {
    pub async fn play(&mut self, round: &Round) -> Result<(), Error> {
        // A node that is still starting would exit on a broken disk.
        if round.loses_data || round.breaks_a_disk() || round.change.is_some() {
            self.recover().await?;
        }
        match &round.change {
            None => self.break_and_heal(round).await?,
            Some(change) => {
                self.watch.mark_changing();
                let (cluster, report) = (self.cluster, self.report);
                let (changed, has_changed) = tokio::sync::oneshot::channel();
                let changing = async { change.run(cluster, report).await.map(|()| changed.send(())) };
                let breaking = async {
                    sleep(change.lead).await;
                    self.break_and_heal(round).await?;
                    tokio::time::timeout(RECOVERY_TIMEOUT, has_changed).await.map_err(|_| {
                        let (steps, waited) = (change.steps.join(", "), RECOVERY_TIMEOUT.as_secs());
                        Error::Unavailable(format!("{waited} s after the last fault was healed, `{steps}` is not done"))
                    })
                };
                try_join(changing, breaking).await.map(drop)?;
            }
        }
        if round.recovers {
            self.recover().await?;
        }
        self.wait(round.rest).await.map(drop)
    }

    /// Waits until the cluster is whole.
    pub async fn recover(&mut self) -> Result<(), Error> {
        recovery::recover(self.cluster, &mut self.damaged).await?;
        self.watch.mark_whole().await
    }

    async fn break_and_heal(&mut self, round: &Round) -> Result<(), Error> {
        let leftovers = self.apply_faults(round).await?;
        while round.awaits_writes && self.watch.is_waiting() && self.wait(POLL_INTERVAL).await? {}
        self.heal(leftovers).await
    }

    async fn apply_faults(&mut self, round: &Round) -> Result<Leftovers, Error> {
        let mut leftovers = Leftovers::default();
        for (fault, pause) in &round.faults {
            let Some(applied) = self.try_fault(fault).await? else { continue };
            (self.report)(&format!("{fault}: {applied}"));
            self.damaged.extend(damaged_replicas(fault, &applied));
            self.damaged.iter().for_each(|(id, _)| self.watch.mark_damaged(*id));
            leftovers.armed.extend(applied.armed().cloned());
            if fault.starts_with("disk-error") {
                leftovers.failed_disks.extend_from_slice(applied.nodes());
            }
            if !self.wait(*pause).await? {
                break;
            }
        }
        Ok(leftovers)
    }

    async fn heal(&self, leftovers: Leftovers) -> Result<(), Error> {
        self.cluster.fault("heal").await?;
        self.cluster.fault("resume all").await?;
        for fault in leftovers.armed {
            if matches!(fault.rule().action, Action::Hold(..)) {
                // A kill that is under way must not come after the start.
                fault.finished().await;
            }
            (self.report)(&format!("{fault}: fired {}", Count(fault.times_fired() as i64, "time")));
        }
        self.cluster.fault("start all").await?;
        (self.report)("healed every link and disk, and resumed or started every node");
        // A replica stays out after a write error, until its broker restarts.
        for id in leftovers.failed_disks {
            if let Some(applied) = self.try_fault(&format!("restart {id}")).await? {
                (self.report)(&applied.to_string());
            }
        }
        Ok(())
    }

    /// Returns `None` if an earlier fault of the round, or its change, has taken the target.
    async fn try_fault(&self, fault: &str) -> Result<Option<Applied>, Error> {
        match self.cluster.fault(fault).await {
            Ok(applied) => Ok(Some(applied)),
            Err(Error::NotRunning(_) | Error::UnknownNode(_) | Error::Invalid(_) | Error::Unavailable(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Waits while the faults are in effect. Returns false once the run is to end. A node that exits by itself is an
    /// error.
    async fn wait(&mut self, time: Duration) -> Result<bool, Error> {
        if self.end.is_terminated() {
            return Ok(false);
        }
        tokio::select! {
            biased;
            exit = self.cluster.exited() => Err(Error::Exited(exit)),
            () = &mut self.end => Ok(false),
            () = sleep(time) => Ok(true),
        }
    }
}

fn damaged_replicas(fault: &str, applied: &Applied) -> Vec<(i32, TopicPartition)> {
    match Fault::parse(&fault.split(' ').collect::<Vec<_>>()) {
        Ok(Fault::Corrupt(_, partition)) => applied.nodes().iter().map(|&id| (id, partition.clone())).collect(),
        _ => Vec::new(),
    }
}
