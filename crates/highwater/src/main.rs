//! A replicated log cluster that speaks the Kafka protocol.

fn main() {}
