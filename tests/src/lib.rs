//! The simulator, and tests of whole clusters.

pub mod simulator;
