"""Compression bombs and floods of groups take bounded memory, and other clients carry on."""

import contextlib
import gzip
import re
import select
from pathlib import Path

import lz4.frame
import pytest
import snappy
import zstandard
from crc32c import crc32c

from cluster import until
from messages import ask
from wire import Error, array, batch, blob, pack, produce_request, produce_response, string

MIB = 1 << 20
LIMIT = 12 * MIB
SETTINGS = {
    "message.max.decompressed.bytes": LIMIT,
    "group.memory.max.bytes": 16 * MIB,
    "group.initial.rebalance.delay.ms": 0,
}
CODECS = {
    1: gzip.compress,
    2: snappy.compress,
    3: lambda data: lz4.frame.compress(data, block_size=lz4.frame.BLOCKSIZE_MAX4MB, store_size=False),
    4: zstandard.ZstdCompressor(
        compression_params=zstandard.ZstdCompressionParameters(window_log=27, write_content_size=False)
    ).compress,
}
ZSTD = 4
INVALID_COMMIT_OFFSET_SIZE, GROUP_MAX_SIZE_REACHED = 28, 81


def compressed(codec, values, **fields):
    plain = batch(values, **fields)
    body = pack("h", codec) + plain[23:61] + CODECS[codec](plain[61:])
    return pack("qiibI", 0, len(body) + 9, -1, 2, crc32c(body)) + body


def peak_memory(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


@pytest.mark.parametrize("codec", CODECS)
def test_batches_of_every_size_keep_their_order_and_only_bombs_are_refused(cluster, codec):
    topic = cluster.topic([(1,)])
    sizes = [10, 9 * MIB, 10, LIMIT, 2 * MIB, 10]
    with cluster[1].connect(timeout=60) as connection:
        for size in sizes:
            connection.send(0, 7, produce_request(topic, 0, compressed(codec, [bytes(size)])))
        answers = [produce_response(connection.receive()) for _ in sizes]
    assert answers == [(0, 0), (0, 1), (0, 2), (Error.MESSAGE_TOO_LARGE, -1), (0, 3), (0, 4)]


def test_a_write_overtakes_the_bombs_of_many_connections(cluster):
    topic, before = cluster.topic([(1,)]), peak_memory(cluster[1])
    bombs = [compressed(codec, [bytes(LIMIT)]) for codec in CODECS]
    with contextlib.ExitStack() as stack:
        *bombers, writer = [stack.enter_context(cluster[1].connect(timeout=120)) for _ in range(25)]
        for number, bomber in enumerate(bombers):
            bomber.send(0, 7, produce_request(topic, 0, bombs[number % 4]))
        for offset in range(3):
            assert writer.produce(topic, compressed(ZSTD, [b"ordinary"])) == (Error.NONE, offset)
        answered = select.poll()
        for bomber in bombers:
            answered.register(bomber.socket, select.POLLIN)
        assert len(answered.poll(0)) < len(bombers)
        assert {produce_response(bomber.receive())[0] for bomber in bombers} == {Error.MESSAGE_TOO_LARGE}
    assert peak_memory(cluster[1]) - before < 6 * LIMIT


def test_one_request_cannot_bring_thousands_of_bombs(cluster):
    topic = cluster.topic([(1,)])
    partitions = array([pack("i", 0) + blob(compressed(ZSTD, [bytes(LIMIT - 100)]))] * 3000)
    with cluster[1].connect(timeout=60) as connection:
        reader = connection.call(0, 7, string(None) + pack("hi", 1, 60_000) + array([string(topic) + partitions]))
    reader.get("i"), reader.string()
    errors = reader.array(lambda: reader.get("ihqqq")[1])
    taken = errors.count(Error.NONE)
    assert 4 <= taken <= 10
    assert errors[taken:] == [Error.MESSAGE_TOO_LARGE] * (3000 - taken)


def test_many_searches_in_a_huge_batch_share_their_memory(cluster):
    topic, before = cluster.topic([(1,)] * 30), peak_memory(cluster[1])
    huge = compressed(ZSTD, [bytes(LIMIT - 100), b"wanted"], times=[1000, 2000])
    with contextlib.ExitStack() as stack:
        searchers = [stack.enter_context(cluster[1].connect(timeout=60)) for _ in range(30)]
        for partition, searcher in enumerate(searchers):
            assert searcher.produce(topic, huge, partition) == (Error.NONE, 0)
        for partition, searcher in enumerate(searchers):
            wanted = array([string(topic) + array([pack("iiq", partition, -1, 1500)])])
            searcher.send(2, 5, pack("ib", -1, 0) + wanted)
        for searcher in searchers:
            reader = searcher.receive()
            reader.get("i"), reader.only_partition()
            assert reader.get("hqq") == (Error.NONE, 2000, 1)
    assert peak_memory(cluster[1]) - before < 4 * LIMIT


def test_floods_of_offsets_and_members_stop_at_the_limit_and_spare_a_group_in_use(cluster):
    topic, node = cluster.topic([(1,)] * 50), cluster[1]
    cluster.at_coordinator("any")
    names = (f"group-{number}" for number in range(10_000))
    with node.connect() as connection:
        here = (name for name in names if until(lambda name=name: connection.coordinator(name)) == 1)
        own = next(here)
        member = until(lambda: connection.join(own)[2])
        _, generation, _ = connection.join(own, member)
        assert connection.sync(own, generation, member) == Error.NONE

        def commit(group):
            partitions = [{"partition_index": index, "committed_metadata": "m" * 4096} for index in range(50)]
            topics = [{"name": topic, "partitions": partitions}]
            response = ask(connection, "OffsetCommit", 7, group_id=group, member_id="", topics=topics)
            return response.topics[0].partitions[-1].error_code

        def join(group):
            protocols = [{"name": "range", "metadata": bytes(200_000)}]
            fields = {"session_timeout_ms": 60_000, "member_id": "", "protocol_type": "consumer"}
            return ask(connection, "JoinGroup", 0, group_id=group, protocols=protocols, **fields).error_code

        taken = []
        for request, refusal in [(join, GROUP_MAX_SIZE_REACHED), (commit, INVALID_COMMIT_OFFSET_SIZE)]:
            while not (error := request(group := next(here))):
                taken.append(group)
                assert connection.heartbeat(own, generation, member) == Error.NONE
            assert error == refusal
        assert 8 * MIB < len(taken) * 200_000 < 16 * MIB
        assert {commit(group) for _ in range(30)} == {INVALID_COMMIT_OFFSET_SIZE}
        assert 0 < node.output.read_text().count("would exceed group.memory.max.bytes") <= 20

        assert commit(taken[-1]) == Error.NONE
        assert connection.commit(own, topic, 5, generation, member) == Error.NONE
        assert connection.join(own, member)[:2] == (Error.NONE, generation + 1)

        assert not ask(connection, "DeleteGroups", 1, groups_names=taken[-3:]).results[0].error_code
        assert commit(next(here)) == Error.NONE
