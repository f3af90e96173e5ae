//! A client's access to the cluster: shared connections, requests that any broker can answer, and metadata.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use highwater_security::Credentials;
use kafka_protocol::messages::MetadataRequest;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::config::CommonConfig;
use crate::connection::{Call, Connection, Target};
use crate::error::{Error, ErrorCode};
use crate::metadata::{LeaderHints, Metadata};
use crate::partition::topic_name;
use crate::property::ConfigError;

/// When a response is this late, the client refreshes its metadata to check that it is waiting on the right broker.
pub(crate) const SLOW_RESPONSE: Duration = Duration::from_millis(200);
/// The time that one broker has to answer before the request also goes to the next.
const HEDGE_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Cluster {
    pub config: CommonConfig,
    bootstrap: Vec<String>,
    credentials: Credentials,
    metadata: watch::Sender<Arc<Metadata>>,
    pool: Mutex<Pool>,
}

#[derive(Default)]
struct Pool {
    /// The connections for requests that are answered at once. A request that the broker may hold would delay those
    /// behind it.
    connections: HashMap<String, Arc<Connection>>,
    /// The broker that is asked first, so that successive responses come from one view of the cluster.
    preferred: Option<Target>,
    ever_reached: HashSet<String>,
}

/// Which topics to ask about.
#[derive(Clone, Copy)]
pub(crate) enum Topics<'a> {
    All,
    Named { names: &'a [Arc<str>], create: bool },
}

impl<'a> Topics<'a> {
    pub const NONE: Self = Self::existing(&[]);

    pub const fn existing(names: &'a [Arc<str>]) -> Self {
        Self::Named { names, create: false }
    }
}

impl Cluster {
    pub fn new(config: CommonConfig) -> Result<Arc<Self>, ConfigError> {
        let bootstrap = config.validate()?;
        let credentials = config.credentials.clone().map_or_else(|| config.security.credentials(), Ok)?;
        Ok(Arc::new(Self {
            config,
            bootstrap,
            credentials,
            metadata: watch::Sender::default(),
            pool: Mutex::default(),
        }))
    }

    pub fn metadata(&self) -> Arc<Metadata> {
        self.metadata.borrow().clone()
    }

    /// Subscribes to the metadata. The value changes after every refresh, whether it succeeded or not.
    pub fn watch(&self) -> watch::Receiver<Arc<Metadata>> {
        self.metadata.subscribe()
    }

    /// Applies the leader hints from an error response, which saves a Metadata request.
    pub fn apply_hints(&self, hints: LeaderHints) {
        if !hints.leaders.is_empty() {
            self.metadata.send_modify(|metadata| Arc::make_mut(metadata).apply_hints(hints));
        }
    }

    /// Opens a new connection that is not shared.
    pub fn connect<'a>(&'a self, target: &'a Target) -> BoxFuture<'a, Result<Connection, Error>> {
        Box::pin(async move {
            let connection = Connection::open(target, &self.config, &self.credentials).await?;
            self.pool.lock().ever_reached.insert(target.address.clone());
            Ok(connection)
        })
    }

    /// Returns the shared connection to an address.
    pub async fn shared(&self, target: &Target) -> Result<Arc<Connection>, Error> {
        let pooled = self.pool.lock().connections.get(&target.address).filter(|each| each.is_open()).cloned();
        if let Some(connection) = pooled {
            return Ok(connection);
        }
        let connection = Arc::new(self.connect(target).await?);
        let mut pool = self.pool.lock();
        pool.connections.retain(|_, each| each.is_open());
        Ok(pool.connections.entry(target.address.clone()).or_insert(connection).clone())
    }

    /// Closes the shared connections, and wakes those who wait for metadata that will no longer come.
    pub fn disconnect(&self) {
        self.pool.lock().connections.clear();
        self.metadata.send_modify(|_| {});
    }

    pub async fn call<R: Call>(&self, target: &Target, request: &R) -> Result<R::Response, Error> {
        self.shared(target).await?.call(request).await
    }

    /// Sends a read-only request to one broker after another until one answers, without waiting for a slow one.
    pub async fn ask_any<T, F>(&self, ask: impl Fn(Arc<Connection>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let ask = &ask;
        let attempt = |target: Target| async move {
            let result = async { ask(self.shared(&target).await?).await }.await;
            (target, result)
        };
        let mut untried = self.candidates().into_iter();
        let mut running = FuturesUnordered::new();
        let mut asked = Vec::new();
        let mut failure = None;
        loop {
            if let Some(target) = untried.next() {
                asked.push(target.address.clone());
                running.push(attempt(target));
            }
            let finished = tokio::select! {
                finished = running.next() => finished,
                () = sleep(HEDGE_DELAY), if untried.len() > 0 => continue,
            };
            match finished {
                Some((target, Ok(answer))) => {
                    let mut pool = self.pool.lock();
                    // Unanswered requests would pile up on the connection to a frozen broker.
                    for slow in asked.iter().take_while(|address| **address != target.address) {
                        pool.connections.remove(slow);
                    }
                    pool.preferred = Some(target);
                    return Ok(answer);
                }
                // An error from a broker is more informative than a failure to connect.
                Some((_, Err(error))) if matches!(failure, None | Some(Error::Unreachable { .. })) => {
                    failure = Some(error)
                }
                Some(_) => {}
                None => return Err(failure.expect("there is at least one bootstrap server")),
            }
        }
    }

    /// Returns the broker that answered last.
    pub fn preferred(&self) -> Option<Target> {
        self.pool.lock().preferred.clone()
    }

    /// Switches to another broker, in case the current one is isolated and its metadata is stale. A client that has no
    /// metadata yet switches to another bootstrap server.
    pub fn rotate(&self) {
        let mut targets: Vec<_> = self.metadata().brokers.values().map(|broker| broker.target()).collect();
        if targets.is_empty() {
            targets.extend(self.bootstrap_targets());
        }
        let mut pool = self.pool.lock();
        let last = pool.preferred.as_ref().map(|target| &target.address);
        let following = targets.iter().skip_while(|target| Some(&target.address) != last).nth(1);
        pool.preferred = following.or(targets.first()).cloned();
    }

    pub fn refresh<'a>(&'a self, topics: Topics<'a>) -> BoxFuture<'a, Result<Arc<Metadata>, Error>> {
        Box::pin(async move {
            let response = self
                .ask_any(|connection| async move {
                    let version = connection.version::<MetadataRequest>()?;
                    let response = connection.call(&metadata_request(topics, version)).await?;
                    if response.brokers.is_empty() {
                        return Err(Error::refused(ErrorCode::BROKER_NOT_AVAILABLE, connection.address()));
                    }
                    Ok(response)
                })
                .await
                .inspect_err(|error| {
                    self.metadata.send_modify(|metadata| Arc::make_mut(metadata).failure = Some(error.clone()));
                })?;
            let mut merged = Arc::default();
            self.metadata.send_modify(|metadata| {
                Arc::make_mut(metadata).merge(&response, matches!(topics, Topics::All));
                merged = metadata.clone();
            });
            Ok(merged)
        })
    }

    /// Retries `attempt` while its error is retriable, for at most `default.api.timeout.ms`.
    ///
    /// An address that this client has never reached is more likely wrong than down, and gets less time.
    pub async fn retry<T, F>(&self, doing: &'static str, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.retry_within(self.config.api_timeout, doing, attempt).await
    }

    /// Like [`Self::retry`], for at most `limit`.
    pub async fn retry_within<T, F>(
        &self,
        limit: Duration,
        doing: &'static str,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let start = Instant::now();
        let mut last = None;
        let attempts = async {
            loop {
                match attempt().await {
                    Err(error) if self.is_worth_retrying(&error, start.elapsed()) => last = Some(error),
                    result => return result,
                }
                sleep(self.config.retry_backoff).await;
                self.rotate();
            }
        };
        let result = timeout(limit, attempts).await;
        result.unwrap_or_else(|_| Err(Error::timed_out(doing, limit, last)))
    }

    pub fn is_worth_retrying(&self, error: &Error, elapsed: Duration) -> bool {
        match error {
            Error::Unreachable { address, broker, .. } if !self.pool.lock().ever_reached.contains(address) => {
                (broker.is_some() || self.preferred().is_some()) && elapsed < self.config.connect_timeout
            }
            error => error.is_retriable() && error.code() != Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        }
    }

    /// Returns the brokers to try in order: the preferred one, the brokers after it, and then the bootstrap servers.
    fn candidates(&self) -> Vec<Target> {
        let preferred = self.preferred();
        let mut brokers: Vec<_> = self.metadata().brokers.values().map(|broker| broker.target()).collect();
        let place = brokers.iter().position(|broker| Some(broker) == preferred.as_ref());
        brokers.rotate_left(place.unwrap_or(0));
        let bootstrap = self.bootstrap_targets();
        let mut seen = HashSet::new();
        preferred.into_iter().chain(brokers).chain(bootstrap).filter(|each| seen.insert(each.address.clone())).collect()
    }

    fn bootstrap_targets(&self) -> impl Iterator<Item = Target> {
        self.bootstrap.iter().map(|address| Target { address: address.clone(), broker: None })
    }
}

fn metadata_request(topics: Topics<'_>, version: i16) -> MetadataRequest {
    let (names, create) = match topics {
        // Version 0 has no null list: there, an empty one means every topic.
        Topics::All => ((version == 0).then(Vec::new), false),
        Topics::Named { names, create } => {
            let named = |name: &Arc<str>| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
            (Some(names.iter().map(named).collect()), create)
        }
    };
    // Before version 4 the broker alone decides whether to create topics.
    MetadataRequest::default().with_topics(names).with_allow_auto_topic_creation(create || version < 4)
}
