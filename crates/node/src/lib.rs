//! Internal to Highwater: reading a configuration and starting a node's roles.
