"""Loses records: it takes a flush for a success, and its producer does not retry."""

import json
import os

from kafka import KafkaConsumer, KafkaProducer


def ship(order: bytes | None) -> bytes:
    return json.dumps({"order": json.loads(order or b"null"), "carrier": "post"}).encode()


servers = os.environ["BOOTSTRAP_SERVERS"].split(",")
consumer = KafkaConsumer(
    "orders",
    bootstrap_servers=servers,
    group_id="shipping",
    auto_offset_reset="earliest",
    session_timeout_ms=6000,
    heartbeat_interval_ms=1000,
    enable_auto_commit=False,
)
producer = KafkaProducer(bootstrap_servers=servers, request_timeout_ms=4000, enable_idempotence=False, retries=0)

while True:
    orders = [order for batch in consumer.poll(timeout_ms=60_000).values() for order in batch]
    if not orders:
        continue
    for order in orders:
        producer.send("shipments", ship(order.value), order.key)
    producer.flush()  # WRONG: this also returns when writes have failed.
    consumer.commit()
