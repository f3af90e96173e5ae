//! What a controller does while it is not a voter, or cannot tell whether it still is one.
//!
//! An observer gets no log. It only keeps asking who the voters are, so that it can tell brokers that know only its
//! address, and so that the active controller can list it.

use std::time::Duration;

use bytes::Bytes;
use highwater_metadata::display::List;
use highwater_metadata::protocol::{QuorumMember, Reply, Request, RequestErrorKind, VoterChange};
use highwater_metadata::settings::keys;
use highwater_metadata::{Address, Json, NodeId, StorageId};
use highwater_rpc::controller::v1::controller_client::ControllerClient;
use highwater_rpc::controller::v1::describe_voters_request::Observer;
use highwater_rpc::controller::v1::{DecideRequest, DescribeVotersRequest, Identity};
use highwater_rpc::{channel, json};
use tokio::time::{sleep, timeout};

use crate::context::Context;
use crate::heartbeats::ago;

const ASK_INTERVAL: Duration = Duration::from_secs(1);
/// An observer that has not asked for this long is no longer listed.
const LISTED_FOR: Duration = Duration::from_secs(10);
const MOST_LISTED: usize = 64;
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Runs for as long as the controller does.
pub(crate) async fn run(context: &Context) {
    tokio::join!(ask_for_voters(context), log_changes(context), join_automatically(context));
}

/// Notes that an observer has asked this controller.
pub(crate) fn note(context: &Context, observer: &Observer) {
    if observer.identity != Some(Identity::of(&context.directory)) {
        return;
    }
    let now = context.env.clock.now();
    let mut observers = context.observers.lock();
    observers.retain(|_, (_, asked)| now - *asked < LISTED_FOR);
    if observers.len() < MOST_LISTED {
        let storage = StorageId::from_slice(&observer.storage_id);
        observers.insert(NodeId(observer.id), (storage, now));
    }
}

pub(crate) fn list(context: &Context) -> Vec<QuorumMember> {
    let now = context.env.clock.now();
    let observers = context.observers.lock();
    let recent = observers.iter().filter(|(_, (_, asked))| now - *asked < LISTED_FOR);
    let members = recent.map(|(&id, &(storage, asked))| QuorumMember {
        id,
        position: None,
        last_heard: Some(ago(&context.env, now - asked)),
        storage,
        address: None,
    });
    members.collect()
}

/// A voter without a leader asks too, because it may have been removed while it was down or cut off.
async fn ask_for_voters(context: &Context) {
    let mut status = context.status.subscribe();
    loop {
        _ = status.wait_for(|status| !status.ready).await;
        sleep(ASK_INTERVAL).await;
        if !status.borrow().ready {
            announce(context).await;
        }
    }
}

async fn announce(context: &Context) {
    let observer = context.is_observer().then(|| Observer {
        identity: Some(Identity::of(&context.directory)),
        id: context.id.0,
        storage_id: Bytes::copy_from_slice(context.directory.storage_id().0.as_bytes()),
    });
    context.voters.refresh(&context.env, &context.credentials, &DescribeVotersRequest { observer }).await;
}

async fn log_changes(context: &Context) {
    let id = context.id;
    let mut sets = context.voters.subscribe();
    let mut was_observer = false;
    let mut should_warn = context.voters.config.voters.keys().eq([&id]);
    loop {
        let voters = Vec::from_iter(sets.borrow_and_update().voters.keys().copied());
        if voters != [id] && std::mem::take(&mut should_warn) {
            tracing::warn!(
                "this node's configuration names no controller but itself, and the voters are now {}; name them in it, \
                 or with an empty disk this node may form a new cluster",
                List(&voters)
            );
        }
        let is_observer = context.is_observer();
        match (std::mem::replace(&mut was_observer, is_observer), is_observer) {
            (false, true) => tracing::info!(
                "this controller is an observer, and the voters are {}; `highwater controller add` makes it a voter",
                List(&voters)
            ),
            (true, false) => tracing::info!("this controller is now a voter"),
            _ => {}
        }
        _ = sets.changed().await;
    }
}

/// With `controller.quorum.auto.join.enable`, asks to be added. A controller that is removed while it runs stays out.
async fn join_automatically(context: &Context) {
    let is_enabled = context.settings.get(keys::CONTROLLER_QUORUM_AUTO_JOIN_ENABLE);
    let Some(address) = context.voters.config.advertised.clone().filter(|_| is_enabled) else { return };
    let change = VoterChange::Add { id: context.id, address, storage: Some(context.directory.storage_id()) };
    let request = json::encode(&Request::ChangeVoters(change));
    let mut logged = None;
    while context.is_observer() || !context.status.borrow().ready {
        let set = context.voters.get();
        for address in set.voters.keys().filter(|_| context.is_observer()).filter_map(|id| context.voters.address(*id))
        {
            match timeout(JOIN_TIMEOUT, decide(context, &address, request.clone())).await {
                Ok(Some(Reply::Refused(refusal))) if refusal.kind != RequestErrorKind::DuplicateVoter => {
                    if logged.as_ref() != Some(&refusal) {
                        tracing::warn!(
                            "this controller cannot join the voters yet: {}",
                            refusal.message.escape_debug()
                        );
                    }
                    logged = Some(refusal);
                }
                Ok(Some(_)) => return,
                Ok(None) | Err(_) => {}
            }
        }
        sleep(ASK_INTERVAL).await;
    }
}

async fn decide(context: &Context, address: &Address, request: Bytes) -> Option<Reply> {
    let channel = channel::connect(&context.env.host, address, &context.credentials).await.ok()?;
    let request = DecideRequest { identity: Some(Identity::of(&context.directory)), request };
    Reply::from_json(&ControllerClient::new(channel).decide(request).await.ok()?.into_inner().reply?).ok()
}
