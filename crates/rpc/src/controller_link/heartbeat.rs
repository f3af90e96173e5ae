//! Sends broker heartbeats to one voter, and learns from the replies whether that voter is the active controller.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use highwater_metadata::{Address, NodeId, millis, protocol};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::{ActiveController, Link, LinkError, rollback};
use crate::backoff::Backoff;
use crate::channel::{self, Channel, MAX_MESSAGE_BYTES};
use crate::controller::v1::controller_client::ControllerClient;
use crate::controller::v1::{Heartbeat, Standing};
use crate::json;

/// The longest delay lets a restarted voter get heartbeats well before this broker's session could expire.
const RETRY_BACKOFF: Backoff = Backoff::gradual(Duration::from_millis(10), Duration::from_millis(250));
const FIRST_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// After this many unanswered heartbeats, a second connection is opened. The first may be dead, for example because one
/// end has a new IP address.
const UNANSWERED_HEARTBEATS: u32 = 3;

/// Runs until `ended` is cancelled.
pub(super) async fn run(link: Arc<Link>, voter: NodeId, ended: CancellationToken) {
    let task = HeartbeatTask { link, voter, ended };
    tokio::select! {
        biased;
        () = task.ended.cancelled() => {}
        () = attend(&task) => {}
    }
}

async fn attend(task: &HeartbeatTask) {
    let voter = task.voter;
    let link = &task.link;
    let reply_timeout = link.config.heartbeat_interval * UNANSWERED_HEARTBEATS;
    let mut warned = false;
    let mut term_check = JoinSet::new();
    let mut session = task.open(0).await;
    loop {
        link.contacts.on_answer(
            voter,
            session.connect_time,
            session.standing.suspicions.clone(),
            session.client.clone(),
        );
        link.config.voters.learn_from(session.standing.identity.as_ref(), session.standing.voter_set.as_ref());
        match task.check_status(&session).await {
            Ok(controller) => {
                link.set_active(voter, controller.clone());
                term_check.try_join_next();
                if let Some(outdated) =
                    controller.filter(|controller| (controller.term, voter) < link.controllers.borrow().latest)
                    && term_check.is_empty()
                {
                    term_check.spawn(rollback::check_term(link.clone(), outdated));
                }
            }
            // A later voter may have the address of one that is gone.
            Err(_) if !link.config.voters.get().voters.contains_key(&voter) => link.set_active(voter, None),
            // A registered broker ignores a misconfigured or foreign voter, because stopping would do more harm.
            Err(error) if link.epoch.initialized() => {
                link.set_active(voter, None);
                if !std::mem::replace(&mut warned, true) {
                    tracing::error!("ignoring controller {voter} at {}: {error}", session.address);
                }
            }
            Err(error) => return link.fail(error),
        }
        let next = session.number + 1;
        // The old connection stays open until the new one works, because the controller fences a broker that closes its
        // last connection.
        let replacement = async {
            sleep(reply_timeout).await;
            task.open(next).await
        };
        tokio::select! {
            biased;
            standing = session.standings.message() => match standing {
                Ok(Some(standing)) => session.standing = standing,
                Ok(None) | Err(_) => {
                    link.set_active(voter, None);
                    session = task.open(next).await;
                }
            },
            replacement = replacement => session = replacement,
        }
    }
}

struct HeartbeatTask {
    link: Arc<Link>,
    voter: NodeId,
    ended: CancellationToken,
}

struct HeartbeatStream {
    number: u64,
    address: Address,
    client: ControllerClient<Channel>,
    standings: Streaming<Standing>,
    /// The voter's latest status.
    standing: Standing,
    connect_time: Duration,
}

impl HeartbeatTask {
    /// Connects until the voter answers. The first attempt has no delay.
    async fn open(&self, number: u64) -> HeartbeatStream {
        self.link.contacts.await_answer(self.voter);
        let mut backoff = RETRY_BACKOFF;
        loop {
            // The delay counts from the start of the attempt, so that an attempt which timed out is replaced at once.
            let next = sleep(backoff.next_delay());
            match self.try_open(number).await {
                Ok(session) => return session,
                Err(error) => tracing::debug!("cannot attend controller {}: {error}", self.voter),
            }
            next.await;
        }
    }

    async fn try_open(&self, number: u64) -> Result<HeartbeatStream, Box<dyn std::error::Error + Send + Sync>> {
        let began = Instant::now();
        let address = self.link.config.voters.address(self.voter).ok_or("it is no longer a voter")?;
        let channel = channel::connect(&self.link.env.host, &address, &self.link.config.credentials).await?;
        let mut client = ControllerClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let greeting = async {
            let mut standings = client
                .attend(heartbeats(self.link.clone(), self.voter).take_until(self.ended.clone().cancelled_owned()))
                .await?
                .into_inner();
            let standing = standings.message().await?.ok_or("it hung up")?;
            Ok(HeartbeatStream { number, address, client, standings, standing, connect_time: began.elapsed() })
        };
        timeout(FIRST_REPLY_TIMEOUT, greeting).await?
    }

    /// Returns the voter if it reports that it is this cluster's active controller. The first such report stores the
    /// cluster's identity in the data directory.
    async fn check_status(&self, session: &HeartbeatStream) -> Result<Option<ActiveController>, LinkError> {
        let Standing { identity: Some(identity), term, active: true, voter, .. } = &session.standing else {
            return Ok(None);
        };
        if NodeId(*voter) != self.voter {
            return Err(LinkError::OtherVoter {
                address: session.address.clone(),
                found: NodeId(*voter),
                wanted: self.voter,
            });
        }
        let saved = identity.save_to(&self.link.env, &self.link.config.directory).await;
        saved.map_err(|error| LinkError::Directory(error.into()))?;
        Ok(Some(ActiveController {
            voter: self.voter,
            term: *term,
            session: session.number,
            client: session.client.clone(),
        }))
    }
}

fn heartbeats(link: Arc<Link>, voter: NodeId) -> impl Stream<Item = Heartbeat> {
    let mut applied = link.applied.subscribe();
    applied.mark_changed();
    stream::unfold((link, applied), move |(link, mut applied)| async move {
        let _ =
            link.env.stopped.run_until_cancelled(timeout(link.config.heartbeat_interval, applied.changed())).await?;
        let protocol::RegistrationRequest { id, incarnation, feature_level, .. } = link.config.registration;
        let position = *applied.borrow_and_update();
        let heartbeat = json::encode(&protocol::Heartbeat {
            id,
            incarnation,
            applied: position,
            feature_level,
            silent_voters: link.contacts.silent_voters(link.config.heartbeat_interval),
            connect_ms: millis(link.contacts.connect_time(voter)),
            health: link.health.get().and_then(|report| report()),
        });
        link.contacts.await_answer(voter);
        Some((Heartbeat { identity: link.identity(), heartbeat }, (link, applied)))
    })
}
