"""The command line reads text as people save it, tells mistakes from failures, and does only what was asked."""

import json
import subprocess

import pytest

from cluster import BINARY, KAFKA_HOME, free_port, until
from damage import flip, serves, single
from schema import ask
from wire import Error, batch

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="drives Highwater's command line")
WINDOWS_TEXT = "\ufeffgröße\r\n\r\n上 🙂\r\n\r\n"


def run(*arguments, given=b"", **options):
    done = subprocess.run([BINARY, *map(str, arguments)], input=given, capture_output=True, timeout=60, **options)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def produce(cluster, given, *options):
    """The exit code, the error, and the records that were stored."""
    topic = cluster.topic()
    code, _, error = run("produce", topic, "-b", cluster.bootstrap, *options, given=given)
    return code, error, [(record.key, record.value) for record in cluster.read(topic)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_from_windows_gives_clean_records(cluster, encoding):
    expected = [(None, text.encode()) for text in ("größe", "", "上 🙂")]
    assert produce(cluster, WINDOWS_TEXT.encode(encoding)) == (0, "", expected)
    keyed = "\ufeffa:1\r\n\r\nb:\r\n\r\n".encode(encoding)
    assert produce(cluster, keyed, "--key-separator", ":") == (0, "", [(b"a", b"1"), (b"b", b"")])
    as_json = '\ufeff{"value":"ß\\r"}\r\n\r\n'.encode(encoding)
    assert produce(cluster, as_json, "--json") == (0, "", [(None, "ß\r".encode())])


@pytest.mark.parametrize("line", ["größe".encode("cp1252"), "no mark".encode("utf-16-le"), b"\x80\r"])
def test_bytes_that_are_not_text_stop_the_input_at_their_line(cluster, line):
    code, error, stored = produce(cluster, b"first\n" + line + b"\nlast\n")
    assert (code, stored) == (1, [(None, b"first")]) and "line 2" in error and "--binary" in error


def test_binary_input_keeps_every_byte(cluster):
    values = [b"\xff\xfea\0\r", b"", bytes(range(11, 256)), b""]
    given = b"".join(value + b"\n" for value in values)
    assert produce(cluster, given, "--binary") == (0, "", [(None, value) for value in values])


def test_client_properties_and_scenarios_may_be_utf_16(cluster, tmp_path):
    path = tmp_path / "file"
    path.write_text(f"# größe\r\nbootstrap.servers={cluster.bootstrap}\r\n", "utf-16")
    assert run("topic", "list", "--command-config", path)[::2] == (0, "")
    path.write_text("topic orders\r\nkill 9\r\n", "utf-16")
    assert "line 2: the cluster has no node 9" in run("scenario", "run", path)[2]
    path.write_text("topic orders\n> größe\n", "cp1252")
    assert "line 2: it is not text" in run("scenario", "run", path)[2]


def test_a_reassignment_lowers_the_replication_factor_only_when_asked(cluster):
    topic = cluster.topic([(1, 2, 3), (2, 3, 1)])

    def reassign(target, *options):
        return run("topic", "reassign", target, "-b", cluster.bootstrap, "--to", *options)

    def replicas():
        (described,) = json.loads(run("topic", "describe", topic, "-b", cluster.bootstrap, "--json")[1])
        return [partition["replicas"] for partition in described["partitions"]]

    for target in topic, f"{topic}/0":
        code, _, error = reassign(target, 2)
        assert code == 1 and "from 3 to 1" in error and "--allow-fewer-replicas" in error
    assert replicas() == [[1, 2, 3], [2, 3, 1]]
    code, _, remarks = reassign(f"{topic}/0", 2, "--allow-fewer-replicas")
    assert code == 0 and "from 3 to 1" in remarks
    cluster.await_state(topic, lambda partition: partition.replicas == [2])
    # One partition would grow, and the other shrink.
    assert reassign(topic, "1,2")[0] == 1
    assert reassign(topic, "3,2,1")[0] == 0


MISTAKES = [
    "topic list -X no.such.property=1",
    "topic list -X request.timeout.ms=soon",
    "topic list -X request.timeout.ms=0",
    "topic list -X bootstrap.servers=no-port",
    "topic list --tls-key key.pem",
    "topic list --user alice",
    "topic create a:b",
    "topic create t --config retention.ms=1 --config retention.ms=2",
    "topic describe a:b",
    "topic alter t --config retention.ms=1 --delete-config retention.ms",
    "topic alter t --replication-factor 40000",
    "topic delete a:b",
    "topic reassign t/0 --to 1,1",
    "topic reassign t/0 --to=-1",
    "topic elect a:b",
    "produce a:b",
    "produce t -X acks=7",
    "produce t -X acks=1 -X enable.idempotence=true",
    "produce t --binary --json",
    "consume t --group=",
    "consume t -X max.poll.records=0",
    "group describe ",
    "group reset  --to-latest",
    "group delete ",
    "user set alice --mechanism PLAIN",
    "user remove ",
    "acl add alice --producer",
    "acl add alice --operation write --group g",
    "acl remove alice --operation read",
    "cluster health -X no.such.property=1",
    "explain a:b/0",
    "events --topic a:b",
    "wait leader t --is=-1",
    "wait healthy -X no.such.property=1",
    "perf produce t -X acks=7",
    "perf consume a:b",
    "server --check --override num.partitions=0",
    "server --check --override num.partitions",
    "up --brokers 0",
    "up --controllers 10",
    "up --port 65535",
    "up --override node.id=4",
    "up --override num.partitions=0",
    "chaos --brokers 0",
    "chaos --override num.partitions",
    "fault maim 1",
    "fault kill",
    "fault kill leader:orders",
    "fault kill 1 --one-way",
    "fault cut 1 1",
    "fault slow 1 2 --delay 5",
    "fault kill 1 --lab no-port",
    "scenario show no-such-lesson",
    "scenario run no-such-lesson",
]
FAILURES = ["topic list", "topic list --command-config absent", "fault kill 1", "log dump absent", "server absent"]


@pytest.mark.parametrize(("line", "expected"), [(it, 2) for it in MISTAKES] + [(it, 1) for it in FAILURES])
def test_a_mistake_in_the_arguments_exits_with_2_and_a_failure_with_1(line, expected, tmp_path):
    nobody = f"127.0.0.1:{free_port()}"
    environment = {"HIGHWATER_BOOTSTRAP_SERVER": nobody, "HIGHWATER_LAB": nobody}
    code, output, error = run(*line.split(" "), env=environment, cwd=tmp_path)
    assert (code, output) == (expected, "") and "error: " in error, error
    assert not list(tmp_path.iterdir())


def test_a_setting_that_the_cluster_does_not_take_is_a_mistake_too(cluster):
    for setting in "retention.ms=soon", "no.such.setting=1":
        assert run("topic", "create", "unmade", "--config", setting, "-b", cluster.bootstrap)[0] == 2


def test_log_dump_fails_for_damage_unless_its_records_are_deleted(tmp_path):
    with single(tmp_path) as node:
        node.start()
        assert serves(node)
        with node.connect() as connection:
            assert connection.create_topic("orders") == Error.NONE
            for value in b"deleted", b"kept":
                until(lambda: connection.produce("orders", batch([value]))[0] == Error.NONE)
        wanted = [{"name": "orders", "partitions": [{"partition_index": 0, "offset": 1}]}]
        ask(node, "DeleteRecords", 1, topics=wanted, timeout_ms=10_000)
        node.stop()
    (segment,) = node.segments("orders")
    for value, expected, words in (b"deleted", 0, "deleted, and damaged: offsets 0..1"), (b"kept", 1, "DAMAGED"):
        flip(segment, segment.read_bytes().index(value))
        code, output, _ = run("log", "dump", segment.parent)
        assert code == expected and words in output, output


def test_up_leaves_alone_a_folder_that_it_did_not_make(tmp_path):
    files = {"server.properties": "node.id=2\n", "output.log": "started\n", "data/orders-0/records": "precious"}
    for name, text in files.items():
        (tmp_path / "broker-2" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "broker-2" / name).write_text(text)

    def tree():
        return {path: path.is_file() and path.read_text() for path in tmp_path.rglob("*")}

    before = tree()
    code, _, error = run("up", "--port", 0, "--data-dir", tmp_path)
    assert code == 1 and "broker-2 was not made by a local cluster" in error
    assert tree() == before
