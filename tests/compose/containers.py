"""Compose projects of the test image, and a view of one as a cluster that the acceptance helpers can drive."""

import json
import os
import shlex
import subprocess
import tempfile
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cluster import Cluster, free_port, until
from wire import Connection

ROOT = Path(__file__).resolve().parents[2]
COMPOSE = shlex.split(os.environ.get("COMPOSE", "docker compose"))
IMAGE = "highwater-test"
# The classic builder shares its cache with build-image, and never asks a registry about an image that it has.
BUILD = {"BUILDER_IMAGE": "highwater-standin-builder", "RUNTIME_IMAGE": "highwater-standin-debian"}
BUILD |= {"DOCKER_BUILDKIT": "0", "COMPOSE_BAKE": "false"}


def run(*command, env=None, stdin=None):
    done = subprocess.run([*map(str, command)], env=env, input=stdin, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, f"{shlex.join(done.args)}\n{done.stdout}{done.stderr}"
    return done.stdout


def docker(*arguments, stdin=None):
    return run("docker", *arguments, stdin=stdin).strip()


class Project:
    """Compose files under a name and on ports of their own. Leaving it removes everything that it made."""

    def __init__(self, *files):
        self.name = f"highwater-test-{uuid.uuid4().hex[:8]}"
        self.network = f"{self.name}_default"
        self.ports = {f"BROKER_{n}_{kind}": free_port() for n in (1, 2, 3) for kind in ("PORT", "HTTP_PORT")}
        self.env = os.environ | BUILD | {name: str(port) for name, port in self.ports.items()}
        self.files = [ROOT / file for file in files]
        self.services = self.compose("config", "--services").split()

    def __enter__(self):
        # Docker passes the name of a dead container on to the machine's name server. This keeps it in the container.
        self.override = tempfile.NamedTemporaryFile("w", suffix=".json")
        json.dump({"services": {name: {"dns": ["127.0.0.1"]} for name in self.services}}, self.override)
        self.override.flush()
        self.files.append(self.override.name)
        return self

    def __exit__(self, *_):
        self.down("--volumes", "--rmi", "local", "--timeout", "0")
        self.override.close()

    def compose(self, *arguments, stdin=None):
        files = [part for file in self.files for part in ("--file", file)]
        return run(*COMPOSE, "--project-name", self.name, *files, *arguments, env=self.env, stdin=stdin)

    def up(self, *options):
        try:
            self.compose("up", "--wait", "--wait-timeout", "180", *options)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.compose('logs')}") from None

    def down(self, *options):
        """Docker Engine can miscount a network's endpoints, and then cannot remove it until its own restart
        (moby/moby#42119). Such a network is left, and `up` uses it again. A container that is left is a failure."""
        try:
            self.compose("down", *options)
        except AssertionError as error:
            if "has active endpoints" not in str(error):
                raise
            left = docker("ps", "--all", "--format", "{{.Names}}", "--filter", f"network={self.network}")
            assert not left, f"{error}\nstill on the network: {left}"
            endpoints = "{{range .Containers}}{{.Name}} {{end}}"
            for stale in docker("network", "inspect", "--format", endpoints, self.network).split():
                docker("network", "disconnect", "--force", self.network, stale)

    def container(self, service):
        return f"{self.name}-{service}-1"

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)))[0]

    def execute(self, service, command, stdin=None):
        return docker("exec", "--interactive", self.container(service), "sh", "-c", command, stdin=stdin)

    def logs(self, service):
        return self.compose("logs", "--no-log-prefix", service).splitlines()


class Container:
    """One node. `answers` is false from a fault until its repair."""

    def __init__(self, project, service, port=None, http_port=None):
        self.project, self.service, self.name = project, service, project.container(service)
        self.port, self.http_port, self.answers = port, http_port, True

    def connect(self, timeout=15):
        return Connection(self.port, timeout)

    def get(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.http_port}{path}", timeout=10) as response:
            return response.read().decode()

    def address(self):
        return self.project.inspect(self.service)["NetworkSettings"]["Networks"][self.project.network]["IPAddress"]

    def _act(self, *arguments, answers):
        self.answers = self.answers and answers
        docker(*arguments, self.name)
        self.answers = answers

    def kill(self):
        self._act("kill", answers=False)

    def stop(self):
        self._act("stop", answers=False)

    def start(self):
        self._act("start", answers=True)

    def pause(self):
        self._act("pause", answers=False)

    def resume(self):
        self._act("unpause", answers=True)

    def disconnect(self):
        self._act("network", "disconnect", self.project.network, answers=False)

    def reconnect(self):
        self._act("network", "connect", "--alias", self.service, self.project.network, answers=True)


class ContainerCluster(Cluster):
    """Brokers 1 to 3 of a project, and its controllers 101 to 103 if it has them."""

    def __init__(self, project):
        self.project, ports = project, project.ports
        self.brokers = {
            n: Container(project, f"broker-{n}", ports[f"BROKER_{n}_PORT"], ports[f"BROKER_{n}_HTTP_PORT"])
            for n in (1, 2, 3)
        }
        controllers = [n for n in (1, 2, 3) if f"controller-{n}" in project.services]
        self.nodes = self.brokers | {100 + n: Container(project, f"controller-{n}") for n in controllers}
        self.bootstrap = ",".join(f"127.0.0.1:{node.port}" for node in self.brokers.values())

    def active_controller(self):
        def ask():
            with next(node for node in self.brokers.values() if node.answers).connect() as connection:
                return connection.active_controller()

        return until(ask, what="an active controller")

    def await_full_isr(self, topic, partitions=1):
        for partition in range(partitions):
            self.await_state(topic, lambda state: state.isr == set(state.replicas), partition, seconds=90)

    def fail_over(self, topic, leader, fault):
        """Applies a fault to partition 0's leader, and prints how long it is until a peer names a new one."""
        assert self.await_state(topic, lambda state: len(state.isr) == 3).leader == leader
        # The command goes on for a while after the fault has struck, so the watch runs beside it.
        with ThreadPoolExecutor() as pool:
            start = time.monotonic()
            command = pool.submit(getattr(self[leader], fault))
            self.await_state(topic, lambda state: state.leader not in (leader, -1), via=leader % 3 + 1)
            print(f"{fault}: a new leader {time.monotonic() - start:.2f} s after the docker command began")
            command.result()
