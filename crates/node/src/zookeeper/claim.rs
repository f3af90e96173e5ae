//! A broker's claim, in a real ZooKeeper, to be the only one.
//!
//! Each broker first writes a node of its own and then lists all of them, so of any two at least one sees the other.
//! The nodes are persistent: brokers that never run at the same time must not become separate clusters either.

use std::path::PathBuf;
use std::time::Duration;
use std::{io, mem};

use highwater_env::Env;
use highwater_env::directory::DataDirectory;
use highwater_metadata::Address;
use tokio::time::{Instant, sleep};

use super::error::{ZooKeeperError, advice};
use super::probe::{Server, probe};
use super::session::Session;
use crate::Config;
use crate::config::Connect;

const FOLDER: &str = "highwater-brokers";
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A new broker waits this long for the claims of others, so that none of those that start together stores anything.
const SETTLE_TIME: Duration = Duration::from_secs(3);
/// This outlasts the session of a Kafka broker that was killed.
const KAFKA_SESSION: Duration = Duration::from_secs(30);
/// How long a new broker tries a ZooKeeper that does not take its claim.
const REFUSAL_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Claim {
    env: Env,
    connect: Connect,
    /// The name of this broker's node: its id, and that of its storage.
    name: String,
    directory: PathBuf,
    advice: String,
    session: Option<Session>,
    may_warn: bool,
}

/// What one look at the address shows.
enum Finding {
    Alone,
    /// No ZooKeeper answers.
    Unknown,
    /// A ZooKeeper answers, and does not take the claim.
    Refused(String),
    /// Another broker has made a claim.
    Rival(String),
    /// A broker of Apache Kafka is registered.
    Kafka(String),
    StandIn(Address),
}

impl Finding {
    /// Returns why a ZooKeeper may be hiding other brokers. Silence does not dispel an earlier doubt.
    fn doubt(&self, earlier: Option<String>) -> Option<String> {
        match self {
            Self::Refused(cause) => Some(cause.clone()),
            Self::Unknown => earlier,
            _ => None,
        }
    }
}

impl Claim {
    /// Makes the claim if it can, and fails if another broker has made one. `is_new` says that the broker has not been
    /// its own controller yet. Such a broker also fails if a ZooKeeper is there and does not take the claim.
    pub async fn make(
        env: &Env,
        config: &Config,
        connect: Connect,
        directory: &DataDirectory,
        is_new: bool,
    ) -> Result<Self, ZooKeeperError> {
        let mut claim = Self {
            env: env.clone(),
            connect,
            name: format!("{}@{}", directory.node_id(), directory.storage_id()),
            directory: directory.path().to_owned(),
            advice: advice(config),
            session: None,
            may_warn: true,
        };
        let started = Instant::now();
        let uses_tls = claim.connect.protection == Some(Connect::TLS);
        let mut doubt = uses_tls.then(|| format!("it does not speak TLS to ZooKeeper, as {} asks", Connect::TLS));
        loop {
            let finding = claim.check().await;
            doubt = finding.doubt(doubt).filter(|_| is_new);
            let is_settled = !is_new || started.elapsed() >= SETTLE_TIME;
            let may_pass = matches!(finding, Finding::Kafka(_)) && started.elapsed() < KAFKA_SESSION;
            match (claim.error(&finding), claim.connect.needs_peers) {
                (Some(_), None) if may_pass => {}
                (Some(error), _) => return Err(error),
                (None, Some(setting)) => return Err(claim.several(format!("its {setting} asks for more than one"))),
                (None, None) if doubt.is_some() => {
                    if let Some(cause) = doubt.take_if(|_| started.elapsed() >= REFUSAL_WAIT) {
                        return Err(ZooKeeperError::Unchecked { cause, advice: claim.advice });
                    }
                }
                (None, None) if is_settled || matches!(finding, Finding::Unknown) => return Ok(claim),
                (None, None) => {}
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Waits until this broker turns out not to be the only one. If it has no claim yet, it makes one as soon as it
    /// can.
    pub async fn lost(mut self) -> ZooKeeperError {
        loop {
            sleep(CHECK_INTERVAL).await;
            let finding = self.check().await;
            if let Some(error) = self.error(&finding) {
                return error;
            }
        }
    }

    async fn check(&mut self) -> Finding {
        if let Some(mut session) = self.session.take()
            && let Ok(finding) = self.read(&mut session).await
        {
            self.session = Some(session);
            return finding;
        }
        let mut finding = Finding::Unknown;
        for (server, address) in probe(&self.env, &self.connect.servers).await {
            match server {
                Server::StandIn => return Finding::StandIn(address),
                Server::LoneBroker => return Finding::Rival(format!("another one answers at {address}")),
                Server::ZooKeeper => match self.write(&address).await {
                    Ok(finding) => return finding,
                    Err(error) => {
                        let cause =
                            format!("ZooKeeper at {address} cannot show whether there are other brokers: {error}");
                        if mem::take(&mut self.may_warn) {
                            tracing::warn!("{cause}");
                        }
                        finding = Finding::Refused(cause);
                    }
                },
                Server::NotServing | Server::Refusing => {}
            }
        }
        finding
    }

    /// Opens a session and writes the claim. It takes the place of one with the same broker id, whose storage is gone.
    /// If that broker is in fact still running, it stops when it finds its claim replaced.
    async fn write(&mut self, address: &Address) -> io::Result<Finding> {
        let mut session = Session::open(&self.env, address).await?;
        let folder = self.folder();
        let path = format!("{folder}/{}", self.name);
        for end in path.match_indices('/').skip(1).map(|(at, _)| at).chain([path.len()]) {
            session.create(&path[..end]).await?;
        }
        for name in session.children(&folder).await? {
            if name != self.name && broker_id(&name) == broker_id(&self.name) {
                session.delete(&format!("{folder}/{name}")).await?;
            }
        }
        let finding = self.read(&mut session).await?;
        self.session = Some(session);
        Ok(finding)
    }

    async fn read(&self, session: &mut Session) -> io::Result<Finding> {
        let folder = self.folder();
        let claims = session.children(&folder).await?;
        let kafka = session.children(&format!("{}/brokers/ids", self.connect.chroot)).await?;
        if let Some(other) = claims.iter().find(|name| **name != self.name) {
            let id = broker_id(other).escape_debug();
            return Ok(Finding::Rival(format!(
                "a broker with the id {id} has left its mark under {folder} in ZooKeeper"
            )));
        }
        match kafka.first() {
            Some(id) => Ok(Finding::Kafka(id.escape_debug().to_string())),
            None if claims.is_empty() => Err(io::Error::other("the claim has been deleted")),
            None => Ok(Finding::Alone),
        }
    }

    fn folder(&self) -> String {
        format!("{}/{FOLDER}", self.connect.chroot)
    }

    fn error(&self, finding: &Finding) -> Option<ZooKeeperError> {
        match finding {
            Finding::Alone | Finding::Unknown | Finding::Refused(_) => None,
            Finding::Rival(evidence) => Some(self.several(evidence.clone())),
            Finding::Kafka(id) => Some(self.several(format!("Apache Kafka is registered in ZooKeeper as broker {id}"))),
            Finding::StandIn(address) => {
                Some(ZooKeeperError::WasAlone { address: address.clone(), directory: self.directory.clone() })
            }
        }
    }

    fn several(&self, evidence: String) -> ZooKeeperError {
        ZooKeeperError::SeveralBrokers { evidence, advice: self.advice.clone() }
    }
}

fn broker_id(claim: &str) -> &str {
    claim.split_once('@').map_or(claim, |(id, _)| id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_claim_that_holds_dispels_a_refusal() {
        let refused = Finding::Refused("no login".to_owned()).doubt(None);
        assert_eq!(Finding::Unknown.doubt(refused.clone()).as_deref(), Some("no login"));
        assert_eq!(Finding::Alone.doubt(refused), None);
        assert_eq!(Finding::Unknown.doubt(None), None);
    }
}
