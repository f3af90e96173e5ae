//! Internal to Highwater: one partition on disk.
