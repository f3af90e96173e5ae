"""Client quotas and replication throttles. How closely they hold their rates is measured by bench_quotas.py."""

import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Producer

import clients
from cluster import KAFKA_HOME, Cluster, free_port, stays, until
from schema import ask, versions
from test_lab import highwater
from test_metrics import values
from throttles import DEFAULT, TOPIC, alter_quotas, configure, entity, set_quotas, set_rate, stored_bytes
from wire import Error, batch, fetch_request, fetch_response, produce_request, produce_response

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Kafka allows ten seconds of burst")]

EXACT, MATCH_DEFAULT, ANY = 0, 1, 2
INVALID_REQUEST = 42
KINDS = ["producer_byte_rate", "consumer_byte_rate", "request_percentage"]
# Every connection of wire.py has this client id.
WIRE = entity(client="acceptance")
SETTINGS = {
    "connections.max.idle.ms": 1500,
    "socket.request.max.ms": 1500,
    "queued.max.request.bytes": 8 << 20,
    "replica.lag.time.max.ms": 4000,
}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("quotas"), SETTINGS)
    for node in cluster.brokers.values():
        node.http_port = free_port()
        node.config.write_text(f"{node.config.read_text()}http.listener=127.0.0.1:{node.http_port}\n")
    with cluster:
        until(lambda: alter_quotas(cluster[1], WIRE).error_code == 0, what="the feature level")
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    for who in described(running[1]):
        set_quotas(running[1], entity(**dict(who)), **dict.fromkeys(KINDS))


def describe(node, *components, strict=False, version=1):
    components = [dict(zip(("entity_type", "match_type", "match"), component)) for component in components]
    return ask(node, "DescribeClientQuotas", version, components=components, strict=strict)


def described(node, *components, **options):
    return {
        tuple((part.entity_type, part.entity_name) for part in entry.entity): {it.key: it.value for it in entry.values}
        for entry in describe(node, *components, **options).entries
    }


def produced(reader):
    """Returns the throttle time of a successful write, in Produce 5 to 7."""
    assert produce_response(reader)[0] == Error.NONE
    return reader.get("qqi")[2]


def write(connection, topic, size, version=7):
    return produced(connection.call(0, version, produce_request(topic, 0, batch([bytes(size)]))))


def fetch(connection, topic, offset, **options):
    """Returns the throttle time and the records."""
    reader = connection.call(1, 11, fetch_request(topic, 0, offset, **options))
    return int.from_bytes(reader.data[4:8], "big"), fetch_response(reader).records


def test_quotas_are_altered_and_filtered_as_kafka_configs_does_it(cluster):
    ann, each_user, app = ("user", "ann"), ("user", DEFAULT), ("client-id", "app")
    everyone = [(ann,), (each_user,), (app,), (ann, app), (ann, ("client-id", DEFAULT))]
    for who, version in zip(everyone, itertools.cycle(versions(cluster[1], "AlterClientQuotas"))):
        assert alter_quotas(cluster[1], entity(**dict(who)), version, consumer_byte_rate=10**9).error_code == 0
    set_quotas(cluster[2], entity(user="ann"), request_percentage=12.5, producer_byte_rate=1024)
    set_quotas(cluster[3], entity(user="ann"), consumer_byte_rate=None)
    assert alter_quotas(cluster[1], entity(user="bob"), validate_only=True, producer_byte_rate=1).error_code == 0

    for version in versions(cluster[1], "DescribeClientQuotas"):
        assert set(described(cluster[2], version=version)) == set(everyone)
    # The tool always sends a strict filter.
    assert described(cluster[1], ("user", EXACT, "ann"), strict=True) == {
        (ann,): {"producer_byte_rate": 1024, "request_percentage": 12.5}
    }
    for components, strict, expected in [
        ([("user", ANY, None)], True, [0, 1]),
        ([("user", MATCH_DEFAULT, None)], True, [1]),
        ([("client-id", ANY, None)], True, [2]),
        ([("user", EXACT, "ann"), ("client-id", ANY, None)], True, [3, 4]),
        ([("client-id", MATCH_DEFAULT, None), ("user", EXACT, "ann")], True, [4]),
        ([("user", EXACT, "ann")], False, [0, 3, 4]),
        ([("ip", ANY, None)], True, []),
        ([], True, []),
    ]:
        assert set(described(cluster[1], *components, strict=strict)) == {everyone[n] for n in expected}, components


def test_what_cannot_be_enforced_is_refused_with_its_cause(cluster):
    ann = entity(user="ann")
    for who, quotas, cause in [
        (entity(ip="127.0.0.1"), {"connection_creation_rate": 5}, "no quotas by IP address"),
        (ann, {"producer_byte_rate": 5, "controller_mutation_rate": 5}, 'no quota "controller_mutation_rate"'),
        (ann, {"producer_byte_rate": -1}, "greater than 0"),
        (ann, {"request_percentage": float("nan")}, "greater than 0"),
        (ann, {"consumer_byte_rate": 1.5}, "whole number"),
        (entity(group="readers"), {"producer_byte_rate": 5}, "no entity type"),
        (entity(user=""), {"producer_byte_rate": 5}, "1 to 1024 bytes"),
        (ann + entity(user="bob"), {"producer_byte_rate": 5}, "more than one user"),
        ([], {"producer_byte_rate": 5}, "needs a user"),
    ]:
        refused = alter_quotas(cluster[1], who, **quotas)
        assert refused.error_code == INVALID_REQUEST and cause in refused.error_message, refused
    assert described(cluster[1]) == {}
    assert describe(cluster[1], ("user", EXACT, None)).error_code == INVALID_REQUEST
    assert describe(cluster[1], ("group", ANY, None)).error_code == Error.UNSUPPORTED_VERSION


@pytest.mark.parametrize("version", [5, 7])
def test_a_write_over_the_quota_is_answered_at_once_and_mutes_until_the_quota_is_lifted(cluster, version):
    topic = cluster.topic()
    set_quotas(cluster[1], WIRE, producer_byte_rate=10_000)
    with cluster[1].connect() as connection:
        assert write(connection, topic, 100, version) == 0
        for size in 610_000, 10, 10:
            connection.send(0, version, produce_request(topic, 0, batch([bytes(size)])))
        assert 55_000 < produced(connection.receive()) < 61_000
        stays(lambda: cluster.offset(topic) == 2, 0.5)
        set_quotas(cluster[1], WIRE, producer_byte_rate=None)
        assert [produced(connection.receive()) for _ in range(2)] == [0, 0]
    assert values(cluster[1], "quota_throttle_seconds_total", quota="producer_byte_rate")[0] > 55


def test_a_mute_is_neither_idle_nor_stalled_and_unanswered_writes_all_arrive(cluster):
    topic = cluster.topic([(1,)])
    set_quotas(cluster[1], WIRE, producer_byte_rate=10_000)
    began = time.monotonic()
    with cluster[1].connect() as connection:
        for size in 35_000, 100, 100:
            connection.send(0, 7, produce_request(topic, 0, batch([bytes(size)]), acks=0), answered=False)
    until(lambda: cluster.offset(topic) == 3)
    assert time.monotonic() - began > 2.4


def test_muted_connections_neither_keep_memory_nor_are_closed_for_it(cluster):
    topic = cluster.topic([(1,)])
    set_quotas(cluster[1], WIRE, producer_byte_rate=1000)
    muted = []
    for _ in range(12):
        muted.append(cluster[1].connect())
        assert write(muted[-1], topic, 1_000_000) > 0
    producer = Producer(clients.settings(cluster, client_id="free"))
    for _ in range(12):
        producer.produce(topic, bytes(900_000))
    assert producer.flush(30) == 0 and cluster.offset(topic) == 24
    set_quotas(cluster[1], WIRE, producer_byte_rate=None)
    for connection in muted:
        with connection:
            assert write(connection, topic, 1) == 0


def test_the_most_specific_quota_applies_and_connections_share_it(cluster):
    topic = cluster.topic([(1,)])
    set_quotas(cluster[1], WIRE, producer_byte_rate=10**9)
    set_quotas(cluster[1], entity(user=DEFAULT), producer_byte_rate=1000)
    with cluster[1].connect() as one, cluster[1].connect() as other:
        assert 45_000 < write(one, topic, 50_000) < 50_000
        assert 90_000 < write(other, topic, 50_000) < 100_000
        set_quotas(cluster[1], entity(user="ANONYMOUS", client=DEFAULT), producer_byte_rate=10**9)
        assert write(one, topic, 50_000) == 0


def test_a_fetch_is_cut_to_the_quota_and_a_new_connection_waits_its_turn(cluster):
    topic = cluster.topic([(1,)])
    for size in 4000, 4000, 500_000, 10:
        cluster.write(topic, [bytes(size)])
    set_quotas(cluster[1], WIRE, consumer_byte_rate=10_000)
    with cluster[1].connect() as one, cluster[1].connect() as other:
        throttle, records = fetch(one, topic, 0, wait_ms=10_000, min_bytes=1 << 20)
        assert (throttle, len(records)) == (0, 2)
        throttle, records = fetch(one, topic, 2)
        assert throttle > 45_000 and len(records) == 1
        throttle, records = fetch(other, topic, 3, wait_ms=60_000)
        assert throttle > 40_000 and records == []
        set_quotas(cluster[1], WIRE, consumer_byte_rate=10**9)
        assert len(fetch(other, topic, 3)[1]) == 1


def test_librdkafka_is_told_of_its_throttle_and_loses_nothing(cluster):
    topic, throttles = cluster.topic([(1,)]), []
    records = [os.urandom(1000) for _ in range(400)]
    set_quotas(cluster[1], entity(client=DEFAULT), producer_byte_rate=200_000, consumer_byte_rate=200_000)
    report = {"throttle_cb": lambda event: throttles.append(event.throttle_time), "client.id": 'a"b'}
    producer = Producer(clients.settings(cluster, batch_size=20_000, enable_idempotence=True) | report)
    for record in records:
        producer.produce(topic, record)
    assert producer.flush(60) == 0 and max(throttles) > 0
    assert values(cluster[1], "quota_client_throttle_seconds_total", client_id='a"b', quota=KINDS[0])[0] > 0

    def read(_):
        return [message.value() for message in clients.consume(cluster, topic, len(records), client_id="reader")]

    # Two consumers with fetch sessions share one quota, so each is sometimes sent nothing.
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(read, range(2))) == [records] * 2
    assert time.monotonic() - began > 1


def test_request_time_is_throttled_by_a_second_at_most_and_waiting_is_free(cluster):
    topic = cluster.topic([(1,)])
    set_quotas(cluster[1], WIRE, request_percentage=20)
    with cluster[1].connect() as connection:
        assert [fetch(connection, topic, 0, wait_ms=400)[0] for _ in range(2)] == [0, 0]
    set_quotas(cluster[1], WIRE, request_percentage=0.0001)
    until(lambda: ask(cluster[1], "Metadata", 12, topics=None).throttle_time_ms == 1000)
    assert ask(cluster[1], "ApiVersions", 2).throttle_time_ms == 1000
    assert ask(cluster[1], "ListGroups", 4).throttle_time_ms == 1000


def test_the_command_sets_quotas_and_its_producer_waits_without_timing_out(cluster):
    def run(*words, **options):
        ran = highwater(*words, "-b", cluster.bootstrap, **options)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    run("quota", "set", "--for-client", "slow", "producer_byte_rate=10KB", "request_percentage=500")
    run("quota", "set", "--for-user", "ann", "--default-client", "consumer_byte_rate=1MiB")
    assert json.loads(run("quota", "list", "--json")) == [
        {"entity": {"client_id": "slow"}, "quotas": {"producer_byte_rate": 10_000, "request_percentage": 500}},
        {"entity": {"user": "ann", "client_id": None}, "quotas": {"consumer_byte_rate": 1 << 20}},
    ]
    assert run("quota", "list", "--for-user", "ann").split()[5:] == ["ann", "<default>", "-", "1048576", "-"]
    assert "producer_byte_rate of client id slow none -> 10000" in run("events")
    assert highwater("quota", "set", "producer_byte_rate=1", "-b", cluster.bootstrap).returncode == 2

    # The throttle time is longer than the request timeout, and without idempotence a timeout would repeat a record.
    topic = cluster.topic([(1,)])
    properties = ["client.id=slow", "request.timeout.ms=1500", "enable.idempotence=false", "batch.size=100"]
    began = time.monotonic()
    run("produce", topic, *(f"-X{it}" for it in properties), input=f"{'a' * 35_000}\n{'b' * 200}\n{'c' * 200}\n")
    assert time.monotonic() - began > 2.4 and [len(value) for value in cluster.values(topic)] == [35_000, 200, 200]
    run("quota", "unset", "--for-client", "slow")
    assert len(json.loads(run("quota", "list", "--json"))) == 1


@pytest.mark.parametrize(("side", "broker"), [("leader", 1), ("follower", 3)])
def test_a_replication_throttle_holds_a_new_replica_and_no_other(cluster, side, broker):
    throttled, free = cluster.topic([(1, 2)], min_insync_replicas=2), cluster.topic([(1,)])
    setting = f"{side}.replication.throttled.replicas"
    assert configure(cluster[1], TOPIC, throttled, {setting: "0-1"}) == Error.INVALID_CONFIG
    set_rate(cluster, broker, side, 1000)
    assert configure(cluster[1], TOPIC, throttled, {setting: f"0:{broker},0:2"}) == 0
    for topic in [throttled, free] * 10:
        cluster.write(topic, [bytes(100_000)])
    with cluster[1].connect() as connection:
        assert [connection.reassign(throttled, (1, 2, 3)), connection.reassign(free, (1, 3))] == [0, 0]
    cluster.await_state(free, lambda state: state.isr == {1, 3})
    until(lambda: stored_bytes(cluster[3], throttled, 1))
    cluster.write(throttled, [bytes(500_000)])
    stays(lambda: stored_bytes(cluster[3], throttled, 1) < 110_000, 1.2)
    assert not any(values(cluster[1], "suspicions"))

    # The replica joins under a load that is below its new rate, and from then on no rate applies to it.
    set_rate(cluster, broker, side, 1_000_000)
    until(lambda: cluster.write(throttled, [bytes(1000)]) and cluster.metadata(throttled)[2][0].isr == {1, 2, 3})
    set_rate(cluster, broker, side, 1)
    for _ in range(3):
        cluster.write(throttled, [bytes(500_000)])
    assert cluster.metadata(throttled)[2][0].isr == {1, 2, 3}
    cluster.await_identical(throttled)
    set_rate(cluster, broker, side, None)
