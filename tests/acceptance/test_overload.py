"""The limits on connections and on the memory of requests, each alone and all at once."""

import contextlib
import re
import resource
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard
from crc32c import crc32c

from cluster import KAFKA_HOME, Cluster, free_port, until
from wire import Error, array, batch, blob, fetch_request, pack, produce_request, string

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka lacks these limits")]

MIB = 1 << 20
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def frame(key, version, body):
    return blob(pack("hhi", key, version, 1) + string("overload") + body)


def peak_mib(node):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]) / 1024


def is_closed(end):
    try:
        return end.recv(1) == b""
    except ConnectionResetError:
        return True


def bomb(size):
    """A small zstd batch whose one record has `size` bytes."""
    plain = batch([bytes(size)])
    body = pack("h", 4) + plain[23:61] + zstandard.compress(plain[61:])
    return pack("qiibI", 0, len(body) + 9, -1, 2, crc32c(body)) + body


def test_a_trickle_does_not_keep_a_request_open_and_an_idle_connection_ends(launch):
    cluster = launch({"socket.request.max.ms": 500, "connections.max.idle.ms": 2000})
    with cluster[1].connect() as idle, cluster[1].connect() as trickling:
        idle.metadata("none")
        trickling.socket.sendall(pack("i", 1000))
        with pytest.raises(ConnectionError):
            for _ in range(200):
                trickling.socket.sendall(b"\0")
                time.sleep(0.05)
        assert "socket.request.max.ms" in cluster[1].output.read_text()
        assert is_closed(idle.socket)


def test_a_connection_over_the_limit_is_closed_and_replication_is_not_counted(launch):
    cluster = launch({"max.connections.per.ip": 10})
    topic = cluster.topic(min_insync_replicas=3)
    with contextlib.ExitStack() as stack:
        admitted = []

        def admit():
            connection = stack.enter_context(cluster[1].connect())
            connection.metadata(topic)
            admitted.append(connection)
            return len(admitted) == 10

        until(admit)
        with cluster[1].connect() as refused:
            assert is_closed(refused.socket)
        until(lambda: "max.connections.per.ip" in cluster[1].output.read_text())
        cluster[2].stop()
        cluster[2].start()
        until(lambda: admitted[0].produce(topic, batch([b"x"]))[0] == Error.NONE)


def test_a_header_cannot_carry_memory_that_is_not_charged(cluster):
    with cluster[1].connect() as connection:
        assert connection.call(3, 9, b"\1\7\4" + bytes(4) + b"\1\0\0\0\0").data
        connection.send(3, 9, b"\1\7\x80\x80\x40" + bytes(MIB) + b"\1\0\0\0\0")
        assert is_closed(connection.socket)


@pytest.mark.parametrize("slow_follower", [False, True])
def test_honest_writers_wait_for_memory_and_none_is_closed(launch, slow_follower):
    cluster = launch({"queued.max.request.bytes": 2 * MIB})
    topic = cluster.topic(max_message_bytes=8 * MIB)

    def write(size):
        with cluster[1].connect(60) as connection:
            return [connection.produce(topic, batch([bytes(size)]))[0] for _ in range(3)]

    with ThreadPoolExecutor(24) as pool:
        results = pool.map(write, [MIB // 2] * 21 + [5 * MIB] * 3)
        # Requests that wait for their acknowledgements keep their memory.
        for _ in range(4 * slow_follower):
            cluster[3].pause()
            time.sleep(0.15)
            cluster[3].resume()
            time.sleep(0.03)
        assert list(results) == [[Error.NONE] * 3] * 24


class Flood:
    """Connections that send what they are given, as fast as the broker takes it, and read nothing."""

    def __init__(self):
        self.ends, self.unsent = [], {}

    def add(self, port, data, count):
        for _ in range(count):
            end = socket.socket()
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            end.connect(("127.0.0.1", port))
            end.setblocking(False)
            self.ends.append(end)
            self.unsent[end] = memoryview(data)

    def run(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for end, rest in list(self.unsent.items()):
                try:
                    self.unsent[end] = rest[end.send(rest[:MIB]) :]
                except BlockingIOError:
                    continue
                except ConnectionError:
                    self.unsent[end] = b""
                if not self.unsent[end]:
                    del self.unsent[end]
            time.sleep(0.01)

    def close(self):
        for end in self.ends:
            end.close()


def test_a_broker_takes_every_abuse_at_once_in_512_mib_while_a_client_keeps_writing(tmp_path):
    cluster, http_port = Cluster(tmp_path), free_port()
    node = cluster[1]
    node.config.write_text(f"{node.config.read_text()}http.listener=127.0.0.1:{http_port}\n")
    with cluster, contextlib.closing(Flood()) as flood, ThreadPoolExecutor(1) as pool:
        topic, full, empty = cluster.topic(min_insync_replicas=2), cluster.topic(), cluster.topic()
        for _ in range(20):
            cluster.write(full, [bytes(MIB - 1000)])
        with node.connect() as connection:
            assert connection.create_topic("wide", assignment=[(2,)] * 1000) == Error.NONE
        done = threading.Event()

        def keep_writing():
            written = 0
            with node.connect(20) as connection:
                while not done.is_set():
                    for size in 100, 300_000:
                        assert connection.produce(topic, batch([bytes(size)]), timeout_ms=60_000) == (0, written)
                        written += 1
                    time.sleep(0.02)
            return written

        writing = pool.submit(keep_writing)
        forever = 2**31 - 1
        waits = array([string(empty) + array([pack("iiqqi", 0, -1, 0, -1, MIB)] * 100_000)]) + array([]) + string("")
        names = array(string(f"missing-{n}") for n in range(200_000))
        member = string("") + string("consumer") + array([string("range") + blob(bytes(MIB))])
        offsets = array([string(full) + array([pack("iq", 0, 0) + string("m" * 30_000)] * 100)])
        for data, count in [
            (b"", 2000),
            (pack("i", forever), 20),
            (pack("i", 100 * MIB) + bytes(99 * MIB), 10),
            (pack("i", MIB) + bytes(MIB - 1), 600),
            (frame(18, 0, bytes(MIB)), 600),
            (frame(3, 1, pack("i", -1)) * 200, 300),
            (frame(1, 9, fetch_request(full, 0, 0, max_bytes=50 * MIB)[:-2]) * 20, 300),
            (frame(1, 9, pack("iiiibii", -1, forever, forever, MIB, 0, 0, -1) + waits[:-2]), 20),
            (frame(3, 1, pack("i", 300_000) + string("") * 300_000), 10),
            (frame(3, 4, names + b"\0"), 10),
            (frame(0, 7, produce_request(full, 0, bomb(200 * MIB))) * 5, 10),
            (frame(19, 4, array([string("huge") + pack("ih", forever, 1) + array([]) * 2]) + pack("i?", 0, False)), 5),
            (frame(8, 2, string("g") + pack("i", -1) + string("") + pack("q", -1) + offsets), 10),
        ]:
            flood.add(node.port, data, count)
        cluster.at_coordinator("g")[1].socket.close()
        for group in range(600):
            flood.add(node.port, frame(11, 0, string(f"group-{group}") + pack("i", 600_000) + member), 1)
        flood.add(http_port, b"GET /metrics HTTP/1.1\r\nX: " + bytes(MIB).replace(b"\0", b"x"), 100)
        flood.add(http_port, b"GET /metrics HTTP/1.1\r\n", 300)
        try:
            flood.run(8)
            with urllib.request.urlopen(f"http://127.0.0.1:{http_port}/health/ready", timeout=30) as response:
                assert response.status == 200
        finally:
            done.set()
        assert writing.result() == cluster.offset(topic) > 10
        assert cluster.metadata(topic, via=1)[2][0].isr == {1, 2, 3}
        assert peak_mib(node) < 512
        print(f"{peak_mib(node):.0f} MiB at most, {writing.result()} writes")
