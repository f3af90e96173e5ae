"""/metrics, under real traffic."""

import json
import re
import urllib.request

import pytest

from cluster import KAFKA_HOME, Cluster, free_port, until
from wire import Error

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka has no such route")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("metrics"))
    for node in cluster.brokers.values():
        node.http_port = free_port()
        node.config.write_text(f"{node.config.read_text()}http.listener=127.0.0.1:{node.http_port}\n")
    with cluster:
        yield cluster


def values(node, name, **labels):
    with urllib.request.urlopen(f"http://127.0.0.1:{node.http_port}/metrics", timeout=10) as response:
        rows = re.findall(rf"^highwater_{name}{{(.*)}} (\S+)$", response.read().decode(), re.MULTILINE)
    # A label's value is escaped as a JSON string is.
    wanted = [f"{label}={json.dumps(value)}" for label, value in labels.items()]
    return [float(value) for found, value in rows if all(label in found for label in wanted)]


def test_a_groups_lag_covers_partitions_on_other_brokers_and_its_name_stays_text(cluster):
    topic, group = cluster.topic([(1,), (2,), (3,)]), 'readers"} 1\nforged\\'
    coordinator, connection = cluster.at_coordinator(group)
    with connection:
        for partition in range(3):
            cluster.write(topic, [b"a", b"b", b"c"], partition)
            assert connection.commit(group, topic, 1, partition=partition) == Error.NONE
    until(lambda: values(cluster[coordinator], "group_lag_records", group=group, topic=topic) == [6])


def test_every_histogram_ends_with_an_infinite_bucket_that_holds_its_count(cluster):
    with urllib.request.urlopen(f"http://127.0.0.1:{cluster[1].http_port}/metrics", timeout=10) as response:
        text = response.read().decode()
    names = re.findall(r"^# TYPE (\w+) histogram$", text, re.MULTILINE)
    assert names
    for name in names:
        counts = re.findall(rf"^{name}_count{{(.*)}} (\d+)$", text, re.MULTILINE)
        infinite = re.findall(rf'^{name}_bucket{{le="\+Inf",(.*)}} (\d+)$', text, re.MULTILINE)
        assert counts and infinite == counts, text


def test_writes_are_counted_and_a_frozen_follower_lags(cluster):
    topic = cluster.topic([(1, 2)])
    cluster.write(topic, [b"first"])
    (before,) = values(cluster[1], "request_duration_seconds_count", api="Produce")
    cluster[2].pause()
    try:
        cluster.write(topic, [b"a", b"b"], acks=1)
        assert values(cluster[1], "replica_lag_records", topic=topic, follower="2") == [2]
        assert values(cluster[1], "request_duration_seconds_count", api="Produce") == [before + 1]
    finally:
        cluster[2].resume()
    until(lambda: values(cluster[1], "replica_lag_records", topic=topic, follower="2") == [0])
