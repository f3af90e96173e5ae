"""Any request in any version, encoded by kafka-python from Kafka's own schemas."""

import re

from kafka.protocol.admin import groups
from kafka.protocol.consumer import group
from kafka.protocol.metadata import find_coordinator

from schema import OLD
from wire import Reader


def message_class(name):
    return next(getattr(module, name) for module in (group, groups, find_coordinator) if hasattr(module, name))


def advertised(connection, api):
    """The versions of an API that the broker lists, but for the old ones that the codec lacks."""
    reader = connection.call(18, 0, b"")
    reader.get("h")
    ranges = {key: range(low, high + 1) for key, low, high in reader.array(lambda: reader.get("hhh"))}
    return [version for version in ranges[message_class(f"{api}Request").API_KEY] if version not in OLD.get(api, [])]


def build(struct, schema, values):
    """Dictionaries in `values` stand for nested structs."""
    fields = {re.sub(r"(?<!^)([A-Z])", r"_\1", field["name"]).lower(): field for field in schema["fields"]}

    def nested(field, value):
        if "fields" not in field or value is None:
            return value
        return [build(getattr(struct, field["type"].removeprefix("[]")), field, item) for item in value]

    return struct(**{name: nested(fields[name], value) for name, value in values.items()})


def ask(connection, api, version, **values):
    """Sends one request and returns its response. Fields that the version lacks are left out."""
    kind = message_class(f"{api}Request")
    request = build(kind, kind.json, values)
    request.API_VERSION = version
    request.with_header(client_id="acceptance")
    connection.socket.sendall(request.encode(header=True, framed=True))
    frame = bytes(connection.read(Reader(connection.read(4)).get("i")))
    return message_class(f"{api}Response").decode(frame, version=version, header=True)
