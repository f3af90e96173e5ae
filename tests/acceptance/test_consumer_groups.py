"""More of the consumer protocol: stock clients through migrations, bad requests, access rules and explanations."""

import contextlib
import json
import uuid

import kafka
import pytest
from confluent_kafka import ConsumerGroupType
from confluent_kafka import KafkaError as Code

from clients import PROTOCOLS, QUICK_MEMBERS, admin, consumer, result, take
from cluster import stays, until
from consumer_protocol import Member, describe_error
from schema import ask
from test_authorization import GROUP, PREFIXED, TOPIC, As, coordinator, create, rule, secured_cluster, topic_id
from test_explain import events, run
from test_groups import SIX, await_shares
from wire import Error

pytestmark = pytest.mark.beyond
SETTINGS = QUICK_MEMBERS | {"offsets.topic.num.partitions": 3, "group.initial.rebalance.delay.ms": 0}


def explained(cluster, group):
    return json.loads(run(cluster, "explain", f"group:{group}", "--json").stdout)


def causes(cluster, group):
    return [event["reason"]["kind"] for event in events(cluster) if event.get("group") == group]


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_stock_consumers_change_their_protocol_one_at_a_time_and_back(cluster, strategy):
    topic, owners, clashes = cluster.topic(SIX), {}, []

    def start(protocol):
        options = dict(partition_assignment_strategy=strategy) if protocol == "classic" else {}
        member, name = consumer(cluster, topic, group_protocol=protocol, **options), uuid.uuid4()

        def assigned(_, partitions):
            clashes.extend(p.partition for p in partitions if owners.setdefault(p.partition, name) != name)

        member.subscribe([topic], assigned, lambda _, partitions: [owners.pop(p.partition) for p in partitions])
        return member

    members, client = [start("classic"), start("classic")], admin(cluster)
    await_shares(members, [3, 3])
    for protocol, kind in (
        ("consumer", "CONSUMER"),
        ("consumer", "CONSUMER"),
        ("classic", "CONSUMER"),
        ("classic", "CLASSIC"),
    ):
        members.append(start(protocol))
        await_shares(members, [2, 2, 2])
        members.pop(0).close()
        await_shares(members, [3, 3])
        assert result(client.describe_consumer_groups([topic])).type == ConsumerGroupType[kind]
    for member in members:
        member.close()
    assert not clashes


def test_kafka_python_shares_a_group_with_a_member_of_the_consumer_protocol(cluster):
    topic = cluster.topic(SIX)
    options = dict(bootstrap_servers=cluster.bootstrap.split(","), group_id=topic, heartbeat_interval_ms=300)
    with contextlib.closing(consumer(cluster, topic, group_protocol="consumer")) as new:
        new.subscribe([topic])
        await_shares([new], [6])
        with contextlib.closing(kafka.KafkaConsumer(topic, **options)) as old:

            def shares():
                old.poll(500), new.poll(0.05)
                return [sorted(p.partition for p in member.assignment()) for member in (new, old)]

            until(lambda: shares() == [[0, 1, 2], [3, 4, 5]])


def test_a_stock_consumer_follows_its_pattern_to_new_and_replaced_topics(cluster):
    with contextlib.closing(consumer(cluster, "follower", group_protocol="consumer")) as member:
        member.subscribe([r"^news\..*"])
        for value in b"first", b"again":
            cluster.write(cluster.topic(name="news.today"), [value])
            assert take(member, 1)[0].value() == value
            client = admin(cluster)
            result(client.delete_topics(["news.today"]))
            until(lambda: (member.poll(0.05), not member.assignment())[1])


def test_a_stock_static_member_comes_back_to_its_partitions_in_the_same_epoch(cluster):
    topic = cluster.topic(SIX)

    def start(name):
        member = consumer(cluster, topic, group_protocol="consumer", group_instance_id=name)
        member.subscribe([topic])
        return member

    members = [start("one"), start("two")]
    await_shares(members, [3, 3])
    before = explained(cluster, topic)["generation"], members[0].assignment()
    members.pop(0).close()
    assert "static member one to come back" in " ".join(explained(cluster, topic)["waits_for"])
    members.append(start("one"))
    await_shares(members, [3, 3])
    assert (explained(cluster, topic)["generation"], members[1].assignment()) == before
    for member in members:
        member.close()


def test_a_bad_heartbeat_is_refused_with_its_cause_and_leaves_no_group(cluster):
    _, connection = cluster.at_coordinator("bad")
    for error, words, fields in (
        (Code.INVALID_REQUEST, "member id is empty", dict(id="")),
        (Code.INVALID_REQUEST, "below -2", dict(epoch=-3)),
        (Code.INVALID_REQUEST, "instance id", dict(epoch=-2)),
        (Code.INVALID_REQUEST, "empty list", dict(assigned={(bytes(16), 0)})),
        (Code.INVALID_REGULAR_EXPRESSION, "not valid", dict(pattern="(a{999}){999}")),
        (Code.INVALID_REGULAR_EXPRESSION, "limit is 4096", dict(pattern="a" * 5000)),
        (Code.UNKNOWN_MEMBER_ID, "", dict(epoch=1)),
    ):
        member = Member(**dict(connection=connection, group="bad", id="one", topics=["missing"]) | fields)
        assert member.beat() == error and words in member.message, member
    assert describe_error(connection, "bad") == Code.GROUP_ID_NOT_FOUND
    first_version = Member(connection, "bad", "", ["missing"], version=0)
    assert first_version.beat() == first_version.beat(full=False) == describe_error(connection, "bad") == Error.NONE
    assert first_version.id and first_version.epoch == 1 and not first_version.assigned


def test_offsets_by_topic_id_do_not_reach_a_later_topic_of_the_same_name(cluster):
    topic = cluster.topic()
    node = cluster[cluster.at_coordinator("ids")[0]]
    old = topic_id(node, topic)

    def commit(id):
        topics = [dict(topic_id=id, partitions=[dict(partition_index=0, committed_offset=7)])]
        (answer,) = ask(node, "OffsetCommit", 10, group_id="ids", topics=topics).topics
        return answer.topic_id, answer.partitions[0].error_code

    def fetch(*ids):
        topics = [dict(topic_id=id, partition_indexes=[0]) for id in ids] or None
        (group,) = ask(node, "OffsetFetch", 10, groups=[dict(group_id="ids", topics=topics)]).groups
        return {t.topic_id: (t.partitions[0].error_code, t.partitions[0].committed_offset) for t in group.topics}

    assert commit(old) == (old, Error.NONE)
    assert fetch(old) == fetch() == {old: (Error.NONE, 7)}
    client = admin(cluster)
    result(client.delete_topics([topic]))
    new = topic_id(node, cluster.topic(name=topic))
    assert commit(old) == (old, Code.UNKNOWN_TOPIC_ID)
    assert fetch(old, new) == {old: (Code.UNKNOWN_TOPIC_ID, -1), new: (Error.NONE, -1)}


def test_a_member_gets_only_the_topics_that_it_may_describe(tmp_path):
    with secured_cluster(tmp_path) as cluster:
        home = coordinator(cluster)
        shown, hidden = (topic_id(home, cluster.topic(name=name)).bytes for name in ("shop.orders", "shop.secret"))
        create(home, rule("app0", "Read", GROUP, "shop"), rule("app0", "Describe", TOPIC, "shop.orders"))
        app = As(home.port, "app0")
        assert Member(app.connect(), "shop", "named", ["shop.secret"]).beat() == Code.TOPIC_AUTHORIZATION_FAILED
        member = Member(app.connect(), "shop", "app", [], r"shop\..*")
        assert member.beat() == describe_error(member.connection, "shop") == Error.NONE
        assert member.assigned == {(shown, 0)}

        # Another member with the same pattern and more rights gives the first nothing more.
        root = Member(home.connect(), "shop", "root", [], r"shop\..*")
        assert root.beat() == Error.NONE and root.assigned == {(hidden, 0)}
        assert describe_error(member.connection, "shop") == Code.TOPIC_AUTHORIZATION_FAILED
        assert app.query("group", group="shop")["Err"]["kind"] == "denied"
        assert As(home.port, "nobody").query("group", group="absent")["Err"]["kind"] == "denied"
        root.epoch = -1
        assert root.beat() == Error.NONE
        stays(lambda: member.beat() == Error.NONE and member.assigned == {(shown, 0)}, 0.3)
        create(home, rule("app0", "Describe", TOPIC, "shop.", PREFIXED))
        until(lambda: member.beat() == Error.NONE and member.assigned == {(shown, 0), (hidden, 0)})


def test_a_handover_is_explained(cluster):
    topic = cluster.topic(SIX)
    _, connection = cluster.at_coordinator(topic)
    assert "there is no group" in run(cluster, "explain", f"group:{topic}", check=False).stderr
    first, second = (Member(connection, topic, name, [topic]) for name in ("first", "sec\x1bond"))
    assert first.beat() == second.beat() == first.beat(full=False) == Error.NONE

    def is_reported():
        assert first.beat(full=False) == second.beat() == Error.NONE
        return (explained(cluster, topic)["last_rebalance"] or {}).get("generation") == 2

    until(is_reported)
    facts, text = explained(cluster, topic), run(cluster, "explain", f"group:{topic}").stdout
    print(text)
    assert (facts["protocol"], facts["state"], facts["assignor"]) == ("consumer", "Reconciling", "uniform")
    assert [(m["owns"], m["gives_up"], m["gains"], m["awaited"]) for m in facts["members"]] == [
        ({topic: [0, 1, 2, 3, 4, 5]}, {topic: [3, 4, 5]}, {}, "revocation"),
        ({}, {}, {topic: [3, 4, 5]}, None),
    ]
    assert f"member first to give up {topic}/3-5, for up to" in text
    assert "to epoch 2, because member sec\\u{1b}ond joined." in text and "\x1b" not in text


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_group_of_stock_consumers_says_who_owns_what_and_why_it_rebalanced(cluster, protocol):
    topic = cluster.topic(SIX)
    members = [consumer(cluster, topic, group_protocol=protocol, client_id=name) for name in ("stays", "goes")]
    for count, sizes in (1, [6]), (2, [3, 3]):
        members[count - 1].subscribe([topic])
        if count == 2:
            # The first member is not polling, so it keeps the group waiting.
            members[1].poll(0.1)
            awaited = {"classic": "to poll and join again", "consumer": "to give up"}[protocol]
            until(lambda: awaited in " ".join(explained(cluster, topic)["waits_for"]))
        await_shares(members[:count], sizes)
    owned = {member["client_id"]: member["owns"][topic] for member in explained(cluster, topic)["members"]}
    assert [owned["stays"], owned["goes"]] == [sorted(p.partition for p in it.assignment()) for it in members]
    members.pop().close()
    await_shares(members, [6])
    until(lambda: causes(cluster, topic) == ["member_joined", "member_joined", "member_left"])
    facts = until(lambda: (facts := explained(cluster, topic))["last_rebalance"]["generation"] == 3 and facts)
    assert (facts["protocol"], facts["state"], facts["waits_for"]) == (protocol, "Stable", [])
    assert facts["last_rebalance"]["causes"][0].endswith(" left")
    members.pop().close()
