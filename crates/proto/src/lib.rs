//! Internal to Highwater: generated gRPC code and channel set-up.
