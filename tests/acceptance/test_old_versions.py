"""The versions that Kafka 3.9 serves and 4.0 does not, byte by byte: kafka-python's codec lacks them."""

import pytest

from schema import OLD, ask, message, versions
from test_authorization import (
    ALLOW,
    ANY,
    CLUSTER_DENIED,
    CODES,
    GROUP_DENIED,
    PREFIXED,
    TOPIC,
    TOPIC_DENIED,
    As,
    coordinator,
    create,
    listed,
    rule,
    secured_cluster,
)
from wire import Error, array, pack, string


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with secured_cluster(tmp_path_factory.mktemp("old")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def root(cluster):
    """A super user at the broker that coordinates every group."""
    return coordinator(cluster)


@pytest.fixture
def nobody(root):
    return As(root.port, "nobody")


def read(reader, shape):
    """A tuple is a struct, a list an array, "s" a string, and any other letter a number."""
    if isinstance(shape, tuple):
        return tuple(read(reader, part) for part in shape)
    if isinstance(shape, list):
        return reader.array(lambda: read(reader, shape[0]))
    return reader.string() if shape == "s" else reader.get(shape)


def call(user, api, version, body, shape):
    assert version in OLD[api]
    with user.connect() as connection:
        reader = connection.call(message(f"{api}Request").API_KEY, version, body)
    response = read(reader, shape)
    assert reader.at == len(reader.data), f"{api} v{version} has another size"
    return response


def test_they_are_advertised(root):
    lowest = {row.api_key: row.min_version for row in ask(root, "ApiVersions", 0).api_keys}
    assert {api: list(range(lowest[message(f"{api}Request").API_KEY], versions(root, api)[0])) for api in OLD} == OLD


def test_offset_commit(cluster, root, nobody):
    topic = cluster.topic([(root.id,)])
    partition = pack("iqq", 0, 42, -1) + string("note")
    body = string("old") + pack("i", -1) + string("") + array([string(topic) + array([partition])])
    for user, error, offset in (nobody, GROUP_DENIED, -1), (root, 0, 42):
        assert call(user, "OffsetCommit", 1, body, [("s", [("i", "h")])]) == [(topic, [(0, error)])]
        wanted = [{"name": topic, "partition_indexes": [0]}]
        (found,) = ask(root, "OffsetFetch", 1, group_id="old", topics=wanted).topics[0].partitions
        assert found.committed_offset == offset
    assert found.metadata == "note"


def test_create_and_delete_topics(root, nobody):
    new = array([string("made") + pack("ih", 2, 3) + array([]) + array([string("retention.ms") + string("5000")])])
    new += pack("i", 20_000)
    for user, error in (nobody, TOPIC_DENIED), (root, 0):
        ((_, code, _),) = call(user, "CreateTopics", 1, new + pack("?", True), [("s", "h", "s")])
        assert code == error and root.connect().metadata("made")[1] == Error.UNKNOWN_TOPIC_OR_PARTITION
        assert call(user, "CreateTopics", 0, new, [("s", "h")]) == [("made", error)]
    assert len(root.connect().metadata("made")[2]) == 2
    ((_, code, cause),) = call(root, "CreateTopics", 1, new + pack("?", False), [("s", "h", "s")])
    assert code == Error.TOPIC_ALREADY_EXISTS and "made" in cause
    for user, error in (nobody, TOPIC_DENIED), (root, 0), (root, Error.UNKNOWN_TOPIC_OR_PARTITION):
        body = array([string("made")]) + pack("i", 20_000)
        assert call(user, "DeleteTopics", 0, body, [("s", "h")]) == [("made", error)]


def test_offset_for_leader_epoch(cluster, root, nobody):
    topic = cluster.topic([(root.id,)])
    cluster.write(topic, [b"a", b"b"])
    body = array([string(topic) + array([pack("ii", 0, 0)])])
    for user, error, epoch, end in (nobody, TOPIC_DENIED, -1, -1), (root, 0, 0, 2):
        assert call(user, "OffsetForLeaderEpoch", 0, body, [("s", [tuple("hiq")])]) == [(topic, [(error, 0, end)])]
        found = call(user, "OffsetForLeaderEpoch", 1, body, [("s", [tuple("hiiq")])])
        assert found == [(topic, [(error, 0, epoch, end)])]


def test_describe_configs_says_which_are_defaults(cluster, root, nobody):
    topic = cluster.topic([(root.id,)], retention_ms=5000)
    body = array([pack("b", TOPIC) + string(topic) + array(map(string, ["cleanup.policy", "retention.ms"]))])
    settings = [("cleanup.policy", "delete", 0, 1, 0), ("retention.ms", "5000", 0, 0, 0)]
    for user, expected in (nobody, (TOPIC_DENIED, [])), (root, (0, settings)):
        _, ((error, *_, found),) = call(user, "DescribeConfigs", 0, body, ("i", [(*"hsbs", [tuple("ssbbb")])]))
        assert (error, sorted(found)) == expected


def test_describe_log_dirs(cluster, root, nobody):
    topic = cluster.topic([(root.id,)])
    cluster.write(topic, [b"a"])
    body, shape = array([string(topic) + array([pack("i", 0)])]), ("i", [("h", "s", [("s", [tuple("iqq?")])])])
    replica = 0, len(root.log_bytes(topic)), 0, False
    assert call(root, "DescribeLogDirs", 0, body, shape) == (0, [(0, str(root.data), [(topic, [replica])])])
    assert call(nobody, "DescribeLogDirs", 0, body, shape) == (0, [])


def test_rules_are_literal_and_prefixed_ones_are_left_alone(root, nobody):
    create(root, rule("app0", "Read", TOPIC, "pre", PREFIXED))
    entry = "User:app0", "*", CODES["Read"], ALLOW
    new = array([pack("b", TOPIC) + string("plain") + string(entry[0]) + string(entry[1]) + pack("bb", *entry[2:])])
    every = pack("b", ANY) + string(None) * 3 + pack("bb", ANY, ANY)
    created, described = ("i", [("h", "s")]), (*"ihs", [("b", "s", [tuple("ssbb")])])
    deleted = "i", [("h", "s", [tuple("hsbsssbb")])]

    assert call(nobody, "CreateAcls", 0, new, created)[1][0][0] == CLUSTER_DENIED
    assert call(root, "CreateAcls", 0, new, created)[1][0][0] == 0
    assert call(nobody, "DescribeAcls", 0, every, described)[1::2] == (CLUSTER_DENIED, [])
    assert call(root, "DescribeAcls", 0, every, described)[1::2] == (0, [(TOPIC, "plain", [entry])])
    assert call(nobody, "DeleteAcls", 0, array([every]), deleted)[1][0][::2] == (CLUSTER_DENIED, [])
    assert listed(root) == ["plain", "pre"]
    assert call(root, "DeleteAcls", 0, array([every]), deleted)[1][0][::2] == (0, [(0, None, TOPIC, "plain", *entry)])
    assert listed(root) == ["pre"]
