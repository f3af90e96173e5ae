"""The aliases for Kafka's tools, called as health checks and init jobs call them."""

import json
import os
import re
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from clients import consumer, take
from cluster import BINARY, KAFKA_HOME, Cluster, free_port, stays, until

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="runs Highwater's aliases")

SCRIPTS = Path(__file__).parents[2] / "deploy/bin"
TOOLS = (
    "acls broker-api-versions cluster configs console-consumer console-producer consumer-groups metadata-quorum topics"
)
SETTINGS = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
    "offsets.topic.num.partitions": 1,
}


class Shell:
    """Runs command lines with the aliases on the PATH, and with $B for the option that names the cluster."""

    def __init__(self, folder, bootstrap):
        for tool in TOOLS.split():
            (folder / f"kafka-{tool}").symlink_to(SCRIPTS / "kafka-alias")
            (folder / f"kafka-{tool}.sh").symlink_to(SCRIPTS / "kafka-alias")
        (folder / "highwater").symlink_to(BINARY)
        self.folder = folder
        self.variables = {"PATH": f"{folder}:{SCRIPTS}:{os.environ['PATH']}", "B": f"--bootstrap-server={bootstrap}"}

    def start(self, line):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(["bash", "-ec", line], env=self.variables, cwd=self.folder, text=True, **pipes)

    def finish(self, process, code=0):
        output, errors = process.communicate(timeout=80)
        assert process.returncode == code, (process.args, output, errors)
        return output, errors

    def __call__(self, line):
        return self.finish(self.start(line))[0]

    def fails(self, line):
        return "".join(self.finish(self.start(line), 1))


@pytest.fixture
def sh(cluster, tmp_path):
    return Shell(tmp_path, cluster.bootstrap)


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_jobs_wait_for_brokers_that_start_after_them(tmp_path):
    cluster = Cluster(tmp_path / "cluster")
    sh = Shell(tmp_path, cluster.bootstrap)
    lines = [
        f"cub kafka-ready -b {cluster.bootstrap} 3 60",
        "kafka-topics $B --create --topic parcels --partitions 4 --replication-factor 3",
        "echo early | kafka-console-producer $B --topic letters",
        "kafka-console-consumer $B --topic letters --from-beginning --max-messages 1 --timeout-ms 60000",
    ]
    jobs = [sh.start(line) for line in lines]
    stays(lambda: all(job.poll() is None for job in jobs), 4)
    with cluster:
        assert [sh.finish(job)[0] for job in jobs] == ["", "Created topic parcels.\n", "", "early\n"]


def test_a_wait_ends_when_its_time_is_up(sh, cluster):
    assert "3 of 4 brokers are live" in sh.fails(f"ub kafka-ready 4 3 -b {cluster.bootstrap}")
    absent = f"--bootstrap-server 127.0.0.1:{free_port()}"
    line = f"kafka-topics {absent} --list --command-config <(echo default.api.timeout.ms=1000)"
    assert "timed out after 1s" in sh.fails(line)
    assert "timed out" in sh.fails(f"echo a | kafka-console-producer {absent} --topic a --max-block-ms 500")


def test_topics(sh):
    create = "kafka-topics.sh $B --create --topic t.a"
    assert sh(f"{create} --replica-assignment 1:2,2:3 --config retention.ms=5000") == "Created topic t.a.\n"
    assert sh(f"{create} --if-not-exists") == ""
    assert re.search("Topic 't.a' already exists.*TopicExistsException", sh.fails(create), re.DOTALL)
    heading, first, _ = sh("kafka-topics $B --describe --topic t.a").splitlines()
    assert re.fullmatch(
        r"Topic: t.a\tTopicId: [\w-]{22}\tPartitionCount: 2\tReplicationFactor: 2\tConfigs: retention.ms=5000", heading
    )
    assert first.startswith("\tTopic: t.a\tPartition: 0\tLeader: 1\tReplicas: 1,2\tIsr: 1,2\t")
    assert sh("kafka-topics $B --describe --under-replicated-partitions") == ""

    # Kafka's parser takes one dash, and the start of a name.
    sh("kafka-topics $B -create -topic t.b --replication 1 --partition 1")
    assert len(sh("kafka-topics $B --describe --topic t.b --at-min-isr-partitions").splitlines()) == 1
    assert rows(sh("kafka-topics $B --describe --topic 't.*' --topics-with-overrides")) == rows(heading)
    sh("kafka-topics $B --alter --topic t.b --partitions 3")
    assert "PartitionCount: 3" in sh("kafka-topics $B --describe --topic t.b")
    assert sh(r"kafka-topics $B --list --topic 't\.\w'") == "t.a\nt.b\n"
    assert sh("kafka-topics $B --delete --topic t.a,t.b; kafka-topics $B --list --topic 't.*'") == ""
    assert "does not exist as expected" in sh.fails("kafka-topics $B --describe --topic t.a")
    assert sh("kafka-topics $B --delete --if-exists --topic t.a") == ""


def test_the_cluster_is_described_in_kafkas_fields(sh, cluster):
    versions = sh("kafka-broker-api-versions $B")
    assert f"127.0.0.1:{cluster[2].port} (id: 2 rack: null isFenced: false) -> (\n\tProduce(0): " in versions
    assert versions.count("ApiVersions(18)") == 3
    status = dict(line.split(maxsplit=1) for line in sh("kafka-metadata-quorum $B describe --status").splitlines())
    assert sh("kafka-cluster cluster-id $B") == f"Cluster ID: {status['ClusterId:']}\n"
    voters = {voter["id"]: voter["endpoints"] for voter in json.loads(status["CurrentVoters:"])}
    assert voters == {n: [f"CONTROLLER://127.0.0.1:{cluster[n].controller_port}"] for n in (1, 2, 3)}
    _, *members = rows(sh("kafka-metadata-quorum $B describe --replication"))
    assert [member[-1] for member in members] == ["Leader", "Follower", "Follower"]
    assert members[0][0] == status["LeaderId:"]


def test_configs_of_topics_and_brokers(sh, cluster):
    topic = cluster.topic()
    configs = f"kafka-configs $B --entity-type topics --entity-name {topic}"
    changed = sh(f"{configs} --alter --add-config 'retention.ms=7000,cleanup.policy=[compact,delete]'")
    assert changed == f"Completed updating config for topic {topic}.\n"
    sh(f"kafka-configs $B --topic {topic} --alter --delete-config retention.ms")
    heading, setting = sh(f"{configs} --describe").splitlines()
    assert heading == f"Dynamic configs for topic {topic} are:"
    assert setting.startswith("  cleanup.policy=compact,delete sensitive=false synonyms={DYNAMIC_TOPIC_CONFIG:")
    assert "  retention.ms=604800000 " in sh(f"{configs} --describe --all")
    assert "  node.id=2 " in sh("kafka-configs $B --entity-type brokers --entity-name 2 --describe --all")
    assert "no.such" in sh.fails(f"{configs} --alter --add-config no.such=1")
    defaults = "kafka-configs $B --entity-type brokers --entity-default"
    assert "default config for brokers" in sh(f"{defaults} --alter --add-config unclean.leader.election.enable=false")
    assert sh(f"{defaults} --describe").startswith("Default configs for brokers in the cluster are:\n")


def test_a_password_for_one_mechanism_keeps_that_for_the_other(sh, cluster):
    user = "kafka-configs $B --entity-type users --entity-name ann"

    def holds(text):
        return until(
            lambda: sh(f"{user} --describe") == f"SCRAM credential configs for user-principal 'ann' are {text}\n"
        )

    sh(f"{user} --alter --add-config 'SCRAM-SHA-256=[iterations=8192,password=a]'")
    sh(f"{user} --alter --add-config 'SCRAM-SHA-512=[password=b]'")
    holds("SCRAM-SHA-256=iterations=8192, SCRAM-SHA-512=iterations=4096")
    sh(f"{user} --alter --delete-config SCRAM-SHA-256")
    holds("SCRAM-SHA-512=iterations=4096")


def test_quotas_are_set_for_users_and_clients_and_for_both(sh):
    both = "kafka-configs $B --entity-type clients --entity-default --entity-type users --entity-name bob"
    sh(f"{both} --alter --add-config producer_byte_rate=1024,request_percentage=12.5")
    assert sh("kafka-configs $B --client app --alter --add-config consumer_byte_rate=5").endswith(" for client app.\n")
    sh("kafka-configs $B --user bob --client-defaults --alter --delete-config request_percentage")
    described = "Quota configs for user-principal 'bob', the default client-id are producer_byte_rate=1024.0\n"
    assert sh(f"{both} --describe") == described
    clients = sh("kafka-configs $B --entity-type clients --describe")
    assert clients == "Quota configs for client-id 'app' are consumer_byte_rate=5.0\n"
    assert "no quota" in sh.fails(f"{both} --alter --add-config controller_mutation_rate=1")


def test_acls(sh):
    def listed(options):
        return re.findall(
            r"principal=User:(\w+), host=\*, operation=(\w+), permissionType=(\w+)",
            sh(f"kafka-acls $B --list {options}"),
        )

    reader = "--allow-principal User:ann --consumer --topic shop. --group shop. --resource-pattern-type PREFIXED"
    assert "ResourcePattern(resourceType=GROUP, name=shop., patternType=PREFIXED)" in sh(
        f"kafka-acls $B --add {reader}"
    )
    sh("kafka-acls $B --add --deny-principal User:bob --operation DescribeConfigs --topic shop.a")
    sh("kafka-acls $B --add --allow-principal User:cat --cluster kafka-cluster")
    until(lambda: listed("--cluster") == [("cat", "ALL", "ALLOW")])
    denied = [("bob", "DESCRIBE_CONFIGS", "DENY")]
    assert listed("--topic shop.a") == listed("--principal User:bob") == denied
    covering = "--topic shop.a --resource-pattern-type match"
    assert listed(covering) == [("ann", "READ", "ALLOW"), ("ann", "DESCRIBE", "ALLOW"), *denied]
    assert "--force" in sh.fails(f"kafka-acls $B --remove {reader}")
    sh(f"kafka-acls $B --remove --force {reader}; kafka-acls $B --remove --force --cluster")
    until(lambda: listed("") == denied)


def test_records_pass_through_the_console_tools_as_text(sh, cluster):
    topic = cluster.topic()
    (sh.folder / "input").write_text("a:$(touch ran) `x` *\r\n-b:--help:2\r\n")
    produce = f"kafka-console-producer --broker-list {cluster.bootstrap} --topic {topic}"
    sh(f"{produce} --property parse.key=true --property key.separator=: --request-required-acks 1 < input")
    sh(f"echo a:b | {produce} --property key.separator=: --compression-codec")
    consume = f"kafka-console-consumer $B --topic {topic}"
    keyed = f"{consume} --from-beginning --max-messages 3 --property print.key=true --property key.separator=' - '"
    output, errors = sh.finish(sh.start(keyed))
    assert output == "a - $(touch ran) `x` *\n-b - --help:2\nnull - a:b\n"
    assert errors == "Processed a total of 3 messages\n"
    fields = " ".join(f"--property print.{field}=true" for field in ["timestamp", "partition", "offset", "headers"])
    last = sh(f"{consume} --partition 0 --offset 2 --max-messages 1 {fields}")
    assert re.fullmatch(r"CreateTime:\d+\tPartition:0\tOffset:2\tNO_HEADERS\ta:b\n", last)
    assert sh(f"{consume} --timeout-ms 500") == ""
    matching = f"kafka-console-consumer $B --include 'absent|{topic}' --from-beginning --max-messages 3"
    assert sh(matching).endswith("\na:b\n")


def test_groups(sh, cluster):
    topic = cluster.topic()
    cluster.write(topic, [b"0", b"1", b"2"])
    (sh.folder / "client.properties").write_text("group.id=-g\nauto.offset.reset=earliest\n")
    consume = f"kafka-console-consumer $B --topic {topic} --max-messages 1"
    assert sh(f"{consume} --consumer.config client.properties; {consume} --group -g") == "0\n1\n"
    groups = "kafka-consumer-groups $B --group -g"
    assert "-g" in sh("kafka-consumer-groups $B --list").splitlines()
    assert rows(sh(f"{groups} --describe")) == [
        [],
        "GROUP TOPIC PARTITION CURRENT-OFFSET LOG-END-OFFSET LAG CONSUMER-ID HOST CLIENT-ID".split(),
        ["-g", topic, "0", "2", "3", "1", "-", "-", "-"],
    ]
    assert rows(sh(f"{groups} --reset-offsets --all-topics --shift-by -2"))[2] == ["-g", topic, "0", "0"]
    assert sh(f"{consume} --group -g") == "2\n"
    sh(f"{groups} --reset-offsets --topic {topic}:0 --to-offset 1 --execute")

    member = consumer(cluster, "-g")
    member.subscribe([topic])
    assert take(member, 2)[0].value() == b"1"
    assert rows(sh(f"{groups} --describe --state"))[2][-2:] == ["Stable", "1"]
    assert rows(sh(f"{groups} --describe --members"))[2][-1] == "1"
    assert "Error: " in sh(f"{groups} --reset-offsets --all-topics --to-earliest --execute")
    member.close()
    assert "was successful" in sh(f"{groups} --delete")
    assert "Error: Consumer group '-g' does not exist." in sh(f"{groups} --describe")


def test_a_job_that_names_zookeeper_asks_it_for_the_brokers(sh, cluster):
    topic = cluster.topic()
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                assert connection.recv(4) == b"dump"
                connection.sendall(f"Sessions:\n\t/brokers/ids/1 127.0.0.1:{cluster[1].port}\n".encode())

        threading.Thread(target=answer, daemon=True).start()
        assert topic in sh(f"kafka-topics --zookeeper 127.0.0.1:{server.getsockname()[1]}/kafka --list").split()


@pytest.mark.parametrize(
    "line, named",
    [
        ("kafka-topics $B --list --frobnicate=1", "lacks --frobnicate"),
        ("kafka-topics $B --create --topic a --partitions none", "--partitions"),
        ("kafka-topics --list", "--bootstrap-server"),
        ("kafka-configs $B --describe --entity-type ips", "ips"),
        ("kafka-console-consumer $B --topic a --formatter my.Formatter", "lacks --formatter my.Formatter"),
        ("kafka-console-producer $B --topic a --property parse.headers=true", "lacks --property parse.headers"),
        ("kafka-consumer-groups $B --group g --delete-offsets", "lacks --delete-offsets"),
        ("kafka-metadata-quorum --bootstrap-controller a:1 describe --status", "lacks --bootstrap-controller"),
        ("kafka-metadata-quorum $B add-controller", "configuration as --command-config"),
        ("cub sr-ready registry 8081 5", "lacks sr-ready"),
    ],
)
def test_what_an_alias_lacks_is_refused_by_name(sh, line, named):
    (message,) = sh.fails(line).splitlines()
    assert named in message


@pytest.mark.parametrize(
    "line, named",
    [
        ("kafka-topics $B --delete --topic 'spared.*' --unavailable-partitions", "--unavailable-partitions"),
        ("kafka-topics $B --delete --topic spared --partitions 2", "--partitions"),
        ("kafka-consumer-groups $B --delete --all-groups --dry-run", "--dry-run"),
        ("kafka-console-consumer $B --topic spared --partition 0 --consumer-property group.id=g", "group.id"),
        ("kafka-acls $B --add --deny-principal User:x --operation Write --group g", "no operation on a group"),
    ],
)
def test_an_option_that_a_change_would_ignore_is_refused(sh, line, named):
    sh("kafka-topics $B --create --if-not-exists --topic spared")
    assert named in sh.fails(line)
    assert "spared" in sh("kafka-topics $B --list").split()
