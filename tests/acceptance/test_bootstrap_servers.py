"""Nodes that are given the controllers' addresses without their ids, as in the sample files of Kafka 3.9 and 4."""

import shutil

import pytest

from cluster import until
from single_nodes import Nodes, await_cluster

pytestmark = pytest.mark.beyond
# Kafka's samples set these besides addresses and roles.
TUNING = {
    "num.network.threads": 3,
    "num.io.threads": 8,
    "socket.send.buffer.bytes": 102400,
    "socket.request.max.bytes": 104857600,
    "num.recovery.threads.per.data.dir": 2,
    "offsets.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "transaction.state.log.min.isr": 1,
    "log.retention.hours": 168,
    "controller.listener.names": "CONTROLLER",
}
PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
LOGIN = {
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
    "listener.name.controller.plain.sasl.jaas.config": f"{PLAIN} username=node password=secret;",
}


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as started:
        yield started


def start(nodes, node, roles, servers, more=None):
    ports = {"broker": ("PLAINTEXT", node.port), "controller": ("CONTROLLER", node.controller_port)}
    listeners = ",".join("{}://localhost:{}".format(*ports[role]) for role in roles.split(","))
    settings = {"process.roles": roles, "node.id": node.id, "log.dirs": node.data}
    settings |= {"listeners": listeners, "advertised.listeners": listeners}
    settings["controller.quorum.bootstrap.servers"] = ",".join(f"localhost:{it.controller_port}" for it in servers)
    return nodes.start(node, TUNING | settings | (more or {}))


@pytest.mark.parametrize("roles", ["controller", "broker,controller"])
def test_a_broker_finds_a_single_controller_that_starts_after_it(nodes, roles):
    controller, broker = nodes.new(1), nodes.new(2)
    start(nodes, broker, "broker", [controller])
    start(nodes, controller, roles, [controller])
    await_cluster(broker, *([controller] if "broker" in roles else []))
    assert "is not a node setting" not in controller.output.read_text() + broker.output.read_text()


def test_three_controllers_find_each_other_and_two_restart_without_the_third(nodes):
    voters = [nodes.new(n) for n in (4, 9, 20)]
    for node in voters:
        start(nodes, node, "broker,controller", voters, LOGIN)
    broker = start(nodes, nodes.new(1), "broker", voters[2:], LOGIN)
    await_cluster(*voters, broker)
    for node in (*voters, broker):
        node.kill()
    for node in voters[:2]:
        node.start()
    await_cluster(*voters[:2])

    shutil.rmtree(voters[2].data)
    voters[2].start()
    await_cluster(*voters)


def test_a_controller_that_the_quorum_lacks_is_an_observer(nodes):
    first, second = nodes.new(1), nodes.new(2)
    start(nodes, first, "controller", [first])
    start(nodes, second, "broker,controller", [second, first])
    await_cluster(second)
    until(lambda: "this controller is an observer, and the voters are 1;" in second.output.read_text())
