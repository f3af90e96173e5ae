"""The sweep's cluster: asks it until it answers, moves its leaders, and tells whether it has healed."""

import json
import time

from cluster import Cluster
from damage import highwater
from schema import ask
from sweep_damage import BATCH_HEADER_BYTES
from wire import Error

NODES = (1, 2, 3)
PLAIN, IDEMPOTENT, COMPACTED, OFFSETS = "plain", "idempotent", "compacted", "__consumer_offsets"
PARTITIONS = [(PLAIN, 0), (IDEMPOTENT, 0), (COMPACTED, 0), (OFFSETS, 0), (OFFSETS, 1)]
PRIVATE_API = 0x4857
# Small and quick, so that a few rounds roll, compact and remove segments, and the controllers take snapshots.
SETTINGS = {
    "min.insync.replicas": 2,
    "log.segment.bytes": 1500,
    "log.index.interval.bytes": 200,
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 500,
    "log.cleaner.backoff.ms": 300,
    "log.cleaner.delete.retention.ms": 500,
    "log.cleaner.min.cleanable.ratio": 0.2,
    "log.cleaner.dedupe.buffer.size": 1 << 20,
    "offsets.topic.num.partitions": 2,
    "offsets.topic.segment.bytes": 1500,
    "metadata.log.max.entries.between.snapshots": 25,
}


class NotYet(Exception):
    """What a wait is still waiting for."""


def require(condition, otherwise):
    if not condition:
        raise NotYet(otherwise)


class SweptCluster(Cluster):
    def __init__(self, root, patience):
        super().__init__(root, SETTINGS)
        self.patience = patience
        # The node that the round has stopped. Every other must be running.
        self.down = None
        # While this is set, only that node is asked, and it is made the leader again if it gives way.
        self.pinned = None
        # The nodes that have answered since this was last cleared.
        self.answered = set()

    def await_brokers(self):
        for n in NODES:
            self.wait("the start", lambda: require(len(self.metadata("none", n)[0]) == 3, "a broker is not listed"))

    def wait(self, what, attempt):
        """Repeats `attempt` while it raises NotYet or loses its connection, and returns its result."""
        began = time.monotonic()
        while True:
            for n in set(NODES) - {self.down}:
                assert self[n].answers, f"node {n} has ended with code {self[n].process.returncode}, during {what}"
            try:
                return attempt()
            except (NotYet, OSError) as obstacle:
                waited = time.monotonic() - began
                if waited > self.patience:
                    raise AssertionError(f"{what} took more than {self.patience} s: {obstacle}") from None
                time.sleep(min(0.01 + waited / 20, 0.25))

    def ask_leader(self, topic, what, question):
        def leader():
            state = self.metadata(topic)[2].get(0)
            return state and state.leader

        return self._ask(leader, f"{what} of {topic}", question)

    def ask_coordinator(self, group, what, question):
        def coordinator():
            with self._any_node().connect() as connection:
                return connection.coordinator(group)

        return self._ask(coordinator, f"{what} of {group}", question)

    def _ask(self, find, what, question):
        def attempt():
            found = find()
            if self.pinned and found != self.pinned:
                self._elect(self.pinned)
                raise NotYet(f"node {self.pinned} does not become the leader")
            require(found in NODES, "there is no leader")
            with self[found].connect() as connection:
                answer = question(self[found], connection)
            self.answered.add(found)
            return answer

        return self.wait(what, attempt)

    def _any_node(self):
        return next(node for node in self.nodes.values() if node.answers)

    def move_leaders(self, leader):
        def attempt():
            if self._led_by_others(leader):
                self._elect(leader)
            require(not (left := self._led_by_others(leader)), f"it does not lead {left}")

        self.wait(f"making node {leader} the leader", attempt)

    def _led_by_others(self, leader):
        return [name for name in PARTITIONS if self._report(leader, *name)["state"]["leader"] != leader]

    def _elect(self, leader):
        """Asks once. The caller looks at the outcome."""
        replicas = [leader, *(n for n in NODES if n != leader)]
        indexes = {topic: [index for name, index in PARTITIONS if name == topic] for topic, _ in PARTITIONS}
        orders = [
            {"name": topic, "partitions": [{"partition_index": index, "replicas": replicas} for index in wanted]}
            for topic, wanted in indexes.items()
        ]
        ask(self[leader], "AlterPartitionReassignments", 0, topics=orders, timeout_ms=5000)
        elections = [{"topic": topic, "partitions": wanted} for topic, wanted in indexes.items()]
        ask(self[leader], "ElectLeaders", 1, election_type=0, topic_partitions=elections, timeout_ms=5000)

    def _report(self, n, topic, index):
        """What `highwater explain` learns from one broker: the partition's state, and that broker's replica."""
        query = {"version": 1, "query": {"partition": {"topic": topic, "index": index}}}
        with self[n].connect(5) as connection:
            reader = connection.call(PRIVATE_API, 0, json.dumps(query).encode())
        result = json.loads(bytes(reader.data[reader.at :]))["result"]
        require("Ok" in result, f"node {n} says of {topic}-{index}: {result.get('Err')}")
        return result["Ok"]["partition"]

    def await_in_sync(self):
        self.wait("healing", self._require_in_sync)

    def await_healed(self):
        def attempt():
            starts = self._require_in_sync()
            self._require_voters()
            for topic in PLAIN, IDEMPOTENT:
                copies = self._stored_bytes(topic, starts[topic, 0])
                sizes = {n: len(copy) for n, copy in copies.items()}
                require(len(set(copies.values())) == 1, f"the replicas of {topic} differ; their bytes are {sizes}")
            folders = [self[n].data / f"{topic}-{index}" for n in NODES for topic, index in PARTITIONS]
            if highwater("log", "dump", "--quiet", *folders).returncode:
                for folder in folders:
                    dump = highwater("log", "dump", "--quiet", folder)
                    require(dump.returncode == 0, f"log dump {folder}: {dump.stdout}{dump.stderr}")
            # The scrub may have found something meanwhile.
            self._require_in_sync()

        self.wait("healing", attempt)

    def _require_in_sync(self):
        """Returns each partition's log start."""
        starts = {}
        for topic, index in PARTITIONS:
            name, ranges = f"{topic}-{index}", {}
            for n in NODES:
                report = self._report(n, topic, index)
                state, replica = report["state"], report["replica"]
                require(replica, f"node {n} has no replica of {name}")
                faults = state.get("faults") or replica["fault"]
                require(not faults, f"node {n} knows of a fault in {name}: {faults}")
                require(len(state["isr"]) == 3, f"the ISR of {name} is {state['isr']}")
                ranges[n] = replica["log_start"], replica["log_end"]["offset"]
            require(len(set(ranges.values())) == 1, f"the replicas of {name} start and end at {ranges}")
            starts[topic, index] = ranges[1][0]
        return starts

    def _require_voters(self):
        wanted = [{"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}]
        response = ask(self._any_node(), "DescribeQuorum", 0, topics=wanted)
        require(response.error_code == Error.NONE, "no controller is active")
        log = response.topics[0].partitions[0]
        ends = {voter.replica_id: voter.log_end_offset for voter in log.current_voters}
        caught_up = [n for n in NODES if ends.get(n, -1) >= log.high_watermark]
        require(len(caught_up) == 3, f"the voters' logs end at {ends}, and {log.high_watermark} are committed")

    def _stored_bytes(self, topic, start):
        """Each replica's, from the batch that holds the log start. What lies before that is not repaired."""
        leader = self._report(1, topic, 0)["state"]["leader"]
        require(leader, f"{topic} has no leader")
        with self[leader].connect() as connection:
            header = bytes(connection.fetch(topic, start, max_bytes=1).data[:BATCH_HEADER_BYTES])
        require(header, f"node {leader} does not serve {topic} at {start}")
        copies = {}
        for n in NODES:
            _, found, rest = self[n].log_bytes(topic).partition(header)
            require(found, f"node {n} lacks the batch of {topic} at {start}")
            copies[n] = found + rest
        return copies
