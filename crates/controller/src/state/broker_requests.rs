//! Handles the requests of registered brokers: ISR changes, producer ids, controlled shutdown, and reports.

use highwater_metadata::protocol::{
    AlterPartition, BrokerRequest, Lag, LogEndAnswer, Reply, RequestError, RequestErrorKind,
};
use highwater_metadata::{
    BrokerEpoch, BrokerState, Fault, MetadataImage, NodeId, PartitionId, ProducerId, Reason, Record,
};

use super::broker_registry::change_brokers;
use super::builder::DecisionBuilder;
use super::refusal;
use super::transition::{ChangeRequest, Intent};

const PRODUCER_ID_BLOCK: i64 = 1000;

pub fn decide(
    builder: &mut DecisionBuilder<'_>,
    id: NodeId,
    epoch: BrokerEpoch,
    request: BrokerRequest,
) -> Result<Reply, RequestError> {
    let Some(broker) = builder.image().brokers.get(&id).filter(|broker| broker.epoch == epoch) else {
        return Err(refusal(
            RequestErrorKind::StaleBroker,
            format!("broker {id} is not registered with epoch {epoch}"),
        ));
    };
    match request {
        BrokerRequest::AlterIsr(proposals) => alter_isr(builder, id, proposals),
        BrokerRequest::AllocateProducerIds => {
            let first = builder.image().next_producer_id;
            builder.push(Record::ProducerIdsAllocated { broker: id, next: ProducerId(first.0 + PRODUCER_ID_BLOCK) });
            return Ok(Reply::ProducerIds { first, count: PRODUCER_ID_BLOCK });
        }
        BrokerRequest::LogEnds(answers) => handle_log_ends(builder, (id, epoch), &answers),
        BrokerRequest::Faults(faults) => {
            faults.into_iter().for_each(|(partition, fault)| set_fault(builder, id, partition, fault));
        }
        BrokerRequest::Report(reports) => {
            for report in reports {
                if builder.image().is_new_report(id, &report) {
                    builder.push(Record::Reported { broker: id, report });
                }
            }
        }
        BrokerRequest::Stop if broker.state == BrokerState::Stopping => {}
        BrokerRequest::Stop => {
            let reason = Reason::Stopping { broker: id };
            change_brokers(builder, vec![Record::BrokerChanged { id, state: BrokerState::Stopping, reason }]);
        }
    }
    Ok(Reply::Done)
}

/// Holds the elections that have waited long enough for more replicas to report their log ends.
pub fn hold_due_elections(builder: &mut DecisionBuilder<'_>) {
    let now = builder.now;
    let (image, recoveries) = builder.image_and_recoveries();
    for id in recoveries.take_due(image, now) {
        builder.change(id, &ChangeRequest::because(&[Reason::LogsCompared]));
    }
}

fn alter_isr(builder: &mut DecisionBuilder<'_>, leader: NodeId, proposals: Vec<AlterPartition>) {
    let is_deaf = builder.health().condition(leader).is_some_and(|it| it.is_deaf());
    // A leader that hears nothing takes all its followers for silent. Dropping them would leave it as the only candidate
    // just before it is fenced, and it could not learn of the change anyway. It repeats the proposal if it recovers.
    let proposals = proposals.iter().filter(|proposal| !is_deaf || proposal.remove.is_empty());
    let mut valid: Vec<_> =
        proposals.filter_map(|it| Some((it.partition, reasons_of(builder.image(), leader, it)?))).collect();
    // The first proposal for a partition bumps its epoch, which makes any other outdated.
    valid.sort_by_key(|(id, _)| *id);
    valid.dedup_by_key(|(id, _)| *id);
    builder.change_each(valid.iter().map(|(id, reasons)| (*id, ChangeRequest { reasons, intent: Intent::NewEpoch })));
}

/// Returns what a proposal changes, or `None` if it is outdated.
fn reasons_of(image: &MetadataImage, leader: NodeId, proposal: &AlterPartition) -> Option<Vec<Reason>> {
    let partition = image.partition(proposal.partition)?;
    if (partition.leader, partition.leader_epoch, partition.epoch)
        != (Some(leader), proposal.leader_epoch, proposal.partition_epoch)
    {
        return None;
    }
    let leaving = proposal.remove.iter().filter(|(id, _)| *id != leader).map(|&(follower, lag)| match lag {
        Lag::Behind { records, millis } => Reason::Lagging { follower, records, millis },
        Lag::Silent { millis } => Reason::NotFollowing { follower, millis },
    });
    // The leader's metadata may be stale. The follower may have been fenced, or may have restarted and lost records.
    let joining = proposal.add.iter().map(|joiner| {
        if image.active_epoch(joiner.id) == Some(joiner.epoch) && partition.fault(joiner.id).is_none() {
            Reason::CaughtUp { follower: joiner.id, log_end: joiner.log_end }
        } else {
            Reason::JoinRefused { follower: joiner.id }
        }
    });
    Some(leaving.chain(joining).collect())
}

fn handle_log_ends(builder: &mut DecisionBuilder<'_>, from: (NodeId, BrokerEpoch), answers: &[LogEndAnswer]) {
    let now = builder.now;
    for answer in answers {
        let (image, recoveries) = builder.image_and_recoveries();
        let partition = image.partition(answer.partition).filter(|partition| partition.replicas.contains(&from.0));
        let Some(partition) = partition else { continue };
        if let Some(epoch) = answer.end.epoch.filter(|&epoch| epoch > partition.leader_epoch) {
            let request = ChangeRequest { reasons: &[Reason::LogsCompared], intent: Intent::PassEpoch(epoch) };
            builder.change(answer.partition, &request);
        } else if (partition.leader, partition.leader_epoch) == (None, answer.leader_epoch) {
            recoveries.answer(partition, from, *answer, now);
            builder.change(answer.partition, &ChangeRequest::because(&[Reason::LogsCompared]));
        }
    }
    let (image, recoveries) = builder.image_and_recoveries();
    recoveries.remove_finished(image);
}

fn set_fault(builder: &mut DecisionBuilder<'_>, broker: NodeId, partition: PartitionId, fault: Option<Fault>) {
    // A broker cannot clear the mark of a stalled disk, which is the controller's own.
    if fault.is_none() && builder.image().partition(partition).is_some_and(|it| it.reported_fault(broker).is_none()) {
        return;
    }
    let reason = fault.map_or(Reason::FaultCleared { broker }, |fault| Reason::Faulty { broker, fault });
    builder.change(partition, &ChangeRequest::because(&[reason]));
}
