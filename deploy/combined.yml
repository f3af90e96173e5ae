# Three nodes, each both a broker and a controller: docker compose -f deploy/combined.yml up
#
# Half the containers of docker-compose.yml, with the same addresses. But with two of them dead the quorum is gone too.
name: highwater-combined

x-node: &node
  build:
    context: ..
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
  HIGHWATER_CONTROLLER_QUORUM_VOTERS: 1@broker-1:9093,2@broker-2:9093,3@broker-3:9093
  HIGHWATER_PROCESS_ROLES: broker,controller
  HIGHWATER_LISTENERS: DOCKER://:9092,HOST://:19092,CONTROLLER://:9093
  HIGHWATER_INTER_BROKER_LISTENER_NAME: DOCKER
  HIGHWATER_HTTP_LISTENER: ":8080"
  HIGHWATER_DEFAULT_REPLICATION_FACTOR: 3
  HIGHWATER_MIN_INSYNC_REPLICAS: 2
  HIGHWATER_REPLICA_LAG_TIME_MAX_MS: 5000

services:
  broker-1:
    <<: *node
    environment:
      <<: *settings
      HIGHWATER_NODE_ID: 1
      HIGHWATER_ADVERTISED_LISTENERS: DOCKER://broker-1:9092,HOST://localhost:${BROKER_1_PORT:-9092}
    ports:
      - 127.0.0.1:${BROKER_1_PORT:-9092}:19092
      - 127.0.0.1:${BROKER_1_HTTP_PORT:-9192}:8080
    volumes: ["broker-1:/var/lib/kafka/data"]

  broker-2:
    <<: *node
    environment:
      <<: *settings
      HIGHWATER_NODE_ID: 2
      HIGHWATER_ADVERTISED_LISTENERS: DOCKER://broker-2:9092,HOST://localhost:${BROKER_2_PORT:-9093}
    ports:
      - 127.0.0.1:${BROKER_2_PORT:-9093}:19092
      - 127.0.0.1:${BROKER_2_HTTP_PORT:-9193}:8080
    volumes: ["broker-2:/var/lib/kafka/data"]

  broker-3:
    <<: *node
    environment:
      <<: *settings
      HIGHWATER_NODE_ID: 3
      HIGHWATER_ADVERTISED_LISTENERS: DOCKER://broker-3:9092,HOST://localhost:${BROKER_3_PORT:-9094}
    ports:
      - 127.0.0.1:${BROKER_3_PORT:-9094}:19092
      - 127.0.0.1:${BROKER_3_HTTP_PORT:-9194}:8080
    volumes: ["broker-3:/var/lib/kafka/data"]

volumes:
  broker-1:
  broker-2:
  broker-3:
