"""The package's methods, on real clusters."""

import os
from pathlib import Path

import pytest
from confluent_kafka import Producer

from highwater import Cluster, HighwaterError, Lab

SMALL = pytest.mark.highwater(brokers=1, controllers=1)


@SMALL
def test_every_node_is_replaced_and_the_records_stay(highwater: Cluster) -> None:
    highwater.create_topic("orders", partitions=2)
    highwater.produce("orders", ["a", "b"])
    assert (highwater.add_broker().id, highwater.add_controller().id) == (2, 102)
    assert highwater.rebalance().message == "rebalanced the cluster, moving 1 partition"
    assert highwater.drain(2).message == "drained broker 2, moving 1 partition"
    highwater.drain(2, undo=True)
    highwater.remove(1)
    highwater.remove(101)
    assert [node.id for node in highwater.nodes()] == [2, 102]
    assert len(highwater.consume("orders", until=2)) == 2


@pytest.mark.highwater(brokers=2, controllers=1, racks=["east", "west"])
def test_each_node_and_link_fault_is_a_method(highwater: Cluster) -> None:
    assert [node.rack for node in highwater.nodes()] == ["east", "west", None]
    highwater.produce("orders", ["a", "b"])
    assert "damaged offsets" in highwater.corrupt(2, "orders/0").message
    highwater.cut(1, "controllers", one_way=True)
    highwater.slow(1, 2, 0.02)
    highwater.isolate("client:billing")
    highwater.throttle("client:audit", rate=2000)
    highwater.disk_slow("rack:east", delay=0.25)
    assert {active.fault for active in highwater.faults()} == {
        "cut 1 101 --one-way",
        "slow 1 2 --delay 20ms",
        "cut client:billing 1",
        "cut client:billing 2",
        "disk-slow 1 --delay 250ms",
        "throttle client:audit --rate 2000",
    }
    highwater.heal()
    assert highwater.faults() == []

    steps = [
        (highwater.pause, "paused", "ok"),
        (highwater.resume, "running", "ok"),
        (highwater.kill, "down", "ok"),
        (highwater.disk_full, "down", "full"),
        (highwater.disk_hang, "down", "hang"),
        (highwater.disk_error, "down", "error"),
        (highwater.heal, "down", "ok"),
        (highwater.start, "running", "ok"),
        (highwater.power_cut, "down", "ok"),
        (highwater.restart, "running", "ok"),
        (highwater.stop, "down", "ok"),
        (highwater.wipe, "down", "ok"),
    ]
    for method, state, disk in steps:
        assert method(2).nodes == [2]
        assert [(node.state, node.disk) for node in highwater.nodes() if node.id == 2] == [(state, disk)], method
    assert not (highwater.data_dir / "broker-2/data").exists()
    assert Lab(f"http://{highwater.address}/").node("controller").id == 101


@SMALL
def test_request_faults_carry_their_options_and_one_that_never_fired_fails_the_assertion(highwater: Cluster) -> None:
    waiting = highwater.lose_reply("produce", topic="orders", client="billing", count=2, skip=1)
    highwater.fail("offset-commit", 16, count="all")
    highwater.delay("fetch", 0.1)
    highwater.late("end-txn")
    highwater.on("produce", "kill 1", after=True)
    # The fixture's own reads and writes use up none of them.
    highwater.produce("orders", ["a"])
    assert len(highwater.consume("orders")) == 1
    assert [(active.fault, active.fired) for active in highwater.faults()] == [
        ("lose-reply produce --topic orders --client billing --skip 1 --count 2", 0),
        ("fail offset-commit NOT_COORDINATOR --count all", 0),
        ("delay fetch --delay 100ms", 0),
        ("late end-txn --delay 2s", 0),
        ("on produce --after kill 1", 0),
    ]
    with pytest.raises(AssertionError, match="never fired: late end-txn"):
        highwater.assert_clean()
    with pytest.warns(UserWarning, match="No client has sent a record"):
        highwater.assert_clean(allow_unfired=True)
    with pytest.raises(TimeoutError):
        waiting.wait(0.05)
    highwater.heal()
    with pytest.raises(HighwaterError, match="healed before it fired"):
        waiting.wait()


@SMALL
def test_a_lost_reply_makes_a_duplicate_only_without_idempotence(highwater: Cluster) -> None:
    for topic, is_idempotent in ("careful", True), ("careless", False):
        highwater.create_topic(topic)
        fault = highwater.lose_reply("produce")
        assert fault.fired == 0
        settings = {"client.id": topic, "enable.idempotence": is_idempotent}
        producer = Producer({"bootstrap.servers": highwater.bootstrap_servers, **settings})
        producer.produce(topic, b"once")
        assert producer.flush(60) == 0
        fault.wait()
        assert fault.fired == 1
        assert bool(highwater.verdict()) == is_idempotent
    assert [(it.kind, it.client) for it in highwater.verdict().findings] == [("duplicated", "careless")]
    with pytest.raises(AssertionError, match="(?s)duplicated: careless/0.*lose-reply produce.*idempotence"):
        highwater.assert_clean()


@pytest.mark.highwater(brokers=1, controllers=1, settings={"auto.create.topics.enable": False})
def test_records_keep_their_bytes_and_mistakes_are_named(highwater: Cluster) -> None:
    highwater.create_topic("orders", settings={"retention.ms": -1})
    highwater.produce("orders", [b"\xff\n", ("k\u2028", None), "text"])
    pairs = [(record.key, record.value) for record in highwater.consume("orders", until=3)]
    assert pairs == [(None, b"\xff\n"), ("k\u2028".encode(), None), (None, b"text")]
    with pytest.raises(TimeoutError, match="orders has 3 records"):
        highwater.consume("orders", until=lambda records: len(records) > 3, timeout=0)
    with pytest.raises(TimeoutError, match="nobody has not read"):
        highwater.wait_for_group("nobody", "orders", timeout=0)
    with pytest.raises(HighwaterError, match="the cluster has no node 7"):
        highwater.kill(7)
    with pytest.raises(HighwaterError, match="exists"):
        highwater.create_topic("orders")
    with pytest.raises(ValueError, match="one word"):
        highwater.lose_reply("produce", client="my client")


def test_a_cluster_that_cannot_start_says_why() -> None:
    with pytest.raises(HighwaterError, match="1 to 100 brokers"):
        Cluster(brokers=0)
    with pytest.raises(HighwaterError, match="cannot find the program no-such-program"):
        Cluster(program="no-such-program")


def test_closing_ends_the_programs_and_keeps_only_a_directory_that_was_given(tmp_path: Path) -> None:
    for data_dir in None, tmp_path:
        with Cluster(brokers=1, controllers=1, data_dir=data_dir) as cluster:
            program = cluster.spawn("sleep", "600")
        assert program.returncode is not None
        assert os.path.exists(cluster.data_dir / "broker-1") == (data_dir is not None)
        with pytest.raises(HighwaterError, match="no lab answers"):
            cluster.nodes()
