"""Sets quotas and replication throttles with the requests that Kafka's tools send."""

from schema import ask

TOPIC, BROKER = 2, 4
SET, DELETE = 0, 1
DEFAULT = None
ENTITY_TYPES = {"user": "user", "client": "client-id", "ip": "ip"}


def entity(**names):
    return [{"entity_type": ENTITY_TYPES.get(kind, kind), "entity_name": name} for kind, name in names.items()]


def alter_quotas(node, who, version=1, validate_only=False, **values):
    """A value of None removes the quota. Returns the one result."""
    ops = [{"key": key, "value": float(value or 0), "remove": value is None} for key, value in values.items()]
    entries = [{"entity": who, "ops": ops}]
    (result,) = ask(node, "AlterClientQuotas", version, entries=entries, validate_only=validate_only).entries
    return result


def set_quotas(node, who, **values):
    """The quotas are in force on this node when it returns."""
    result = alter_quotas(node, who, **values)
    assert result.error_code == 0, result.error_message


def configure(node, kind, name, settings):
    """A value of None deletes the setting."""
    configs = [
        {"name": key, "config_operation": DELETE if value is None else SET, "value": value and str(value)}
        for key, value in settings.items()
    ]
    resources = [{"resource_type": kind, "resource_name": str(name), "configs": configs}]
    (response,) = ask(node, "IncrementalAlterConfigs", 1, resources=resources).responses
    return response.error_code


def set_rate(cluster, broker, side, rate):
    """`side` is "leader" or "follower"."""
    assert configure(cluster[broker], BROKER, broker, {f"{side}.replication.throttled.rate": rate}) == 0


def stored_bytes(node, topic, partitions):
    return sum(path.stat().st_size for partition in range(partitions) for path in node.segments(topic, partition))
