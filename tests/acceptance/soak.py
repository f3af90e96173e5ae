"""Writes as fast as the machine allows to three combined nodes, and fails on any election or ISR change.

Usage: python soak.py [SECONDS]    The default is ten minutes. Prints one JSON object.
Health settings are at their defaults. Retention is short, so that the logs take a few GiB at most.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time

from bench import GIB, MIB, SIX, cpu, write_round
from cluster import BINARY, Cluster
from wire import batch

RETENTION = {"log.retention.check.interval.ms": 1000, "log.initial.task.delay.ms": 0}
# Record size, records in a batch, and batches for each partition in a round.
LOADS = [(1024, 250, 200), (100, 150, 1500), (100, 1, 20_000)]


def events(cluster):
    command = [BINARY, "events", "--bootstrap-server", cluster.bootstrap]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()


def soak(root, seconds):
    with Cluster(root, RETENTION) as cluster:
        topic = cluster.topic(SIX, min_insync_replicas=2, segment_bytes=64 * MIB, retention_bytes=64 * MIB)
        before, began, used, written = events(cluster), time.monotonic(), cpu(cluster), 0
        assert any(topic in line for line in before), "the history does not show the topic's creation"
        for size, records, count in itertools.cycle(LOADS):
            data = batch([os.urandom(size) for _ in range(records)])
            write_round(cluster, topic, data, count)
            written += len(data) * count * len(SIX)
            if (elapsed := time.monotonic() - began) >= seconds:
                break
        return {
            "seconds": round(elapsed),
            "written_gib": round(written / GIB, 1),
            "node_cores": round((cpu(cluster) - used) / elapsed, 2),
            "changes": [line for line in events(cluster) if line not in before],
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(scratch, float(sys.argv[1]) if sys.argv[1:] else 600)
    print(json.dumps(result))
    sys.exit(bool(result["changes"]))
