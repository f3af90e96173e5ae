"""Faults between client and broker, as stock clients feel them."""

import contextlib
import itertools
import re
import signal
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import NewTopic
from kafka import KafkaProducer
from kafka.errors import NotEnoughReplicasError

import clients
from cluster import BINARY, KAFKA_HOME, stays, until
from schema import ask, versions
from test_lab import highwater, request
from wire import LATEST, Connection, Error, batch, produce_request, produce_response

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka has no lab")]
_topics = itertools.count()


class Lab:
    def __init__(self, address):
        self.address = address
        described = request(address, "GET", "/v1/cluster")[1]
        self.bootstrap = described["bootstrap_servers"]
        self.ports = {node["id"]: int(node["address"].split(":")[1]) for node in described["nodes"]}

    def fault(self, text):
        run = highwater("fault", *text.split(), "--lab", self.address)
        assert run.returncode == 0, run.stderr
        return run.stdout.strip()

    def faults(self):
        return request(self.address, "GET", "/v1/faults")[1]

    def fired(self):
        """How often the latest request fault has fired."""
        listed = self.faults()
        return [fault["fired"] for fault in listed["ended"] + listed["faults"] if fault["fired"] is not None][-1]

    def state(self, node):
        return request(self.address, "GET", f"/v1/node?target={node}")[1]["state"]

    def connect(self, broker=1, timeout=15):
        return Connection(self.ports[broker], timeout)

    def end(self, topic):
        with self.connect() as connection:
            error, offset = connection.list_offset(topic, LATEST)
        return None if error else offset

    def values(self, topic, broker=1):
        with self.connect(broker) as connection:
            return [record.value for record in connection.fetch(topic, 0).records]

    def producer(self, topic, **more):
        """A librdkafka producer that has written the record `first`."""
        producer = Producer(clients.settings(self, linger_ms=0, **more))
        assert send(producer, topic, b"first") is None
        return producer


def send(producer, topic, value):
    """Returns the error of the write."""
    errors = []
    producer.produce(topic, value, on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(60) == 0
    return errors[0]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    command = [BINARY, "up", "--port", "0", "--controllers", "1", "--data-dir", tmp_path_factory.mktemp("lab")]
    for setting in "replica.lag.time.max.ms=30000", "offsets.topic.num.partitions=3":
        command += ["--override", setting]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            yield Lab(next(found[1] for line in up.stdout if (found := re.search(r"break it at http://(\S+)", line))))
            up.send_signal(signal.SIGINT)
            assert up.wait(90) == 0
        finally:
            up.kill()


@pytest.fixture
def lab(running):
    yield running
    for fault in "heal", "resume all", "start all":
        running.fault(fault)
    assert highwater("wait", "healthy", "--brokers", 3, "-b", running.bootstrap, "--timeout", "90s").returncode == 0


@pytest.fixture
def topic(lab):
    """A new topic that broker 1 leads."""
    name = f"orders-{next(_topics)}"
    with lab.connect() as connection:
        assert connection.create_topic(name, assignment=[(1, 2, 3)]) == Error.NONE
    until(lambda: lab.end(name) == 0)
    return name


@pytest.mark.parametrize(("idempotent", "copies"), [(False, 2), (True, 1)])
def test_a_lost_reply_makes_a_duplicate_unless_the_producer_is_idempotent(lab, topic, idempotent, copies):
    producer = lab.producer(topic, enable_idempotence=idempotent)
    assert lab.fault("lose-reply produce") == "will lose the reply to the next produce request"
    assert send(producer, topic, b"x") is None
    assert (lab.fired(), lab.values(topic)) == (1, [b"first"] + [b"x"] * copies)


def test_a_failed_write_is_not_applied_and_the_count_runs_out(lab, topic):
    lab.fault(f"fail Produce not-enough-replicas --count 2 --topic {topic}")
    producer = KafkaProducer(bootstrap_servers=lab.bootstrap.split(","), retries=0, enable_idempotence=False)
    with contextlib.closing(producer):
        for value in b"a", b"b":
            with pytest.raises(NotEnoughReplicasError):
                producer.send(topic, value).get(30)
        producer.send(topic, b"c").get(30)
    assert (lab.fired(), lab.values(topic)) == (2, [b"c"])


def test_a_failed_commit_is_not_applied(lab, topic):
    offsets = [TopicPartition(topic, 0, 5)]
    with contextlib.closing(clients.consumer(lab, topic)) as consumer:
        consumer.commit(offsets=[TopicPartition(topic, 0, 1)], asynchronous=False)
        lab.fault("fail offset-commit OFFSET_METADATA_TOO_LARGE")
        with pytest.raises(KafkaException) as failure:
            consumer.commit(offsets=offsets, asynchronous=False)
        assert failure.value.args[0].code() == KafkaError.OFFSET_METADATA_TOO_LARGE
        assert consumer.committed(offsets, 30)[0].offset == 1


def test_a_fetch_by_topic_id_is_chosen_by_its_topic(lab, topic):
    lab.producer(topic)
    lab.fault("fail fetch TOPIC_AUTHORIZATION_FAILED --topic other")
    lab.fault(f"fail fetch NOT_LEADER_OR_FOLLOWER --topic {topic} --count 2")
    assert clients.consume(lab, topic, 1)[0].value() == b"first"
    listed = lab.faults()
    assert (listed["faults"][0]["fired"], listed["ended"][-1]["fired"]) == (0, 2)


@pytest.mark.parametrize("api", ["Produce", "Fetch", "ListOffsets", "Metadata"])
def test_another_codec_finds_the_error_in_every_version(lab, topic, api):
    node = SimpleNamespace(connect=lambda timeout: lab.connect(1, timeout))
    data = [{"index": 0, "records": batch([b"x"])}]
    fields, errors = {
        "Produce": (
            {"acks": 1, "topic_data": [{"name": topic, "partition_data": data}]},
            lambda response: response.responses[0].partition_responses,
        ),
        "Fetch": (
            {"topics": [{"topic": topic, "partitions": [{"partition": 0}]}]},
            lambda response: response.responses[0].partitions,
        ),
        "ListOffsets": (
            {"topics": [{"name": topic, "partitions": [{"partition_index": 0}]}]},
            lambda response: response.topics[0].partitions,
        ),
        "Metadata": ({"topics": [{"name": topic}]}, lambda response: response.topics),
    }[api]
    lab.fault(f"fail {api} 29 --count all")
    for version in versions(node, api):
        assert [item.error_code for item in errors(ask(node, api, version, **fields))] == [29], version


def test_a_delayed_answer_comes_late_for_a_write_that_is_stored_at_once(lab, topic):
    lab.fault("delay produce --delay 1h")
    with lab.connect() as connection:
        connection.send(0, 7, produce_request(topic, 0, batch([b"x"])))
        until(lambda: lab.fired() == 1)
        assert lab.values(topic) == [b"x"]
        connection.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            connection.socket.recv(1)
        assert lab.fault("heal") == "healed every link, and ended 1 request fault"
        connection.socket.settimeout(15)
        assert produce_response(connection.receive()) == (Error.NONE, 0)
        lab.fault("delay produce --delay 700ms")
        began = time.monotonic()
        assert connection.produce(topic, batch([b"y"])) == (Error.NONE, 1)
        assert time.monotonic() - began >= 0.7


@pytest.mark.parametrize(("idempotent", "tail"), [(False, [b"a"]), (True, [])])
def test_a_late_write_lands_behind_its_retry_unless_the_producer_is_idempotent(lab, topic, idempotent, tail):
    producer = lab.producer(topic, enable_idempotence=idempotent)
    lab.fault("late produce --delay 1h")
    assert [send(producer, topic, value) for value in (b"a", b"b")] == [None, None]
    assert lab.values(topic) == [b"first", b"a", b"b"]
    lab.fault("heal")
    expected = [b"first", b"a", b"b", *tail]
    until(lambda: lab.values(topic) == expected)
    stays(lambda: lab.values(topic) == expected, 0.5)


def test_a_leader_killed_after_its_append_never_answers_and_then_refuses_connections(lab, topic):
    lab.fault(f"on produce --after kill leader:{topic}/0")
    with lab.connect() as connection, pytest.raises(ConnectionError):
        connection.produce(topic, batch([b"x"]))
    until(lambda: lab.state(1) == "down")
    with pytest.raises(ConnectionRefusedError):
        lab.connect()


def test_after_means_after_the_append_when_the_followers_are_cut_off(lab, topic):
    lab.fault("cut 1 brokers")
    lab.fault("on produce --after kill 1")
    with lab.connect() as connection, pytest.raises(ConnectionError):
        # The broker's own answer would take longer than the connection's timeout.
        connection.produce(topic, batch([b"unreplicated"]), timeout_ms=60_000)
    assert lab.fired() == 1
    until(lambda: lab.state(1) == "down")


def test_a_leader_paused_after_its_append_answers_when_it_resumes(lab, topic):
    lab.fault("on produce --after pause 1")
    with lab.connect(timeout=0.5) as connection:
        connection.send(0, 7, produce_request(topic, 0, batch([b"x"]), acks=1))
        until(lambda: lab.state(1) == "paused")
        with pytest.raises(TimeoutError):
            connection.socket.recv(1)
        lab.fault("resume 1")
        connection.socket.settimeout(15)
        assert produce_response(connection.receive()) == (Error.NONE, 0)


def test_a_leader_killed_before_a_write_stores_nothing_and_the_retry_stores_one_copy(lab, topic):
    producer = lab.producer(topic, enable_idempotence=False)
    lab.fault("on produce --before kill 1")
    assert send(producer, topic, b"x") is None
    assert lab.state(1) == "down"
    assert [message.value() for message in clients.consume(lab, topic, 2)] == [b"first", b"x"]
    with contextlib.closing(clients.consumer(lab)) as consumer:
        assert consumer.get_watermark_offsets(TopicPartition(topic, 0), 30) == (0, 2)


def test_a_fault_that_on_cannot_apply_is_listed_and_lets_the_request_pass(lab, topic):
    lab.fault("on produce start 2")
    lab.producer(topic)
    assert "on produce --before start 2  (fired 1 time, and failed: node 2 is already running)" in lab.fault("list")


def test_an_isolated_client_waits_for_the_heal_and_others_go_on(lab, topic):
    billing, shipping = (lab.producer(topic, client_id=name) for name in ("billing", "shipping"))
    assert lab.fault("isolate client:billing") == "isolated client billing"
    billing.produce(topic, b"held")
    assert send(shipping, topic, b"free") is None
    assert billing.flush(0.5) == 1
    assert lab.fault("list").splitlines()[0] == "cut client:billing 1"
    lab.fault("heal client:billing")
    assert billing.flush(30) == 0
    assert lab.values(topic) == [b"first", b"first", b"free", b"held"]


def test_a_client_is_slowed_in_each_direction_or_cut_in_one(lab, topic):
    with lab.connect() as connection:
        lab.fault("slow client:acceptance brokers --delay 300ms")
        began = time.monotonic()
        assert connection.produce(topic, batch([b"slow"])) == (Error.NONE, 0)
        assert time.monotonic() - began >= 0.6
        lab.fault("heal")
        lab.fault("cut 1 client:acceptance --one-way")
        connection.send(0, 7, produce_request(topic, 0, batch([b"unheard"])))
        assert clients.consume(lab, topic, 2)[1].value() == b"unheard"
        connection.socket.settimeout(0.2)
        with pytest.raises(TimeoutError):
            connection.socket.recv(1)


def test_admin_commands_and_other_clients_do_not_use_up_a_fault(lab):
    lab.fault("fail create-topics POLICY_VIOLATION --client nobody")
    lab.fault("fail create-topics INVALID_CONFIG")
    assert highwater("topic", "create", "by-command", "-b", lab.bootstrap).returncode == 0
    assert lab.fault("list").splitlines()[:2] == [
        "fail create-topics POLICY_VIOLATION --client nobody  (fired 0 times)",
        "fail create-topics INVALID_CONFIG  (fired 0 times)",
    ]
    admin = clients.admin(lab)
    with pytest.raises(KafkaException) as failure:
        clients.result(admin.create_topics([NewTopic("by-program", 1)]))
    assert failure.value.args[0].code() == KafkaError.INVALID_CONFIG
    assert "by-program" not in admin.list_topics(timeout=30).topics


def test_options_belong_to_the_fault_that_they_follow(lab):
    lab.fault("--count 2 on end-txn --after fail produce 19 --count 3 --client a")
    lab.fault("on heartbeat slow 1 2 --delay 1s --one-way --client b")
    assert [fault["fault"] for fault in lab.faults()["faults"]] == [
        "on end-txn --after --count 2 fail produce NOT_ENOUGH_REPLICAS --client a --count 3",
        "on heartbeat --before --client b slow 1 2 --delay 1s --one-way",
    ]


def test_a_mistake_arms_nothing(lab):
    run = highwater("fault", "fail", "produce", "NOT_LEADER", "--lab", lab.address)
    assert run.returncode == 2 and "did you mean NOT_LEADER_OR_FOLLOWER?" in run.stderr
    for fault in "on produce kill 9", "cut client:a controllers", "kill client:a", "delay produse":
        assert request(lab.address, "POST", "/v1/faults", {"fault": fault})[0] == 400
    assert lab.faults()["faults"] == []


def test_garbage_closes_only_its_own_connection(lab, topic):
    with lab.connect() as bystander:
        for noise in b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64, bytes(64):
            with socket.create_connection(("127.0.0.1", lab.ports[1]), 15) as stranger:
                stranger.sendall(noise)
                with contextlib.suppress(ConnectionResetError):
                    assert stranger.recv(1) == b""
        assert bystander.produce(topic, batch([b"x"])) == (Error.NONE, 0)


def test_chaos_hits_its_checker_with_request_faults_and_finds_nothing():
    kinds = "lose-reply,fail,delay,late,on,cut-client"
    run = highwater("chaos", "--seed", 1, "--duration", "15s", "--faults", kinds, "--controllers", 1)
    assert run.returncode == 0 and re.search("fired [1-9]", run.stdout), run.stdout + run.stderr


def test_chaos_names_the_duplicates_that_lost_replies_make_at_acks_1(tmp_path):
    options = ["--seed", 1, "--duration", "4s", "--acks", 1, "--faults", "lose-reply", "--controllers", 1]
    run = highwater("chaos", *options, "--data-dir", tmp_path)
    assert run.returncode == 1 and re.search(r"duplicated +[1-9]", run.stdout), run.stdout + run.stderr


def test_a_throttled_client_is_muted_until_the_heal_and_then_has_its_own_quota_again(lab, topic):
    def quotas():
        return highwater("quota", "list", "-b", lab.bootstrap).stdout.split()[5:]

    assert highwater("quota", "set", "--for-client", "billing", "consumer_byte_rate=1GB", "-b", lab.bootstrap).stdout
    assert lab.fault("throttle client:billing --rate 1KB") == "throttled client billing to 1000 bytes per second"
    assert lab.fault("list").splitlines()[0] == "throttle client:billing --rate 1000"
    until(lambda: ask(SimpleNamespace(connect=lambda _: lab.connect()), "DescribeClientQuotas", 1).entries)
    throttles = []
    report = {"throttle_cb": lambda event: throttles.append(event.throttle_time)}
    producer = Producer(clients.settings(lab, client_id="billing") | report)
    assert send(producer, topic, bytes(100_000)) is None
    producer.produce(topic, b"muted")
    assert producer.flush(0.5) == 1 and max(throttles) > 90
    assert "ended the throttle of billing" in lab.fault("heal client:billing")
    assert producer.flush(30) == 0 and lab.faults()["faults"] == []
    assert quotas() == ["-", "billing", "-", "1000000000", "-"]
