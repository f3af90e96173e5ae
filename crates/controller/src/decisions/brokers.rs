//! What registered brokers ask for: ISR changes, producer ids, a controlled stop, and notice of what they have found.

use highwater_metadata::protocol::{BrokerRequest, IsrProposal, Lag, LogEndAnswer, Refusal, RefusalKind, Reply};
use highwater_metadata::{BrokerEpoch, BrokerState, Fault, NodeId, PartitionId, ProducerId, Reason, Record};

use super::draft::Draft;
use super::membership::change_brokers;
use super::refusal;
use super::transition::{Trigger, Wish};

const PRODUCER_ID_BLOCK: i64 = 1000;

pub fn decide(draft: &mut Draft<'_>, id: NodeId, epoch: BrokerEpoch, request: BrokerRequest) -> Result<Reply, Refusal> {
    let Some(broker) = draft.image().brokers.get(&id).filter(|broker| broker.epoch == epoch) else {
        return Err(refusal(RefusalKind::StaleBroker, format!("broker {id} is not registered with epoch {epoch}")));
    };
    match request {
        BrokerRequest::AlterIsr(proposals) => proposals.iter().for_each(|proposal| alter_isr(draft, id, proposal)),
        BrokerRequest::AllocateProducerIds => {
            let first = draft.image().next_producer_id;
            draft.push(Record::ProducerIdsAllocated { broker: id, next: ProducerId(first.0 + PRODUCER_ID_BLOCK) });
            return Ok(Reply::ProducerIds { first, count: PRODUCER_ID_BLOCK });
        }
        BrokerRequest::LogEnds(answers) => note_log_ends(draft, (id, epoch), &answers),
        BrokerRequest::Faults(faults) => {
            faults.into_iter().for_each(|(partition, fault)| set_fault(draft, id, partition, fault));
        }
        BrokerRequest::Report(reports) => {
            for report in reports {
                if draft.image().is_news(id, &report) {
                    draft.push(Record::Reported { broker: id, report });
                }
            }
        }
        BrokerRequest::Stop if broker.state == BrokerState::Stopping => {}
        BrokerRequest::Stop => {
            let reason = Reason::Stopping { broker: id };
            change_brokers(draft, vec![Record::BrokerChanged { id, state: BrokerState::Stopping, reason }]);
        }
    }
    Ok(Reply::Done)
}

/// Holds the elections that have waited long enough for more answers.
pub fn end_waits(draft: &mut Draft<'_>) {
    let now = draft.now;
    let (image, inquiries) = draft.image_and_inquiries();
    for id in inquiries.take_due(image, now) {
        draft.change(id, &Trigger::because(&[Reason::LogsCompared]));
    }
}

fn alter_isr(draft: &mut Draft<'_>, leader: NodeId, proposal: &IsrProposal) {
    let image = draft.image();
    let Some(partition) = image.partition(proposal.partition) else { return };
    if (partition.leader, partition.leader_epoch, partition.epoch)
        != (Some(leader), proposal.leader_epoch, proposal.partition_epoch)
    {
        return;
    }
    let leaving = proposal.remove.iter().filter(|(id, _)| *id != leader).map(|&(follower, lag)| match lag {
        Lag::Behind { records, millis } => Reason::Lagging { follower, records, millis },
        Lag::Silent { millis } => Reason::NotFollowing { follower, millis },
    });
    // The leader's metadata may be old: the follower may have been fenced, or have restarted and lost what it reported.
    let joining = proposal.add.iter().map(|joiner| {
        if image.active_epoch(joiner.id) == Some(joiner.epoch) && partition.fault(joiner.id).is_none() {
            Reason::CaughtUp { follower: joiner.id, log_end: joiner.log_end }
        } else {
            Reason::JoinRefused { follower: joiner.id }
        }
    });
    let reasons: Vec<_> = leaving.chain(joining).collect();
    draft.change(proposal.partition, &Trigger { reasons: &reasons, wish: Wish::NewEpoch });
}

fn note_log_ends(draft: &mut Draft<'_>, from: (NodeId, BrokerEpoch), answers: &[LogEndAnswer]) {
    let now = draft.now;
    for answer in answers {
        let (image, inquiries) = draft.image_and_inquiries();
        let partition = image.partition(answer.partition).filter(|partition| partition.replicas.contains(&from.0));
        let Some(partition) = partition else { continue };
        if let Some(epoch) = answer.end.epoch.filter(|&epoch| epoch > partition.leader_epoch) {
            let trigger = Trigger { reasons: &[Reason::LogsCompared], wish: Wish::PassEpoch(epoch) };
            draft.change(answer.partition, &trigger);
        } else if (partition.leader, partition.leader_epoch) == (None, answer.leader_epoch) {
            inquiries.answer(partition, from, *answer, now);
            draft.change(answer.partition, &Trigger::because(&[Reason::LogsCompared]));
        }
    }
    let (image, inquiries) = draft.image_and_inquiries();
    inquiries.forget_settled(image);
}

fn set_fault(draft: &mut Draft<'_>, broker: NodeId, partition: PartitionId, fault: Option<Fault>) {
    let reason = fault.map_or(Reason::FaultCleared { broker }, |fault| Reason::Faulty { broker, fault });
    draft.change(partition, &Trigger::because(&[reason]));
}
