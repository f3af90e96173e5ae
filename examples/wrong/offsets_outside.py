"""Repeats records: its writes are in a transaction, and its offsets are not."""

import json
import os

from confluent_kafka import Consumer, Producer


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
    producer.commit_transaction()
    consumer.commit(asynchronous=False)  # WRONG: the offsets must be sent to the transaction.
