# In the manner of files for bitnami/kafka: node 0, a list of variables with stray quotes, and a user of its own.
services:
  kafka:
    image: highwater-test
    user: "1001"
    ports: ["127.0.0.1:${BROKER_1_PORT}:9094"]
    environment:
      - KAFKA_ENABLE_KRAFT=yes
      - ALLOW_PLAINTEXT_LISTENER=yes
      - KAFKA_KRAFT_CLUSTER_ID=bitnami-style
      - KAFKA_CFG_NODE_ID=0
      - KAFKA_CFG_PROCESS_ROLES=controller,broker
      - KAFKA_CFG_LISTENERS=PLAINTEXT://:9092,CONTROLLER://:9093,EXTERNAL://:9094
      - KAFKA_CFG_ADVERTISED_LISTENERS=PLAINTEXT://kafka:9092,EXTERNAL://localhost:${BROKER_1_PORT}
      - KAFKA_CFG_LISTENER_SECURITY_PROTOCOL_MAP=CONTROLLER:PLAINTEXT,EXTERNAL:PLAINTEXT,PLAINTEXT:PLAINTEXT
      - KAFKA_CFG_CONTROLLER_QUORUM_VOTERS=0@kafka:9093
      - KAFKA_CFG_CONTROLLER_LISTENER_NAMES=CONTROLLER
      - KAFKA_CFG_NUM_PARTITIONS="3"
      - KAFKA_CFG_AUTO_CREATE_TOPICS_ENABLE=False
    volumes: ["data:/bitnami"]
    healthcheck:
      test: [CMD, kafka-topics.sh, --bootstrap-server, ":9092", --list]
      interval: 2s
      retries: 30
  init:
    image: highwater-test
    profiles: [init]
    command: /opt/bitnami/kafka/bin/kafka-topics.sh --create --if-not-exists --topic orders --bootstrap-server kafka:9092

volumes:
  data:
