"""The controller quorum: whom it takes for dead, and what it keeps through kills, wiped disks and purged logs."""

import contextlib
import itertools
import random
import shutil
import subprocess
import threading
import time

import pytest

from cluster import CLUSTER_ID, CONTROLLER, Cluster, Node, stays, until
from wire import Error

pytestmark = pytest.mark.beyond

ALL = {1, 2, 3}
ONE_EACH = [(1, 2, 3), (2, 3, 1), (3, 1, 2)]
# Longer than any wait here, so that whatever happens is not the work of a timeout.
NO_TIMEOUTS = {"broker.session.timeout.ms": 600_000, "controller.quorum.fetch.timeout.ms": 600_000}
FREQUENT_SNAPSHOTS = {"metadata.log.max.entries.between.snapshots": 20}
# Preloaded into the nodes: while the file FLAG exists, each fsync takes a second longer.
SLOW_DISK = """
#include <sys/syscall.h>
#include <unistd.h>
static int slowly(long call, int file) { if (!access(FLAG, F_OK)) sleep(1); return syscall(call, file); }
int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
"""


def active_controller(cluster, via):
    def ask():
        with cluster[via].connect() as connection:
            return connection.active_controller()

    return until(ask, what="an active controller")


def create(cluster, via, name):
    with cluster[via].connect() as connection:
        return connection.create_topic(name, assignment=[(via,)])


def missing(cluster, via, topics):
    with cluster[via].connect() as connection:
        return [topic for topic in topics if not connection.metadata(topic)[2]]


def undisturbed(cluster, topic, brokers=ALL):
    """Whether every partition still has its first leader and its whole ISR."""
    seen = [cluster.metadata(topic, via) for via in brokers]
    return all(live == ALL and all(p.epoch == 0 and p.isr == ALL for p in found.values()) for live, _, found in seen)


def settled(cluster, assignment=ONE_EACH):
    topic = cluster.topic(assignment)
    until(lambda: not any(missing(cluster, via, [topic]) for via in ALL))
    return topic


@pytest.mark.parametrize("is_controller", [False, True], ids=["broker", "active_controller"])
def test_a_killed_node_is_fenced_without_any_timeout(launch, is_controller):
    cluster = launch(NO_TIMEOUTS)
    active = active_controller(cluster, 1)
    victim = active if is_controller else active % 3 + 1
    others = ALL - {victim}
    topic = cluster.topic([(victim, *others)])
    cluster[victim].kill()
    cluster.await_state(topic, lambda p: p.leader in others and p.isr == others)
    cluster.write(topic, [b"after"])


def test_a_stopping_controller_hands_over(launch):
    cluster = launch(NO_TIMEOUTS)
    active = active_controller(cluster, 1)
    cluster[active].stop()
    assert cluster[active].process.returncode == 0
    assert create(cluster, active % 3 + 1, "after") == Error.NONE


@pytest.mark.parametrize("fault", ["frozen", "cut_off"])
def test_silence_does_not_fence_before_the_session_ends(launch, fault):
    cluster = launch({"broker.session.timeout.ms": 9000}, split=True)
    topic = settled(cluster)
    cluster[1].pause() if fault == "frozen" else cluster[1].link.up.clear()
    stays(lambda: undisturbed(cluster, topic, (2, 3)), 6)
    cluster.await_state(topic, lambda p: p.leader in (2, 3), via=2)


def test_a_broker_whose_connection_is_reset_is_not_fenced(launch):
    cluster = launch(split=True)
    topic = settled(cluster)
    for broker in 1, 2, 3, 1, 2, 3:
        cluster[broker].link.sever()
        stays(lambda: undisturbed(cluster, topic), 0.5)
        assert cluster[broker].link.sockets, "it has dialled again"


def test_a_second_live_process_with_the_same_id_is_refused(launch, tmp_path):
    cluster = launch(split=True)
    topic = settled(cluster)
    (tmp_path / "twin").mkdir()
    original, twin = cluster[1], Node(tmp_path / "twin", 1)
    config = original.config.read_text().replace(f"log.dirs={original.data}", f"log.dirs={twin.data}")
    for old, new in (original.port, twin.port), (original.internal_port, twin.internal_port):
        config = config.replace(f":{old}", f":{new}")
    twin.config.write_text(config)
    twin.start()
    try:
        assert twin.process.wait(40) != 0
    finally:
        twin.kill()
    assert "node.id" in twin.output.read_text()
    stays(lambda: undisturbed(cluster, topic), 1)


@pytest.mark.parametrize("fault", ["frozen", "cut_off"])
def test_a_controller_that_was_away_fences_nobody_for_that_time(launch, fault):
    cluster = launch(split=True)
    topic = settled(cluster)
    if fault == "frozen":
        cluster[CONTROLLER].pause()
        time.sleep(7)
        cluster[CONTROLLER].resume()
    else:
        for broker in ALL:
            cluster[broker].link.up.clear()
        time.sleep(7)
        for broker in ALL:
            cluster[broker].link.up.set()
            time.sleep(0.2)
    settled(cluster)
    stays(lambda: undisturbed(cluster, topic), 4)


def test_slow_disks_delay_decisions_but_cause_no_election(launch, tmp_path, monkeypatch):
    library, flag = tmp_path / "slow.so", tmp_path / "slow"
    command = ["cc", "-shared", "-fPIC", f'-DFLAG="{flag}"', "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=SLOW_DISK, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    cluster = launch()
    topic = settled(cluster)

    def elections():
        return sum(node.output.read_text().count("active in term") for node in cluster.nodes.values())

    before = elections()
    flag.touch()
    began = time.monotonic()
    assert {create(cluster, 1, f"slow-{n}") for n in range(6)} == {Error.NONE}
    assert time.monotonic() - began >= 6, "each decision waits for an fsync"
    assert elections() == before > 0 and undisturbed(cluster, topic)


def test_a_wiped_voter_catches_up_and_then_carries_the_quorum(launch):
    cluster = launch(FREQUENT_SNAPSHOTS)
    topics = [f"before-{n}" for n in range(50)]
    assert {create(cluster, 1, topic) for topic in topics} == {Error.NONE}
    cluster[3].kill()
    shutil.rmtree(cluster[3].data)
    cluster[3].start()
    until(lambda: "has caught up" in cluster[3].output.read_text().rpartition("before-")[2])
    cluster.await_brokers()
    cluster[2].kill()
    assert create(cluster, 3, "after") == Error.NONE
    assert not missing(cluster, 3, topics)


def test_a_wiped_voter_does_not_elect_one_that_missed_a_decision(launch):
    cluster = launch()
    cluster[3].kill()
    assert create(cluster, 1, "on-two-voters") == Error.NONE
    for node in cluster[1], cluster[2]:
        node.kill()
    shutil.rmtree(cluster[2].data)
    cluster[2].start(), cluster[3].start()
    until(lambda: "may have forgotten its votes" in cluster[2].output.read_text())
    time.sleep(3)
    cluster[1].start()
    cluster.await_brokers()
    assert not any(missing(cluster, via, ["on-two-voters"]) for via in ALL)


@pytest.mark.parametrize("settings", [{}, {"cluster.id": CLUSTER_ID}], ids=["drawn_id", "configured_id"])
def test_a_second_cluster_is_refused_and_the_first_keeps_its_data(tmp_path, settings):
    cluster = Cluster(tmp_path, settings)
    with contextlib.ExitStack() as stack:
        stack.push(cluster)
        cluster[1].start(), cluster[2].start()
        until(lambda: cluster.metadata("none", via=1)[0] == {1, 2})
        topic = cluster.topic([(1,)])
        cluster.write(topic, [b"kept"])
        cluster[1].kill(), cluster[2].kill()
        stored = cluster[1].log_bytes(topic)
        shutil.rmtree(cluster[2].data)

        cluster[2].start(), cluster[3].start()
        until(lambda: cluster.metadata("none", via=2)[0] == {2, 3})
        assert {create(cluster, 2, f"second-{n}") for n in range(20)} == {Error.NONE}
        cluster[1].start()
        assert cluster[1].process.wait(40) != 0
        assert "belongs to" in cluster[1].output.read_text()
        assert b"kept" in stored and cluster[1].log_bytes(topic) == stored
        assert cluster.metadata("none", via=2)[0] == {2, 3}


def test_a_broker_far_behind_a_purged_log_catches_up(launch):
    cluster = launch(FREQUENT_SNAPSHOTS | NO_TIMEOUTS, split=True)
    link = cluster[3].link
    link.up.clear()
    topics = [f"missed-{n}" for n in range(100)]
    assert {create(cluster, 1, topic) for topic in topics} == {Error.NONE}
    assert (cluster[CONTROLLER].data / "controller" / "snapshot").exists()
    # Or the entries would only wait in the relay.
    cluster[CONTROLLER].kill()
    link.sever()
    cluster[CONTROLLER].start()
    assert create(cluster, 1, "last") == Error.NONE
    assert missing(cluster, 3, topics) == topics
    link.up.set()
    until(lambda: not missing(cluster, 3, [*topics, "last"]))


def test_two_hundred_kills_of_a_writing_controller_lose_nothing(launch):
    cluster = launch(FREQUENT_SNAPSHOTS | NO_TIMEOUTS, split=True)
    controller, created, done, pace = cluster[CONTROLLER], [], threading.Event(), random.Random(1)

    def write(via):
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            if create(cluster, via, topic := f"by-{via}-{number}") == Error.NONE:
                created.append(topic)

    writers = [threading.Thread(target=write, args=(via,), daemon=True) for via in (1, 2)]
    for writer in writers:
        writer.start()
    try:
        for kill in range(200):
            # Every fourth kill hits the start itself, while the store recovers from the one before.
            if kill % 4 != 3:
                before = len(created)
                until(lambda: len(created) > before, what=f"a write before kill {kill}", pause=0.001)
            time.sleep(pace.uniform(0, 0.03 if kill % 4 == 3 else 0.008))
            assert controller.answers, controller.output.read_text()
            controller.kill()
            controller.start()
    finally:
        done.set()
    for writer in writers:
        writer.join()
    # A broker that starts knows only what the controller has kept.
    cluster[3].kill()
    cluster[3].start()
    cluster.await_brokers()
    assert len(created) >= 150 and not missing(cluster, 3, created)
