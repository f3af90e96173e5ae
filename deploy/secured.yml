# Three nodes with TLS, logins and access rules: docker compose -f deploy/secured.yml up --build --wait
#
# Clients use SASL_SSL with SCRAM. Nodes know one another by a certificate. The first start makes the certificates and
# the password of the user admin, and keeps them in two volumes. See docs/deploy.md.
name: highwater-secured

# The service `secrets` builds it, unless it is there.
x-image: &image
  image: ${NODE_IMAGE:-highwater}
  pull_policy: never

x-node: &node
  <<: *image
  depends_on:
    secrets: { condition: service_completed_successfully }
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
  HIGHWATER_LISTENERS: DOCKER://:9092,HOST://:19092,CONTROLLER://:9093,NODES://:9094
  HIGHWATER_LISTENER_SECURITY_PROTOCOL_MAP: DOCKER:SASL_SSL,HOST:SASL_SSL,CONTROLLER:SSL,NODES:SSL
  HIGHWATER_INTER_BROKER_LISTENER_NAME: NODES
  HIGHWATER_HTTP_LISTENER: https://:8080
  HIGHWATER_SSL_KEYSTORE_LOCATION: /secrets/node/node.pem
  HIGHWATER_SSL_TRUSTSTORE_LOCATION: /secrets/node/ca.crt
  HIGHWATER_LISTENER_NAME_CONTROLLER_SSL_CLIENT_AUTH: required
  HIGHWATER_LISTENER_NAME_NODES_SSL_CLIENT_AUTH: required
  HIGHWATER_SASL_ENABLED_MECHANISMS: SCRAM-SHA-256,SCRAM-SHA-512
  HIGHWATER_AUTHORIZER_CLASS_NAME: org.apache.kafka.metadata.authorizer.StandardAuthorizer
  HIGHWATER_SUPER_USERS: User:CN=node;User:admin
  HIGHWATER_DEFAULT_REPLICATION_FACTOR: 3
  HIGHWATER_MIN_INSYNC_REPLICAS: 2
  HIGHWATER_REPLICA_LAG_TIME_MAX_MS: 5000

services:
  secrets:
    <<: *image
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [BUILDER_IMAGE, RUNTIME_IMAGE]
    user: root
    command: [bash, /make-secrets, /secrets/node, /secrets/client, broker-1, broker-2, broker-3]
    volumes:
      - ./secured/make-secrets:/make-secrets:ro
      - node-secrets:/secrets/node
      - client-secrets:/secrets/client

  broker-1:
    <<: *node
    environment:
      <<: *settings
      HIGHWATER_NODE_ID: 1
      HIGHWATER_ADVERTISED_LISTENERS: >-
        DOCKER://broker-1:9092,HOST://localhost:${BROKER_1_PORT:-9092},NODES://broker-1:9094
    ports:
      - 127.0.0.1:${BROKER_1_PORT:-9092}:19092
      - 127.0.0.1:${BROKER_1_HTTP_PORT:-9192}:8080
    volumes: ["broker-1:/var/lib/kafka/data", "node-secrets:/secrets/node:ro"]

  broker-2:
    <<: *node
    environment:
      <<: *settings
      HIGHWATER_NODE_ID: 2
      HIGHWATER_ADVERTISED_LISTENERS: >-
        DOCKER://broker-2:9092,HOST://localhost:${BROKER_2_PORT:-9093},NODES://broker-2:9094
    ports:
      - 127.0.0.1:${BROKER_2_PORT:-9093}:19092
      - 127.0.0.1:${BROKER_2_HTTP_PORT:-9193}:8080
    volumes: ["broker-2:/var/lib/kafka/data", "node-secrets:/secrets/node:ro"]

  broker-3:
    <<: *node
    environment:
      <<: *settings
      HIGHWATER_NODE_ID: 3
      HIGHWATER_ADVERTISED_LISTENERS: >-
        DOCKER://broker-3:9092,HOST://localhost:${BROKER_3_PORT:-9094},NODES://broker-3:9094
    ports:
      - 127.0.0.1:${BROKER_3_PORT:-9094}:19092
      - 127.0.0.1:${BROKER_3_HTTP_PORT:-9194}:8080
    volumes: ["broker-3:/var/lib/kafka/data", "node-secrets:/secrets/node:ro"]

  # Nobody has a password yet, so the first user is made with a node's certificate.
  first-user:
    <<: *image
    depends_on:
      broker-1: { condition: service_healthy }
      broker-2: { condition: service_healthy }
      broker-3: { condition: service_healthy }
    command: [sh, -c, highwater user set admin < /secrets/client/admin.password]
    environment:
      HIGHWATER_BOOTSTRAP_SERVER: broker-1:9094,broker-2:9094,broker-3:9094
      HIGHWATER_CLIENT_TLS_CA: /secrets/node/ca.crt
      HIGHWATER_CLIENT_TLS_CERT: /secrets/node/node.pem
    volumes: ["node-secrets:/secrets/node:ro", "client-secrets:/secrets/client:ro"]

  # A place to run the command line as admin: docker compose -f deploy/secured.yml exec client highwater topic list
  client:
    <<: *image
    depends_on:
      first-user: { condition: service_completed_successfully }
    command: [sleep, infinity]
    stop_signal: SIGKILL
    environment:
      HIGHWATER_BOOTSTRAP_SERVER: broker-1:9092,broker-2:9092,broker-3:9092
      HIGHWATER_COMMAND_CONFIG: /secrets/client/admin.properties
    volumes: ["client-secrets:/secrets/client:ro"]

volumes:
  broker-1:
  broker-2:
  broker-3:
  node-secrets:
  client-secrets:
