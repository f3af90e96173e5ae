"""Transactions in `highwater explain`, `highwater events` and the metrics."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, NewTopic, ResourcePatternType
from confluent_kafka.admin import ResourceType as Resource

from clients import admin, result
from cluster import BINARY, Cluster, free_port, until
from test_access import MODULES, SECURED, login, sees_cluster
from test_explain import events, explained, run
from test_transactions import SETTINGS, begin, coordinator, lost_in_an_unclean_election, revive, settled, stock
from wire import pack

pytestmark = pytest.mark.beyond
WRITE_TXN_MARKERS = 27


def with_metrics(cluster):
    for node in cluster.brokers.values():
        node.http_port = free_port()
        node.config.write_text(f"{node.config.read_text()}http.listener=127.0.0.1:{node.http_port}\n")
    return cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with with_metrics(Cluster(tmp_path_factory.mktemp("cluster"), SETTINGS, split=True)) as started:
        yield started


def scrape(node):
    with urllib.request.urlopen(f"http://127.0.0.1:{node.http_port}/metrics", timeout=10) as response:
        return response.read().decode()


def gauges(node, topic):
    """The open transactions, the age of the oldest, and how far the topic's stable offset trails."""
    text = scrape(node)
    names = "open_transactions", "oldest_open_transaction_age_seconds", f'stable_offset_lag_records{{topic="{topic}"}}'
    return tuple(float(re.search(rf"^highwater_\w*{re.escape(name)} (\S+)$", text, re.MULTILINE)[1]) for name in names)


def held(cluster, topic, standing):
    return explained(cluster, topic, lambda facts: (facts["transaction"] or {}).get("standing") == standing)


def aborts(cluster, name):
    found = events(cluster)
    return [event for event in found if event["kind"] == "transaction_aborted" and event["transactional_id"] == name]


def abort_as_operator(leader, topic, transaction):
    """WriteTxnMarkers, version 1. Returns the partition's error code."""

    def one(item):
        return b"\2" + item

    partitions = one(bytes([len(topic) + 1]) + topic.encode() + one(pack("i", 0)) + b"\0")
    marker = pack("qh?", transaction["producer_id"], transaction["producer_epoch"], False) + partitions + pack("i", 0)
    with leader.connect() as connection:
        reader = connection.call(WRITE_TXN_MARKERS, 1, b"\0" + one(marker + b"\0") + b"\0")
    # The code is followed by the empty tagged fields of the partition, the topic, the marker and the response.
    return int.from_bytes(reader.data[-6:-4], "big")


def test_explain_names_the_holder_and_its_age_until_it_commits(cluster):
    topic, name = cluster.topic(), "till\n\x1b[2J"
    cluster.write(topic, [b"before"])
    first, second = stock(cluster, name, transaction_timeout_ms=90_000), stock(cluster, "later")
    assert "transaction" not in explained(cluster, topic)["text"]

    earliest = time.time()
    begin(first, topic, b"held")
    latest = time.time()
    begin(second, topic, b"held too")
    cluster.write(topic, [b"behind them"])
    facts = explained(cluster, topic, lambda facts: facts["transaction"]["age_ms"] >= 1500)
    transaction = facts["transaction"]
    assert (facts["last_stable_offset"], facts["high_watermark"]) == (1, 4)
    expected = {"transactional_id": name, "first_offset": 1, "standing": "ongoing", "others_open": 1}
    assert {key: transaction[key] for key in expected} == expected
    assert int(earliest * 1000) <= transaction["since_ms"] <= latest * 1000
    assert transaction["age_ms"] + transaction["times_out_in_ms"] == transaction["timeout_ms"] == 90_000
    text = run(cluster, "explain", f"{topic}/0").stdout
    assert "The last stable offset is 1, which is 3 below the high watermark" in text
    assert re.search(
        r"transaction of till\\n\\u\{1b\}\[2J \(producer \d+, epoch 0\) holds it. It began \d+ s ago", text
    )

    first.commit_transaction(30)
    facts = explained(cluster, topic, lambda facts: facts["last_stable_offset"] == 2)
    assert (facts["transaction"]["transactional_id"], facts["transaction"]["others_open"]) == ("later", 0)
    second.commit_transaction(30)
    facts = explained(cluster, topic, lambda facts: facts["transaction"] is None)
    assert facts["last_stable_offset"] == facts["high_watermark"] == 6
    assert "transaction" not in facts["text"] and "stable" not in facts["text"]


def test_a_transaction_that_ends_while_it_is_explained_is_not_said_to_hang(cluster):
    topic, producer, standings = cluster.topic(), stock(cluster, "busy", linger_ms=0), []

    def ended_meanwhile():
        facts = json.loads(run(cluster, "explain", f"{topic}/0", "--json").stdout)
        standings.append((facts["transaction"] or {}).get("standing"))
        return standings.count("ended") >= 3

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(until, ended_meanwhile, 120, standings)
        while not watching.done():
            begin(producer, topic, b"brief")
            producer.commit_transaction(30)
    assert "hanging" not in standings
    watching.result()


def test_the_metrics_rise_and_fall_on_the_leader_alone(cluster):
    topic, producer = cluster.topic([(1, 2, 3), (1, 3, 2)]), stock(cluster, "measured")
    assert gauges(cluster[1], topic) == (0, 0, 0)
    started = time.time()
    begin(producer, topic, b"held", partitions=(0, 1))
    cluster.write(topic, [b"behind it"])
    until(lambda: gauges(cluster[1], topic)[1] >= 1, pause=0.2)
    count, age, lag = gauges(cluster[1], topic)
    assert (count, lag) == (2, 3) and age <= time.time() - started
    assert "highwater_open_transactions 0\n" in scrape(cluster[2])
    assert not any("measured" in scrape(node) for node in cluster.brokers.values())
    producer.abort_transaction(30)
    until(lambda: gauges(cluster[1], topic) == (0, 0, 0))


def test_each_abort_that_the_producer_did_not_ask_for_is_an_event(cluster):
    topic = cluster.topic()
    willing = stock(cluster, "willing")
    begin(willing, topic, b"withdrawn")
    willing.abort_transaction(30)
    settled(cluster, topic)

    slow = stock(cluster, "slow", transaction_timeout_ms=3000)
    begin(slow, topic, b"too slow")
    settled(cluster, topic)

    replaced = stock(cluster, "replaced")
    begin(replaced, topic, b"replaced")
    stock(cluster, "replaced")
    settled(cluster, topic)

    unwanted = stock(cluster, "unwanted")
    begin(unwanted, topic, b"unwanted")
    transaction = held(cluster, topic, "ongoing")["transaction"]
    assert abort_as_operator(cluster[1], topic, transaction) == 0
    assert settled(cluster, topic) == []

    for name, kind, words in (
        ("slow", "transaction_timed_out", "it ran past its timeout of 3.0 s"),
        ("replaced", "producer_replaced", "another producer started with the same transactional id"),
        ("unwanted", "operator", "an operator asked for it"),
    ):
        (event,) = until(lambda: aborts(cluster, name), what=f"the abort of {name}", pause=0.1)
        assert (event["reason"]["kind"], event["reason"]["text"]) == (kind, words)
        line = f"aborted the transaction of {name} (producer {event['producer_id']}, epoch 0), because {words}"
        until(lambda: line in run(cluster, "events").stdout, what=line, pause=0.1)
    assert event["producer_id"] == transaction["producer_id"]
    assert aborts(cluster, "willing") == []


def test_what_an_unclean_election_aborts_is_listed_with_the_loss(cluster):
    topic, producer = cluster.topic([(1, 2)], unclean_leader_election_enable="true"), stock(cluster, "unlucky")
    begin(producer, topic, b"open at the election")
    producer_id = held(cluster, topic, "ongoing")["transaction"]["producer_id"]
    with lost_in_an_unclean_election(cluster, topic):
        cluster.write(topic, [b"lost"])
    revive(cluster, topic)

    (event,) = until(lambda: aborts(cluster, "unlucky"), pause=0.1)
    assert (event["topic"], event["partition"], event["reason"]["kind"]) == (topic, 0, "unclean_election")
    until(lambda: "because the unclean election for" in run(cluster, "events", "--topic", topic).stdout)
    expected = [{"transactional_id": "unlucky", "producer_id": producer_id, "producer_epoch": 0}]
    facts = explained(cluster, topic, lambda facts: facts["loss"]["aborted_transactions"] == expected)
    assert f"That election aborted the transaction of unlucky (producer {producer_id}, epoch 0)" in facts["text"]


def test_a_silent_coordinator_is_told_from_one_that_has_lost_the_transaction(tmp_path):
    alone = {"transaction.state.log.replication.factor": 1, "transaction.state.log.min.isr": 1}
    with with_metrics(Cluster(tmp_path, SETTINGS | alone, split=True)) as cluster:
        producer = stock(cluster, "forgotten", transaction_timeout_ms=240_000)
        owner = cluster[coordinator(cluster, "forgotten")]
        leader = cluster[owner.id % 3 + 1]
        topic = cluster.topic([(leader.id,)])
        begin(producer, topic, b"hangs")
        held(cluster, topic, "ongoing")

        owner.pause()
        cluster.bootstrap = f"127.0.0.1:{leader.port}"
        started = time.monotonic()
        text = run(cluster, "explain", f"{topic}/0").stdout
        assert time.monotonic() - started < 5
        assert "What will end it is unknown" in text and "transaction abort" not in text

        owner.kill()
        shutil.rmtree(owner.data)
        owner.start()
        transaction = held(cluster, topic, "hanging")["transaction"]
        assert transaction["transactional_id"] is None
        count, age, lag = gauges(leader, topic)
        assert (count, lag) == (1, 1) and age >= transaction["age_ms"] / 1000
        text = run(cluster, "explain", f"{topic}/0").stdout
        assert "It hangs: no coordinator knows of it." in text

        run(cluster, *re.search("To abort it now: highwater (.+)", text)[1].split())
        until(lambda: gauges(leader, topic) == (0, 0, 0))
        (event,) = until(lambda: aborts(cluster, None), pause=0.1)
        assert (event["topic"], event["producer_id"]) == (topic, transaction["producer_id"])
        assert event["reason"]["kind"] == "operator"


def test_a_caller_who_may_not_describe_the_id_is_never_told_it(tmp_path):
    cluster, root = Cluster(tmp_path, SETTINGS | SECURED), login("root", "r")
    cluster.await_brokers = lambda: until(lambda: sees_cluster(cluster, **root), 90)
    properties = tmp_path / "app.properties"
    jaas = f'{MODULES}.plain.PlainLoginModule required username="app" password="a";'
    properties.write_text(f"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config={jaas}\n")

    def as_app(*arguments):
        command = [BINARY, *arguments, "--bootstrap-server", cluster.bootstrap, "--command-config", properties]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout

    def allow_describing(kind, name):
        rule = ResourcePatternType.PREFIXED, "User:app", "*", AclOperation.DESCRIBE, AclPermissionType.ALLOW
        result(client.create_acls([AclBinding(kind, name, *rule)]))

    with cluster:
        client = admin(cluster, **root)
        result(client.create_topics([NewTopic("orders", 1, 3)]))
        allow_describing(Resource.TOPIC, "orders")
        allow_describing(Resource.TRANSACTIONAL_ID, "public")
        # The event of the public id comes last, so once it shows, the secret one's would too.
        for name in "secret", "public":
            replaced = stock(cluster, name, **root)
            begin(replaced, "orders", b"replaced")
            stock(cluster, name, **root)
        holder = stock(cluster, "secret", **root)
        begin(holder, "orders", b"held")

        until(lambda: "transaction of public" in as_app("events"), pause=0.1)
        until(lambda: "you need Describe on its transactional id" in as_app("explain", "orders/0"), pause=0.1)
        assert json.loads(as_app("explain", "orders/0", "--json"))["transaction"]["standing"] == "hidden"
        for command in ["events"], ["explain", "orders/0"]:
            for text in as_app(*command), as_app(*command, "--json"):
                assert "orders" in text and "secret" not in text

        allow_describing(Resource.TRANSACTIONAL_ID, "secret")
        until(lambda: "transaction of secret" in as_app("explain", "orders/0"), pause=0.1)
        until(lambda: "transaction of secret" in as_app("events"), pause=0.1)
