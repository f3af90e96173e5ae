//! Changes to the ACLs and the SCRAM users. The broker has already authorized the request.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::access::{Acl, AclFilter, CredentialChange};
use highwater_metadata::display::Text;
use highwater_metadata::protocol::{RequestError, RequestErrorKind, Requester};
use highwater_metadata::{Reason, Record};

use super::builder::DecisionBuilder;
use super::refusal;

/// These limits exist because every node holds all ACLs and users in memory.
pub(super) const MAX_RULES: usize = 50_000;
pub(super) const MAX_USERS: usize = 20_000;
/// The number of ACLs that the filters of one request may match, counting repeats. This bounds the reply.
pub(super) const MAX_SELECTED: usize = 10_000;
/// The number of ACLs that one request's filters may be compared with. This bounds the time for which the controller is
/// blocked.
pub(super) const MAX_COMPARED: usize = 5_000_000;

pub fn create_rules(
    builder: &mut DecisionBuilder<'_>,
    rules: Vec<Arc<Acl>>,
    by: Requester,
) -> Vec<Result<(), RequestError>> {
    let known = &builder.image().rules;
    let mut added = BTreeSet::new();
    let create = |rule: Arc<Acl>| {
        rule.check().map_err(|problem| refusal(RequestErrorKind::InvalidRequest, problem))?;
        if !known.contains(&rule) && !added.contains(&rule) {
            if known.len() + added.len() >= MAX_RULES {
                let message = format!("a cluster can have {MAX_RULES} rules at most; let one cover many by a prefix");
                return Err(refusal(RequestErrorKind::OverLimit, message));
            }
            added.insert(rule);
        }
        Ok(())
    };
    let results = rules.into_iter().map(create).collect();
    if !added.is_empty() {
        builder.push(Record::RulesAdded { rules: added.into_iter().collect(), reason: reason(by) });
    }
    results
}

/// Deletes the ACLs that the filters match. As in Kafka, every filter sees the ACLs as they were before the request. A
/// refused filter deletes nothing.
pub fn delete_rules(
    builder: &mut DecisionBuilder<'_>,
    filters: &[AclFilter],
    by: Requester,
) -> Vec<Result<Vec<Arc<Acl>>, RequestError>> {
    let rules = &builder.image().rules;
    let mut room = MAX_SELECTED;
    let mut comparisons = MAX_COMPARED;
    let select = |filter: &AclFilter| {
        comparisons = comparisons.checked_sub(rules.cost_of(filter)).ok_or_else(|| {
            refusal(RequestErrorKind::OverLimit, "the request has too many broad filters; send this one in another")
        })?;
        let selected: Vec<_> = rules.selected_by(filter).take(room + 1).cloned().collect();
        room = room.checked_sub(selected.len()).ok_or_else(|| {
            let message = format!("one request can delete {MAX_SELECTED} rules at most; narrow the filter");
            refusal(RequestErrorKind::OverLimit, message)
        })?;
        Ok(selected)
    };
    let results: Vec<Result<Vec<_>, _>> = filters.iter().map(select).collect();
    let removed: BTreeSet<_> = results.iter().flatten().flatten().cloned().collect();
    if !removed.is_empty() {
        builder.push(Record::RulesRemoved { rules: removed.into_iter().collect(), reason: reason(by) });
    }
    results
}

pub fn change_credential(
    builder: &mut DecisionBuilder<'_>,
    change: CredentialChange,
    by: Requester,
) -> Result<(), RequestError> {
    change.check().map_err(|problem| refusal(RequestErrorKind::UnacceptableCredential, problem))?;
    let image = builder.image();
    match (image.credential(&change.user, change.hash), &change.credential) {
        (None, None) => {
            let message = format!("user {} has no password for this mechanism", Text(&change.user));
            return Err(refusal(RequestErrorKind::UnknownCredential, message));
        }
        (None, Some(_)) if image.users.len() >= MAX_USERS && image.users.get(&change.user).is_none() => {
            return Err(refusal(RequestErrorKind::OverLimit, format!("a cluster can have {MAX_USERS} users at most")));
        }
        (Some(old), Some(new)) if old == new => {}
        _ => builder.push(Record::CredentialChanged { change, reason: reason(by) }),
    }
    Ok(())
}

fn reason(Requester { principal, host }: Requester) -> Reason {
    Reason::Requested { principal, host }
}
