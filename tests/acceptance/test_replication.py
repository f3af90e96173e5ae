"""What only real processes can show of replication: frozen leaders, full load, stops, and connections."""

import threading
import time

import pytest

from cluster import stays, until
from ledger import Ledger
from test_failover import ALL, LAG_RULE_ONLY, SHORT_SESSIONS
from wire import LATEST, Error, batch, fetch_request, fetch_response, produce_request, produce_response

OFFSET_NOT_AVAILABLE = 78
NO_FENCING = {"broker.session.timeout.ms": 120_000}


@pytest.mark.beyond
def test_a_frozen_leader_does_not_blame_its_followers(launch):
    cluster = launch(LAG_RULE_ONLY, split=True)
    topic = cluster.topic()
    cluster.write(topic, [b"committed"])
    cluster[2].pause(), cluster[3].pause()
    cluster.write(topic, [b"waiting"], acks=1)
    cluster[1].pause()
    time.sleep(4)
    cluster[1].resume()
    stays(lambda: cluster.metadata(topic, via=1)[2][0].isr == ALL, 1)
    cluster[2].resume(), cluster[3].resume()
    until(lambda: cluster.values(topic) == [b"committed", b"waiting"])


def test_a_follower_that_is_silent_on_an_idle_partition_leaves_the_isr(launch):
    cluster = launch(LAG_RULE_ONLY, split=True)
    topic = cluster.topic()
    cluster[3].pause()
    cluster.await_state(topic, lambda p: p.isr == {1, 2}, via=1)
    cluster[3].resume()
    cluster.await_state(topic, lambda p: p.isr == ALL, via=1)


def test_a_follower_rejoins_while_the_leader_is_written_to_flat_out(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic, done = cluster.topic(min_insync_replicas=2), threading.Event()
    cluster[3].kill()
    cluster.await_state(topic, lambda p: p.isr == {1, 2}, via=1)
    errors, request = [], produce_request(topic, 0, batch([b"x" * 2000]), timeout_ms=30_000)

    def write():
        with cluster[1].connect(60) as leader:
            while not done.is_set():
                leader.send(0, 7, request)
                if len(leader.awaited) == 50:
                    errors.append(produce_response(leader.receive())[0])

    writer = threading.Thread(target=write)
    writer.start()
    try:
        until(lambda: len(errors) > 5000)
        cluster[3].start()
        cluster.await_state(topic, lambda p: p.isr == ALL, via=1, seconds=90)
        assert writer.is_alive()
    finally:
        done.set()
        writer.join()
    assert set(errors) == {Error.NONE}
    cluster.await_identical(topic)


def test_a_follower_that_misses_more_than_its_window_is_served_from_disk(launch):
    cluster = launch(NO_FENCING, split=True)
    topic = cluster.topic([(1, 2, 3)] * 3)
    cluster[3].pause()
    for number in range(60):
        cluster.write(topic, [bytes([number]) * 500_000], partition=number % 3, acks=1)
    cluster[3].resume()
    for partition in range(3):
        assert cluster.write(topic, [b"last"], partition) == 20
        cluster.await_identical(topic, partition)
        assert cluster.metadata(topic, via=1)[2][partition].isr == ALL


def test_a_new_leader_does_not_tell_an_end_that_it_cannot_vouch_for(launch):
    cluster = launch(NO_FENCING, split=True)
    topic = cluster.topic()
    cluster.write(topic, [b"committed"])
    cluster[3].pause()
    cluster.write(topic, [b"only on 1 and 2"], acks=1)
    cluster.await_identical(topic, replicas=(1, 2))
    cluster[1].stop()
    cluster.await_state(topic, lambda p: p.leader == 2, via=2)
    with cluster[2].connect() as leader:
        assert leader.list_offset(topic, LATEST)[0] == OFFSET_NOT_AVAILABLE
        between = leader.fetch(topic, 2)
        assert (between.error, between.records) == (Error.NONE, [])
        cluster[3].resume()
        until(lambda: leader.list_offset(topic, LATEST) == (Error.NONE, 2))


def test_a_stopping_leader_hands_over_and_tells_those_who_wait(launch):
    cluster = launch(NO_FENCING, split=True)
    topic = cluster.topic(min_insync_replicas=2)
    with Ledger(cluster, topic) as ledger, cluster[1].connect() as waiting:
        waiting.send(1, 11, fetch_request(topic, 0, 0, wait_ms=60_000, max_bytes=1 << 30, min_bytes=1 << 30))
        ledger.progress()
        cluster[1].process.terminate()
        assert fetch_response(waiting.receive()).error == Error.NOT_LEADER_OR_FOLLOWER
        cluster[1].process.wait(60)
        cluster.await_state(topic, lambda p: p.leader == 2 and p.isr == {2, 3}, via=2)
        ledger.progress()


@pytest.mark.beyond
def test_a_broker_stops_cleanly_without_a_controller(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic([(1,)])
    cluster.write(topic, [b"a"])
    cluster[100].kill()
    cluster[1].stop()
    assert cluster[1].process.returncode == 0
    assert (cluster[1].data / "clean-stop.json").exists()
    cluster[100].start(), cluster[1].start()
    assert cluster.values(topic) == [b"a"]
    assert not (cluster[1].data / "clean-stop.json").exists()


@pytest.mark.beyond
def test_a_starting_broker_answers_nothing_before_it_is_registered(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic([(1,)])
    cluster[100].kill(), cluster[1].kill()
    cluster[1].start()
    with until(cluster[1].connect) as connection, pytest.raises(ConnectionError):
        connection.produce(topic, batch([b"too early"]), acks=1)
    cluster[100].start()
    assert cluster.write(topic, [b"a"]) == 0


def test_a_failed_write_with_acks_0_closes_the_connection(launch):
    cluster = launch()
    topic = cluster.topic()
    with cluster[2].connect() as follower:
        follower.send(0, 7, produce_request(topic, 0, batch([b"a"]), acks=0), answered=False)
        assert follower.socket.recv(1) == b""


@pytest.mark.beyond
def test_a_second_batch_does_not_overtake_a_first_that_was_turned_away(launch):
    cluster = launch(SHORT_SESSIONS, split=True)
    topic = cluster.topic()
    with cluster[2].connect() as connection:
        producer = until(connection.producer_id)
        first, second = (batch([b"%d" % sequence], producer=(*producer, sequence)) for sequence in (0, 1))
        until(lambda: connection.produce(topic, first)[0] == Error.NOT_LEADER_OR_FOLLOWER)
        cluster[1].kill()
        cluster.await_state(topic, lambda p: p.leader == 2, via=2)
        assert connection.produce(topic, second)[0] == Error.NOT_LEADER_OR_FOLLOWER
        assert [connection.produce(topic, data) for data in (first, second)] == [(Error.NONE, 0), (Error.NONE, 1)]
