//! Queries the brokers, and merges their responses.
//!
//! Every broker is queried, because an isolated one has stale metadata. A broker that has not answered is skipped until
//! it answers a background retry, so that a frozen broker does not freeze the page.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use highwater_client::Admin;
use highwater_client::inspect::{InspectError, Inspector};
use highwater_metadata::explain::{Evidence, Question};
use highwater_metadata::query::{
    Answer, EventsQuery, Overview, OverviewQuery, PartitionPage, PartitionQuery, PartitionReport, PartitionsQuery,
    Query,
};
use highwater_metadata::{Change, Event, INTERNAL_TOPICS, NodeId, Subject};
use highwater_security::Credentials;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::picture::{Broker, ClusterPicture, Cut, Line, Partition, Picture, RecordedChange, Selection};
use crate::poller::BackgroundPoller;
use crate::{Brokers, CLIENT_ID};

const QUERY_TIMEOUT: Duration = Duration::from_millis(750);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const LISTED_TOPICS: usize = 50;
const LISTED_PARTITIONS: usize = 96;
/// This limit applies separately to the events of partitions and transactions, the other events, and the selected topic's.
const LISTED_EVENTS: usize = 60;
/// One broker's death is an event for many partitions, which must not crowd out the broker's own.
const SEARCHED_EVENTS: usize = 400;
/// The timeline gets at most this many events at once, from the newest back.
const FETCHED_CHANGES: usize = 2000;

pub(crate) struct Observer {
    pub brokers: Brokers,
    inspector: Inspector,
    poller: Arc<BackgroundPoller>,
    /// The brokers that have not answered, and whether each is being asked again.
    silent: Mutex<BTreeMap<NodeId, bool>>,
}

impl Observer {
    /// Returns `None` without brokers.
    pub fn new(brokers: Brokers, credentials: &Credentials) -> Option<Arc<Self>> {
        let servers = brokers.iter().map(|(_, address)| address.as_str()).collect::<Vec<_>>().join(",");
        let admin = Admin::builder(servers).client_id(CLIENT_ID).credentials(credentials.clone()).build().ok()?;
        let inspector = Inspector::new(&admin).patience(QUERY_TIMEOUT);
        Some(Arc::new(Self {
            brokers,
            inspector,
            poller: BackgroundPoller::new(credentials.clone()),
            silent: Mutex::default(),
        }))
    }

    /// Returns `None` if no broker answers.
    pub async fn picture(self: &Arc<Self>, selection: &Selection) -> Option<Picture> {
        let (overview, answering) = self.overview(&selection.search).await?;
        let source = overview.origin.broker;

        let first = overview.topics.iter().map(|topic| &*topic.name).min_by_key(|name| INTERNAL_TOPICS.contains(name));
        let mut evidence = None;
        for (topic, index) in
            [(selection.topic.as_str(), selection.index), (&selection.topic, 0), (first.unwrap_or(""), 0)]
        {
            if evidence.is_none() && !topic.is_empty() {
                evidence = self.evidence(topic, index).await;
            }
        }
        let topic = evidence.as_ref().map(|evidence| evidence.report.topic.to_string());
        let listing = async { self.listing(source, topic.clone()?, selection.from, selection.troubled).await };
        let changes = async { self.changes(&overview, selection.after?).await };
        let (partitions, changes, all, own) =
            tokio::join!(listing, changes, self.events(source, None), self.events(source, topic.clone()));
        let is_minor =
            |event: &Arc<Event>| matches!(event.subject, Subject::Partition { .. } | Subject::Transaction { .. });
        let (minor, major): (Vec<_>, Vec<_>) = all.into_iter().rev().partition(is_minor);
        let all = minor.into_iter().take(LISTED_EVENTS).chain(major.into_iter().take(LISTED_EVENTS));
        // A summary has the sequence number of its first event.
        let is_detail = |event: &Event| !matches!(event.change, Change::MorePartitions { .. });
        let events: BTreeMap<_, _> = all.chain(own).map(|event| ((event.sequence, is_detail(&event)), event)).collect();

        let origins = [evidence.as_ref().map(|it| it.report.origin), partitions.as_ref().map(|it| it.origin)];
        Some(Picture {
            time: SystemTime::now().into(),
            is_consistent: origins.iter().flatten().all(|origin| origin.position == overview.origin.position),
            cluster: self.describe_cluster(&overview, &answering)?,
            partitions,
            partition: evidence.map(|evidence| describe(evidence, events.values())),
            events: events.values().rev().map(|event| Line::from(&**event)).collect(),
            changes: changes.unwrap_or_default().iter().map(|event| RecordedChange::from(&**event)).collect(),
        })
    }

    /// Returns the overview with the newest metadata, and the brokers that have answered.
    pub async fn overview(self: &Arc<Self>, search: &str) -> Option<(Overview, BTreeSet<NodeId>)> {
        self.retry_silent_brokers();
        let query = OverviewQuery { containing: search.to_owned(), limit: LISTED_TOPICS };
        let answers = self.ask_each(Query::Overview(query), |_| true).await.into_iter();
        let overviews: Vec<_> =
            answers.filter_map(|it| if let Answer::Overview(it) = it { Some(it) } else { None }).collect();
        let answering = overviews.iter().map(|overview| overview.origin.broker).collect();
        Some((overviews.into_iter().max_by_key(|overview| overview.origin.position)?, answering))
    }

    pub fn describe_cluster(&self, overview: &Overview, answering: &BTreeSet<NodeId>) -> Option<ClusterPicture> {
        let brokers = overview.brokers.iter().map(|broker| Broker {
            id: broker.id,
            state: broker.state,
            reason: broker.cause.reason.to_string(),
            answers: answering.contains(&broker.id),
            suspicions: broker.suspicions.clone(),
        });
        Some(ClusterPicture {
            cluster_id: overview.cluster_id.clone(),
            sequence: overview.latest_event,
            brokers: brokers.collect(),
            controller: overview.controller.as_ref().map(|controller| (controller.id, controller.term)),
            tally: overview.tally,
            matching: overview.matching,
            topics: overview.topics.clone(),
            survey: self.poller.latest(self.address(overview.origin.broker)?),
        })
    }

    /// Returns the events after a sequence number, oldest first, from the broker that gave the overview.
    pub async fn changes(&self, overview: &Overview, after: u64) -> Option<Vec<Arc<Event>>> {
        if after >= overview.latest_event {
            return Some(Vec::new());
        }
        let query = Query::Events(EventsQuery { after, newest: Some(FETCHED_CHANGES), ..EventsQuery::default() });
        if let Answer::Events(page) = self.ask(overview.origin.broker, query).await? { Some(page.events) } else { None }
    }

    pub async fn listing(&self, source: NodeId, topic: String, from: i32, troubled: bool) -> Option<PartitionPage> {
        let query = Query::Partitions(PartitionsQuery { topic, from, limit: LISTED_PARTITIONS, troubled });
        if let Answer::Partitions(page) = self.ask(source, query).await? { Some(page) } else { None }
    }

    pub async fn evidence(&self, topic: &str, index: i32) -> Option<Evidence> {
        let query = PartitionQuery { topic: topic.to_owned(), index, with_spans: true, owner_of: None };
        let mut reports = self.reports(query, |_| true).await.into_iter();
        let mut evidence = Evidence::new(reports.next()?);
        reports.for_each(|report| evidence.add(report));
        while let Some(Question { brokers, query }) = evidence.next_question() {
            evidence.add_answers(self.reports(query, |id| brokers.iter().any(|broker| broker.id == id)).await);
        }
        Some(evidence)
    }

    async fn reports(&self, query: PartitionQuery, is_wanted: impl Fn(NodeId) -> bool) -> Vec<PartitionReport> {
        let answers = self.ask_each(Query::Partition(query), is_wanted).await.into_iter();
        answers.filter_map(|it| if let Answer::Partition(it) = it { Some(*it) } else { None }).collect()
    }

    async fn events(&self, source: NodeId, topic: Option<String>) -> Vec<Arc<Event>> {
        let newest = Some(if topic.is_some() { LISTED_EVENTS } else { SEARCHED_EVENTS });
        let query = EventsQuery { summarize: topic.is_none(), topic, newest, ..EventsQuery::default() };
        if let Some(Answer::Events(page)) = self.ask(source, Query::Events(query)).await { page.events } else { vec![] }
    }

    async fn ask_each(&self, query: Query, is_wanted: impl Fn(NodeId) -> bool) -> Vec<Answer> {
        let silent = self.silent.lock().clone();
        let asked = self.brokers.iter().filter(|(id, _)| is_wanted(*id) && !silent.contains_key(id));
        let asking: Vec<_> = asked.map(|(id, _)| self.ask(*id, query.clone())).collect();
        join_all(asking).await.into_iter().flatten().collect()
    }

    async fn ask(&self, broker: NodeId, query: Query) -> Option<Answer> {
        let answer = self.inspector.ask_at(broker, self.address(broker)?, query).await;
        if let Err(InspectError::Client(_)) = answer {
            self.silent.lock().entry(broker).or_insert(false);
        }
        answer.ok()
    }

    fn address(&self, broker: NodeId) -> Option<&str> {
        self.brokers.iter().find(|(id, _)| *id == broker).map(|(_, address)| address.as_str())
    }

    fn retry_silent_brokers(self: &Arc<Self>) {
        for (&broker, asking) in self.silent.lock().iter_mut().filter(|(_, asking)| !**asking) {
            *asking = true;
            let this = self.clone();
            tokio::spawn(async move {
                if this.ask(broker, Query::Overview(OverviewQuery::default())).await.is_some() {
                    this.silent.lock().remove(&broker);
                } else {
                    sleep(RETRY_PAUSE).await;
                    this.silent.lock().insert(broker, false);
                }
            });
        }
    }
}

/// Describes a partition for the page. `events` are oldest first.
fn describe<'a>(evidence: Evidence, events: impl Iterator<Item = &'a Arc<Event>>) -> Partition {
    let subject = Subject::Partition { topic: evidence.report.topic.clone(), index: evidence.report.index };
    let mut cuts = BTreeMap::new();
    for event in events.filter(|event| event.subject.topic() == subject.topic()) {
        match event.change {
            Change::TopicCreated { .. } => cuts.clear(),
            Change::Truncated { broker, from, to, epoch, .. } if event.subject == subject => {
                cuts.insert(broker, Cut { from, to, epoch });
            }
            _ => {}
        }
    }
    Partition { explanation: evidence.explain(), replicas: evidence.replicas, cuts }
}
