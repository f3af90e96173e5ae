//! Changes to the client quotas. The broker has already authorized the request.

use highwater_metadata::protocol::{RequestError, RequestErrorKind, Requester};
use highwater_metadata::quota::QuotaChange;
use highwater_metadata::{FeatureLevel, Reason, Record};

use super::builder::DecisionBuilder;
use super::refusal;

/// This limit exists because every node holds all quotas in memory.
const MAX_ENTITIES: usize = 10_000;

pub fn change(builder: &mut DecisionBuilder<'_>, mut change: QuotaChange, by: &Requester) -> Result<(), RequestError> {
    change.check().map_err(|problem| refusal(RequestErrorKind::InvalidRequest, problem))?;
    let image = builder.image();
    if image.feature_level < FeatureLevel::OPERATIONS {
        return Err(refusal(RequestErrorKind::InvalidRequest, "quotas can be set once every node has been upgraded"));
    }
    change.values.retain(|kind, value| image.quotas.get(&change.entity, *kind) != *value);
    if change.values.is_empty() {
        return Ok(());
    }
    if image.quotas.len() >= MAX_ENTITIES && !image.quotas.has_entity(&change.entity) {
        let message =
            format!("a cluster can have quotas for {MAX_ENTITIES} entities at most; let a default cover many");
        return Err(refusal(RequestErrorKind::OverLimit, message));
    }
    let reason = Reason::Requested { principal: by.principal.clone(), host: by.host };
    builder.push(Record::QuotasChanged { change, reason });
    Ok(())
}
