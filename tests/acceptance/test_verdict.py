"""`highwater verdict` on stock clients. Each kind of finding has a wrong program, and a right twin that is clean."""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
import uuid
from types import SimpleNamespace

import kafka
import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import NewTopic

from clients import admin, consume, consumer, result, settings, take
from cluster import BINARY, KAFKA_HOME, free_port, until
from schema import ask
from wire import Connection, batch

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka has no lab")]


def highwater(*arguments):
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True)


class Lab:
    def __init__(self, address):
        self.address = address
        self.bootstrap = self.get("cluster")["bootstrap_servers"]

    def get(self, path):
        with urllib.request.urlopen(f"http://{self.address}/v1/{path}") as response:
            return json.load(response)

    def run(self, *arguments):
        run = highwater(*arguments, "-b", self.bootstrap)
        assert run.returncode == 0, run.stderr

    def fault(self, text):
        run = highwater("fault", "--lab", self.address, *text.split())
        assert run.returncode == 0, run.stderr

    def topic(self, **config):
        name = f"t-{uuid.uuid4().hex[:8]}"
        client = admin(self, client_id="setup")
        config = {key.replace("_", "."): value for key, value in config.items()}
        result(client.create_topics([NewTopic(name, 1, config=config)]))
        # The first record shows that the leader serves, so that a fault is not spent on a refused write.
        send(producer(self, enable_idempotence=True), name, ["first"])
        return name

    def findings(self, *topics):
        """For each topic, the kind, the number of records and the offsets of its findings."""
        self.verdict = self.get("verdict")
        found = self.verdict["findings"]
        return [[(it["kind"], it["records"], it["offsets"]) for it in found if it["topic"] == name] for name in topics]

    def finding(self, topic):
        (found,) = (it for it in self.verdict["findings"] if it["topic"] == topic)
        return found

    def gaps(self, topic):
        return " ".join(gap for gap in self.verdict["gaps"] if topic in gap)


def start_lab(directory):
    command = [
        BINARY,
        "up",
        "--port",
        "0",
        "--controllers",
        "1",
        "--racks",
        "r1,r2,r3",
        "--data-dir",
        directory / "data",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            yield Lab(next(found[1] for line in up.stdout if (found := re.search(r"break it at http://(\S+)", line))))
            up.send_signal(signal.SIGINT)
            assert up.wait(90) == 0
        finally:
            up.kill()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One lab for the checks that break no node. They tell their findings apart by topic."""
    yield from start_lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def own_lab(tmp_path):
    yield from start_lab(tmp_path)


def producer(lab, **more):
    return Producer(settings(lab, **{"client_id": f"app-{uuid.uuid4().hex[:8]}", "linger_ms": 100} | more))


def python_producer(lab, **more):
    return kafka.KafkaProducer(bootstrap_servers=lab.bootstrap.split(","), **more)


def send(source, topic, values):
    """Sends the values, and returns the errors of their delivery reports."""
    errors = []
    source.list_topics(topic, timeout=30)
    for value in values:
        source.produce(topic, value, key=value, on_delivery=lambda error, _: errors.append(error))
    assert source.flush(60) == 0
    return [error for error in errors if error]


def member(lab, topic, group, **more):
    source = consumer(lab, group, **{"client_id": f"reader-{uuid.uuid4().hex[:8]}"} | more)
    source.subscribe([topic])
    return source


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_lost_reply_duplicates_unless_the_producer_is_idempotent(lab, codec):
    wrong, right = lab.topic(compression_type="lz4"), lab.topic(message_timestamp_type="LogAppendTime")
    for topic in wrong, right:
        lab.fault(f"lose-reply produce --topic {topic}")
        source = producer(lab, client_id="orders", enable_idempotence=topic == right, compression_type=codec)
        assert not send(source, topic, ["a" * 200, "b" * 200, "c" * 200])
    assert lab.findings(wrong, right) == [[("duplicated", 3, [[4, 6]])], []]
    found = lab.finding(wrong)
    assert (found["client"], found["library"], found["partition"]) == ("orders", "librdkafka", 0)
    assert found["cause"].startswith("lose-reply produce") and "enable.idempotence=true" in found["advice"]
    assert "offsets 1 to 3" in found["message"] and not lab.gaps(right)


def test_writes_by_topic_id_are_judged_although_the_topic_recompresses_them(lab):
    topic = lab.topic(compression_type="gzip")
    lab.fault(f"lose-reply produce --topic {topic}")
    port = int(lab.bootstrap.split(",")[0].rpartition(":")[2])
    listed = ask(SimpleNamespace(connect=lambda timeout: Connection(port, timeout)), "Metadata", 13, topics=None)
    (found,) = (it for it in listed.topics if it.name == topic)
    (port,) = (broker.port for broker in listed.brokers if broker.node_id == found.partitions[0].leader_id)
    leader = SimpleNamespace(connect=lambda timeout: Connection(port, timeout))
    data = [{"topic_id": found.topic_id, "partition_data": [{"index": 0, "records": batch([b"a" * 200])}]}]
    fields = {"transactional_id": None, "acks": -1, "timeout_ms": 20_000, "topic_data": data}
    with pytest.raises(ConnectionError):
        ask(leader, "Produce", 13, **fields)
    assert ask(leader, "Produce", 13, **fields).responses[0].partition_responses[0].base_offset == 2
    assert lab.findings(topic) == [[("duplicated", 1, [[2, 2]])]] and not lab.gaps(topic)


def test_a_late_request_duplicates_and_the_advice_is_in_kafka_pythons_words(lab):
    wrong, right = lab.topic(), lab.topic()
    for topic in wrong, right:
        lab.fault(f"late produce --topic {topic}")
        source = python_producer(lab, client_id=topic, enable_idempotence=topic == right, retries=10)
        source.send(topic, b"a").get(60)
        source.close()
    assert lab.findings(wrong, right) == [[("duplicated", 1, [[1, 1]])], []]
    assert "enable_idempotence=True" in lab.finding(wrong)["advice"]


def test_an_applications_retry_is_a_duplicate_and_equal_records_on_purpose_are_not(lab):
    wrong, right, retried = lab.topic(), lab.topic(), lab.topic()
    source = producer(lab, retries=0)
    lab.fault(f"lose-reply produce --topic {wrong}")
    assert send(source, wrong, ["order"]) and not send(source, wrong, ["order"])

    assert not send(source, right, ["ping"] * 3)
    lab.fault(f"lose-reply produce --topic {right}")
    assert send(source, right, ["ping"]) and not send(source, right, ["ping"] * 3)

    source = producer(lab)
    assert not send(source, retried, ["ping"] * 3)
    lab.fault(f"lose-reply produce --topic {retried}")
    assert not send(source, retried, ["ping"] * 2) and not send(source, retried, ["ping"])
    assert lab.findings(wrong, right, retried) == [[("duplicated", 1, [[2, 2]])], [], [("duplicated", 2, [[6, 7]])]]
    assert "the application sent it again" in lab.finding(wrong)["message"]


def test_an_equal_record_that_waited_behind_a_failed_one_is_no_duplicate(lab):
    topic = lab.topic()
    source = producer(lab, retries=0, batch_num_messages=1, max_in_flight=1)
    lab.fault(f"delay produce --topic {topic} --delay 1s")
    lab.fault(f"lose-reply produce --topic {topic}")
    for value in "slow", "tick", "tick":
        source.produce(topic, value)
        time.sleep(0.01)
    assert source.flush(60) == 0
    assert lab.findings(topic) == [[]]
    assert [record.value() for record in consume(lab, topic, 4)][2:] == [b"tick", b"tick"]


def test_a_retry_is_overtaken_unless_the_producer_is_idempotent(lab):
    wrong, right = lab.topic(), lab.topic()
    for topic in wrong, right:
        source = producer(lab, enable_idempotence=topic == right, batch_num_messages=1)
        assert not send(source, topic, ["a"])
        # The failure is answered behind a delayed reply, so the third record is under way by then.
        lab.fault(f"delay produce --topic {topic}")
        lab.fault(f"fail produce NOT_ENOUGH_REPLICAS --topic {topic}")
        assert not send(source, topic, ["b", "c", "d"])
    assert lab.findings(wrong, right) == [[("reordered", 1, [[4, 4]])], []]
    assert "NOT_ENOUGH_REPLICAS" in lab.finding(wrong)["cause"]


def test_a_refused_record_is_reported_unless_it_is_sent_again_somewhere(lab):
    wrong, unconfirmed, retried, forwarded, dead_letters = (lab.topic() for _ in range(5))
    for topic, options in (
        (wrong, {"retries": 0}),
        (unconfirmed, {"acks": 0}),
        (retried, {}),
        (forwarded, {"retries": 0}),
    ):
        lab.fault(f"fail produce NOT_ENOUGH_REPLICAS --topic {topic}")
        source = python_producer(lab, client_id=topic, enable_idempotence=False, **options)
        sent = source.send(topic, topic.encode(), key=b"order-7")
        source.flush()
        assert sent.failed() == (topic in (wrong, forwarded))
        if topic == forwarded:
            source.send(dead_letters, topic.encode(), key=b"order-7").get(60)
        source.close()
    refused = [("refused", 1, [])]
    assert lab.findings(wrong, unconfirmed, retried, forwarded) == [refused, refused, [], []]
    assert "NOT_ENOUGH_REPLICAS" in lab.finding(wrong)["message"] and "order-7" in lab.finding(wrong)["message"]
    assert 'acks="all"' in lab.finding(unconfirmed)["advice"]


def test_a_record_that_is_still_being_retried_is_a_gap(lab):
    topic = lab.topic()
    lab.fault(f"fail produce NOT_ENOUGH_REPLICAS --topic {topic} --count 100000")
    source = producer(lab)
    source.produce(topic, "a")
    assert source.flush(2) == 1
    assert lab.findings(topic) == [[]] and "may still be retrying 1 record" in lab.gaps(topic)
    lab.fault("heal")
    assert source.flush(60) == 0
    assert lab.findings(topic) == [[]] and not lab.gaps(topic)


def test_an_aborted_transaction_is_neither_a_duplicate_nor_skipped(lab):
    topic = lab.topic()
    source = producer(lab, transactional_id=topic)
    source.init_transactions(60)
    for end in source.abort_transaction, source.commit_transaction, source.abort_transaction:
        source.begin_transaction()
        lab.fault(f"lose-reply produce --topic {topic}")
        assert not send(source, topic, ["a", "b"])
        end(60)
    reader = member(lab, topic, topic, isolation_level="read_committed")
    assert [message.value() for message in take(reader, 3)] == [b"first", b"a", b"b"]
    reader.commit(offsets=[TopicPartition(topic, 0, 10)], asynchronous=False)
    reader.close()
    assert lab.findings(topic) == [[]] and not lab.gaps(topic)


def test_deleted_records_and_a_deleted_topic_are_not_lost(lab):
    trimmed, replaced = lab.topic(), lab.topic()
    source, client = producer(lab), admin(lab)
    assert not send(source, trimmed, "abc") and not send(source, replaced, "abc")
    result(client.delete_records([TopicPartition(trimmed, 0, 4)]))
    lab.run("topic", "delete", replaced)
    lab.run("topic", "create", replaced)
    assert not send(producer(lab), replaced, "d")
    assert lab.findings(trimmed, replaced) == [[], []]
    assert "up to 4 records" in lab.gaps(trimmed) and "up to 4 records" in lab.gaps(replaced)


@pytest.mark.parametrize("how", ["member", "transaction", "kafka-python"])
def test_a_commit_of_one_offset_too_many_skips_a_record(lab, how):
    wrong, right = lab.topic(), lab.topic()
    for topic, offset in (wrong, 2), (right, 1):
        if how == "kafka-python":
            reader = kafka.KafkaConsumer(bootstrap_servers=lab.bootstrap, group_id=topic, enable_auto_commit=False)
            reader.assign([kafka.TopicPartition(topic, 0)])
            reader.seek_to_beginning()
            assert next(reader).offset == 0
            reader.commit({kafka.TopicPartition(topic, 0): kafka.OffsetAndMetadata(offset, "", -1)})
        else:
            reader = member(lab, topic, topic)
            take(reader, 1)
        if how == "member":
            reader.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)
        elif how == "transaction":
            source = producer(lab, transactional_id=topic)
            source.init_transactions(60)
            for committed, end in (50, source.abort_transaction), (offset, source.commit_transaction):
                source.begin_transaction()
                source.send_offsets_to_transaction(
                    [TopicPartition(topic, 0, committed)], reader.consumer_group_metadata()
                )
                end(60)
        reader.close()
        assert not send(producer(lab), topic, "abc")
    assert lab.findings(wrong, right) == [[("skipped", 1, [[1, 1]])], []]
    assert f"Group {wrong} committed past 1 record" in lab.finding(wrong)["message"]


@pytest.mark.parametrize("how", ["session", "kip-848 and a follower"])
def test_a_skip_is_found_however_the_consumer_fetches(lab, how):
    wrong, right = lab.topic(), lab.topic()
    for topic, offset in (wrong, 3), (right, 2):
        if how == "session":
            reader = kafka.KafkaConsumer(bootstrap_servers=lab.bootstrap, group_id=topic, enable_auto_commit=False)
            reader.assign([kafka.TopicPartition(topic, 0)])
            reader.seek_to_beginning()
            assert next(reader).offset == 0
            # The partition is idle, so the fetch that gets the next record does not name it.
            assert not reader.poll(1500) and not send(producer(lab), topic, "a")
            assert next(reader).offset == 1
            reader.commit({kafka.TopicPartition(topic, 0): kafka.OffsetAndMetadata(offset, "", -1)})
        else:
            follower = lab.get(f"node?target=follower:{topic}/0")
            options = {"group_protocol": "consumer", "client_rack": follower["rack"], "auto_offset_reset": "earliest"}
            reader = Consumer(settings(lab, group_id=topic, client_id=topic, enable_auto_commit=False, **options))
            reader.subscribe([topic])
            take(reader, 1)
            lab.fault(f"cut client:{topic} leader:{topic}/0 --one-way")
            assert not send(producer(lab), topic, "a") and take(reader, 1)[0].offset() == 1
            lab.fault("heal")
            reader.commit(offsets=[TopicPartition(topic, 0, offset)], asynchronous=False)
            assert lab.get(f"node?target=coordinator:{topic}")["role"] == "broker"
        reader.close()
        assert not send(producer(lab), topic, "bcd")
    assert lab.findings(wrong, right) == [[("skipped", 1, [[2, 2]])], []]


def test_starting_at_the_end_seeking_and_an_administrators_reset_skip_nothing(lab):
    topic = lab.topic()
    source = producer(lab)
    # All of these share librdkafka's default client id.
    reader = member(lab, topic, topic, client_id="rdkafka", auto_offset_reset="latest")
    until(lambda: not send(source, topic, ["tick"]) and reader.poll(0.5))
    reader.commit(asynchronous=False)
    reader.close()

    assert not send(source, topic, "abcdef")
    client = admin(lab)
    end = consumer(lab, client_id="setup").get_watermark_offsets(TopicPartition(topic, 0), 30)[1]
    result(client.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(topic, [TopicPartition(topic, 0, end)])]))
    assert not send(source, topic, "ghi") and not send(source, topic, "j")

    reader = consumer(lab, topic)
    reader.subscribe([topic], on_assign=lambda it, _: it.assign([TopicPartition(topic, 0, end + 3)]))
    assert take(reader, 1)[0].value() == b"j"
    reader.commit(asynchronous=False)
    reader.close()
    assert not send(source, topic, "klm")
    lab.run("group", "reset", topic, "--topic", topic, "--to-latest")
    assert lab.findings(topic) == [[]] and not lab.gaps(topic)


def test_acks_1_loses_what_an_isolated_leader_took_and_the_exit_code_says_so(own_lab):
    lab = own_lab

    def verdict(*options):
        return highwater("verdict", "--lab", lab.address, *options)

    idle = verdict()
    assert idle.returncode == 0 and "No client has sent a record" in idle.stdout
    for topic in "wrong", "right":
        client = admin(lab)
        result(client.create_topics([NewTopic(topic, 1, replica_assignment=[[1, 2, 3]])]))
    wrong, right = (
        producer(lab, acks=1, client_id="hasty"),
        producer(lab, enable_idempotence=True, request_timeout_ms=2000),
    )
    assert not send(wrong, "wrong", "a") and not send(right, "right", "a")
    assert verdict().stdout == "seen         2 records sent, 0 offsets committed\nverdict      clean\n"

    lab.fault("isolate 1")
    wrong.produce("wrong", "b")
    right.produce("right", "b")
    assert wrong.flush(30) == 0
    until(lambda: lab.get("node?target=leader:wrong/0")["id"] != 1, pause=0.2)
    lab.fault("heal")
    assert right.flush(60) == 0
    run = verdict("--json")
    (found,) = json.loads(run.stdout)["findings"]
    assert run.returncode == 1
    assert (found["kind"], found["client"], found["topic"], found["offsets"]) == ("lost", "hasty", "wrong", [[1, 1]])
    assert found["cause"].startswith("isolate 1") and "acks=all" in found["advice"]
    assert verdict().stdout.startswith("lost         wrong/0, client hasty (librdkafka)\n")

    lab.fault("kill brokers")
    began = time.monotonic()
    run = verdict()
    assert run.returncode == 2 and "wrong/0 cannot be read" in run.stdout and time.monotonic() - began < 30
    lab.fault("start brokers")


def test_without_a_lab_there_is_no_verdict():
    run = highwater("verdict", "--lab", f"localhost:{free_port()}")
    assert (run.returncode, run.stdout) == (2, "") and run.stderr.startswith("error: no lab answers at")


@pytest.mark.parametrize(("size", "code"), [(10, 0), (2_000_000, 1)])
def test_chaos_judges_its_commands_traffic(size, code):
    script = f"""
import os
from confluent_kafka import Producer
source = Producer({{"bootstrap.servers": os.environ["BOOTSTRAP_SERVERS"], "message.max.bytes": 9000000}})
source.produce("orders", "x" * {size})
source.flush(60)"""
    options = ["--brokers", 1, "--controllers", 1, "--faults", "slow", "--duration", "1s"]
    run = highwater("chaos", *options, "--", sys.executable, "-c", script)
    assert run.returncode == code and "seen         1 record sent" in run.stdout, run.stdout + run.stderr
    assert ("refused      orders/0" in run.stdout) == bool(code)
