"""ConsumerGroupHeartbeat and ConsumerGroupDescribe, which kafka-python's codec does not have."""

from dataclasses import dataclass, field

from wire import pack

HEARTBEAT, DESCRIBE = 68, 69


def length(count):
    """The length in front of a compact string or array."""
    count += 1
    return bytes([count]) if count < 128 else bytes([count & 127 | 128]) + length((count >> 7) - 1)


def compact(items):
    if items is None:
        return b"\0"
    return length(len(items)) + (items.encode() if isinstance(items, str) else b"".join(items))


def read_length(reader):
    zigzag = reader.varint()
    return max(((zigzag << 1) ^ (zigzag >> 63)) - 1, 0)


def read_text(reader):
    return bytes(reader.take(read_length(reader))).decode()


def describe_error(connection, group):
    return connection.call(DESCRIBE, 1, b"\0" + compact([compact(group)]) + b"\0\0").get("bibh")[3]


@dataclass
class Member:
    """A member on one connection to its coordinator. A partition is (topic id, index)."""

    connection: object
    group: str
    id: str
    topics: list
    pattern: str = None
    version: int = 1
    epoch: int = 0
    assigned: set = field(default_factory=set)
    message: str = ""
    interval: int = 0

    def beat(self, full=True):
        """Returns the error. A full heartbeat says that the member owns what it was last assigned."""
        owned = [
            topic + compact([pack("i", index) for other, index in self.assigned if other == topic]) + b"\0"
            for topic in dict(self.assigned)
        ]
        body = b"\0" + compact(self.group) + compact(self.id) + pack("i", self.epoch) + b"\0\0"
        if full:
            body += pack("i", 300_000) + compact([compact(topic) for topic in self.topics])
            body += compact(self.pattern) * self.version + b"\0" + compact(owned)
        else:
            body += pack("i", -1) + b"\0" * (3 + self.version)
        reader = self.connection.call(HEARTBEAT, self.version, body + b"\0")
        error = reader.get("bih")[2]
        self.message, id = read_text(reader), read_text(reader)
        if not error:
            self.id = id
            self.epoch, self.interval, has_assignment = reader.get("iib")
            if has_assignment > 0:
                self.assigned = set()
                for _ in range(read_length(reader)):
                    topic = bytes(reader.take(16))
                    self.assigned |= {(topic, reader.get("i")) for _ in range(read_length(reader))}
                    reader.take(1)
        return error
