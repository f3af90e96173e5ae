"""Drains, rebalances and the removal of brokers, by Highwater's commands and by the calls of Kafka's tools."""

import json
import signal
import subprocess

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from clients import admin
from cluster import BINARY, KAFKA_HOME, until
from damage import highwater
from ledger import Ledger
from schema import ask, versions
from wire import Error, array, pack, string

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="runs Highwater's commands")

REPLICA_NOT_AVAILABLE, LOG_DIR_NOT_FOUND = 9, 57
RATES = ["leader.replication.throttled.rate", "follower.replication.throttled.rate"]
REPLICA_LISTS = ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"]


def run(cluster, line, code=0):
    done = highwater(*line.split(), "-b", cluster.bootstrap)
    assert done.returncode == code, (line, done.stdout, done.stderr)
    return done.stderr if code else done.stdout


def listing(cluster):
    return json.loads(run(cluster, "broker list --json"))


def column(cluster, name):
    return {broker["id"]: broker[name] for broker in listing(cluster)["brokers"]}


def await_level(cluster):
    until(lambda: highwater("cluster", "rebalance", "--dry-run", "-b", cluster.bootstrap).returncode == 0, pause=0.1)


def bulky_topic(cluster, assignment):
    """A topic whose moves take a minute at the rate that these checks throttle to, 100 kB/s."""
    topic = cluster.topic(assignment)
    for partition in range(len(assignment)):
        for _ in range(60 // len(assignment)):
            cluster.write(topic, [b"x" * 100_000], partition)
    return topic


def test_a_cluster_is_rebalanced_drained_and_shrunk_under_load(launch):
    cluster = launch()
    await_level(cluster)
    topic = cluster.topic([(1, 2)] * 12, min_insync_replicas=2)
    with Ledger(cluster, topic, 12) as ledger:
        plan = json.loads(run(cluster, "cluster rebalance --dry-run --json"))
        assert (plan["replicas_copied"], plan["leaders_changed"]) == (8, 8)
        assert column(cluster, "replicas") == {1: 12, 2: 12, 3: 0}
        assert json.loads(run(cluster, "cluster rebalance --json"))["moved"] == len(plan["moves"])
        assert column(cluster, "replicas") == {1: 8, 2: 8, 3: 8}
        assert column(cluster, "leaders") == {1: 4, 2: 4, 3: 4}
        assert "Nothing would move" in run(cluster, "cluster rebalance --dry-run")
        ledger.progress()

        assert "holds 8 replicas" in run(cluster, "broker remove 1", code=1)
        assert "8 partitions moved" in run(cluster, "broker drain 1")
        assert column(cluster, "drain") == {1: "drained", 2: None, 3: None}
        assert ask(cluster[1], "DescribeLogDirs", 5, topics=None).results[0].is_cordoned
        assert "has 2 replicas" in run(cluster, "broker drain 2", code=1)
        assert "drained" in run(cluster, f"topic reassign {topic}/0 --to 1,2", code=1)
        run(cluster, "topic create later --partitions 3 --replication-factor 2")
        assert "is running" in run(cluster, "broker remove 1", code=1)
        ledger.progress()

        cluster[1].stop()
        assert run(cluster, "alias kafka-cluster unregister --id 1") == "Broker 1 is no longer registered.\n"
        assert column(cluster, "replicas") == {2: 15, 3: 15}
        assert "BROKER_ID_NOT_REGISTERED" in run(cluster, "broker remove 1", code=1)
        ledger.progress()

        cluster[1].start()
        until(lambda: column(cluster, "state").get(1) == "up", pause=0.1)
        run(cluster, "cluster rebalance")
        assert column(cluster, "replicas") == {1: 10, 2: 10, 3: 10}
        ledger.progress()

    summaries = run(cluster, "events")
    assert "broker 1: drained, with 8 partitions moved" in summaries
    assert "is under way" not in summaries
    assert run(cluster, "events --partitions").count("the drain of broker 1 is under way") == 16


def test_a_drain_outlives_its_command_and_its_controller_and_replaces_a_dead_broker(launch):
    cluster = launch()
    await_level(cluster)
    with cluster[1].connect() as connection:
        victim = connection.active_controller()
    kept, spare = (n for n in cluster.brokers if n != victim)
    topic = bulky_topic(cluster, [(kept, victim)] * 10)

    command = [BINARY, "broker", "drain", str(victim), "--throttle", "100kB", "-b", cluster.bootstrap]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        assert "of 10 partitions moved" in waiting.stderr.readline()
        waiting.send_signal(signal.SIGINT)
        assert "goes on" in waiting.stderr.read()
    assert waiting.returncode == 1
    until(lambda: column(cluster, "incoming")[spare] == 5, pause=0.1)
    assert json.loads(run(cluster, f"broker drain {victim} --undo --json")) == {"cancelled": True}
    assert column(cluster, "incoming")[spare] == 0 and listing(cluster)["operations"] == []

    run(cluster, f"broker drain {victim} --throttle 100kB --no-wait")
    cluster[victim].kill()
    until(lambda: column(cluster, "state")[victim] == "down", pause=0.1)
    (operation,) = listing(cluster)["operations"]
    assert (operation["broker"], operation["throttle"]) == (victim, 100_000)
    run(cluster, f"broker drain {victim} --throttle none")
    run(cluster, f"broker remove {victim}")
    assert column(cluster, "replicas") == {kept: 10, spare: 10}
    for partition in range(10):
        cluster.await_identical(topic, partition, (kept, spare))
    (failure,) = (line for line in run(cluster, "events").splitlines() if "partitions changed" in line)
    assert f"broker {victim}: " in failure


def test_a_broker_that_was_removed_while_it_was_frozen_stops(launch):
    cluster = launch({"broker.session.timeout.ms": 1500}, split=True)
    await_level(cluster)
    cluster[3].pause()
    cluster.bootstrap = f"127.0.0.1:{cluster[1].port}"
    until(lambda: column(cluster, "state")[3] == "down", pause=0.1)
    run(cluster, "broker remove 3")
    cluster[3].resume()
    assert cluster[3].process.wait(30) != 0
    assert "was removed from the cluster" in cluster[3].output.read_text()


def overrides(cluster, kind, name):
    client = admin(cluster)
    (future,) = client.describe_configs([ConfigResource(kind, str(name))]).values()
    return {key: entry.value for key, entry in future.result(30).items() if "throttled" in key and not entry.is_default}


def test_the_alias_of_kafkas_tool_throttles_cancels_and_verifies(cluster, tmp_path):
    await_level(cluster)
    topic = bulky_topic(cluster, [(1, 2)])
    (tmp_path / "topics.json").write_text(json.dumps({"version": 1, "topics": [{"topic": topic}]}))
    tool = "alias kafka-reassign-partitions"
    proposal = run(cluster, f"{tool} --generate --topics-to-move-json-file {tmp_path}/topics.json --broker-list 2,3")
    (tmp_path / "plan.json").write_text(proposal.splitlines()[-1])
    tool += f" --reassignment-json-file {tmp_path}/plan.json"

    assert f"reassignment for {topic}-0" in run(cluster, f"{tool} --execute --throttle 100000")
    assert overrides(cluster, "topic", topic) == dict(zip(REPLICA_LISTS, ["0:1,0:2", "0:3"]))
    assert overrides(cluster, "broker", 3) == dict.fromkeys(RATES, "100000")
    assert f"{topic}-0: replicas: 2,3,1. adding: 3. removing: 1." in run(cluster, f"{tool} --list")
    assert "still in progress" in run(cluster, f"{tool} --verify")
    assert "--additional" in run(cluster, f"{tool} --execute", code=1)
    assert "Successfully cancelled" in run(cluster, f"{tool} --cancel")
    assert overrides(cluster, "topic", topic) == overrides(cluster, "broker", 3) == {}
    until(lambda: "replica set is 1,2 rather than 2,3" in run(cluster, f"{tool} --verify"))

    run(cluster, f"{tool} --execute --throttle 1000000000")
    until(lambda: "is completed.\n\nClearing" in run(cluster, f"{tool} --verify"), pause=0.1)
    assert overrides(cluster, "topic", topic) == overrides(cluster, "broker", 3) == {}


def test_kafkas_own_tool_can_set_and_clear_all_three_throttles_of_a_broker(cluster):
    await_level(cluster)
    client = admin(cluster)
    names = [*RATES, "replica.alter.log.dirs.io.max.bytes.per.second"]
    for operation, value in (AlterConfigOpType.SET, "5000"), (AlterConfigOpType.DELETE, None):
        entries = [ConfigEntry(name, value, incremental_operation=operation) for name in names]
        changes = client.incremental_alter_configs([ConfigResource("broker", "2", incremental_configs=entries)])
        assert [future.result(30) for future in changes.values()] == [None]
        assert overrides(cluster, "broker", 2) == (dict.fromkeys(RATES, value) if value else {})


def test_a_replica_can_be_moved_only_to_the_directory_that_it_is_in(cluster):
    topic = cluster.topic([(1,), (2,)])
    own = ask(cluster[1], "DescribeLogDirs", 4, topics=None).results[0].log_dir
    for version in versions(cluster[1], "AlterReplicaLogDirs"):
        for path, expected in (own, [Error.NONE, REPLICA_NOT_AVAILABLE]), ("/other", [LOG_DIR_NOT_FOUND] * 2):
            dirs = [{"path": path, "topics": [{"name": topic, "partitions": [0, 1]}]}]
            (result,) = ask(cluster[1], "AlterReplicaLogDirs", version, dirs=dirs).results
            assert [partition.error_code for partition in result.partitions] == expected
    with cluster[1].connect() as connection:
        reader = connection.call(34, 0, array([string(own) + array([string(topic) + array([pack("i", 0)])])]))
    assert (reader.get("ii"), reader.string(), reader.get("iih")) == ((0, 1), topic, (1, 0, Error.NONE))
