"""AddRaftVoter and RemoveRaftVoter, as Kafka's Java admin client writes them. kafka-python has neither."""

import uuid

from cluster import Node
from wire import pack

ADD_RAFT_VOTER, REMOVE_RAFT_VOTER = 80, 81
ANY_DIRECTORY = uuid.UUID(int=0)


def _compact(text: str | None) -> bytes:
    return b"\0" if text is None else bytes([len(text) + 1]) + text.encode()


def _call(node: Node, key: int, body: bytes) -> tuple[int, str]:
    with node.connect(40) as connection:
        reader = connection.call(key, 0, b"\0" + body + b"\0")
    _, _, code = reader.get("bih")
    return code, bytes(reader.data[reader.at :]).decode(errors="replace")


def add_voter(
    node: Node,
    voter: int,
    listeners: list[tuple[str, str, int]],
    directory: uuid.UUID = ANY_DIRECTORY,
    cluster_id: str | None = None,
) -> tuple[int, str]:
    """Returns the error code, and the rest of the response, which holds the message."""
    endpoints = b"".join(_compact(name) + _compact(host) + pack("H", port) + b"\0" for name, host, port in listeners)
    fields = _compact(cluster_id) + pack("ii", 30_000, voter) + directory.bytes
    return _call(node, ADD_RAFT_VOTER, fields + bytes([len(listeners) + 1]) + endpoints)


def remove_voter(node: Node, voter: int, directory: uuid.UUID = ANY_DIRECTORY) -> tuple[int, str]:
    return _call(node, REMOVE_RAFT_VOTER, _compact(None) + pack("i", voter) + directory.bytes)
