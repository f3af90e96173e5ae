"""One node grows into a cluster, whose nodes are then all replaced, under load and with a kill in each step."""

import random
import time

import pytest

from changing_cluster import BOTH, ChangingCluster, finish
from cluster import KAFKA_HOME, until
from ledger import Ledger

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="runs Highwater's commands")]

PARTITIONS = 5
# A move at this rate outlasts the check, so the kill always comes in its middle.
CRAWL = "--throttle 1KB"


class Operator:
    """Each step kills a node while it is under way, starts that again, and ends with a healthy cluster."""

    def __init__(self, cluster, ledger):
        self.cluster, self.ledger, self.random = cluster, ledger, random.Random(1)

    def bounce(self, node_id):
        self.cluster[node_id].kill()
        self.cluster[node_id].start()

    def settle(self):
        self.cluster.await_healthy()
        self.ledger.progress(50)

    def during(self, line, victim):
        """The command takes milliseconds, so the victim is frozen before it, and killed while it waits."""
        self.cluster[victim].pause()
        command = self.cluster.begin(line)
        time.sleep(self.random.uniform(0.05, 0.3))
        self.bounce(victim)
        finish(command)
        self.settle()

    def start_node(self, node_id, roles):
        node = self.cluster.configure(node_id, roles, sorted(self.cluster.voters()))
        node.start()
        until((node.data / "node.json").exists)
        self.bounce(node_id)
        self.settle()

    def add_voter(self, node_id):
        self.during(f"controller add {node_id} {self.cluster.controller_address(node_id)}", self.cluster.active())

    def move(self, line, choose_victim):
        self.cluster.run(f"{line} {CRAWL} --no-wait")
        brokers = until(lambda: [it for it in self.cluster.json("broker list")["brokers"] if it["incoming"]])
        self.bounce(choose_victim(brokers[0]["id"]))
        self.cluster.run(f"{line} --throttle none")
        self.settle()

    def retire(self, node_id):
        victims = [lambda _: node_id, lambda target: target, lambda _: self.cluster.active()]
        self.move(f"broker drain {node_id}", victims[node_id % 3])
        if node_id in self.cluster.voters():
            self.during(f"controller remove {node_id}", self.cluster.active())
        self.cluster.brokers.pop(node_id).stop()
        self.during(f"broker remove {node_id}", self.cluster.active())


def test_one_node_grows_to_five_brokers_and_three_controllers_and_all_of_them_are_replaced(tmp_path):
    with ChangingCluster(tmp_path, 1) as cluster:
        topic = cluster.topic([(1,)] * PARTITIONS, min_insync_replicas=2)
        # These records are what the throttle holds back.
        bulk = cluster.topic([(1,)] * 2 * PARTITIONS)
        for partition in range(2 * PARTITIONS):
            for _ in range(4):
                cluster.write(bulk, [b"x" * 500_000], partition)
        with Ledger(cluster, topic, PARTITIONS) as ledger:
            operator = Operator(cluster, ledger)
            for node_id in 2, 3:
                operator.start_node(node_id, BOTH)
                operator.add_voter(node_id)
            operator.during(f"topic alter {topic} --replication-factor 3", 2)
            for node_id in 4, 5:
                operator.start_node(node_id, "broker")
            operator.move("cluster rebalance", lambda target: target)
            assert cluster.voters() == {1, 2, 3} and cluster.replicas() == dict.fromkeys(range(1, 6), 5)

            for old in range(1, 6):
                operator.start_node(old + 5, BOTH if old <= 3 else "broker")
                if old <= 3:
                    operator.add_voter(old + 5)
                operator.retire(old)

        assert cluster.voters() == {6, 7, 8} and cluster.replicas().keys() == set(range(6, 11))
        assert all(len(cluster.values(bulk, partition)) == 4 for partition in range(2 * PARTITIONS))
