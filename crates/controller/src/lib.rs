//! Internal to Highwater: the Raft controller.
