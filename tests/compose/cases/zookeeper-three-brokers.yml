# Three brokers that find each other only through ZooKeeper.
x-shared: &shared
  KAFKA_ZOOKEEPER_CONNECT: zookeeper:2181
  KAFKA_DEFAULT_REPLICATION_FACTOR: 3
  KAFKA_MIN_INSYNC_REPLICAS: 2
services:
  zookeeper:
    image: highwater-test
  red:
    image: highwater-test
    environment: {<<: *shared, KAFKA_BROKER_ID: 11, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://red:9500"}
  green:
    image: highwater-test
    environment: {<<: *shared, KAFKA_BROKER_ID: 12, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://green:9500"}
  blue:
    image: highwater-test
    environment: {<<: *shared, KAFKA_BROKER_ID: 13, KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://blue:9500"}
