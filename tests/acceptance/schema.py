"""Requests of any version, through kafka-python's protocol classes: a codec that shares nothing with the broker's."""

from kafka.protocol import admin, consumer, metadata, producer

# The oldest and the newest stable version that Apache Kafka 4.3 has of each API that Highwater serves, by key.
KAFKA_4_3 = {
    0: ("Produce", 3, 13),
    1: ("Fetch", 4, 18),
    2: ("ListOffsets", 1, 11),
    3: ("Metadata", 0, 13),
    8: ("OffsetCommit", 2, 10),
    9: ("OffsetFetch", 1, 10),
    10: ("FindCoordinator", 0, 6),
    11: ("JoinGroup", 0, 9),
    12: ("Heartbeat", 0, 4),
    13: ("LeaveGroup", 0, 5),
    14: ("SyncGroup", 0, 5),
    15: ("DescribeGroups", 0, 6),
    16: ("ListGroups", 0, 5),
    17: ("SaslHandshake", 0, 1),
    18: ("ApiVersions", 0, 4),
    19: ("CreateTopics", 2, 7),
    20: ("DeleteTopics", 1, 6),
    21: ("DeleteRecords", 0, 2),
    22: ("InitProducerId", 0, 5),
    23: ("OffsetForLeaderEpoch", 2, 4),
    24: ("AddPartitionsToTxn", 0, 5),
    25: ("AddOffsetsToTxn", 0, 4),
    26: ("EndTxn", 0, 5),
    27: ("WriteTxnMarkers", 1, 2),
    28: ("TxnOffsetCommit", 0, 5),
    29: ("DescribeAcls", 1, 3),
    30: ("CreateAcls", 1, 3),
    31: ("DeleteAcls", 1, 3),
    32: ("DescribeConfigs", 1, 4),
    33: ("AlterConfigs", 0, 2),
    34: ("AlterReplicaLogDirs", 1, 2),
    35: ("DescribeLogDirs", 1, 5),
    36: ("SaslAuthenticate", 0, 2),
    37: ("CreatePartitions", 0, 3),
    42: ("DeleteGroups", 0, 2),
    43: ("ElectLeaders", 0, 2),
    44: ("IncrementalAlterConfigs", 0, 1),
    45: ("AlterPartitionReassignments", 0, 1),
    46: ("ListPartitionReassignments", 0, 0),
    47: ("OffsetDelete", 0, 0),
    48: ("DescribeClientQuotas", 0, 1),
    49: ("AlterClientQuotas", 0, 1),
    50: ("DescribeUserScramCredentials", 0, 0),
    51: ("AlterUserScramCredentials", 0, 0),
    55: ("DescribeQuorum", 0, 2),
    57: ("UpdateFeatures", 0, 2),
    60: ("DescribeCluster", 0, 2),
    61: ("DescribeProducers", 0, 0),
    64: ("UnregisterBroker", 0, 0),
    65: ("DescribeTransactions", 0, 0),
    66: ("ListTransactions", 0, 2),
    68: ("ConsumerGroupHeartbeat", 0, 1),
    69: ("ConsumerGroupDescribe", 0, 1),
    74: ("ListConfigResources", 0, 1),
    75: ("DescribeTopicPartitions", 0, 0),
    76: ("ShareGroupHeartbeat", 1, 1),
    # Kafka also has version 1, which adds a field that only its own controllers set when they add themselves.
    80: ("AddRaftVoter", 0, 0),
    81: ("RemoveRaftVoter", 0, 0),
    88: ("StreamsGroupHeartbeat", 0, 0),
}
# Served, but gone from the codec. test_old_versions.py sends them.
OLD = {
    "OffsetCommit": [1],
    "CreateTopics": [0, 1],
    "DeleteTopics": [0],
    "OffsetForLeaderEpoch": [0, 1],
    "DescribeAcls": [0],
    "CreateAcls": [0],
    "DeleteAcls": [0],
    "DescribeConfigs": [0],
    "AlterReplicaLogDirs": [0],
    "DescribeLogDirs": [0],
}


def message(name):
    return next(getattr(module, name) for module in (admin, consumer, metadata, producer) if hasattr(module, name))


def build(kind, fields, **more):
    """Nested structures are given as dictionaries."""

    def convert(name, value):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [build(kind.fields[name].data_class, item) for item in value]
        return build(kind.fields[name].data_class, value) if isinstance(value, dict) else value

    return kind(**{name: convert(name, value) for name, value in fields.items()}, **more)


def ask(node, api, version, **fields):
    """Sends one request, such as `ask(node, "Metadata", 12, topics=None)`, and returns the response."""
    request = build(message(f"{api}Request"), fields, version=version)
    flexible = request.flexible_version_q(version)
    with node.connect(30) as connection:
        reader = connection.call(request.API_KEY, version, b"\0" * flexible + bytes(request.encode()))
    body = bytes(reader.data[reader.at + (flexible and api != "ApiVersions") :])
    response = message(f"{api}Response").decode(body, version=version)
    # Decoding stops where the schema ends, and would not notice bytes after that.
    again = type(response)(version=version, **{name: getattr(response, name) for name in type(response).fields})
    assert len(again.encode()) == len(body), f"{api} v{version} has another size when it is encoded again"
    return response


def versions(node, api):
    """Every version that both the broker advertises and the codec has, which is all but Produce 0 to 2 and OLD."""
    request = message(f"{api}Request")
    (listed,) = (row for row in ask(node, "ApiVersions", 0).api_keys if row.api_key == request.API_KEY)
    return range(max(listed.min_version, request.valid_versions[0]), listed.max_version + 1)
