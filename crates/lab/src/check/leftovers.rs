//! Removes what a dead process of the service leaves on the brokers: its group members and its open transactions.
//!
//! Their timeouts would do the same, but at the clients' defaults that takes up to a minute for each kill.

use futures_util::future::join_all;
use highwater_client::Admin;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, GroupId, InitProducerIdRequest, LeaveGroupRequest, TransactionalId,
};
use tokio::time::timeout;

use super::journal::SharedJournal;
use crate::{Cluster, probe};

const LEAVE_GROUP_VERSION: i16 = 3;
const HEARTBEAT_VERSION: i16 = 1;
const LEAVE_EPOCH: i32 = -1;
const INIT_PRODUCER_ID_VERSION: i16 = 1;

/// Failures are ignored, since the timeouts remain.
pub(super) async fn remove(cluster: &Cluster, admin: &Admin, journal: &SharedJournal, process: u32) {
    let members: Vec<_> = journal.lock().members.extract_if(.., |_, member| member.process == process).collect();
    let has_consumer_protocol = journal.lock().client.has_consumer_protocol;
    for (id, member) in members {
        // Every broker but the coordinator refuses it.
        let calls = cluster.answering().map(|node| leave(node.port(), &member.group, &id, has_consumer_protocol));
        let _ = timeout(probe::TIMEOUT, join_all(calls)).await;
    }
    let ids: Vec<_> = journal.lock().transactional_ids.extract_if(.., |_, id| id.process == process).collect();
    for (id, _) in ids {
        let _ = timeout(5 * probe::TIMEOUT, abort_transaction(cluster, admin, id)).await;
    }
}

async fn leave(port: u16, group: &str, member: &str, has_consumer_protocol: bool) {
    let group = GroupId(group.to_owned().into());
    let member = member.to_owned().into();
    if has_consumer_protocol {
        let request = ConsumerGroupHeartbeatRequest::default().with_group_id(group).with_member_id(member);
        probe::call(port, HEARTBEAT_VERSION, &request.with_member_epoch(LEAVE_EPOCH)).await;
    } else {
        let members = vec![MemberIdentity::default().with_member_id(member)];
        let request = LeaveGroupRequest::default().with_group_id(group).with_members(members);
        probe::call(port, LEAVE_GROUP_VERSION, &request).await;
    }
}

async fn abort_transaction(cluster: &Cluster, admin: &Admin, id: String) -> Option<()> {
    let open = admin.describe_transaction(&id).await.ok().filter(|described| described.state == "Ongoing")?;
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(TransactionalId(id.into())))
        .with_transaction_timeout_ms(open.timeout.as_millis().try_into().ok()?);
    probe::call(cluster.node(open.coordinator).ok()?.port(), INIT_PRODUCER_ID_VERSION, &request).await.map(drop)
}
