"""The access rules on every API, and the APIs that manage rules and users."""

import contextlib
import functools
import hashlib
import itertools
import json
import subprocess
from dataclasses import dataclass

import pytest
from confluent_kafka import KafkaError, KafkaException

from clients import admin, consumer, take
from cluster import BINARY, Cluster, until
from schema import OLD, ask, build, message, versions
from test_transactions import TRANSACTIONAL, flagged
from voter_requests import ADD_RAFT_VOTER, REMOVE_RAFT_VOTER, add_voter, remove_voter
from wire import Connection, Error, array, batch, blob, fetch_request, fetch_response, pack, string

TOPIC, GROUP, CLUSTER, TRANSACTIONAL_ID = 2, 3, 4, 5
ANY, MATCH, LITERAL, PREFIXED = 1, 2, 3, 4
DENY, ALLOW = 2, 3
OPERATIONS = "All Read Write Create Delete Alter Describe ClusterAction DescribeConfigs AlterConfigs IdempotentWrite"
CODES = {name: code for code, name in enumerate(OPERATIONS.split(), 2)}
TOPIC_DENIED, GROUP_DENIED, CLUSTER_DENIED, INVALID_REQUEST, UNKNOWN_TOPIC_ID = 29, 30, 31, 42, 100
DENIED = {TOPIC: TOPIC_DENIED, GROUP: GROUP_DENIED, CLUSTER: CLUSTER_DENIED, TRANSACTIONAL_ID: 53}
PRIVATE, CONSUMER_GROUP_HEARTBEAT, CONSUMER_GROUP_DESCRIBE = 0x4857, 68, 69
# They come before the login, or are the login.
BEFORE_RULES = {17: "SaslHandshake", 18: "ApiVersions", 36: "SaslAuthenticate"}
# They are refused whoever asks.
NOT_BUILT = {76: "ShareGroupHeartbeat", 88: "StreamsGroupHeartbeat"}

# Each of these users has one right: on the cluster, or on the resources of a kind that start with "walk".
KINDS = {"topic": TOPIC, "group": GROUP, "cluster": CLUSTER, "id": TRANSACTIONAL_ID}
SPECIALISTS = [f"{kind}-{operation}" for kind in KINDS for operation in CODES]
USERS = ["root", "nobody", "nosy", *SPECIALISTS, *(f"app{number}" for number in range(25))]
MODULES = "org.apache.kafka.common.security"
PASSWORDS = " ".join(f'user_{user}="password"' for user in USERS)
SECURED = {
    "listener.security.protocol.map": "CLIENT:SASL_PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
    "listener.name.client.plain.sasl.jaas.config": f"{MODULES}.plain.PlainLoginModule required {PASSWORDS};",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:root;User:ANONYMOUS",
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "metadata.log.max.entries.between.snapshots": 10,
}
_apps = itertools.count()


@dataclass
class As:
    """A broker, as one user reaches it."""

    port: int
    user: str

    def connect(self, timeout=15):
        connection = Connection(self.port, timeout)
        assert connection.call(17, 1, string("PLAIN")).get("h") == 0
        assert connection.call(36, 0, blob(f"\0{self.user}\0password".encode())).get("h") == 0
        return connection

    def query(self, kind, **fields):
        with self.connect() as connection:
            reader = connection.call(PRIVATE, 0, json.dumps({"version": 1, "query": {kind: fields}}).encode())
        return json.loads(bytes(reader.data[reader.at :]))["result"]

    def events(self):
        return self.query("events")["Ok"]["events"]["events"]


class Staying(As):
    """One that logs in once, and keeps its connection."""

    @functools.cached_property
    def connection(self):
        return super().connect()

    def connect(self, timeout=None):
        return contextlib.nullcontext(self.connection)


def rule(user, operation, kind, name="kafka-cluster", pattern=LITERAL, permission=ALLOW, host="*"):
    return dict(
        resource_type=kind,
        resource_name=name,
        resource_pattern_type=pattern,
        principal=f"User:{user}",
        host=host,
        operation=CODES[operation],
        permission_type=permission,
    )


def where(user=None, kind=ANY, name=None, pattern=ANY, host=None, operation=ANY, permission=ANY):
    return dict(
        resource_type_filter=kind,
        resource_name_filter=name,
        pattern_type_filter=pattern,
        principal_filter=user and f"User:{user}",
        host_filter=host,
        operation=operation,
        permission_type=permission,
    )


def codes(struct):
    """Every error code in a response, at any depth."""
    found = {getattr(struct, name, 0) for name in ("error_code", "partition_error_code")}
    for name in type(struct).fields:
        value = getattr(struct, name)
        for item in value if isinstance(value, list) else []:
            found |= codes(item) if hasattr(type(item), "fields") else set()
    return found - {0}


def create(node, *rules):
    """The broker that answers has the rules by then."""
    assert not codes(ask(node, "CreateAcls", 3, creations=list(rules)))


def listed(node, version=3, **conditions):
    response = ask(node, "DescribeAcls", version, **where(**conditions))
    assert response.error_code == 0, response.error_message
    return sorted(resource.resource_name for resource in response.resources for _ in resource.acls)


def upsertion(user, password="secret", **changes):
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), b"salt", 4096)
    return dict(name=user, mechanism=1, iterations=4096, salt=b"salt", salted_password=salted) | changes


def alter_users(node, upsertions=(), deletions=()):
    deletions = [{"name": name, "mechanism": 1} for name in deletions]
    response = ask(node, "AlterUserScramCredentials", 0, upsertions=list(upsertions), deletions=deletions)
    return [result.error_code for result in response.results]


def login(user, password="password", mechanism="PLAIN"):
    return dict(
        security_protocol="SASL_PLAINTEXT", sasl_mechanism=mechanism, sasl_username=user, sasl_password=password
    )


def secured_cluster(directory):
    """A cluster, not yet started, whose nodes connect as a super user."""
    cluster = Cluster(directory, SECURED)
    for node in cluster.brokers.values():
        node.connect = As(node.port, "root").connect
    return cluster


def coordinator(cluster):
    broker, connection = cluster.at_coordinator("any")
    connection.socket.close()
    return cluster[broker]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with secured_cluster(tmp_path_factory.mktemp("authorization")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def home(cluster):
    """The broker that coordinates every group, and leads every topic that these checks make with `topic`."""
    return coordinator(cluster)


@pytest.fixture
def app(home):
    """A user without rights yet."""
    return As(home.port, f"app{next(_apps)}")


def topic(cluster, home, name):
    cluster.topic([(home.id,)], name)
    cluster.write(name, [b"a"])
    return topic_id(home, name)


def topic_id(node, name):
    return ask(node, "Metadata", 12, topics=[{"name": name}], allow_auto_topic_creation=False).topics[0].topic_id


def requests(name, id, group, doomed, open_id):
    """A request of every API about the topic and the group, and the rights of which any one is enough for it.

    The group's name is the transactional id too. The other rights of a request about several resources are on
    something called "open", which everyone may use. Whatever would delete or create a topic names `doomed`.
    """

    def partitions(topic=name, key="name", **fields):
        return [{key: topic, "partitions": [fields]}]

    def offsets(api, rights, topic, group):
        by_id = {"topic_id": id if topic == name else open_id}
        if api == "OffsetFetch":
            one = {"name": topic, "partition_indexes": [0]}
            groups = [{"group_id": group, "topics": [one | by_id]}]
            return api, rights, {"group_id": group, "topics": [one], "groups": groups}
        if api == "OffsetCommit":
            return api, rights, {"group_id": group, "topics": [partitions(topic, partition_index=0)[0] | by_id]}
        return api, rights, {"group_id": group, "topics": partitions(topic, partition_index=0)}

    def setting(api, rights, kind, resource, **more):
        flags = {} if api == "DescribeConfigs" else {"validate_only": True}
        return api, rights, {"resources": [{"resource_type": kind, "resource_name": resource} | more]} | flags

    def add_partitions(rights, transactional_id, topic):
        fields = producer | {"transactional_id": transactional_id, "topics": [{"name": topic, "partitions": [0]}]}
        return "AddPartitionsToTxn", rights, {f"v3_and_below_{field}": value for field, value in fields.items()}

    def add_offsets(rights, transactional_id, group):
        return "AddOffsetsToTxn", rights, producer | {"transactional_id": transactional_id, "group_id": group}

    def commit_in_transaction(rights, transactional_id, group, topic):
        fields = add_offsets(rights, transactional_id, group)[2] | {"topics": partitions(topic, partition_index=0)}
        return "TxnOffsetCommit", rights, fields

    def produce_in_transaction(rights, transactional_id, topic):
        records = flagged(batch([b"a"], times=[1], producer=(1 << 40, 0, 0)), TRANSACTIONAL)
        data = [{"name": topic, "partition_data": [{"index": 0, "records": records}]}]
        fields = {"transactional_id": transactional_id, "acks": -1, "timeout_ms": 9000, "topic_data": data}
        return "Produce", rights, fields

    producer = {"producer_id": 1 << 40, "producer_epoch": 0}
    indexes = [{"name": name, "partition_indexes": [0]}]
    wanted = [{"topic": name, "topic_id": id, "partitions": [{"partition": 0, "partition_max_bytes": 1000}]}]
    data = [{"name": name, "topic_id": id, "partition_data": [{"index": 0, "records": batch([b"a"], times=[1])}]}]
    new = {"name": doomed, "num_partitions": 1, "replication_factor": 1}
    member = {"group_id": group, "member_id": "absent"}
    log = [{"topic_name": "__cluster_metadata", "partitions": [{"partition_index": 0}]}]
    return [
        ("Produce", "topic-Write", {"transactional_id": None, "acks": 1, "timeout_ms": 9000, "topic_data": data}),
        ("Fetch", "topic-Read", {"replica_id": -1, "topics": wanted}),
        ("ListOffsets", "topic-Describe", {"topics": partitions(partition_index=0, timestamp=-1)}),
        ("Metadata", "topic-Describe", {"topics": [{"name": name}]}),
        ("OffsetForLeaderEpoch", "topic-Describe cluster-ClusterAction", {"topics": partitions(key="topic")}),
        ("CreateTopics", "topic-Create cluster-Create", {"topics": [new], "validate_only": True}),
        ("DeleteTopics", "topic-Delete cluster-Delete", {"topics": [{"name": doomed}]}),
        ("DeleteRecords", "topic-Delete", {"topics": partitions(partition_index=0, offset=0)}),
        ("CreatePartitions", "topic-Alter", {"topics": [{"name": name, "count": 1, "assignments": None}]}),
        setting("DescribeConfigs", "topic-DescribeConfigs", TOPIC, name, configuration_keys=None),
        setting("DescribeConfigs", "cluster-DescribeConfigs", 4, "", configuration_keys=None),
        setting("DescribeConfigs", "group-DescribeConfigs", 32, group, configuration_keys=None),
        setting("IncrementalAlterConfigs", "group-AlterConfigs", 32, group, configs=[]),
        setting("IncrementalAlterConfigs", "cluster-AlterConfigs", 8, "1", configs=[]),
        ("ListConfigResources", "cluster-DescribeConfigs", {}),
        *(
            setting(api, rights, kind, resource, configs=[])
            for api in ("AlterConfigs", "IncrementalAlterConfigs")
            for rights, kind, resource in (("topic-AlterConfigs", TOPIC, name), ("cluster-AlterConfigs", 4, ""))
        ),
        ("InitProducerId", "cluster-IdempotentWrite topic-Write", {"transactional_id": None}),
        ("FindCoordinator", "group-Describe", {"key": group, "coordinator_keys": [group]}),
        ("JoinGroup", "group-Read", member | {"protocol_type": "consumer"}),
        ("SyncGroup", "group-Read", member),
        ("Heartbeat", "group-Read", member),
        ("LeaveGroup", "group-Read", member | {"members": [{"member_id": "absent"}]}),
        ("DescribeGroups", "group-Describe", {"groups": [group]}),
        ("DeleteGroups", "group-Delete", {"groups_names": [f"{group}-absent"]}),
        offsets("OffsetCommit", "group-Read", "open", group),
        offsets("OffsetCommit", "topic-Read", name, "open"),
        offsets("OffsetFetch", "group-Describe", "open", group),
        offsets("OffsetFetch", "topic-Describe", name, "open"),
        offsets("OffsetDelete", "group-Delete", "open", f"{group}-absent"),
        offsets("OffsetDelete", "topic-Read", name, "open"),
        ("FindCoordinator", "id-Describe", {"key": group, "coordinator_keys": [group], "key_type": 1}),
        ("InitProducerId", "id-Write", {"transactional_id": group, "transaction_timeout_ms": 0}),
        add_partitions("id-Write", group, "shared"),
        add_partitions("topic-Write", "open", name),
        add_offsets("id-Write", group, "open"),
        add_offsets("group-Read", "open", group),
        commit_in_transaction("id-Write", group, "open", "open"),
        commit_in_transaction("group-Read", "open", group, "open"),
        commit_in_transaction("topic-Read", "open", "open", name),
        produce_in_transaction("id-Write", group, "shared"),
        produce_in_transaction("topic-Write", "open", name),
        ("EndTxn", "id-Write", producer | {"transactional_id": group}),
        ("DescribeTransactions", "id-Describe", {"transactional_ids": [group]}),
        ("DescribeTopicPartitions", "topic-Describe", {"topics": [{"name": name}]}),
        ("AddPartitionsToTxn", "cluster-ClusterAction", {"transactions": []}),
        ("DescribeProducers", "topic-Read", {"topics": indexes}),
        ("WriteTxnMarkers", "cluster-Alter cluster-ClusterAction", {"markers": [producer | {"topics": indexes}]}),
        ("DescribeQuorum", "cluster-Describe", {"topics": log}),
        ("UpdateFeatures", "cluster-Alter", {"feature_updates": [{"feature": "absent", "max_version_level": 0}]}),
        ("DescribeLogDirs", "cluster-Describe", {"topics": [{"topic": name, "partitions": [0]}]}),
        ("AlterReplicaLogDirs", "cluster-Alter", {"dirs": [{"topics": [{"name": name, "partitions": [0]}]}]}),
        ("ListPartitionReassignments", "cluster-Describe", {"topics": [{"name": name, "partition_indexes": [0]}]}),
        ("AlterPartitionReassignments", "cluster-Alter", {"topics": partitions(partition_index=0, replicas=None)}),
        ("ElectLeaders", "cluster-Alter", {"topic_partitions": [{"topic": name, "partitions": [0]}]}),
        ("DescribeAcls", "cluster-Describe", where("absent")),
        ("CreateAcls", "cluster-Alter", {"creations": [rule("unused", "Read", TOPIC, "unused")]}),
        ("DeleteAcls", "cluster-Alter", {"filters": [where("absent")]}),
        ("DescribeClientQuotas", "cluster-DescribeConfigs", {"components": [], "strict": False}),
        (
            "AlterClientQuotas",
            "cluster-AlterConfigs",
            {"entries": [{"entity": [{"entity_type": "user", "entity_name": "absent"}], "ops": []}]},
        ),
        ("DescribeUserScramCredentials", "cluster-Describe", {"users": None}),
        ("AlterUserScramCredentials", "cluster-Alter", {"deletions": [{"name": "absent", "mechanism": 1}]}),
    ]


@pytest.fixture(scope="module")
def walk(cluster, home):
    """For each API key, the rights that it takes, and a function that tells whether a user is refused."""
    id = topic(cluster, home, "walk")
    open_id = topic(cluster, home, "open")
    rules = [rule("*", "Read", TOPIC, "open"), *(rule("*", "All", kind, "open") for kind in (GROUP, TRANSACTIONAL_ID))]
    rules += [rule(user, "Write", TOPIC, "shared") for user in SPECIALISTS if user.startswith("id-")]
    for user in SPECIALISTS:
        kind, operation = user.split("-")
        rules.append(rule(user, operation, KINDS[kind], *(() if kind == "cluster" else ("walk", PREFIXED))))
    create(home, *rules)
    with home.connect() as connection:
        assert [connection.commit(group, "open", 1) for group in ("open", "walk-listed")] == [0, 0]

    until(lambda: not codes(ask(home, "FindCoordinator", 3, key="open", key_type=1)))
    keeper = cluster[ask(home, "FindCoordinator", 3, key="open", key_type=1).node_id]
    listed_id = {"transactional_id": "walk-listed", "transaction_timeout_ms": 9000}
    until(lambda: not codes(ask(keeper, "InitProducerId", 2, **listed_id)))

    def by_code(api, rights, fields, user, version):
        # Version 0 can only ask about a group.
        version = max(version, fields.get("key_type", 0))
        if api == "AddPartitionsToTxn":
            # From version 4 on, it is for brokers.
            version = max(version, 4) if "transactions" in fields else min(version, 3)
        if api == "Produce" and "topic_id" not in fields["topic_data"][0]:
            version = min(version, 12)
        response = ask(user, api, version, **fields)
        if api == "DescribeLogDirs" and version < 3:
            # It has no place for the error yet, and clients take an empty list for it.
            return not response.results
        found = codes(response)
        refusals = found & {*DENIED.values(), UNKNOWN_TOPIC_ID}
        expected = DENIED[KINDS[rights.split("-")[0]]]
        assert not refusals or found in ({expected}, {UNKNOWN_TOPIC_ID}), (api, version, user, found)
        return bool(refusals)

    def newer_heartbeat(user, version):
        body = b"\0\5walk\1" + pack("i", 0) + b"\0\0" + pack("i", -1) + b"\0" * (4 + version)
        with user.connect() as connection:
            return connection.call(CONSUMER_GROUP_HEARTBEAT, version, body).get("bih")[2] == GROUP_DENIED

    def newer_describe(user, version):
        with user.connect() as connection:
            return connection.call(CONSUMER_GROUP_DESCRIBE, version, b"\0\2\5walk\0\0").get("bibh")[3] == GROUP_DENIED

    def as_broker(user, version):
        wanted = [{"topic": "walk", "partitions": [{"partition": 0}]}]
        return codes(ask(user, "Fetch", min(version, 12), replica_id=2, topics=wanted)) == {TOPIC_DENIED}

    def unlisted(user, version):
        return "walk-listed" not in [group.group_id for group in ask(user, "ListGroups", version).groups]

    def unlisted_id(user, version):
        listed = ask(As(keeper.port, user.user), "ListTransactions", version).transaction_states
        return "walk-listed" not in [each.transactional_id for each in listed]

    def no_operations(user, version):
        response = ask(user, "DescribeCluster", version, include_cluster_authorized_operations=True)
        return not response.authorized_operations

    def refused_query(kind, **fields):
        return lambda user, _: user.query(kind, topic="walk", **fields).get("Err", {}).get("kind") == "denied"

    def may_not_unregister(user, version):
        with user.connect() as connection:
            answer = connection.call(64, version, b"\0" + pack("i", 999) + b"\0")
            return answer.get("bih")[2] == DENIED[KINDS["cluster"]]

    def may_not_move(user, _):
        answer = user.query("alter_moves", goal={"kind": "drain", "broker": 999}, action="cancel", timeout_ms=9000)
        return answer["Err"]["code"] == DENIED[KINDS["cluster"]]

    def may_not_list_brokers(user, _):
        with user.connect() as connection:
            return b'"Err"' in bytes(connection.call(PRIVATE, 0, b'{"version": 1, "query": "moves"}').data)

    def no_event(**subject):
        return lambda user, _: all(event["subject"] != subject for event in user.events())

    def not_in_overview(user, _):
        return user.query("overview", containing="walk", limit=9)["Ok"]["overview"]["matching"] == 0

    return [
        *(
            (message(f"{api}Request").API_KEY, rights, functools.partial(by_code, api, rights, fields))
            for api, rights, fields in requests("walk", id, "walk", "walk-absent", open_id)
        ),
        (1, "cluster-ClusterAction", as_broker),
        (16, "group-Describe cluster-Describe", unlisted),
        (60, "cluster-Describe", no_operations),
        (64, "cluster-Alter", may_not_unregister),
        (ADD_RAFT_VOTER, "cluster-Alter", lambda user, _: add_voter(user, -1, [])[0] == CLUSTER_DENIED),
        (REMOVE_RAFT_VOTER, "cluster-Alter", lambda user, _: remove_voter(user, -1)[0] == CLUSTER_DENIED),
        (66, "id-Describe", unlisted_id),
        (CONSUMER_GROUP_HEARTBEAT, "group-Read", newer_heartbeat),
        (CONSUMER_GROUP_DESCRIBE, "group-Describe", newer_describe),
        (PRIVATE, "topic-Describe", refused_query("partition", index=0)),
        (PRIVATE, "topic-Describe", refused_query("partitions")),
        (PRIVATE, "topic-Describe", refused_query("events")),
        (PRIVATE, "topic-Describe", not_in_overview),
        (PRIVATE, "cluster-Alter", may_not_move),
        (PRIVATE, "cluster-Describe", may_not_list_brokers),
        (PRIVATE, "topic-Describe", no_event(kind="topic", topic="walk")),
        (PRIVATE, "cluster-Describe", no_event(kind="cluster")),
    ]


@pytest.fixture(scope="module")
def served(home):
    """The versions of every API key, from the broker's own list. The old ones are refused in test_old_versions.py."""
    rows = ask(home, "ApiVersions", 0).api_keys
    advertised = {row.api_key: range(row.min_version, row.max_version + 1) for row in rows}
    coded = {message(f"{api}Request").API_KEY: versions(home, api) for api in ("Produce", *OLD)}
    return advertised | coded | {PRIVATE: range(1)}


def test_every_served_api_refuses_a_user_without_rights_in_every_version(home, walk, served):
    unchecked = set(served) - set(BEFORE_RULES) - set(NOT_BUILT) - {key for key, *_ in walk}
    assert not unchecked, f"say in this file which right these API keys take: {unchecked}"
    nobody = Staying(home.port, "nobody")
    for key, rights, is_refused in walk:
        for version in served[key]:
            assert is_refused(nobody, version), (key, version, rights)


def test_every_served_api_takes_exactly_its_right(home, walk, served):
    implying = {"Describe": ["Read", "Write", "Delete", "Alter"], "DescribeConfigs": ["AlterConfigs"]}
    users = [Staying(home.port, user) for user in SPECIALISTS]
    for key, rights, is_refused in walk:
        enough = set()
        for kind, operation in (right.split("-") for right in rights.split()):
            enough |= {f"{kind}-{held}" for held in ("All", operation, *implying.get(operation, []))}
        if "cluster-IdempotentWrite" in rights:
            enough |= {user for user in SPECIALISTS if user.startswith("id-")}
        admitted = {user.user for user in users if not is_refused(user, served[key][-1])}
        assert admitted == enough, (key, rights)


def raw(node, api, version, fields):
    """The bytes of a response, after its correlation id."""
    request = build(message(f"{api}Request"), fields, version=version)
    with node.connect() as connection:
        body = b"\0" * request.flexible_version_q(version) + bytes(request.encode())
        return bytes(connection.call(request.API_KEY, version, body).data[4:])


def test_a_hidden_topic_and_a_missing_one_get_the_same_bytes(cluster, home, walk, served):
    id = topic(cluster, home, "hidden")
    on_cluster = [rule("nosy", operation, CLUSTER) for operation in ("Describe", "DescribeConfigs")]
    create(home, *on_cluster, *(rule("nosy", "All", kind, "*") for kind in (GROUP, TRANSACTIONAL_ID)))
    with home.connect() as connection:
        assert connection.commit("open", "hidden", 1) == 0
    listings = [
        ("Metadata", {"topics": [{"name": None, "topic_id": id}]}, [12]),
        ("DeleteTopics", {"topics": [{"name": None, "topic_id": id}]}, [6]),
        ("DeleteTopics", {"topics": [{"name": None, "topic_id": id}, {"name": "hidden"}]}, [6]),
        ("Metadata", {"topics": None}, range(1, 14)),
        *(("DescribeTopicPartitions", {"response_partition_limit": limit}, [0]) for limit in (1, 2000)),
        ("OffsetFetch", {"group_id": "open", "topics": None}, range(2, 8)),
        ("OffsetFetch", {"groups": [{"group_id": "open", "topics": None}]}, [8, 9, 10]),
    ]

    def answers(user):
        asked = list(listings)
        for api, rights, fields in requests("hidden", id, "absent", "hidden", topic_id(home, "open")):
            # These two tell the free disk space and the time, and name no topic.
            changing = (
                {"DescribeLogDirs": [4, 5], "DescribeQuorum": [0, 1, 2]}.get(api, []) if user.user == "nosy" else []
            )
            asked.append((api, fields, [v for v in served[message(f"{api}Request").API_KEY] if v not in changing]))
        found = {(n, api, v): raw(user, api, v, fields) for n, (api, fields, each) in enumerate(asked) for v in each}
        found |= {kind: user.query(kind, topic="hidden", index=0) for kind in ("partition", "partitions", "events")}
        overview = user.query("overview", limit=100)["Ok"]["overview"]
        found |= {field: overview[field] for field in ("tally", "matching", "topics")}
        assert b"hidden" not in json.dumps(user.events()).encode() + raw(user, "DescribeLogDirs", 4, {"topics": None})
        return found

    users = [Staying(home.port, user) for user in ("nobody", "nosy")]
    # The first round leaves an offset in the group, which would make the next one differ.
    answers(users[1])
    while_it_exists = [answers(user) for user in users]
    assert not codes(ask(home, "DeleteTopics", 6, topics=[{"name": "hidden"}], timeout_ms=20_000))
    for user, before in zip(users, while_it_exists):
        after = answers(user)
        assert [key for key in before if before[key] != after[key]] == [], user
    assert home.connect().metadata("hidden")[1] == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_the_queries_of_the_views_need_their_rights_and_records_need_read(cluster, home, app):
    topic(cluster, home, "viewed")

    def allowed():
        partition = {"topic": "viewed", "index": 0, "limit": 5}
        answers = {
            "batches": app.query("log", **partition),
            "records": app.query("log", **partition, with_records=True),
            "trace": app.query("trace", **partition),
            "rebalances": app.query("rebalances", group="viewers"),
        }
        assert all(answer["Err"]["kind"] == "denied" for answer in answers.values() if "Err" in answer)
        found = {name: answer["Ok"] for name, answer in answers.items() if "Ok" in answer}
        assert "batches" not in found or found["batches"]["log"]["window"]["records"] == []
        assert "records" not in found or found["records"]["log"]["window"]["records"][0]["value"]["bytes"] == [97]
        return list(found)

    assert allowed() == []
    for rules, expected in [
        ([("Describe", TOPIC, "viewed"), ("Describe", GROUP, "viewers")], []),
        ([("DescribeConfigs", TOPIC, "viewed")], ["batches"]),
        ([("Describe", CLUSTER)], ["batches", "trace"]),
        ([("Describe", TOPIC, "*")], ["batches", "trace", "rebalances"]),
        ([("Read", TOPIC, "viewed")], ["batches", "records", "trace", "rebalances"]),
    ]:
        create(home, *(rule(app.user, *fields) for fields in rules))
        assert allowed() == expected


def test_lists_and_messages_name_no_hidden_topic(cluster, home, app):
    topic(cluster, home, "veiled.name")
    create(home, rule(app.user, "Describe", CLUSTER), rule(app.user, "Describe", GROUP, "veil"))
    create(home, rule(app.user, "Create", TOPIC, "veiled_name"))
    new = {"topics": [{"name": "veiled_name", "num_partitions": 1, "replication_factor": 1}]}
    subscription = pack("h", 0) + array([string("veiled.name")]) + pack("i", -1)
    protocols = [{"name": "range", "metadata": subscription}]
    joining = {"session_timeout_ms": 60_000, "protocol_type": "consumer", "protocols": protocols}
    joined = ask(home, "JoinGroup", 0, group_id="veil", member_id="", **joining)
    with home.connect() as connection:
        assert connection.sync("veil", joined.generation_id, joined.member_id) == 0
    asked = [("CreateTopics", 7, new), ("DescribeGroups", 5, {"groups": ["veil"]})]
    asked.append(("DescribeLogDirs", 4, {"topics": None}))
    for request in asked:
        assert b"veiled.name" in raw(home, *request) and b"veiled.name" not in raw(app, *request), request
    create(home, rule(app.user, "Describe", TOPIC, "veiled.name"))
    assert all(b"veiled.name" in raw(app, *request) for request in asked[1:])


def test_a_member_that_has_stopped_reading_a_hidden_topic_does_not_give_it_away(cluster, home, app):
    create(home, rule(app.user, "Describe", GROUP, "moved"), rule(app.user, "Describe", TOPIC, "plain"))
    owned = array(string(name) + array([pack("i", 0)]) for name in ("former", "plain"))
    subscription = pack("h", 1) + array([string("plain")]) + pack("i", 6) + b"former" + owned
    joining = {"group_id": "moved", "session_timeout_ms": 60_000, "protocol_type": "consumer"}
    joining["protocols"] = [{"name": "cooperative-sticky", "metadata": subscription}]
    member = ask(home, "JoinGroup", 8, member_id="", **joining).member_id
    for reason in ("new", "metadata has changed from {former=1}"):
        generation = ask(home, "JoinGroup", 8, member_id=member, reason=reason, **joining).generation_id
        with home.connect() as connection:
            assert connection.sync("moved", generation, member) == 0

    until(lambda: "former" in str(As(home.port, "root").events()))
    assert "member_rejoined" in str(app.events()) and "former" not in str(app.events())
    asked = "DescribeGroups", 5, {"groups": ["moved"]}
    assert subscription in raw(home, *asked)
    assert b"former" not in raw(app, *asked) and raw(app, *asked).count(b"plain") == 2


def test_one_request_gets_an_answer_for_each_topic(cluster, home, walk, app):
    topic(cluster, home, "mine")
    create(home, rule(app.user, "Read", TOPIC, "mine"))
    names = ["walk", "mine", "absent", "open"]
    topics = [{"name": name, "partitions": [{"partition_index": 0, "committed_offset": 7}]} for name in names]
    response = ask(app, "OffsetCommit", 9, group_id="open", generation_id_or_member_epoch=-1, topics=topics)
    assert [each.partitions[0].error_code for each in response.topics] == [TOPIC_DENIED, 0, TOPIC_DENIED, 0]
    topics = [{"name": name, "partition_indexes": [0]} for name in names]
    fetched = ask(app, "OffsetFetch", 7, group_id="open", topics=topics).topics
    found = {each.name: (each.partitions[0].error_code, each.partitions[0].committed_offset) for each in fetched}
    assert found == {"walk": (TOPIC_DENIED, -1), "mine": (0, 7), "absent": (TOPIC_DENIED, -1), "open": (0, 7)}


def test_a_first_use_creates_a_topic_only_with_the_right_to(home, app):
    def use():
        with app.connect() as connection:
            return connection.metadata("first-use", create=True)[1]

    create(home, rule(app.user, "Write", TOPIC, "first-use"))
    assert use() == TOPIC_DENIED and home.connect().metadata("first-use")[1] == Error.UNKNOWN_TOPIC_OR_PARTITION
    create(home, rule(app.user, "Create", TOPIC, "first-", PREFIXED))
    until(lambda: use() == 0)
    new = {"name": "first-made", "num_partitions": 1, "replication_factor": 1}
    (made,) = ask(app, "CreateTopics", 7, topics=[new], timeout_ms=20_000).topics
    assert (made.error_code, made.topic_config_error_code, made.configs) == (0, TOPIC_DENIED, [])


def test_authorized_operations_are_the_callers_own(cluster, home, app):
    def operations(field):
        return {name for name, code in CODES.items() if code in field}

    topic(cluster, home, "bits")
    create(home, rule(app.user, "Write", TOPIC, "bits"), rule(app.user, "Read", GROUP, "bits"))
    create(home, rule(app.user, "Alter", CLUSTER))
    flags = {"include_cluster_authorized_operations": True, "include_topic_authorized_operations": True}
    response = ask(app, "Metadata", 10, topics=[{"name": "bits"}], **flags)
    (group,) = ask(app, "DescribeGroups", 5, groups=["bits"], include_authorized_operations=True).groups
    assert operations(response.topics[0].authorized_operations) == {"Write", "Describe"}
    assert operations(response.authorized_operations) == {"Alter", "Describe"}
    assert operations(group.authorized_operations) == {"Read", "Describe"}


def test_a_rule_for_a_host_applies_only_there(cluster, home, app):
    topic(cluster, home, "hosts")
    with app.connect() as connection:
        for host, permission, error in (
            ("192.0.2.1", ALLOW, 29),
            ("::ffff:127.0.0.1", ALLOW, 0),
            ("127.0.0.1", DENY, 29),
        ):
            create(home, rule(app.user, "Read", TOPIC, "hosts", permission=permission, host=host))
            assert connection.fetch("hosts", 0).error == error


def test_denials_are_logged_but_do_not_flood_the_log(cluster, home, app):
    quiet = next(node for node in cluster.brokers.values() if node is not home)
    with As(quiet.port, app.user).connect() as connection:
        assert {connection.metadata(f"log\n{number}")[1] for number in range(200)} == {TOPIC_DENIED}
    lines = until(lambda: [line for line in quiet.output.read_text().splitlines() if app.user in line])
    assert lines[0].endswith(f"denied User:{app.user} at 127.0.0.1 the operation Describe on topic log\\n0")
    assert len(lines) < 50


def test_a_waiting_fetch_gets_nothing_once_its_right_is_withdrawn(cluster, home, app):
    topic(cluster, home, "withdrawn")
    create(home, rule(app.user, "Read", TOPIC, "withdrawn"))
    with app.connect() as connection:
        assert len(connection.fetch("withdrawn", 0).records) == 1
        connection.send(1, 11, fetch_request("withdrawn", 0, 1, wait_ms=10_000))
        assert not codes(ask(home, "DeleteAcls", 3, filters=[where(app.user)]))
        cluster.write("withdrawn", [b"secret"])
        fetched = fetch_response(connection.receive())
    assert (fetched.error, fetched.records) == (TOPIC_DENIED, [])


def test_a_stock_consumer_is_told_when_its_right_is_withdrawn(cluster, home, walk, app):
    """It fetches by the topic's id, and would stall in silence if that only became unknown."""
    topic(cluster, home, "streamed")
    create(home, rule(app.user, "Read", TOPIC, "streamed"))
    for node in cluster.brokers.values():
        assert listed(node, user=app.user) == ["streamed"]
    member = consumer(cluster, "open", **login(app.user))
    member.subscribe(["streamed"])
    assert take(member, 1)[0].value() == b"a"
    assert not codes(ask(home, "DeleteAcls", 3, filters=[where(app.user)]))
    cluster.write("streamed", [b"secret"])
    error = until(lambda: (polled := member.poll(0.1)) is not None and [polled.error()], 20)[0]
    assert error and error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED
    member.close()


def test_a_connection_that_has_lost_a_topic_cannot_tell_when_it_is_deleted(cluster, home, app):
    wanted = [{"topic_id": topic(cluster, home, "lost"), "partitions": [{"partition": 0}]}]
    create(home, rule(app.user, "Read", TOPIC, "lost"))
    staying = Staying(app.port, app.user)

    def errors():
        return [codes(ask(node, "Fetch", 17, topics=wanted)) for node in (staying, app)]

    assert errors() == [set(), set()]
    assert not codes(ask(home, "DeleteAcls", 3, filters=[where(app.user)]))
    assert errors() == [{TOPIC_DENIED}, {UNKNOWN_TOPIC_ID}]
    assert not codes(ask(home, "DeleteTopics", 6, topics=[{"name": "lost"}], timeout_ms=20_000))
    assert errors() == [{TOPIC_DENIED}, {UNKNOWN_TOPIC_ID}]


def test_the_reassignment_of_a_hidden_topic_is_not_listed(cluster, home, app):
    topic(cluster, home, "moving")
    create(home, rule(app.user, "Describe", CLUSTER))
    active = home.connect().active_controller()
    target = next(node for node in cluster.brokers.values() if node.id not in (home.id, active))
    target.pause()
    try:
        assert home.connect().reassign("moving", [home.id, target.id]) == 0
        found = [ask(node, "ListPartitionReassignments", 0, topics=None) for node in (home, app)]
    finally:
        target.resume()
    assert [(response.error_code, [t.name for t in response.topics]) for response in found] == [
        (0, ["moving"]),
        (0, []),
    ]


def test_describe_on_a_topic_is_enough_to_have_it_explained(cluster, home, walk, app):
    def explain(name):
        command = [BINARY, "explain", f"{name}/0", "--bootstrap-server", f"127.0.0.1:{home.port}"]
        command += ["--user", app.user]
        password = {"HIGHWATER_CLIENT_PASSWORD": "password"}
        return subprocess.run(command, env=password, capture_output=True, text=True, timeout=60)

    topic(cluster, home, "explained")
    assert alter_users(home, [upsertion(app.user, "password")]) == [0]
    create(home, rule(app.user, "Describe", TOPIC, "explained"))
    for node in cluster.brokers.values():
        assert listed(node, user=app.user) == ["explained"]
    done = explain("explained")
    assert done.returncode == 0 and "explained" in done.stdout, done.stderr
    hidden, missing = explain("walk"), explain("wilk")
    assert hidden.returncode != 0 and hidden.stderr.replace("walk", "wilk") == missing.stderr


def test_filters_select_rules_in_every_version(home, app):
    user = app.user
    rules = [rule(user, "Read", TOPIC, name, pattern) for name, pattern in (("f.a", 3), ("f.", 4), ("g", 4), ("*", 3))]
    rules += [rule(user, "Write", TRANSACTIONAL_ID, "f.a", host="0:0:0:0:0:0:0:1", permission=DENY)]
    for version in versions(home, "CreateAcls"):
        assert not codes(ask(home, "CreateAcls", version, creations=rules))
        find = functools.partial(listed, home, version, user=user)
        assert find() == ["*", "f.", "f.a", "f.a", "g"]
        assert find(name="f.a") == ["f.a", "f.a"] and find(name="f.", pattern=LITERAL) == []
        assert find(kind=TOPIC, name="f.a", pattern=MATCH) == ["*", "f.", "f.a"]
        assert find(host="::1") == find(permission=DENY) == find(operation=CODES["Write"]) == ["f.a"]
        filters = [where(user, pattern=PREFIXED), where(user, kind=0), where(user)]
        results = ask(home, "DeleteAcls", version, filters=filters).filter_results
        assert [(r.error_code, len(r.matching_acls)) for r in results] == [(0, 2), (INVALID_REQUEST, 0), (0, 5)]
        assert "0:0:0:0:0:0:0:1" in [deleted.host for deleted in results[2].matching_acls] and find() == []


def test_a_rule_that_could_never_apply_is_refused_by_itself(home, app):
    good = rule(app.user, "Read", TOPIC, "good")
    faults = [{field: ANY} for field in ("resource_type", "resource_pattern_type", "operation", "permission_type")]
    faults += [{"resource_pattern_type": MATCH}, {"resource_type": CLUSTER}, {"principal": app.user}]
    faults += [{"resource_name": name} for name in ("", "x" * 513, "\x1b[2J")]
    faults += [{"host": host} for host in ("localhost", "10.0.0.0/8")]
    results = ask(home, "CreateAcls", 3, creations=[good | fault for fault in faults] + [good]).results
    assert [result.error_code for result in results] == [INVALID_REQUEST] * len(faults) + [0]
    assert listed(home, user=app.user) == ["good"]


def test_the_history_says_who_changed_rules_and_users(home, walk):
    changer = As(home.port, "cluster-Alter")
    create(changer, rule("noted", "Read", TOPIC, "noted"))
    assert alter_users(changer, [upsertion("noted")]) == [0]

    def noted(user):
        return [event for event in As(home.port, user).events() if "noted" in json.dumps(event)]

    added, set_password = noted("cluster-Describe")
    assert added["change"]["kind"] == "rule_added"
    assert set_password["change"] == {"kind": "credential_set", "user": "noted", "mechanism": "SCRAM-SHA-256"}
    assert added["reason"] == {"kind": "requested", "principal": "User:cluster-Alter", "host": "127.0.0.1"}
    assert noted("topic-All") == []


def test_rules_and_users_outlive_the_controller_and_then_every_node(cluster, home, app):
    def logs_in(password):
        try:
            return bool(admin(cluster, **login("lasting", password, "SCRAM-SHA-256")).list_topics(timeout=2).brokers)
        except KafkaException:
            return False

    assert alter_users(home, [upsertion("lasting", "first")]) == [0]
    # More entries than lie between two snapshots.
    names = [f"lasting{number:02}" for number in range(13)]
    for name in names[:-1]:
        create(home, rule(app.user, "Read", TOPIC, name))
    active = cluster[home.connect().active_controller()]
    until(lambda: any(b"lasting00" in path.read_bytes() for path in active.data.rglob("*snapshot*") if path.is_file()))
    active.kill()
    other = next(node for node in cluster.brokers.values() if node.answers)
    create(other, rule(app.user, "Read", TOPIC, names[-1]))
    for node in cluster.brokers.values():
        node.kill()
    cluster.start()
    cluster.await_brokers()
    for node in cluster.brokers.values():
        assert listed(node, user=app.user) == names
        with As(node.port, app.user).connect() as connection:
            assert [connection.metadata(name)[1] for name in (names[0], names[-1], "other")] == [3, 3, TOPIC_DENIED]
    assert until(lambda: logs_in("first"))

    salted = upsertion("lasting", "first")["salted_password"]
    forms = [salted, salted.hex().encode(), ",".join(map(str, salted)).encode()]
    files = [path for node in cluster.brokers.values() for path in (node.output, *node.data.rglob("*"))]
    assert not [path for path in files if path.is_file() and any(form in path.read_bytes() for form in forms)]


def test_what_if_needs_describe_on_the_cluster_and_names_only_topics_that_the_caller_may_describe(cluster, home, app):
    def what_if(target="brokers", **fields):
        return app.query("what_if", fault="kill", targets=[target], limit=1000, **fields)

    shown, hidden = (cluster.topic([[home.id]]) for _ in range(2))
    create(home, rule(app.user, "Describe", TOPIC, shown))
    assert what_if()["Err"]["kind"] == "denied"
    create(home, rule(app.user, "Describe", CLUSTER))
    forecast = what_if()["Ok"]["what_if"]
    named = [line["topic"] for line in forecast["partitions"]]
    # Another check of this cluster lets everyone describe "open".
    assert [name for name in named if name != "open"] == [shown]
    assert forecast["totals"]["affected"] == len(named) and not forecast["covers_all_topics"]
    for name in hidden, "absent":
        assert what_if(topic=name)["Err"]["kind"] == "denied"
        assert what_if({"leader": {"topic": name, "index": 0}})["Err"]["kind"] == "denied"
    assert what_if({"group_coordinator": "any"})["Err"]["kind"] == "denied"
    create(home, rule(app.user, "Describe", GROUP, "any"))
    with app.connect() as connection:
        coordinator = until(lambda: connection.coordinator("any"))
    assert what_if({"group_coordinator": "any"})["Ok"]["what_if"]["nodes"] == [coordinator]
