"""Administrative requests that name too much are refused, and those whose answer would be huge get a part of it."""

import pytest

from cluster import until
from schema import ask
from wire import Error, array, pack, string

pytestmark = pytest.mark.beyond
SETTINGS = {"offsets.topic.num.partitions": 1}
TOPIC, COORDINATOR_LOAD_IN_PROGRESS, POLICY_VIOLATION = 2, 14, 44


def test_a_request_may_name_50000_groups(cluster):
    def errors(count):
        with cluster.at_coordinator("any")[1] as connection:
            reader = connection.call(15, 0, array(string(f"g{n}") for n in range(count)))
        return set(reader.array(lambda: (reader.get("h"), [reader.string() for _ in range(4)], reader.get("i"))[0]))

    assert (errors(50_000), errors(50_001)) == ({Error.NONE}, {POLICY_VIOLATION})


def test_a_change_of_over_8_mib_changes_nothing(cluster):
    padding = [{"name": "retention.ms", "value": "1" * 32_000}]
    topics = [
        {"name": f"big-{n}", "num_partitions": 1, "replication_factor": 1, "configs": padding} for n in range(270)
    ]
    topics[0]["configs"] = []
    results = ask(cluster[1], "CreateTopics", 4, topics=topics, timeout_ms=20_000).topics
    assert {result.error_code for result in results} == {POLICY_VIOLATION} and "bytes" in results[0].error_message
    assert cluster.metadata("big-0", via=1)[1] == Error.UNKNOWN_TOPIC_OR_PARTITION


def test_offset_fetch_leaves_the_groups_after_16_mib_for_another_request(cluster):
    topic, groups = cluster.topic([(1,)] * 250), [f"wordy-{n}" for n in range(20)]
    broker, connection = cluster.at_coordinator("any")
    cluster.await_state(topic, bool, via=broker)
    offsets = array([string(topic) + array(pack("iq", index, 1) + string("x" * 4096) for index in range(250))])
    with connection:
        for group in groups:
            connection.call(8, 2, string(group) + pack("i", -1) + string("") + pack("q", -1) + offsets)

    def fetch(groups):
        answered = ask(cluster[broker], "OffsetFetch", 8, groups=[{"group_id": id, "topics": None} for id in groups])
        return [group.error_code or len(group.topics[0].partitions) for group in answered.groups]

    assert fetch(groups) == [250] * 16 + [COORDINATOR_LOAD_IN_PROGRESS] * 4
    assert fetch(groups[16:]) == [250] * 4


def test_describe_configs_stops_at_64_mib(launch):
    cluster, names = launch(), [f"wordy-{n}" for n in range(1200)]
    # A list may be long, and is described twice: as the value, and as its synonym.
    setting = array([string("leader.replication.throttled.replicas") + string(",".join(["0:1"] * 8000))])

    def errors(names):
        reader = connection.call(
            32, 1, array(pack("b", TOPIC) + string(name) + pack("i", -1) for name in names) + b"\1"
        )
        reader.get("i")
        return reader.array(lambda: described(reader))

    with cluster[1].connect(60) as connection:
        for first in range(0, len(names), 200):
            topics = array(string(name) + pack("ihi", 1, 1, 0) + setting for name in names[first : first + 200])
            connection.call(19, 4, topics + pack("i?", 50_000, False))
        until(lambda: errors(names[-1:]) == [Error.NONE])
        found = errors(names)
        answered = found.index(POLICY_VIOLATION)
        assert answered > 800 and found == [Error.NONE] * answered + [POLICY_VIOLATION] * (len(names) - answered)
        assert set(errors(names[answered:])) == {Error.NONE}


def described(reader):
    """Reads one resource of a DescribeConfigs response, and returns its error."""

    def setting():
        reader.string(), reader.string(), reader.get("?b?")
        reader.array(lambda: (reader.string(), reader.string(), reader.get("b")))

    error = reader.get("h")
    reader.string(), reader.get("b"), reader.string(), reader.array(setting)
    return error
