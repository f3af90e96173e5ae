//! Changes to the access rules and the SCRAM users. The broker has checked that the requester may make them.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::access::{CredentialChange, Filter, Rule};
use highwater_metadata::protocol::{Refusal, RefusalKind, Requester};
use highwater_metadata::words::Text;
use highwater_metadata::{Reason, Record};

use super::draft::Draft;
use super::refusal;

/// Every node holds all the rules and users in memory.
pub(super) const MAX_RULES: usize = 50_000;
pub(super) const MAX_USERS: usize = 20_000;
/// The rules that the filters of one request may select, each as often as it is selected. It bounds the reply.
pub(super) const MAX_SELECTED: usize = 10_000;
/// The rules that they may be compared with. It bounds the time for which nothing else is decided.
pub(super) const MAX_COMPARED: usize = 5_000_000;

pub fn create_rules(draft: &mut Draft<'_>, rules: Vec<Arc<Rule>>, by: Requester) -> Vec<Result<(), Refusal>> {
    let (known, mut added) = (&draft.image().rules, BTreeSet::new());
    let create = |rule: Arc<Rule>| {
        rule.check().map_err(|problem| refusal(RefusalKind::InvalidRequest, problem))?;
        if !known.contains(&rule) && !added.contains(&rule) {
            if known.len() + added.len() >= MAX_RULES {
                let message = format!("a cluster can have {MAX_RULES} rules at most; let one cover many by a prefix");
                return Err(refusal(RefusalKind::OverLimit, message));
            }
            added.insert(rule);
        }
        Ok(())
    };
    let results = rules.into_iter().map(create).collect();
    if !added.is_empty() {
        draft.push(Record::RulesAdded { rules: added.into_iter().collect(), reason: reason(by) });
    }
    results
}

/// As in Kafka, every filter sees the rules as they were before the request. One that is refused deletes nothing.
pub fn delete_rules(draft: &mut Draft<'_>, filters: &[Filter], by: Requester) -> Vec<Result<Vec<Arc<Rule>>, Refusal>> {
    let rules = &draft.image().rules;
    let (mut room, mut comparisons) = (MAX_SELECTED, MAX_COMPARED);
    let select = |filter: &Filter| {
        comparisons = comparisons.checked_sub(rules.cost_of(filter)).ok_or_else(|| {
            refusal(RefusalKind::OverLimit, "the request has too many broad filters; send this one in another")
        })?;
        let selected: Vec<_> = rules.selected_by(filter).take(room + 1).cloned().collect();
        room = room.checked_sub(selected.len()).ok_or_else(|| {
            let message = format!("one request can delete {MAX_SELECTED} rules at most; narrow the filter");
            refusal(RefusalKind::OverLimit, message)
        })?;
        Ok(selected)
    };
    let results: Vec<Result<Vec<_>, _>> = filters.iter().map(select).collect();
    let removed: BTreeSet<_> = results.iter().flatten().flatten().cloned().collect();
    if !removed.is_empty() {
        draft.push(Record::RulesRemoved { rules: removed.into_iter().collect(), reason: reason(by) });
    }
    results
}

pub fn change_credential(draft: &mut Draft<'_>, change: CredentialChange, by: Requester) -> Result<(), Refusal> {
    change.check().map_err(|problem| refusal(RefusalKind::UnacceptableCredential, problem))?;
    let image = draft.image();
    match (image.credential(&change.user, change.hash), &change.credential) {
        (None, None) => {
            let message = format!("user {} has no password for this mechanism", Text(&change.user));
            return Err(refusal(RefusalKind::UnknownCredential, message));
        }
        (None, Some(_)) if image.users.len() >= MAX_USERS && image.users.get(&change.user).is_none() => {
            return Err(refusal(RefusalKind::OverLimit, format!("a cluster can have {MAX_USERS} users at most")));
        }
        (Some(old), Some(new)) if old == new => {}
        _ => draft.push(Record::CredentialChanged { change, reason: reason(by) }),
    }
    Ok(())
}

fn reason(Requester { principal, host }: Requester) -> Reason {
    Reason::Requested { principal, host }
}
