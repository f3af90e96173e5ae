"""Highwater's own client, through its command line, beside librdkafka."""

import base64
import contextlib
import json
import subprocess
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, Producer

from clients import consume, consumer, settings, take
from cluster import BINARY, KAFKA_HOME, Cluster, free_port, until

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="drives Highwater's command line")

SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.heartbeat.interval.ms": 300,
    "group.consumer.min.heartbeat.interval.ms": 300,
    "offsets.topic.num.partitions": 3,
}
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
STRATEGIES = ["range", "roundrobin", "cooperative-sticky"]
SIX = [(1, 2, 3), (2, 3, 1), (3, 1, 2)] * 2
RECORDS = [
    (b"key", b"compressible " * 10_000, [("a", b"1"), ("a", None), ("b", b"\xff")]),
    (None, bytes(range(256)), []),
    (b"", None, []),
    (b"\x80", b"", []),
]


@pytest.fixture(params=["confluent-kafka", "kcat"])
def mock(request):
    """librdkafka's mock cluster, in a new and an old release. It lives as long as the client that asks for it."""
    if request.param == "confluent-kafka":
        host = Producer({"test.mock.num.brokers": 3, "log_level": 0})
        yield SimpleNamespace(bootstrap=",".join(f"{b.host}:{b.port}" for b in host.list_topics().brokers.values()))
        return
    command = ["kcat", "-P", "-t", "unused", "-b", f"127.0.0.1:{free_port()}", "-X", "test.mock.num.brokers=3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as host:
        yield SimpleNamespace(bootstrap=next(line for line in host.stderr if "replaced with" in line).split()[-1])
        host.kill()


def highwater(cluster, *arguments, lines=()):
    command = [BINARY, *arguments, "-b", cluster.bootstrap]
    return subprocess.run(command, input="\n".join(lines), text=True, capture_output=True, timeout=120, check=False)


def encode(data):
    return None if data is None else {"base64": base64.b64encode(data).decode()}


def decode(data):
    return base64.b64decode(data["base64"]) if isinstance(data, dict) else data if data is None else data.encode()


def our_write(cluster, topic, records, *options):
    lines = [
        json.dumps({"key": encode(k), "value": encode(v), "headers": [{"name": n, "value": encode(h)} for n, h in hs]})
        for k, v, hs in records
    ]
    ended = highwater(cluster, "produce", topic, "--json", *options, lines=lines)
    assert ended.returncode == 0, ended.stderr


def our_read(cluster, topic, *options):
    ended = highwater(cluster, "consume", topic, "--from-beginning", "--exit", "--json", *options)
    assert ended.returncode == 0, ended.stderr
    return [json.loads(line) for line in ended.stdout.splitlines()]


def their_write(cluster, topic, records, partition=-1, **more):
    producer = Producer(settings(cluster, linger_ms=50, **more))
    for key, value, headers in records:
        producer.produce(topic, value, key, partition=partition, headers=headers)
    assert producer.flush(30) == 0


def contents(record):
    return decode(record["key"]), decode(record["value"]), [(h["name"], decode(h["value"])) for h in record["headers"]]


@pytest.mark.parametrize("codec", CODECS)
def test_records_cross_both_ways(cluster, codec):
    ours, theirs = cluster.topic(), cluster.topic()
    our_write(cluster, ours, RECORDS, "-X", f"compression.type={codec}")
    assert [(m.key(), m.value(), m.headers() or []) for m in consume(cluster, ours, len(RECORDS))] == RECORDS
    their_write(cluster, theirs, RECORDS, compression_type=codec)
    assert [contents(record) for record in our_read(cluster, theirs)] == RECORDS
    for topic in ours, theirs:
        attributes = cluster[1].log_bytes(topic)[22]
        assert CODECS[attributes & 7] == codec


def test_keys_land_where_murmur2_random_puts_them(cluster):
    topic = cluster.topic([(1,), (2,), (3,)] * 2 + [(1,)])
    keys = {b""} | {bytes((n * 37 + i * 101) % 256 for i in range(1 + n % 19)) for n in range(400)}
    our_write(cluster, topic, [(key, b"ours", []) for key in keys])
    their_write(cluster, topic, [(key, b"theirs", []) for key in keys], partitioner="murmur2_random")
    placed = {"ours": {}, "theirs": {}}
    for record in our_read(cluster, topic):
        placed[record["value"]][decode(record["key"])] = record["partition"]
    assert placed["ours"] == placed["theirs"]
    assert placed["ours"].keys() == keys and set(placed["ours"].values()) == set(range(7))


@contextlib.contextmanager
def our_member(cluster, topic, group, strategy, output):
    command = [BINARY, "consume", topic, "-b", cluster.bootstrap, "--group", group, "--from-beginning"]
    if strategy == "consumer":
        command += ["--group-protocol", "consumer"]
    else:
        command += ["-X", f"partition.assignment.strategy={strategy}", "-X", "heartbeat.interval.ms=300"]
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as process:
        try:
            yield
        finally:
            process.terminate()
        assert process.wait(40) == 0


def their_member(cluster, group, strategy):
    """The strategy is a classic assignor, or "consumer" for the protocol of KIP-848."""
    if strategy != "consumer":
        return consumer(cluster, group, partition_assignment_strategy=strategy)
    options = {"group_protocol": "consumer", "auto_offset_reset": "earliest", "enable_auto_commit": False}
    return Consumer(settings(cluster, group_id=group, **options))


def describe(cluster, group):
    return json.loads(highwater(cluster, "group", "describe", group, "--json").stdout or '{"members": []}')


def shares(cluster, group):
    return sorted(len(member["partitions"]) for member in describe(cluster, group)["members"])


@pytest.mark.parametrize("leader", ["ours", "theirs"])
@pytest.mark.parametrize(
    ("strategy", "their_strategy"),
    [(each, each) for each in [*STRATEGIES, "consumer"]] + [("consumer", "cooperative-sticky"), ("range", "consumer")],
)
def test_a_mixed_group_shares_partitions(cluster, tmp_path, strategy, their_strategy, leader):
    topic, group, output = cluster.topic(SIX), f"mixed-{strategy}-{their_strategy}-{leader}", tmp_path / "output"
    theirs = their_member(cluster, group, their_strategy)

    def shares_are(expected):
        assert theirs.poll(0.05) is None
        return shares(cluster, group) == expected

    # The first to join leads a classic group, and so does the assigning.
    if leader == "theirs":
        theirs.subscribe([topic])
        until(lambda: shares_are([6]), what="librdkafka alone")
    with our_member(cluster, topic, group, strategy, output):
        if leader == "ours":
            until(lambda: shares_are([6]), what="our member alone")
            theirs.subscribe([topic])
        until(lambda: shares_are([3, 3]) and len(theirs.assignment()) == 3, what="equal shares")
        for partition in range(6):
            cluster.write(topic, [str(partition).encode()], partition)
        read = [message.value().decode() for message in take(theirs, 3)]
        theirs.commit(asynchronous=False)
        until(lambda: len(output.read_text().split()) >= 3, what="our member's records")
        assert sorted(read + output.read_text().split()) == list("012345")
    until(lambda: shares_are([6]), what="librdkafka to take over without reading anything again")
    theirs.close()


@pytest.mark.parametrize("strategy", ["consumer", "cooperative-sticky"])
def test_a_group_with_librdkafka_reads_each_record_once_through_kills(tmp_path, strategy):
    """The brokers die in turn, so each leader does, and the coordinator. No member loses a partition."""
    with Cluster(tmp_path / "cluster", SETTINGS) as cluster:
        topic, output, read, written = cluster.topic(SIX), tmp_path / "output", [], []
        theirs = their_member(cluster, "kills", "consumer")
        theirs.subscribe([topic])

        def poll():
            read.extend(message.value().decode() for message in theirs.consume(100, 0.1) if not message.error())
            return sorted(read + output.read_text().split())

        def pass_records():
            for partition in range(6):
                written.append(f"{len(written):03}")
                ended = highwater(cluster, "produce", f"{topic}/{partition}", lines=written[-1:])
                assert ended.returncode == 0, ended.stderr
            until(lambda: len(poll()) >= len(written), what="both members' records")
            assert poll() == written

        with our_member(cluster, topic, "kills", strategy, output):
            until(lambda: not poll() and shares(cluster, "kills") == [3, 3], what="equal shares")
            before = until(lambda: not poll() and (now := describe(cluster, "kills"))["state"] == "Stable" and now)
            for node in cluster.brokers.values():
                node.kill()
                pass_records()
                node.start()
                assert highwater(cluster, "wait", "healthy", "--timeout", "90s").returncode == 0
            after = describe(cluster, "kills")
            assert (after["epoch"], after["members"]) == (before["epoch"], before["members"])
            assert len(read) == len(written) / 2
        theirs.close()


def test_the_client_works_against_librdkafkas_mock_cluster(mock):
    for codec in CODECS:
        our_write(mock, "mocked/0", RECORDS, "-X", f"compression.type={codec}")
    assert [(m.key(), m.value(), m.headers() or []) for m in consume(mock, "mocked", 20)] == RECORDS * 5
    their_write(mock, "mocked", RECORDS, partition=1)
    assert [contents(record) for record in our_read(mock, "mocked/1")] == RECORDS
    group = ["--group", "g", "-X", "session.timeout.ms=6000"]
    assert len(our_read(mock, "mocked", *group)) == 24
    our_write(mock, "mocked/2", RECORDS[1:2], "-X", "acks=1")
    assert [record["partition"] for record in our_read(mock, "mocked", *group)] == [2]


@pytest.mark.parametrize("mock", ["confluent-kafka"], indirect=True)
def test_the_consumer_protocol_works_against_librdkafkas_mock_cluster(mock):
    """The mock cannot describe a group, so --exit could not tell whether more partitions are on their way."""
    command = ["consume", "mocked", "--group", "g", "--group-protocol", "consumer", "--from-beginning", "--json"]
    for partition, records in (0, RECORDS), (2, RECORDS[1:2]):
        our_write(mock, f"mocked/{partition}", records)
        ended = highwater(mock, *command, "-n", str(len(records)))
        assert [contents(json.loads(line)) for line in ended.stdout.splitlines()] == records, ended.stderr


def test_an_unreachable_advertised_address_is_named(tmp_path):
    astray = f"127.0.0.1:{free_port()}"
    cluster = Cluster(tmp_path)
    lines = cluster[3].config.read_text().splitlines()
    lines = [line.replace(f"127.0.0.1:{cluster[3].port}", astray) if "advertised" in line else line for line in lines]
    cluster[3].config.write_text("\n".join(lines) + "\n")
    with cluster:
        with cluster[1].connect() as connection:
            assert not connection.create_topic("astray", assignment=[(3,)], config={})
        assert highwater(cluster, "wait", "leader", "astray").returncode == 0
        for command in "produce", "consume":
            ended = highwater(cluster, command, "astray", "--timeout", "1h")
            assert ended.returncode == 1
            assert f"cannot connect to broker 3 at {astray}" in ended.stderr and "advertised.listeners" in ended.stderr
