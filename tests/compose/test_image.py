"""The image in place of other Kafka images, and the other files in deploy/."""

import contextlib
import re
import subprocess

import pytest

from cluster import until
from containers import IMAGE, ROOT, Container, ContainerCluster, Project, docker
from ledger import Ledger
from wire import Error, batch

TOPICS = "kafka-topics --bootstrap-server localhost:9092"


def write(broker, topic):
    """Writes a record to a partition that the broker, which must be the first of its project, leads."""
    with broker.connect() as connection:
        ids, _, partitions = connection.metadata(topic)
        led = [index for index, state in partitions.items() if state.leader == min(ids)]
        return led and connection.produce(topic, batch([b"x"]), led[0])[0] == Error.NONE


@pytest.mark.parametrize("style", ["apache", "confluent", "bitnami"])
def test_a_compose_file_for_another_image_comes_up_healthy(style):
    with Project(f"tests/compose/styles/{style}.yml") as project:
        project.up()
        for _ in range(2):
            project.compose("run", "--rm", "--no-TTY", "init")
        broker = Container(project, "kafka", project.ports["BROKER_1_PORT"])
        until(lambda: write(broker, "orders"))
        with broker.connect() as connection:
            assert len(connection.metadata("orders")[2]) == 3
        assert not [line for line in project.logs("kafka") if "is not a node setting" in line or "ERROR" in line]
        # The image's own volumes have no name, so they do not outlast `down`.
        if any(mount.get("Name", "").startswith(project.name) for mount in project.inspect("kafka")["Mounts"]):
            project.down()
            project.up()
            assert project.execute("kafka", f"{TOPICS} --list") == "orders"


@pytest.fixture
def plain(tmp_path):
    """A container with no variables and no network, a mounted configuration, and a user that the image lacks."""
    file = tmp_path / "server.properties"
    file.write_text("num.partitions=2\ncluster.id=mounted\n")
    mount = f"{file}:/mnt/shared/config/server.properties:ro"
    name = docker("run", "--detach", "--network", "none", "--user", "4321", "--volume", mount, IMAGE)
    yield lambda command: subprocess.run(["docker", "exec", name, "sh", "-c", command], capture_output=True, text=True)
    docker("rm", "--force", "--volumes", name)


def test_the_aliases_answer_as_kafkas_tools_do(plain):
    until(lambda: plain("kafka-broker-api-versions --bootstrap-server=localhost:9092").returncode == 0)
    assert plain("kafka-cluster.sh cluster-id --bootstrap-server :9092").stdout == "Cluster ID: mounted\n"
    assert plain(f"{TOPICS} --create --topic a --config retention.ms=5000").returncode == 0
    assert plain(f"{TOPICS} --create --topic a").returncode == 1
    assert plain(f"{TOPICS} --create --topic b --partitions none").returncode == 1
    assert plain(f"{TOPICS} --alter --topic a --partitions 3").returncode == 0
    described = plain(f"{TOPICS} --describe --topic a")
    assert described.returncode == 0 and "retention.ms" in described.stdout
    assert plain(f"{TOPICS} --describe --under-replicated-partitions").stdout.strip() == ""
    assert plain(f"{TOPICS} --describe --topic absent").returncode == 1
    assert plain(f"{TOPICS} --list").stdout == "a\n"
    assert plain(f"{TOPICS} --list --topic 'b.*'").stdout == ""
    assert plain(f"{TOPICS} --delete --topic a && {TOPICS} --delete --if-exists --topic a").returncode == 0
    assert plain(f"{TOPICS} --list").stdout == ""
    assert "--frobnicate" in plain(f"{TOPICS} --list --frobnicate").stderr
    assert plain("cub kafka-ready -b localhost:1 1 1").returncode == 1
    assert plain("echo a | /opt/kafka/bin/kafka-console-producer.sh --broker-list :9092 --topic c").returncode == 0
    consume = "/opt/bitnami/kafka/bin/kafka-console-consumer.sh --bootstrap-server :9092 --topic c"
    assert plain(f"{consume} --from-beginning --max-messages 1").stdout == "a\n"
    for tool in "acls", "configs", "consumer-groups", "metadata-quorum":
        assert "--bootstrap-server" in plain(f"/usr/bin/kafka-{tool} --help").stdout


@pytest.mark.parametrize("variable", ["KAFKA_NODE_ID=1", "KAFKA_CFG_NODE_ID=1"])
def test_a_container_without_a_mount_keeps_its_data_in_a_volume(variable):
    """Compose passes such volumes on when it recreates a container, as `--volumes-from` does here."""

    def start(*options):
        name = docker("run", "--detach", "--network", "none", "--user", "4321", "--env", variable, *options, IMAGE)
        stack.callback(docker, "rm", "--force", "--volumes", name)
        docker("exec", name, "highwater", "wait", "healthy")
        return name

    with contextlib.ExitStack() as stack:
        first = start()
        docker("exec", first, "highwater", "topic", "create", "kept")
        docker("stop", first)
        assert docker("exec", start("--volumes-from", first), "highwater", "topic", "list") == "kept"


def test_the_example_configuration_is_valid():
    example = (ROOT / "deploy/server.properties").read_text()
    command = [
        "docker",
        "run",
        "--rm",
        "-i",
        "--network",
        "none",
        IMAGE,
        "highwater",
        "server",
        "/dev/stdin",
        "--check",
    ]
    done = subprocess.run(command, input=example, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.fixture(scope="module")
def combined():
    with Project("deploy/combined.yml") as project:
        project.up("--build")
        yield ContainerCluster(project)


def test_combined_nodes_outlive_a_leader_that_is_the_active_controller(combined):
    victim = combined.active_controller()
    topic = combined.topic([(victim, *(n for n in (1, 2, 3) if n != victim))])
    with Ledger(combined, topic) as ledger:
        combined.fail_over(topic, victim, "kill")
        ledger.progress()
        combined[victim].start()
        combined.await_full_isr(topic)


def test_monitoring_names_only_services_and_metrics_that_exist(combined):
    services = Project("docker-compose.yml", "deploy/monitoring.yml").services
    files = "".join(path.read_text() for path in (ROOT / "deploy/monitoring").rglob("*.*"))
    assert set(re.findall(r"([\w-]+):(?:8080|9090)", files)) == set(services) - {"grafana"}

    topic = combined.topic()
    combined.write(topic, [b"a", b"b"])
    _, coordinator = combined.at_coordinator("readers")
    with coordinator:
        assert coordinator.commit("readers", topic, 1) == Error.NONE
    _, manual = (ROOT / "docs/deploy.md").read_text().split("## Health and metrics")
    named = set(re.findall(r"highwater_\w+", files + manual))
    served = "".join(node.get("/metrics") for node in combined.brokers.values())
    assert not {name for name in named if not re.search(f"^{name}", served, re.MULTILINE)}
