//! The simulator, and tests of whole clusters.
