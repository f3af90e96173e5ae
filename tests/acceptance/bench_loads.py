"""Benchmark parts for other kinds of load: flushed writes, compressed batches, and two client libraries."""

import gzip
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import cramjam
import lz4.frame
import zstandard
from crc32c import crc32c

from bench import GIB, MIB, ROUNDS, SIX, medians, round_trips, settle, write_round
from cluster import BINARY, Cluster
from wire import batch, pack

# In the order of their numbers in a batch's attributes.
CODECS = {
    "none": bytes,
    "gzip": lambda data: gzip.compress(data, 6),
    "snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
    "lz4": lambda data: lz4.frame.compress(data, block_linked=False),
    "zstd": zstandard.compress,
}
# Both clients get librdkafka's defaults for batches and fetches, and ours for safety.
PRODUCER = {"acks": "all", "enable.idempotence": "true", "linger.ms": 5, "batch.size": 1_000_000}
# With its default queue, librdkafka 2.0 stops fetching for a second whenever it is 100,000 records ahead.
KCAT_CONSUMER = {
    "check.crcs": "true",
    "queued.min.messages": 10_000_000,
    "queued.max.messages.kbytes": 2_000_000,
    "fetch.wait.max.ms": 10,
}


def events(count):
    """A web shop's events as JSON, about 200 bytes each. The seed is fixed, so every run has the same."""
    draw, now = random.Random(1), 1_700_000_000_000
    for _ in range(count):
        now += draw.randrange(20)
        event = {
            "id": f"{draw.getrandbits(64):016x}",
            "time": now,
            "user": f"user-{draw.randrange(100_000)}",
            "action": draw.choice(["view", "view", "view", "search", "add-to-cart", "purchase"]),
            "path": f"/shop/{draw.choice(['books', 'garden', 'kitchen', 'toys'])}/item/{draw.randrange(5000)}",
            "country": draw.choice(["BR", "DE", "GB", "IN", "JP", "US"]),
            "device": draw.choice(["android", "desktop", "iphone"]),
            "price": draw.randrange(100, 20_000) / 100,
            "status": 200,
        }
        yield json.dumps(event).encode()


def compressed(plain, codec):
    """The batch with its records compressed. Its attributes are at byte 21, and its records begin at 61."""
    body = pack("h", list(CODECS).index(codec)) + plain[23:61] + CODECS[codec](plain[61:])
    return pack("qiibI", 0, len(body) + 9, -1, 2, crc32c(body)) + body


def fsync_ms(root):
    """The median time that this disk takes to make a small append durable."""
    times = []
    with open(Path(root, "probe"), "wb", buffering=0) as file:
        for _ in range(500):
            began = time.perf_counter()
            file.write(b"x" * 170)
            os.fdatasync(file.fileno())
            times.append((time.perf_counter() - began) * 1000)
    return statistics.median(times)


def flushed(root):
    """The loads of `write` and `latency` with flush.messages=1: every replica flushes before a write is answered."""
    settle()
    figures = {"flushed_disk_fsync_ms": fsync_ms(root)}
    with Cluster(root) as cluster:
        cuts = round_trips(cluster, cluster.topic(min_insync_replicas=2, flush_messages=1), 2000)
        figures |= zip(("flushed_ack_p50_ms", "flushed_ack_p99_ms"), cuts)
        for name, size, records, count in ("single", 100, 1, 1000), ("small", 100, 150, 500), ("bulk", 1024, 250, 80):
            data = batch([os.urandom(size) for _ in range(records)])
            topic = cluster.topic(SIX, min_insync_replicas=2, flush_messages=1)
            wall, _ = medians([write_round(cluster, topic, data, count) for _ in range(ROUNDS + 1)])
            assert cluster.offset(topic) == records * count * (ROUNDS + 1)
            figures[f"flushed_{name}_records_per_s"] = records * count * len(SIX) / wall
    return figures | {"flushed_bulk_mib_per_s": len(data) * count * len(SIX) / MIB / wall}


def codecs(root):
    """Batches of 64 KiB before compression, which is the size that the rates count. The leader checks every record."""
    records, count, figures = 320, 400, {}
    plain = batch(list(events(records)))
    total = len(plain) * count * len(SIX)
    with Cluster(root) as cluster:
        for codec in CODECS:
            data, topic = compressed(plain, codec), cluster.topic(SIX, min_insync_replicas=2)
            settle()
            wall, used = medians([write_round(cluster, topic, data, count) for _ in range(ROUNDS + 1)])
            assert cluster.offset(topic) == records * count * (ROUNDS + 1)
            figures |= {
                f"codecs_{codec}_ratio": len(plain) / len(data),
                f"codecs_{codec}_mib_per_s": total / MIB / wall,
                f"codecs_{codec}_cpu_s_per_gib": used * GIB / total,
            }
    return figures


def run_client(command, source=os.devnull, sink=os.devnull):
    """Returns (wall seconds, the client's own CPU seconds)."""
    with open(source, "rb") as stdin, open(sink, "wb") as stdout:
        began = time.monotonic()
        process = subprocess.Popen(command, stdin=stdin, stdout=stdout)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime


def properties(settings):
    return [word for name, value in settings.items() for word in ("-X", f"{name}={value}")]


def clients(root):
    """A million lines from a file to six partitions and back, by `highwater` and by kcat, which is librdkafka in C.

    Times include starting and connecting. Both consumers read the same topic, the one that librdkafka wrote.
    """
    assert shutil.which("kcat"), "this part needs kcat"
    count, lines, copy, figures = 1_000_000, Path(root, "lines"), Path(root, "copy"), {}
    lines.write_bytes(b"".join(event + b"\n" for event in events(count // 10)) * 10)
    with Cluster(root) as cluster:
        producers = {
            "highwater": [BINARY, "produce", "-b", cluster.bootstrap],
            "librdkafka": ["kcat", "-P", "-b", cluster.bootstrap, "-t"],
        }
        consumers = {
            "highwater": [BINARY, "consume", "-b", cluster.bootstrap, "--from-beginning", "-n", str(count)],
            "librdkafka": ["kcat", "-C", "-b", cluster.bootstrap, "-q", "-o", "beginning", "-c", str(count)]
            + [*properties(KCAT_CONSUMER), "-t"],
        }
        for codec in "none", "lz4", "zstd":
            rounds, settings = {}, properties(PRODUCER | {"compression.type": codec})
            topics = {client: cluster.topic(SIX, min_insync_replicas=2) for client in producers}
            settle()
            for done, client in itertools.product(range(1, ROUNDS + 2), producers):
                command = [*producers[client], topics[client], *settings]
                rounds.setdefault(f"produce_{client}", []).append(run_client(command, source=lines))
                assert sum(cluster.offset(topics[client], partition=n) for n in range(len(SIX))) == done * count
            topic = cluster.topic(SIX, min_insync_replicas=2)
            run_client([*producers["librdkafka"], topic, *settings], source=lines)
            # Only the round that warms up keeps its output, so that the others do not time the disk.
            for sink, client in itertools.product([copy] + [os.devnull] * ROUNDS, consumers):
                rounds.setdefault(f"consume_{client}", []).append(run_client([*consumers[client], topic], sink=sink))
                assert copy.stat().st_size == lines.stat().st_size, f"{client} read something else"
            for name, measured in rounds.items():
                figures |= zip((f"clients_{codec}_{name}_s", f"clients_{codec}_{name}_cpu_s"), medians(measured))
    return figures


PARTS = [flushed, codecs, clients]
