"""librdkafka or kafka-python, as a client of `bench_felt.py`, which describes the arguments and the output.

Usage: python python_clients.py librdkafka|kafka-python BOOTSTRAP TOPIC COUNT|group [NAME=VALUE...]
"""

import os
import sys
import threading
import time

library, bootstrap, topic, mode, *pairs = sys.argv[1:]
overrides = dict(pair.split("=", 1) for pair in pairs)


def report(event):
    os.write(1, f"{event}\n".encode())


def librdkafka():
    from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition

    settings = {"bootstrap.servers": bootstrap} | overrides

    def write():
        producer = Producer(settings | {"enable.idempotence": True})
        while True:
            producer.produce(topic, b"x", partition=0, on_delivery=lambda error, _: error or report("acked"))
            producer.poll(0)
            time.sleep(0.002)

    def read():
        source = Consumer(settings | {"group.id": topic, "auto.offset.reset": "earliest"})
        if mode == "group":
            source.subscribe([topic])
        else:
            source.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(int(mode))])
        while True:
            if (message := source.poll(0.05)) and not message.error():
                report("read")
                if mode == "group":
                    try:
                        source.commit(asynchronous=False)
                        report("committed")
                    except KafkaException as error:
                        print(error, file=sys.stderr)

    return write, read


def kafka_python():
    from kafka import KafkaConsumer, KafkaProducer, TopicPartition
    from kafka.errors import KafkaError

    def settings(client):
        known = {name: int(value) for name, value in overrides.items() if name in client.DEFAULT_CONFIG}
        return {"bootstrap_servers": bootstrap.split(",")} | known

    def write():
        producer = KafkaProducer(**settings(KafkaProducer))
        while True:
            producer.send(topic, b"x", partition=0).add_callback(lambda _: report("acked"))
            time.sleep(0.01)

    def read():
        group = topic if mode == "group" else None
        source = KafkaConsumer(**settings(KafkaConsumer), group_id=group, auto_offset_reset="earliest")
        if group:
            source.subscribe([topic])
        else:
            source.assign([TopicPartition(topic, n) for n in range(int(mode))])
        while True:
            if source.poll(1000):
                report("read")
                if group:
                    try:
                        source.commit()
                        report("committed")
                    except KafkaError as error:
                        print(error, file=sys.stderr)

    return write, read


write, read = {"librdkafka": librdkafka, "kafka-python": kafka_python}[library]()
report("started")
threading.Thread(target=write, daemon=True).start()
read()
