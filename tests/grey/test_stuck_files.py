"""A file that hangs holds up only its own partition. The lag limit is so long that no election hides a stall."""

import shutil
import time

import pytest
from cluster import until
from confluent_kafka import Consumer, TopicPartition
from wire import batch, produce_request

from grey import ALL, COMPOSE, CREATE, HANG, READ, RENAME, SLOW, SYNC, WRITE, Grey

PATIENT = {"replica.lag.time.max.ms": 120_000}


@pytest.fixture(params=[2, 8], ids=["one data thread", "several data threads"])
def cluster(request, tmp_path):
    cluster = Grey(tmp_path, COMPOSE | PATIENT, apart=True)
    for node in cluster.nodes.values():
        node.env["SHIM_CORES"] = str(request.param)
    with cluster:
        yield cluster


def send(cluster, topic, partition=0, leader=1):
    """Sends a write, and does not wait for its answer."""
    connection = cluster[leader].connect(30)
    connection.send(0, 7, produce_request(topic, partition, batch([b"stuck"])))
    return connection


def assert_broker_1_serves(cluster):
    """It creates a topic, leads one partition and follows another, and answers Metadata and HTTP."""
    topic = cluster.topic([(1, 2, 3), (2, 1, 3)])
    for partition in (0, 1):
        assert cluster.time_to_write(topic, 1, 15, partition) is not None
    assert cluster.values(topic)[-1] == b"probe"
    assert [state.isr for state in cluster.metadata(topic, 1)[2].values()] == [ALL, ALL]
    assert cluster[1].http("/metrics", 15)[0] == 200


def test_hung_writes_of_a_leader_and_a_follower_stall_nothing_else(cluster):
    stuck = cluster.topic([(1, 2, 3)] * 20 + [(2, 1, 3)] * 20, name="stuck")
    cluster[1].disk(HANG, WRITE, "stuck-")
    waiting = [send(cluster, stuck, partition, 1 + partition // 20) for partition in range(40)]
    assert_broker_1_serves(cluster)
    assert "stuck/0" in cluster.cli("explain", "stuck/0", via=1)

    cluster[1].disk()
    for connection in waiting:
        with connection:
            connection.receive()
    for partition in range(40):
        until(lambda: cluster.values(stuck, partition) == [b"stuck"])


def test_a_hung_read_stalls_neither_other_partitions_nor_a_fetch_of_them(cluster):
    topic = cluster.topic([(1, 2, 3)] * 2)
    for partition in (0, 1):
        cluster.write(topic, [b"old %d" % partition], partition)
    cluster[1].disk(HANG, READ, f"{topic}-0")
    consumer = Consumer({"bootstrap.servers": cluster.bootstrap, "group.id": "g", "enable.auto.commit": False})
    consumer.assign([TopicPartition(topic, partition, 0) for partition in (0, 1)])
    assert consumer.poll(20).value() == b"old 1"
    assert_broker_1_serves(cluster)

    cluster[1].disk()
    assert consumer.poll(20).value() == b"old 0"
    consumer.close()


def test_a_fetch_of_only_a_partition_whose_read_hangs_is_answered(cluster):
    """A client sends one fetch at a time to a broker, so its other partitions would wait behind this one."""
    topic = cluster.topic()
    cluster.write(topic, [b"old"])
    cluster[1].disk(HANG, READ, f"{topic}-0")
    with cluster[1].connect(20) as connection:
        fetched = connection.fetch(topic, 0)
        assert (fetched.error, fetched.high_watermark, fetched.records) == (0, 1, [])
        cluster[1].disk()
        assert [record.value for record in until(lambda: connection.fetch(topic, 0).records)] == [b"old"]


def test_a_hung_read_does_not_keep_a_follower_from_catching_up_on_other_partitions(cluster):
    topic = cluster.topic([(1, 2, 3)] * 4)
    cluster[3].kill()
    cluster.await_state(topic, lambda state: state.isr == {1, 2})
    for partition in range(4):
        cluster.write(topic, [b"missed"], partition)
    cluster[1].disk(HANG, READ, f"{topic}-0")
    cluster[3].start()
    until(lambda: [len(state.isr) for state in cluster.metadata(topic, 1)[2].values()] == [2, 3, 3, 3])
    cluster[1].disk()
    cluster.await_state(topic, lambda state: state.isr == ALL)


def test_a_hung_truncation_stalls_nothing_else(cluster):
    topic = cluster.topic()
    cluster.write(topic, [b"kept"])
    for follower in (2, 3):
        cluster[follower].pause()
    with cluster[1].connect() as connection:
        connection.produce(topic, batch([b"lost"]), acks=1)
    cluster[1].kill()
    # If a follower were fenced first, broker 1 would stay eligible, and the partition would wait for it.
    until(lambda: any("broker 1: active -> fenced" in node.output.read_text() for node in cluster.nodes.values()))
    for follower in (2, 3):
        cluster[follower].kill()
    for follower in (2, 3):
        cluster[follower].start()
    assert cluster.time_to_write(topic, 2, 30) is not None

    cluster[1].disk(HANG, SYNC, f"{topic}-0")
    cluster[1].start()
    until(lambda: list(cluster[1].data.glob("set-aside/*")))
    assert_broker_1_serves(cluster)
    assert 1 not in cluster.metadata(topic, 2)[2][0].isr

    cluster[1].disk()
    cluster.await_state(topic, lambda state: state.isr == ALL)
    assert b"lost" not in cluster.values(topic)


def test_directories_that_cannot_be_made_or_removed_stall_nothing_else(cluster):
    cluster.topic(name="stuck-old")
    cluster[1].disk(HANG, CREATE | RENAME, "stuck-")
    cluster.cli("topic", "delete", "stuck-old", via=2)
    with cluster[2].connect(30) as admin:
        assert admin.create_topic("stuck-new", assignment=[(1, 2, 3)]) == 0
    assert_broker_1_serves(cluster)

    cluster[1].disk()
    assert cluster.time_to_write("stuck-new", 1, 15) is not None
    until(lambda: not cluster[1].segments("stuck-old"))


@pytest.mark.parametrize("apart", [True, False], ids=["broker", "broker and controller"])
def test_sigterm_ends_a_node_whose_whole_disk_hangs(launch, apart):
    cluster = launch(apart=apart)
    topic = cluster.topic()
    cluster.write(topic, [b"before"])
    cluster[1].disk(HANG)
    with send(cluster, topic):
        time.sleep(0.5)
        cluster[1].process.terminate()
        assert cluster.time_to_write(topic, 2, 12) is not None
        cluster[1].process.wait(20)
    assert cluster.values(topic)[0] == b"before"


def test_partitions_fail_over_while_the_disk_of_the_active_controller_hangs(launch):
    cluster = launch(apart=True)
    topic = cluster.topic()
    cluster[cluster.controller()].disk(HANG)
    # These changes fill the queue in front of its disk.
    for number in range(150):
        with cluster[2].connect(30) as admin:
            until(lambda: admin.create_topic(f"t{number}", assignment=[(2,)]) in (0, 36))
    cluster[1].kill()
    assert cluster.time_to_write(topic, 2, 7) is not None


def test_a_slow_disk_does_not_start_the_copy_of_a_compacted_log_again(launch):
    cluster = launch({"log.cleaner.backoff.ms": 100}, apart=True)
    topic = cluster.topic(
        cleanup_policy="compact",
        min_cleanable_dirty_ratio=0,
        segment_bytes=1 << 20,
        delete_retention_ms=0,
        segment_ms=200,
    )
    for number in range(1, 13):
        cluster.write(topic, [bytes(900_000)], keys=[b"%d" % number])
    tombstone = cluster.write(topic, [None], keys=[b"1"])

    def tombstone_is_gone():
        cluster.write(topic, [b"roll"], keys=[b"roll"])
        with cluster[1].connect() as connection:
            return all(record.value is not None for record in connection.fetch(topic, tombstone).records)

    until(tombstone_is_gone, 60, pause=0.3)
    cluster[3].kill()
    shutil.rmtree(cluster[3].data)
    cluster.await_state(topic, lambda state: state.isr == {1, 2})
    cluster[3].disk(SLOW, WRITE, f"{topic}-0", millis=150)
    cluster[3].start()
    cluster.await_state(topic, lambda state: state.isr == ALL, seconds=60)
    assert "starts again" not in cluster[3].output.read_text()


def test_a_leader_whose_reads_hang_is_replaced(launch):
    cluster = launch(apart=True)
    topic = cluster.topic()
    cluster.write(topic, [b"old"])
    cluster[1].disk(HANG, READ, f"{topic}-0")
    with pytest.raises(OSError), cluster[1].connect(1) as connection:
        connection.fetch(topic, 0)
    cluster.await_state(topic, lambda state: state.leader in (2, 3), via=2, seconds=12)
    assert "a read from its disk has waited" in cluster.cli("explain", f"{topic}/0", via=2)
    cluster[1].disk()
    cluster.await_state(topic, lambda state: state.isr == ALL)
