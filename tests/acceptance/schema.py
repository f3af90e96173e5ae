"""Requests of any version, through kafka-python's protocol classes: a codec that shares nothing with the broker's."""

from kafka.protocol import admin, consumer, metadata, producer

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
    "DescribeLogDirs": [0],
}


def message(name):
    return next(getattr(module, name) for module in (admin, consumer, metadata, producer) if hasattr(module, name))


def build(kind, fields, **more):
    """Nested structures are given as dictionaries."""

    def convert(name, value):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return [build(kind.fields[name].data_class, item) for item in value]
        return value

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
