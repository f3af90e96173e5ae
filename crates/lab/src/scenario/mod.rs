//! Scenarios: short text files of settings, steps, narration and expectations. The lessons are such files.

mod clients;
mod course;
mod expect;
mod member;
mod parse;
mod producer;
mod question;
mod record;
mod run;
#[cfg(test)]
mod tests;
mod write;

use std::time::Duration;

use highwater_client::producer::Acks;
use highwater_client::{IsolationLevel, TopicPartition};
use highwater_page::glossary::Term;
use serde::Serialize;

use self::clients::{Consume, Produce};
pub use self::course::{LESSONS, UNITS, theory};
pub(crate) use self::member::{Member, MemberOptions};
pub use self::question::Question;
pub use self::run::Run;
use crate::fault::Fault;
use crate::{Builder, Cluster};

/// The `client.id` of `write`, `load` and `produce`. A member or a transactional producer has its name for one.
const WRITER_ID: &str = "writer";

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub title: String,
    /// Where to read more. In a lesson, this is a heading in `docs/`.
    pub theory: Option<String>,
    /// The lesson that follows this one in the course.
    pub next_lesson: Option<&'static str>,
    pub chapters: Vec<Chapter>,
    brokers: usize,
    controllers: usize,
    racks: Vec<String>,
    settings: Vec<(String, String)>,
}

/// A paragraph of narration, and the steps that follow it. Either may be empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chapter {
    pub narration: String,
    /// In a lesson, the terms that the course mentions here for the first time.
    pub new_terms: Vec<Term>,
    /// This is asked before the steps, and answered after them.
    pub question: Option<Question>,
    pub view: Option<View>,
    pub steps: Vec<Step>,
}

/// The view that the page turns to when a chapter begins.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct View {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// The step's source text.
    pub text: String,
    action: Action,
}

/// A mistake in a file, or a step that did not go as written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct LineError {
    pub line: usize,
    pub problem: String,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Topic { name: String, partitions: i32, replicas: Vec<i32>, settings: Vec<(String, String)> },
    Alter { topic: String, settings: Vec<(String, String)> },
    Write(Batch),
    Grow { topic: String, partitions: i32 },
    Produce(Produce),
    Consume(Consume),
    Load { topic: String, acks: Acks, rate: u32 },
    Join { group: String, member: String, topic: String, options: MemberOptions },
    Leave { member: String },
    Producer { name: String, transactional_id: String, timeout: Duration },
    Send { producer: String, partition: TopicPartition, count: usize },
    End { producer: String, commit: bool },
    Fault(Fault),
    Wait(Duration),
    Explain(TopicPartition),
    Expect(Measure, Test),
}

#[derive(Clone, Debug, PartialEq)]
struct Batch {
    partition: TopicPartition,
    count: usize,
    acks: Acks,
    /// The broker to send it to, in place of the leader.
    via: Option<i32>,
    /// How many keys the records take turns with.
    keys: Option<u64>,
    timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
enum Measure {
    Leader(TopicPartition),
    Replicas(TopicPartition),
    Isr(TopicPartition),
    HighWatermark(TopicPartition),
    LogStart(TopicPartition),
    LogEnd(TopicPartition, i32),
    StableOffset(TopicPartition),
    Readable(TopicPartition, IsolationLevel),
    Explanation(TopicPartition),
    Write,
    Answer(String),
    Events,
    Faults,
    Verdict(String),
    Lost(String),
    Duplicated(String),
    Assigned(String),
    Paused(String),
    Lag(String),
    Records(TopicPartition),
    Segments(TopicPartition),
    LeaderEpoch(TopicPartition),
    Batches,
    Consumed,
    Committed(String, TopicPartition),
    Members(String, Occupation),
    NewTerms,
    CurrentVoters,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Occupation {
    Reading,
    Idle,
}

#[derive(Clone, Debug, PartialEq)]
enum Test {
    Is(String),
    Has(String),
    Below(i64),
    Above(i64),
}

impl Scenario {
    /// Returns the cluster that it needs.
    pub fn builder(&self) -> Builder {
        let builder = Cluster::builder().brokers(self.brokers).controllers(self.controllers).racks(&self.racks);
        self.settings.iter().fold(builder, |builder, (name, value)| builder.setting(name, value))
    }
}

impl Step {
    /// Returns the topic that it writes to or looks at, for a page to show.
    pub(crate) fn topic(&self) -> Option<&str> {
        match &self.action {
            Action::Topic { name: topic, .. }
            | Action::Load { topic, .. }
            | Action::Produce(Produce { topic, .. })
            | Action::Expect(Measure::Lost(topic) | Measure::Duplicated(topic) | Measure::Verdict(topic), _) => {
                Some(topic)
            }
            Action::Write(Batch { partition, .. }) | Action::Send { partition, .. } | Action::Explain(partition) => {
                Some(partition.topic())
            }
            _ => None,
        }
    }
}
