//! Internal to Highwater: the Raft controller.

pub mod decisions;
