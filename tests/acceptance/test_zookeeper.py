"""Brokers with zookeeper.connect form one cluster, or stop. Needs Debian's zookeeper package."""

import socket
import subprocess

import pytest
from confluent_kafka import Producer

from cluster import free_port, until
from single_nodes import ZOOKEEPER, Nodes, await_cluster, brokers_of, four_letters, last_words
from wire import Error

pytestmark = pytest.mark.beyond
LINES = ["highwater server zookeeper.properties", "controller.quorum.voters="]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    port = free_port()
    file = tmp_path_factory.mktemp("zookeeper") / "zoo.cfg"
    file.write_text(f"clientPort={port}\nclientPortAddress=127.0.0.1\ndataDir={file.parent}\n")
    with subprocess.Popen(["java", *ZOOKEEPER, file], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: "Mode" in four_letters(port, "srvr"), 90)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as started:
        yield started


def broker(nodes, node_id, connect, more=None):
    node = nodes.new(node_id)
    settings = {"broker.id": node_id, "listeners": f"PLAINTEXT://127.0.0.1:{node.port}", "log.dirs": node.data}
    return nodes.start(node, settings | {"zookeeper.connect": connect} | (more or {}))


def stand_in(nodes, port, node_id=100, more=None):
    node = nodes.new(node_id)
    node.data.mkdir()
    (node.data / "myid").write_text(f"{node_id}\n")
    return nodes.start(node, {"dataDir": node.data, "clientPort": port} | (more or {}))


def stops_with_the_lines(node):
    output = last_words(node)
    return "one of several" in output and all(line in output for line in LINES)


def test_one_broker_beside_a_real_zookeeper_is_its_own_controller_through_restarts(nodes, real):
    node = broker(nodes, 7, f"{real}/shop/single")
    await_cluster(node)
    assert node.output.read_text().count("ZooKeeper is unused") == 1
    with node.connect() as connection:
        assert connection.create_topic("kept") == Error.NONE
    node.kill()
    node.start()
    await_cluster(node)
    with node.connect() as connection:
        assert connection.metadata("kept")[2]
    node.kill()
    node.data.rename(node.data.with_name("lost"))
    node.start()
    await_cluster(node)


def test_brokers_that_start_together_beside_a_real_zookeeper_all_stop(nodes, real):
    started = [broker(nodes, n, f"{real}/together") for n in (1, 2, 3)]
    assert all(stops_with_the_lines(node) for node in started)


@pytest.mark.parametrize("first_goes_on", [True, False])
def test_a_later_broker_stops_and_so_does_the_first(nodes, real, first_goes_on):
    connect = f"{real}/later-{first_goes_on}"
    first = broker(nodes, 1, connect)
    await_cluster(first)
    if not first_goes_on:
        first.stop()
    second = broker(nodes, 2, connect)
    assert stops_with_the_lines(second) and "is ready" not in second.output.read_text()
    if not first_goes_on:
        first.start()
    assert stops_with_the_lines(first)


def test_a_broker_with_settings_for_several_never_starts_alone(nodes, real):
    node = broker(nodes, 1, f"{real}/replicated", {"min.insync.replicas": 2})
    assert stops_with_the_lines(node) and "is ready" not in node.output.read_text()


def test_only_one_broker_gets_a_free_port_on_loopback(nodes):
    connect = f"localhost:{free_port()}"
    first = broker(nodes, 0, connect)
    await_cluster(first)
    assert stops_with_the_lines(broker(nodes, 1, connect))
    assert brokers_of(first) == {0}


def test_a_broker_starts_beside_a_silent_port_and_stops_when_a_controller_takes_it(nodes):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        node = broker(nodes, 1, f"127.0.0.1:{port}")
        await_cluster(node)
    stand_in(nodes, port)
    assert "has been its own controller" in last_words(node)


def test_brokers_join_a_controller_that_starts_last_and_wait_for_it_after_a_restart(nodes):
    port = free_port()
    settings = {"default.replication.factor": 2, "create.topics": "orders:3:2"}
    brokers = [broker(nodes, n, f"127.0.0.1:{port}/shop", settings) for n in (1, 2)]
    until(lambda: all("waiting for ZooKeeper" in node.output.read_text() for node in brokers))
    controller = stand_in(nodes, port)
    await_cluster(*brokers)
    assert four_letters(port, "ruok") == "imok" and "Mode: standalone" in four_letters(port, "srvr")
    assert f"/brokers/ids/2 127.0.0.1:{brokers[1].port}" in four_letters(port, "dump")
    with brokers[0].connect() as connection:
        assert len(until(lambda: connection.metadata("orders")[2])) == 3
    assert "a ZooKeeper service of its own" in last_words(broker(nodes, 3, f"127.0.0.1:{port}/other"))

    for node in (*brokers, controller):
        node.kill()
    for node in (*brokers, controller):
        node.start()
    await_cluster(*brokers)


def test_an_ensemble_goes_on_without_its_leader(nodes):
    ports = {n: free_port() for n in (101, 102, 103)}
    servers = {f"server.{n}": f"127.0.0.1:{free_port()}:1" for n in ports}
    members = {n: stand_in(nodes, port, n, servers) for n, port in ports.items()}
    leader = until(lambda: next((n for n in ports if "Mode: leader" in four_letters(ports[n], "srvr")), None))
    connect = ",".join(f"127.0.0.1:{port}" for port in ports.values())
    first = broker(nodes, 1, connect)
    await_cluster(first)
    members[leader].kill()
    await_cluster(first, broker(nodes, 2, connect))


def test_a_listed_topic_that_waits_for_more_brokers_is_not_auto_created(nodes):
    port = free_port()
    stand_in(nodes, port)
    first = broker(nodes, 1, f"127.0.0.1:{port}", {"create.topics": "users:3:2"})
    await_cluster(first)
    producer = Producer({"bootstrap.servers": f"127.0.0.1:{first.port}"})
    producer.produce("users", b"early")
    assert producer.flush(2) == 1
    broker(nodes, 2, f"127.0.0.1:{port}")
    assert producer.flush(30) == 0
    with first.connect() as connection:
        assert len(connection.metadata("users")[2]) == 3
