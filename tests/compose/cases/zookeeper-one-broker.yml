# One broker that names a ZooKeeper.
services:
  zookeeper:
    image: highwater-test
  queue:
    image: highwater-test
    depends_on: [zookeeper]
    ports: ["127.0.0.1:${BROKER_1_PORT}:${BROKER_1_PORT}"]
    environment:
      KAFKA_BROKER_ID: 7
      KAFKA_ZOOKEEPER_CONNECT: zookeeper:2181/shop
      KAFKA_ADVERTISED_LISTENERS: NEAR://queue:9500,FAR://localhost:${BROKER_1_PORT}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: NEAR:PLAINTEXT,FAR:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: NEAR
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
