# Topics that a variable lists, as for the wurstmeister image.
services:
  queue:
    image: highwater-test
    environment:
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://queue:9500
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_CREATE_TOPICS: parcels:4:1,depots:1:1:compact
