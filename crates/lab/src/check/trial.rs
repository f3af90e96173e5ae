//! The trials' names, and what is noted while one is played.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trial {
    Baseline,
    LostWriteReply,
    RefusedWrite,
    LostCommitReply,
    KillBeforeRead,
    KillBeforeWrite,
    KillAfterWrite,
    KillBeforeCommit,
    KillAfterCommit,
    Rebalance,
    LeaderDies,
    CoordinatorDies,
    FrozenLeader,
}

/// One playing of a trial.
#[derive(Clone, Debug)]
pub(super) struct TrialRun {
    pub trial: Trial,
    pub began: Instant,
    pub ended: Instant,
    pub fault_at: Option<Instant>,
    /// Why the fault never fired.
    pub not_tried: Option<String>,
    /// How the service stopped making progress.
    pub stuck: Option<String>,
    /// The last lines that a stuck service printed.
    pub service_output: Vec<String>,
    /// Whether a stuck service stayed so after a restart.
    pub gave_up: bool,
    /// Whether the service was restarted because it did not read after it had joined its group.
    pub restarted_idle: bool,
    /// How long the stall had lasted when its cause was taken away.
    pub stall_cut_at: Option<Duration>,
    /// How long the cluster took to replace a frozen leader.
    pub failover: Option<Duration>,
    /// How long the service took from its latest start to its first request.
    pub start_time: Duration,
    /// Whether the new process had sent a request when the stall ended.
    pub had_started: bool,
    /// The timeout of a killed process's transaction, if its successor did not abort that.
    pub transaction_left_open: Option<Duration>,
}

impl Trial {
    /// The trials in the order of play. Those that move leaders come last, since the others aim at the first layout.
    pub const ALL: [Self; 13] = [
        Self::Baseline,
        Self::LostWriteReply,
        Self::RefusedWrite,
        Self::LostCommitReply,
        Self::KillBeforeRead,
        Self::KillBeforeWrite,
        Self::KillAfterWrite,
        Self::KillBeforeCommit,
        Self::KillAfterCommit,
        Self::Rebalance,
        Self::LeaderDies,
        Self::CoordinatorDies,
        Self::FrozenLeader,
    ];

    pub fn name(self) -> &'static str {
        self.text().0
    }

    /// Returns what happens in it, as a clause.
    pub fn description(self) -> &'static str {
        self.text().1
    }

    pub(super) fn kills_service(self) -> bool {
        use Trial::*;
        matches!(self, KillBeforeRead | KillBeforeWrite | KillAfterWrite | KillBeforeCommit | KillAfterCommit)
    }

    fn text(self) -> (&'static str, &'static str) {
        match self {
            Self::Baseline => ("baseline", "no fault at all"),
            Self::LostWriteReply => ("lost-write-reply", "a write is stored, and its reply is lost"),
            Self::RefusedWrite => ("refused-write", "writes are refused with an error that passes"),
            Self::LostCommitReply => ("lost-commit-reply", "a commit is stored, and its reply is lost"),
            Self::KillBeforeRead => ("kill-before-read", "the service is killed, and records arrive meanwhile"),
            Self::KillBeforeWrite => ("kill-before-write", "the service is killed before a slow write arrives"),
            Self::KillAfterWrite => ("kill-after-write", "the service is killed as its write is stored"),
            Self::KillBeforeCommit => ("kill-before-commit", "the service is killed before its commit arrives"),
            Self::KillAfterCommit => ("kill-after-commit", "the service is killed as its commit is stored"),
            Self::Rebalance => ("rebalance", "a second instance joins, and leaves again"),
            Self::LeaderDies => ("leader-dies", "the output's leader dies with unreplicated records"),
            Self::CoordinatorDies => ("coordinator-dies", "the coordinator dies as a commit is sent to it"),
            Self::FrozenLeader => ("frozen-leader", "the output's leader freezes as a write is sent to it"),
        }
    }
}

impl TrialRun {
    pub fn begin(trial: Trial) -> Self {
        let now = Instant::now();
        Self {
            trial,
            began: now,
            ended: now,
            fault_at: None,
            not_tried: None,
            stuck: None,
            service_output: Vec::new(),
            gave_up: false,
            restarted_idle: false,
            stall_cut_at: None,
            failover: None,
            start_time: Duration::ZERO,
            had_started: false,
            transaction_left_open: None,
        }
    }
}
