//! Tests whether a user's service, which reads one topic and writes another, loses or repeats records.
//!
//! A [`Runner`] feeds keyed records and keeps the service running, while `faults` plays each [`Trial`]. The `journal`
//! holds what was fed, what the service asked of the brokers, and what came out. The [`CheckReport`] is made from it at the
//! end, so that a record that is only late never counts as lost.

mod baseline;
mod cause;
mod faults;
mod feed;
mod intercept;
mod journal;
mod leftovers;
mod observer;
mod output_key;
mod reader;
mod report;
mod runner;
mod service;
mod settle;
mod stall;
mod story;
mod supervisor;
#[cfg(test)]
mod tests;
mod topology;
mod trial;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use highwater_metadata::INTERNAL_TOPICS;
use serde::Serialize;

pub use self::feed::{Feed, FeedRecord};
pub use self::output_key::OutputKey;
pub use self::report::{CheckReport, TrialReport, TrialResult};
use self::runner::Runner;
pub use self::stall::Stall;
pub use self::supervisor::{SUPERVISE_COMMAND, supervise};
pub use self::trial::Trial;
use crate::Error;
use crate::recording::Recording;
use crate::values::parse_topic;

/// A service, and what to test it for.
#[derive(Debug)]
pub struct Check {
    /// The `highwater` program, which runs the nodes and supervises the service.
    pub program: PathBuf,
    pub command: Vec<OsString>,
    pub input: String,
    pub output: String,
    pub promise: Promise,
    pub partitions: i32,
    pub output_key: OutputKey,
    pub feed: Feed,
    /// The baseline is played first in any case.
    pub trials: Vec<Trial>,
    /// For how long the service may make no progress.
    pub timeout: Duration,
    /// For how long a stall is measured, before its cause is taken away.
    pub max_stall: Duration,
    /// Where the service's output is kept.
    pub service_log: Option<PathBuf>,
    pub recording: Recording,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Promise {
    AtLeastOnce,
    ExactlyOnce,
}

/// Why the test could not be run.
#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error(transparent)]
    Lab(#[from] Error),
    /// The service does not do what a test needs.
    #[error("{reason}")]
    Service {
        reason: String,
        /// The last lines that it printed.
        output: Vec<String>,
    },
}

impl Check {
    /// Plays the trials, and calls `progress` as each begins. Dropping the future ends every process that it started.
    pub fn run<'a>(
        &'a self,
        progress: &'a mut dyn FnMut(Trial),
    ) -> LocalBoxFuture<'a, Result<CheckReport, CheckError>> {
        Box::pin(async move {
            self.validate().map_err(Error::Invalid)?;
            let cluster = topology::start(self).await?;
            self.recording.watch(&cluster).await;
            let mut runner = Runner::start(self, &cluster).await?;
            let mut runs = Vec::new();
            let mut obstacle = None;
            for trial in self.planned() {
                if obstacle.is_some() {
                    break;
                }
                progress(trial);
                self.recording.begin_chapter(trial.name(), trial.description(), Some(&self.output), None);
                let run = runner.play(trial).await;
                self.recording.sample().await;
                let run = run?;
                obstacle = runner.obstacle(&run);
                runs.push(run);
            }
            runner.finish().await?;
            Ok(CheckReport::new(self, &runner.journal.lock(), &runs, obstacle))
        })
    }

    /// Returns the trials that are to be played, in order.
    pub fn planned(&self) -> Vec<Trial> {
        Trial::ALL.into_iter().filter(|trial| *trial == Trial::Baseline || self.trials.contains(trial)).collect()
    }

    fn validate(&self) -> Result<(), String> {
        for topic in [&self.input, &self.output] {
            if INTERNAL_TOPICS.contains(&parse_topic(topic)?) {
                return Err(format!("only brokers write to {topic}"));
            }
        }
        if self.input == self.output {
            return Err(format!("the input and the output are both {}, but they must be two topics", self.input));
        }
        Ok(())
    }
}

impl fmt::Display for Promise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AtLeastOnce => "at-least-once",
            Self::ExactlyOnce => "exactly-once",
        })
    }
}
