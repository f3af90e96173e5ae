//! The heartbeat stream to one voter, and what that voter says of itself in return.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use highwater_metadata::{Address, NodeId, protocol};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::Streaming;

use super::{Claim, Link, LinkError, continuity};
use crate::channel::{self, Channel, MAX_MESSAGE_BYTES};
use crate::controller::v1::controller_client::ControllerClient;
use crate::controller::v1::{Heartbeat, Standing};
use crate::json;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// A voter that comes back is attended within this time, well before it could miss this broker.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many unanswered heartbeats, the connection may lead nowhere: one end has a new IP address, perhaps.
const UNANSWERED_HEARTBEATS: u32 = 3;

pub(super) async fn run(link: Arc<Link>, voter: NodeId, address: Address) {
    let attendance = Attendance { link, voter, address };
    let link = &attendance.link;
    let patience = link.config.heartbeat_interval * UNANSWERED_HEARTBEATS;
    let mut warned = false;
    let mut term_check = JoinSet::new();
    let mut session = attendance.open(0).await;
    loop {
        match attendance.judge(&session).await {
            Ok(claim) => {
                link.set_claim(voter, claim.clone());
                term_check.try_join_next();
                if let Some(outdated) = claim.filter(|claim| (claim.term, voter) < link.claims.borrow().latest)
                    && term_check.is_empty()
                {
                    term_check.spawn(continuity::check_term(link.clone(), outdated));
                }
            }
            // A broker that is serving has more to lose by stopping than by ignoring strangers.
            Err(error) if link.epoch.initialized() => {
                link.set_claim(voter, None);
                if !std::mem::replace(&mut warned, true) {
                    tracing::error!("ignoring controller {voter} at {}: {error}", attendance.address);
                }
            }
            Err(error) => return link.fail(error),
        }
        let next = session.number + 1;
        // The old connection stays open until the new one works, since closing it would announce this broker's death.
        let replacement = async {
            sleep(patience).await;
            attendance.open(next).await
        };
        tokio::select! {
            biased;
            standing = session.standings.message() => match standing {
                Ok(Some(standing)) => session.standing = standing,
                Ok(None) | Err(_) => {
                    link.set_claim(voter, None);
                    session = attendance.open(next).await;
                }
            },
            replacement = replacement => session = replacement,
        }
    }
}

struct Attendance {
    link: Arc<Link>,
    voter: NodeId,
    address: Address,
}

struct Session {
    number: u64,
    client: ControllerClient<Channel>,
    standings: Streaming<Standing>,
    /// The latest of them.
    standing: Standing,
}

impl Attendance {
    /// Dials until the voter answers, the first time without delay.
    async fn open(&self, number: u64) -> Session {
        let mut pause = FIRST_PAUSE;
        loop {
            // From the start of the attempt, so that one which timed out and was closed has a successor at once.
            let next = sleep(pause);
            match self.try_open(number).await {
                Ok(session) => return session,
                Err(error) => tracing::debug!("cannot attend controller {}: {error}", self.voter),
            }
            next.await;
            pause = (pause * 5 / 4).min(LONGEST_PAUSE);
        }
    }

    async fn try_open(&self, number: u64) -> Result<Session, Box<dyn std::error::Error + Send + Sync>> {
        let channel = channel::connect(&self.address, &self.link.config.credentials).await?;
        let mut client = ControllerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let greeting = async {
            let mut standings = client.attend(heartbeats(self.link.clone())).await?.into_inner();
            let standing = standings.message().await?.ok_or("it hung up")?;
            Ok(Session { number, client, standings, standing })
        };
        timeout(GREETING_TIMEOUT, greeting).await?
    }

    /// The voter's claim to be this cluster's active controller. The first such claim stamps the directory.
    async fn judge(&self, session: &Session) -> Result<Option<Claim>, LinkError> {
        let Standing { identity: Some(identity), term, active: true, voter } = &session.standing else {
            return Ok(None);
        };
        if NodeId(*voter) != self.voter {
            return Err(LinkError::OtherVoter {
                address: self.address.clone(),
                found: NodeId(*voter),
                wanted: self.voter,
            });
        }
        identity.stamp(&self.link.config.directory).await.map_err(|error| LinkError::Directory(error.into()))?;
        Ok(Some(Claim { voter: self.voter, term: *term, session: session.number, client: session.client.clone() }))
    }
}

fn heartbeats(link: Arc<Link>) -> impl Stream<Item = Heartbeat> {
    let mut applied = link.applied.subscribe();
    applied.mark_changed();
    stream::unfold((link, applied), |(link, mut applied)| async move {
        let _ = link.closed.run_until_cancelled(timeout(link.config.heartbeat_interval, applied.changed())).await?;
        let protocol::Registration { id, incarnation, feature_level, .. } = link.config.registration;
        let heartbeat = json::encode(&protocol::Heartbeat {
            id,
            incarnation,
            applied: *applied.borrow_and_update(),
            feature_level,
        });
        Some((Heartbeat { identity: link.identity(), heartbeat }, (link, applied)))
    })
}
