//! Local Highwater clusters of real processes, for tests and for learning.
