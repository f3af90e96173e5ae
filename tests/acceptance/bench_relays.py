"""The rate of the lab's client relays. bench.py runs this as its part `relays`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path
from types import SimpleNamespace

from bench import MIB, ROUNDS, SIX, medians, read_round, settle, write_round
from cluster import BINARY, Cluster, until
from wire import LATEST, Connection, Error, batch

RECORDS, REQUESTS = 250, 200


class Lab:
    """A `highwater up`, with as much of a Cluster as the rounds need."""

    def __init__(self, address):
        self.nodes = {}
        with urllib.request.urlopen(f"http://{address}/v1/cluster") as response:
            self.ports = {node["id"]: int(node["address"].split(":")[1]) for node in json.load(response)["nodes"]}

    def __getitem__(self, broker):
        return SimpleNamespace(connect=lambda timeout=15: Connection(self.ports[broker], timeout))

    def topic(self, assignment):
        with self[1].connect() as connection:
            assert connection.create_topic("bulk", assignment=assignment) == Error.NONE
        for partition, (leader, *_) in enumerate(assignment):
            with self[leader].connect() as connection:
                until(lambda: connection.list_offset("bulk", LATEST, partition)[0] == Error.NONE)
        return "bulk"


@contextlib.contextmanager
def lab(root):
    command = [BINARY, "up", "--port", "0", "--controllers", "1", "--data-dir", root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            yield Lab(next(found[1] for line in up.stdout if (found := re.search(r"it at http://(\S+)", line))))
        finally:
            up.send_signal(signal.SIGINT)


def rates(name, cluster, topic):
    data = batch([os.urandom(1024) for _ in range(RECORDS)])
    total, rounds = len(data) * REQUESTS * len(SIX), []
    for _ in range(ROUNDS + 1):
        settle()
        rounds.append(write_round(cluster, topic, data, REQUESTS))
    reading, _ = medians([read_round(cluster, topic, RECORDS * REQUESTS) for _ in range(ROUNDS + 1)])
    return {
        f"{name}_write_mib_per_s": total / MIB / medians(rounds)[0],
        f"{name}_read_mib_per_s": total / MIB / reading,
    }


def relays(root):
    """The load of the part `write`: through the client relays alone, and on a lab, which also relays replication."""
    with Cluster(Path(root) / "alone", relayed=True) as cluster:
        figures = rates("relays", cluster, cluster.topic(SIX, min_insync_replicas=2))
    with lab(Path(root) / "lab") as cluster:
        return figures | rates("relays_lab", cluster, cluster.topic(SIX))


PARTS = [relays]
