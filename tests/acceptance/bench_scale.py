"""Benchmark parts that measure the same thing at a usual size and at a much larger one, each on a new cluster."""

import contextlib
import functools
import os
import resource
import statistics
import tempfile
import time

from bench import GIB, MIB, cpu, outage, pick, resident_mib, round_trips, settle, timed
from cluster import Cluster, Node, until
from consumer_protocol import Member
from wire import Error, array, batch, pack, produce_request, produce_response, string

PARTS = []


def at_sizes(*sizes):
    """Makes a part of a function of (cluster, size). Its figures are named PART_SIZE_FIGURE."""

    def register(measure):
        @functools.wraps(measure)
        def part(root):
            # Many systems start a process with 1,024 descriptors. The nodes inherit the limit.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            figures = {}
            for size in sizes:
                with tempfile.TemporaryDirectory(dir=root) as folder, Cluster(folder) as cluster:
                    measured = measure(cluster, size)
                figures |= {f"{measure.__name__}_{size}_{name}": value for name, value in measured.items()}
            return figures

        PARTS.append(part)
        return part

    return register


def exact_cpu(*nodes):
    """From the scheduler's count of nanoseconds: the ticks that `cpu` reads are too coarse for an idle node."""
    # The clock of a process, as clock_getcpuclockid(3) makes it.
    return sum(time.clock_gettime(~node.process.pid << 3 | 2) for node in nodes)


def idle_cores(cluster, seconds):
    before = exact_cpu(*cluster.nodes.values())
    time.sleep(seconds)
    return (exact_cpu(*cluster.nodes.values()) - before) / seconds


def fill(node, topic, partition, size):
    """Appends about `size` bytes in 256 KiB batches, and returns how many records that was."""
    data = batch([os.urandom(1024) for _ in range(250)])
    request, count = produce_request(topic, partition, data, timeout_ms=60_000), size // len(data)
    with node.connect(90) as leader:
        for sent in range(1, count + 1):
            leader.send(0, 7, request)
            while len(leader.awaited) > (4 if sent < count else 0):
                assert produce_response(leader.receive())[0] == Error.NONE
    return count * 250


def await_all(cluster, topics, via, holds):
    """Waits until something holds for every partition. It begins with the last topic, which changes last."""
    with cluster[via].connect(60) as connection:
        for topic in reversed(topics):
            until(lambda: all(map(holds, connection.metadata(topic)[2].values())), 300, f"every partition of {topic}")


@at_sizes(10_000, 100_000)
def spread(cluster, count):
    """Idle partitions in topics of 1,000, with a replica on every node, and one more that is written to."""
    many = [f"many-{n}" for n in range(count // 1000)]

    def create():
        with cluster[1].connect(300) as connection:
            for topic in many:
                assert connection.create_topic(topic, 1000, 3) in (Error.NONE, Error.REQUEST_TIMED_OUT)
                cluster.offset(topic, partition=999)

    figures = dict(zip(("create_s", "create_cpu_s"), timed(cluster, create)))
    # Past the first retention pass and the new leaders' one look at their followers, both 30 s in.
    time.sleep(33)
    figures |= {"idle_cores": idle_cores(cluster, 10), "mib": resident_mib(cluster)}
    figures["ack_p50_ms"] = round_trips(cluster, cluster.topic(min_insync_replicas=2), 10_000)[0]
    victim = pick(cluster, "broker")
    figures["kill_s"] = outage(cluster, victim, Node.kill)[0]
    await_all(cluster, many, victim % 3 + 1, lambda state: state.leader > 0 and victim not in state.isr)
    began = time.monotonic()
    cluster[victim].start()
    await_all(cluster, many, victim % 3 + 1, lambda state: len(state.isr) == 3)
    return figures | {"rejoin_s": time.monotonic() - began, "rejoined_mib": resident_mib(cluster)}


@at_sizes(100, 5000)
def topics(cluster, count):
    """What one more topic costs when there are this many, each of one partition with three replicas."""
    more = 200

    def create():
        for n in range(more):
            assert connection.create_topic(f"more-{n}", 1, 3) == Error.NONE

    with cluster[1].connect(120) as connection:
        wanted = array(string(f"many-{n}") + pack("ihii", 1, 3, 0, 0) for n in range(count))
        answer = connection.call(19, 4, wanted + pack("i?", 100_000, False))
        answer.get("i")
        assert answer.array(lambda: (answer.string(), answer.get("h"), answer.string())[1]) == [Error.NONE] * count
        for node in cluster.brokers.values():
            until(lambda: len(list(node.data.glob("many-*"))) == count, 120, f"the logs of broker {node.id}")
        time.sleep(1)
        wall, used = timed(cluster, create)
    return {"create_ms": wall / more * 1000, "create_cpu_ms": used / more * 1000}


@at_sizes(10, 50_000)
def producers(cluster, count):
    """The nodes' CPU to write 256 segments of 1 MiB to a partition that remembers this many producers."""
    topic, data = cluster.topic(segment_bytes=1 << 20), batch([b"x" * 65_000])

    def write():
        for _ in range(4096):
            assert leader.produce(topic, data)[0] == Error.NONE
            time.sleep(0.002)

    with cluster[1].connect(60) as leader:
        for _ in range(count):
            assert leader.produce(topic, batch([b"x"], producer=(*until(leader.producer_id), 0)))[0] == Error.NONE
        return {"cpu_s": timed(cluster, write)[1]}


@at_sizes(1, 10)
def restart(cluster, gib):
    """From the start of a node that was killed until it acknowledges a write to each of its six partitions.

    They have no other replica, which could answer in its place. The page cache is warm, as a kill leaves it.
    """
    node, topic = cluster[1], cluster.topic([(1,)] * 6)
    ends = [fill(node, topic, partition, gib * GIB // 6) for partition in range(6)]
    node.kill()
    began = time.monotonic()
    node.start()

    def write(partition):
        with node.connect() as connection:
            error, offset = connection.produce(topic, batch([b"after"]), partition)
        assert error or offset == ends[partition], "the log has lost records"
        return not error

    for partition in range(6):
        until(lambda: write(partition), 300, pause=0.005)
    return {"s": time.monotonic() - began}


@at_sizes(500, 5000)
def connections(cluster, count):
    """Producers on one broker. In each round all of them write one 100-byte record to the same partition."""
    topic, requests = cluster.topic(min_insync_replicas=2), 100_000
    request = produce_request(topic, 0, batch([b"x" * 100]))

    def rounds(repeats):
        for _ in range(repeats):
            for producer in producers:
                producer.send(0, 7, request)
            assert all(produce_response(producer.receive())[0] == Error.NONE for producer in producers)

    with contextlib.ExitStack() as stack:
        began = time.monotonic()
        producers = [stack.enter_context(cluster[1].connect(60)) for _ in range(count)]
        rounds(1)
        figures = {"open_s": time.monotonic() - began}
        figures["write_cpu_us"] = timed(cluster, lambda: rounds(requests // count))[1] / requests * 1e6
        figures |= {"idle_cores": idle_cores(cluster, 5), "mib": resident_mib(cluster)}
        return figures | {"ack_p50_ms": round_trips(cluster, topic, 10_000)[0]}


@at_sizes(100, 1000)
def groups(cluster, count):
    """Groups of one member, who commit in turn. Then a coordinator is killed, and its groups' offsets are read."""
    topic, commits = cluster.topic(), 20_000
    names = [f"group-{n}" for n in range(count)]
    cluster.at_coordinator("first")[1].socket.close()
    members = {}

    def join(group):
        coordinator = until(lambda: peers[1].coordinator(group))
        peer = peers[coordinator]
        until(lambda: peer.committed(group, topic)[0] == Error.NONE)
        error, _, member = peer.join(group)
        assert error == Error.MEMBER_ID_REQUIRED, error
        error, generation, member = peer.join(group, member)
        assert not error and not peer.sync(group, generation, member)
        members[group] = coordinator, generation, member

    def commit():
        for offset in range(1, commits // count + 1):
            for group, (coordinator, generation, member) in members.items():
                assert peers[coordinator].commit(group, topic, offset, generation, member) == Error.NONE

    def is_back(group):
        return any(peers[n].committed(group, topic) == (Error.NONE, commits // count) for n in peers if n != victim)

    with contextlib.ExitStack() as stack:
        peers = {n: stack.enter_context(node.connect(60)) for n, node in cluster.brokers.items()}
        figures = {"join_s": timed(cluster, lambda: [join(group) for group in names])[0]}
        figures["commit_cpu_us"] = timed(cluster, commit)[1] / commits * 1e6
        figures |= {"idle_cores": idle_cores(cluster, 5), "mib": resident_mib(cluster)}
        victim = pick(cluster, "broker")
        moved = [group for group in names if members[group][0] == victim]
        assert moved, f"broker {victim} coordinates no group"
        began = time.monotonic()
        cluster[victim].kill()
        for group in moved:
            until(lambda: is_back(group), 90, pause=0.005)
        return figures | {"kill_s": time.monotonic() - began}


@at_sizes(100, 1000)
def members(cluster, count):
    """A group of the consumer protocol, with ten partitions for each member, takes in one more member five times.

    The figures are medians of the CPU time of the coordinator's whole process: for the join, which computes and stores
    the new target, and for the round of heartbeats in which every member follows it. `heartbeats` is the same round
    with nothing to do, which the group costs every five seconds anyway.
    """
    topics = [f"topic-{n}" for n in range(count // 10)]
    with cluster[1].connect(120) as connection:
        for topic in topics:
            assert connection.create_topic(topic, assignment=[(n % 3 + 1,) for n in range(100)]) == Error.NONE
    coordinator, connection = cluster.at_coordinator("large")
    group = [Member(connection, "large", f"member-{n}", topics) for n in range(count)]

    def cpu_ms(work):
        before = exact_cpu(cluster[coordinator])
        work()
        return (exact_cpu(cluster[coordinator]) - before) * 1000

    def one_round():
        for member in group:
            before = member.assigned
            assert member.beat(full=member.epoch == 0) == Error.NONE
            if member.assigned != before:
                assert member.beat() == Error.NONE

    def is_balanced():
        one_round()
        sizes = [len(member.assigned) for member in group]
        return (
            sum(sizes) == 10 * count and max(sizes) - min(sizes) <= 1 and len({member.epoch for member in group}) == 1
        )

    until(is_balanced, 120)
    samples = []
    for n in range(5):
        time.sleep(1)
        idle, before = cpu_ms(one_round), [member.assigned for member in group]
        group.append(Member(connection, "large", f"newcomer-{n}", topics))
        join, follow = cpu_ms(group[-1].beat), cpu_ms(one_round)
        assert is_balanced()
        moved = sum(len(old - member.assigned) for old, member in zip(before, group))
        assert moved == len(group[-1].assigned), "a partition moved that balance did not need to move"
        samples.append((join, follow, idle, moved))
    names = "join_cpu_ms", "follow_cpu_ms", "heartbeats_cpu_ms", "moved_partitions"
    return dict(zip(names, map(statistics.median, zip(*samples))))


@at_sizes(512, 5120)
def catchup(cluster, mib):
    """A third replica is added to a partition, while one producer goes on writing to it a record at a time."""
    topic = cluster.topic([(1, 2)], min_insync_replicas=2)
    fill(cluster[1], topic, 0, mib * MIB)
    settle()
    figures = {"before_p99_ms": round_trips(cluster, topic, 4000)[1]}
    request, times = produce_request(topic, 0, batch([b"x" * 100])), []
    with cluster[1].connect(60) as leader:
        began, used = time.monotonic(), cpu(cluster)
        assert leader.reassign(topic, (1, 2, 3)) == Error.NONE
        while 3 not in leader.metadata(topic)[2][0].isr:
            assert time.monotonic() < began + 300, "the new replica has not joined the ISR"
            for _ in range(10):
                sent = time.perf_counter()
                assert produce_response(leader.call(0, 7, request))[0] == Error.NONE
                times.append((time.perf_counter() - sent) * 1000)
        seconds, used = time.monotonic() - began, cpu(cluster) - used
    copied = sum(map(os.path.getsize, cluster[3].segments(topic)))
    assert copied > 0.99 * mib * MIB, f"the new replica is in sync with {copied} bytes"
    return figures | {
        "mib_per_s": copied / MIB / seconds,
        "cpu_s_per_gib": used * GIB / copied,
        "during_p99_ms": statistics.quantiles(times, n=100, method="inclusive")[98],
    }
