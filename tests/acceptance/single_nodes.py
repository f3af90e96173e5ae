"""Nodes that each have a configuration of their own, and a real ZooKeeper for them to find."""

import contextlib
import socket

from cluster import Node, until

ZOOKEEPER = ["-cp", "/usr/share/java/zookeeper.jar", "-Dzookeeper.admin.enableServer=false", "-XX:TieredStopAtLevel=1"]
ZOOKEEPER += ["org.apache.zookeeper.server.ZooKeeperServerMain"]


class Nodes(contextlib.ExitStack):
    """Leaving it ends every node that it has started."""

    def __init__(self, root):
        super().__init__()
        self.root = root

    def new(self, node_id):
        node = Node(self.root, node_id)
        self.callback(lambda: node.process and node.kill())
        return node

    def start(self, node, settings):
        node.config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        node.start()
        return node


def brokers_of(node):
    with node.connect(2) as connection:
        return connection.metadata("none")[0]


def await_cluster(*nodes):
    for node in nodes:
        until(lambda: brokers_of(node) == {each.id for each in nodes}, what=node.output)


def last_words(node):
    """Waits for the node to give up, and returns its output."""
    assert node.process.wait(60) == 1
    return node.output.read_text()


def four_letters(port, command):
    with socket.create_connection(("127.0.0.1", port), 5) as connection:
        connection.sendall(f"{command}\n".encode())
        return connection.recv(4096).decode()
