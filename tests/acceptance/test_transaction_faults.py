"""Transactions in every protocol version, with bad requests, at their limits, and when their coordinator is lost."""

import uuid

import pytest
from confluent_kafka import KafkaError as Code
from confluent_kafka import Producer

from cluster import Cluster, stays, until
from damage import drain, events, serves, single, stock_consumer
from schema import ask, versions
from test_authorization import codes
from test_transactions import (
    ABORT,
    COMMIT,
    CONTROL,
    GROUP,
    SETTINGS,
    TRANSACTIONAL,
    Hand,
    coordinator,
    group_offset,
    settled,
    stable_offset,
)
from wire import Error

STATE = "__transaction_state"
TRANSACTION_ABORTABLE = 120
ONE_COORDINATOR = SETTINGS | {"transaction.state.log.num.partitions": 1}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), SETTINGS) as started:
        yield started


def named(hand, **changes):
    return {"transactional_id": hand.name, "producer_id": hand.id, "producer_epoch": hand.epoch} | changes


def add(node, version, hand, topics, **changes):
    fields = named(hand, topics=[{"name": name, "partitions": indexes} for name, indexes in topics], **changes)
    response = ask(node, "AddPartitionsToTxn", version, **{f"v3_and_below_{key}": it for key, it in fields.items()})
    results = response.results_by_topic_v3_and_below
    return [partition.partition_error_code for topic in results for partition in topic.results_by_partition]


def write_marker(cluster, topic, hand, commit=False, version=1, **changes):
    marker = {"producer_id": hand.id, "producer_epoch": hand.epoch, "transaction_result": commit}
    marker |= {"topics": [{"name": topic, "partition_indexes": [0]}]} | changes
    leader = cluster.await_state(topic, lambda partition: partition.leader > 0).leader
    return codes(ask(cluster[leader], "WriteTxnMarkers", version, markers=[marker]))


def set_on_state_topic(cluster, name, value):
    resource = {"resource_type": 2, "resource_name": STATE, "configs": [{"name": name, "value": value}]}
    assert not codes(ask(cluster[1], "IncrementalAlterConfigs", 1, resources=[resource]))


def test_one_broker_with_an_empty_configuration_serves_transactions(tmp_path):
    with single(tmp_path) as node:
        node.start()
        assert serves(node)
        bootstrap = f"127.0.0.1:{node.port}"
        producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": "alone"})
        producer.init_transactions(30)
        for value, end in ((b"aborted", producer.abort_transaction), (b"committed", producer.commit_transaction)):
            producer.begin_transaction()
            producer.produce("first-use", value)
            assert producer.flush(30) == 0
            end(30)
        node.kill()
        node.start()
        assert serves(node)
        reader = stock_consumer(bootstrap, auto_offset_reset="earliest")
        reader.subscribe(["first-use"])
        assert [message.value() for message in drain(reader, 1, 30)[0]] == [b"committed"]


def test_every_version_runs_a_transaction_with_offsets(cluster):
    topic, group = cluster.topic(), str(uuid.uuid4())
    groups = cluster[coordinator(cluster, group, GROUP)]
    assert [versions(groups, api)[-1] for api in ("InitProducerId", "EndTxn", "TxnOffsetCommit")] == [5, 5, 5]
    for version in range(6):
        hand = Hand(cluster)
        node = cluster[coordinator(cluster, hand.name)]
        started = ask(node, "InitProducerId", version, transactional_id=hand.name, transaction_timeout_ms=60_000)
        assert (started.error_code, started.producer_id, started.producer_epoch) == (0, hand.id, hand.epoch + 1)
        hand.epoch += 1
        if version < 5:
            assert add(node, min(version, 3), hand, [(topic, [0])]) == [0]
            assert not codes(ask(node, "AddOffsetsToTxn", version, **named(hand, group_id=group)))
        assert hand.produce(topic, b"%d" % version, version=7 + version) == Error.NONE
        offsets = [{"name": topic, "partitions": [{"partition_index": 0, "committed_offset": version}]}]
        assert not codes(ask(groups, "TxnOffsetCommit", version, **named(hand, group_id=group, topics=offsets)))
        assert not codes(ask(node, "EndTxn", version, **named(hand, committed=True)))
        hand.await_completion()
        until(lambda: group_offset(cluster, group, topic) == (Error.NONE, version))
    assert settled(cluster, topic) == [b"%d" % version for version in range(6)]


def test_an_old_version_gets_the_error_that_it_knows(cluster):
    topic, hand = cluster.topic(), Hand(cluster)
    node = cluster[coordinator(cluster, hand.name)]
    assert [hand.produce(topic, b"x", version=v) for v in (10, 11)] == [Code.INVALID_TXN_STATE, TRANSACTION_ABORTABLE]
    stale = {"producer_epoch": hand.epoch}
    assert hand.init() == Error.NONE
    for version, error in ((1, Code.INVALID_PRODUCER_EPOCH), (2, Code.PRODUCER_FENCED)):
        assert add(node, version, hand, [(topic, [0])], **stale) == [error]
        assert codes(ask(node, "AddOffsetsToTxn", version, **named(hand, group_id="any", **stale))) == {error}
        assert codes(ask(node, "EndTxn", version, **named(hand, **stale))) == {error}
        renewal = named(hand, transaction_timeout_ms=1000, **stale)
        assert codes(ask(node, "InitProducerId", version + 2, **renewal)) == {error}


def test_a_bad_request_gets_its_error_and_changes_nothing(cluster):
    topic, other, hand = cluster.topic(), cluster.topic(), Hand(cluster)
    hand.write(topic, b"kept")
    node, before = cluster[coordinator(cluster, hand.name)], hand.describe()

    def init(**fields):
        return codes(ask(node, "InitProducerId", 4, **named(hand, transaction_timeout_ms=1000) | fields))

    assert init(transactional_id="") == init(producer_epoch=-1) == {Code.INVALID_REQUEST}
    assert init(transaction_timeout_ms=0) == init(transaction_timeout_ms=-1) == {Code.INVALID_TRANSACTION_TIMEOUT}
    assert init(producer_epoch=hand.epoch + 1) == {Code.PRODUCER_FENCED}
    for bad, error in (
        ((other, [1]), Code.UNKNOWN_TOPIC_OR_PART),
        (("absent", [0]), Code.UNKNOWN_TOPIC_OR_PART),
        ((STATE, [0]), Code.TOPIC_AUTHORIZATION_FAILED),
    ):
        assert add(node, 3, hand, [(other, [0]), bad]) == [Code.OPERATION_NOT_ATTEMPTED, error]
    assert add(node, 3, hand, [(other, [0])], producer_id=hand.id + 1) == [Code.INVALID_PRODUCER_ID_MAPPING]
    assert codes(ask(node, "EndTxn", 3, **named(hand, producer_id=-1))) == {Code.INVALID_PRODUCER_ID_MAPPING}
    elsewhere = next(broker for broker in cluster.brokers.values() if broker is not node)
    assert codes(ask(elsewhere, "EndTxn", 3, **named(hand))) == {Code.NOT_COORDINATOR}
    assert hand.produce(topic, b"marker", attributes=TRANSACTIONAL | CONTROL) == Code.INVALID_RECORD
    assert write_marker(cluster, topic, hand, commit=True) == {Code.INVALID_REQUEST}
    assert codes(ask(node, "ListTransactions", 2, transactional_id_pattern="(")) == {128}
    assert hand.describe() == before
    assert hand.end(COMMIT) == Error.NONE
    assert settled(cluster, topic) == [b"kept"]


def test_an_operator_aborts_a_transaction_in_all_its_partitions(cluster):
    one, other, hand = cluster.topic(), cluster.topic([(2, 3, 1)]), Hand(cluster)
    for topic in one, other:
        hand.write(topic, b"stuck")
        cluster.write(topic, [b"behind it"])
    assert not write_marker(cluster, one, hand)
    assert hand.end(COMMIT) == Code.PRODUCER_FENCED
    assert settled(cluster, one) == settled(cluster, other) == [b"behind it"]
    until(lambda: any(hand.name in line and "an operator" in line for line in events(cluster).splitlines()))


def test_a_marker_of_transaction_version_2_ends_only_the_transaction_of_the_epoch_before_its_own(cluster):
    topic, hand = cluster.topic(), Hand(cluster)
    assert hand.produce(topic, b"stuck", version=12) == Error.NONE
    assert write_marker(cluster, topic, hand, version=2, transaction_version=2) == {Code.INVALID_PRODUCER_EPOCH}
    assert stable_offset(cluster, topic) == 0
    assert not write_marker(cluster, topic, hand, version=2, transaction_version=2, producer_epoch=hand.epoch + 1)
    assert settled(cluster, topic) == []


@pytest.mark.parametrize("version, absent", [(4, Code.INVALID_TXN_STATE), (5, TRANSACTION_ABORTABLE)])
def test_the_brokers_form_of_add_partitions_adds_and_verifies(cluster, version, absent):
    topic, hand = cluster.topic([(1, 2, 3)] * 2), Hand(cluster)
    node = cluster[coordinator(cluster, hand.name)]

    def of(indexes, name=topic, **changes):
        return named(hand, topics=[{"name": name, "partitions": indexes}], **changes)

    asked = [of([0]), of([0, 1], verify_only=True), of([1, 7]), of([0], STATE), of([1], producer_id=hand.id + 1)]
    results = ask(node, "AddPartitionsToTxn", version, transactions=asked).results_by_transaction
    assert [[it.partition_error_code for it in each.topic_results[0].results_by_partition] for each in results] == [
        [Error.NONE],
        [Error.NONE, absent],
        [Code.OPERATION_NOT_ATTEMPTED, Error.UNKNOWN_TOPIC_OR_PARTITION],
        [Code.TOPIC_AUTHORIZATION_FAILED],
        [Code.INVALID_PRODUCER_ID_MAPPING],
    ]
    assert hand.produce(topic, b"added") == hand.end(COMMIT) == Error.NONE
    assert settled(cluster, topic) == [b"added"]


def test_a_producer_with_an_epoch_for_each_transaction_goes_on_after_a_timeout(cluster):
    topic, hand = cluster.topic(), Hand(cluster, timeout_ms=1500)
    assert hand.produce(topic, b"too slow", version=12) == Error.NONE
    until(lambda: hand.describe().transaction_state == "CompleteAbort")
    until(lambda: any(hand.name in line and "timeout" in line for line in events(cluster).splitlines()))
    assert hand.produce(topic, b"late", version=12) == Code.INVALID_PRODUCER_EPOCH
    node = cluster[coordinator(cluster, hand.name)]
    aborted = ask(node, "EndTxn", 5, **named(hand, committed=False))
    hand.epoch, hand.sequences = aborted.producer_epoch, {}
    assert hand.produce(topic, b"next", version=12) == Error.NONE
    assert not codes(ask(node, "EndTxn", 5, **named(hand, committed=True)))
    assert settled(cluster, topic) == [b"next"]


def test_new_ids_are_refused_at_the_limit_while_known_ones_go_on(launch):
    cluster = launch(ONE_COORDINATOR | {"transaction.memory.max.bytes": 1 << 20})
    topic, hand = cluster.topic(), Hand(cluster)
    node = cluster[coordinator(cluster, hand.name)]

    def init(number):
        name = f"{number}".ljust(30_000, "x")
        return codes(ask(node, "InitProducerId", 4, transactional_id=name, transaction_timeout_ms=1000))

    results = [init(number) for number in range(40)]
    assert not results[0] and results[-1] == {Code.POLICY_VIOLATION}
    hand.run(topic, b"still works", COMMIT)
    assert "transaction.memory.max.bytes" in node.output.read_text()


def test_transactions_are_refused_while_retention_could_delete_their_state(launch):
    cluster = launch(ONE_COORDINATOR)
    Hand(cluster)

    def find_with(policy):
        set_on_state_topic(cluster, "cleanup.policy", policy)
        return ask(cluster[1], "FindCoordinator", 3, key="any", key_type=1)

    assert "cleanup.policy=compact" in find_with("delete").error_message
    assert not codes(find_with("compact"))


@pytest.mark.parametrize("ended_by", ["leader", "operator"])
def test_a_transaction_that_its_coordinator_has_lost_is_aborted_by_the(launch, ended_by):
    """An unclean election takes the transaction from the coordinator's log, and leaves it open in the partition."""
    lossy = {"transaction.state.log.replication.factor": 2, "transaction.state.log.min.isr": 1}
    longest = {"transaction.max.timeout.ms": 8000} if ended_by == "leader" else {}
    cluster = launch(ONE_COORDINATOR | lossy | longest, split=True)
    hand = Hand(cluster, timeout_ms=8000)
    first = coordinator(cluster, hand.name)
    replicas = cluster.await_state(STATE, lambda partition: len(partition.isr) == 2).replicas
    (heir,), (holder,) = set(replicas) - {first}, set(cluster.brokers) - set(replicas)
    topic = cluster.topic([(holder,)])
    set_on_state_topic(cluster, "unclean.leader.election.enable", "true")
    cluster[heir].kill()
    cluster.await_state(STATE, lambda partition: partition.isr == {first}, via=first)
    hand.write(topic, b"orphan")
    cluster[first].kill()
    cluster.write(topic, [b"behind it"])
    cluster[heir].start()
    cluster.await_state(STATE, lambda partition: partition.leader == heir, via=holder, seconds=90)
    assert hand.describe().transaction_state == "Empty"
    if ended_by == "operator":
        stays(lambda: stable_offset(cluster, topic) == 0, 1)
        assert write_marker(cluster, topic, hand, producer_epoch=hand.epoch + 1) == {Code.INVALID_PRODUCER_EPOCH}
        assert not write_marker(cluster, topic, hand)
    assert settled(cluster, topic) == [b"behind it"]
    reason = "an operator" if ended_by == "operator" else "no coordinator knew of it"
    until(lambda: any("aborted its part" in line and reason in line for line in events(cluster).splitlines()))


def test_a_coordinator_that_an_eligible_replica_may_have_replaced_confirms_no_commit(launch):
    """It is alone in the ISR, so no follower would leave it. A commit would look like a repeat of the last one."""
    cluster = launch(ONE_COORDINATOR, split=True)
    hand = Hand(cluster)
    old = cluster[coordinator(cluster, hand.name)]
    others = [broker for broker in cluster.brokers.values() if broker is not old]
    hand.run(cluster.topic(), b"first", COMMIT)
    for broker in others:
        broker.stop()
    cluster.await_state(STATE, lambda partition: partition.isr == {old.id}, via=old.id)
    assert hand.end(ABORT) == Code.INVALID_TXN_STATE
    old.link.up.clear()
    assert codes(ask(old, "EndTxn", 3, **named(hand, committed=True))) == {Code.NOT_COORDINATOR}
