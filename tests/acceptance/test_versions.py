"""The data and admin APIs in every version that the broker advertises, which must be every one of Kafka 4.3."""

import itertools
import uuid

import pytest
from confluent_kafka import KafkaException, ShareConsumer
from kafka import KafkaAdminClient

from cluster import until
from schema import KAFKA_4_3, ask, versions
from wire import EARLIEST, LATEST, Error, array, batch, batches, blob, pack, string

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND = 0, 1, 2
ON_TOPIC, CLUSTER_DEFAULT, DEFAULT = 1, 3, 5
INVALID_REPLICA_ASSIGNMENT, INVALID_REQUEST, POLICY_VIOLATION = 39, 42, 44
ELECTION_NOT_NEEDED, NO_REASSIGNMENT, UNKNOWN_TOPIC_ID, MISMATCHED_ENDPOINT_TYPE = 84, 85, 100, 114
SECURITY_DISABLED, RESOURCE_NOT_FOUND, DUPLICATE_RESOURCE, UNACCEPTABLE_CREDENTIAL = 54, 91, 92, 93
LEADER_NOT_AVAILABLE, COORDINATOR_LOAD_IN_PROGRESS, UNSUPPORTED_SASL_MECHANISM = 5, 14, 33
UNSUPPORTED_VERSION, INVALID_TOPIC = 35, 17
SETTINGS = {"max.request.partition.size.limit": 5}
SOFTWARE = {"client_software_name": "checks", "client_software_version": "1"}


def feature_level(node):
    """The first release reports none."""
    finalized = ask(node, "ApiVersions", 3, **SOFTWARE).finalized_features
    return finalized[0].max_version_level if finalized else 1


def describe(node, topic):
    return ask(node, "Metadata", 12, topics=[{"name": topic}], allow_auto_topic_creation=False).topics[0]


def topic_on_all(cluster, *assignment, **config):
    """A topic that every broker knows."""
    topic = cluster.topic(assignment or [(1, 2, 3)], **config)
    for via in cluster.brokers:
        cluster.await_state(topic, bool, via=via)
    return topic


def settings(node, kind, name, version=4, keys=None, **flags):
    resource = {"resource_type": kind, "resource_name": name, "configuration_keys": keys}
    (found,) = ask(node, "DescribeConfigs", version, resources=[resource], **flags).results
    return found.error_code or {entry.name: entry for entry in found.configs}


def alter(node, kind, name, *changes, version=1, **flags):
    configs = [dict(zip(("name", "config_operation", "value"), change)) for change in changes]
    resource = {"resource_type": kind, "resource_name": name, "configs": configs}
    (response,) = ask(node, "IncrementalAlterConfigs", version, resources=[resource], **flags).responses
    return response


@pytest.mark.beyond
def test_the_feature_level_rises_to_what_the_nodes_support(cluster):
    supported = ask(cluster[1], "ApiVersions", 3, **SOFTWARE).supported_features[0]
    assert (supported.name, supported.min_version) == ("highwater.feature.level", 1)
    until(lambda: feature_level(cluster[1]) == supported.max_version > 1)


def test_api_versions(cluster):
    oldest = ask(cluster[1], "ApiVersions", 0).api_keys
    for version in versions(cluster[1], "ApiVersions"):
        response = ask(cluster[1], "ApiVersions", version, client_software_name="a", client_software_version="1")
        assert [row.api_key for row in response.api_keys] == [row.api_key for row in oldest]


@pytest.mark.beyond
def test_every_served_api_has_every_version_of_kafka_4_3_and_no_newer_one(cluster):
    listed = {row.api_key: row for row in ask(cluster[1], "ApiVersions", 0).api_keys}
    assert set(listed) == set(KAFKA_4_3)
    newest = {name: listed[key].max_version for key, (name, _, _) in KAFKA_4_3.items()}
    assert newest == {name: version for name, _, version in KAFKA_4_3.values()}
    assert [name for key, (name, oldest, _) in KAFKA_4_3.items() if listed[key].min_version > oldest] == []


def test_metadata(cluster):
    topic = topic_on_all(cluster, (2, 3), (3, 1))
    for version in versions(cluster[1], "Metadata"):
        response = ask(cluster[1], "Metadata", version, topics=[{"name": topic}])
        assert {(b.node_id, b.port) for b in response.brokers} == {(n, cluster[n].port) for n in (1, 2, 3)}
        partitions = response.topics[0].partitions
        assert [(p.leader_id, p.replica_nodes) for p in partitions] == [(2, [2, 3]), (3, [3, 1])]
        assert topic in [t.name for t in ask(cluster[1], "Metadata", version, topics=None if version else []).topics]
    wanted = [{"name": None, "topic_id": id} for id in (describe(cluster[1], topic).topic_id, uuid.uuid4())]
    found = ask(cluster[1], "Metadata", 12, topics=wanted).topics
    assert {(t.name, t.error_code) for t in found} == {(topic, 0), (None, UNKNOWN_TOPIC_ID)}


def test_produce_and_its_leader_hint(cluster):
    topic = topic_on_all(cluster, (2, 1))
    topic_id = describe(cluster[1], topic).topic_id
    for offset, version in enumerate(versions(cluster[1], "Produce")):
        data = [{"name": topic, "topic_id": topic_id, "partition_data": [{"index": 0, "records": batch([b"a"])}]}]
        fields = {"transactional_id": None, "acks": -1, "timeout_ms": 20_000, "topic_data": data}
        stored = ask(cluster[2], "Produce", version, **fields).responses[0].partition_responses[0]
        assert (stored.error_code, stored.base_offset) == (0, offset)
        for other in 1, 3:
            response = ask(cluster[other], "Produce", version, **fields)
            refused = response.responses[0].partition_responses[0]
            assert refused.error_code == Error.NOT_LEADER_OR_FOLLOWER
            if version >= 10:
                assert (refused.current_leader.leader_id, refused.current_leader.leader_epoch) == (2, 0)
                assert [(e.node_id, e.port) for e in response.node_endpoints] == [(2, cluster[2].port)]


@pytest.mark.beyond
def test_a_write_by_id_never_reaches_a_new_topic_of_the_same_name(cluster):
    topic, other = cluster.topic([(1,)]), cluster.topic([(1,)])
    old_id = describe(cluster[1], topic).topic_id
    assert ask(cluster[1], "DeleteTopics", 6, topics=[{"name": topic}], timeout_ms=20_000).responses[0].error_code == 0
    cluster.topic([(1,)], name=topic)
    ids = [old_id, *(describe(cluster[1], name).topic_id for name in (topic, other))]
    data = [
        {"topic_id": id, "partition_data": [{"index": n, "records": batch([id.bytes])} for n in (0, 1)]} for id in ids
    ]
    response = ask(cluster[1], "Produce", 13, transactional_id=None, acks=-1, timeout_ms=20_000, topic_data=data)
    errors = {t.topic_id: [p.error_code for p in t.partition_responses] for t in response.responses}
    assert errors == {old_id: [UNKNOWN_TOPIC_ID] * 2} | {id: [0, Error.UNKNOWN_TOPIC_OR_PARTITION] for id in ids[1:]}
    assert [cluster.values(name) for name in (topic, other)] == [[id.bytes] for id in ids[1:]]


def test_fetch_and_its_leader_hint(cluster):
    topic = topic_on_all(cluster, (2, 1))
    cluster.write(topic, [b"a", b"b"])
    name = {"topic": topic, "topic_id": describe(cluster[1], topic).topic_id}
    for version in versions(cluster[1], "Fetch"):

        def fetch(broker, offset):
            wanted = [name | {"partitions": [{"partition": 0, "fetch_offset": offset, "partition_max_bytes": 1}]}]
            response = ask(cluster[broker], "Fetch", version, replica_id=-1, min_bytes=1, topics=wanted)
            return response, response.responses[0].partitions[0]

        _, found = fetch(2, 0)
        assert (found.error_code, found.high_watermark, found.last_stable_offset) == (0, 2, 2)
        assert [record.value for record in batches(found.records)[0].records] == [b"a", b"b"]
        assert fetch(2, 3)[1].error_code == Error.OFFSET_OUT_OF_RANGE
        response, refused = fetch(3, 0)
        assert refused.error_code == Error.NOT_LEADER_OR_FOLLOWER
        if version >= 16:
            assert (refused.current_leader.leader_id, refused.current_leader.leader_epoch) == (2, 0)
            assert [(e.node_id, e.port) for e in response.node_endpoints] == [(2, cluster[2].port)]


def test_offsets(cluster):
    topic = cluster.topic(retention_ms=-1)
    cluster.write(topic, [b"a", b"b", b"c"], times=[1000, 3000, 2000])
    for version in versions(cluster[1], "ListOffsets"):
        cases = {EARLIEST: 0, LATEST: 3, 1500: 1, 9000: -1}
        later = (-3, 1, 7), (-4, 0, 8), (-5, -1, 9), (-6, -1, 11)
        cases |= {time: offset for time, offset, since in later if version >= since}
        for time, offset in cases.items():
            wanted = [{"name": topic, "partitions": [{"partition_index": 0, "timestamp": time}]}]
            found = ask(cluster[1], "ListOffsets", version, replica_id=-1, topics=wanted).topics[0].partitions[0]
            assert (found.error_code, found.offset) == (0, offset), (version, time)
    wanted = [{"name": topic, "partitions": [{"partition_index": 0, "timestamp": -7}]}]
    assert ask(cluster[1], "ListOffsets", 9, topics=wanted).topics[0].partitions[0].error_code == UNSUPPORTED_VERSION
    for version in versions(cluster[1], "OffsetForLeaderEpoch"):
        wanted = [{"topic": topic, "partitions": [{"partition": 0, "leader_epoch": 0}]}]
        found = ask(cluster[1], "OffsetForLeaderEpoch", version, topics=wanted).topics[0].partitions[0]
        assert (found.error_code, found.leader_epoch, found.end_offset) == (0, 0, 3)


def test_init_producer_id(cluster):
    all_versions = versions(cluster[1], "InitProducerId")
    given = [ask(cluster[1], "InitProducerId", version, transactional_id=None) for version in all_versions]
    assert {(response.error_code, response.producer_epoch) for response in given} == {(0, 0)}
    assert len({response.producer_id for response in given}) == len(given)


def test_create_topics(cluster):
    for version in versions(cluster[1], "CreateTopics"):
        new = {"name": f"created-{version}", "num_partitions": 2, "replication_factor": 3}
        for validate_only, error in (True, 0), (False, 0), (False, Error.TOPIC_ALREADY_EXISTS):
            fields = {"topics": [new], "timeout_ms": 20_000, "validate_only": validate_only}
            assert [t.error_code for t in ask(cluster[1], "CreateTopics", version, **fields).topics] == [error]
        assert len(describe(cluster[1], new["name"]).partitions) == 2


def test_delete_topics(cluster):
    def delete(version, *topics):
        wanted = [{"name": None, "topic_id": t} if isinstance(t, uuid.UUID) else {"name": t} for t in topics]
        responses = ask(cluster[2], "DeleteTopics", version, topics=wanted, timeout_ms=20_000).responses
        return {(response.name, response.error_code) for response in responses}

    for version in versions(cluster[1], "DeleteTopics"):
        topic, twice = cluster.topic([(1,)]), cluster.topic([(1,)])
        expected = {(topic, 0), (twice, INVALID_REQUEST), ("absent", Error.UNKNOWN_TOPIC_OR_PARTITION)}
        assert delete(version, topic, twice, "absent", twice) == expected
        until(lambda: describe(cluster[2], topic).error_code == Error.UNKNOWN_TOPIC_OR_PARTITION)
    topic_id = describe(cluster[2], twice).topic_id
    assert {error for _, error in delete(6, twice, topic_id)} == {INVALID_REQUEST}
    assert delete(6, topic_id, uuid.uuid4()) == {(twice, 0), (None, UNKNOWN_TOPIC_ID)}


def test_create_partitions(cluster):
    topic = cluster.topic([(1, 2)])
    for count, version in enumerate(versions(cluster[1], "CreatePartitions"), 2):

        def add(*assignments, times=1, **flags):
            new = {"name": topic, "count": count, "assignments": [{"broker_ids": ids} for ids in assignments] or None}
            response = ask(cluster[3], "CreatePartitions", version, topics=[new] * times, timeout_ms=20_000, **flags)
            return [result.error_code for result in response.results]

        assert (add(times=2), add([3, 9])) == ([INVALID_REQUEST], [INVALID_REPLICA_ASSIGNMENT])
        assert (add(validate_only=True), add([3, 2]), add()) == ([0], [0], [Error.INVALID_PARTITIONS])
        assert cluster.await_state(topic, bool, count - 1).replicas == [3, 2]


def test_delete_records(cluster):
    topic, compacted = topic_on_all(cluster), topic_on_all(cluster, cleanup_policy="compact")
    cluster.write(topic, [b"a"] * 10)
    for start, version in enumerate(versions(cluster[1], "DeleteRecords"), 1):

        def delete(offset, name=topic, broker=1):
            wanted = [{"name": name, "partitions": [{"partition_index": 0, "offset": offset}]}]
            found = ask(cluster[broker], "DeleteRecords", version, topics=wanted, timeout_ms=20_000)
            return found.topics[0].partitions[0].error_code, found.topics[0].partitions[0].low_watermark

        assert delete(start) == delete(0) == (0, start)
        assert delete(11) == delete(-2) == (Error.OFFSET_OUT_OF_RANGE, -1)
        assert delete(0, compacted) == (POLICY_VIOLATION, -1)
        assert delete(0, broker=2) == (Error.NOT_LEADER_OR_FOLLOWER, -1)
    assert delete(-1) == (0, 10)


def test_describe_configs(cluster):
    topic = topic_on_all(cluster, retention_ms=5000)
    for version in versions(cluster[1], "DescribeConfigs"):
        found = settings(cluster[1], TOPIC, topic, version, include_synonyms=True, include_documentation=True)
        assert (found["retention.ms"].value, found["retention.ms"].config_source) == ("5000", ON_TOPIC)
        assert found["retention.ms"].synonyms[0].source == ON_TOPIC
        assert [(s.name, s.source) for s in found["cleanup.policy"].synonyms] == [("log.cleanup.policy", DEFAULT)]
        assert bool(found["retention.ms"].documentation) == (version >= 3)
        (node_id,) = settings(cluster[2], BROKER, "2", version, ["node.id", "absent"]).values()
        assert (node_id.value, node_id.read_only, node_id.synonyms) == ("2", True, [])
        assert settings(cluster[2], BROKER, "1", version) == settings(cluster[2], BROKER, "x") == INVALID_REQUEST
        assert settings(cluster[1], TOPIC, "absent", version) == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_alter_configs_replaces_every_setting(cluster):
    for version in versions(cluster[1], "AlterConfigs"):
        topic = cluster.topic([(1,)], retention_ms=5000)
        resource = {"resource_type": TOPIC, "resource_name": topic, "configs": [{"name": "segment.ms", "value": "70"}]}
        assert ask(cluster[2], "AlterConfigs", version, resources=[resource]).responses[0].error_code == 0
        expected = {"segment.ms": "70"}

        def given():
            return {name: e.value for name, e in settings(cluster[2], TOPIC, topic).items() if e.config_source == 1}

        until(lambda: given() == expected)


def test_incremental_alter_configs(cluster):
    node = cluster[2]
    for version in versions(node, "IncrementalAlterConfigs"):
        topic = cluster.topic([(1,)], retention_ms=5000)
        compact, forget = ("cleanup.policy", APPEND, "compact"), ("retention.ms", DELETE, None)
        refused = alter(node, TOPIC, topic, forget, ("segment.ms", SET, "soon"), version=version)
        assert refused.error_code == Error.INVALID_CONFIG and "segment.ms" in refused.error_message
        assert alter(node, TOPIC, topic, ("segment.ms", SET, "\x01" * 30_000), version=version).error_code == 40
        for wrong in [forget, forget], [("segment.ms", SET, None)]:
            assert alter(node, TOPIC, topic, *wrong, version=version).error_code == INVALID_REQUEST
        assert alter(node, TOPIC, topic, forget, version=version, validate_only=True).error_code == 0
        assert alter(node, TOPIC, topic, compact, version=version).error_code == 0
        until(lambda: settings(node, TOPIC, topic)["cleanup.policy"].value == "delete,compact")
        assert settings(node, TOPIC, topic)["retention.ms"].value == "5000"


def test_cluster_defaults_are_described_with_their_source(cluster):
    topic = topic_on_all(cluster)
    assert alter(cluster[1], BROKER, "", ("log.index.interval.bytes", SET, "999")).error_code == 0
    until(lambda: settings(cluster[3], TOPIC, topic)["index.interval.bytes"].config_source == CLUSTER_DEFAULT)
    assert {name: e.value for name, e in settings(cluster[3], BROKER, "").items()} == {
        "log.index.interval.bytes": "999"
    }


def test_describe_log_dirs(cluster):
    topic = topic_on_all(cluster, (1,), (1,), (2,))
    cluster.write(topic, [b"a"])
    for version in versions(cluster[1], "DescribeLogDirs"):
        for wanted, indexes in (None, [0, 1]), ([{"topic": topic, "partitions": [0, 2]}], [0]):
            (found,) = ask(cluster[1], "DescribeLogDirs", version, topics=wanted).results
            (partitions,) = (t.partitions for t in found.topics if t.name == topic)
            sizes = {index: len(cluster[1].log_bytes(topic, index)) for index in indexes}
            assert {p.partition_index: p.partition_size for p in partitions} == sizes
        assert found.log_dir == str(cluster[1].data) and (version < 4 or found.total_bytes >= found.usable_bytes > 0)
        assert not found.is_cordoned


def test_reassignments_and_elect_leaders(cluster):
    def reassign(topic, replicas):
        wanted = [{"name": topic, "partitions": [{"partition_index": 0, "replicas": replicas}]}]
        response = ask(cluster[3], "AlterPartitionReassignments", 0, topics=wanted, timeout_ms=20_000)
        return response.responses[0].partitions[0].error_code

    for version in versions(cluster[1], "ElectLeaders"):
        topic = cluster.topic([(1, 2)])
        assert [reassign(topic, ids) for ids in (None, [1, 1], [2, 1])] == [NO_REASSIGNMENT, 39, 0]
        wanted = [{"topic": topic, "partitions": [0, 1]}]
        for error in 0, ELECTION_NOT_NEEDED:
            response = ask(cluster[3], "ElectLeaders", version, topic_partitions=wanted, timeout_ms=20_000)
            results = response.replica_election_results[0].partition_result
            assert [(r.partition_id, r.error_code) for r in results] == [(0, error), (1, 3)]
        cluster.await_state(topic, lambda p: p.leader == 2)
        assert reassign(topic, [1, 2]) == 0
        response = ask(cluster[3], "ElectLeaders", version, topic_partitions=None, timeout_ms=20_000)
        results = [(t.topic, r.error_code) for t in response.replica_election_results for r in t.partition_result]
        assert results == [(topic, 0)]
    assert reassign("absent", [1]) == Error.UNKNOWN_TOPIC_OR_PARTITION


@pytest.mark.beyond
def test_a_reassignment_can_forbid_another_replication_factor(cluster):
    topic = cluster.topic([(1, 2)] * 3)

    def reassign(is_allowed, *targets):
        partitions = [{"partition_index": index, "replicas": replicas} for index, replicas in enumerate(targets)]
        fields = {"topics": [{"name": topic, "partitions": partitions}], "timeout_ms": 20_000}
        response = ask(
            cluster[3], "AlterPartitionReassignments", 1, **fields, allow_replication_factor_change=is_allowed
        )
        assert response.allow_replication_factor_change == is_allowed
        return [partition.error_code for partition in response.responses[0].partitions]

    refused = Error.INVALID_REPLICATION_FACTOR
    assert reassign(False, [1], [1, 2, 3], [1, 3], [1]) == [refused, refused, 0, Error.UNKNOWN_TOPIC_OR_PARTITION]
    assert reassign(True, [1]) == [0]
    for index, replicas in enumerate([[1], [1, 2], [1, 3]]):
        cluster.await_state(topic, lambda partition: partition.replicas == replicas, index)


def page(node, *names, limit=2000, cursor=None):
    """One DescribeTopicPartitions response: each topic's partitions or its error, and the next cursor."""
    fields = {"topics": [{"name": name} for name in names], "response_partition_limit": limit}
    cursor = cursor and {"topic_name": cursor[0], "partition_index": cursor[1]}
    response = ask(node, "DescribeTopicPartitions", 0, **fields, cursor=cursor)
    topics = [(t.name, t.error_code or [p.partition_index for p in t.partitions]) for t in response.topics]
    return topics, response.next_cursor and (response.next_cursor.topic_name, response.next_cursor.partition_index)


def test_describe_topic_partitions_has_a_cursor_and_two_limits(cluster):
    node, a, b = cluster[1], cluster.topic([(1,)] * 3, name="paged-a"), cluster.topic([(1,)] * 4, name="paged-b")
    assert page(node, b, a, a) == ([(a, [0, 1, 2]), (b, [0, 1])], (b, 2))
    assert page(node, a, b, cursor=(b, 2)) == ([(b, [2, 3])], None)
    assert page(node, a, b, limit=3) == ([(a, [0, 1, 2])], (b, 0))
    assert page(node, a, limit=3) == ([(a, [0, 1, 2])], None)
    assert page(node, a, limit=0) == page(node, a, limit=-1) == ([(a, [0])], (a, 1))
    assert page(node, a, b, cursor=(a, 9)) == ([(a, []), (b, [0, 1, 2, 3])], None)
    assert page(node, "absent", "no name") == ([("absent", 3), ("no name", INVALID_TOPIC)], None)
    assert page(node, a, cursor=(b, 0)) == page(node, a, cursor=(a, -1)) == ([(a, INVALID_REQUEST)], None)

    seen, cursor = [], ("", 0)
    while cursor:
        topics, cursor = page(node, cursor=cursor)
        seen += [(name, index) for name, indexes in topics for index in indexes]
    every = ask(node, "Metadata", 12, topics=None).topics
    assert seen == sorted((topic.name, each.partition_index) for topic in every for each in topic.partitions)


@pytest.mark.beyond
def test_eligible_replicas_and_fenced_brokers_are_described(launch):
    cluster = launch()
    topic = topic_on_all(cluster, (1, 2), min_insync_replicas=2)
    cluster.write(topic, [b"a"])
    client = KafkaAdminClient(bootstrap_servers=f"127.0.0.1:{cluster[1].port}")

    def state():
        (found,) = ask(cluster[1], "DescribeTopicPartitions", 0, topics=[{"name": topic}]).topics
        assert found.topic_id == describe(cluster[1], topic).topic_id and found.topic_authorized_operations > 0
        (it,) = found.partitions
        return it.leader_id, it.isr_nodes, it.eligible_leader_replicas, it.last_known_elr, it.offline_replicas

    def brokers(**flags):
        return {it.broker_id: it.is_fenced for it in ask(cluster[1], "DescribeCluster", 2, **flags).brokers}

    assert state() == (1, [1, 2], [], [], [])
    (found,) = client.describe_topic_partitions([topic])["topics"]
    client.close()
    assert [partition["isr_nodes"] for partition in found["partitions"]] == [[1, 2]]
    cluster[2].kill()
    until(lambda: state() == (1, [1], [2], [], [2]))
    assert brokers() == {1: False, 3: False}
    assert brokers(include_fenced_brokers=True) == {1: False, 2: True, 3: False}


@pytest.mark.beyond
def test_a_share_consumer_is_told_at_once_that_there_are_no_share_groups(cluster):
    source = ShareConsumer({"bootstrap.servers": cluster.bootstrap, "group.id": "shared", "log_level": 0})
    source.subscribe([cluster.topic()])
    with pytest.raises(KafkaException, match="(?i)unsupported.version|not supported"):
        until(lambda: source.poll(0.2))
    source.close()


@pytest.mark.beyond
def test_share_and_streams_groups_are_refused_on_a_connection_that_stays_open(cluster):
    member = b"\0\2g\2m" + pack("i", 0)
    share = member + b"\0\2\2t\0"
    streams = member + pack("i", 0) + b"\0\0" + pack("i", 9000) + b"\xff\1\1\1\2p\xff\1\0\0\0\0"
    with cluster[1].connect() as connection:
        for key, version, body, words in (76, 1, share, b"no share groups"), (88, 0, streams, b"no streams groups"):
            reader = connection.call(key, version, body)
            assert reader.get("bih")[2] == UNSUPPORTED_VERSION and words in bytes(reader.data)


def test_describe_cluster(cluster):
    cluster_id = ask(cluster[1], "Metadata", 12, topics=[]).cluster_id
    for version in versions(cluster[1], "DescribeCluster"):
        response = ask(cluster[1], "DescribeCluster", version)
        assert (response.error_code, response.cluster_id) == (0, cluster_id) and response.controller_id in (1, 2, 3)
        assert {(b.broker_id, b.port) for b in response.brokers} == {(n, cluster[n].port) for n in (1, 2, 3)}
    assert ask(cluster[1], "DescribeCluster", 1, endpoint_type=2).error_code == MISMATCHED_ENDPOINT_TYPE


def test_describe_quorum(cluster):
    for version in versions(cluster[1], "DescribeQuorum"):

        def describe_quorum(name):
            wanted = [{"topic_name": name, "partitions": [{"partition_index": 0}]}]
            response = ask(cluster[1], "DescribeQuorum", version, topics=wanted)
            return response.topics[0].partitions[0], response.nodes

        log, nodes = describe_quorum("__cluster_metadata")
        ends = {voter.replica_id: voter.log_end_offset for voter in log.current_voters}
        assert (log.error_code, set(ends)) == (0, {1, 2, 3}) and ends[log.leader_id] >= log.high_watermark > 0
        if version >= 2:
            assert {n.node_id: n.listeners[0].port for n in nodes} == {n: cluster[n].controller_port for n in ends}
        assert describe_quorum("other")[0].error_code == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_rules_are_refused_where_nothing_would_apply_them(cluster):
    rule = {"resource_type": TOPIC, "resource_name": "t", "resource_pattern_type": 3, "principal": "User:a"}
    rule |= {"host": "*", "operation": 3, "permission_type": 3}
    every = {"resource_type_filter": 1, "pattern_type_filter": 1, "operation": 1, "permission_type": 1}
    for version in versions(cluster[1], "CreateAcls"):
        (created,) = ask(cluster[1], "CreateAcls", version, creations=[rule]).results
        (deleted,) = ask(cluster[1], "DeleteAcls", version, filters=[every]).filter_results
        described = ask(cluster[1], "DescribeAcls", version, **every)
        assert created.error_code == deleted.error_code == described.error_code == SECURITY_DISABLED


def test_scram_credentials(cluster):
    def change(*upsertions, delete=()):
        good = {"mechanism": 1, "iterations": 4096, "salt": b"salt", "salted_password": bytes(32)}
        fields = {"upsertions": [good | each for each in upsertions]}
        fields["deletions"] = [{"name": name, "mechanism": mechanism} for name, mechanism in delete]
        return [result.error_code for result in ask(cluster[1], "AlterUserScramCredentials", 0, **fields).results]

    def described(*names):
        results = ask(cluster[2], "DescribeUserScramCredentials", 0, users=[{"name": n} for n in names] or None).results
        return {r.user: r.error_code or [(c.mechanism, c.iterations) for c in r.credential_infos] for r in results}

    faults = [{"name": ""}, {"name": "x" * 256}, {"iterations": 4095}, {"iterations": 16385}, {"iterations": -1}]
    for fault in [*faults, {"salt": b""}, {"salted_password": b"plain"}]:
        assert change({"name": "ann"} | fault) == [UNACCEPTABLE_CREDENTIAL], fault
    assert change({"name": "ann", "mechanism": 0}) == [UNSUPPORTED_SASL_MECHANISM]
    assert change({"name": "ann"}, {"name": "bob"}, delete=[("ann", 2)]) == [DUPLICATE_RESOURCE, 0]
    assert change({"name": "bob", "mechanism": 2, "iterations": 8192, "salted_password": bytes(64)}) == [0]
    assert described() == {"bob": [(1, 4096), (2, 8192)]}
    assert described("ann", "bob", "bob") == {"ann": RESOURCE_NOT_FOUND, "bob": DUPLICATE_RESOURCE}
    assert change(delete=[("bob", 1), ("ann", 1)]) == [0, RESOURCE_NOT_FOUND]
    assert described("bob") == {"bob": [(2, 8192)]}


def test_what_a_request_repeats_is_answered_once(cluster):
    topic, node = topic_on_all(cluster), cluster[1]
    cluster.write(topic, [b"a"])
    topic_id = describe(node, topic).topic_id
    disguises = [{"name": f"alias{number}", "topic_id": topic_id} for number in range(100)]
    assert len(ask(node, "Metadata", 12, topics=disguises).topics) == 1
    resources = [{"resource_type": TOPIC, "resource_name": topic}] * 100
    assert len(ask(node, "DescribeConfigs", 4, resources=resources).results) == 1
    wanted = [{"topic": topic, "partitions": [{"partition": 0, "partition_max_bytes": 1000}] * 10}] * 10
    assert [len(t.partitions) for t in ask(node, "Fetch", 12, replica_id=-1, topics=wanted).responses] == [1]
    wanted = [{"name": topic, "partitions": [{"partition_index": 0, "timestamp": 0}]}] * 2
    assert [t.partitions[0].error_code for t in ask(node, "ListOffsets", 9, topics=wanted).topics] == [42, 42]


def test_a_response_about_many_large_groups_leaves_the_rest_for_the_next(cluster):
    # Java's hash is the same for "Aa" and "BB", so these share a coordinator.
    groups = ["large" + "".join(pair) for pair in itertools.product(["Aa", "BB"], repeat=5)][:21]
    broker, connection = cluster.at_coordinator(groups[0])
    with connection:
        for group in groups:
            head = string(group) + pack("i", 60_000) + string("") + string("consumer")
            joined = connection.call(11, 0, head + array([string("range") + blob(bytes(900_000))]))
            error, generation = joined.get("hi")
            assert (error, connection.sync(group, generation, [joined.string() for _ in range(3)][2])) == (0, 0)
    errors = [group.error_code for group in ask(cluster[broker], "DescribeGroups", 5, groups=groups * 3).groups]
    assert errors == [0] * 19 + [COORDINATOR_LOAD_IN_PROGRESS] * 2
    assert {group.error_code for group in ask(cluster[broker], "DescribeGroups", 5, groups=groups[19:]).groups} == {0}


def test_a_long_name_is_not_repeated_for_each_partition(cluster):
    request = array([string("\x01" * 30_000) + array(pack("i", n) for n in range(2000))]) + pack("i", 9000)
    with cluster[1].connect() as connection:
        assert len(connection.call(43, 0, request).data) < 30_000 + 2000 * 400


def test_a_request_for_too_many_changes_makes_none(cluster):
    topics = array(string(f"many{n}") + pack("ihii", 1, 1, 0, 0) for n in range(10_001))
    with cluster[1].connect() as connection:
        reader = connection.call(19, 4, topics + pack("i?", 9000, False))
    reader.get("i")
    results = reader.array(lambda: (reader.string(), reader.get("h"), reader.string()))
    assert {code for _, code, _ in results} == {POLICY_VIOLATION} and "10000 topics at most" in results[0][2]
    assert describe(cluster[1], "many0").error_code == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_only_the_first_misspelt_settings_of_a_request_get_a_suggestion(cluster):
    new = {"num_partitions": 1, "replication_factor": 1, "configs": [{"name": "retention.mz", "value": "1"}]}
    results = ask(cluster[1], "CreateTopics", 7, topics=[new | {"name": f"typo{n}"} for n in range(50)]).topics
    assert {result.error_code for result in results} == {Error.INVALID_CONFIG}
    assert ["did you mean" in result.error_message for result in results] == [True] * 8 + [False] * 42


def test_a_list_cannot_grow_beyond_what_can_be_described(cluster):
    topic, name = topic_on_all(cluster), "leader.replication.throttled.replicas"
    lists = [",".join(f"{index}:{broker}" for index in range(3000)) for broker in (1, 2)]
    errors = [alter(cluster[1], TOPIC, topic, (name, APPEND, replicas)).error_code for replicas in lists]
    assert errors == [0, Error.INVALID_CONFIG] and settings(cluster[1], TOPIC, topic, 1)[name].value == lists[0]


def test_an_oversized_private_query_is_refused_unread(cluster):
    with cluster[1].connect() as connection:
        reader = connection.call(0x4857, 0, b'{"version": 1, "query": "' + b"x" * 1_000_000 + b'"}')
    assert b"the most is 16384" in bytes(reader.data) and len(reader.data) < 300


def test_one_metadata_request_creates_a_hundred_topics_at_most(cluster):
    names = [{"name": f"used{n:03}"} for n in range(150)]
    results = ask(cluster[1], "Metadata", 12, topics=names, allow_auto_topic_creation=True).topics
    assert {result.error_code for result in results[100:]} == {LEADER_NOT_AVAILABLE}

    def used():
        return [t.name for t in ask(cluster[1], "Metadata", 12, topics=None).topics if t.name.startswith("used")]

    assert until(used) == [name["name"] for name in names[:100]]
