"""Settings that change while the cluster runs: for the cluster, a broker, a group or a logger."""

import contextlib
import json
import subprocess
import time

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource

from clients import admin, result
from cluster import BINARY, CONTROLLER, KAFKA_HOME, until
from consumer_protocol import Member
from schema import ask
from test_aliases import Shell
from test_versions import alter, settings
from wire import EARLIEST, Error, batch

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="runs Highwater's command line")

TOPIC, BROKER, LOGGER, CLIENT_METRICS, GROUP = 2, 4, 8, 16, 32
SET, DELETE, APPEND = 0, 1, 2
ON_BROKER, ON_CLUSTER, IN_FILE, DEFAULT, ON_LOGGER, ON_GROUP = 2, 3, 4, 5, 6, 8
INVALID_REQUEST = 42
SETTINGS = {
    "log.retention.hours": 100,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 100,
    "log.cleaner.backoff.ms": 3_600_000,
    "offsets.topic.num.partitions": 1,
    "group.consumer.min.session.timeout.ms": 500,
    "group.consumer.min.heartbeat.interval.ms": 100,
}


def run(cluster, line):
    command = [BINARY, *line.split(), "-b", cluster.bootstrap]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def config(cluster, line):
    """The output of `highwater config`, which must succeed."""
    done = run(cluster, f"config {line}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def values(cluster, line):
    return [(it["value"], it["source"], it.get("brokers")) for it in json.loads(config(cluster, f"{line} --json"))]


@contextlib.contextmanager
def given(cluster, setting, owner=""):
    config(cluster, f"set {setting} {owner}")
    try:
        yield
    finally:
        config(cluster, f"unset {setting.split('=')[0]} {owner}")


def logs_a_closed_connection(node):
    """Whether the node says that a client has gone, which it does at the debug level."""
    with node.connect() as connection:
        connection.metadata("none")
        line = f"closing the connection from 127.0.0.1:{connection.socket.getsockname()[1]} "
    deadline = time.monotonic() + 0.5
    while line not in node.output.read_text() and time.monotonic() < deadline:
        time.sleep(0.02)
    return line in node.output.read_text()


def test_the_command_shows_where_each_value_comes_from(cluster):
    topic = cluster.topic()
    assert values(cluster, "get log.retention.ms") == [("360000000", "file", [1, 2, 3])]
    assert config(cluster, "get log.retention.ms").splitlines()[1].split() == [
        *("log.retention.ms", "file:log.retention.hours", "1,2,3", "360000000"),
        "default:log.retention.ms=604800000",
    ]
    with given(cluster, "log.retention.ms=70000", "--broker 2"), given(cluster, "log.retention.ms=60000"):
        assert values(cluster, "get log.retention.ms") == [("60000", "cluster", [1, 3]), ("70000", "broker", [2])]
        assert "Broker 2 keeps its own value" in run(cluster, "config set log.retention.ms=60000").stderr
        (own,) = json.loads(config(cluster, "get log.retention.ms --broker 2 --json"))
        assert [it["source"] for it in own["synonyms"]] == ["broker", "cluster", "file", "default"]
        listed = config(cluster, "list --broker 1")
        assert ["log.retention.ms", "cluster", "60000"] in [line.split() for line in listed.splitlines()]
        assert "fetch.max.bytes" not in listed and "fetch.max.bytes" in config(cluster, "list --broker 1 --all")
        with given(cluster, "retention.ms=80000", f"--topic {topic}"):
            until(lambda: values(cluster, f"list --topic {topic}") == [("80000", "topic", None)])
    assert values(cluster, "get log.retention.ms") == [("360000000", "file", [1, 2, 3])]
    assert "log.retention.ms" in run(cluster, "events").stdout


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("get log.retention.mz", 2, "did you mean log.retention.ms?"),
        ("set retention.ms=1", 2, "did you mean log.retention.ms?"),
        ("set log.retention.hours=1", 2, "set log.retention.ms instead"),
        ("set log.retention.bytes=1 log.roll.ms=soon --broker 1", 2, 'cannot be "soon"'),
        ("set node.id=4 --broker 1", 2, "cannot change while the cluster runs"),
        ("set min.insync.replicas=1 --broker 1", 2, "all replicas must agree"),
        ("set log.cleanup.policy=compact --broker 1", 2, "all replicas must agree"),
        ("set max.connections=0", 2, "can still connect"),
        ("set consumer.session.timeout.ms=1 --group g", 2, "from 500 to 60000"),
        ("set root=LOUD --broker-logger 1", 2, "use one of TRACE"),
        ("set log.roll.ms=1 --broker 9", 1, "broker 9 is not registered"),
        ("list --broker 9", 1, "broker 9 is not running"),
        ("list --broker 1 --topic t", 2, "cannot be used with"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(cluster, line, code, words):
    done = run(cluster, f"config {line}")
    assert (done.returncode, done.stdout) == (code, "") and words in done.stderr, done.stderr
    assert all(entry.config_source in (IN_FILE, DEFAULT) for entry in settings(cluster[1], BROKER, "1").values())


def test_a_brokers_value_takes_effect_on_that_broker_alone(cluster):
    topic, larger = cluster.topic([(1,), (2,)]), cluster.topic([(1,)], max_message_bytes=5000)

    def errors():
        for node, name, partition in (1, topic, 0), (2, topic, 1), (1, larger, 0):
            with cluster[node].connect() as leader:
                yield leader.produce(name, batch([bytes(2000)]), partition)[0]

    def change(operation, value):
        entry = ConfigEntry("message.max.bytes", value, incremental_operation=operation)
        result(client.incremental_alter_configs([ConfigResource("broker", "1", incremental_configs=[entry])]))

    client = admin(cluster)
    change(AlterConfigOpType.SET, "1000")
    assert list(errors()) == [Error.MESSAGE_TOO_LARGE, 0, 0]
    entry = result(client.describe_configs([ConfigResource("broker", "1")]))["message.max.bytes"]
    assert (entry.value, entry.source, entry.is_read_only) == ("1000", ConfigSource.DYNAMIC_BROKER_CONFIG.value, False)
    inherited = settings(cluster[1], TOPIC, topic, include_synonyms=True)["max.message.bytes"]
    assert [(it.name, it.source) for it in inherited.synonyms] == [("message.max.bytes", n) for n in (ON_BROKER, 5)]
    change(AlterConfigOpType.DELETE, None)
    assert list(errors()) == [0, 0, 0]


def test_alter_configs_replaces_a_brokers_settings_and_one_request_may_mix_resources(cluster):
    def own():
        return {name: e.value for name, e in settings(cluster[3], BROKER, "3").items() if e.config_source == ON_BROKER}

    def replace(*resources, **flags):
        resources = [
            {"resource_type": kind, "resource_name": name, "configs": [{"name": n, "value": v} for n, v in pairs]}
            for kind, name, *pairs in resources
        ]
        return [it.error_code for it in ask(cluster[3], "AlterConfigs", 2, resources=resources, **flags).responses]

    assert alter(cluster[1], BROKER, "3", ("log.roll.ms", SET, "9000000")).error_code == 0
    assert replace((BROKER, "3"), validate_only=True) == [0] and own() == {"log.roll.ms": "9000000"}
    mixed = [
        (TOPIC, cluster.topic([(1,)]), ("segment.ms", "soon")),
        (BROKER, "3", ("log.segment.bytes", "5000000")),
        (LOGGER, "3", ("root", "WARN")),
        (BROKER, ""),
    ]
    assert replace(*mixed) == [Error.INVALID_CONFIG, 0, INVALID_REQUEST, 0]
    assert own() == {"log.segment.bytes": "5000000"}
    assert replace((BROKER, "3")) == [0] and own() == {}


def test_a_limit_on_connections_applies_at_once_and_can_be_undone(cluster):
    def count_served(node):
        with contextlib.ExitStack() as stack:
            for served in range(8):
                try:
                    stack.enter_context(node.connect()).metadata("none")
                except OSError:
                    return served
            return 8

    for name in "max.connections", "max.connections.per.ip":
        with given(cluster, f"{name}=4", "--broker 2"):
            until(lambda: 0 < count_served(cluster[2]) <= 4)
            assert count_served(cluster[1]) == 8
        until(lambda: count_served(cluster[2]) == 8)


def test_the_cleaner_wakes_for_a_shorter_backoff(cluster):
    topic = cluster.topic([(1,)], cleanup_policy="compact", segment_bytes=100, min_cleanable_dirty_ratio=0)
    for value in b"a", b"b", b"c":
        cluster.write(topic, [value], keys=[b"key"])
    with given(cluster, "log.cleaner.backoff.ms=50", "--broker 1"):
        until(lambda: cluster.values(topic) == [b"b", b"c"])
        cluster.write(topic, [b"d"], keys=[b"key"])
        until(lambda: cluster.values(topic) == [b"c", b"d"])


def test_producers_expire_by_the_dynamic_setting(cluster):
    topic = cluster.topic([(1,)])
    cluster.write(topic, [b"a"], producer=(77, 0, 0))

    def producers():
        response = ask(cluster[1], "DescribeProducers", 0, topics=[{"name": topic, "partition_indexes": [0]}])
        return response.topics[0].partitions[0].active_producers

    assert producers()
    with given(cluster, "producer.id.expiration.ms=100"):
        until(lambda: not producers())


def test_a_full_index_starts_a_segment_that_retention_can_delete(cluster):
    topic = cluster.topic(segment_index_bytes=48, index_interval_bytes=0)
    now = int(time.time() * 1000)
    for step in range(10):
        cluster.write(topic, [b"x"], times=[now + step])
    for node in cluster.brokers.values():
        until(lambda: [int(path.stem) for path in node.segments(topic)] == [0, 4, 8])
    config(cluster, f"set retention.bytes=200 --topic {topic}")
    until(lambda: cluster.offset(topic, EARLIEST) == 4)


def test_jitter_spreads_the_rolls_of_partitions_and_not_of_replicas(cluster):
    topic = cluster.topic([(1, 2)] * 8, segment_ms=20_000, segment_jitter_ms=20_000)
    now = int(time.time() * 1000)

    def bases(node, partition):
        return tuple(int(path.stem) for path in cluster[node].segments(topic, partition))

    with cluster[1].connect() as leader:
        for partition in range(8):
            for step in range(20):
                assert leader.produce(topic, batch([b"x"], times=[now + step * 1000]), partition)[0] == 0
    assert len({bases(1, partition) for partition in range(8)}) > 1
    until(lambda: all(bases(1, partition) == bases(2, partition) for partition in range(8)))


def test_a_group_has_a_session_timeout_of_its_own(cluster):
    topic = cluster.topic([(1,)])
    config(cluster, "set consumer.session.timeout.ms=1000 consumer.heartbeat.interval.ms=200 --group quick")
    for node in cluster.brokers.values():
        entry = settings(node, GROUP, "quick")["consumer.session.timeout.ms"]
        assert (entry.value, entry.config_source) == ("1000", ON_GROUP)
    assert values(cluster, "get consumer.session.timeout.ms --group usual") == [("45000", "default", None)]
    usual, quick = (Member(cluster.at_coordinator(name)[1], name, "member", [topic]) for name in ("usual", "quick"))
    assert (usual.beat(), usual.interval, quick.beat(), quick.interval) == (0, 5000, 0, 200)

    def state(group):
        return result(client.describe_consumer_groups([group])).state.name

    client = admin(cluster)
    until(lambda: state("quick") == "EMPTY", 20)
    assert state("usual") != "EMPTY"

    def listed(*kinds):
        response = ask(cluster[2], "ListConfigResources", 1, resource_types=list(kinds))
        return response.error_code or {(it.resource_type, it.resource_name) for it in response.config_resources}

    assert listed(GROUP, CLIENT_METRICS) == {(GROUP, "quick")}
    assert listed() >= {(GROUP, "quick"), (TOPIC, topic), (BROKER, "3"), (LOGGER, "1")}
    assert listed(1) == Error.UNSUPPORTED_VERSION
    assert ask(cluster[2], "ListConfigResources", 0).config_resources == []
    config(cluster, "unset consumer.session.timeout.ms consumer.heartbeat.interval.ms --group quick")
    assert listed(GROUP) == set()


def test_loggers_change_what_one_broker_prints(cluster):
    node, network = cluster[1], "highwater_broker::network"
    assert settings(node, LOGGER, "2") == INVALID_REQUEST
    assert alter(node, LOGGER, "1", ("root", DELETE, None)).error_code == INVALID_REQUEST
    assert alter(node, LOGGER, "1", ("root", APPEND, "INFO")).error_code == INVALID_REQUEST
    assert alter(node, LOGGER, "1", ("root", SET, "DEBUG"), ("absent", SET, "INFO")).error_code == Error.INVALID_CONFIG
    assert alter(node, LOGGER, "1", ("root", SET, "DEBUG"), validate_only=True).error_code == 0
    assert {(it.value, it.config_source) for it in settings(node, LOGGER, "1").values()} == {("INFO", ON_LOGGER)}
    with given(cluster, "highwater_broker=debug", "--broker-logger 1"):
        assert values(cluster, f"get {network} --broker-logger 1") == [("DEBUG", "logger", None)]
        until(lambda: logs_a_closed_connection(node))
        assert not logs_a_closed_connection(cluster[2])
    assert not logs_a_closed_connection(node)


def test_kafka_configs(cluster, tmp_path):
    sh = Shell(tmp_path, cluster.bootstrap)
    broker = "kafka-configs $B --entity-type brokers --entity-name 2"
    done = sh(f"{broker} --alter --add-config log.cleaner.threads=2,log.retention.ms=9000000")
    assert done == "Completed updating config for broker 2.\n"
    sh(f"{broker} --alter --delete-config log.cleaner.threads")
    chain = "STATIC_BROKER_CONFIG:log.retention.hours=100, DEFAULT_CONFIG:log.retention.ms=604800000"
    chain = f"DYNAMIC_BROKER_CONFIG:log.retention.ms=9000000, {chain}"
    assert sh(f"{broker} --describe").splitlines() == [
        "Dynamic configs for broker 2 are:",
        f"  log.retention.ms=9000000 sensitive=false synonyms={{{chain}}}",
    ]
    sh(f"{broker} --alter --delete-config log.retention.ms")
    assert "  ssl.key.password=null sensitive=true synonyms={}" in sh(f"{broker} --describe --all")
    loggers = "kafka-configs $B --entity-type broker-loggers --entity-name 2"
    assert "broker-logger 2" in sh(f"{loggers} --alter --add-config highwater_log=WARN")
    assert "  highwater_log=WARN sensitive=false synonyms={}" in sh("kafka-configs $B --broker-logger 2 --describe")
    sh(f"{loggers} --alter --delete-config highwater_log")
    sh("kafka-configs $B --group idle --alter --add-config consumer.session.timeout.ms=50000")
    described = sh("kafka-configs $B --entity-type groups --describe")
    assert "Dynamic configs for group idle are:\n  consumer.session.timeout.ms=50000 " in described
    sh("kafka-configs $B --group idle --alter --delete-config consumer.session.timeout.ms")


def test_settings_outlast_restarts_and_loggers_need_no_controller(launch):
    cluster = launch(split=True)
    cluster[3].stop()
    until(lambda: run(cluster, "config list --broker 3 --timeout 2s").stderr.count("is not running"))
    config(cluster, "set logging.level=debug --broker 3")
    cluster[CONTROLLER].kill()
    assert alter(cluster[1], LOGGER, "1", ("root", SET, "DEBUG")).error_code == 0
    until(lambda: logs_a_closed_connection(cluster[1]))
    cluster[CONTROLLER].start()
    cluster[3].start()
    cluster.await_brokers()
    until(lambda: logs_a_closed_connection(cluster[3]))
    assert not logs_a_closed_connection(cluster[2])

    # A cluster-wide level reaches a node that is only a controller, which announces each new topic at the info level.
    config(cluster, "set logging.level=error")
    until(lambda: settings(cluster[1], LOGGER, "1")["root"].value == "ERROR")
    assert settings(cluster[3], LOGGER, "3")["root"].value == "DEBUG"
    before = cluster[CONTROLLER].output.read_text()
    cluster.topic(name="quiet")
    config(cluster, "unset logging.level")
    cluster.topic(name="announced")
    since = until(lambda: (text := cluster[CONTROLLER].output.read_text()[len(before) :]).count("announced") and text)
    assert "quiet" not in since
