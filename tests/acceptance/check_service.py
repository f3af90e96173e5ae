"""A service for test_check.py, which copies `orders` to `shipments`. Its arguments name its quirks."""

import fcntl
import json
import os
import sys
import time
import uuid

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

quirks = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
servers = {"bootstrap.servers": os.environ["BOOTSTRAP_SERVERS"]}
if "lock" in quirks:
    lock = open(quirks["lock"], "w")
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
if "create" in quirks:
    admin = AdminClient(servers)
    for creation in admin.create_topics([NewTopic(name, 1, 1) for name in ["orders", "shipments", "audit"]]).values():
        creation.exception()

settings = {"group.id": "copy", "enable.auto.commit": "store" in quirks, "enable.auto.offset.store": False}
if "protocol" in quirks:
    settings["group.protocol"] = quirks["protocol"]
consumer = Consumer({**servers, **settings, "auto.offset.reset": "latest" if "latest" in quirks else "earliest"})
transaction = {"transactional.id": quirks["transaction"] or str(uuid.uuid4())} if "transaction" in quirks else {}
producer = Producer({**servers, **transaction, **({"retries": 0} if "hang" in quirks else {})})
if transaction:
    producer.init_transactions()
if "assign" in quirks:
    consumer.assign([TopicPartition("orders", index) for index in range(int(quirks["assign"]))])
else:
    consumer.subscribe(["orders"])

while True:
    order = consumer.poll(1)
    if order is None or order.error():
        continue
    if transaction:
        producer.begin_transaction()
    errors = []
    key, value = order.key(), order.value()
    shipment = {"key": key, "value": value}
    if "json" in quirks:
        shipment = {"value": json.dumps({"order": json.loads(value)})}
    if "header" in quirks:
        shipment = {"headers": {"order": key}}
    copies = 0 if quirks.get("drop", "\0") in key.decode() else 2 if quirks.get("double", "\0") in key.decode() else 1
    for _ in range(copies):
        producer.produce(quirks.get("topic", "shipments"), **shipment, on_delivery=lambda e, _: errors.append(e))
    producer.flush()
    if any(errors):
        print("cannot write", flush=True)
        time.sleep(3600 if "hang" in quirks else 0)
        sys.exit(1)
    if transaction:
        offsets = [TopicPartition("orders", order.partition(), order.offset() + 1)]
        producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
        producer.commit_transaction()
    elif "store" in quirks:
        consumer.store_offsets(order)
    elif "latest" not in quirks:
        consumer.commit(order, asynchronous=False)
