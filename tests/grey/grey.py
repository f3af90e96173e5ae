"""The acceptance checks' cluster, with disks that hang or fail (shim.c), and links that can be cut one way."""

import contextlib
import itertools
import json
import os
import resource
import socket
import struct
import subprocess
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

from cluster import BINARY, KAFKA_HOME, Cluster, Node, free_port, until
from wire import batch

SHIM = Path(tempfile.mkdtemp()) / "shim.so"
subprocess.run(["cc", "-O2", "-shared", "-fPIC", Path(__file__).parent / "shim.c", "-o", SHIM], check=True)

HANG, SLOW, FULL, BROKEN = 1, 2, 3, 4
WRITE, SYNC, CREATE, RENAME, READ = 1, 2, 4, 8, 16
COMPOSE = {"replica.lag.time.max.ms": 5000, "min.insync.replicas": 2, "default.replication.factor": 3}
ALL = {1, 2, 3}


class Relay:
    """Carries one node's connections to one port of another. `forth` and `back` are set while bytes may pass."""

    def __init__(self, target, forth, back):
        self.target, self.forth, self.back, self.port, self.open = target, forth, back, free_port(), set()
        self.listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self.listener.accept()[:1], daemon=True).start()

    def _carry(self, near):
        self.forth.wait(), self.back.wait()
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            other = threading.Thread(target=self._pump, args=(far, near, self.back), daemon=True)
            other.start()
            self.open |= {near, far}
            self._pump(near, far, self.forth)
            other.join()
            self.open -= {near, far}

    def reset(self):
        """Ends its connections at both ends, as a proxy does when it is reloaded. New ones pass."""
        for end in list(self.open):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _pump(source, sink, up):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                up.wait()
                sink.sendall(data)
        up.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


class GreyNode(Node):
    def __init__(self, root, node_id, shim):
        super().__init__(root, node_id)
        self.http_port, self.flag, self.syncs = free_port(), root / f"{node_id}.fault", root / f"{node_id}.syncs"
        self.env = {"LD_PRELOAD": str(SHIM), "SHIM_FAULT": str(self.flag)} if shim else {}
        self.limits = {}
        self.flag.write_bytes(bytes(256))

    def start(self):
        self.format()
        command = [f"{KAFKA_HOME}/bin/kafka-server-start.sh"] if KAFKA_HOME else [BINARY, "server"]
        if self.limits:
            names = {resource.RLIMIT_DATA: "data", resource.RLIMIT_NOFILE: "nofile"}
            command = ["prlimit", *(f"--{names[name]}={value}" for name, value in self.limits.items()), *command]
        with self.output.open("a") as output:
            self.process = subprocess.Popen(
                [*command, self.config], stdout=output, stderr=output, env=os.environ | self.env
            )

    def disk(self, mode=0, calls=WRITE | SYNC | CREATE | RENAME, under="", millis=0):
        """Makes the calls on files below `under`, in the data directory, hang, crawl or fail. No arguments mend it."""
        with self.flag.open("r+b", buffering=0) as flag:
            if mode:
                flag.write(struct.pack("iii244s", 0, calls, millis, f"{self.data}/{under}".encode()))
                flag.seek(0)
            flag.write(struct.pack("i", mode))

    def http(self, path, timeout=3):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://127.0.0.1:{self.http_port}{path}", timeout=timeout
            ) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError as error:
            return None, repr(error)


class Grey(Cluster):
    """Brokers 1 to 3, which are the controllers too unless `apart` adds 101 to 103, as in docker-compose.yml."""

    def __init__(self, root, settings=None, apart=False, relays=False, shim=True, brokers=3):
        root = Path(root)
        root.mkdir(parents=True, exist_ok=True)
        self.brokers = {n: GreyNode(root, n, shim) for n in range(1, brokers + 1)}
        self.voters = (
            {n: GreyNode(root, n, shim) for n in (101, 102, 103)} if apart else dict(list(self.brokers.items())[:3])
        )
        self.nodes, self.relays, self.ways = self.brokers | self.voters, [], {}
        self.relayed, self.client_relays = False, None
        self.bootstrap = ",".join(f"127.0.0.1:{node.port}" for node in self.brokers.values())
        for node in self.nodes.values():
            serving = f"CLIENT://127.0.0.1:{node.port},INTERNAL://127.0.0.1:{node.internal_port}"
            roles = {"broker": serving} if node.id in self.brokers else {}
            roles |= {"controller": f"CONTROLLER://127.0.0.1:{node.controller_port}"} if node.id in self.voters else {}
            lines = {
                "node.id": node.id,
                "process.roles": ",".join(roles),
                "listeners": ",".join(roles.values()),
                "controller.quorum.voters": ",".join(
                    f"{n.id}@127.0.0.1:{n.controller_port}" for n in self.voters.values()
                ),
                "controller.listener.names": "CONTROLLER",
                "listener.security.protocol.map": "CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
                "log.dirs": node.data,
                "group.initial.rebalance.delay.ms": 0,
                "http.listener": f"127.0.0.1:{node.http_port}",
            } | (
                {"advertised.listeners": serving, "inter.broker.listener.name": "INTERNAL"} if "broker" in roles else {}
            )
            node.config.write_text("".join(f"{key}={value}\n" for key, value in (lines | (settings or {})).items()))
        if relays:
            self.ways = {pair: threading.Event() for pair in itertools.permutations(self.nodes, 2)}
            self.heal()
            for a, b in self.ways:
                ports = [self[b].internal_port] * (a in self.brokers and b in self.brokers)
                for port in ports + [self[b].controller_port] * (b in self.voters):
                    self.relays.append(Relay(port, self.ways[a, b], self.ways[b, a]))
                    env = self[a].env
                    env |= {
                        "LD_PRELOAD": str(SHIM),
                        "SHIM_PORTS": env.get("SHIM_PORTS", "") + f"{port}:{self.relays[-1].port},",
                    }

    def __exit__(self, *_):
        super().__exit__()
        self.heal()
        for relay in self.relays:
            relay.close()

    def cut(self, a, b, one_way=False):
        for pair in [(a, b)] if one_way else [(a, b), (b, a)]:
            self.ways[pair].clear()

    def heal(self):
        for way in self.ways.values():
            way.set()

    def controller(self, via=1):
        def ask():
            with self[via].connect(3) as connection:
                return connection.active_controller()

        return until(ask)

    def cli(self, *words, via=None):
        servers = f"127.0.0.1:{self[via].port}" if via else self.bootstrap
        done = subprocess.run([BINARY, *words, "-b", servers], capture_output=True, text=True, timeout=60)
        return done.stdout + done.stderr

    def events(self, via=None):
        return [json.loads(line) for line in self.cli("events", "--json", via=via).splitlines() if line.startswith("{")]

    def time_to_write(self, topic, via, seconds, partition=0):
        """Seconds until an acks=all write is acknowledged by whoever `via` names as leader, or None."""
        start = time.monotonic()
        while time.monotonic() - start < seconds:
            with contextlib.suppress(OSError):
                state = self.metadata(topic, via)[2][partition]
                if state.leader > 0:
                    with self[state.leader].connect(1.5) as connection:
                        if not connection.produce(topic, batch([b"probe"]), partition, timeout_ms=1000)[0]:
                            return round(time.monotonic() - start, 2)
            time.sleep(0.1)
