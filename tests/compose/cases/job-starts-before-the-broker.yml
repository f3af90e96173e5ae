# A job that starts five seconds before the broker listens.
services:
  queue:
    image: highwater-test
    command: [bash, -c, "sleep 5 && exec /etc/kafka/docker/run"]
    environment:
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://queue:9500
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
  init:
    image: highwater-test
    depends_on: [queue]
    command: kafka-topics --bootstrap-server queue:9500 --create --topic parcels --partitions 4
