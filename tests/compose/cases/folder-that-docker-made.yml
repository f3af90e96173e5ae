# A data folder that does not exist yet, so that Docker makes it for root.
services:
  queue:
    image: highwater-test
    volumes: ["./not-there-yet:/var/lib/kafka/data"]
    environment:
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://queue:9500
