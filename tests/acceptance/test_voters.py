"""Changing the voters of a running cluster, and recovering from a lost quorum."""

import base64
import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from kafka import KafkaAdminClient

from cluster import BINARY, KAFKA_HOME, stays, until
from schema import ask, versions
from single_nodes import Nodes, await_cluster, last_words
from voter_requests import add_voter, remove_voter
from wire import Error

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="runs Highwater's commands")]

ALIAS = Path(__file__).parents[2] / "deploy/bin/kafka-alias"
INVALID_REQUEST, INVALID_UPDATE_VERSION, INCONSISTENT_CLUSTER_ID = 42, 95, 104
DUPLICATE_VOTER, VOTER_NOT_FOUND = 126, 127
SNAPSHOTS = {"metadata.log.max.entries.between.snapshots": 10}
PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
LOGIN = {
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
    "listener.name.controller.plain.sasl.jaas.config": f"{PLAIN} username=node password=secret;",
}


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as started:
        yield started


def address(node):
    return f"127.0.0.1:{node.controller_port}"


def listing(*voters):
    return {"controller.quorum.voters": ",".join(f"{node.id}@{address(node)}" for node in voters)}


def asking(*servers):
    return {"controller.quorum.bootstrap.servers": ",".join(map(address, servers))}


def settings(node, roles, more):
    ports = {"broker": ("PLAINTEXT", node.port), "controller": ("CONTROLLER", node.controller_port)}
    listeners = ",".join("{}://127.0.0.1:{}".format(*ports[role]) for role in roles.split(","))
    own = {"process.roles": roles, "node.id": node.id, "log.dirs": node.data, "listeners": listeners}
    return own | {"controller.listener.names": "CONTROLLER"} | more


def start(nodes, node, roles, more):
    return nodes.start(node, settings(node, roles, more))


def command(broker, *words):
    return [BINARY, *map(str, words), "-b", f"127.0.0.1:{broker.port}"]


def run(words, code=0, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=90, check=False, **options)
    assert done.returncode == code, (words, done.stdout, done.stderr)
    return done.stderr if code else done.stdout


def members(broker):
    return {it["id"]: it for it in json.loads(run(command(broker, "controller", "list", "--json")))}


def voters(broker):
    return {id for id, it in members(broker).items() if it["role"] != "observer"}


def active(broker):
    return next(id for id, it in members(broker).items() if it["role"] == "active")


def add(broker, node, code=0):
    return run(command(broker, "controller", "add", node.id, address(node)), code)


def remove(broker, node, code=0):
    return run(command(broker, "controller", "remove", node.id), code)


def create(broker, topic):
    run(command(broker, "topic", "create", topic, "--replication-factor", 1))


def topics(broker):
    return {topic.name for topic in ask(broker, "Metadata", 12, topics=None).topics}


def await_line(node, text, times=1):
    until(lambda: node.output.read_text().count(text) >= times, what=f"{text!r} in {node.output}")


def wipe(node):
    node.kill()
    shutil.rmtree(node.data)


def await_level(broker):
    """The voters can be changed once every node has told its feature level."""
    software = {"client_software_name": "checks", "client_software_version": "1"}
    until(lambda: "kraft.version" in [it.name for it in ask(broker, "ApiVersions", 3, **software).finalized_features])


def formed(nodes, count, more=None):
    """Returns controllers 1 to `count`, and a broker."""
    controllers = [nodes.new(n + 1) for n in range(count)]
    for node in controllers:
        start(nodes, node, "controller", listing(*controllers) | (more or {}))
    broker = start(nodes, nodes.new(10), "broker", listing(*controllers) | (more or {}))
    await_cluster(broker)
    await_level(broker)
    return controllers, broker


def test_one_node_grows_to_three_and_every_first_voter_is_replaced_without_editing_a_file(nodes):
    first, *later = (nodes.new(n) for n in (1, 2, 3, 4))
    start(nodes, first, "broker,controller", listing(first) | SNAPSHOTS | LOGIN)
    broker = start(nodes, nodes.new(10), "broker", listing(first) | LOGIN)
    await_cluster(first, broker)
    await_level(broker)
    for number in range(12):
        with broker.connect() as connection:
            assert connection.create_topic(f"early-{number}", assignment=[[10]]) == Error.NONE
    start(nodes, later[0], "controller", listing(first) | LOGIN)
    start(nodes, later[1], "controller", asking(later[1], first) | LOGIN)
    start(nodes, later[2], "controller", asking(first) | LOGIN)
    until(lambda: set(members(broker)) == {1, 2, 3, 4, 10})
    assert voters(broker) == {1}
    for node in later:
        add(broker, node)
    assert active(broker) == 1
    assert "The voters are 2, 3, 4." in remove(broker, first)
    await_line(first, "this controller is an observer")
    # Its broker goes on, and neither broker has missed a heartbeat.
    create(first, "late")
    events = run(command(broker, "events"))
    assert "voters [1, 2, 3, 4] -> [2, 3, 4]" in events and "controller 1 is being removed" in events
    assert "-> fenced" not in events

    for node in (first, broker, *later):
        node.kill()
    for node in (broker, *later[1:]):
        node.start()
    await_cluster(broker)
    create(broker, "last")
    assert voters(broker) == {2, 3, 4} and len(topics(broker)) == 14


def test_a_dead_voter_is_replaced_and_no_change_costs_the_quorum(nodes):
    (one, two, three), broker = formed(nodes, 3)
    three.kill()
    assert "that would cost the quorum: only 1 of 2 voters could vote" in remove(broker, two, code=1)
    assert "controller 1 is already a voter" in add(broker, one, code=1)
    four = nodes.new(4)
    assert "controller 4 is not a voter" in remove(broker, four, code=1)
    start(nodes, four, "controller", listing(one, two, three))
    add(broker, four)
    remove(broker, three)
    one.kill()
    create(broker, "on-two-and-four")
    remove(broker, one)

    # These two are a majority of the first voters, and neither has heard that it was removed.
    for node in (two, four):
        node.pause()
    for node in (one, three):
        node.start()
    led = [node.output.read_text().count("active in term") for node in (one, three)]
    stays(lambda: [node.output.read_text().count("active in term") for node in (one, three)] == led, 2)
    for node in (two, four):
        node.resume()
    for node in (one, three):
        await_line(node, "this controller is an observer")
    add(broker, three)
    two.kill()
    create(broker, "on-three-and-four")
    assert voters(broker) == {2, 3, 4} and "on-two-and-four" in topics(broker)


def test_wiped_voters_rejoin_although_their_files_are_out_of_date(nodes):
    (first,), broker = formed(nodes, 1)
    create(broker, "kept")
    later = [start(nodes, nodes.new(n), "controller", listing(first)) for n in (2, 3)]
    for node in later:
        add(broker, node)
    for node in (later[0], first):
        directory = members(broker)[node.id]["directory_id"]
        caught_up = node.output.read_text().count("has caught up with the others")
        wipe(node)
        until(lambda: active(broker) != node.id)
        node.start()
        await_line(node, "has caught up with the others", caught_up + 1)
        until(lambda: members(broker)[node.id]["directory_id"] != directory)
    later[1].kill()
    create(broker, "on-new-disks")
    assert topics(broker) == {"kept", "on-new-disks"}


def test_new_controllers_form_no_cluster_while_the_real_one_is_down(nodes):
    (first,), broker = formed(nodes, 1)
    first.kill()
    later = [nodes.new(n) for n in (2, 3, 4)]
    start(nodes, later[0], "controller", asking(first, *later[:2]))
    start(nodes, later[1], "controller", asking(first, *later[:2]))
    start(nodes, later[2], "controller", listing(first, *later[:2]) | {"controller.quorum.auto.join.enable": "true"})
    await_line(later[0], "waiting to learn who the voters are")
    assert not any("active in term" in node.output.read_text() for node in later)
    first.start()
    until(lambda: voters(broker) == {1, 4} and set(members(broker)) == {1, 2, 3, 4, 10})


def test_a_start_with_the_servers_of_another_cluster_leaves_no_trace(nodes):
    (own,), broker = formed(nodes, 1)
    foreign = nodes.new(5)
    start(nodes, foreign, "broker,controller", listing(foreign))
    await_cluster(foreign)
    await_level(foreign)
    add(foreign, start(nodes, nodes.new(6), "controller", listing(foreign)))
    broker.kill()
    last_words(start(nodes, broker, "broker", asking(foreign)))
    await_cluster(start(nodes, broker, "broker", asking(own)))


def test_a_voter_is_not_added_at_an_address_that_the_active_controller_would_not_dial(nodes):
    (_, _, three), broker = formed(nodes, 3)
    remove(broker, three)
    assert f"has controller 3 at {address(three)}" in run(command(broker, "controller", "add", 3, "127.0.0.1:1"), 1)
    add(broker, three)


def test_a_change_goes_through_when_the_active_controller_dies_during_it(nodes):
    controllers, broker = formed(nodes, 3)
    four = start(nodes, nodes.new(4), "controller", listing(controllers[0]))
    await_line(four, "this controller is an observer")
    # It has now stored all three voters, and its file gives the address of only one.
    until((four.data / "meta.properties").exists)
    four.stop()
    four.start()
    await_line(four, "this controller is an observer", 2)
    leader = controllers[active(broker) - 1]
    four.pause()
    with subprocess.Popen(command(broker, "controller", "add", 4, address(four))) as adding:
        stays(lambda: adding.poll() is None, 0.5)
        leader.kill()
        four.resume()
        assert adding.wait(60) == 0
    assert voters(broker) == {1, 2, 3, 4}
    remove(broker, leader)
    assert voters(broker) == {1, 2, 3, 4} - {leader.id}


def test_kafkas_calls_and_tools(nodes, tmp_path):
    for tool in ("features", "metadata-quorum", "storage"):
        (tmp_path / f"kafka-{tool}").symlink_to(ALIAS)
    (tmp_path / "highwater").symlink_to(BINARY)
    one, two, three = (nodes.new(n) for n in (1, 2, 3))

    def sh(line, code=0):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "B": f"--bootstrap-server=127.0.0.1:{one.port}"}
        return run(["bash", "-ec", line], code, env=variables)

    for node, option in (one, "--standalone"), (two, "--no-initial-controllers"), (three, "-N"):
        lines = settings(node, "broker,controller" if node is one else "controller", asking(one, two, three))
        node.config.write_text("".join(f"{name}={value}\n" for name, value in lines.items()))
        sh(f"kafka-storage format -t unused {option} -c {node.config}")
    one.start()
    await_cluster(one)
    await_level(one)
    two.start()
    three.start()

    # Kafka's tool takes the directory id from this file.
    text = until((two.data / "meta.properties").read_text)
    name = dict(line.split("=") for line in text.splitlines()[1:])["directory.id"]
    directory = uuid.UUID(bytes=base64.urlsafe_b64decode(name + "=="))
    listeners = [("OTHER", "other", 1), ("CONTROLLER", "127.0.0.1", two.controller_port)]
    assert add_voter(one, 2, listeners, directory, "another")[0] == INCONSISTENT_CLUSTER_ID
    assert f"has directory id {name}" in add_voter(one, 2, listeners, uuid.uuid4())[1]
    assert "it is node 2" in add_voter(one, 5, listeners)[1]
    for voter, wrong in (-1, listeners), (2, []), (2, [("C", "0.0.0.0", 1)]), (2, [("C", "a b", 1)]):
        assert add_voter(one, voter, wrong)[0] == INVALID_REQUEST
    assert "the only voter" in remove_voter(one, 1)[1]
    assert add_voter(one, 2, listeners, directory)[0] == Error.NONE
    assert add_voter(one, 2, listeners, directory)[0] == DUPLICATE_VOTER
    wanted = [{"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}]
    described = ask(one, "DescribeQuorum", 2, topics=wanted)
    assert described.topics[0].partitions[0].current_voters[1].replica_directory_id == directory
    assert [node.listeners[0].port for node in described.nodes] == [one.controller_port, two.controller_port]

    quorum = "kafka-metadata-quorum $B"
    added = sh(f"{quorum} --command-config {three.config} add-controller")
    assert added.startswith("Added controller 3 with") and added.endswith(f"CONTROLLER://{address(three)}\n")
    assert remove_voter(one, 2, uuid.uuid4())[0] == VOTER_NOT_FOUND
    assert sh(f"{quorum} remove-controller -i 2 -d {name} --dry-run").startswith("DRY RUN")
    assert voters(one) == {1, 2, 3}
    assert sh(f"{quorum} remove-controller -i 2 -d {name}") == f"Removed KRaft controller 2 with directory id {name}\n"
    assert remove_voter(one, 3)[0] == Error.NONE
    assert voters(one) == {1}
    two.kill()
    two.start()
    await_line(two, "this controller is an observer", 3)

    features = {line.split()[1]: line.split()[7] for line in sh("kafka-features $B describe").splitlines()}
    assert (features["kraft.version"], features["transaction.version"]) == ("1", "2")
    assert sh("kafka-features $B upgrade --feature kraft.version=1") == "kraft.version was upgraded to 1.\n"
    assert "a level never falls" in sh("kafka-features $B disable --feature kraft.version", 1)
    assert "only up to level 2" in sh("kafka-features $B upgrade --feature transaction.version=3", 1)
    for version in versions(one, "UpdateFeatures"):
        for feature, code in ("kraft.version", Error.NONE), ("metadata.version", INVALID_UPDATE_VERSION):
            updates = [{"feature": feature, "max_version_level": 1}]
            assert ask(one, "UpdateFeatures", version, timeout_ms=5000, feature_updates=updates).error_code == code
    admin = KafkaAdminClient(bootstrap_servers=f"127.0.0.1:{one.port}")
    assert "kraft.version" in admin.describe_features()
    admin.close()


def test_a_lost_quorum_is_recovered_from_one_voter(nodes):
    controllers, broker = formed(nodes, 3)
    create(broker, "kept")
    survivor = next(node for node in controllers if node.id != active(broker))
    lost = [node for node in controllers if node is not survivor]
    until(lambda: members(broker)[survivor.id]["lag"] == 0)
    recover = [BINARY, "controller", "recover", survivor.config]
    assert "is locked by another process" in run(recover, 1)
    survivor.kill()
    create(broker, "forgotten")
    assert "is running" in run([*recover, "--accept-data-loss"], 1)
    for node in lost:
        node.kill()
    assert f"Controller {survivor.id} is unchanged" in run(recover)
    assert f"Controller {survivor.id} is now the only voter" in run([*recover, "--accept-data-loss"])
    survivor.start()

    assert "the controllers' metadata has gone back" in last_words(broker)
    assert (broker.data / "forgotten-0").exists()
    (broker.data / "applied-metadata.json").unlink()
    broker.start()
    await_cluster(broker)
    assert topics(broker) == {"kept"} and voters(broker) == {survivor.id}
    assert "an operator recovered the lost quorum" in run(command(broker, "events"))

    # The lost voters have the longer log, which must not replace the survivor's, and together they are a majority.
    for node in lost:
        node.start()
    for node in lost:
        await_line(node, "has been set aside")
    add(broker, lost[0])
    remove(broker, survivor)
    create(broker, "after")
    assert topics(broker) == {"kept", "after"}
