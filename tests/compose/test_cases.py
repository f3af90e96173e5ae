"""Compose files as people have them, one for each thing that the image must take from another: see cases/."""

import json
import os
import shutil
from pathlib import Path

import pytest
from confluent_kafka import Consumer, Producer

from certificates import Authority, keytool, pkcs12, truststore
from cluster import until
from containers import IMAGE, ROOT, Project, docker
from single_nodes import ZOOKEEPER

CASES = ROOT / "tests/compose/cases"


@pytest.fixture
def real_zookeeper(tmp_path):
    """A file that makes the service `zookeeper` run this machine's ZooKeeper, from Debian's package."""
    java = Path(shutil.which("java")).resolve()
    folders = ["/usr/lib/jvm", "/usr/share/java", *Path("/etc").glob("java-*")]
    service = {"command": [str(java), *ZOOKEEPER, "2181", "/tmp"], "volumes": [f"{it}:{it}:ro" for it in folders]}
    file = tmp_path / "real.json"
    file.write_text(json.dumps({"services": {"zookeeper": service}}))
    return file


def exit_code(project, service):
    return int(docker("wait", project.container(service)))


def await_log(project, service, text="is ready", count=1):
    until(lambda: sum(text in line for line in project.logs(service)) >= count, 90, f"{service}: {text}", pause=0.3)


def round_trip(bootstrap, topic):
    settings = {"bootstrap.servers": bootstrap, "broker.address.family": "v4"}
    producer = Producer(settings)
    producer.produce(topic, b"parcel")
    assert producer.flush(30) == 0
    consumer = Consumer(settings | {"group.id": "outside", "auto.offset.reset": "earliest"})
    consumer.subscribe([topic])
    try:
        assert until(lambda: consumer.poll(1)).value() == b"parcel"
    finally:
        consumer.close()


@pytest.mark.parametrize("zookeeper", ["real", "deleted"])
def test_one_broker_with_a_zookeeper_line_is_its_own_controller(real_zookeeper, zookeeper):
    with Project(CASES / "zookeeper-one-broker.yml", real_zookeeper) as project:
        project.compose("up", "--detach", *(["--no-deps", "queue"] if zookeeper == "deleted" else []))
        await_log(project, "queue")
        round_trip(f"localhost:{project.ports['BROKER_1_PORT']}", "parcels")
        inside = "highwater consume parcels -b queue:9500 --group inside --from-beginning --exit"
        assert project.execute("queue", inside) == "parcel"
        assert sum("ZooKeeper is unused" in line for line in project.logs("queue")) == 1


def test_three_brokers_are_one_cluster_when_zookeepers_image_is_swapped():
    def await_three():
        for service in "red", "green", "blue":
            project.execute(service, f"cub kafka-ready -b {service}:9500 3 60")

    with Project(CASES / "zookeeper-three-brokers.yml") as project:
        project.compose("up", "--detach")
        await_three()
        project.execute("red", "echo parcel | highwater produce parcels -b red:9500")
        assert project.execute("red", "zookeeper-shell zookeeper:2181 ls /brokers/ids") == "[11, 12, 13]"
        project.compose("kill")
        project.compose("start", "red", "green", "blue")
        project.compose("start", "zookeeper")
        await_three()
        assert project.execute("blue", "highwater consume parcels -b blue:9500 --from-beginning --exit") == "parcel"


def test_three_brokers_beside_a_real_zookeeper_stop_and_print_the_lines_to_change(real_zookeeper):
    with Project(CASES / "zookeeper-three-brokers.yml", real_zookeeper) as project:
        project.compose("up", "--detach")
        for service in "red", "green", "blue":
            assert exit_code(project, service) == 1
            output = "\n".join(project.logs(service))
            assert "    image: highwater\n" in output and "    KAFKA_CONTROLLER_QUORUM_VOTERS: " in output
            assert "is ready" not in output


def test_a_broker_of_three_without_its_zookeeper_line_warns_that_it_is_alone():
    with Project(CASES / "zookeeper-three-brokers.yml") as project:
        output = project.compose(
            "run", "--rm", "-T", "-e", "KAFKA_ZOOKEEPER_CONNECT=", "red", "sh", "-c", "highwater server --check 2>&1"
        )
        assert "warning: default.replication.factor" in output and "a cluster of its own" in output


def test_each_style_of_zookeeper_service_is_healthy_and_keeps_its_cluster_in_its_volume():
    brokers = ["at-confluent", "at-bitnami", "at-wurstmeister", "at-official"]
    with Project(CASES / "zookeeper-styles.yml") as project:
        project.up()
        for service in brokers:
            await_log(project, service)
            assert "starting as node" in (log := "".join(project.logs(service))) and "ZooKeeper is unused" not in log
            project.execute(service, "highwater topic create kept")
        project.down("--timeout", "0")
        project.up()
        for service in brokers:
            await_log(project, service)
            assert project.execute(service, "highwater topic list") == "kept"


def test_a_key_and_an_authority_come_from_javas_stores(tmp_path):
    authority, stores = Authority(tmp_path), tmp_path / "stores"
    stores.mkdir()
    source = pkcs12(authority.issue("vault", hosts=["vault"]), tmp_path / "source.p12", "changeit")
    passwords = ["-srcstorepass", "changeit", "-deststorepass", "changeit"]
    keytool("-importkeystore", "-srckeystore", source, "-destkeystore", stores / "node.p12", *passwords)
    truststore(authority.certificate, stores / "trust.jks", "changeit", "JKS")
    (stores / "pass").write_text("changeit\n")
    shutil.copy(authority.certificate, stores)
    with Project(shutil.copy(CASES / "java-keystore.yml", tmp_path)) as project:
        project.compose("up", "--detach")
        await_log(project, "vault")
        access = "parcels -b vault:9501 --tls-ca /etc/kafka/secrets/ca.crt"
        command = f"echo parcel | highwater produce {access} && highwater consume {access} --from-beginning --exit"
        assert project.execute("vault", command) == "parcel"


def test_topics_from_a_variable_exist_when_the_node_is_ready_and_a_restart_changes_nothing():
    def describe(topic):
        return project.execute("queue", f"kafka-topics --bootstrap-server queue:9500 --describe --topic {topic}")

    with Project(CASES / "topics-from-a-variable.yml") as project:
        project.compose("up", "--detach")
        await_log(project, "queue")
        before = describe("parcels"), describe("depots")
        assert "PartitionCount: 4" in before[0] and "cleanup.policy=compact" in before[1]
        project.compose("restart")
        await_log(project, "queue", count=2)
        until(lambda: (describe("parcels"), describe("depots")) == before)
        assert not [line for line in project.logs("queue") if "ERROR" in line]


def test_an_address_is_given_as_a_host_and_a_port():
    with Project(CASES / "old-address-settings.yml") as project:
        project.compose("up", "--detach")
        assert exit_code(project, "app") == 0, project.logs("app")
        assert project.execute("queue", "highwater consume parcels --from-beginning --exit") == "parcel"


@pytest.mark.parametrize("case", ["job-starts-before-the-broker", "job-uses-more-of-kafkas-tools"])
def test_a_job_creates_its_topic(case):
    with Project(CASES / f"{case}.yml") as project:
        project.compose("up", "--detach")
        assert exit_code(project, "init") == 0, project.logs("init")
        assert "PartitionCount: 4" in project.execute("queue", "kafka-topics --bootstrap-server queue:9500 --describe")


def test_a_folder_that_cannot_be_used_stops_the_node_in_one_line_and_stays_as_it_is(tmp_path):
    folder = tmp_path / "not-there-yet"
    with Project(shutil.copy(CASES / "folder-that-docker-made.yml", tmp_path)) as project:
        project.compose("up", "--detach")
        assert exit_code(project, "queue") == 1
        (line,) = project.logs("queue")
        assert "/var/lib/kafka/data as user 1000" in line and "chown -R 1000" in line

        os.chown(folder, 1000, 1000)
        (folder / "meta.properties").write_text("version=1\n")
        project.compose("up", "--detach", "--force-recreate")
        assert exit_code(project, "queue") == 1
        (line,) = project.logs("queue")
        assert "written by Apache Kafka" in line
        assert {path.name: path.read_text() for path in folder.iterdir()} == {"meta.properties": "version=1\n"}

        (folder / "meta.properties").unlink()
        project.compose("up", "--detach", "--force-recreate")
        await_log(project, "queue")


@pytest.mark.parametrize("kraft", [False, True])
def test_testcontainers_starts_the_image_as_it_does_confluents(monkeypatch, kraft):
    # Its reaper is an image from a registry.
    monkeypatch.setenv("TESTCONTAINERS_RYUK_DISABLED", "true")
    # Where the tests themselves run in a container, it would look for the port at the gateway.
    monkeypatch.setenv("TESTCONTAINERS_HOST_OVERRIDE", "127.0.0.1")
    monkeypatch.setenv("TESTCONTAINERS_CONNECTION_MODE", "docker_host")
    from testcontainers.kafka import KafkaContainer

    # For KRaft, the module wants a tag that is one of Confluent's versions.
    docker("tag", IMAGE, f"{IMAGE}:7.6.0")
    container = KafkaContainer(f"{IMAGE}:7.6.0")
    # A free port, on loopback only.
    container.ports = {port: ("127.0.0.1",) for port in container.ports}
    with container.with_kraft() if kraft else container as kafka:
        round_trip(kafka.get_bootstrap_server(), "parcels")
