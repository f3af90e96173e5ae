"""Checks that `highwater what-if` foretells what a fault then really does, on random states of real clusters.

Each round kills one to three random nodes. Between rounds, a random few come back or are stopped, so that partitions
are met with short ISRs, with eligible and unverified replicas, and offline. Those steps are foretold and checked too.
What really happens is read through the Kafka protocol: leaders, ISRs, the quorum, and the answer to a write.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

from cluster import BINARY, until
from schema import ask
from wire import Connection, Error, batch

CONTROLLERS = {101, 102, 103}
# An election that compares logs waits a second for more answers.
ELECTION_WAIT = 1.5
# For this long, a node that has died may still be taken for alive where no controller has said otherwise.
SILENCE = {"controller": 1, "broker": 3}
ROUNDS_FOR_TOPICS = 10
SETTINGS = {
    "auto.leader.rebalance.enable": "false",
    "broker.heartbeat.interval.ms": 250,
    "broker.session.timeout.ms": 15_000,
    "replica.lag.time.max.ms": 15_000,
}


@dataclass
class Partition:
    minimum: int
    replicas: list[int]
    leader: int | None
    isr: set[int]
    # The end of what has been acknowledged, and may not be lost.
    acknowledged: int = 0


@dataclass
class Lab:
    """A cluster, and what has last been seen of its partitions."""

    address: str
    ports: dict[int, int]
    partitions: dict[tuple[str, int], Partition] = field(default_factory=dict)
    # The nodes that are down, frozen or cut off from the controllers.
    out: set[int] = field(default_factory=set)
    tally: Counter[str] = field(default_factory=Counter)

    def brokers(self) -> list[int]:
        return sorted(self.ports.keys() - self.out)

    def connect(self, broker: int | None = None) -> Connection:
        return Connection(self.ports[broker or self.brokers()[0]])

    def run(self, *words: str) -> str:
        servers = ",".join(f"127.0.0.1:{self.ports[broker]}" for broker in self.brokers())
        where = ["--lab", self.address] if words[0] == "fault" else ["-b", servers]
        done = subprocess.run([BINARY, *words, *where], capture_output=True, text=True)
        assert done.returncode == 0, f"{words}: {done.stderr}"
        return done.stdout

    def create(self, topic: str, assignment: list[list[int]], minimum: int, unclean: bool = False) -> None:
        config = {"min.insync.replicas": minimum, "unclean.leader.election.enable": str(unclean).lower()}
        with self.connect() as connection:
            assert connection.create_topic(topic, assignment=assignment, config=config) == Error.NONE
        for index, replicas in enumerate(assignment):
            self.partitions[topic, index] = Partition(min(minimum, len(replicas)), replicas, replicas[0], set(replicas))
        until(lambda: all(self.write(name, 5000) == Error.NONE for name in self.partitions if name[0] == topic))

    def write(self, name: tuple[str, int], timeout_ms: int) -> int:
        partition = self.partitions[name]
        with self.connect(partition.leader) as connection:
            error, offset = connection.produce(name[0], batch([b"x"]), name[1], timeout_ms=timeout_ms)
        if error == Error.NONE:
            assert offset >= partition.acknowledged, f"{name} has lost records, which was not foretold"
            partition.acknowledged = offset + 1
        return error

    def has_quorum(self) -> bool:
        topics = [{"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}]
        response = ask(SimpleNamespace(connect=lambda *_: self.connect()), "DescribeQuorum", 0, topics=topics)
        return response.error_code == 0

    def look(self, via: int | None = None) -> dict[tuple[str, int], tuple[int | None, set[int]]]:
        """Returns each partition's leader and ISR. A leader that the metadata names, but that is out, is none."""
        seen = {}
        with self.connect(via) as connection:
            for topic in {topic for topic, _ in self.partitions}:
                for index, it in connection.metadata(topic)[2].items():
                    seen[topic, index] = (it.leader, it.isr) if it.leader in self.brokers() else (None, set())
        return seen

    def foretell_and_check(self, fault: str, out: set[int], provoke: bool = False) -> dict:
        """`out` are the nodes that are out afterwards. With `provoke`, writes make a broken disk or link show."""
        forecast = json.loads(self.run("what-if", *fault.split(), "--json"))
        self.run("fault", *fault.split())
        changed, self.out = self.out ^ out, out
        if provoke:
            for (topic, index), partition in self.partitions.items():
                with contextlib.suppress(OSError), Connection(self.ports[partition.leader], 0.2) as connection:
                    connection.produce(topic, batch([b"x"]), index, timeout_ms=100)
        try:
            self.check(forecast, changed)
        except AssertionError as error:
            lines = "".join(f"\n  {it['topic']}/{it['partition']} {it['text']}" for it in forecast["partitions"])
            raise AssertionError(f"{fault}: {error}\nforetold: {forecast['quorum']['text']}{lines}") from error
        return forecast

    def check(self, forecast: dict, changed: set[int]) -> None:
        lines = {(line["topic"], line["partition"]): line for line in forecast["partitions"]}
        has_quorum, began = forecast["quorum"]["after"], time.monotonic()
        until(lambda: self.has_quorum() == has_quorum, 20, "the quorum is as foretold")
        if has_quorum:
            for broker in self.brokers():
                until(lambda: self.listed_by(broker) == set(self.brokers()), 40, f"broker {broker} sees the change")

        wrong: list[str] = []

        def is_as_foretold() -> bool:
            wrong.clear()
            for name, (leader, isr) in self.look().items():
                before, line = self.partitions[name], lines.get(name)
                leaders = line["leaders"] if line else [before.leader]
                foretold = {*line["isr"], *line["catching_up"]} if line else before.isr
                if leader not in leaders or (leader and isr != foretold):
                    wrong.append(f"{name} has leader {leader} and ISR {isr}, and was {before}")
            return not wrong

        until(is_as_foretold, 30, wrong)
        # It must also stay so, until every election that could still come has had its time.
        offline = [self.partitions[name].replicas for name, (leader, _) in self.look().items() if not leader]
        may_elect = any(changed & {*replicas} and {*replicas} - self.out for replicas in offline)
        silence = max(
            SILENCE["controller"] * bool(changed & CONTROLLERS & self.out), SILENCE["broker"] * (not has_quorum)
        )
        time.sleep(max(ELECTION_WAIT * may_elect, began + silence - time.monotonic()))
        until(is_as_foretold, 5, wrong)

        for name, (leader, isr) in self.look().items():
            partition, line = self.partitions[name], lines.get(name)
            partition.leader, partition.isr = leader, isr
            if line and line["could_lose_records"]:
                partition.acknowledged = 0
            if leader:
                is_certain = line and not line["depends_on"]
                usual = "accepted" if len(isr) >= partition.minimum else "refused"
                self.check_write(name, line["acks_all"] if is_certain else usual)

    def check_write(self, name: tuple[str, int], foretold: str) -> None:
        errors = {"refused": Error.NOT_ENOUGH_REPLICAS, "timed_out": Error.REQUEST_TIMED_OUT}
        wanted = errors.get(foretold, Error.NONE)

        def is_answered_so() -> bool:
            error = self.write(name, 50 if foretold == "timed_out" else 5000)
            assert error != Error.NONE or wanted == Error.NONE, f"{name} took a write, and not: {foretold}"
            return error == wanted

        until(is_answered_so, 20, f"a write to {name} is {foretold}")

    def listed_by(self, broker: int) -> set[int]:
        with self.connect(broker) as connection:
            return connection.metadata("none")[0]


@contextlib.contextmanager
def start_lab(brokers: int, settings: dict, *options: str):
    overrides = [f"--override={name}={value}" for name, value in settings.items()]
    command = [BINARY, "up", "--port=0", "--json", "--exit-with-stdin", f"--brokers={brokers}", *overrides, *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as up:
        address = json.loads(up.stdout.readline())["lab"]
        with urllib.request.urlopen(f"http://{address}/v1/cluster") as response:
            nodes = [node for node in json.load(response)["nodes"] if node["role"] == "broker"]
        lab = Lab(address, {node["id"]: int(node["address"].rpartition(":")[2]) for node in nodes})
        try:
            yield lab
        finally:
            # Nothing of it is kept, and a stop without a quorum is slow.
            subprocess.run([BINARY, "fault", "kill", "all", "--lab", address], capture_output=True)


def play(seed: int, rounds: int) -> Counter[str]:
    draw = random.Random(seed)

    def step(verb: str, nodes: set[int]) -> dict | None:
        out = lab.out - nodes if verb == "start" else lab.out | nodes
        lab.tally["other steps"] += bool(nodes) and verb != "kill"
        return lab.foretell_and_check(" ".join([verb, *map(str, sorted(nodes))]), out) if nodes else None

    def some(nodes, chance: float) -> set[int]:
        return {node for node in sorted(nodes) if draw.random() < chance}

    with start_lab(5, SETTINGS) as lab:
        for number in range(rounds):
            if len(CONTROLLERS & lab.out) > 1:
                step("start", CONTROLLERS & lab.out)
            if number % ROUNDS_FOR_TOPICS == 0:
                step("start", set(lab.out))
                for topic in {topic for topic, _ in lab.partitions}:
                    lab.run("topic", "delete", topic)
                lab.partitions.clear()
                for minimum, unclean in (1, False), (2, False), (3, False), (draw.randint(1, 2), True):
                    assignment = [draw.sample(range(1, 6), factor) for factor in [draw.choice([1, 2, 3, 3, 4])] * 4]
                    lab.create(f"t{number}-{minimum}-{unclean}", assignment, minimum, unclean)
            else:
                step("start", some(lab.out, 0.7 if len(lab.brokers()) > 1 else 1))
            if len(lab.brokers()) > 2 and draw.random() < 0.3:
                step("stop", {draw.choice(lab.brokers())})
            # One broker stays, to be asked.
            victims = set(draw.sample(lab.brokers(), min(draw.choice([1, 1, 2, 2, 3]), len(lab.brokers()) - 1)))
            forecast = step("kill", victims | some(CONTROLLERS - lab.out, 0.15))
            totals = forecast["totals"]
            lab.tally.update(totals | {"kills": 1, "lost quorums": not forecast["quorum"]["after"]})
        return lab.tally


def check(seed: int, rounds: int, clusters: int = 1) -> Counter[str]:
    """Shares the rounds out among clusters that run side by side. Each has a seed of its own, from `seed` up."""

    def share(index: int) -> Counter[str]:
        count = len(range(index, rounds, clusters))
        try:
            return play(seed + index, count)
        except AssertionError as error:
            again = f"tests/acceptance/python tests/acceptance/forecasts.py --seed {seed + index} --rounds {count}"
            raise AssertionError(f"{error}\nTo replay it: {again} --clusters 1") from error

    with ThreadPoolExecutor(clusters) as pool:
        tally = sum(pool.map(share, range(clusters)), Counter())
    # A forecast that named every outcome would never be wrong.
    assert tally["kills"] == rounds and tally["uncertain"] <= tally["affected"] / 10, tally
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clusters", type=int, default=4)
    arguments = parser.parse_args()
    try:
        print(json.dumps(check(arguments.seed, arguments.rounds, arguments.clusters)))
    except AssertionError as error:
        sys.exit(str(error))
