//! The names of a transaction checker's clients and of its second topic. They follow from its first topic's name.

pub(super) const WRITERS: u32 = 4;

pub(crate) fn copy_topic(topic: &str) -> String {
    format!("{topic}-copy")
}

/// Returns the fault targets that name the coordinators of a checker's clients.
pub(crate) fn coordinator_targets(topic: &str) -> Vec<String> {
    let ids = (0..WRITERS).map(|index| writer_id(topic, index)).chain([copier_id(topic)]);
    let targets = ids.map(|id| format!("transaction-coordinator:{id}"));
    targets.chain([format!("coordinator:{}", copier_id(topic))]).collect()
}

pub(super) fn writer_id(topic: &str, index: u32) -> String {
    format!("{topic}-writer-{}", index + 1)
}

/// Returns the copier's transactional id, which is also the name of its group.
pub(super) fn copier_id(topic: &str) -> String {
    format!("{topic}-copier")
}
