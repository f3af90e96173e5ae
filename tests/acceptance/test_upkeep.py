"""Retention, compaction, scrub and open files, with brokers that fail meanwhile."""

import json
import random
import resource
import subprocess
import time

import pytest
from confluent_kafka import Producer, TopicPartition

from clients import admin, consume, consumer, result, settings, take
from cluster import BINARY, stays, until
from test_cleanup import EAGER, contents, put
from test_cleanup import SETTINGS as QUICK_CLEANUP
from test_failover import ALL, SHORT_SESSIONS
from wire import EARLIEST, batches

SETTINGS = QUICK_CLEANUP | SHORT_SESSIONS
KAFKA_STORAGE_ERROR = 56


def stored(node, topic):
    """The records in a broker's own files. A swap may tear the view, so poll it."""
    return [record for found in batches(node.log_bytes(topic)) for record in found.records]


def stored_keys(node, topic):
    return {record.key for record in stored(node, topic)} - {b"filler"}


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def dump(path, *options):
    done = subprocess.run([BINARY, "log", "dump", path, "--json", *options], capture_output=True, check=False)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_batches_are_compacted(cluster, codec):
    topic = cluster.topic(**EAGER)
    producer = Producer(settings(cluster, compression_type=codec, linger_ms=200, enable_idempotence=True))
    for n in range(300):
        producer.produce(topic, b"%d" % n * 100, b"key-%d" % (n % 10), headers=[("n", b"%d" % n)])
    assert producer.flush(30) == 0

    def compacted():
        time.sleep(0.15)
        put(cluster, topic, filler=b"")
        return consume(cluster, topic, 1)[0].offset() == 290

    until(compacted)
    found = [(m.offset(), m.key(), m.value(), m.headers()) for m in consume(cluster, topic, 10)]
    assert found == [(n, b"key-%d" % (n % 10), b"%d" % n * 100, [("n", b"%d" % n)]) for n in range(290, 300)]
    assert any(found.codec for found in batches(cluster[1].log_bytes(topic)))


def test_compact_and_delete_does_both(cluster):
    topic = cluster.topic(**EAGER | {"cleanup_policy": "compact,delete", "retention_ms": 8000})
    put(cluster, topic, key=b"1"), put(cluster, topic, key=b"2")
    until(lambda: contents(cluster, topic) == [(1, b"key", b"2")])
    end = cluster.offset(topic)
    until(lambda: cluster.offset(topic, EARLIEST) == end)
    until(lambda: not any(node.log_bytes(topic) for node in cluster.brokers.values()))


@pytest.mark.beyond
def test_a_deleted_key_stays_deleted_when_a_replica_was_away_for_long(launch):
    cluster = launch(SETTINGS, split=True)
    topic = cluster.topic(delete_retention_ms=500, **EAGER)
    put(cluster, topic, gone=b"1", kept=b"1")
    cluster[3].stop()
    put(cluster, topic, gone=None)
    with_tombstone = [(1, b"kept", b"1"), (2, b"gone", None)]
    until(lambda: contents(cluster, topic) == with_tombstone)
    stays(lambda: contents(cluster, topic) == with_tombstone, 3)
    cluster[3].start()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=1)
    until(lambda: contents(cluster, topic) == with_tombstone[:1] and stored_keys(cluster[3], topic) == {b"kept"})
    cluster[1].stop(), cluster[2].stop()
    cluster.await_state(topic, lambda p: p.leader == 3)
    assert contents(cluster, topic) == with_tombstone[:1]


@pytest.mark.parametrize("start", [20, 23])
def test_a_follower_behind_the_log_start_begins_again_there(launch, start):
    cluster = launch(SETTINGS, split=True)
    topic, values = cluster.topic(), [b"%d" % n for n in range(30)]
    cluster.write(topic, values[:10])
    cluster[3].stop()
    cluster.write(topic, values[10:20]), cluster.write(topic, values[20:])
    client = admin(cluster)
    assert result(client.delete_records([TopicPartition(topic, 0, start)])).low_watermark == start
    cluster[3].start()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=1)
    assert [record.offset for record in stored(cluster[3], topic)] == list(range(20, 30))
    cluster[1].stop(), cluster[2].stop()
    cluster.await_state(topic, lambda p: p.leader == 3)
    assert (cluster.offset(topic, EARLIEST), cluster.values(topic)) == (start, values[start:])


@pytest.mark.beyond
def test_kill_9_during_compaction_loses_nothing(launch):
    slow = {"log.cleaner.io.max.bytes.per.second": 4_000_000, "log.cleaner.dedupe.buffer.size": 8192}
    cluster = launch(SETTINGS | slow, split=True)
    topic, latest = cluster.topic([(1,)], segment_bytes=1 << 20, **EAGER), {}
    directory, draw = cluster[1].data / f"{topic}-0", random.Random(1)

    def write():
        pairs = {f"key-{draw.randrange(400)}": draw.randbytes(2000) for _ in range(100)}
        put(cluster, topic, **pairs)
        latest.update({key.encode(): value for key, value in pairs.items()})

    def is_rewriting():
        write()
        deadline = time.monotonic() + 0.3
        while time.monotonic() < deadline:
            if any(directory.glob("*.staged")):
                return True
            time.sleep(0.002)
        return False

    for _ in range(6):
        until(is_rewriting)
        time.sleep(draw.random() * 0.1)
        cluster[1].kill()
        cluster[1].start()
        until(lambda: 1 in cluster.metadata(topic, via=1)[0])
        assert {record.key: record.value for record in cluster.read(topic)} == latest


@pytest.mark.beyond
def test_damage_without_a_good_copy_fails_only_its_range_until_one_returns(launch):
    cluster = launch(SETTINGS, split=True)
    topic, values = cluster.topic([(1, 2)]), [bytes([n]) * 1000 for n in range(10)]
    for value in values:
        cluster.write(topic, [value])
    cluster[2].stop(), cluster[1].stop()
    (segment,) = cluster[1].segments(topic)
    assert dump(segment.parent, "--quiet") == (0, [{"kind": "totals", "batches": 10, "records": 10, "problems": 0}])
    flip(segment, segment.stat().st_size * 45 // 100)
    code, (damage, _) = dump(segment.parent, "--quiet")
    assert (code, damage["kind"], damage["from"], damage["to"]) == (1, "damage", 4, 5)

    cluster[1].start()
    cluster.at_leader(topic, lambda leader: leader.fetch(topic, 4).error == KAFKA_STORAGE_ERROR)
    for offset, readable in (0, values[:4]), (5, values[5:]):
        records = cluster.at_leader(topic, lambda leader: leader.fetch(topic, offset).records)
        assert [record.value for record in records] == readable
    assert cluster.write(topic, [b"more"]) == 10

    cluster[2].start()
    cluster.await_identical(topic, replicas=(1, 2))
    assert cluster.values(topic) == [*values, b"more"]


@pytest.mark.beyond
def test_damage_that_a_new_follower_runs_into_is_repaired_at_once(launch):
    cluster = launch(SETTINGS, split=True)
    topic, values = cluster.topic(), [bytes([n]) * 1000 for n in range(10)]
    cluster[3].stop()
    for value in values:
        cluster.write(topic, [value])
    flip(cluster[1].segments(topic)[0], 4500)
    cluster[3].start()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=1)
    cluster.await_identical(topic)
    assert cluster.values(topic) == values


@pytest.mark.beyond
def test_flush_ms_moves_the_recovery_point_of_a_quiet_log(cluster):
    lazy, eager = cluster.topic(), cluster.topic(flush_ms=100)
    for topic in lazy, eager:
        cluster.write(topic, [b"text", b"\xff"])
    for node in cluster.brokers.values():
        until(lambda: dump(node.data / f"{eager}-0")[1][0]["recovery_point"] == 2)
    _, (partition, *rest) = dump(cluster[1].data / f"{lazy}-0", "--records")
    assert partition["recovery_point"] is None
    assert [line["value"] for line in rest if line["kind"] == "record"] == ["text", {"base64": "/w=="}]


@pytest.mark.beyond
def test_a_broker_holds_more_partitions_than_it_may_open_files(launch):
    cluster, count = launch(SETTINGS, split=True), 300
    for node in cluster.brokers.values():
        resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    topic = cluster.topic([(1, 2, 3)] * count, min_insync_replicas=3)
    producer = Producer(settings(cluster, enable_idempotence=True))
    for partition in range(count):
        producer.produce(topic, b"%d" % partition, partition=partition)
    assert producer.flush(60) == 0
    source = consumer(cluster)
    source.assign([TopicPartition(topic, partition, 0) for partition in range(count)])
    assert {(m.partition(), m.value()) for m in take(source, count)} == {(n, b"%d" % n) for n in range(count)}
    source.close()


@pytest.mark.beyond
def test_a_new_replica_copies_a_large_compacted_segment_without_a_setback(launch):
    """Every batch follows a gap, so each read for the follower ends at one."""
    cluster = launch(SETTINGS, split=True)
    topic = cluster.topic(**EAGER | {"segment_bytes": 1 << 24})
    cluster[3].stop()
    for number in range(40):
        put(cluster, topic, filler=b""), put(cluster, topic, **{f"key-{number}": bytes(100_000)})
    until(lambda: contents(cluster, topic)[-1][0] == 79 and stored(cluster[1], topic)[38].offset == 77)
    cluster[3].start()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=1)
    assert len(stored_keys(cluster[3], topic)) == 40
    assert "cannot copy" not in cluster[3].output.read_text()
