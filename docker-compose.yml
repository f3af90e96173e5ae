# Three controllers and three brokers: docker compose up
#
# Clients on this machine use localhost:9092 to 9094, and other containers broker-1:9092 to broker-3:9092.
# Nothing is restarted by itself, so what you kill stays dead until `docker compose start`. See docs/deploy.md.
name: highwater

x-node: &node
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args: [BUILDER_IMAGE, RUNTIME_IMAGE]
  healthcheck:
    test: [CMD, highwater-ready]
    interval: 2s
    timeout: 5s
    retries: 5
    start_period: 60s
  stop_grace_period: 45s

x-settings: &settings
  HIGHWATER_CONTROLLER_QUORUM_VOTERS: 101@controller-1:9093,102@controller-2:9093,103@controller-3:9093
  HIGHWATER_HTTP_LISTENER: ":8080"
  HIGHWATER_DEFAULT_REPLICATION_FACTOR: 3
  HIGHWATER_MIN_INSYNC_REPLICAS: 2
  HIGHWATER_REPLICA_LAG_TIME_MAX_MS: 5000

x-controller-settings: &controller-settings
  <<: *settings
  HIGHWATER_PROCESS_ROLES: controller
  HIGHWATER_LISTENERS: CONTROLLER://:9093

x-broker: &broker
  <<: *node
  # So that brokers stop first, while the controllers can still hand their partitions on.
  depends_on: [controller-1, controller-2, controller-3]

x-broker-settings: &broker-settings
  <<: *settings
  HIGHWATER_PROCESS_ROLES: broker
  HIGHWATER_LISTENERS: DOCKER://:9092,HOST://:19092
  HIGHWATER_INTER_BROKER_LISTENER_NAME: DOCKER

services:
  controller-1:
    <<: *node
    environment:
      <<: *controller-settings
      HIGHWATER_NODE_ID: 101
    volumes: ["controller-1:/var/lib/kafka/data"]

  controller-2:
    <<: *node
    environment:
      <<: *controller-settings
      HIGHWATER_NODE_ID: 102
    volumes: ["controller-2:/var/lib/kafka/data"]

  controller-3:
    <<: *node
    environment:
      <<: *controller-settings
      HIGHWATER_NODE_ID: 103
    volumes: ["controller-3:/var/lib/kafka/data"]

  broker-1:
    <<: *broker
    environment:
      <<: *broker-settings
      HIGHWATER_NODE_ID: 1
      HIGHWATER_ADVERTISED_LISTENERS: DOCKER://broker-1:9092,HOST://localhost:${BROKER_1_PORT:-9092}
    ports:
      - 127.0.0.1:${BROKER_1_PORT:-9092}:19092
      - 127.0.0.1:${BROKER_1_HTTP_PORT:-9192}:8080
    volumes: ["broker-1:/var/lib/kafka/data"]

  broker-2:
    <<: *broker
    environment:
      <<: *broker-settings
      HIGHWATER_NODE_ID: 2
      HIGHWATER_ADVERTISED_LISTENERS: DOCKER://broker-2:9092,HOST://localhost:${BROKER_2_PORT:-9093}
    ports:
      - 127.0.0.1:${BROKER_2_PORT:-9093}:19092
      - 127.0.0.1:${BROKER_2_HTTP_PORT:-9193}:8080
    volumes: ["broker-2:/var/lib/kafka/data"]

  broker-3:
    <<: *broker
    environment:
      <<: *broker-settings
      HIGHWATER_NODE_ID: 3
      HIGHWATER_ADVERTISED_LISTENERS: DOCKER://broker-3:9092,HOST://localhost:${BROKER_3_PORT:-9094}
    ports:
      - 127.0.0.1:${BROKER_3_PORT:-9094}:19092
      - 127.0.0.1:${BROKER_3_HTTP_PORT:-9194}:8080
    volumes: ["broker-3:/var/lib/kafka/data"]

volumes:
  controller-1:
  controller-2:
  controller-3:
  broker-1:
  broker-2:
  broker-3:
