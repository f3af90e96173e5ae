# A key and an authority in Java's stores, named as for the Apache and Confluent images. The test fills ./stores.
services:
  vault:
    image: highwater-test
    volumes: ["./stores:/etc/kafka/secrets:ro"]
    environment:
      KAFKA_NODE_ID: 4
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 4@localhost:9502
      KAFKA_CONTROLLER_LISTENER_NAMES: VOTE
      KAFKA_LISTENERS: SSL://:9501,VOTE://localhost:9502
      KAFKA_ADVERTISED_LISTENERS: SSL://vault:9501
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: SSL:SSL,VOTE:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: SSL
      KAFKA_SSL_KEYSTORE_FILENAME: node.p12
      KAFKA_SSL_KEYSTORE_CREDENTIALS: pass
      KAFKA_SSL_KEY_CREDENTIALS: pass
      KAFKA_SSL_TRUSTSTORE_FILENAME: trust.jks
      KAFKA_SSL_TRUSTSTORE_CREDENTIALS: pass
