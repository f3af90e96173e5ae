"""Repeats records: it commits the offset of the last record, and not that of the next."""

import json
import os

from confluent_kafka import Consumer, Producer, TopicPartition


def ship(order: bytes | None) -> bytes:
    return json.dumps({"order": json.loads(order or b"null"), "carrier": "post"}).encode()


servers = os.environ["BOOTSTRAP_SERVERS"]
consumer = Consumer(
    {
        "bootstrap.servers": servers,
        "group.id": "shipping",
        "auto.offset.reset": "earliest",
        "session.timeout.ms": 6000,
        "heartbeat.interval.ms": 1000,
        "enable.auto.commit": False,
    }
)
producer = Producer(
    {
        "bootstrap.servers": servers,
        "socket.timeout.ms": 4000,
        "transactional.id": f"shipping-{os.environ.get('HIGHWATER_INSTANCE', '1')}",
    }
)
producer.init_transactions()
consumer.subscribe(["orders"])

while True:
    orders = [order for order in consumer.consume(100, timeout=0.1) if not order.error()]
    if not orders:
        continue
    producer.begin_transaction()
    for order in orders:
        producer.produce("shipments", ship(order.value()), order.key())
    ends = {order.partition() or 0: order.offset() or 0 for order in orders}  # WRONG: "+ 1" is missing.
    offsets = [TopicPartition("orders", partition, end) for partition, end in ends.items()]
    producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
    producer.commit_transaction()
