"""A benchmark part that shows how much of a write's round trip is the machine's doing."""

import contextlib
import multiprocessing
import socket
import statistics
import time
from pathlib import Path

from bench import round_trips
from cluster import Cluster

WINDOWS, TRIPS = 40, 2000


def connect(address):
    end = socket.create_connection(address)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return end


def relay(listener, path, followers):
    """The least a replica can do for an acknowledged write: receive it, write it, pass it on, wait, answer."""
    (source, _), sinks = listener.accept(), [connect(address) for address in followers]
    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with open(path, "wb", buffering=0) as file:
        while data := source.recv(4096):
            file.write(data)
            for sink in sinks:
                sink.sendall(data)
            for sink in sinks:
                sink.recv(1)
            source.sendall(b"!")


@contextlib.contextmanager
def relays(root):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    leader, *followers = (listener.getsockname() for listener in listeners)
    for n, listener in enumerate(listeners):
        multiprocessing.Process(target=relay, args=(listener, f"{root}/relay-{n}", [] if n else followers)).start()
    with connect(leader) as end:
        yield end


def floor_trips(leader):
    """As `round_trips`."""
    times = []
    for _ in range(TRIPS):
        began = time.perf_counter()
        leader.sendall(bytes(200))
        assert leader.recv(1)
        times.append((time.perf_counter() - began) * 1000)
    cuts = statistics.quantiles(times[TRIPS // 2 :], n=100)
    return cuts[49], cuts[98]


def ticks():
    """(stolen, all): the first is the time for which the hypervisor kept a core from running."""
    counts = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return counts[7], sum(counts)


def trips(root):
    """Short turns of the cluster and of bare relays, grouped by how much time the hypervisor took meanwhile."""
    windows = []
    with Cluster(root) as cluster, relays(root) as floor:
        topic = cluster.topic(min_insync_replicas=2)
        for _ in range(WINDOWS):
            before = ticks()
            cuts = *round_trips(cluster, topic, TRIPS), *floor_trips(floor)
            stolen, elapsed = (after - earlier for after, earlier in zip(ticks(), before))
            windows.append((100 * stolen / elapsed, *cuts))
    windows.sort()
    names = "stolen_percent", "p50_ms", "p99_ms", "floor_p50_ms", "floor_p99_ms"
    quarters = {"calm": windows[: WINDOWS // 4], "disturbed": windows[-WINDOWS // 4 :]}
    return {
        f"trips_{quarter}_{name}": statistics.median(column)
        for quarter, rows in quarters.items()
        for name, column in zip(names, zip(*rows))
    }


PARTS = [trips]
