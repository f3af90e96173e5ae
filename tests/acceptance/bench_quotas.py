"""How closely quotas and replication throttles hold their rate. bench.py runs this as its part `quotas`."""

import os
import subprocess
import time

from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

import clients
from bench import MIB
from cluster import BINARY, Cluster, until
from throttles import TOPIC, configure, entity, set_quotas, set_rate, stored_bytes
from wire import Error

RATE, SECONDS, RECORD_BYTES = 4 * MIB, 10, 1000
RECORDS = RATE * SECONDS // RECORD_BYTES
# A client may use one second of its quota at once, so a quota's rate is taken from after this share of the records.
WARM_UP = RECORDS // 6


def produce(cluster, topic, partitions, **settings):
    """Writes as fast as librdkafka does at its defaults, and returns when each record was acknowledged."""
    producer, value, times = Producer(clients.settings(cluster, **settings)), os.urandom(RECORD_BYTES), []

    def delivered(error, _):
        assert error is None, error
        times.append(time.monotonic())

    for number in range(RECORDS):
        producer.produce(topic, value, partition=number % partitions, on_delivery=delivered)
        if number % 100 == 0:
            producer.poll(0)
    assert producer.flush(120) == 0
    return times


def consume(cluster, topic, **settings):
    """Returns when each record arrived."""
    consumer, times = clients.consumer(cluster, **settings), []
    consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
    while len(times) < RECORDS:
        message = consumer.poll(30)
        assert message is not None and not message.error()
        times.append(time.monotonic())
    consumer.close()
    return times


def share_of_rate(times, stored):
    """The bytes are counted as the log has them, which is what a request carries but for its header."""
    return stored * (1 - WARM_UP / RECORDS) / (times[-1] - times[WARM_UP]) / RATE


def move(cluster, topic, targets):
    """Adds a replica to each partition, and returns the bytes per second from the request until all are in sync."""
    size, began = sum(stored_bytes(cluster[n], topic, len(targets)) for n in cluster.brokers), time.monotonic()
    with cluster[1].connect() as connection:
        for partition, replicas in enumerate(targets):
            assert connection.reassign(topic, replicas, partition) == Error.NONE
    until(lambda: all(len(state.isr) == 2 for state in cluster.metadata(topic, 1)[2].values()), 120, pause=0.05)
    return size / (time.monotonic() - began)


def drain(cluster):
    """Returns the bytes per second over the whole of a throttled `highwater broker drain`."""
    topic = cluster.topic([(1,)] * 4)
    produce(cluster, topic, 4)
    size, began = stored_bytes(cluster[1], topic, 4), time.monotonic()
    command = [BINARY, "broker", "drain", "1", "-b", cluster.bootstrap]
    subprocess.run([*command, "--throttle", str(RATE)], check=True, capture_output=True)
    seconds = time.monotonic() - began
    subprocess.run([*command, "--undo"], check=True, capture_output=True)
    return size / seconds


def quotas(root):
    """Each figure is the measured rate as a share of the one that was set."""
    with Cluster(root) as cluster:
        figures = {"quotas_drain_share": drain(cluster) / RATE}
        topic = cluster.topic(min_insync_replicas=2)
        set_quotas(cluster[1], entity(client="limited"), producer_byte_rate=RATE, consumer_byte_rate=RATE)
        written = produce(cluster, topic, 1, client_id="limited")
        stored = stored_bytes(cluster[1], topic, 1)
        figures |= {
            "quotas_produce_share": share_of_rate(written, stored),
            "quotas_fetch_share": share_of_rate(consume(cluster, topic, client_id="limited"), stored),
        }
        # One leader sends to two followers, and then two leaders send to one follower.
        for side, broker, targets in ("leader", 1, [(1, 2), (1, 3)]), ("follower", 3, [(1, 3), (2, 3)]):
            topic = cluster.topic([replicas[:1] for replicas in targets])
            produce(cluster, topic, len(targets))
            set_rate(cluster, broker, side, RATE)
            assert configure(cluster[1], TOPIC, topic, {f"{side}.replication.throttled.replicas": "*"}) == 0
            figures[f"quotas_move_{side}_share"] = move(cluster, topic, targets) / RATE
        return figures


PARTS = [quotas]
