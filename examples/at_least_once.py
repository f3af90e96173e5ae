"""At least once, with confluent-kafka: commit only when every write has been acknowledged.

Any error ends the process, and the next one goes on from the last commit.
"""

import json
import os

from confluent_kafka import Consumer, KafkaError, Producer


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
        "enable.idempotence": True,
    }
)
consumer.subscribe(["orders"])

while True:
    orders = [order for order in consumer.consume(100, timeout=0.1) if not order.error()]
    if not orders:
        continue
    results: list[KafkaError | None] = []
    for order in orders:
        producer.produce("shipments", ship(order.value()), order.key(), on_delivery=lambda e, _: results.append(e))
    producer.flush()
    if any(results):
        raise SystemExit(f"a shipment was not written: {results}")
    consumer.commit(asynchronous=False)
