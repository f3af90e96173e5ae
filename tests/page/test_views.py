"""The Producer, Log, Group, Controller and One record views, against what a Kafka client sees. They share a cluster."""

import re
import socket
import struct
import threading
import time
import urllib.request
from contextlib import contextmanager

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewPartitions, NewTopic
from playwright.sync_api import expect

from support import LAPTOP, MARKUP, cluster, screenshot, until

KEYS = ["ann", "bob", "cho", "dev", "eve", MARKUP]
SETTINGS = {
    "log.initial.task.delay.ms": 0,
    "log.cleaner.backoff.ms": 100,
    # Retention never runs, so what it would take next stays to be seen.
    "log.retention.check.interval.ms": 3_600_000,
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.heartbeat.interval.ms": 300,
    "group.consumer.min.heartbeat.interval.ms": 300,
    "replica.lag.time.max.ms": 60_000,
}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    overrides = [f"--override={name}={value}" for name, value in SETTINGS.items()]
    with cluster(tmp_path_factory.mktemp("views"), *overrides) as started:
        started.admin = AdminClient({"bootstrap.servers": started.servers, "log_level": 0})
        yield started
        del started.admin


@pytest.fixture
def page(page):
    page.set_viewport_size(LAPTOP)
    yield page
    assert page.locator("img, b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]


def create(up, topic, partitions=1, **settings):
    config = {name.replace("_", "."): str(value) for name, value in settings.items()}
    up.admin.create_topics([NewTopic(topic, partitions, 3, config=config)])[topic].result(60)


def alter(up, topic, name, value):
    entry = ConfigEntry(name, str(value), incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    up.admin.incremental_alter_configs([resource])[resource].result(60)


def write(up, topic, *batches, **settings):
    """Sends each list of keys and values together, and returns the key, the partition and the offset of each."""
    producer = Producer({"bootstrap.servers": up.servers, "log_level": 0, "linger.ms": 1000} | settings)
    producer.list_topics(topic, 60)
    placed = []
    for batch in batches:
        for key, value in batch:
            producer.produce(topic, value, key, on_delivery=lambda error, message: placed.append(error or message))
        assert producer.flush(60) == 0
    return [(message.key().decode(), message.partition(), message.offset()) for message in placed]


def read(up, topic):
    """The offsets of the records that a consumer gets from partition 0."""
    consumer = Consumer({"bootstrap.servers": up.servers, "group.id": "unused", "enable.partition.eof": True})
    consumer.assign([TopicPartition(topic, 0, 0)])
    offsets = []
    while not (message := consumer.poll(60)).error():
        offsets.append(message.offset())
    consumer.unassign()
    return offsets


def expect_numbers(locator, attribute, wanted):
    """Waits until the elements have exactly these numbers in the attribute."""
    script = "(elements, name) => elements.map((element) => Number(element.getAttribute(name)))"
    deadline = time.monotonic() + 60
    while (found := locator.evaluate_all(script, attribute)) != list(wanted) and time.monotonic() < deadline:
        locator.page.wait_for_timeout(100)
    assert found == list(wanted)


def fact(page, name):
    return page.locator("#view .facts > div", has=page.locator("dt").get_by_text(name, exact=True)).locator("dd")


@pytest.mark.parametrize(("partitioner", "hash"), [("murmur2_random", "murmur2"), ("consistent_random", "CRC-32")])
def test_keys_are_drawn_in_their_partitions_and_move_as_foretold(page, up, partitioner, hash):
    topic = f"orders-{hash}"
    create(up, topic, 3)
    placed = write(up, topic, *[[(key, "a") for key in KEYS]] * 2, partitioner=partitioner)
    page.goto(f"{up.lab}#{topic}/0")
    page.get_by_role("button", name="Producer", exact=True).press("Enter")
    for partition in range(3):
        row = page.locator(f".partition-row[data-partition='{partition}']")
        here = sorted((offset, key) for key, index, offset in placed if index == partition)
        expect(row.locator(".chip")).to_have_text([key for _, key in here])
        hashed = page.locator(f"[data-partitioner=Hash] [data-partition='{partition}'] .chip")
        assert sorted(hashed.all_text_contents()) == sorted(key for _, key in here)
        expect(row.locator(".batch")).to_have_count(2 if here else 0)
    expect(page.locator("#view")).to_contain_text(f"the hash of the key decides ({hash}")
    expect(page.locator("[data-partitioner=Sticky]")).to_contain_text("3 batches")
    expect(page.locator("[data-partitioner=Round-robin]")).to_contain_text("9 batches")
    screenshot(page, f"producer-{hash}")

    page.get_by_label("Add more partitions").press("Enter")
    expect(page.locator("#view")).to_contain_text("If it had 5 partitions")
    moves = page.locator(".move").all()
    foretold = {move.locator(".chip").text_content(): int(move.get_attribute("data-after")) for move in moves}
    up.admin.create_partitions([NewPartitions(topic, 5)])[topic].result(60)
    expect(page.locator(".partition-row")).to_have_count(5)
    later = write(up, topic, [(key, "b") for key in KEYS], partitioner=partitioner)
    assert {key: partition for key, partition, _ in later} == foretold
    for key in KEYS:
        partitions = sorted({partition for other, partition, _ in placed + later if other == key})
        route = page.locator(".routes g", has=page.locator("title", has_text=key))
        expect(route).to_have_attribute("data-partitions", " ".join(map(str, partitions)))
    screenshot(page, f"producer-added-{hash}")


def test_the_cleaner_leaves_the_records_that_the_log_view_foretold(page, up):
    create(
        up, "prices", cleanup_policy="compact", segment_bytes=400, min_cleanable_dirty_ratio=1, index_interval_bytes=1
    )
    keys = ["tea", "jam", MARKUP]
    rounds = [[(key, f"{number}.00") for key in keys] for number in range(11)]
    alter(up, "prices", "min.compaction.lag.ms", 3_600_000)
    write(up, "prices", *rounds[:6], [("jam", None)], *[[it[0]] for it in rounds[6:]], rounds[0][::2])
    before = read(up, "prices")
    page.goto(f"{up.lab}#prices/0/log")
    expect_numbers(page.locator(".now [data-offset]"), "data-offset", before)
    expect_numbers(page.locator(".now .tombstone"), "data-offset", [18])
    expect(page.locator(".next")).to_contain_text("min.compaction.lag.ms")
    expect(page.locator(".segment").last).to_contain_text("active")
    screenshot(page, "log-young")

    active = int(page.locator(".segment").last.get_attribute("data-base"))
    page.locator(".segment").first.press("Enter")
    expect(page.locator(".indexes")).to_contain_text(re.compile(r"segment at 0.*5 → byte \d+"))
    expect(page.locator(".now [data-offset='0']")).to_have_attribute("title", re.compile("Offset 3 has the same key"))
    foretold = [int(cell.get_attribute("data-offset")) for cell in page.locator(".after [data-offset]").all()]
    assert [offset for offset in before if offset >= active] == [offset for offset in foretold if offset >= active]

    alter(up, "prices", "min.compaction.lag.ms", 0)
    after = until(lambda: len(left := read(up, "prices")) <= len(foretold) and left)
    assert after == foretold and 18 in after and len(after) < len(before)
    expect_numbers(page.locator(".now [data-offset]"), "data-offset", after)
    expect(page.locator(".segment").first).to_contain_text("compacted")
    screenshot(page, "log-cleaned")

    page.get_by_role("button", name="Replicas", exact=True).press("Enter")
    for broker in 1, 2, 3:
        expect_numbers(page.locator(f".log-row[data-broker='{broker}'] [data-offset]"), "data-offset", after)
    screenshot(page, "replicas-compacted")


def test_the_log_view_says_what_retention_takes_next_and_why(page, up):
    create(up, "clicks", segment_bytes=400)
    write(up, "clicks", *[[(key, "x" * 40) for key in KEYS[:5]]] * 4)
    page.goto(f"{up.lab}#clicks/0/log")
    expect_numbers(page.locator(".segment"), "data-base", [0, 5, 10, 15])
    expect(fact(page, "Log end")).to_have_text(str(len(read(up, "clicks"))))
    expect(page.locator(".next")).to_contain_text("The one with offsets 0–4 goes first: in 7 days")

    alter(up, "clicks", "retention.bytes", 500)
    expect(page.locator(".next")).to_contain_text(re.compile("delete offsets 0–9 next.*retention.bytes is 500 bytes"))
    expect_numbers(page.locator(".segment", has_text="deleted next"), "data-base", [0, 5])
    expect_numbers(page.locator(".after [data-offset]"), "data-offset", range(10, 20))
    screenshot(page, "log-retention")
    alter(up, "clicks", "retention.ms", 1)
    expect(page.locator(".next")).to_contain_text(re.compile("delete offsets 0–19 next.*retention.ms is 1 ms"))


@contextmanager
def member(up, topic, group, name, protocol):
    """A consumer that keeps polling, and commits nothing by itself."""
    settings = {"bootstrap.servers": up.servers, "group.id": group, "client.id": name, "group.protocol": protocol}
    settings |= {"enable.auto.commit": False, "auto.offset.reset": "earliest", "fetch.wait.max.ms": 50}
    consumer = Consumer(settings | ({"heartbeat.interval.ms": 300} if protocol == "classic" else {}))
    consumer.subscribe([topic])
    done = threading.Event()

    def poll():
        # The client serves one thread at a time, so the test's own calls need a pause between two polls.
        while not done.wait(0.02):
            consumer.poll(0.05)

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield consumer
    finally:
        done.set()
        thread.join()
        consumer.close()


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_a_group_shows_its_progress_and_each_step_of_a_rebalance(page, up, protocol):
    topic, group = f"jobs-{protocol}", f"{protocol}{MARKUP}"
    create(up, topic, 4)
    placed = write(up, topic, [(f"key{number}", "a") for number in range(40)])
    ends = [sum(partition == index for _, partition, _ in placed) for index in range(4)]
    with member(up, topic, group, "first", protocol) as first:
        until(lambda: [it.offset for it in first.position(first.assignment())] == ends)
        first.commit(offsets=[TopicPartition(topic, index, index + 1) for index in range(4)], asynchronous=False)
        page.goto(up.lab)
        page.locator("#groups button", has_text=group).press("Enter")
        for index, end in enumerate(ends):
            figures = page.locator(f"tr[data-partition='{topic}/{index}'] .figure")
            expect(figures).to_have_text([str(number) for number in (index + 1, end, end, end - index - 1)])
        expect(fact(page, "Lag")).to_have_text("30")

        with member(up, topic, group, MARKUP, protocol) as second:
            until(lambda: len(first.assignment()) == len(second.assignment()) == 2)
            described = up.admin.describe_consumer_groups([group])[group].result(60)
            expect(fact(page, "Coordinator")).to_have_text(f"broker {described.coordinator.id}")
            owned = {}
            for it in described.members:
                indexes = sorted(partition.partition for partition in it.assignment.topic_partitions)
                owned[it.client_id] = f"{topic}/{','.join(map(str, indexes))}"
                expect(page.locator(".member", has_text=it.client_id).locator(".owns")).to_have_text(
                    owned[it.client_id]
                )
            # The classic protocol's default is eager: a member gives up everything.
            given_up = f"{topic}/0,1,2,3" if protocol == "classic" else owned[MARKUP]
            story = f"B join.*A gives up {given_up}.*B gets {owned[MARKUP]}"
            expect(page.locator(".steps-table")).to_contain_text(re.compile(story))
            unread = page.locator(".steps-table tr", has_text="A gives up").locator(".nobody")
            expect(unread).to_have_count(4 if protocol == "classic" else 2)
            screenshot(page, f"group-{protocol}")


def test_a_record_is_followed_to_a_slow_replica_its_commit_and_a_consumer(page, up):
    create(up, "parcels")
    write(up, "parcels", [("unwatched", "a")])
    partition = up.admin.list_topics("parcels", 60).topics["parcels"].partitions[0]
    quick, slow = [broker for broker in partition.replicas if broker != partition.leader]
    page.goto(f"{up.lab}#parcels/0/record")
    expect(page.locator("[data-step=committed]")).to_contain_text("not noted")

    def micros(step):
        return int(page.locator(f"[data-step={step}][data-micros]").get_attribute("data-micros"))

    up.run("fault", "slow", str(partition.leader), str(slow), "--delay", "300ms")
    with member(up, "parcels", "couriers", MARKUP, "classic") as courier:
        until(lambda: [it.offset for it in courier.position(courier.assignment())] == [1])
        began = time.monotonic()
        [(_, _, offset)] = write(up, "parcels", [(MARKUP, "fragile")], acks="all")
        took = (time.monotonic() - began) * 1e6
        page.get_by_label(f"Follow offset {offset}").press("Enter")
        write(up, "parcels", [("hasty", "b")], acks=1)
        expect(page.get_by_label(f"Follow offset {offset + 1}")).to_be_visible()
        expect(fact(page, "Key")).to_have_text(MARKUP)
        expect(page.locator("[data-step=appended]")).to_contain_text(f"broker {partition.leader}")
        expect(page.locator("[data-step=fetched]")).to_contain_text(f"Fetched by {MARKUP}")
        steps = ["appended", "written", f"replica-{slow}", "committed", "acknowledged", "fetched"]
        times = [micros(step) for step in steps]
        assert times == sorted(times) and micros("written") < micros(f"replica-{quick}") <= micros("committed")
        assert 300_000 <= micros(f"replica-{slow}") and micros("acknowledged") <= took
        screenshot(page, "record")

        page.get_by_label(f"Follow offset {offset + 1}").press("Enter")
        expect(fact(page, "Key")).to_have_text("hasty")
        assert micros("acknowledged") + 300_000 <= micros("committed")
    up.run("fault", "heal")


def test_records_that_are_not_committed_have_the_colour_that_the_legend_gives_them(page, up):
    create(up, "pending")
    write(up, "pending", [("a", "a")])
    up.run("fault", "cut", "leader:pending/0", "follower:pending/0")
    write(up, "pending", [("b", "b")], acks=1)
    page.goto(f"{up.lab}#pending/0")
    drawn = page.locator(".log-row[data-standing=leader] rect.pending").evaluate("it => getComputedStyle(it).fill")
    expect(page.locator(".legend i.pending")).to_have_css("background-color", drawn)
    screenshot(page, "replicas")
    page.get_by_role("button", name="One record").press("Enter")
    expect(page.locator("[data-step=committed]")).to_contain_text("not yet")
    up.run("fault", "heal")
    expect(page.locator("[data-step=committed]")).to_have_attribute("data-done", "true")


@pytest.mark.parametrize("node", [1, 101])
def test_a_node_shows_batches_but_no_keys_or_values(page, up, node):
    topic = f"private-{node}"
    create(up, topic)
    write(up, topic, [("secret-key", "secret-value")] * 3)
    leader = up.admin.list_topics(topic, 60).topics[topic].partitions[0].leader
    for view in "producer", "log", "record":
        page.goto(f"{up.nodes[node]}#{topic}/0/{view}")
        expect(page.locator("#view")).to_contain_text("0–2")
        screenshot(page, f"node-{view}")
        route = f"/page/view/{view}?topic={topic}&index=0&broker={leader}&offset=0"
        assert b"secret" in urllib.request.urlopen(up.lab.rstrip("/") + route).read()
        answer = urllib.request.urlopen(up.nodes[node] + route).read()
        assert b"secret" not in answer and b"key_hashes" not in answer


def quorum(up):
    """The answer to Kafka's DescribeQuorum, which librdkafka does not have."""
    topics = b"\x02\x13__cluster_metadata\x02"
    request = struct.pack(">hhihb", 55, 0, 1, 0, 0) + topics + struct.pack(">ibbb", 0, 0, 0, 0)
    host, port = up.servers.split(",")[0].rsplit(":", 1)
    with socket.create_connection((host, port), 60) as connection, connection.makefile("rb") as answers:
        connection.sendall(struct.pack(">i", len(request)) + request)
        answer = answers.read(int.from_bytes(answers.read(4), "big"))
    if topics not in answer:
        return None
    _, _, leader, term, end = struct.unpack_from(">ihiiq", answer.partition(topics)[2])
    return {"leader": leader, "term": term, "committed": end - 1}


def test_the_voters_show_their_logs_an_election_and_the_loss_of_their_majority(page, up):
    page.goto(f"{up.lab}#/0/controller")
    before = quorum(up)
    expect(fact(page, "Active controller")).to_have_text(str(before["leader"]))
    expect(page.locator(".heartbeats-table tbody tr", has_text="ago")).to_have_count(3)
    page.get_by_role("button", name="Kill the active one").press("Enter")
    expect(page.locator(f"[data-voter='{before['leader']}']")).to_contain_text("no answer")
    after = until(lambda: (now := quorum(up)) and now["leader"] != before["leader"] and now)
    leader, term = after["leader"], after["term"]
    [other] = {101, 102, 103} - {leader, before["leader"]}
    expect(fact(page, "Term")).to_have_text(str(term))
    votes = page.locator(f".votes-table tr[data-term='{term}']")
    expect(votes).to_contain_text([f"{leader} stands", f"{other} votes for {leader}", f"{leader} has a majority"])
    until(lambda: fact(page, "Commit point").text_content() == str(quorum(up)["committed"]))
    for voter in leader, other:
        expect(page.locator(f"[data-voter='{voter}'] [data-entry]").last).to_have_attribute("data-term", str(term))
    screenshot(page, "controller")

    up.run("fault", "kill", str(other))
    expect(page.locator(f"[data-voter='{leader}']")).to_contain_text("no majority")
    expect(fact(page, "Active controller")).to_have_text("none")
    screenshot(page, "controller-no-majority")
    up.run("fault", "start", str(other))
    expect(page.locator("#view .heading")).to_contain_text("has a majority")
