"""A passing condition gets an error that clients retry, and a lasting one an error that they show."""

import threading
import uuid

import pytest
from confluent_kafka import KafkaError, Producer, TopicPartition

from clients import admin, consumer, result, settings, take
from cluster import until
from damage import flip, positions, serves, single
from wire import Error, batch

COORDINATOR_LOAD_IN_PROGRESS, NOT_COORDINATOR = 14, 16
OFFSETS = "__consumer_offsets"
ONE_PARTITION = {"offsets.topic.num.partitions": 1}
LONG_SESSIONS = {"broker.session.timeout.ms": 30_000}


def delay_metadata(node, seconds):
    """Holds up what the node and the controller say to each other."""
    node.link.up.clear()
    threading.Timer(seconds, node.link.up.set).start()


@pytest.mark.beyond
def test_a_coordinator_that_has_yet_to_hear_of_its_job_does_not_deny_it(launch):
    cluster = launch(LONG_SESSIONS, split=True)
    topic = cluster.topic()
    with cluster[1].connect() as informed, cluster[2].connect() as late:
        cluster[2].link.up.clear()
        until(lambda: informed.coordinator("any"))
        group = next(f"group-{n}" for n in range(100) if informed.coordinator(f"group-{n}") == 2)
        assert late.committed(group, topic)[0] == COORDINATOR_LOAD_IN_PROGRESS
        assert late.join(group)[0] == COORDINATOR_LOAD_IN_PROGRESS
        cluster[2].link.up.set()
        while (answer := late.committed(group, topic)) != (Error.NONE, -1):
            assert answer[0] == COORDINATOR_LOAD_IN_PROGRESS
        assert informed.committed(group, topic)[0] == NOT_COORDINATOR


@pytest.mark.beyond
def test_a_commit_waits_for_its_coordinator_to_hear_of_a_new_topic(launch):
    cluster = launch(LONG_SESSIONS | ONE_PARTITION, split=True)
    coordinator, connection = cluster.at_coordinator("early")
    with cluster[coordinator % 3 + 1].connect() as other:
        cluster[coordinator].link.up.clear()
        assert other.create_topic("new", assignment=[(coordinator % 3 + 1,)]) == Error.NONE
    delay_metadata(cluster[coordinator], 0.05)
    assert connection.commit("early", "new", 5) in (Error.NONE, COORDINATOR_LOAD_IN_PROGRESS)
    assert connection.commit("early", "never", 5) == Error.UNKNOWN_TOPIC_OR_PARTITION


@pytest.mark.beyond
def test_a_consumer_that_starts_while_its_coordinator_is_unsure_reads_once_that_has_passed(launch):
    cluster = launch(ONE_PARTITION)
    coordinator, connection = cluster.at_coordinator("patient")
    cluster.await_state(OFFSETS, lambda state: len(state.isr) == 3)
    topic = cluster.topic([(coordinator,)])
    cluster.write(topic, [b"read", b"unread"])
    until(lambda: connection.commit("patient", topic, 1) == Error.NONE)
    others = [node for node in cluster.brokers.values() if node.id != coordinator]
    for node in others:
        node.pause()
    until(lambda: connection.committed("patient", topic)[0] == COORDINATOR_LOAD_IN_PROGRESS)
    source = consumer(cluster, "patient", bootstrap_servers=f"127.0.0.1:{cluster[coordinator].port}")
    source.assign([TopicPartition(topic, 0)])
    until(lambda: connection.heartbeat("patient", 1, "member") == NOT_COORDINATOR)
    assert connection.committed("patient", topic)[0] == COORDINATOR_LOAD_IN_PROGRESS
    for node in others:
        node.resume()
    assert take(source, 1)[0].value() == b"unread"
    source.close()


@pytest.mark.beyond
@pytest.mark.parametrize("where", ["offset", "record"])
def test_a_coordinator_does_not_load_past_damage(tmp_path, where):
    with single(tmp_path, **ONE_PARTITION) as node:
        node.start()
        assert serves(node)
        with node.connect() as connection:
            assert connection.create_topic("orders", 1, 1) == Error.NONE
            until(lambda: connection.coordinator("careful"))
            for offset in range(1, 6):
                until(lambda offset=offset: connection.commit("careful", "orders", offset) == Error.NONE)
        node.stop()
        (segment,) = node.segments(OFFSETS)
        flip(segment, positions(segment)[2] + (6 if where == "offset" else 70))
        node.start()
        assert serves(node)
        with node.connect() as connection:
            error, offset = connection.committed("careful", "orders")
        assert error == COORDINATOR_LOAD_IN_PROGRESS or (error, offset) == (Error.NONE, 5)


@pytest.mark.beyond
def test_a_consumer_beyond_the_limit_on_groups_is_told_and_an_old_group_goes_on(launch):
    cluster = launch(ONE_PARTITION | {"group.memory.max.bytes": 1 << 20})
    topic = cluster.topic()
    cluster.write(topic, [b"read", b"unread"])
    _, connection = cluster.at_coordinator("old")
    until(lambda: connection.commit("old", topic, 1) == Error.NONE)
    assert any(connection.commit(str(uuid.uuid4()), topic, 1) for _ in range(5000))
    # A group without offsets is smaller, so a few of them still fit.
    assert any(connection.join(str(uuid.uuid4()))[0] != Error.MEMBER_ID_REQUIRED for _ in range(10))

    new, old = consumer(cluster), consumer(cluster, "old")
    new.subscribe([topic]), old.subscribe([topic])
    assert until(lambda: (message := new.poll(0.2)) is not None and [message.error()])[0].code() == (
        KafkaError.GROUP_MAX_SIZE_REACHED
    )
    assert take(old, 1)[0].value() == b"unread"
    assert old.commit(asynchronous=False)[0].offset == 2
    new.close(), old.close()


@pytest.mark.beyond
def test_a_batch_behind_one_that_lacked_replicas_gets_the_same_refusal(launch):
    cluster = launch(split=True)
    topic = cluster.topic([(1, 2)], min_insync_replicas=2)
    with cluster[1].connect() as leader:
        producer = until(leader.producer_id)
        first, second, third = (batch([b"%d" % n], producer=(*producer, n)) for n in range(3))
        assert leader.produce(topic, first)[0] == Error.NONE
        cluster[2].kill()
        cluster.await_state(topic, lambda state: state.isr == {1}, via=1)
        assert leader.produce(topic, second)[0] == Error.NOT_ENOUGH_REPLICAS
        cluster[2].start()
        cluster.await_state(topic, lambda state: state.isr == {1, 2}, via=1)
        assert leader.produce(topic, third)[0] == Error.NOT_ENOUGH_REPLICAS
        assert [leader.produce(topic, data) for data in (second, third)] == [(Error.NONE, 1), (Error.NONE, 2)]


@pytest.mark.beyond
def test_an_idle_idempotent_producer_goes_on_when_its_topic_is_created_anew(launch):
    cluster, errors = launch({"auto.create.topics.enable": "false"}), []
    topic = cluster.topic()
    producer = Producer(settings(cluster, enable_idempotence=True))

    def send(value):
        producer.produce(topic, value, partition=0, on_delivery=lambda error, _: errors.append(error))

    send(b"old")
    assert producer.flush(30) == 0
    admin_client = admin(cluster)
    result(admin_client.delete_topics([topic]))
    cluster.topic(name=topic)
    send(b"new")
    assert producer.flush(30) == 0 and errors == [None, None]
    assert cluster.values(topic) == [b"new"]
