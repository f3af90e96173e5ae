# An address that is given as a host and a port.
services:
  queue:
    image: highwater-test
    environment:
      KAFKA_ADVERTISED_HOST_NAME: queue
      KAFKA_ADVERTISED_PORT: 9092
  app:
    image: highwater-test
    depends_on: [queue]
    command: [bash, -c, "sleep 3 && echo parcel | highwater produce parcels -b queue:9092"]
