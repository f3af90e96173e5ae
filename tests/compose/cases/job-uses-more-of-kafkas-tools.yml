# A job that waits with cub, and reads what kafka-topics prints.
services:
  queue:
    image: highwater-test
    environment:
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://queue:9500
  init:
    image: highwater-test
    depends_on: [queue]
    entrypoint: [bash, -ec]
    command:
      - |
        cub kafka-ready -b queue:9500 1 30
        kafka-topics --bootstrap-server queue:9500 --create --topic parcels --partitions 4
        kafka-topics --bootstrap-server queue:9500 --describe --topic parcels | grep 'Topic: parcels.*PartitionCount: 4'
