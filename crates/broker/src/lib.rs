//! Internal to Highwater: replication, the Kafka API and consumer groups.
