//! Finds the transactional id behind a producer id, for `highwater explain`.

use highwater_metadata::PartitionId;
use highwater_metadata::query::Owner;

use super::{TransactionStateManager, rules};
use crate::replica::transactions::ProducerIdAndEpoch;

impl TransactionStateManager {
    /// Returns the transaction that will end what `producer` has open in `partition`, if this shard has it.
    pub fn owner(&self, producer: ProducerIdAndEpoch, partition: PartitionId) -> Option<Owner> {
        let (id, state) = self.active_states().find(|(_, state)| rules::owns(state, producer, partition))?;
        Some(Owner {
            transactional_id: id.to_string(),
            commits: state.state.outcome(),
            started: state.started.unwrap_or(state.updated),
            timeout_ms: state.timeout.as_millis().try_into().unwrap_or(u64::MAX),
        })
    }
}
