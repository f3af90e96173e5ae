"""Upgrades a cluster of a release to this build, one node at a time, under a checked load.

`tests/upgrade/run` builds the release, names it in HIGHWATER_RELEASE, and runs this.
"""

import os
import subprocess

import pytest

from clients import admin, result
from cluster import BINARY, CONTROLLER, Cluster, until
from consumer_protocol import Member
from damage import events, highwater
from ledger import Ledger
from schema import ask
from test_transactions import COMMIT, Hand, settled
from test_versions import feature_level
from wire import Error

PARTITIONS = [(1, 2, 3), (2, 3, 1), (3, 1, 2)]
UNSUPPORTED_VERSION = 35


def is_healthy(cluster):
    return highwater("cluster", "health", "-b", cluster.bootstrap).returncode == 0


def use_everything(cluster, topic, step):
    """Has the nodes of both releases exchange the common kinds of record."""
    passing = cluster.topic(PARTITIONS)
    cluster.write(passing, [b"short-lived"])
    client = admin(cluster)
    result(client.delete_topics([passing]))
    assert cluster.at_coordinator("readers")[1].committed("readers", topic) == (Error.NONE, step - 1)
    assert cluster.at_coordinator("readers")[1].commit("readers", topic, step) == Error.NONE


@pytest.mark.parametrize(
    "order", [(1, 2, 3), (3, 2, 1), (CONTROLLER, 1, 2, 3), (1, 2, 3, CONTROLLER)], ids=lambda it: "-".join(map(str, it))
)
def test_a_cluster_is_upgraded_one_node_at_a_time(tmp_path, order):
    settings = {"metadata.log.max.entries.between.snapshots": 20, "offsets.topic.num.partitions": 3}
    cluster = Cluster(tmp_path, settings, split=CONTROLLER in order)
    for node in cluster.nodes.values():
        node.binary = os.environ["HIGHWATER_RELEASE"]
    with cluster:
        topic = cluster.topic(PARTITIONS, min_insync_replicas=2, segment_bytes=1 << 14)
        with Ledger(cluster, topic, len(PARTITIONS)) as ledger:
            for step, node in enumerate(map(cluster.nodes.get, order)):
                use_everything(cluster, topic, step)
                assert {feature_level(broker) for broker in cluster.brokers.values()} == {1}
                for upgraded in (broker for broker in cluster.brokers.values() if broker.binary == BINARY):
                    refusal = ask(upgraded, "FindCoordinator", 3, key="too early", key_type=1)
                    assert "once every broker and controller" in refusal.error_message
                    member = Member(upgraded.connect(), "too early", "one", [topic])
                    assert member.beat() == UNSUPPORTED_VERSION and "every node has been upgraded" in member.message
                node.stop()
                ledger.progress()
                node.binary = BINARY
                node.start()
                cluster.await_brokers()
                until(lambda: is_healthy(cluster), what="a healthy cluster")
                ledger.progress()
            until(lambda: all(feature_level(broker) > 1 for broker in cluster.brokers.values()), what="a new level")
            use_everything(cluster, topic, len(order))
            transactional = cluster.topic()
            Hand(cluster).run(transactional, b"first", COMMIT)
            assert settled(cluster, transactional) == [b"first"]
            member = Member(cluster.at_coordinator("readers")[1], "readers", "one", [topic])
            assert member.beat() == Error.NONE and len(member.assigned) == len(PARTITIONS)
            ledger.progress()
        for partition in range(len(PARTITIONS)):
            cluster.await_identical(topic, partition)
        assert all(node.answers for node in cluster.nodes.values())
        assert "after a crash" not in events(cluster)
        assert "feature level 1 -> " in events(cluster)
        command = [os.environ["HIGHWATER_RELEASE"], "events", "-b", cluster.bootstrap]
        released = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert released.returncode == 0 and topic in released.stdout, released.stderr
        assert not [node.id for node in cluster.nodes.values() if " ERROR " in node.output.read_text()]
