"""Small files that are damaged, and controllers whose data has gone back."""

import json
import shutil

import pytest

from cluster import CONTROLLER, KAFKA_HOME, stays, until
from damage import flip

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="it knows Highwater's own ways")]

APPLIED = "applied-metadata.json"
VALUES = [b"acknowledged after the backup"]


def restart(node):
    node.stop()
    node.start()


def back_up(cluster, backup, restarts):
    """Copies the controller's directory. Each of the restarts that follow starts a term."""
    cluster[CONTROLLER].pause()
    shutil.copytree(cluster[CONTROLLER].data, backup)
    cluster[CONTROLLER].resume()
    for _ in range(restarts):
        restart(cluster[CONTROLLER])
        cluster.topic()


def restore(cluster, backup):
    cluster[CONTROLLER].kill()
    shutil.rmtree(cluster[CONTROLLER].data)
    shutil.copytree(backup, cluster[CONTROLLER].data)
    cluster[CONTROLLER].start()


def applied(node):
    return json.loads((node.data / APPLIED).read_text())["contents"]["position"]


def assert_stops_and_keeps(node, topic):
    assert node.process.wait(40) == 1
    last_line = node.output.read_text().splitlines()[-1]
    assert "metadata has gone back" in last_line and f"remove {node.data / APPLIED}" in last_line
    assert VALUES[0] in node.log_bytes(topic)


@pytest.mark.parametrize("restarts", [0, 1, 2], ids=["a later term", "the same term", "an earlier term"])
def test_running_brokers_stop_when_the_controller_is_restored(launch, tmp_path, restarts):
    cluster = launch(split=True)
    back_up(cluster, tmp_path / "backup", restarts)
    for _ in range(5):
        topic = cluster.topic()
    cluster.write(topic, VALUES)
    restore(cluster, tmp_path / "backup")
    for node in cluster.brokers.values():
        assert_stops_and_keeps(node, topic)
    cluster[1].start()
    assert_stops_and_keeps(cluster[1], topic)


def test_stopped_brokers_refuse_a_restored_controller_also_once_it_has_passed_them(launch, tmp_path):
    cluster = launch(split=True)
    earlier = cluster.topic([(1,)])
    cluster.write(earlier, [b"before the backup"])
    back_up(cluster, tmp_path / "backup", 1)
    topic = cluster.topic()
    cluster.write(topic, VALUES)
    cluster[3].pause()
    cluster[1].stop(), cluster[2].stop()
    restore(cluster, tmp_path / "backup")
    cluster[1].start()
    assert_stops_and_keeps(cluster[1], topic)

    (cluster[1].data / APPLIED).unlink()
    cluster[1].start()
    until(lambda: cluster.metadata("none", via=1)[0] == {1})
    assert cluster.values(earlier) == [b"before the backup"]
    until(lambda: cluster.topic([(1,)]) and applied(cluster[1]) > applied(cluster[2]))
    cluster[2].start()
    assert_stops_and_keeps(cluster[2], topic)
    cluster[3].resume()
    assert_stops_and_keeps(cluster[3], topic)


def test_a_deposed_controller_raises_no_alarm(launch):
    cluster = launch()
    for node in cluster.nodes.values():
        others = [n for n in cluster.nodes if n != node.id]
        node.pause()
        until(lambda: cluster.metadata("none", via=others[0])[0] == set(others))
        cluster.topic([others])
        restart(cluster[others[0]])
        node.resume()
        cluster.await_brokers()
    stays(lambda: all(node.answers for node in cluster.nodes.values()), 1)


def test_a_node_mends_each_small_file_and_keeps_its_storage_id(launch):
    cluster = launch()
    topic, node = cluster.topic(), cluster[1]
    cluster.write(topic, VALUES)
    stamp = (node.data / "node.json").read_bytes()
    for name in "node.json", "node.copy.json", APPLIED, "clean-stop.json", "high-watermarks.json":
        node.stop()
        path = node.data / name
        flip(path, path.read_bytes().index(b"1"), 2)
        node.start()
        cluster.await_brokers()
        assert f"{path} is damaged" in node.output.read_text()
    assert (node.data / "node.json").read_bytes() == (node.data / "node.copy.json").read_bytes() == stamp
    assert cluster.values(topic) == VALUES

    node.stop()
    (node.data / "node.json").unlink(), (node.data / "node.copy.json").unlink()
    node.start()
    assert node.process.wait(20) == 1 and "nothing says whose it is" in node.output.read_text()
