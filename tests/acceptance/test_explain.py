"""`highwater explain` and `highwater events`, through each state that a partition can be in."""

import json
import subprocess

import pytest
from confluent_kafka import ElectionType, TopicPartition

from clients import admin
from cluster import BINARY, until
from wire import Error, batch

pytestmark = pytest.mark.beyond


def run(cluster, *arguments, check=True):
    command = [BINARY, *arguments, "--bootstrap-server", cluster.bootstrap]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert not check or done.returncode == 0, done.stderr
    return done


def explained(cluster, topic, holds=lambda _: True):
    """Waits until the facts satisfy `holds`, and returns them with every sentence under "text"."""
    seen = [None]

    def check():
        seen[0] = json.loads(run(cluster, "explain", f"{topic}/0", "--json").stdout)
        return holds(seen[0])

    until(check, 60, seen, pause=0.1)
    facts = seen[0]
    sentences = [facts["summary"], *facts["paragraphs"], *(replica["text"] for replica in facts["replicas"])]
    print(*sentences, sep="\n", end="\n\n")
    return facts | {"text": " ".join(sentences)}


def column(facts, name):
    return [replica[name] for replica in facts["replicas"]]


def events(cluster, *arguments):
    return [json.loads(line) for line in run(cluster, "events", "--json", *arguments).stdout.splitlines()]


def test_a_healthy_partition_and_then_its_failover_are_explained(launch):
    cluster = launch(split=True)
    topic = cluster.topic(min_insync_replicas=2)
    cluster.write(topic, [b"a", b"b"])
    facts = explained(cluster, topic, lambda facts: column(facts, "answered") == [True] * 3)
    assert (facts["health"], facts["leader"], facts["high_watermark"]) == ("healthy", 1, 2)
    assert column(facts, "standing") == ["leader", "in_sync", "in_sync"]
    assert (column(facts, "log_end"), column(facts, "lag"), facts["accepts_acks_all"]) == ([2] * 3, [0] * 3, True)
    assert "Writes with acks=all are accepted" in run(cluster, "explain", f"{topic}/0").stdout
    for wrong, complaint in (f"{topic}/1", "has no partition 1"), ("absent/0", "no topic"), (topic, "orders/0"):
        done = run(cluster, "explain", wrong, check=False)
        assert done.returncode != 0 and complaint in done.stderr

    cluster[1].kill()
    facts = explained(cluster, topic, lambda facts: facts["leader"] == 2)
    assert (facts["health"], column(facts, "answered")) == ("under_replicated", [False, True, True])
    change = events(cluster, "--topic", topic)[-1]
    assert (change["before"]["leader"], change["after"]["leader"], change["election"]) == (1, 2, "in_sync")
    assert change["reason"]["broker"] == 1 and change["reason"]["text"] in facts["text"]


def test_a_lagging_follower_counts_down_to_its_eviction_and_writes_are_then_refused(launch):
    cluster = launch({"broker.session.timeout.ms": 120_000, "replica.lag.time.max.ms": 10_000}, split=True)
    topic = cluster.topic([(1, 2)], min_insync_replicas=2)
    cluster.write(topic, [b"a"])
    cluster[2].pause()
    cluster.write(topic, [b"b", b"c"], acks=1)
    facts = explained(cluster, topic, lambda facts: facts["replicas"][1]["evicted_in_ms"])
    assert (column(facts, "answered"), column(facts, "lag"), facts["high_watermark"]) == ([True, False], [0, 2], 1)
    assert "unless it catches up" in facts["text"]
    facts = explained(cluster, topic, lambda facts: facts["health"] == "under_min_isr")
    assert (facts["accepts_acks_all"], column(facts, "standing")) == (False, ["leader", "eligible"])
    assert events(cluster, "--topic", topic)[-1]["reason"]["duration_ms"] >= 10_000


def test_an_offline_partition_says_whom_it_waits_for_and_what_forcing_it_lost(launch):
    cluster = launch(split=True)
    topic = cluster.topic([(1, 2)])
    cluster.write(topic, [b"on both"])
    cluster[2].stop()
    cluster.write(topic, [b"only on 1", b"only on 1 too"])
    cluster[1].stop()
    facts = explained(cluster, topic, lambda facts: facts["health"] == "offline")
    assert (facts["waiting_for"], facts["forced_election"]) == ([1], None)
    cluster[2].start()
    facts = explained(cluster, topic, lambda facts: facts["forced_election"])
    assert (facts["waiting_for"], facts["forced_election"]) == ([1], {"leader": 2, "log_end": 1})
    assert "It waits for broker 1" in facts["text"] and facts["accepts_acks_all"] is False

    client = admin(cluster)
    assert list(client.elect_leaders(ElectionType.UNCLEAN, [TopicPartition(topic, 0)]).result(30).values()) == [None]
    facts = explained(cluster, topic, lambda facts: facts["leader"] == 2)
    assert (facts["loss"]["lost"], facts["loss"]["unknown_until"]) == (None, [1])
    assert "unknown until broker 1 returns" in facts["text"]
    cluster[1].start()
    facts = explained(cluster, topic, lambda facts: facts["loss"]["lost"] and facts["health"] == "healthy")
    assert (facts["loss"]["lost"], facts["loss"]["unknown_until"]) == ({"first": 1, "last": 2, "committed": 2}, [])
    (cut,) = (event for event in events(cluster) if event["kind"] == "truncated")
    assert (cut["broker"], cut["first_offset"], cut["last_offset"]) == (1, 1, 2)
    assert cluster.values(topic) == [b"on both"]


def test_a_replica_that_crashed_is_unverified_until_another_returns(launch):
    cluster = launch(split=True)
    topic = cluster.topic([(1, 2)], min_insync_replicas=2)
    cluster.write(topic, [b"a"])
    for broker in 2, 1:
        cluster[broker].kill()
    explained(cluster, topic, lambda facts: facts["waiting_for"] == [1, 2])
    cluster[1].start()
    facts = explained(cluster, topic, lambda facts: facts["forced_election"])
    assert (column(facts, "standing"), facts["waiting_for"]) == (["unverified", "eligible"], [2])
    cluster[2].start()
    assert explained(cluster, topic, lambda facts: facts["health"] == "healthy")["loss"] is None


def test_a_reassignment_says_whom_it_waits_for(launch):
    cluster = launch(split=True)
    topic = cluster.topic([(1, 2)])
    cluster[3].stop()
    with cluster[1].connect() as connection:
        assert connection.reassign(topic, [1, 3]) == Error.NONE
        assert connection.produce(topic, batch([b"a"]))[0] == Error.NONE
    facts = explained(cluster, topic, lambda facts: facts["reassigning_to"] == [1, 3])
    assert facts["health"] == "healthy" and "when broker 3 is in sync" in facts["text"]


def test_following_survives_the_loss_of_its_broker_without_gaps_or_repeats(launch, tmp_path):
    cluster = launch(split=True)
    output = tmp_path / "followed"

    def followed():
        return [json.loads(line) for line in output.read_text().split("\n")[:-1]]

    def catch_up():
        topic = cluster.topic([[n for n, node in cluster.brokers.items() if node.answers]])
        until(lambda: any(event.get("topic") == topic for event in followed()))

    command = [BINARY, "events", "--follow", "--json", "--bootstrap-server", f"127.0.0.1:{cluster[1].port}"]
    with output.open("w") as sink, subprocess.Popen(command, stdout=sink) as follower:
        try:
            catch_up()
            cluster[1].kill()
            catch_up()
            cluster[2].pause()
            catch_up()
            for broker in 2, 3:
                cluster[broker].kill()
            cluster[1].start()
            until(lambda: cluster.metadata("none", via=1)[0] == {1})
            catch_up()
        finally:
            follower.kill()
    seen = followed()
    assert [event["sequence"] for event in seen] == list(range(1, len(seen) + 1))
    assert events(cluster)[: len(seen)] == seen


def test_a_groups_name_cannot_control_the_terminal(launch):
    cluster = launch()
    group = "evil\x1b[2J\x9b31m\nforged"
    _, connection = cluster.at_coordinator(group)
    with connection:
        assert connection.join(group, connection.join(group)[2])[0] == Error.NONE
    until(lambda: any(event.get("group") == group for event in events(cluster)))
    for output in run(cluster, "events").stdout, run(cluster, "events", "--json").stdout:
        assert "evil" in output and all(line.isprintable() for line in output.split("\n"))
        assert not any(line.startswith("forged") for line in output.split("\n"))
