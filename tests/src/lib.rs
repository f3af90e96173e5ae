//! The simulator, and tests of whole clusters.

pub mod cluster;
pub mod simulator;
pub mod whole_nodes;
