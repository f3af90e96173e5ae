"""How long a stock client waits: for its first records, and when a leader or a coordinator fails.

These are parts of `bench_felt.py`, which describes the client's program.
"""

import contextlib
import itertools
import random
import shlex
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from bench import pick
from cluster import Cluster, Node, until

PYTHON_CLIENTS = Path(__file__).parent / "stall_clients" / "python_clients.py"
FAULTS = {"kill": (Node.kill, Node.start), "stop": (Node.stop, Node.start), "pause": (Node.pause, Node.resume)}
# Each case has a fault, the role of the node that leads the busy partition, and the number of partitions. Any other
# partitions are idle, and have other leaders.
LEADER_CASES = {
    "kill": ("kill", "broker", 1),
    "stop": ("stop", "broker", 1),
    "kill_controller": ("kill", "controller", 1),
    "kill_beside_idle": ("kill", "broker", 3),
    "stop_beside_idle": ("stop", "broker", 3),
    "pause": ("pause", "broker", 1),
}


@dataclass
class Options:
    client: str = "librdkafka"
    settings: tuple = ()
    rounds: int = 20
    warm_up: float = 1.0
    cases: tuple = tuple(LEADER_CASES)
    verbose: bool = False

    def command(self):
        is_python = self.client in ("librdkafka", "kafka-python")
        return [sys.executable, PYTHON_CLIENTS, self.client] if is_python else shlex.split(self.client)


@contextlib.contextmanager
def application(cluster, topic, mode, options):
    """Runs the client's program. Yields the times at which it has reported each kind of event so far."""
    command = [*options.command(), cluster.bootstrap, topic, mode, *options.settings]
    errors = None if options.verbose else subprocess.DEVNULL
    events = defaultdict(list)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:

        def listen():
            for line in process.stdout:
                events[line.strip()].append(time.monotonic())

        listener = threading.Thread(target=listen)
        listener.start()
        try:
            until(lambda: events["acked"] and events["read"], what="the client's first records")
            yield events
        finally:
            process.kill()
            listener.join()


def longest_gaps(cluster, topic, mode, victim, fault, kinds, options):
    """The longest that the client goes without each kind of event, when the victim has the fault."""
    cause, mend = FAULTS[fault]
    with application(cluster, topic, mode, options) as events:
        # The random part keeps the fault out of step with the client's timers.
        time.sleep(options.warm_up + random.random())
        began = time.monotonic()
        cause(cluster[victim])
        cluster.await_state(topic, lambda p: victim not in p.isr)
        moved = time.monotonic() + 0.5
        until(lambda: all(events[kind][-1] > moved for kind in kinds), 400, "the client goes on")
    mend(cluster[victim])
    # A broker that has just been resumed still shows the ISR from before its pause, so another is asked first.
    for via in victim % 3 + 1, victim:
        cluster.await_state(topic, lambda p: len(p.isr) == 3, via=via, seconds=90)
    gaps = [max(b - a for a, b in itertools.pairwise(events[kind]) if b > began) for kind in kinds]
    if options.verbose:
        print(f"{topic}: {fault} {victim}:", *(f"{gap:.3f}" for gap in gaps), file=sys.stderr)
    return gaps


def summary(names, rounds):
    figures = {}
    for name, column in zip(names, zip(*rounds)):
        figures |= {f"{name}_s": statistics.median(column), f"{name}_worst_s": max(column)}
    return figures


def led_by(cluster, leader, name=None, partitions=1):
    assignment = [[(leader - 1 + index + step) % 3 + 1 for step in range(3)] for index in range(partitions)]
    topic = cluster.topic(assignment, name, min_insync_replicas=2)
    cluster.await_state(topic, lambda p: p.leader == leader)
    return topic


def stalls(root, options):
    """The longest that a producer, and a consumer behind it, wait when the partition's leader has a fault."""
    figures = {}
    with Cluster(root) as cluster:
        for case in options.cases:
            (fault, role, count), rounds = LEADER_CASES[case], []
            # A frozen leader costs a client its timeout, which is long and varies little.
            for _ in range(1 if fault == "pause" else options.rounds):
                victim = pick(cluster, role)
                topic = led_by(cluster, victim, partitions=count)
                rounds.append(longest_gaps(cluster, topic, str(count), victim, fault, ("acked", "read"), options))
            figures |= summary((f"producer_stall_{case}", f"consumer_stall_{case}"), rounds)
    return figures


def coordinator(root, options):
    """The longest that a group's member waits between commits when its coordinator has a fault.

    Another broker leads the partition that it reads. The coordinator is the active controller in some rounds.
    """
    figures = {}
    with Cluster(root) as cluster:
        for fault in (case for case in options.cases if case in ("kill", "stop")):
            rounds = []
            for number in range(options.rounds):
                group = f"{fault}-{number}"
                victim, connection = cluster.at_coordinator(group)
                with connection:
                    topic = led_by(cluster, victim % 3 + 1, group)
                rounds.append(longest_gaps(cluster, topic, "group", victim, fault, ("committed",), options))
            figures |= summary((f"commit_stall_{fault}",), rounds)
    return figures


def first(root, options):
    """From creating a client to its first record, on a topic that has one. The group has no initial delay."""
    rounds = []
    with Cluster(root) as cluster:
        with cluster.at_coordinator("any")[1]:
            pass
        for number in range(options.rounds):
            waits = {}
            for mode in "1", "group":
                topic = led_by(cluster, number % 3 + 1)
                cluster.write(topic, [b"x"])
                with application(cluster, topic, mode, options) as events:
                    waits[mode] = [events[kind][0] - events["started"][0] for kind in ("acked", "read")]
            rounds.append([*waits["1"], waits["group"][1]])
            if options.verbose:
                print(f"{topic}: first:", *(f"{wait:.3f}" for wait in rounds[-1]), file=sys.stderr)
    return summary(("producer_first", "consumer_first", "member_first"), rounds)
