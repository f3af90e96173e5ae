//! A client for Highwater's private API. This is for Highwater's own tools, and may change in any release.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use highwater_metadata::explain::{Evidence, Explanation, GroupExplanation, Question};
use highwater_metadata::query::what_if::{Forecast, WhatIfQuery};
use highwater_metadata::query::{
    Answer, BrokerSummary, EventPage, EventsQuery, GroupQuery, Overview, OverviewQuery, PartitionPage, PartitionQuery,
    PartitionReport, PartitionsQuery, Query, QueryError, Response,
};
use highwater_metadata::{BrokerState, NodeId};
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, Topics};
use crate::connection::{Connection, Target};
use crate::coordinator::Coordinator;
use crate::{Admin, Error, ErrorCode};

/// How long a broker holds a request for events, before the next broker gets its turn. One that is cut off from the
/// controller delays an event by no more than this.
const POLL: Duration = Duration::from_secs(1);
/// A broker may first wait for the election of a controller.
const FORECAST_PATIENCE: Duration = Duration::from_secs(10);

/// Why there is no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum InspectError {
    /// No broker answered.
    #[error(transparent)]
    Client(#[from] Error),
    /// A broker refused the query.
    #[error(transparent)]
    Query(#[from] QueryError),
}

/// A client for the private API. Its clones share their connections with each other, and with the [`Admin`] that it was
/// made from.
#[derive(Clone)]
pub struct Inspector {
    cluster: Arc<Cluster>,
    patience: Duration,
}

/// The cluster's events as they happen, each once and in order, from whichever broker is alive.
pub struct EventStream {
    inspector: Inspector,
    query: EventsQuery,
    cluster_id: Option<String>,
}

impl Inspector {
    /// Returns an inspector that gives each broker a second to answer.
    pub fn new(admin: &Admin) -> Self {
        Self { cluster: admin.cluster.clone(), patience: Duration::from_secs(1) }
    }

    /// Sets how long a replica's broker has to answer before it shows as unknown.
    #[must_use]
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Returns the events that are kept, without waiting for more.
    pub async fn events(&self, query: EventsQuery) -> Result<EventPage, InspectError> {
        match self.ask(Query::Events(EventsQuery { wait_ms: 0, ..query })).await? {
            Answer::Events(page) => Ok(page),
            _ => Err(mismatch()),
        }
    }

    /// Returns the events that come after `page`.
    pub fn follow(&self, page: &EventPage, topic: Option<String>) -> EventStream {
        let wait_ms = POLL.as_millis().try_into().unwrap_or(u32::MAX);
        let query = EventsQuery { after: page.latest, topic, wait_ms, ..EventsQuery::default() };
        EventStream { inspector: self.clone(), query, cluster_id: page.cluster_id.clone() }
    }

    /// Returns the brokers, the controller and the topics.
    pub async fn overview(&self, query: OverviewQuery) -> Result<Overview, InspectError> {
        match self.ask(Query::Overview(query)).await? {
            Answer::Overview(overview) => Ok(overview),
            _ => Err(mismatch()),
        }
    }

    /// Returns one page of a topic's partitions.
    pub async fn partitions(&self, query: PartitionsQuery) -> Result<PartitionPage, InspectError> {
        match self.ask(Query::Partitions(query)).await? {
            Answer::Partitions(page) => Ok(page),
            _ => Err(mismatch()),
        }
    }

    /// Explains a partition. If a transaction is open in it, this also asks the transaction coordinators.
    pub async fn explain(&self, topic: &str, index: i32) -> Result<Explanation, InspectError> {
        let mut evidence = self.evidence(topic, index).await?;
        while let Some(question) = evidence.next_question() {
            evidence.add_answers(self.ask_each(question).await);
        }
        Ok(evidence.explain())
    }

    /// Explains a group, from what its coordinator says.
    pub async fn explain_group(&self, group: &str) -> Result<GroupExplanation, InspectError> {
        let coordinator = &Coordinator::new(self.cluster.clone(), group);
        let json = &Query::Group(GroupQuery { group: group.to_owned() }).into_json();
        let attempt =
            || async move { call(&self.cluster.connect(&coordinator.find().await?.target()).await?, json).await };
        match self.cluster.retry("asking the group's coordinator", attempt).await?.result? {
            Answer::Group(report) => Ok(report.explain()),
            _ => Err(mismatch()),
        }
    }

    /// Says what a fault would do. A broker that reaches no active controller may be cut off, so the others are asked too.
    pub async fn what_if(&self, query: WhatIfQuery) -> Result<Forecast, InspectError> {
        let first = self.ask(Query::WhatIf(query.clone())).await.and_then(into_forecast);
        let is_in_doubt = match &first {
            Ok(forecast) => !forecast.quorum.before,
            Err(error) => matches!(error, InspectError::Query(QueryError::Unforeseeable { .. })),
        };
        if !is_in_doubt {
            return first;
        }
        let brokers = self.overview(OverviewQuery::default()).await?.brokers;
        let unfenced = brokers.iter().filter(|broker| broker.state != BrokerState::Fenced);
        let brokers = unfenced.filter_map(|broker| Some((broker.id, broker.address.as_ref()?.to_string()))).collect();
        self.what_if_at(brokers, query).await.or(first)
    }

    /// Asks these brokers, each at its `HOST:PORT`, and prefers the forecast of one that reaches an active controller.
    pub async fn what_if_at(
        &self,
        brokers: Vec<(NodeId, String)>,
        query: WhatIfQuery,
    ) -> Result<Forecast, InspectError> {
        let ask = |(id, address): (NodeId, String)| {
            let query = Query::WhatIf(query.clone());
            async move {
                let target = Target { address, broker: Some(id.0) };
                // A frozen broker is found out by a quick question.
                self.ask_within(&target, Query::Overview(OverviewQuery::default()), self.patience).await?;
                self.ask_within(&target, query, FORECAST_PATIENCE).await.and_then(into_forecast)
            }
        };
        let mut answers: FuturesUnordered<_> = brokers.into_iter().map(ask).collect();
        let mut best = Err(Error::timed_out("asking a broker", self.patience, None).into());
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(forecast) if forecast.quorum.before => return Ok(forecast),
                Ok(_) | Err(InspectError::Query(_)) if best.is_err() => best = answer,
                _ => {}
            }
        }
        best
    }

    /// Returns the broker that coordinates a group. It asks once.
    pub async fn group_coordinator(&self, group: &str) -> Result<NodeId, Error> {
        Ok(NodeId(Coordinator::new(self.cluster.clone(), group).find().await?.id))
    }

    /// Asks any broker about a partition, and then the brokers of its replicas.
    pub async fn evidence(&self, topic: &str, index: i32) -> Result<Evidence, InspectError> {
        let query = PartitionQuery { topic: topic.to_owned(), index, ..PartitionQuery::default() };
        match self.ask(Query::Partition(query)).await? {
            Answer::Partition(report) => Ok(self.complete(*report).await),
            _ => Err(mismatch()),
        }
    }

    /// Adds to one broker's report those of the other replicas' brokers. Newer metadata may name further ones.
    pub async fn complete(&self, report: PartitionReport) -> Evidence {
        let query = PartitionQuery { topic: report.topic.to_string(), index: report.index, ..Default::default() };
        let mut asked = BTreeSet::from([report.origin.broker]);
        let mut evidence = Evidence::new(report);
        loop {
            let unasked = evidence.report.brokers.iter().filter(|broker| asked.insert(broker.id));
            let brokers: Vec<_> = unasked.cloned().collect();
            if brokers.is_empty() {
                return evidence;
            }
            for report in self.ask_each(Question { brokers, query: query.clone() }).await {
                evidence.add(report);
            }
        }
    }

    /// Asks the broker at `HOST:PORT`, once.
    pub async fn ask_at(&self, broker: NodeId, address: &str, query: Query) -> Result<Answer, InspectError> {
        self.ask_within(&Target { address: address.to_owned(), broker: Some(broker.0) }, query, self.patience).await
    }

    /// Returns the reports of the brokers that answer in time.
    async fn ask_each(&self, question: Question) -> Vec<PartitionReport> {
        let asking: Vec<_> = question.brokers.iter().map(|broker| self.report_of(broker, &question.query)).collect();
        join_all(asking).await.into_iter().flatten().collect()
    }

    async fn report_of(&self, broker: &BrokerSummary, query: &PartitionQuery) -> Option<PartitionReport> {
        let target = Target { address: broker.address.as_ref()?.to_string(), broker: Some(broker.id.0) };
        // A fenced broker seldom answers, and should not slow down every query about its partitions.
        let patience = if broker.state == BrokerState::Fenced { self.patience / 4 } else { self.patience };
        match self.ask_within(&target, Query::Partition(query.clone()), patience).await {
            Ok(Answer::Partition(report)) => Some(*report),
            _ => None,
        }
    }

    fn ask(&self, query: Query) -> BoxFuture<'_, Result<Answer, InspectError>> {
        Box::pin(async move {
            let json = &query.into_json();
            let attempt = || self.cluster.ask_any(move |connection| async move { call(&connection, json).await });
            Ok(self.cluster.retry("asking a broker", attempt).await?.result?)
        })
    }

    fn ask_within<'a>(
        &'a self,
        target: &'a Target,
        query: Query,
        patience: Duration,
    ) -> BoxFuture<'a, Result<Answer, InspectError>> {
        Box::pin(async move {
            let late = |_| Error::timed_out("asking a broker", patience, None);
            let deadline = tokio::time::Instant::now() + patience;
            let connection = timeout(patience, self.cluster.shared(target)).await.map_err(late)??;
            let response = tokio::time::timeout_at(deadline, call(&connection, &query.into_json())).await;
            // Unanswered requests would pile up on the connection to a frozen broker.
            let response = response.inspect_err(|_| connection.close("it did not answer in time"));
            Ok(response.map_err(late)??.result?)
        })
    }
}

impl EventStream {
    /// Sets whether each page has a summary in place of the many partition events of one cause.
    #[must_use]
    pub fn summarize(mut self, summarize: bool) -> Self {
        self.query.summarize = summarize;
        self
    }

    /// Waits for a page that has events, or reports dropped ones. After an error it can be called again, and goes on
    /// where it was. If another cluster now answers at the same addresses, it goes on with that one's first event.
    pub async fn next(&mut self) -> Result<EventPage, InspectError> {
        loop {
            let page = self.poll().await?;
            if page.cluster_id != self.cluster_id {
                self.cluster_id = page.cluster_id;
                self.query.after = 0;
                continue;
            }
            self.query.after = self.query.after.max(page.latest);
            if !page.events.is_empty() || page.dropped > 0 {
                return Ok(page);
            }
            self.inspector.cluster.rotate();
        }
    }

    async fn poll(&self) -> Result<EventPage, InspectError> {
        let cluster = &self.inspector.cluster;
        let json = &Query::Events(self.query.clone()).into_json();
        // This also finds a live broker, and learns of the others before the last known one goes away.
        cluster.retry("following events", || cluster.refresh(Topics::NONE)).await?;
        let target = cluster.preferred().expect("a broker has just answered");
        // The broker holds the request, which must not hold up the shared connection.
        let held = async { call(&cluster.connect(&target).await?, json).await };
        match timeout(POLL + self.inspector.patience, held).await {
            Ok(Ok(response)) => match response.result? {
                Answer::Events(page) => Ok(page),
                _ => Err(mismatch()),
            },
            Ok(Err(error)) if !error.is_retriable() => Err(error.into()),
            _ => {
                sleep(cluster.config.retry_backoff).await;
                Ok(EventPage { cluster_id: self.cluster_id.clone(), events: Vec::new(), latest: 0, dropped: 0 })
            }
        }
    }
}

async fn call(connection: &Connection, json: &[u8]) -> Result<Response, Error> {
    let response = Response::from_json(&connection.call_private(json).await?).map_err(Error::protocol)?;
    match response.result {
        Err(QueryError::NotReady) => Err(Error::refused(ErrorCode::BROKER_NOT_AVAILABLE, connection.address())),
        _ => Ok(response),
    }
}

fn into_forecast(answer: Answer) -> Result<Forecast, InspectError> {
    if let Answer::WhatIf(forecast) = answer { Ok(*forecast) } else { Err(mismatch()) }
}

fn mismatch() -> InspectError {
    Error::protocol("the broker answered another query than the one that was asked").into()
}
