"""Runs the commands of docs/operations.md as they are written."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from changing_cluster import ChangingCluster
from cluster import BINARY, KAFKA_HOME
from ledger import Ledger

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="runs Highwater's commands")]

SECTIONS = (Path(__file__).parents[2] / "docs/operations.md").read_text().split("\n## ")[1:]
RECIPES = {text.split("\n")[0]: re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for text in SECTIONS}
# The shell asks this process to start and stop nodes, and waits for its answer.
PRELUDE = """
exec 3>&1 1>&2
start-node() { echo start "$1" >&3; read -r; }
stop-node() { echo stop "$1" >&3; read -r; }
highwater() { "$HIGHWATER" "$@" </dev/null; }
"""


@pytest.fixture
def cluster(tmp_path):
    with ChangingCluster(tmp_path, 3) as started:
        yield started


def follow(cluster, title, block=0):
    assert exit_code(cluster, title, block) == 0


def exit_code(cluster, title, block=0):
    script = re.sub("/(data|config|backup)/", f"{cluster.root}/", RECIPES[title][block]).replace("1h", "60s")
    script = re.sub(r"controller-(\S+):9093", r"${addresses[\1]}", script)
    addresses = " ".join(f"[{node_id}]={cluster.controller_address(node_id)}" for node_id in cluster.nodes)
    words = ["bash", "-xc", f"{PRELUDE}addresses=({addresses})\n{script}"]
    variables = os.environ | {"HIGHWATER": BINARY, "HIGHWATER_BOOTSTRAP_SERVER": cluster.bootstrap}
    with subprocess.Popen(words, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        for line in shell.stdout:
            action, node_id = line.split()
            getattr(cluster[int(node_id)], action)()
            print(file=shell.stdin, flush=True)
    return shell.returncode


def loaded(cluster):
    return Ledger(cluster, cluster.topic([(1, 2, 3), (2, 3, 1), (3, 1, 2), (1, 3, 2)], min_insync_replicas=2), 4)


def test_every_recipe_is_run_here():
    source = Path(__file__).read_text()
    for title, blocks in RECIPES.items():
        assert source.count(f'follow(cluster, "{title}"') == len(blocks) > 0, title


def test_a_broker_is_added_and_retired(cluster):
    with loaded(cluster) as ledger:
        cluster.configure(4, "broker", (1, 2, 3))
        follow(cluster, "Add a broker")
        assert cluster.replicas() == {1: 3, 2: 3, 3: 3, 4: 3}
        ledger.progress()
        follow(cluster, "Retire a broker")
        assert cluster.replicas() == {1: 4, 2: 4, 3: 4}
        ledger.progress()


def test_a_disk_is_replaced(cluster):
    with loaded(cluster) as ledger:
        follow(cluster, "Replace a disk")
        # The new disk's replicas and vote now have to count.
        cluster[1].kill()
        cluster.run("topic create later --replication-factor 2")
        ledger.progress()


def test_a_dead_controller_is_replaced(cluster):
    with loaded(cluster) as ledger:
        cluster[3].kill()
        cluster.configure(5, "controller", (1, 2, 3))
        follow(cluster, "Replace a controller")
        assert cluster.voters() == {1, 2, 5}
        ledger.progress()


def test_every_node_is_restarted(cluster):
    before = {node.process.pid for node in cluster.nodes.values()}
    with loaded(cluster) as ledger:
        follow(cluster, "Restart or upgrade one node at a time")
        ledger.progress()
    assert not before & {node.process.pid for node in cluster.nodes.values()}


def test_no_node_is_stopped_while_another_is_down_or_an_archive_is_missing(cluster):
    topic = cluster.topic()
    cluster[3].kill()
    cluster.await_state(topic, lambda state: 3 not in state.isr, via=1)
    for title, block in ("Restart or upgrade one node at a time", 0), ("Replace a disk", 0), ("Back up and restore", 1):
        running = [cluster[node_id].process for node_id in (1, 2)]
        assert exit_code(cluster, title, block) != 0
        assert [process.poll() for process in running] == [None, None], title


def test_a_backup_is_restored(cluster):
    topic = cluster.topic(min_insync_replicas=2)
    cluster.write(topic, [b"before"])
    follow(cluster, "Back up and restore")
    cluster.write(topic, [b"after"])
    later = cluster.topic()
    follow(cluster, "Back up and restore", 1)
    cluster.write(topic, [b"restored"])
    assert cluster.values(topic) == [b"before", b"restored"]
    assert later not in cluster.run("topic list").split()


def test_a_lost_quorum_is_recovered(cluster):
    topic = cluster.topic(min_insync_replicas=2)
    cluster.write(topic, [b"kept"])
    for node_id in 2, 3:
        cluster[node_id].pause()
    for node_id in 2, 3:
        cluster[node_id].kill()
        shutil.rmtree(cluster[node_id].data)
    follow(cluster, "Recover from a lost quorum")
    follow(cluster, "Recover from a lost quorum", 1)
    cluster.write(topic, [b"later"])
    assert cluster.voters() == {1, 2, 3} and cluster.values(topic) == [b"kept", b"later"]
