//! The gRPC service that brokers use: heartbeats (with `probe`), requests (`event_loop`) and the metadata log.

pub(crate) mod event_loop;
mod probe;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use highwater_env::Env;
use highwater_metadata::{MetadataOffset, protocol};
use highwater_rpc::controller::v1::update::Change;
use highwater_rpc::controller::v1::{
    DecideRequest, DecideResponse, DescribeQuorumRequest, DescribeQuorumResponse, DescribeVoterRequest,
    DescribeVoterResponse, FollowRequest, Heartbeat, Identity, Standing, Update, controller_server,
};
use highwater_rpc::json;
use highwater_rpc::server::Connection;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tonic::{Request, Response, Status, Streaming};

use crate::applied::AppliedState;
use crate::context::Context;
use crate::observer;
use crate::raft::{NotLeading, Phase};

pub(crate) struct BrokerService {
    pub context: Arc<Context>,
    pub phase: watch::Sender<Phase>,
    pub requests: mpsc::Sender<event_loop::QueuedRequest>,
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl controller_server::Controller for BrokerService {
    type AttendStream = BoxStream<'static, Result<Standing, Status>>;
    type FollowStream = BoxStream<'static, Result<Update, Status>>;

    async fn attend(&self, request: Request<Streaming<Heartbeat>>) -> Answer<Self::AttendStream> {
        let connection = Connection::of(&request).unwrap_or_default();
        let (heard, heartbeats) = watch::channel(());
        // A separate task receives the heartbeats, so that they count even while the broker reads no replies.
        tokio::spawn(listen(self.context.clone(), request.into_inner(), connection, heard));
        let state =
            (self.context.clone(), heartbeats, self.context.active.subscribe(), self.context.voters.subscribe(), None);
        let standings = stream::unfold(state, |(context, mut heartbeats, mut active, mut sets, told)| async move {
            tokio::select! {
                changed = heartbeats.changed() => changed.ok()?,
                changed = active.changed() => changed.ok()?,
                changed = sets.changed() => changed.ok()?,
            }
            let set = sets.borrow_and_update().clone();
            let leading = *active.borrow_and_update();
            let identity = Identity::of(&context.directory);
            // A broker believes only a controller that names its quorum.
            let version = set.version.filter(|_| !identity.quorum_id.is_empty());
            let standing = Standing {
                identity: Some(identity),
                voter: context.id.0,
                term: leading.unwrap_or_else(|| context.status.borrow().term),
                active: leading.is_some(),
                suspicions: suspicions(&context),
                voter_set: (version > told).then(|| json::encode(&*set)),
            };
            Some((Ok(standing), (context, heartbeats, active, sets, version)))
        });
        Ok(Response::new(standings.boxed()))
    }

    async fn follow(&self, request: Request<FollowRequest>) -> Answer<Self::FollowStream> {
        let request = request.into_inner();
        let after = request.resume_after(&self.context.committed.borrow().image).map_err(unreadable)?;
        check(&self.context, request.identity)?;
        let state = (self.context.env.clone(), self.context.committed.subscribe(), after);
        let updates = stream::unfold(state, |(env, mut committed, after)| async move {
            let update = next_update(&env, &mut committed, after).await?;
            let position = MetadataOffset(update.position);
            Some((Ok(update), (env, committed, position)))
        });
        Ok(Response::new(updates.boxed()))
    }

    async fn decide(&self, request: Request<DecideRequest>) -> Answer<DecideResponse> {
        let DecideRequest { identity, request } = request.into_inner();
        check(&self.context, identity)?;
        let request = json::decode(&self.context.env, request).await.map_err(unreadable)?;
        if self.context.active.borrow().is_none() {
            return Ok(Response::new(DecideResponse::default()));
        }
        let unknown = || Status::aborted("the controller was deposed before the outcome was known");
        let decided =
            |(reply, MetadataOffset(position))| DecideResponse { reply: Some(json::encode(&reply)), position };
        // A new voter may take long to catch up, so this does not hold up the event loop.
        if let protocol::Request::ChangeVoters(change) = request {
            let Phase::Running(voter) = self.phase.borrow().clone() else { return Err(unknown()) };
            let outcome = Box::pin(voter.change_voters(change)).await.map_err(|NotLeading| unknown())?;
            let reply = outcome.map_or_else(protocol::Reply::Refused, |()| protocol::Reply::Done);
            return Ok(Response::new(decided((reply, self.context.committed.borrow().image.position))));
        }
        let (answer, outcome) = oneshot::channel();
        self.requests.send(event_loop::QueuedRequest { request, answer }).await.map_err(|_| unknown())?;
        Ok(Response::new(outcome.await.map_err(|_| unknown())?.map(decided).unwrap_or_default()))
    }

    async fn describe_voter(&self, request: Request<DescribeVoterRequest>) -> Answer<DescribeVoterResponse> {
        check(&self.context, request.into_inner().identity)?;
        let Phase::Running(voter) = self.phase.borrow().clone() else { return Ok(Response::new(Default::default())) };
        Ok(Response::new(DescribeVoterResponse { report: Some(json::encode(&voter.report().await)) }))
    }

    async fn describe_quorum(&self, request: Request<DescribeQuorumRequest>) -> Answer<DescribeQuorumResponse> {
        let context = &self.context;
        check(context, request.into_inner().identity)?;
        let Phase::Running(voter) = self.phase.borrow().clone() else {
            return Ok(Response::new(Default::default()));
        };
        let Some(leadership) = voter.leadership() else { return Ok(Response::new(Default::default())) };
        let status = voter.confirm(leadership).await.ok().and_then(|()| voter.describe()).map(|mut status| {
            let image = context.committed.borrow().image.clone();
            let brokers = image.brokers.values().filter_map(|broker| context.heartbeats.describe(broker));
            let mut observers = BTreeMap::from_iter(brokers.map(|broker| (broker.id, broker)));
            for controller in observer::list(context) {
                // Of a node with both roles, the controller's directory is the one that can become a voter's.
                let storage = controller.storage;
                observers.entry(controller.id).or_insert(controller).storage = storage;
            }
            observers.extend(status.observers.drain(..).map(|learner| (learner.id, learner)));
            observers.retain(|id, _| status.voters.iter().all(|voter| voter.id != *id));
            status.observers = observers.into_values().collect();
            json::encode(&status)
        });
        Ok(Response::new(DescribeQuorumResponse { status }))
    }
}

/// Passes on the heartbeats of one stream, and then reports how the stream ended.
async fn listen(
    context: Arc<Context>,
    mut stream: Streaming<Heartbeat>,
    connection: Connection,
    heard: watch::Sender<()>,
) {
    let mut sender = None;
    let mut locating = JoinSet::new();
    let by_broker = loop {
        let Ok(Some(message)) = stream.message().await else { break !connection.was_given_up() };
        let Ok(heartbeat) = json::decode::<protocol::Heartbeat>(&context.env, message.heartbeat).await else {
            break false;
        };
        // A broker from another cluster still gets a reply, from which it learns of its misconfiguration.
        if check(&context, message.identity).is_ok() {
            let first = sender.is_none();
            let process = (heartbeat.id, heartbeat.incarnation);
            if *sender.get_or_insert(process) != process {
                break false;
            }
            context.heartbeats.handle_heartbeat(&heartbeat, first);
            if locating.is_empty()
                && let Some(broker) = context.committed.borrow().image.brokers.get(&heartbeat.id).cloned()
                && broker.incarnation == heartbeat.incarnation
            {
                let net = context.env.net.clone();
                locating.spawn(async move { probe::locate(&*net, &broker).await });
            }
        }
        heard.send_replace(());
    };
    drop(heard);
    let Some((id, incarnation)) = sender else { return };
    if context.heartbeats.on_stream_closed(id, incarnation, by_broker)
        && let Some(Ok(Some(listener))) = locating.try_join_next()
    {
        probe::watch(&*context.env.net, listener, |port| context.heartbeats.on_port_probed(id, incarnation, port))
            .await;
    }
}

fn suspicions(context: &Context) -> Option<Bytes> {
    let image = context.committed.borrow().image.clone();
    let (controller_state, now) = context.heartbeats.controller_state();
    let suspicions = controller_state.suspicions(&image, now);
    (!suspicions.is_empty()).then(|| json::encode(&suspicions))
}

async fn next_update(
    env: &Env,
    committed: &mut watch::Receiver<AppliedState>,
    after: MetadataOffset,
) -> Option<Update> {
    let image = {
        let committed = committed.wait_for(|committed| committed.image.position > after).await.ok()?;
        // A starting broker gets the latest image instead of replaying old entries.
        if let Some((position, entry)) = committed.entry_after(after).filter(|_| after > MetadataOffset::default()) {
            return Some(Update { position: position.0, change: Some(Change::Entry(entry)) });
        }
        committed.image.clone()
    };
    let position = image.position.0;
    Some(Update { position, change: Some(Change::Image(env.blocking(move || json::encode(&*image)).await)) })
}

fn check(context: &Context, identity: Option<Identity>) -> Result<(), Status> {
    let own = Identity::of(&context.directory);
    if identity.is_some_and(|theirs| theirs.contradicts(&own)) {
        return Err(Status::failed_precondition(format!("this controller is in {own}")));
    }
    Ok(())
}

fn unreadable(error: serde_json::Error) -> Status {
    Status::invalid_argument(format!("the request cannot be read: {error}"))
}
