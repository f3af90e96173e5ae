//! The admin client, which describes and changes brokers, topics, settings, groups, transactions, replicas, users and
//! ACLs.

mod acls;
mod features;
mod group_lag;
mod groups;
#[cfg(feature = "inspect")]
mod moves;
mod quorum;
mod quotas;
mod record_ends;
mod replicas;
mod settings;
mod topics;
mod transactions;
mod users;

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, DescribeClusterRequest};
use parking_lot::Mutex;

pub use acls::{Acl, AclFilter, Operation, Permission, ResourceKind, ResourcePattern};
pub use features::{Feature, Features};
pub use group_lag::GroupOffset;
pub use groups::{GroupDescription, GroupListing, GroupMember};
pub use quorum::{QuorumDescription, Voter};
pub use quotas::{QuotaEntity, QuotaName, Quotas};
#[doc(hidden)]
pub use record_ends::RecordEnds;
pub use replicas::{Election, Reassignment};
pub use settings::{Resource, Setting, SettingChange, SettingSource, SettingSynonym};
pub use topics::NewTopic;
pub use transactions::{ProducerDescription, TransactionDescription, TransactionListing};
pub use users::User;

use crate::cluster::{Cluster, Topics};
use crate::config::{CommonConfig, common_builder_methods, wire_milliseconds};
use crate::connection::{AnyRequest, Call, Connection, RawResponse, Target};
use crate::error::{Error, ErrorCode, check};
use crate::metadata::Broker;
use crate::property::{ConfigError, Property};

/// The admin client. It connects on first use, and its clones share their connections.
///
/// Each call retries through leader and controller changes for at most [`AdminBuilder::api_timeout`]. If no bootstrap
/// server has ever answered, it fails at once instead.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// use highwater_client::admin::{Admin, NewTopic};
///
/// let admin = Admin::builder("localhost:9092").build()?;
/// admin.create_topic(&NewTopic::new("orders").partitions(6).replication_factor(3)).await?;
/// println!("{:?}", admin.describe_topic("orders").await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Admin {
    pub(crate) cluster: Arc<Cluster>,
    record_ends: RecordEnds,
}

/// The settings of an [`Admin`].
#[derive(Clone, Debug)]
#[must_use]
pub struct AdminBuilder {
    common: CommonConfig,
}

/// The cluster and its live brokers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterDescription {
    /// The cluster's id, unless the broker is too old to say.
    pub id: Option<String>,
    /// The live brokers, in order of id.
    pub brokers: Vec<Broker>,
}

/// The versions of one API that a broker serves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApiVersions {
    /// The API's number on the wire.
    pub key: i16,
    /// Kafka's name for it, if this client knows it.
    pub name: Option<String>,
    /// The versions.
    pub versions: RangeInclusive<i16>,
}

impl AdminBuilder {
    common_builder_methods!();

    /// `default.api.timeout.ms`: the time allowed for one call, retries included. The default is 60 s.
    pub fn api_timeout(mut self, timeout: Duration) -> Self {
        self.common.api_timeout = timeout;
        self
    }

    /// Sets a property by Kafka's name for it.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self, ConfigError> {
        self.common.set(Property { name, value })?;
        Ok(self)
    }

    /// Uses a node's own TLS and SASL credentials. This is for Highwater's own tools, and may change in any release.
    #[cfg(feature = "inspect")]
    #[doc(hidden)]
    pub fn credentials(mut self, credentials: highwater_security::Credentials) -> Self {
        self.common.credentials = Some(credentials);
        self
    }

    /// Checks the settings and makes the client.
    pub fn build(self) -> Result<Admin, ConfigError> {
        Ok(Admin { cluster: Cluster::new(self.common)?, record_ends: RecordEnds::default() })
    }
}

impl Admin {
    /// Starts from `bootstrap.servers`: one or more `HOST:PORT`, separated by commas.
    pub fn builder(bootstrap_servers: impl Into<String>) -> AdminBuilder {
        AdminBuilder { common: CommonConfig::new(bootstrap_servers.into()) }
    }

    /// Lists the live brokers.
    pub async fn describe_cluster(&self) -> Result<ClusterDescription, Error> {
        self.cluster.retry("describing the cluster", || self.live_brokers()).await
    }

    /// Metadata may still list a broker that has just died, so it serves only where DescribeCluster does not.
    async fn live_brokers(&self) -> Result<ClusterDescription, Error> {
        let metadata = self.cluster.refresh(Topics::NONE).await?;
        let ask = |connection: Arc<Connection>| async move {
            if connection.version::<DescribeClusterRequest>().is_err() {
                return Ok(None);
            }
            let response = connection.call(&DescribeClusterRequest::default()).await?;
            check(response.error_code, connection.address())?;
            Ok(Some(response.brokers))
        };
        let live = self.cluster.ask_any(ask).await?;
        let is_live =
            |broker: &&Broker| live.as_ref().is_none_or(|live| live.iter().any(|it| it.broker_id == broker.id));
        Ok(ClusterDescription {
            id: metadata.cluster_id.clone(),
            brokers: metadata.brokers.values().filter(is_live).cloned().collect(),
        })
    }

    /// Checks, without retries, that a broker answers at the address that it advertises.
    pub async fn ping(&self, broker: &Broker) -> Result<(), Error> {
        self.api_versions(broker).await.map(drop)
    }

    /// Asks a broker, without retries and at the address that it advertises, which APIs it serves.
    pub async fn api_versions(&self, broker: &Broker) -> Result<Vec<ApiVersions>, Error> {
        let connection = self.cluster.shared(&broker.target()).await?;
        let response = connection.call_waiting(&ApiVersionsRequest::default(), 0, Duration::ZERO).await?;
        let apis = response.api_keys.iter().map(|api| ApiVersions {
            key: api.api_key,
            name: ApiKey::try_from(api.api_key).ok().map(|key| format!("{key:?}")),
            versions: api.min_version..=api.max_version,
        });
        Ok(apis.collect())
    }

    /// Sends a request that the controller handles, and reads the response with `read`.
    ///
    /// The request goes to the broker that answered last, which forwards it. Only a ZooKeeper-based cluster requires
    /// the controller that the metadata names.
    async fn ask_controller<R: Call, T: Send>(
        &self,
        doing: &'static str,
        request: &R,
        read: impl Fn(R::Response) -> Result<T, Error> + Send + Sync,
    ) -> Result<T, Error> {
        self.ask_controller_each(doing, std::slice::from_ref(request), |responses| read(only(responses, doing)?)).await
    }

    /// Like [`Self::ask_controller`], for requests that go one after another on one connection.
    async fn ask_controller_each<R: Call, T: Send>(
        &self,
        doing: &'static str,
        requests: &[R],
        read: impl Fn(Vec<R::Response>) -> Result<T, Error> + Send + Sync,
    ) -> Result<T, Error> {
        let requests: Vec<_> = requests.iter().map(|request| request as &dyn AnyRequest).collect();
        let answer = Mutex::new(None);
        let read = |responses: Vec<RawResponse>| {
            let responses = responses.into_iter().map(RawResponse::decode::<R>).collect::<Result<_, _>>()?;
            *answer.lock() = Some(read(responses)?);
            Ok(())
        };
        self.ask_controller_raw(doing, &requests, &read).await?;
        Ok(answer.into_inner().expect("a successful read leaves its answer"))
    }

    /// Sends the requests again until `read` accepts their responses, or fails for good.
    fn ask_controller_raw<'a>(
        &'a self,
        doing: &'static str,
        requests: &'a [&'a dyn AnyRequest],
        read: &'a (dyn Fn(Vec<RawResponse>) -> Result<(), Error> + Sync),
    ) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            // The controller may be slow, so this uses its own connection instead of blocking the shared one.
            let ask = |target: Target| async move {
                let connection = self.cluster.connect(&target).await?;
                let mut responses = Vec::new();
                for request in requests {
                    responses.push(connection.call_raw(*request, Duration::ZERO).await?);
                }
                Ok(responses)
            };
            let attempt = || async {
                let metadata = self.cluster.refresh(Topics::NONE).await?;
                let target = self.cluster.preferred().expect("a broker has just answered");
                let result = read(ask(target).await?);
                match (result, metadata.controller) {
                    (Err(error), Some(controller)) if error.code() == Some(ErrorCode::NOT_CONTROLLER) => {
                        read(ask(metadata.target(controller)?).await?)
                    }
                    (result, _) => result,
                }
            };
            self.cluster.retry(doing, attempt).await
        })
    }

    /// Returns the `timeout_ms` for a request. It is short enough that the controller's error arrives before our own
    /// timeouts.
    fn controller_timeout(&self) -> i32 {
        let config = &self.cluster.config;
        wire_milliseconds(config.request_timeout.min(config.api_timeout).mul_f32(0.9))
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Admin").field("bootstrap", &self.cluster.config.bootstrap).finish_non_exhaustive()
    }
}

/// Returns the single result of a request about one resource.
fn only<T>(results: Vec<T>, subject: impl fmt::Display) -> Result<T, Error> {
    results.into_iter().next().ok_or_else(|| Error::left_out(subject))
}
