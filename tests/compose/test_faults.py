"""docker-compose.yml under faults, each with a checked acks=all load."""

import contextlib
import subprocess

import pytest

from cluster import stays, until
from containers import IMAGE, ContainerCluster, Project, docker
from ledger import Ledger

SPREAD = [(1, 2, 3), (2, 3, 1), (3, 1, 2)]
SESSION_SECONDS = 3


@pytest.fixture(scope="module")
def project():
    with Project("docker-compose.yml") as project:
        project.up("--build")
        yield project


@pytest.fixture
def cluster(project):
    """The cluster, made whole again whatever the test before left."""
    for service in project.services:
        found = project.inspect(service)
        if found["State"]["Paused"]:
            docker("unpause", project.container(service))
        if not found["NetworkSettings"]["Networks"]:
            docker("network", "connect", "--alias", service, project.network, project.container(service))
        # Docker calls a container unhealthy from its pause until the next probe, and `up --wait` fails on that at once.
        if found["State"]["Running"]:
            until(lambda: project.inspect(service)["State"]["Health"]["Status"] == "healthy", 90, f"{service} healthy")
    project.up()
    cluster = ContainerCluster(project)
    cluster.await_brokers()
    return cluster


@contextlib.contextmanager
def load(cluster, assignment=SPREAD):
    topic = cluster.topic(assignment)
    with Ledger(cluster, topic, len(assignment)) as ledger:
        yield topic, ledger
        ledger.progress()
        cluster.await_full_isr(topic, len(assignment))


def assert_healthy(cluster):
    for node in cluster.nodes.values():
        if node.answers:
            assert cluster.project.execute(node.service, "highwater-ready")


def test_clients_work_from_the_host_and_from_another_container(cluster):
    client = ["run", "--rm", "--interactive", "--network", cluster.project.network, IMAGE, "highwater"]
    docker(*client, "produce", "greetings", "-b", "broker-2:9092", stdin="hello\n")
    assert cluster.values("greetings") == [b"hello"]
    assert len(cluster.metadata("greetings")[2][0].replicas) == 3
    cluster.write("greetings", [b"again"])
    read = cluster.project.execute("broker-1", "highwater consume greetings --from-beginning --exit")
    assert read.split() == ["hello", "again"]


def test_ports_are_published_on_loopback_only_and_nothing_runs_as_root(cluster):
    for service in cluster.project.services:
        bindings = cluster.project.inspect(service)["HostConfig"]["PortBindings"] or {}
        assert {binding["HostIp"] for found in bindings.values() for binding in found} <= {"127.0.0.1"}
        assert cluster.project.execute(service, "id -u") == "1000"


def test_a_killed_leader_is_replaced_on_the_evidence_of_its_death(cluster):
    with load(cluster) as (topic, ledger):
        cluster.fail_over(topic, 1, "kill")
        ledger.progress()
        assert_healthy(cluster)
        events = cluster.project.execute("broker-2", f"highwater events -b localhost:9092 --topic {topic}")
        assert "leader 1 ->" in events and "silent" not in events, events
        cluster[1].start()


def test_a_dead_peer_does_not_flood_the_logs(cluster):
    def lines():
        return {node.service: len(cluster.project.logs(node.service)) for node in cluster.nodes.values()}

    with load(cluster) as (topic, ledger):
        victims = cluster[1], cluster[cluster.active_controller()]
        for victim in victims:
            victim.kill()
        ledger.progress()
        before = lines()
        stays(lambda: not ledger.failed, 2 * SESSION_SECONDS)
        assert all(count - before[service] <= 5 for service, count in lines().items()), cluster.project.compose("logs")
        for victim in victims:
            victim.start()


def test_a_killed_active_controller_is_replaced(cluster):
    with load(cluster) as (topic, ledger):
        active = cluster.active_controller()
        cluster[active].kill()
        until(lambda: cluster.active_controller() != active)
        cluster.fail_over(topic, 1, "kill")
        ledger.progress()
        assert_healthy(cluster)
        cluster[active].start()
        cluster[1].start()


def test_a_paused_leader_is_replaced_and_rejoins(cluster):
    with load(cluster) as (topic, ledger):
        cluster.fail_over(topic, 1, "pause")
        ledger.progress()
        cluster[1].resume()


@pytest.mark.parametrize("new_address", [False, True], ids=["same address", "new address"])
def test_a_disconnected_leader_is_replaced_and_rejoins(cluster, new_address):
    with contextlib.ExitStack() as squatters, load(cluster) as (topic, ledger):
        before = cluster[1].address()
        cluster.fail_over(topic, 1, "disconnect")
        if new_address:
            squatter = docker("run", "--detach", "--network", cluster.project.network, IMAGE, "sleep", "300")
            squatters.callback(docker, "rm", "--force", squatter)
        ledger.progress()
        cluster[1].reconnect()
        assert (cluster[1].address() != before) == new_address


def test_sigterm_stops_process_1_cleanly(cluster):
    with load(cluster) as (topic, ledger):
        assert cluster.project.execute("broker-1", "cat /proc/1/comm") == "highwater"
        cluster.fail_over(topic, 1, "stop")
        assert cluster.project.inspect("broker-1")["State"]["ExitCode"] == 0
        ledger.progress()
        cluster[1].start()


def test_nothing_is_lost_when_every_container_is_killed(cluster):
    names = [node.name for node in cluster.nodes.values()]
    with load(cluster):
        docker("kill", *names)
        docker("start", *names)


def test_down_and_up_keep_the_data(cluster):
    with load(cluster):
        cluster.project.down()
        assert subprocess.run(["docker", "inspect", cluster[1].name], capture_output=True).returncode != 0
        cluster.project.up()


def leave_broker_2_behind(cluster, ledger, topic):
    cluster[2].kill()
    cluster.await_state(topic, lambda state: state.isr == {1}, via=3)
    ledger.progress()


def test_without_unclean_election_the_partition_waits_and_loses_nothing(cluster):
    topic = cluster.topic([(1, 2)], min_insync_replicas=1)
    with Ledger(cluster, topic) as ledger:
        leave_broker_2_behind(cluster, ledger, topic)
        cluster[1].kill()
        cluster[2].start()
        until(lambda: cluster.metadata(topic, via=3)[0] == {2, 3})
        stays(lambda: cluster.metadata(topic)[2][0].leader == -1, SESSION_SECONDS)
        assert "highwater_offline_partitions 0" not in cluster[3].get("/metrics")
        cluster[1].start()
        ledger.progress()
        cluster.await_full_isr(topic)


def test_with_unclean_election_the_stale_replica_leads_and_the_loss_is_reported(cluster):
    topic = cluster.topic([(1, 2)], min_insync_replicas=1, unclean_leader_election_enable="true")
    with pytest.raises(AssertionError, match="acknowledged records are gone"), Ledger(cluster, topic) as ledger:
        leave_broker_2_behind(cluster, ledger, topic)
        # An idempotent producer cannot go on after its records have vanished, so the load ends here.
        ledger.done.set()
        ledger.thread.join()
        assert ledger.producer.flush(60) == 0
        cluster[1].kill()
        cluster[2].start()
        cluster.await_state(topic, lambda state: state.leader == 2, via=3)
    cluster[1].start()
    cluster.await_full_isr(topic)
    events = f"highwater events -b localhost:9092 --topic {topic}"
    until(lambda: "broker 1 cut offsets" in cluster.project.execute("broker-3", events), what="a report of the loss")
    assert 'highwater_elections_total{kind="unclean"} 1' in cluster[3].get("/metrics")
