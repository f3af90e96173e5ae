//! Internal to Highwater: Kafka framing, version ranges, record batches and compression.
