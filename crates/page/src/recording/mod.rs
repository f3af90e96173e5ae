//! Records a run, for a file that replays it with no cluster. `assets/timeline-types.d.ts` declares the file's data.
//!
//! A recording holds what the live page keeps for its timeline: the cluster's events, samples of what the page would
//! have drawn, and the notes of whoever runs the cluster.

mod html;
mod samples;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::future::join_all;
use highwater_metadata::explain::Evidence;
use highwater_metadata::query::Overview;
use highwater_metadata::{INTERNAL_TOPICS, NodeId, Timestamp};
use highwater_security::Credentials;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use self::samples::Samples;
use crate::Brokers;
use crate::observer::Observer;
use crate::picture::{Partition, RecordedChange, Tone};
use crate::views::{Records, ViewChoice, ViewSource};

/// The logs of the first partitions to appear are sampled. The others have only their events.
const SAMPLED_PARTITIONS: usize = 12;
const SAMPLED_PARTITIONS_OF_A_TOPIC: usize = 6;
const SAMPLED_GROUPS: usize = 4;
const SAMPLE_BYTES: usize = 12 << 20;
/// Beyond these counts, the oldest are dropped.
const KEPT_CHANGES: usize = 20_000;
const KEPT_NOTES: usize = 4096;

/// Collects the recording of one cluster. It samples when it is told to, and its memory is bounded.
pub struct Recorder {
    records: Records,
    contents: Mutex<Contents>,
    // Each lock is held for a whole round, so that the samples of one subject are in order.
    observer: tokio::sync::Mutex<Option<Arc<Observer>>>,
    view_source: tokio::sync::Mutex<Option<Arc<ViewSource>>>,
}

/// Something that was done to the cluster, as a step of the timeline.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Note {
    pub time: Timestamp,
    pub kind: NoteKind,
    pub subject: String,
    pub text: String,
    pub tone: Tone,
    /// The topic that the page turns to.
    pub topic: Option<String>,
    /// The view that the page turns to, as a `ViewChoice` of the scripts.
    pub view: Option<Value>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum NoteKind {
    #[default]
    Action,
    /// Its text stays on the page until the next chapter.
    Chapter,
}

/// How a run has ended, in a few words.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub text: String,
    pub tone: Tone,
}

#[derive(Default)]
struct Contents {
    changes: VecDeque<RecordedChange>,
    /// The sequence number of the last of `changes`.
    latest: u64,
    samples: Samples,
    notes: VecDeque<Note>,
    faults: Vec<Note>,
    /// The sampled partitions, each with a broker that has answered for it, if possible its leader.
    partitions: Vec<ViewChoice>,
    groups: Vec<String>,
    /// The broker that had the newest metadata in the last round.
    source: Option<NodeId>,
}

impl Recorder {
    pub fn new(records: Records) -> Self {
        Self { records, contents: Mutex::default(), observer: Default::default(), view_source: Default::default() }
    }

    pub fn add_note(&self, note: Note) {
        let notes = &mut self.contents.lock().notes;
        notes.push_back(note);
        notes.drain(..notes.len().saturating_sub(KEPT_NOTES));
    }

    /// Adds a sample of the lab's nodes and links, and replaces the history of its faults.
    pub fn sample_lab(&self, lab: &Value, faults: Vec<Note>) {
        self.add_sample("lab".to_owned(), None, lab);
        self.contents.lock().faults = faults;
    }

    /// Adds the events since the last round, and samples of the cluster and of the partitions' logs.
    pub async fn sample_logs(&self, brokers: Brokers) {
        let mut observer = self.observer.lock().await;
        observer.take_if(|observer| observer.brokers != brokers);
        *observer = observer.take().or_else(|| Observer::new(brokers, &Credentials::default()));
        let Some(observer) = &*observer else { return };
        let Some((overview, answering)) = observer.overview("").await else { return };
        let after = self.contents.lock().latest;
        let Some(events) = observer.changes(&overview, after).await else { return };
        let Some(cluster) = observer.describe_cluster(&overview, &answering) else { return };
        let partitions = {
            let mut contents = self.contents.lock();
            contents.latest = events.last().map_or(after, |event| event.sequence);
            contents.changes.extend(events.iter().map(|event| RecordedChange::from(&**event)));
            let excess = contents.changes.len().saturating_sub(KEPT_CHANGES);
            contents.changes.drain(..excess);
            contents.choose_subjects(&overview, cluster.survey.groups.iter().map(|group| &group.id));
            contents.partitions.clone()
        };
        self.add_sample("cluster".to_owned(), Some(overview.latest_event), &cluster);
        let sampling: Vec<_> = partitions.iter().map(|it| self.sample_partition(observer, &overview, it)).collect();
        join_all(sampling).await;
    }

    /// Adds a sample of each view, for each partition and group that [`sample_logs`](Self::sample_logs) has found.
    pub async fn sample_views(&self, brokers: Brokers) {
        let mut source = self.view_source.lock().await;
        source.take_if(|source| source.brokers != brokers);
        *source = source.take().or_else(|| ViewSource::new(brokers, &Credentials::default(), self.records));
        let Some(source) = &*source else { return };
        let requests = self.contents.lock().view_requests();
        let sampling: Vec<_> = requests.iter().map(|it| self.sample_view(source, it)).collect();
        join_all(sampling).await;
    }

    /// Returns the page and everything recorded so far, as one HTML document.
    pub fn to_html(&self, title: &str, outcome: &Outcome) -> String {
        #[derive(Serialize)]
        struct Recording<'a> {
            title: &'a str,
            outcome: &'a Outcome,
            changes: &'a VecDeque<RecordedChange>,
            samples: &'a Samples,
            notes: Vec<&'a Note>,
        }
        let Contents { changes, samples, notes, faults, .. } = &*self.contents.lock();
        html::document(&Recording { title, outcome, changes, samples, notes: notes.iter().chain(faults).collect() })
    }

    /// An answer from other metadata than the overview's is left out, since its place among the events is unknown.
    async fn sample_partition(&self, observer: &Observer, overview: &Overview, choice: &ViewChoice) {
        let ViewChoice { topic, index, .. } = choice;
        let sequence = Some(overview.latest_event);
        let evidence = observer.evidence(topic, *index).await;
        if let Some(evidence) = evidence.filter(|it| it.report.origin.position == overview.origin.position) {
            self.contents.lock().choose_broker(&evidence);
            // The timeline takes the cuts from the events.
            let partition =
                Partition { explanation: evidence.explain(), replicas: evidence.replicas, cuts: Default::default() };
            self.add_sample(format!("partition {topic}/{index}"), sequence, &partition);
        }
        if *index == 0 {
            let listing = observer.listing(overview.origin.broker, topic.clone(), 0, false).await;
            if let Some(page) = listing.filter(|page| page.origin.position == overview.origin.position) {
                let listing = json!({ "tally": page.tally, "partitions": page.partitions });
                self.add_sample(format!("partitions {topic}"), sequence, &listing);
            }
        }
    }

    async fn sample_view(&self, source: &ViewSource, (name, subject, choice): &ViewRequest) {
        if let Some(view) = source.view(name, choice).await {
            self.add_sample(format!("{name} {subject}"), None, &view);
        }
    }

    fn add_sample(&self, key: String, sequence: Option<u64>, data: &impl Serialize) {
        let data = serde_json::value::to_raw_value(data).expect("every map has keys that are strings or numbers");
        let samples = &mut self.contents.lock().samples;
        samples.add(key, SystemTime::now().into(), sequence, data);
        samples.thin_to(SAMPLE_BYTES);
    }
}

/// A view's name, what it shows, and how to ask for that.
type ViewRequest = (&'static str, String, ViewChoice);

impl Contents {
    fn choose_subjects<'a>(&mut self, overview: &Overview, groups: impl Iterator<Item = &'a String>) {
        let broker = overview.origin.broker;
        self.source = Some(broker);
        for topic in overview.topics.iter().filter(|topic| !INTERNAL_TOPICS.contains(&&*topic.name)) {
            for index in (0..).take(topic.tally.partitions.min(SAMPLED_PARTITIONS_OF_A_TOPIC)) {
                let is_new = !self.partitions.iter().any(|it| it.topic == *topic.name && it.index == index);
                if is_new && self.partitions.len() < SAMPLED_PARTITIONS {
                    let topic = topic.name.to_string();
                    self.partitions.push(ViewChoice { topic, index, broker, ..ViewChoice::default() });
                }
            }
        }
        for group in groups {
            if !self.groups.contains(group) && self.groups.len() < SAMPLED_GROUPS {
                self.groups.push(group.clone());
            }
        }
    }

    fn choose_broker(&mut self, Evidence { report, replicas, .. }: &Evidence) {
        let leader = report.state.leader.filter(|leader| replicas.contains_key(leader));
        let choice = self.partitions.iter_mut().find(|it| it.topic == *report.topic && it.index == report.index);
        if let (Some(choice), Some(broker)) = (choice, leader.or(replicas.keys().next().copied())) {
            choice.broker = broker;
        }
    }

    fn view_requests(&self) -> Vec<ViewRequest> {
        let Some(broker) = self.source else { return Vec::new() };
        let anywhere = ViewChoice { broker, ..ViewChoice::default() };
        let mut requests = vec![("controller", String::new(), anywhere.clone())];
        for group in &self.groups {
            requests.push(("group", group.clone(), ViewChoice { group: group.clone(), ..anywhere.clone() }));
        }
        for choice in &self.partitions {
            let name = format!("{}/{}", choice.topic, choice.index);
            requests.extend(["log", "record"].map(|view| (view, name.clone(), choice.clone())));
            if choice.index == 0 {
                requests.push(("producer", choice.topic.clone(), ViewChoice { broker, ..choice.clone() }));
            }
        }
        requests
    }
}
