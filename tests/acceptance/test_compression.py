"""A topic's `compression.type`, and its levels."""

import gzip
import random
import uuid

import kafka
import pytest
from confluent_kafka import Producer

from clients import consume, settings
from cluster import until
from schema import ask
from test_memory import compressed
from test_versions import BROKER, DELETE, SET, TOPIC, alter
from test_versions import settings as described
from wire import Error, array, batch, batches, blob, pack, produce_request, produce_response, string

TYPES = ["uncompressed", "gzip", "snappy", "lz4", "zstd"]
GZIP, LZ4, ZSTD = 1, 3, 4
UNSUPPORTED_COMPRESSION_TYPE = 76
SETTINGS = {"log.cleaner.backoff.ms": 200, "message.max.decompressed.bytes": 8 << 20}


def stored(cluster, topic):
    """The batches in the leader's files."""
    return batches(cluster[1].log_bytes(topic))


def codecs(cluster, topic):
    return [each.codec for each in stored(cluster, topic)]


def text(seed, words=200):
    choice = random.Random(seed).choice
    return b" ".join(choice([b"order", b"paid", b"shipped", b"customer", b"returned"]) for _ in range(words))


@pytest.mark.parametrize("kind", TYPES)
def test_every_codec_is_stored_as_the_topics_and_both_clients_read_it(cluster, kind):
    topic, sent = cluster.topic(compression_type=kind, retention_ms=-1), []
    for codec in "none", *TYPES[1:]:
        producer = Producer(settings(cluster, compression_type=codec, enable_idempotence=True))
        for _ in range(3):
            n = len(sent)
            sent.append((n, b"key-%d" % n, text(n), [("codec", codec.encode())], 1000 + n))
            producer.produce(topic, text(n), b"key-%d" % n, headers=sent[-1][3], timestamp=1000 + n)
        assert producer.flush(30) == 0
    assert set(codecs(cluster, topic)) == {TYPES.index(kind)}
    cluster.await_identical(topic)
    read = consume(cluster, topic, len(sent))
    assert [(m.offset(), m.key(), m.value(), m.headers(), m.timestamp()[1]) for m in read] == sent
    other = kafka.KafkaConsumer(bootstrap_servers=cluster.bootstrap.split(","), auto_offset_reset="earliest")
    other.assign([kafka.TopicPartition(topic, 0)])
    assert [(m.offset, m.key, m.value, m.headers, m.timestamp) for _, m in zip(sent, other)] == sent
    other.close()
    assert cluster.offset(topic, 1007) == 7


@pytest.mark.parametrize("kind, low, high", [("gzip", 1, 9), ("lz4", 9, 17), ("zstd", -5, 12)])
def test_a_higher_level_takes_less_space(cluster, kind, low, high):
    values, sizes = [text(n) for n in range(40)], []
    for level in low, high:
        topic = cluster.topic([(1,)], compression_type=kind, **{f"compression_{kind}_level": level})
        cluster.write(topic, values)
        assert [message.value() for message in consume(cluster, topic, len(values))] == values
        sizes.append(len(cluster[1].log_bytes(topic)))
    assert sizes[1] < 0.9 * sizes[0]


def test_a_batch_in_the_topics_codec_is_stored_as_it_came(cluster):
    topic = cluster.topic([(1,)], compression_type="gzip", compression_gzip_level=1)
    data = compressed(GZIP, [text(1)])
    with cluster[1].connect() as connection:
        assert connection.produce(topic, data) == (Error.NONE, 0)
    assert cluster[1].log_bytes(topic)[16:] == data[16:]


def test_a_change_applies_to_new_batches_and_a_topic_beats_the_clusters_default(cluster):
    topic = cluster.topic([(1,)])

    def write_after(kind, name, operation, value, expected):
        assert alter(cluster[1], kind, name, ("compression.type", operation, value)).error_code == 0
        until(lambda: described(cluster[1], TOPIC, topic)["compression.type"].value == expected)
        cluster.write(topic, [text(1)])

    cluster.write(topic, [text(1)])
    try:
        write_after(BROKER, "", SET, "lz4", "lz4")
        write_after(TOPIC, topic, SET, "gzip", "gzip")
        write_after(TOPIC, topic, SET, "producer", "producer")
    finally:
        alter(cluster[1], BROKER, "", ("compression.type", DELETE, None))
    assert codecs(cluster, topic) == [0, LZ4, GZIP, 0]


def test_the_size_limit_holds_before_and_after_recompression(cluster):
    grows, shrinks = (cluster.topic([(1,)], compression_type=kind, max_message_bytes=5000) for kind in TYPES[:2])
    with cluster[1].connect() as connection:
        assert connection.produce(grows, compressed(ZSTD, [bytes(5000)]))[0] == Error.MESSAGE_TOO_LARGE
        assert connection.produce(shrinks, batch([bytes(5000)]))[0] == Error.MESSAGE_TOO_LARGE
        assert connection.produce(grows, compressed(ZSTD, [bytes(4900)])) == (Error.NONE, 0)
        assert connection.produce(shrinks, compressed(ZSTD, [bytes(50_000)])) == (Error.NONE, 0)


def test_an_old_produce_cannot_send_zstd_but_can_write_to_a_zstd_topic(cluster):
    topic = cluster.topic([(1,)], compression_type="zstd")
    for data, error in (compressed(ZSTD, [b"a"]), UNSUPPORTED_COMPRESSION_TYPE), (batch([b"a"]), Error.NONE):
        wanted = [{"name": topic, "partition_data": [{"index": 0, "records": data}]}]
        response = ask(cluster[1], "Produce", 6, transactional_id=None, acks=-1, timeout_ms=20_000, topic_data=wanted)
        assert response.responses[0].partition_responses[0].error_code == error
    assert codecs(cluster, topic) == [ZSTD]


def test_large_and_small_batches_keep_their_order_and_a_repeat_is_recognized(cluster):
    topic = cluster.topic([(1,)], compression_type="gzip")
    values = [bytes([n]) * size for n, size in enumerate([10, 900_000, 10, 3_000_000, 10, 70_000, 10])]
    with cluster[1].connect() as connection:
        producer = ask(cluster[1], "InitProducerId", 0, transactional_id=None).producer_id
        sent = [
            batch([value], producer=(producer, 0, n))
            if n % 4 < 2
            else compressed(ZSTD, [value], producer=(producer, 0, n))
            for n, value in enumerate(values)
        ]
        for data in *sent, sent[-2]:
            connection.send(0, 7, produce_request(topic, 0, data))
        answers = [produce_response(connection.receive()) for _ in range(len(sent) + 1)]
    assert answers == [(Error.NONE, offset) for offset in (0, 1, 2, 3, 4, 5, 6, 5)]
    assert [message.value() for message in consume(cluster, topic, len(values))] == values
    assert codecs(cluster, topic) == [GZIP] * len(values)


@pytest.mark.beyond
def test_one_request_cannot_grow_without_bound(cluster):
    topic = cluster.topic([(1,)], compression_type="uncompressed")
    partitions = array([pack("i", 0) + blob(compressed(ZSTD, [bytes(1_000_000)]))] * 1000)
    with cluster[1].connect() as connection:
        reader = connection.call(0, 7, string(None) + pack("hi", 1, 20_000) + array([string(topic) + partitions]))
    _, _ = reader.get("i"), reader.string()
    errors = reader.array(lambda: reader.get("ihqqq")[1])
    assert errors == [Error.NONE] * 9 + [Error.MESSAGE_TOO_LARGE] * 991


def test_a_recompressed_batch_stays_in_its_transaction(cluster):
    topic = cluster.topic(compression_type="zstd")
    producer = Producer(settings(cluster, transactional_id=str(uuid.uuid4()), compression_type="gzip"))
    producer.init_transactions(60)
    for n, end in enumerate([producer.abort_transaction, producer.commit_transaction]):
        producer.begin_transaction()
        producer.produce(topic, text(n))
        assert producer.flush(30) == 0
        end(30)
    assert [(m.offset(), m.value()) for m in consume(cluster, topic, 1)] == [(2, text(1))]
    # A marker is never compressed.
    assert codecs(cluster, topic) == [ZSTD, 0, ZSTD, 0]


def test_compaction_keeps_a_batchs_codec(cluster):
    topic = cluster.topic(
        [(1,)], compression_type="gzip", cleanup_policy="compact", segment_ms=50, min_cleanable_dirty_ratio=0.01
    )
    cluster.write(topic, [text(0), text(1)], keys=[b"replaced", b"kept"])

    def is_compacted():
        cluster.write(topic, [text(2)], keys=[b"replaced"])
        with cluster[1].connect() as connection:
            data = connection.fetch(topic, 0, max_bytes=1).data
        assert batches(data)[0].codec == GZIP
        return text(0) not in gzip.decompress(data[61 : 12 + int.from_bytes(data[8:12])])

    until(is_compacted, pause=0.2)
    assert [(m.offset(), m.value()) for m in consume(cluster, topic, 1)] == [(1, text(1))]
