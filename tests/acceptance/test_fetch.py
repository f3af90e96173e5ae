"""Fetch sessions, wide fetches without one, and reading from followers."""

import json
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka import KafkaError as Code
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType
from kafka import KafkaConsumer
from kafka import TopicPartition as KafkaPartition
from kafka.protocol.consumer import FetchRequest
from kafka.protocol.metadata import MetadataRequest

from clients import admin, consumer, result, settings, take
from cluster import Cluster, free_port, stays, until
from damage import flip, positions, serves, single
from test_transactions import ask, only, revive
from wire import Error, batches

SETTINGS = {
    "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
    "broker.session.timeout.ms": 20_000,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
}
NEWEST = 18
LONG_WAIT = 30_000
FETCH_SESSION_TOPIC_ID_ERROR = 106


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Three brokers, each in a rack of its own."""
    racked = Cluster(tmp_path_factory.mktemp("cluster"), SETTINGS)
    for node in racked.brokers.values():
        node.http_port = free_port()
        own = f"broker.rack=rack-{node.id}\nhttp.listener=127.0.0.1:{node.http_port}\n"
        node.config.write_text(node.config.read_text() + own)
    with racked:
        yield racked


class Fetcher:
    """One connection's fetches of one topic, in a session unless `epoch` is -1."""

    def __init__(self, node, topic, version=NEWEST, epoch=0, **fields):
        self.connection, self.version, self.fields = node.connect(60), version, fields
        self.session, self.epoch, self.response = 0, epoch, None
        request = MetadataRequest[12](topics=[MetadataRequest.MetadataRequestTopic(name=topic)])
        self.topic = {"topic": topic, "topic_id": ask(self.connection, request).topics[0].topic_id}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.__exit__()

    def fetch(self, offsets=None, wait_ms=0):
        """Returns the partitions that the response lists, by index."""
        rows = [
            FetchRequest.FetchTopic.FetchPartition(partition=index, fetch_offset=offset, partition_max_bytes=1 << 20)
            for index, offset in (offsets or {}).items()
        ]
        request = FetchRequest[self.version](
            max_wait_ms=wait_ms,
            min_bytes=1,
            session_id=self.session,
            session_epoch=self.epoch,
            topics=[FetchRequest.FetchTopic(partitions=rows, **self.topic)] if rows else [],
            **self.fields,
        )
        self.response = ask(self.connection, request)
        self.session = self.response.session_id
        self.epoch = self.epoch + 1 if self.session else min(self.epoch, 0)
        return {row.partition_index: row for topic in self.response.responses for row in topic.partitions}

    def woken_by(self, change):
        """Returns the response to a fetch that is waiting when `change` is called."""
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(self.fetch, wait_ms=LONG_WAIT)
            stays(lambda: not waiting.done(), 0.2)
            change()
            return waiting.result(LONG_WAIT / 2000)

    def is_sent_to_leader(self, row, leader):
        hinted = [(node.node_id, node.port) for node in self.response.node_endpoints]
        found = row.error_code, row.current_leader.leader_id, hinted
        return found == (Error.NOT_LEADER_OR_FOLLOWER, leader.id, [(leader.id, leader.port)])


def values(row):
    return [record.value for batch in batches(row.records) for record in batch.records]


def cached_partitions(node):
    with urllib.request.urlopen(f"http://127.0.0.1:{node.http_port}/metrics", timeout=10) as response:
        text = response.read().decode()
    return int(re.search(r"^highwater_incremental_fetch_partitions_cached (\d+)$", text, re.MULTILINE)[1])


def delete_first_record(cluster, topic, partition):
    client = admin(cluster)
    result(client.delete_records([TopicPartition(topic, partition, 1)]))


def await_serving(node, topic, end):
    """Waits until a follower serves partition 0 up to `end`."""
    with Fetcher(node, topic, epoch=-1) as follower:
        until(lambda: follower.fetch({0: 0})[0].high_watermark == end, what=f"broker {node.id} serves {topic}")


def test_a_session_is_told_of_records_a_new_log_start_and_a_new_leader(cluster):
    topic = cluster.topic([(1, 2)] * 3)
    with Fetcher(cluster[1], topic) as reader:
        assert list(reader.fetch({2: 0, 0: 0, 1: 0})) == [2, 0, 1]
        listed = reader.woken_by(lambda: cluster.write(topic, [b"a"], 1))
        assert {index: values(row) for index, row in listed.items()} == {1: [b"a"]}
        assert reader.fetch({1: 1}) == {}
        delete_first_record(cluster, topic, 1)
        assert {index: row.log_start_offset for index, row in reader.fetch().items()} == {1: 1}
        with cluster[1].connect() as connection:
            assert list(reader.woken_by(lambda: connection.reassign(topic, [2], 2))) == [2]
        until(lambda: reader.is_sent_to_leader(reader.fetch()[2], cluster[2]))
        reader.version = 12
        assert (reader.fetch(), reader.response.error_code) == ({}, FETCH_SESSION_TOPIC_ID_ERROR)


@pytest.mark.parametrize("epoch", [0, -1], ids=["in a session", "without one"])
def test_a_revoked_right_shows_on_an_idle_partition(cluster, epoch):
    topic, client = cluster.topic([(1,)]), admin(cluster)
    pattern, operation = ResourcePatternType.LITERAL, AclOperation.READ
    rule = AclBinding(ResourceType.TOPIC, topic, pattern, "User:*", "*", operation, AclPermissionType.DENY)
    with Fetcher(cluster[1], topic, epoch=epoch) as reader:
        assert reader.fetch({0: 0})[0].error_code == Error.NONE
        result(client.create_acls([rule]))
        listed = until(lambda: [row for row in reader.fetch({0: 0} if epoch else {}).values() if row.error_code])
        assert [(row.error_code, row.high_watermark) for row in listed] == [(Code.TOPIC_AUTHORIZATION_FAILED, -1)]


def test_a_client_that_finds_no_room_for_a_session_is_served_without_one(tmp_path):
    limits = {"max.incremental.fetch.session.cache.slots": 1, "max.incremental.fetch.session.cache.bytes": 10_000}
    with single(tmp_path, **limits) as node:
        node.start()
        assert serves(node)
        with node.connect() as connection:
            assert connection.create_topic("t", 1, 1) == Error.NONE
        many = dict.fromkeys(range(500), 0)
        with Fetcher(node, "t") as first, Fetcher(node, "t") as second:
            assert (len(first.fetch(many)), first.session) == (500, 0)
            assert list(first.fetch({0: 0})) == list(second.fetch({0: 0})) == [0]
            assert first.session and not second.session
            assert (first.fetch(many), first.response.error_code) == ({}, Code.FETCH_SESSION_ID_NOT_FOUND)
            assert list(second.fetch({0: 0})) == [0] and second.session


def test_stock_clients_get_every_record_of_a_wide_topic_with_and_without_a_session(cluster):
    count = 40
    topic = cluster.topic([(2, 3)] * count)
    before = cached_partitions(cluster[2])
    with_session = KafkaConsumer(bootstrap_servers=cluster.bootstrap, auto_offset_reset="earliest")
    with_session.assign([KafkaPartition(topic, index) for index in range(count)])
    without = consumer(cluster)
    without.assign([TopicPartition(topic, index, 0) for index in range(count)])
    for step in range(30):
        if step == 20:
            assert cached_partitions(cluster[2]) == before + count
            with cluster[2].connect() as connection:
                assert connection.reassign(topic, [3], 7) == Error.NONE
            cluster.await_state(topic, lambda state: state.leader == 3, 7, via=2)
        index, value = 7 if step % 5 == 0 else step * 11 % count, b"%d" % step
        cluster.write(topic, [value], index)
        (records,) = until(lambda: with_session.poll(200)).values()
        assert [(record.partition, record.value) for record in records] == [(index, value)]
        assert [(message.partition(), message.value()) for message in take(without, 1)] == [(index, value)]
    with_session.close()
    without.close()


def test_a_follower_sends_what_it_cannot_serve_to_the_leader(cluster):
    topic = cluster.topic()
    cluster.write(topic, [b"a", b"b"])
    delete_first_record(cluster, topic, 0)
    with Fetcher(cluster[3], topic, epoch=-1) as follower, Fetcher(cluster[1], topic, rack_id="rack-3") as leader:
        until(lambda: follower.fetch({0: 1})[0].high_watermark == 2)
        for outside in 0, 3:
            assert follower.is_sent_to_leader(follower.fetch({0: outside})[0], cluster[1])
            assert leader.fetch({0: outside})[0].error_code == Error.OFFSET_OUT_OF_RANGE
        assert leader.fetch({0: 2}, LONG_WAIT)[0].preferred_read_replica == 3
        assert leader.fetch(wait_ms=LONG_WAIT)[0].preferred_read_replica == 3
        follower.version = 10
        assert follower.fetch({0: 1})[0].error_code == Error.NOT_LEADER_OR_FOLLOWER


def test_a_follower_never_serves_damage(cluster):
    topic = cluster.topic()
    cluster.write(topic, [b"sound"]), cluster.write(topic, [b"damaged"])
    await_serving(cluster[3], topic, 2)
    (segment,) = cluster[3].segments(topic)
    flip(segment, positions(segment)[1] + 69)
    with Fetcher(cluster[3], topic) as follower:
        row = follower.fetch({0: 1})[0]
        assert follower.is_sent_to_leader(row, cluster[1]) and not row.records
        assert until(lambda: values(follower.fetch()[0])) == [b"damaged"]


def test_librdkafka_reads_committed_transactions_in_its_rack_and_goes_on_when_that_broker_stops(cluster):
    topic, sources = cluster.topic(), []
    producer = Producer(settings(cluster, transactional_id=topic))
    producer.init_transactions(60)

    def write(value, end):
        producer.begin_transaction()
        producer.produce(topic, value)
        assert producer.flush(30) == 0
        end(30)

    def note_source(text):
        sources.extend(it["partitions"]["0"]["broker"] for it in json.loads(text)["topics"].values())

    racked = settings(cluster, group_id=topic, client_rack="rack-3", statistics_interval_ms=100)
    source = Consumer(racked | {"stats_cb": note_source})
    source.assign([TopicPartition(topic, 0, 0)])
    until(lambda: source.poll(0.1) is None and sources[-1:] == [3], what="the consumer moves to broker 3")
    write(b"aborted", producer.abort_transaction)
    write(b"committed", producer.commit_transaction)
    write(b"open", lambda _: None)
    assert [message.value() for message in take(source, 1)] == [b"committed"]
    assert source.poll(0.5) is None and sources[-1] == 3
    with Fetcher(cluster[3], topic, isolation_level=1) as follower:
        until(lambda: follower.fetch({0: 0}) and only(follower.response.responses).high_watermark == 5)
        row = only(follower.response.responses)
        assert (row.last_stable_offset, [it.first_offset for it in row.aborted_transactions]) == (4, [0])
    cluster[3].stop()
    producer.commit_transaction(60)
    assert [message.value() for message in take(source, 1)] == [b"open"]
    source.close()
    revive(cluster, topic)


def test_a_follower_whose_leader_falls_silent_releases_its_consumers(cluster):
    topic = cluster.topic([(2, 3)])
    await_serving(cluster[3], topic, 0)
    with Fetcher(cluster[3], topic) as follower:
        assert follower.fetch({0: 0})[0].error_code == Error.NONE
        try:
            assert follower.is_sent_to_leader(follower.woken_by(cluster[2].pause)[0], cluster[2])
        finally:
            cluster[2].resume()
