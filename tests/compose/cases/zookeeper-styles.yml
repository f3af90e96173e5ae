# A ZooKeeper service in the manner of each of its images, with the health checks that people give it. The official one
# is an ensemble. Each has a broker of its own, without an id.
x-check: &check {interval: 1s, retries: 60}
x-member: &member
  image: highwater-test
  healthcheck: {<<: *check, test: "zkServer.sh status | grep -E 'Mode: (leader|follower)'"}
services:
  confluent:
    image: highwater-test
    environment: {ZOOKEEPER_CLIENT_PORT: 32181, ZOOKEEPER_TICK_TIME: 2000, KAFKA_OPTS: "-Dzookeeper.4lw.commands.whitelist=*"}
    volumes: ["confluent:/var/lib/zookeeper/data"]
    healthcheck: {<<: *check, test: "cub zk-ready localhost:32181 5 && zookeeper-shell localhost:32181 ls /"}
  bitnami:
    image: highwater-test
    user: "1001"
    environment: [ALLOW_ANONYMOUS_LOGIN=yes]
    volumes: ["bitnami:/bitnami"]
    healthcheck: {<<: *check, test: "nc -z localhost 2181 && echo srvr | nc localhost 2181 | grep 'Mode: standalone'"}
  wurstmeister:
    image: highwater-test
    volumes: ["wurstmeister:/opt/zookeeper-3.4.13/data"]
    healthcheck: {<<: *check, test: "echo ruok | nc -w 2 localhost 2181 | grep imok"}
  zoo1:
    <<: *member
    volumes: ["zoo1:/data"]
    environment:
      ZOO_MY_ID: 1
      ZOO_SERVERS: server.1=0.0.0.0:2888:3888;2181 server.2=zoo2:2888:3888;2181 server.3=zoo3:2888:3888;2181
  zoo2:
    <<: *member
    volumes: ["zoo2:/data"]
    environment:
      ZOO_MY_ID: 2
      ZOO_SERVERS: server.1=zoo1:2888:3888;2181 server.2=0.0.0.0:2888:3888;2181 server.3=zoo3:2888:3888;2181
  zoo3:
    <<: *member
    volumes: ["zoo3:/data"]
    environment:
      ZOO_MY_ID: 3
      ZOO_SERVERS: server.1=zoo1:2888:3888;2181 server.2=zoo2:2888:3888;2181 server.3=0.0.0.0:2888:3888;2181

  at-confluent:
    image: highwater-test
    depends_on: {confluent: {condition: service_healthy}}
    environment: {KAFKA_ZOOKEEPER_CONNECT: "confluent:32181", KAFKA_ADVERTISED_LISTENERS: "PLAINTEXT://at-confluent:9092"}
    volumes: ["at-confluent:/var/lib/kafka/data"]
  at-bitnami:
    image: highwater-test
    depends_on: {bitnami: {condition: service_healthy}}
    environment: [ALLOW_PLAINTEXT_LISTENER=yes, "KAFKA_CFG_ZOOKEEPER_CONNECT=bitnami:2181"]
    volumes: ["at-bitnami:/bitnami/kafka"]
  at-wurstmeister:
    image: highwater-test
    depends_on: [wurstmeister]
    environment: {KAFKA_ZOOKEEPER_CONNECT: "wurstmeister:2181", KAFKA_ADVERTISED_HOST_NAME: at-wurstmeister}
    volumes: ["at-wurstmeister:/kafka"]
  at-official:
    image: highwater-test
    depends_on: [zoo1, zoo2, zoo3]
    environment: {KAFKA_ZOOKEEPER_CONNECT: "zoo1,zoo2,zoo3/kafka", KAFKA_ADVERTISED_HOST_NAME: at-official}
    volumes: ["at-official:/var/lib/kafka"]

volumes:
  confluent:
  bitnami:
  wurstmeister:
  zoo1:
  zoo2:
  zoo3:
  at-confluent:
  at-bitnami:
  at-wurstmeister:
  at-official:
