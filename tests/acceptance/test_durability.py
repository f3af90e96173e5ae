"""Disks that are slow, full or failing. These checks need root, for strace and for a small tmpfs."""

import contextlib
import shutil
import subprocess
import time

import pytest
from confluent_kafka import TopicPartition

from clients import admin, result
from cluster import Cluster, stays, until
from test_disks import VALUES, filled, lose_tail
from test_failover import ALL, SHORT_SESSIONS
from wire import Error, batch, produce_request, produce_response

pytestmark = pytest.mark.beyond
KAFKA_STORAGE_ERROR = 56


@contextlib.contextmanager
def fsyncs(node, topic, tampering=None):
    """Gives a function that counts the node's fsyncs of the topic's segment, which strace may delay or fail."""
    trace = node.output.with_suffix(".trace")
    (segment,) = until(lambda: node.segments(topic))
    command = ["strace", "-f", "-o", trace, "-p", str(node.process.pid), "-P", segment, "-e", "trace=fdatasync"]
    command += ["-e", f"inject=fdatasync:{tampering}"] if tampering else []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
        try:
            assert "attached" in strace.stderr.readline()
            yield lambda: trace.read_text().count("fdatasync(")
        finally:
            strace.terminate()


@pytest.fixture
def small_disk(tmp_path):
    """A cluster in which broker 1 has 16 MiB, and a function that fills them with a file that it returns."""
    cluster = Cluster(tmp_path, SHORT_SESSIONS, split=True)
    disk = cluster[1].data
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)

    def fill():
        with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
            while ballast.write(bytes(4096)):
                pass
        return disk / "ballast"

    try:
        with cluster:
            yield cluster, fill
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("slow", [1, 3])
def test_with_flush_messages_1_a_write_waits_for_the_fsync_of_each_replica(launch, slow):
    cluster = launch(split=True)
    topic = cluster.topic(flush_messages=1)
    cluster.write(topic, [b"first"])
    with fsyncs(cluster[slow], topic, "delay_exit=1500ms") as count:
        began = time.monotonic()
        cluster.write(topic, [b"second"])
        assert time.monotonic() - began >= 1.5
        until(lambda: count() == 1)


def test_writes_that_come_together_share_an_fsync(launch):
    cluster = launch(split=True)
    topic = cluster.topic([(1,)], flush_messages=1)
    cluster.write(topic, [b"first"])
    with fsyncs(cluster[1], topic, "delay_exit=500ms") as count, contextlib.ExitStack() as stack:
        connections = [stack.enter_context(cluster[1].connect(60)) for _ in range(40)]
        for connection in connections:
            connection.send(0, 7, produce_request(topic, 0, batch([b"x"]), timeout_ms=60_000))
        assert {produce_response(connection.receive())[0] for connection in connections} == {Error.NONE}
        assert 1 <= count() < 20


def test_only_flush_ms_brings_an_fsync_without_further_writes(launch):
    cluster = launch(split=True)
    timed, plain = cluster.topic(flush_ms=1000), cluster.topic()
    cluster.write(timed, [b"a"]), cluster.write(plain, [b"a"])
    with fsyncs(cluster[2], timed) as timed_count, fsyncs(cluster[3], plain) as plain_count:
        cluster.write(timed, [b"b"]), cluster.write(plain, [b"b"])
        until(timed_count)
        stays(lambda: plain_count() == 0, 1)


def test_a_failed_fsync_acknowledges_nothing_and_hands_over(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic(flush_messages=1, min_insync_replicas=2)
    cluster.write(topic, [b"before"])
    with fsyncs(cluster[1], topic, "error=EIO"), cluster[1].connect() as leader:
        assert leader.produce(topic, batch([b"in doubt"]))[0] in (KAFKA_STORAGE_ERROR, Error.NOT_LEADER_OR_FOLLOWER)
    cluster.await_state(topic, lambda p: p.leader == 2 and p.isr == {2, 3}, via=2)
    cluster.write(topic, [b"after"])
    stays(lambda: cluster.metadata(topic, via=2)[2][0].isr == {2, 3}, 1)
    assert "Input/output error" in cluster[100].output.read_text()
    cluster[1].stop()
    assert not (cluster[1].data / "clean-stop.json").exists()
    cluster[1].start()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=2)
    cluster.await_identical(topic)
    assert [value for value in cluster.values(topic) if value != b"in doubt"] == [b"before", b"after"]


def test_a_full_disk_hands_over_and_rejoins_when_there_is_room(small_disk):
    cluster, fill = small_disk
    led, followed = (filled(cluster, [order], min_insync_replicas=2) for order in ((1, 2, 3), (2, 1, 3)))
    ballast = fill()
    with cluster[1].connect() as leader:
        assert leader.produce(led, batch([b"refused" * 10_000]))[0] == KAFKA_STORAGE_ERROR
    cluster.await_state(led, lambda p: p.leader == 2 and p.isr == {2, 3}, via=1)
    for topic in led, followed:
        cluster.write(topic, [b"after" * 10_000])
    cluster.await_state(followed, lambda p: p.isr == {2, 3}, via=1)
    assert "full" in cluster[100].output.read_text()
    created = cluster.topic(min_insync_replicas=2)
    cluster.write(created, [b"new"])
    ballast.unlink()
    for topic, values in (
        (led, [*VALUES, b"after" * 10_000]),
        (followed, [*VALUES, b"after" * 10_000]),
        (created, [b"new"]),
    ):
        cluster.await_state(topic, lambda p: p.isr == ALL, via=1)
        cluster.await_identical(topic)
        assert cluster.values(topic) == values


def test_the_only_replica_stays_readable_on_a_full_disk_also_after_a_restart(small_disk):
    cluster, fill = small_disk
    topic, large = filled(cluster, [(1,)]), batch([b"x" * 100_000])
    ballast = fill()
    for end in cluster[1].kill, cluster[1].stop, None:
        cluster.at_leader(topic, lambda leader: leader.produce(topic, large)[0] == KAFKA_STORAGE_ERROR)
        assert cluster.values(topic) == VALUES
        if end:
            end()
            cluster[1].start()
    ballast.unlink()
    assert cluster.at_leader(topic, lambda leader: leader.produce(topic, large) == (Error.NONE, len(VALUES)))


@pytest.mark.parametrize("harm", [lose_tail, lambda node, topic: shutil.rmtree(node.data / f"{topic}-0")])
def test_a_log_that_shrank_after_a_clean_stop_does_not_lead(launch, harm):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = filled(cluster, [(1, 2)], min_insync_replicas=2)
    cluster[2].stop(), cluster[1].stop()
    harm(cluster[1], topic)
    cluster[1].start()
    until(lambda: 1 in cluster.metadata(topic, via=3)[0])
    stays(lambda: cluster.metadata(topic, via=3)[2][0].leader == -1, 2)
    cluster[2].start()
    cluster.await_state(topic, lambda p: p.isr == {1, 2}, via=3)
    assert cluster.values(topic) == VALUES


def test_a_broker_keeps_its_logs_when_the_controllers_have_lost_theirs(launch):
    cluster = launch(SHORT_SESSIONS | {"cluster.id": "fixed"}, split=True)
    topic = filled(cluster)
    stored = cluster[1].log_bytes(topic)
    cluster[1].stop(), cluster[100].kill()
    shutil.rmtree(cluster[100].data)
    cluster[100].start(), cluster[1].start()
    assert cluster[1].process.wait(40) != 0
    assert all(cluster[n].log_bytes(topic) == stored for n in ALL)


def test_a_damaged_leader_epoch_does_not_win_an_election(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = filled(cluster, min_insync_replicas=2)
    for node in cluster.nodes.values():
        node.pause()
    for node in cluster.nodes.values():
        node.kill()
    with cluster[1].segments(topic)[0].open("r+b") as log:
        log.seek(len(batch(VALUES[:1])) * 50 + 12)
        log.write(b"\x40")
    cluster.start()
    cluster.await_state(topic, lambda p: p.isr == ALL and p.epoch > 0)
    assert cluster.write(topic, [b"next"]) == len(VALUES)
    cluster.await_identical(topic)
    assert cluster.values(topic) == [*VALUES, b"next"]


def test_deleting_records_makes_room_on_a_full_disk(small_disk):
    cluster, fill = small_disk
    topic, large = cluster.topic([(1,)], segment_bytes=1 << 20), batch([b"x" * 600_000])
    for _ in range(10):
        cluster.write(topic, [b"x" * 600_000])
    fill()
    cluster.at_leader(topic, lambda leader: leader.produce(topic, large)[0] == KAFKA_STORAGE_ERROR)
    client = admin(cluster)
    assert result(client.delete_records([TopicPartition(topic, 0, 9)])).low_watermark == 9
    assert cluster.at_leader(topic, lambda leader: leader.produce(topic, large) == (Error.NONE, 10))


def test_a_failover_does_not_wait_for_the_logs_of_a_large_new_topic(launch):
    cluster, count = launch(split=True), 1500
    topic, heir = cluster.topic([(1, 2)]), cluster[2]
    cluster.write(topic, [b"before"])

    def created():
        return len(list(heir.data.glob("large-*")))

    # At this pace the topic would take half a minute.
    command = ["strace", "-f", "-o", "/dev/null", "-p", str(heir.process.pid), "-e", "trace=/^mkdir"]
    command += ["-e", "inject=/^mkdir:delay_enter=20ms"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace, heir.connect() as connection:
        try:
            assert "attached" in strace.stderr.readline()
            with cluster[1].connect() as other:
                assert other.create_topic("large", assignment=[(2,)] * count) == Error.NONE
            until(created)
            cluster[1].kill()
            until(lambda: connection.produce(topic, batch([b"after"]))[0] == Error.NONE)
            assert connection.create_topic("small", assignment=[(2,)]) == Error.NONE
            assert connection.produce("small", batch([b"x"])) == (Error.NONE, 0)
            assert connection.produce("large", batch([b"x"]), count - 1)[0] == Error.NOT_LEADER_OR_FOLLOWER
            assert created() < count
        finally:
            strace.terminate()
    assert cluster.write("large", [b"x"], count - 1) == 0
    assert created() == count
