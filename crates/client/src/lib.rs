//! An async Kafka-protocol producer, consumer and admin client.
