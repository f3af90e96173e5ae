"""`highwater what-if`, against what the fault then does."""

import json
import subprocess

import pytest

import forecasts
from cluster import BINARY, CONTROLLER, KAFKA_HOME, Cluster, until

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka cannot be asked")]
QUICK = {"broker.session.timeout.ms": 2000, "replica.lag.time.max.ms": 2000}


def what_if(servers, *words):
    return subprocess.run([BINARY, "what-if", *words, "-b", servers], capture_output=True, text=True)


def forecast(servers, *words):
    asked = what_if(servers, *words, "--json")
    assert asked.returncode == 0, asked.stderr
    return json.loads(asked.stdout)


@pytest.fixture(scope="module")
def lab():
    with forecasts.start_lab(4, forecasts.SETTINGS | QUICK, "--controllers=1", "--racks=east,west") as lab:
        lab.create("orders", [[1, 2, 3], [2, 3, 4], [3, 4, 1], [4, 1, 2]], 2)
        yield lab


@pytest.fixture
def servers(lab):
    return ",".join(f"127.0.0.1:{port}" for port in lab.ports.values())


def test_random_kills_do_what_was_foretold():
    tally = forecasts.check(seed=1, rounds=4)
    assert tally["new_leader"] and tally["offline"] and tally["refusing_acks_all"], tally


def test_it_prints_a_line_for_each_affected_partition_and_changes_nothing(lab, servers):
    events = lab.run("events")
    assert what_if(servers, "kill", "1", "2").stdout.split("\n\n")[1:3] == [
        "orders/0  broker 3 takes over from broker 1; in sync: 3; refuses acks=all writes, which need 2 in sync\n"
        "orders/3  broker 4 still leads; in sync: 4; refuses acks=all writes, which need 2 in sync\n"
        "orders/1  broker 3 takes over from broker 2; in sync: 3, 4\n"
        "orders/2  broker 3 still leads; in sync: 3, 4",
        "4 partitions would be affected: 2 with a new leader, 2 taking no acks=all writes.\n"
        "The controllers would keep their quorum (1 of 1 working, 1 needed).",
    ]
    assert forecast(servers, "wipe", "1", "2", "3")["totals"]["could_lose_records"] == 1
    assert lab.run("events") == events


def test_targets_name_the_nodes_that_the_lab_finds_and_mistakes_are_named(lab, servers):
    for target, nodes in {"rack:west": [2, 4], "controller": [101], "all": [1, 2, 3, 4, 101]}.items():
        assert forecast(servers, "kill", target)["nodes"] == nodes
    for target in "leader:orders/1", "follower:orders/1":
        assert lab.run("fault", "resume", target) == f"resumed broker {forecast(servers, 'kill', target)['nodes'][0]}\n"
    for words, code, problem in [
        ("kill 9", 1, "the cluster has no node 9"),
        ("kill leader:orders/9", 1, "has no partition 9"),
        ("kill rack:north", 1, "no rack called north"),
        ("kill 1 --topic other", 1, "no topic called other"),
        ("maim 1", 2, "is not a fault"),
        ("slow 1 2", 2, "depends on the load"),
        ("isolate client:billing", 2, "takes only nodes"),
    ]:
        refused = what_if(servers, *words.split())
        assert (refused.returncode, refused.stdout) == (code, "") and problem in refused.stderr, refused


@pytest.mark.parametrize(
    "fault, out, remedy",
    [
        ("isolate rack:east", {1, 3}, "heal"),
        ("cut 1 brokers", set(), "heal"),
        ("disk-hang 2", set(), "heal"),
        ("disk-error 3", set(), "heal; restart 3"),
        ("restart 1 2", set(), "heal"),
        ("power-cut 4", {4}, "start 4"),
    ],
)
def test_other_faults_do_what_was_foretold(lab, servers, fault, out, remedy):
    # A broker that an earlier case has hit is refused until its heartbeats show that it is well.
    elect = [BINARY, "topic", "elect", "-b", servers]
    until(lambda: subprocess.run(elect, capture_output=True).returncode == 0, what="an election", pause=0.1)
    until(lambda: all(leader == index + 1 for (_, index), (leader, _) in lab.look().items()), what="preferred leaders")
    for (_, index), partition in lab.partitions.items():
        partition.leader, partition.isr = index + 1, set(partition.replicas)
    try:
        assert lab.foretell_and_check(fault, out, provoke=fault.startswith("disk"))["totals"]["new_leader"]
    finally:
        for step in remedy.split("; "):
            lab.run("fault", *step.split())
        lab.out = set()
        # A broker that was cut off may not have heard yet that it left them.
        until(lambda: all(len(isr) == 3 for via in lab.ports for _, isr in lab.look(via).values()), what="whole ISRs")


def test_a_broker_that_is_cut_off_is_not_believed_and_the_controllers_own_settings_count(tmp_path):
    cluster = Cluster(tmp_path, QUICK, split=True)
    with cluster[CONTROLLER].config.open("a") as config:
        config.write("min.insync.replicas=2\n")
    with cluster:
        topic = cluster.topic()
        cluster[1].link.up.clear()
        cluster.await_state(topic, lambda state: state.leader == 2, via=2)
        (line,) = forecast(f"127.0.0.1:{cluster[1].port},{cluster.bootstrap}", "kill", "2")["partitions"]
        assert (line["leader_before"], line["leaders"], line["acks_all"]) == (2, [3], "refused")


def test_nodes_with_both_roles_count_for_the_quorum_too(cluster):
    cluster.topic()
    one, two = (forecast(cluster.bootstrap, "kill", *nodes) for nodes in (["1"], ["1", "2"]))
    assert (one["quorum"]["after"], one["partitions"][0]["leaders"]) == (True, [2])
    assert (two["quorum"]["after"], two["partitions"][0]["leaders"]) == (False, [None])
    (line,) = forecast(cluster.bootstrap, "stop", "1", "2")["partitions"]
    assert (line["leaders"], line["depends_on"]) == ([3, None], ["order"])
