"""Prints the linker script that puts the functions of a write's round trip side by side. It needs perf and nm.

Usage: python hot_functions.py > crates/highwater/hot-functions.ld    Run it with a release build, on an idle machine.
"""

import collections
import re
import signal
import subprocess
import tempfile

from bench import round_trips
from cluster import BINARY, Cluster

TRIPS = 40_000
# Functions are listed until they make up this share of the samples, those with the most samples for their size first.
SHARE = 0.97


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def stem(symbol):
    """The name without its hash, which changes between builds. All copies of a generic function share it."""
    return re.sub(r"(?<=17h)[0-9a-f]{16}E.*|\.llvm\..*", "", symbol)


def count_samples(root):
    with Cluster(root) as cluster:
        topic = cluster.topic(min_insync_replicas=2)
        round_trips(cluster, topic, 1000)
        pids = ",".join(str(node.process.pid) for node in cluster.nodes.values())
        with subprocess.Popen(["perf", "record", "-q", "-F", "10000", "-o", f"{root}/perf", "-p", pids]) as perf:
            round_trips(cluster, topic, TRIPS)
            perf.send_signal(signal.SIGINT)
    lines = output("perf", "script", "-i", f"{root}/perf", "--no-demangle", "--comms", "data", "-F", "ip,sym")
    return collections.Counter(stem(line.split()[-1]) for line in lines)


def count_bytes():
    sizes = collections.Counter()
    for line in output("nm", "--print-size", BINARY):
        match line.split():
            case [_, size, "t" | "T", symbol]:
                sizes[stem(symbol)] += int(size, 16)
    return sizes


def hottest(samples, sizes):
    ours = sorted((name for name in samples if sizes[name]), key=lambda name: -samples[name] / sizes[name])
    missing = SHARE * sum(samples[name] for name in ours)
    for name in ours:
        if missing > 0:
            yield name
        missing -= samples[name]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        names = list(hottest(count_samples(scratch), count_bytes()))
    print("/* tests/acceptance/hot_functions.py writes this file. A name that matches nothing does no harm. */")
    print("SECTIONS { .text.hot : {", *(f"*(.text.{name}*)" for name in names), "} } INSERT BEFORE .text;", sep="\n")
