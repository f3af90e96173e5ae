"""Damages one file of one node of three in each round, and checks that nothing is lost and that the cluster heals.

A round writes and commits, then flips one bit in a file, cuts it short or deletes it, while its node is running,
stopped or killed. A running node serves and takes writes with the damage, and is restarted afterwards. Everything that
was acknowledged is then read from the damaged node.

The seed and a round's number fix what the round draws. Which files there are also depends on timing, so a replay can
differ in detail.
"""

import argparse
import contextlib
import math
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from damage import highwater
from sweep_cluster import NODES, SweptCluster
from sweep_damage import Damage, damage_one_file
from sweep_load import Load

# A cluster is replaced after this many rounds, which bounds its data and the length of a replay.
ROUNDS_FOR_EACH_CLUSTER = 50
WARM_UP_WRITES = 9
EVENTS_SHOWN = 25


@dataclass
class Round:
    number: int
    node: int = 0
    state: str = "undrawn"
    leader: int = 0
    damage: Damage | None = None
    steps: list = field(default_factory=list)
    seconds: float = 0
    failure: str | None = None

    def __str__(self):
        role = "leader" if self.leader == self.node else "follower"
        what = f"node {self.node} ({self.state}, {role}): {self.damage or 'no damage'}" if self.node else "the set-up"
        return f"round {self.number}: {what}"


class Sweep:
    def __init__(self, root, seed, patience=30, only="", verbose=False):
        self.root, self.seed, self.patience, self.only, self.verbose = root, seed, patience, only, verbose
        self.rounds = []
        self.interrupted = threading.Event()

    def run(self, first, count, jobs):
        """Plays the rounds, and returns those that failed."""
        size = min(ROUNDS_FOR_EACH_CLUSTER, math.ceil(count / jobs))
        numbers = range(first, first + count)
        with ThreadPoolExecutor(jobs) as pool:
            try:
                list(pool.map(self.play_all, [numbers[at : at + size] for at in range(0, count, size)]))
            except KeyboardInterrupt:
                self.interrupted.set()
        return [each for each in self.rounds if each.failure]

    def play_all(self, numbers):
        while numbers and not self.interrupted.is_set():
            numbers = numbers[self.play_on_one_cluster(numbers) :]

    def play_on_one_cluster(self, numbers):
        """Stops at the first failure. Returns how many rounds it played."""
        folder = self.root / f"from-round-{numbers[0]}"
        cluster, played = SweptCluster(folder, self.patience), []
        with contextlib.ExitStack() as stack:
            for number in numbers:
                current, began = Round(number), time.monotonic()
                try:
                    if not played:
                        stack.enter_context(cluster)
                        load = warm_up(cluster, self.draw(number, "warm-up"))
                    self.play(cluster, load, current)
                except AssertionError as error:
                    current.failure = str(error) or traceback.format_exc()
                except Exception:
                    current.failure = traceback.format_exc()
                if self.interrupted.is_set():
                    break
                current.seconds = time.monotonic() - began
                played.append(current)
                self.rounds.append(current)
                if current.failure:
                    self.report_failure(cluster, folder, played)
                    return len(played)
                if self.verbose:
                    say(f"{current} [{current.seconds:.1f} s]")
        shutil.rmtree(folder)
        return len(played)

    def draw(self, number, purpose):
        """Each purpose has its own generator, so that what one draws does not shift the others."""
        return random.Random(f"{self.seed}/{number}/{purpose}")

    def play(self, cluster, load, current):
        plan, writes, reads, damage = (self.draw(current.number, it) for it in ("plan", "writes", "reads", "damage"))
        step = current.steps.append
        current.node, current.state = plan.choice(NODES), plan.choice(["running", "stopped", "killed"])
        current.leader = current.node if plan.random() < 0.5 else plan.choice(NODES)
        node = cluster[current.node]

        def end_node(how):
            step(f"the node is {how}")
            cluster.down = node.id
            node.stop() if how == "stopped" else node.kill()

        step(f"writes with node {current.leader} as the leader")
        cluster.move_leaders(current.leader)
        load.write(writes)
        if current.state != "running":
            end_node(current.state)
        step("the damage")
        current.damage = damage_one_file(node.data, damage, self.only)
        if current.state == "running":
            # A read may start a repair, so sometimes the writes come first.
            if plan.random() < 0.5:
                step("reads")
                load.check(reads)
            step("writes and reads")
            load.write(writes)
            load.check(reads)
            end_node(plan.choice(["stopped", "killed"]))
        if plan.random() < 0.5:
            step("writes without the node")
            load.write(writes)

        step("the node starts")
        node.start()
        cluster.down = None
        cluster.await_in_sync()
        step("reads and writes with the node as the leader")
        cluster.move_leaders(node.id)
        cluster.pinned = node.id
        load.check(reads)
        load.write(writes)
        cluster.pinned = None
        step("the last look at every replica and voter")
        cluster.await_healed()

    def report_failure(self, cluster, folder, played):
        failed, first = played[-1], played[0].number
        try:
            listed = highwater("events", "-b", cluster.bootstrap, "--timeout", "3s")
            events = (listed.stdout + listed.stderr).splitlines()
        except subprocess.TimeoutExpired:
            events = ["no broker tells its events"]
        only = f" --only '{self.only}'" if self.only else ""
        head = [
            f"FAILED with seed {self.seed} in {failed}",
            f"  {failed.failure}",
            f"  steps: {'; '.join(failed.steps)}",
            f"  replay: sweep.py --seed {self.seed} --first {first} --rounds {len(played)}{only}",
            f"  kept: {folder}, with every round and event in failure.txt",
        ]
        (folder / "failure.txt").write_text("\n".join([*head, *map(str, played), *events, ""]))
        say("\n".join([*head, *(f"    {line}" for line in events[-EVENTS_SHOWN:])]))

    def summary(self):
        lines = []
        for title, label in [
            ("FILE", lambda it: it.damage.kind if it.damage else "none"),
            ("DAMAGE", lambda it: it.damage.how if it.damage else "none"),
            ("NODE", lambda it: it.state),
        ]:
            played = Counter(map(label, self.rounds))
            failed = Counter(label(each) for each in self.rounds if each.failure)
            lines += [f"{title:<50}{'ROUNDS':>7}{'FAILED':>7}"]
            lines += [f"{name:<50}{count:>7}{failed[name]:>7}" for name, count in sorted(played.items())] + [""]
        failures = sum(bool(each.failure) for each in self.rounds)
        return "\n".join([*lines, f"seed {self.seed}: {len(self.rounds)} rounds, {failures} failed"])


def warm_up(cluster, draw):
    """Gives the logs several segments and epochs, and the controllers enough entries for a snapshot."""
    load = Load(cluster)
    for turn in range(WARM_UP_WRITES):
        load.write(draw)
        cluster.await_in_sync()
        cluster.move_leaders(NODES[turn % 3])
    load.check(draw)
    cluster.await_healed()
    return load


def say(text):
    # One write, so that the jobs' lines do not mix.
    print(f"{text}\n", end="", flush=True)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="the default is a random one")
    parser.add_argument("--rounds", type=positive, default=100)
    parser.add_argument("--jobs", type=positive, default=1, help="how many clusters run at once")
    parser.add_argument("--first", type=int, default=1, help="the first round's number, for a replay")
    parser.add_argument("--only", default="", metavar="REGEX", help="damage only the kinds of file that match")
    parser.add_argument("--patience", type=positive, default=30, metavar="SECONDS", help="the limit of each wait")
    parser.add_argument("--verbose", action="store_true", help="print the rounds that pass too")
    options = parser.parse_args()

    root, began = Path(tempfile.mkdtemp(prefix="highwater-sweep-")), time.monotonic()
    sweep = Sweep(root, options.seed, options.patience, options.only, options.verbose)
    say(f"seed {options.seed}, in {root}")
    failed = sweep.run(options.first, options.rounds, options.jobs)
    say(f"\n{sweep.summary()}, in {time.monotonic() - began:.0f} s")
    if not failed:
        shutil.rmtree(root)
    return bool(failed) or sweep.interrupted.is_set()


if __name__ == "__main__":
    sys.exit(main())
