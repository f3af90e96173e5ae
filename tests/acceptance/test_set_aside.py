"""What a broker cannot account for is kept and reported, and goes with its topic or with age."""

import contextlib
import json
import shutil
import subprocess

import pytest

from clients import admin, result
from cluster import KAFKA_HOME, stays, until
from damage import highwater
from test_cleanup import EAGER, contents, put
from test_damage import VALUES, filled
from test_failover import ALL, SHORT_SESSIONS
from test_upkeep import SETTINGS, stored_keys

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="these know Highwater's files")


def set_aside(node):
    return b"".join(path.read_bytes() for path in sorted(node.data.glob("set-aside/*/*.log")))


def cuts(cluster):
    lines = highwater("events", "--json", "-b", cluster.bootstrap).stdout.splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == "truncated"]


@contextlib.contextmanager
def failing(node, calls, error):
    command = ["strace", "-f", "-o", "/dev/null", "-p", str(node.process.pid), "-e", f"trace={calls}"]
    with subprocess.Popen(
        [*command, "-e", f"inject={calls}:error={error}"], stderr=subprocess.PIPE, text=True
    ) as strace:
        try:
            assert "attached" in strace.stderr.readline()
            yield
        finally:
            strace.terminate()


def without_its_topic_id(cluster):
    """Broker 3 comes back with a log of which no small file is left."""
    topic = filled(cluster)
    cluster[3].kill()
    for path in (cluster[3].data / f"{topic}-0").glob("*.json"):
        path.unlink()
    cluster[3].start()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=3)
    cluster.await_identical(topic)
    return topic


def test_a_log_without_a_topic_id_is_set_aside_until_its_topic_is_deleted(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = without_its_topic_id(cluster)
    assert set_aside(cluster[3]) == cluster[1].log_bytes(topic)
    (cut,) = until(lambda: cuts(cluster))
    assert (cut["broker"], cut["first_offset"], cut["last_offset"]) == (3, 0, len(VALUES) - 1)
    client = admin(cluster)
    result(client.delete_topics([topic]))
    until(lambda: not any((cluster[3].data / "set-aside").iterdir()))


def test_what_was_set_aside_goes_with_age(launch):
    quick = {"log.set.aside.retention.ms": 5000, "log.retention.check.interval.ms": 200}
    cluster = launch(SHORT_SESSIONS | quick, split=True)
    without_its_topic_id(cluster)
    assert (cluster[3].data / "set-aside").exists()
    until(lambda: not any((cluster[3].data / "set-aside").iterdir()))


@pytest.mark.parametrize("name", ["aaa-0", "zzz-0", "{}-7"])
def test_a_copy_of_a_partitions_folder_is_neither_served_nor_touched(launch, name):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic([(1,)])
    cluster.write(topic, [b"old"])
    copy = shutil.copytree(cluster[1].data / f"{topic}-0", cluster[1].data / name.format(topic))
    before = {path.name: path.read_bytes() for path in copy.iterdir()}
    cluster.write(topic, [b"new"])
    cluster[1].stop(), cluster[1].start()
    assert cluster.values(topic) == [b"old", b"new"]
    client = admin(cluster)
    result(client.delete_topics([topic]))
    until(lambda: not cluster[1].segments(topic))
    cluster[1].stop(), cluster[1].start(), cluster.await_brokers()
    stays(lambda: {path.name: path.read_bytes() for path in copy.iterdir()} == before, 0.5)


def test_a_deletion_that_fails_is_tried_again(launch):
    cluster = launch(split=True)
    topic = filled(cluster)
    with failing(cluster[3], "/^rename", "ENOSPC"):
        client = admin(cluster)
        result(client.delete_topics([topic]))
        until(lambda: "cannot delete" in cluster[3].output.read_text())
        until(lambda: not cluster[3].segments(topic), what="room on a disk that is too full for a rename")
    until(lambda: not any(cluster[3].data.glob(f"{topic}-0")) and not any(cluster[3].data.glob("*.deleted")))


def test_after_an_unclean_election_the_replicas_of_a_compacted_topic_hold_the_same_keys(launch):
    cluster = launch(SETTINGS, split=True)
    topic = cluster.topic([(1, 2)], unclean_leader_election_enable="true", **EAGER)
    put(cluster, topic, first=b"1"), put(cluster, topic, key=b"1"), put(cluster, topic, last=b"1")
    cluster[2].stop()
    put(cluster, topic, key=b"2")
    until(lambda: (1, b"key", b"1") not in contents(cluster, topic))
    cluster[1].stop(), cluster[2].start()
    cluster.await_state(topic, lambda p: p.leader == 2, via=2)
    cluster[1].start()
    cluster.await_state(topic, lambda p: p.isr == {1, 2}, via=2)
    until(lambda: stored_keys(cluster[1], topic) == stored_keys(cluster[2], topic) == {b"first", b"key", b"last"}, 10)
    until(
        lambda: {cut["first_offset"] for cut in cuts(cluster)} == {0, 3},
        what="a report of the tail, and one of the rest",
    )
