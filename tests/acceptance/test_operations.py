"""Administration of a cluster in which brokers come and go."""

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from clients import admin, result
from cluster import CONTROLLER, until
from schema import ask
from wire import EARLIEST, Error, batch

SHORT_SESSIONS = {"broker.session.timeout.ms": 3000, "broker.heartbeat.interval.ms": 500}
ELIGIBLE_LEADERS_NOT_AVAILABLE, ELECTION_NOT_NEEDED = 83, 84


def change(cluster, kind, name, setting, value):
    entry = ConfigEntry(setting, str(value), incremental_operation=AlterConfigOpType.SET)
    client = admin(cluster)
    result(client.incremental_alter_configs([ConfigResource(kind, name, incremental_configs=[entry])]))


def reassign(node, topic, replicas):
    wanted = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": replicas}]}]
    response = ask(node, "AlterPartitionReassignments", 0, topics=wanted, timeout_ms=20_000)
    return response.responses[0].partitions[0].error_code


def reassignments(node, topics=None):
    listed = ask(node, "ListPartitionReassignments", 0, topics=topics, timeout_ms=20_000).topics
    return [(t.name, set(p.replicas), p.adding_replicas, p.removing_replicas) for t in listed for p in t.partitions]


def test_a_reassignment_is_listed_until_it_is_cancelled_or_complete(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic([(1, 2)])
    cluster.write(topic, [b"a"])
    cluster[3].stop()
    assert reassign(cluster[1], topic, [1, 3]) == Error.NONE
    assert reassignments(cluster[2]) == [(topic, {1, 2, 3}, [3], [2])]
    assert reassignments(cluster[2], [{"name": topic, "partition_indexes": [1]}]) == []
    assert reassign(cluster[1], topic, None) == Error.NONE
    assert reassignments(cluster[2]) == []
    cluster.await_state(topic, lambda p: p.replicas == [1, 2])
    assert reassign(cluster[1], topic, [3]) == Error.NONE
    cluster[3].start()
    until(lambda: reassignments(cluster[1]) == [], 90)
    assert cluster.values(topic) == [b"a"]


def test_an_unclean_election_can_be_forced_once_a_replica_is_alive(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic([(1, 2)])

    def force():
        wanted = [{"topic": topic, "partitions": [0]}]
        response = ask(cluster[3], "ElectLeaders", 2, election_type=1, topic_partitions=wanted, timeout_ms=20_000)
        return response.replica_election_results[0].partition_result[0].error_code

    cluster.write(topic, [b"on both"])
    assert force() == ELECTION_NOT_NEEDED
    cluster[2].stop()
    cluster.write(topic, [b"only on 1"])
    cluster[1].stop()
    assert force() == ELIGIBLE_LEADERS_NOT_AVAILABLE
    cluster[2].start()
    until(lambda: 2 in cluster.metadata(topic, via=3)[0], 90)
    assert force() == Error.NONE
    assert cluster.values(topic) == [b"on both"]


def test_the_preferred_leader_is_restored_by_itself(launch):
    cluster = launch(SHORT_SESSIONS | {"leader.imbalance.check.interval.seconds": 1}, split=True)
    topic = cluster.topic()
    cluster[1].stop()
    cluster.await_state(topic, lambda p: p.leader in (2, 3))
    cluster[1].start()
    cluster.await_state(topic, lambda p: p.leader == 1 and p.epoch >= 2, via=2, seconds=90)


def test_settings_take_effect_without_a_restart(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic, large = cluster.topic([(1, 2)]), batch([bytes(2000)])
    with cluster[1].connect() as leader:
        assert leader.produce(topic, large)[0] == Error.NONE
        defaults = {"resource_type": 4, "resource_name": "", "configs": [{"name": "message.max.bytes", "value": "999"}]}
        assert ask(cluster[3], "IncrementalAlterConfigs", 1, resources=[defaults]).responses[0].error_code == 0
        until(lambda: leader.produce(topic, large)[0] == Error.MESSAGE_TOO_LARGE)
        change(cluster, "topic", topic, "max.message.bytes", 9999)
        until(lambda: leader.produce(topic, large)[0] == Error.NONE)
        cluster[2].stop()
        change(cluster, "topic", topic, "min.insync.replicas", 2)
        until(lambda: leader.produce(topic, large)[0] == Error.NOT_ENOUGH_REPLICAS)


@pytest.mark.parametrize("sleep, wake", [("stop", "start"), ("pause", "resume")])
def test_a_broker_that_slept_through_a_delete_and_a_create_keeps_no_old_data(launch, sleep, wake):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic()
    cluster.write(topic, [b"old"] * 3)
    getattr(cluster[3], sleep)()
    cluster.await_state(topic, lambda p: p.isr == {1, 2}, via=1)
    assert ask(cluster[1], "DeleteTopics", 5, topic_names=[topic], timeout_ms=20_000).responses[0].error_code == 0
    cluster.topic(name=topic)
    cluster.write(topic, [b"new"])
    getattr(cluster[3], wake)()
    cluster.await_state(topic, lambda p: p.isr == {1, 2, 3}, via=1, seconds=90)
    assert cluster[3].log_bytes(topic) == cluster[1].log_bytes(topic) and b"old" not in cluster[3].log_bytes(topic)


def test_deleted_records_stay_deleted_through_crashes_and_new_leaders(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic, client = cluster.topic(), admin(cluster)
    cluster.write(topic, [b"a", b"b", b"c"])
    cluster[3].stop()
    assert result(client.delete_records([TopicPartition(topic, 0, 2)])).low_watermark == 2
    for broker in 1, 2:
        cluster[broker].kill()
    for broker in 1, 2, 3:
        cluster[broker].start()
    cluster.await_state(topic, lambda p: p.isr == {1, 2, 3}, seconds=90)
    for broker in 1, 2, 3:
        assert (cluster.offset(topic, EARLIEST), cluster.values(topic)) == (2, [b"c"])
        cluster[broker].kill()


@pytest.mark.beyond
def test_without_a_controller_changes_time_out_and_descriptions_go_on(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic()
    cluster[CONTROLLER].kill()
    (refused,) = ask(cluster[1], "DeleteTopics", 5, topic_names=[topic], timeout_ms=100).responses
    assert refused.error_code == Error.REQUEST_TIMED_OUT and "nothing was changed" in refused.error_message
    assert reassignments(cluster[1]) == []
    with cluster[1].connect() as connection:
        assert connection.active_controller() is None
        cluster[CONTROLLER].start()
        until(lambda: connection.active_controller() == CONTROLLER)
    assert cluster.write(topic, [b"a"]) == 0
