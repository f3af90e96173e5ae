"""What the sweep writes, what of that was acknowledged, and the check that the cluster still serves just that."""

import itertools
import time

from schema import ask
from sweep_cluster import COMPACTED, IDEMPOTENT, NODES, PLAIN, NotYet, require
from sweep_damage import split_batches
from wire import EARLIEST, LATEST, Error, batch, batches

KEYS = [b"key-%d" % n for n in range(24)]
GROUPS = [f"group-{n}" for n in range(8)]
# A stock client tries again after these. Any other error reaches the application, or moves its position.
RETRIABLE = {3, 5, 6, 7, 14, 15, 16, 19, 20, 56, 74, 75, 78}
GROUP_ID_NOT_FOUND = 69
MAGIC_AT = 16


def succeed(error, what):
    require(error not in RETRIABLE, f"error {error}")
    assert error == Error.NONE, f"{what} got error {error}"


class Topic:
    """One partition, and the records that it must hold."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.start, self.end = 0, 0
        # By offset, as (key, value).
        self.acknowledged = {}
        # Records that were sent again after an error, and so may be stored twice.
        self.repeated = set()
        self.timestamps = {}
        self.epochs = {}
        self.clock = itertools.count(int(time.time() * 1000))

    def send(self, records, producer=(-1, -1, -1)):
        """Returns the batch and its offset."""
        keys, values = zip(*records)
        times = [next(self.clock) for _ in records]
        data = batch(values, keys, times, producer)
        attempts = itertools.count()

        def produce(_, connection):
            if next(attempts) and producer[0] < 0:
                self.repeated.update(records)
            error, offset = connection.produce(self.name, data)
            succeed(error, f"a write to {self.name}")
            return offset

        offset = self.cluster.ask_leader(self.name, "a write", produce)
        assert offset >= self.end, f"{self.name} acknowledged offset {offset} again; its end was {self.end}"
        self.acknowledged.update(enumerate(records, offset))
        self.timestamps.update(zip(records, times))
        self.end = offset + len(records)
        return data, offset

    def list_offset(self, timestamp):
        def question(_, connection):
            error, offset = connection.list_offset(self.name, timestamp)
            succeed(error, f"ListOffsets of {self.name}")
            return offset

        return self.cluster.ask_leader(self.name, "ListOffsets", question)

    def fetch(self, offset, max_bytes):
        """Returns the records from `offset` on, and the next offset to fetch.

        A client that does not check CRCs believes whatever comes. So a bad batch fails the round, and is not fetched
        again in the hope of a better one.
        """

        def question(node, connection):
            fetched = connection.fetch(self.name, offset, max_bytes=max_bytes, wait_ms=100)
            succeed(fetched.error, f"a fetch of {self.name} at {offset} from node {node.id}")
            require(fetched.data, f"node {node.id} has nothing at offset {offset}")
            served = f"node {node.id} served {self.name} at {offset} with"
            assert all(raw[MAGIC_AT] == 2 for _, raw in split_batches(fetched.data)), f"{served} a wrong magic byte"
            try:
                found = batches(fetched.data)
            except Exception as error:
                raise AssertionError(f"{served} damage: {error}") from None
            assert found and found[-1].last >= offset, f"{served} no whole batch that reaches that offset"
            for each in found:
                known = self.epochs.setdefault(each.base, each.epoch)
                assert each.epoch == known, f"{served} epoch {each.epoch} at {each.base}, which had epoch {known}"
            return [it for each in found for it in each.records if it.offset >= offset], found[-1].last + 1

        return self.cluster.ask_leader(self.name, f"a fetch at {offset}", question)

    def read(self, draw):
        """Every record by its offset, each held against what was acknowledged."""
        start, end = self.list_offset(EARLIEST), self.list_offset(LATEST)
        assert start >= self.start, f"deleted records of {self.name} are back: it starts at {start}, not {self.start}"
        assert start == self.start, f"{self.name} has lost its head: it starts at {start}, not {self.start}"
        assert end == self.end, f"{self.name} ends at {end}, and was acknowledged up to {self.end}"
        found, at, last = {}, start, -1
        while at < end:
            # Small fetches go through the index.
            records, at = self.fetch(at, draw.choice([1, 700, 1 << 20]))
            for record in records:
                assert last < record.offset < end, f"{self.name} has offset {record.offset} after {last}"
                last, held = record.offset, (record.key, record.value)
                expected = self.acknowledged.get(last)
                is_right = held == expected if expected else held in self.repeated
                assert is_right, f"{self.name} has {held} at {last}, where {expected} was acknowledged"
                found[last] = held
        return found


class PlainTopic(Topic):
    """DeleteRecords keeps it at a few segments."""

    def write(self, draw):
        for _ in range(draw.randint(1, 3)):
            values = [draw.randbytes(draw.randint(8, 60)).hex().encode() for _ in range(draw.randint(1, 4))]
            self.append([(None, value) for value in values])
        start = self.end - draw.randint(30, 60)
        if draw.random() < 0.4 and start > self.start:
            self.delete_before(start)

    def append(self, records):
        self.send(records)

    def delete_before(self, start):
        def question(node, _):
            wanted = [{"name": self.name, "partitions": [{"partition_index": 0, "offset": start}]}]
            response = ask(node, "DeleteRecords", 1, topics=wanted, timeout_ms=10_000)
            succeed(response.topics[0].partitions[0].error_code, f"DeleteRecords of {self.name}")

        self.cluster.ask_leader(self.name, "DeleteRecords", question)
        self.start = start

    def check(self, draw):
        found = self.read(draw)
        lost = [offset for offset in self.acknowledged if offset >= self.start and offset not in found]
        assert not lost, f"{self.name} has lost the offsets {lost}"
        for record in draw.choices(list(found.values()), k=3):
            expected = min(offset for offset, held in found.items() if self.timestamps[held] >= self.timestamps[record])
            offset = self.list_offset(self.timestamps[record])
            assert offset == expected, f"a search of {self.name} by time gave offset {offset}, not {expected}"

        def fetch_deleted(_, connection):
            error = connection.fetch(self.name, self.start - 1).error
            require(error not in RETRIABLE, f"error {error}")
            assert error == Error.OFFSET_OUT_OF_RANGE, f"the deleted offset {self.start - 1} of {self.name} is served"

        if self.start:
            self.cluster.ask_leader(self.name, "a fetch before the start", fetch_deleted)


class IdempotentTopic(PlainTopic):
    """No record may be stored twice, however often it is sent."""

    def __init__(self, cluster, name):
        super().__init__(cluster, name)
        self.producer = cluster.ask_leader(name, "InitProducerId", self.new_producer)
        self.sequence, self.latest = 0, None

    @staticmethod
    def new_producer(_, connection):
        require(producer := connection.producer_id(), "there is no producer id")
        return producer

    def append(self, records):
        self.latest = self.send(records, (*self.producer, self.sequence))
        self.sequence += len(records)

    def check(self, draw):
        data, expected = self.latest

        def repeat(_, connection):
            error, offset = connection.produce(self.name, data)
            succeed(error, f"a repeated write to {self.name}")
            assert offset == expected, f"the batch at {expected} of {self.name} was stored again at {offset}"

        self.cluster.ask_leader(self.name, "a repeated write", repeat)
        super().check(draw)


class CompactedTopic(Topic):
    def write(self, draw):
        for _ in range(draw.randint(1, 3)):
            # The first keys change often, and the last ones stay for many rounds in the compacted part.
            keys = [KEYS[int(draw.random() ** 2 * len(KEYS))] for _ in range(draw.randint(1, 3))]
            self.send([(key, draw.randbytes(30).hex().encode() if draw.random() < 0.7 else None) for key in keys])

    def check(self, draw):
        def from_one_replica():
            """Replicas compact on their own, so one may still have a value whose tombstone another has removed."""
            self.cluster.answered.clear()
            records = self.read(draw)
            require(len(self.cluster.answered) == 1, "the leader changed during the read")
            return dict(records.values())

        found = self.cluster.wait(f"a read of {self.name} from one replica", from_one_replica)
        expected = dict(self.acknowledged.values())
        for key in KEYS:
            value = found.get(key)
            assert value is None or expected[key] is not None, f"the deleted {key} of {self.name} is back"
            assert value == expected.get(key), f"{key} of {self.name} is {value}, not {expected[key]}"


class Groups:
    """Committed offsets. A group that was deleted has none."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.committed = dict.fromkeys(GROUPS, -1)

    def write(self, draw):
        for _ in range(3):
            group = GROUPS[int(draw.random() ** 2 * len(GROUPS))]
            if draw.random() < 0.1:
                self.delete(group)
            else:
                self.commit(group, draw.randrange(1 << 40))

    def commit(self, group, offset):
        def question(_, connection):
            succeed(connection.commit(group, PLAIN, offset), f"a commit of {group}")

        self.cluster.ask_coordinator(group, "a commit", question)
        self.committed[group] = offset

    def delete(self, group):
        def question(node, _):
            error = ask(node, "DeleteGroups", 1, groups_names=[group]).results[0].error_code
            if error != GROUP_ID_NOT_FOUND:
                succeed(error, f"the deletion of {group}")

        self.cluster.ask_coordinator(group, "the deletion", question)
        self.committed[group] = -1

    def check(self, _):
        for group, expected in self.committed.items():

            def question(_, connection):
                error, offset = connection.committed(group, PLAIN)
                succeed(error, f"OffsetFetch of {group}")
                return offset

            offset = self.cluster.ask_coordinator(group, "OffsetFetch", question)
            assert offset == expected, f"{group} is at offset {offset}, and had committed {expected}"


class Load:
    def __init__(self, cluster):
        for name, policy in (PLAIN, "delete"), (IDEMPOTENT, "delete"), (COMPACTED, "compact"):

            def create():
                with cluster[1].connect() as connection:
                    error = connection.create_topic(name, assignment=[NODES], config={"cleanup.policy": policy})
                if error not in (Error.NONE, Error.TOPIC_ALREADY_EXISTS):
                    raise NotYet(f"error {error}")

            cluster.wait(f"creating {name}", create)
        self.parts = [
            PlainTopic(cluster, PLAIN),
            IdempotentTopic(cluster, IDEMPOTENT),
            CompactedTopic(cluster, COMPACTED),
            Groups(cluster),
        ]

    def write(self, draw):
        for part in self.parts:
            part.write(draw)

    def check(self, draw):
        for part in self.parts:
            part.check(draw)
