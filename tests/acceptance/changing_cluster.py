"""A cluster whose nodes come and go, and the commands that an operator gives it."""

import json
import subprocess
from pathlib import Path

from cluster import BINARY, Cluster, Node

PROTOCOLS = "CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT"
BOTH = "broker,controller"


class ChangingCluster(Cluster):
    """It begins with nodes 1 to `count`, each a broker and a voter."""

    def __init__(self, root, count):
        self.root, self.nodes, self.brokers = Path(root), {}, {}
        for node_id in range(1, count + 1):
            self.nodes[node_id] = Node(self.root, node_id)
        for node_id in self.nodes:
            self.configure(node_id, BOTH, self.nodes)

    @property
    def bootstrap(self):
        return ",".join(f"127.0.0.1:{node.port}" for node in self.brokers.values())

    def controller_address(self, node_id):
        return f"127.0.0.1:{self[node_id].controller_port}"

    def configure(self, node_id, roles, voters):
        """Writes the configuration of a node, which may be new, and returns the node."""
        node = self.nodes[node_id] = self.nodes.get(node_id) or Node(self.root, node_id)
        listeners = [f"CONTROLLER://{self.controller_address(node_id)}"] if "controller" in roles else []
        lines = {
            "node.id": node_id,
            "process.roles": roles,
            "log.dirs": node.data,
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": ",".join(f"{n}@{self.controller_address(n)}" for n in voters),
            "listener.security.protocol.map": PROTOCOLS,
        }
        if "broker" in roles:
            self.brokers[node_id] = node
            listeners += [f"CLIENT://127.0.0.1:{node.port}", f"INTERNAL://127.0.0.1:{node.internal_port}"]
            lines["inter.broker.listener.name"] = "INTERNAL"
        lines["listeners"] = ",".join(listeners)
        node.config.write_text("".join(f"{name}={value}\n" for name, value in lines.items()))
        return node

    def begin(self, line):
        """Starts a `highwater` command."""
        words = [BINARY, *line.split(), "-b", self.bootstrap, "--timeout", "60s"]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def run(self, line):
        return finish(self.begin(line))

    def json(self, line):
        return json.loads(self.run(f"{line} --json"))

    def voters(self):
        return {it["id"] for it in self.json("controller list") if it["role"] != "observer"}

    def active(self):
        return next(it["id"] for it in self.json("controller list") if it["role"] == "active")

    def replicas(self):
        return {it["id"]: it["replicas"] for it in self.json("broker list")["brokers"]}

    def await_healthy(self):
        self.run(f"wait healthy --brokers {len(self.brokers)}")


def finish(command):
    try:
        output, errors = command.communicate(timeout=120)
    finally:
        command.kill()
    assert command.returncode == 0, (command.args, output, errors)
    return output
