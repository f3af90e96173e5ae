# In the manner of files for apache/kafka: three combined nodes, and a job that creates a topic.
x-node: &node
  image: highwater-test
  healthcheck:
    test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server localhost:19092 > /dev/null 2>&1
    interval: 2s
    retries: 30

x-settings: &settings
  CLUSTER_ID: c3R5bGUtb2YtYXBhY2hlLTE
  KAFKA_PROCESS_ROLES: "controller,broker"
  KAFKA_LISTENERS: "PLAINTEXT://:19092, CONTROLLER://:9093, PLAINTEXT_HOST://:9092"
  KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,PLAINTEXT_HOST:PLAINTEXT,SSL:SSL"
  KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
  KAFKA_CONTROLLER_QUORUM_VOTERS: "1@kafka:9093,2@kafka-2:9093,3@kafka-3:9093"
  KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
  KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
  KAFKA_LOG_DIRS: /tmp/kraft-combined-logs

services:
  kafka:
    <<: *node
    ports: ["127.0.0.1:${BROKER_1_PORT}:9092"]
    environment:
      <<: *settings
      KAFKA_NODE_ID: 1
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:19092,PLAINTEXT_HOST://localhost:${BROKER_1_PORT}
  kafka-2:
    <<: *node
    environment:
      <<: *settings
      KAFKA_NODE_ID: 2
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka-2:19092,PLAINTEXT_HOST://localhost:${BROKER_2_PORT}
  kafka-3:
    <<: *node
    environment:
      <<: *settings
      KAFKA_NODE_ID: 3
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka-3:19092,PLAINTEXT_HOST://localhost:${BROKER_3_PORT}
  init:
    image: highwater-test
    profiles: [init]
    working_dir: /opt/kafka/bin
    entrypoint: [/bin/sh, -c]
    command:
      - |
        ./kafka-topics.sh --bootstrap-server kafka:19092 --create --if-not-exists --topic orders \
          --partitions 3 --replication-factor 3 --config min.insync.replicas=2
