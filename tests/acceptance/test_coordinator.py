"""The group coordinator through faults, small clusters, static members and the end of offsets."""

import json
import shutil
import subprocess
import time

import pytest
from confluent_kafka import Consumer, KafkaException, TopicPartition

from clients import admin, consumer, result, settings, take
from cluster import CONTROLLER, Cluster, stays, until
from test_failover import ALL, SHORT_SESSIONS
from test_groups import SIX, await_shares
from wire import Error, pack, string

OFFSETS = "__consumer_offsets"
PRIVATE_API = 0x4857
COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE, NOT_COORDINATOR, FENCED_INSTANCE_ID = 14, 15, 16, 82


def commit(cluster, group, topic, offset):
    """Commits as a consumer without membership, at whichever broker coordinates."""
    until(lambda: cluster.at_coordinator(group)[1].commit(group, topic, offset) == Error.NONE, what="a commit")


def committed(cluster, group, topic):
    def attempt():
        error, offset = cluster.at_coordinator(group)[1].committed(group, topic)
        return not error and [offset]

    return until(attempt, what="a committed offset")[0]


def read_and_commit(cluster, group, topic):
    member = consumer(cluster, group)
    member.subscribe([topic])
    (message,) = take(member, 1)
    member.commit(message, asynchronous=False)
    member.close()
    return message.value()


def test_kcat_reads_each_record_once_through_a_coordinator_kill(launch, tmp_path):
    assert shutil.which("kcat"), "this check needs kcat"
    cluster = launch(SHORT_SESSIONS)
    topic, output = cluster.topic(), tmp_path / "kcat.out"
    values = [b"%d" % n for n in range(200)]
    command = ["kcat", "-b", cluster.bootstrap, "-u", "-G", "kcat", "-X", "auto.offset.reset=earliest"]
    with output.open("wb") as sink, (tmp_path / "kcat.err").open("wb") as log:
        reader = subprocess.Popen([*command, "-X", "auto.commit.interval.ms=100", topic], stdout=sink, stderr=log)
    try:
        cluster.write(topic, values[:100])
        until(lambda: committed(cluster, "kcat", topic) == 100, what="kcat's first commit")
        cluster[cluster.at_coordinator("kcat")[0]].kill()
        cluster.write(topic, values[100:])
        until(lambda: committed(cluster, "kcat", topic) == 200, 90, "kcat's commit at the next coordinator")
    finally:
        reader.terminate()
        reader.wait(60)
    assert output.read_bytes().split() == values


class Alone(Cluster):
    """One node, with nothing set but its addresses and its directory."""

    def __init__(self, root):
        super().__init__(root)
        self.brokers = self.nodes = {1: self[1]}
        self.bootstrap = f"127.0.0.1:{self[1].port}"
        lines = self._settings(self[1], split=False).items()
        self[1].config.write_text("".join(f"{key}={value}\n" for key, value in lines if not key.startswith("group.")))


@pytest.mark.beyond
def test_groups_work_on_one_broker_with_default_settings_and_outlive_its_crash(tmp_path):
    with Alone(tmp_path) as cluster:
        topic = cluster.topic([(1,)])
        cluster.write(topic, [b"a", b"b"])
        assert read_and_commit(cluster, "alone", topic) == b"a"
        cluster[1].kill()
        cluster[1].start()
        cluster.await_brokers()
        assert read_and_commit(cluster, "alone", topic) == b"b"


class Staggered(Cluster):
    def __enter__(self):
        self[CONTROLLER].start()
        return self

    def add(self, broker):
        self[broker].start()
        until(lambda: broker in self.metadata("none", via=broker)[0], 90, f"broker {broker} is up")


@pytest.mark.beyond
def test_a_group_made_on_the_first_broker_outlives_it_once_others_have_started(tmp_path):
    with Staggered(tmp_path, SHORT_SESSIONS, split=True) as cluster:
        cluster.add(1)
        topic = cluster.topic([(1,)])
        commit(cluster, "early", topic, 7)
        cluster.add(2)
        cluster.add(3)
        until(lambda: all(state.isr == ALL for state in cluster.metadata(OFFSETS, via=1)[2].values()), 90)
        victim, _ = cluster.at_coordinator("early")
        cluster[victim].kill()
        assert committed(cluster, "early", topic) == 7
        commit(cluster, "early", topic, 8)
        cluster.add(victim)
        cluster[1].kill()
        assert committed(cluster, "early", topic) == 8


def test_a_static_member_restarts_without_a_rebalance(cluster):
    topic, revoked = cluster.topic(SIX), []

    def start(instance, **callbacks):
        member = consumer(cluster, "static", group_instance_id=instance, session_timeout_ms=30_000)
        member.subscribe([topic], **callbacks)
        return member

    steady, restarting = start("steady", on_revoke=lambda *_: revoked.append(True)), start("restarting")
    await_shares([steady, restarting], [3, 3])
    share = restarting.assignment()
    revoked.clear()
    restarting.close()
    restarted = start("restarting")
    await_shares([steady, restarted], [3, 3])
    assert restarted.assignment() == share and not revoked
    for member in steady, restarted:
        member.close()


@pytest.mark.beyond
def test_rebalances_are_in_the_history_with_their_causes(cluster):
    topic = cluster.topic()
    cluster.write(topic, [b"a"])
    read_and_commit(cluster, "told", topic)

    def rebalances():
        with cluster[1].connect() as connection:
            reader = connection.call(PRIVATE_API, 0, json.dumps({"version": 1, "query": {"events": {}}}).encode())
        events = json.loads(bytes(reader.data[reader.at :]))["result"]["Ok"]["events"]["events"]
        ours = [event for event in events if event["subject"] == {"kind": "group", "group": "told"}]
        return len(ours) >= 2 and [(event["change"]["members"], event["reason"]["kind"]) for event in ours]

    assert until(rebalances) == [(1, "member_joined"), (0, "member_left")]


def test_a_replaced_static_member_stays_fenced_at_the_next_coordinator(launch):
    cluster = launch(SHORT_SESSIONS)
    victim, coordinator = cluster.at_coordinator("fence")
    _, generation, old = coordinator.join("fence", instance="only")
    assert coordinator.sync("fence", generation, old, "only") == Error.NONE
    error, same_generation, new = coordinator.join("fence", instance="only")
    assert (error, same_generation) == (Error.NONE, generation)
    cluster[victim].kill()
    _, coordinator = cluster.at_coordinator("fence")
    assert coordinator.heartbeat("fence", generation, old, "only") == FENCED_INSTANCE_ID
    assert coordinator.heartbeat("fence", generation, new, "only") == Error.NONE


def test_offsets_expire_unless_a_member_reads_their_topic(launch):
    cluster = launch({"offsets.retention.minutes": 1, "offsets.retention.check.interval.ms": 500})
    topic = cluster.topic()
    cluster.write(topic, [b"a"])
    member = consumer(cluster, "busy")
    member.subscribe([topic])
    member.commit(take(member, 1)[0], asynchronous=False)
    commit(cluster, "idle", topic, 1)
    began = time.monotonic()
    until(lambda: member.poll(0.5) or committed(cluster, "idle", topic) == -1, 120, "expiry")
    assert time.monotonic() - began > 55
    assert committed(cluster, "busy", topic) == 1
    member.close()
    client = admin(cluster)
    until(lambda: [group.group_id for group in client.list_consumer_groups().result().valid] == ["busy"])


def recreate(cluster, topic):
    client = admin(cluster)
    result(client.delete_topics([topic]))
    with next(node for node in cluster.brokers.values() if node.answers).connect() as connection:
        until(lambda: connection.create_topic(topic, 1, 1) == Error.NONE)


def test_deleting_a_topic_drops_its_offsets(cluster):
    doomed, kept = cluster.topic(), cluster.topic()
    for topic in doomed, kept:
        commit(cluster, "dropping", topic, 5)
    recreate(cluster, doomed)
    until(lambda: committed(cluster, "dropping", doomed) == -1)
    assert committed(cluster, "dropping", kept) == 5


@pytest.mark.beyond
def test_offsets_of_a_topic_that_was_replaced_while_their_coordinator_was_down_are_dropped(launch):
    cluster = launch(SHORT_SESSIONS | {"offsets.topic.replication.factor": 1}, split=True)
    doomed, kept = cluster.topic(), cluster.topic()
    for topic in doomed, kept:
        commit(cluster, "absent", topic, 5)
    coordinator, _ = cluster.at_coordinator("absent")
    cluster[coordinator].stop()
    recreate(cluster, doomed)
    cluster[coordinator].start()
    assert [committed(cluster, "absent", topic) for topic in (doomed, kept)] == [-1, 5]


@pytest.mark.beyond
@pytest.mark.parametrize("frozen", [True, False], ids=["paused", "cut_off"])
def test_a_deposed_coordinator_answers_nothing_even_before_it_hears_of_it(launch, frozen):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic()
    commit(cluster, "deposed", topic, 1)
    old, stale = cluster.at_coordinator("deposed")
    cluster[old].link.up.clear()
    if frozen:
        cluster[old].pause()
    with cluster[old % 3 + 1].connect() as other:
        new = until(lambda: (found := other.coordinator("deposed")) != old and found)
    with cluster[new].connect() as successor:
        until(lambda: successor.commit("deposed", topic, 2) == Error.NONE)

    if not frozen:
        # Its followers have left it by the time that the successor commits, and their word is on its way.
        until(lambda: stale.committed("deposed", topic)[0], 2, "a refusal")

    # It waits in the socket, so a paused broker finds it before anything else.
    stale.send(9, 2, string("deposed") + pack("i", -1))
    cluster[old].resume()
    refusals = COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE, NOT_COORDINATOR
    assert stale.receive().get("ih") in [(0, error) for error in refusals]
    assert stale.commit("deposed", topic, 99) in refusals
    assert stale.join("deposed")[0] in refusals
    # It cannot find out, and must not keep members waiting for that.
    until(lambda: stale.heartbeat("deposed", 1, "member") == NOT_COORDINATOR, 10)
    assert stale.commit("deposed", topic, 99) == NOT_COORDINATOR
    cluster[old].link.up.set()
    cluster.await_brokers()
    stays(lambda: committed(cluster, "deposed", topic) == 2, 1)


@pytest.mark.beyond
@pytest.mark.parametrize("fault", ["cut_off", "moved"])
def test_librdkafka_without_heartbeats_takes_its_offset_fetch_to_the_next_coordinator(launch, fault):
    cluster = launch(SHORT_SESSIONS | {"offsets.topic.num.partitions": 1}, split=True)
    topic = cluster.topic()
    cluster.write(topic, [b"a", b"b", b"c"])
    commit(cluster, "quiet", topic, 1)
    asking, reading = (consumer(cluster, "quiet") for _ in range(2))
    for client in asking, reading:
        assert client.committed([TopicPartition(topic, 0)], 30)[0].offset == 1
    old, _ = cluster.at_coordinator("quiet")
    cluster[old].link.up.clear()
    with cluster[old % 3 + 1].connect() as other:
        new = until(lambda: (found := other.coordinator("quiet")) != old and found)
    with cluster[new].connect() as successor:
        until(lambda: successor.commit("quiet", topic, 2) == Error.NONE)
    with cluster[old].connect() as stale:
        if fault == "moved":
            cluster[old].link.up.set()
            until(lambda: stale.coordinator("quiet") == new)
        until(lambda: stale.heartbeat("quiet", 1, "member") == NOT_COORDINATOR)

    reading.assign([TopicPartition(topic, 0)])
    assert asking.committed([TopicPartition(topic, 0)], 40)[0].offset == 2
    # The records are another matter: their leader may be the broker that is cut off.
    cluster[old].link.up.set()
    assert take(reading, 1)[0].value() == b"c"
    for client in asking, reading:
        client.close()


def test_a_commit_without_enough_replicas_is_refused_and_the_last_one_stays_readable(launch):
    cluster = launch(SHORT_SESSIONS | {"min.insync.replicas": 2, "offsets.topic.num.partitions": 1}, split=True)
    topic = cluster.topic()
    commit(cluster, "short", topic, 1)
    leader, coordinator = cluster.at_coordinator("short")
    for broker in ALL - {leader}:
        cluster[broker].kill()
    cluster.await_state(OFFSETS, lambda state: state.isr == {leader})
    assert coordinator.commit("short", topic, 2) == COORDINATOR_NOT_AVAILABLE
    assert coordinator.committed("short", topic) == (Error.NONE, 1)


@pytest.mark.beyond
def test_a_consumer_of_a_group_protocol_that_is_turned_off_is_refused_at_once(launch):
    cluster = launch({"group.coordinator.rebalance.protocols": "classic"})
    member = Consumer(settings(cluster, group_id="newer", group_protocol="consumer"))
    member.subscribe([cluster.topic()])
    with pytest.raises(KafkaException, match="version not supported"):
        raise KafkaException(member.poll(20).error())
    member.close()
