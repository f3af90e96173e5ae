"""What moves leadership away from a live broker or controller, how soon, and what must move nothing."""

import re
import time

import pytest
from cluster import stays, until
from wire import batch, produce_request

from grey import ALL, HANG, SLOW, SYNC, WRITE, Relay

IN_TIME = 7  # replica.lag.time.max.ms and 2 s
EAGER_REBALANCE = {"leader.imbalance.check.interval.seconds": 1}


def history(cluster, via=2):
    return [event["text"] for event in cluster.events(via)]


def moves(cluster, via=2):
    return [text for text in history(cluster, via) if re.search(r"leader \w+ -> |-> fenced", text)]


def written_topic(cluster, assignment=((1, 2, 3),), **config):
    topic = cluster.topic(assignment, **config)
    cluster.write(topic, [b"before"])
    return topic


def is_suspect(cluster, broker, kind, via=2):
    return re.search(rf'suspicions{{broker="{broker}",kind="{kind}"}} [1-9]', cluster[via].http("/metrics")[1])


def assert_writable_in_time(cluster, topic, via, since):
    """The first write comes just before the limit, so the partition is idle while the fault is found."""
    time.sleep(max(0, since + IN_TIME - 0.3 - time.monotonic()))
    assert cluster.time_to_write(topic, via, 0.3) is not None, "\n".join(history(cluster, via))


def assert_replaced_once_and_restored(cluster, topic, reason, mend):
    (move,) = moves(cluster)
    assert reason in move
    stays(lambda: cluster.metadata(topic, 2)[2][0].leader != 1, 6)
    assert moves(cluster) == [move]
    mend()
    cluster.await_state(topic, lambda p: p.leader == 1 and p.isr == ALL)
    assert cluster.values(topic)[0] == b"before"


def test_a_cut_off_leader_is_suspect_then_replaced_once_and_restored(launch):
    cluster = launch(EAGER_REBALANCE, apart=True, relays=True)
    topic = written_topic(cluster)
    since = time.monotonic()
    cluster.cut(1, 2), cluster.cut(1, 3)
    until(lambda: is_suspect(cluster, 1, "link") and cluster.metadata(topic, 2)[2][0].leader == 1, seconds=5)
    assert_writable_in_time(cluster, topic, 2, since)
    for command in (["explain", f"{topic}/0"], ["cluster", "health"]):
        assert "broker 1 has not heard from broker 3 for" in cluster.cli(*command, via=2)
    assert_replaced_once_and_restored(cluster, topic, "reach each other but not broker 1", cluster.heal)


def test_one_cut_link_moves_a_partition_that_needs_every_replica_once(launch):
    cluster = launch(EAGER_REBALANCE, apart=True, relays=True)
    topic = written_topic(cluster, min_insync_replicas=3)
    since = time.monotonic()
    cluster.cut(1, 3)
    assert_writable_in_time(cluster, topic, 2, since)
    assert_replaced_once_and_restored(cluster, topic, "broker 1 has not reached broker 3", cluster.heal)


def test_a_hung_disk_is_suspect_then_replaced_once_and_restored(launch):
    cluster = launch(EAGER_REBALANCE, apart=True)
    topic = written_topic(cluster)
    since = time.monotonic()
    cluster[1].disk(HANG)
    until(lambda: is_suspect(cluster, 1, "disk") and cluster.metadata(topic, 2)[2][0].leader == 1, seconds=5)
    assert_writable_in_time(cluster, topic, 2, since)
    assert "on broker 1, a write to its disk has waited for" in cluster.cli("cluster", "health", via=2)
    assert_replaced_once_and_restored(cluster, topic, "a write to its disk has waited", cluster[1].disk)


@pytest.mark.parametrize("fault", ["deaf", "hung disk"])
def test_a_leader_that_is_also_the_active_controller_is_replaced(launch, fault):
    cluster = launch(relays=True)
    leader = cluster.controller()
    others = sorted(ALL - {leader})
    topic = written_topic(cluster, [(leader, *others)])
    since = time.monotonic()
    if fault == "deaf":
        for sender in others:
            cluster.cut(sender, leader, one_way=True)
    else:
        cluster[leader].disk(HANG)
    assert_writable_in_time(cluster, topic, others[0], since)
    cluster[leader].disk(), cluster.heal()
    cluster.await_state(topic, lambda p: p.isr == ALL)
    assert cluster.values(topic)[0] == b"before"


def test_a_deaf_broker_is_not_elected_and_then_fenced(launch):
    cluster = launch(apart=True, relays=True)
    topic = written_topic(cluster)
    for voter in cluster.voters:
        cluster.cut(voter, 2, one_way=True)
    time.sleep(1.5)
    cluster[1].kill()
    assert cluster.await_state(topic, lambda p: p.leader != 1, via=3).leader == 3
    until(lambda: "broker 2 sends heartbeats, but has not heard the controller" in "".join(moves(cluster, 3)), 7)
    cluster.heal()
    cluster.await_state(topic, lambda p: p.isr == {2, 3}, via=3)


def test_a_controller_that_no_broker_reaches_gives_way_before_it_fences_them(launch):
    cluster = launch(apart=True, relays=True)
    topic = written_topic(cluster)
    active = cluster.controller()
    since = time.monotonic()
    for broker in ALL:
        cluster.cut(broker, active)
    cluster[1].kill()
    assert_writable_in_time(cluster, topic, 2, since)
    successor = cluster.controller(2)
    stays(lambda: cluster.controller(2) == successor != active, 4)
    assert f"reached other controllers, but not controller {active}" in "".join(history(cluster))
    assert all("broker 1" in move for move in moves(cluster))


def test_a_controller_gives_way_for_one_broker_that_does_not_reach_it(launch):
    cluster = launch(apart=True, relays=True)
    topic = written_topic(cluster)
    active = cluster.controller()
    since = time.monotonic()
    cluster[1].kill()
    cluster.cut(2, active)
    assert_writable_in_time(cluster, topic, 3, since)
    successor = cluster.controller(2)
    stays(lambda: cluster.controller(3) == successor != active, 4)


@pytest.mark.parametrize(("mode", "calls"), [(SLOW, SYNC), (HANG, WRITE | SYNC)], ids=["slow", "hung"])
def test_a_disk_that_all_share_moves_nothing(launch, mode, calls):
    cluster = launch(apart=True)
    topic = written_topic(cluster, flush_messages=1)
    for broker in cluster.brokers.values():
        broker.disk(mode, calls, millis=6500)
    with cluster[1].connect() as connection:
        for _ in range(9):
            connection.send(0, 7, produce_request(topic, 0, batch([b"slow"])))
            time.sleep(1)
        for broker in cluster.brokers.values():
            broker.disk()
            time.sleep(0.4)
        assert cluster.time_to_write(topic, 2, 15) is not None
    assert not [text for text in history(cluster) if "ISR" in text or "-> fenced" in text]


def test_a_stall_of_the_whole_cluster_moves_nothing(launch):
    cluster = launch()
    topic = written_topic(cluster)
    for node in cluster.nodes.values():
        node.pause()
    time.sleep(IN_TIME)
    for node in cluster.nodes.values():
        node.resume()
        time.sleep(0.2)
    stays(lambda: not moves(cluster), 4)
    assert cluster.time_to_write(topic, 2, 2) is not None


def test_a_reset_on_a_link_that_has_become_slow_fences_nobody(launch, monkeypatch):
    cluster = launch(apart=True, relays=True)
    topic = written_topic(cluster)
    time.sleep(1)
    carry = Relay._carry
    monkeypatch.setattr(Relay, "_carry", lambda relay, near: (time.sleep(0.5), carry(relay, near)))
    for relay in cluster.relays:
        if f":{relay.port}," in cluster[1].env["SHIM_PORTS"]:
            relay.reset()
    stays(lambda: not moves(cluster), 3)
    cluster[1].kill()
    cluster.await_state(topic, lambda p: p.leader == 2, via=2)
    assert all("the process of broker 1 is gone" in move for move in moves(cluster))
