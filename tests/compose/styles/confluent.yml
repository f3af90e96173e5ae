# In the manner of files for confluentinc/cp-kafka: one node that binds its own name, with JVM settings.
services:
  kafka:
    image: highwater-test
    hostname: kafka
    ports: ["127.0.0.1:${BROKER_1_PORT}:9092"]
    command: bash -c 'kafka-storage format --ignore-formatted -t "$$(kafka-storage random-uuid)" && /etc/confluent/docker/run'
    environment:
      KAFKA_BROKER_ID: 1
      KAFKA_NODE_ID: 1
      CLUSTER_ID: c3R5bGUtb2YtY29uZmx1ZW4
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://kafka:29092,CONTROLLER://kafka:29093,PLAINTEXT_HOST://0.0.0.0:9092
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:29092,PLAINTEXT_HOST://localhost:${BROKER_1_PORT}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,PLAINTEXT_HOST:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:29093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_JMX_PORT: 9101
      KAFKA_JMX_HOSTNAME: localhost
      KAFKA_HEAP_OPTS: -Xmx512m
      KAFKA_LOG4J_ROOT_LOGLEVEL: WARN
    volumes: ["data:/var/lib/kafka/data"]
    healthcheck:
      test: nc -z localhost 9092 && kafka-cluster cluster-id --bootstrap-server kafka:29092 | grep c3R5bGU
      interval: 2s
      retries: 30
  init:
    image: highwater-test
    profiles: [init]
    command: bash -c "kafka-topics --create --if-not-exists --bootstrap-server=kafka:29092 --topic=orders --partitions=3"

volumes:
  data:
