"""A controller's store that is damaged, goes back, is moved, or meets a shortage."""

import contextlib
import fcntl
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from cluster import CONTROLLER, KAFKA_HOME, Cluster, until
from damage import flip, highwater, serves, single
from wire import Error

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="the files are Highwater's")

FREQUENT_SNAPSHOTS = {"metadata.log.max.entries.between.snapshots": 20}
ROUNDS = int(os.environ.get("CONTROLLER_DAMAGE_ROUNDS", 8))
SEED = int(os.environ.get("CONTROLLER_DAMAGE_SEED", 1))
RELEASED = Path(__file__).parent / "released" / "9b0bd12.tar.xz"


def create(node, name, **config):
    def attempt():
        with node.connect() as connection:
            outcome = connection.create_topic(name, assignment=[(node.id,)], config=config)
        return outcome in (Error.NONE, Error.TOPIC_ALREADY_EXISTS)

    until(attempt, 60, f"the creation of {name}")


def grow_log(node, prefix, entries):
    """Large entries spread the log over several of sled's segments."""
    for number in range(entries):
        create(node, f"{prefix}-{number}", **{"leader.replication.throttled.replicas": ",".join(["1000:1000"] * 2500)})


def knows(node, name):
    with node.connect(3) as connection:
        return bool(connection.metadata(name)[2])


def said(node, since=0):
    return node.output.read_text()[since:]


def prove_that_it_votes(cluster, node, name):
    """With another voter down, nothing is decided without this one."""
    other = cluster[node.id % 3 + 1]
    other.kill()
    create(node, name)
    other.start()
    until(lambda: knows(other, name))


def await_voting(node, since):
    """A voter logs whom it follows only once it votes, and a leader logs that it is active."""
    pattern = rf"following controller|controller {node.id}\b.* active|has caught up"
    until(lambda: re.search(pattern, said(node, since)), 60, said(node, since))


def test_a_voter_rejoins_by_itself_whatever_file_of_its_store_is_damaged(launch):
    cluster, draw, names = launch(FREQUENT_SNAPSHOTS), random.Random(SEED), []
    for number in range(ROUNDS):
        grow_log(cluster[1], f"large-{number}", 3)
        node, running = cluster[draw.randint(1, 3)], draw.random() < 0.5
        end = draw.choice([node.kill, node.stop])
        if not running:
            end()
        files = [path for path in node.data.glob("controller/**/*") if path.is_file() and path.suffix != ".tmp"]
        path = draw.choice([*sorted(files), node.data / "controller.synced", node.data / "controller/log/db"])
        kind, size = draw.choice(["flip", "cut", "delete"]), len(path.read_bytes().rstrip(b"\0"))
        print(f"round {number}: {kind} {path}, running: {running}")
        if kind == "delete":
            path.unlink()
        elif kind == "cut":
            os.truncate(path, draw.randrange(size))
        else:
            flip(path, draw.randrange(size), 1 << draw.randrange(8))
        if running:
            grow_log(cluster[node.id % 3 + 1], f"meanwhile-{number}", 3)
            assert node.answers, said(node)
            end()
        since = len(said(node))
        node.start()
        await_voting(node, since)
        names.append(f"round-{number}")
        prove_that_it_votes(cluster, node, names[-1])
    assert all(knows(node, name) for node in cluster.nodes.values() for name in names)
    assert not any("because of a bug" in said(node) for node in cluster.nodes.values())


def test_a_log_on_which_sled_panics_is_set_aside(launch, tmp_path):
    cluster = launch()
    node, log = cluster[3], cluster[3].data / "controller/log"
    grow_log(node, "large", 24)
    node.kill()

    def panics(at):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        shutil.copytree(log, tmp_path / "copy")
        flip(tmp_path / "copy/db", at)
        return highwater("read-controller-log", tmp_path / "copy").returncode in (101, -signal.SIGABRT)

    flip(log / "db", next(filter(panics, range(100_000, (log / "db").stat().st_size, 50_000))))
    since = len(said(node))
    node.start()
    await_voting(node, since)
    (kept,) = node.data.glob("controller.set-aside.*")
    assert "sled cannot read it" in said(node, since)
    assert str(kept) in said(node, since) and kept.stat().st_mode & 0o077 == 0
    prove_that_it_votes(cluster, node, "after")


def test_the_leader_notices_a_whole_data_directory_from_a_backup(launch, tmp_path):
    cluster = launch()
    with cluster[1].connect() as connection:
        leader = cluster[until(connection.active_controller)]
    node = cluster[leader.id % 3 + 1]
    node.stop()
    shutil.copytree(node.data, tmp_path / "backup")
    node.start()
    # With the third voter down, the entry is committed only once this one has acknowledged it.
    prove_that_it_votes(cluster, node, "later")
    node.kill()
    shutil.rmtree(node.data), (tmp_path / "backup").rename(node.data)
    node.start()
    until(lambda: "has caught up" in said(node), what=said(node))
    assert "which it has acknowledged to the leader" in said(node)
    prove_that_it_votes(cluster, node, "after")


def test_voters_that_all_went_back_wait_until_an_operator_accepts_that(launch, tmp_path):
    cluster = launch()
    create(cluster[1], "early")
    for node in cluster.nodes.values():
        until(lambda: knows(node, "early"))
    cluster.__exit__()
    for node in cluster.nodes.values():
        shutil.copytree(node.data / "controller", tmp_path / f"backup{node.id}")
    cluster.start()
    for node in cluster.nodes.values():
        prove_that_it_votes(cluster, node, f"late-{node.id}")
    cluster.__exit__()
    for node in cluster.nodes.values():
        shutil.rmtree(node.data / "controller"), (tmp_path / f"backup{node.id}").rename(node.data / "controller")
    cluster.start()
    for node in cluster.nodes.values():
        until(lambda: f"delete {node.data}/controller.synced" in said(node), what=said(node))
        assert not list(node.data.glob("controller.set-aside.*"))
    cluster.__exit__()
    for node in cluster[1], cluster[2]:
        (node.data / "controller.synced").unlink()
    # The brokers have applied later metadata too, and would each stop and ask for this step.
    for node in cluster.nodes.values():
        (node.data / "applied-metadata.json").unlink()
    cluster.start()
    until(lambda: "has caught up" in said(cluster[3]), what=said(cluster[3]))
    for node in cluster.nodes.values():
        until(lambda: knows(node, "early") and not knows(node, "late-1"))


def test_the_only_controller_names_the_step_that_accepts_an_older_store(launch, tmp_path):
    cluster = launch(split=True)
    node = cluster[CONTROLLER]
    node.stop()
    shutil.copytree(node.data / "controller", tmp_path / "backup")
    node.start(), create(cluster[1], "late"), node.stop()
    shutil.rmtree(node.data / "controller"), (tmp_path / "backup").rename(node.data / "controller")
    for _ in range(2):
        node.start()
        assert node.process.wait(30) == 1
    assert "but once reached entry" in said(node)
    Path(re.findall(r"delete (\S+), and start", said(node))[-1]).unlink()
    since = len(said(node))
    node.start()
    await_voting(node, since)


def test_the_only_controller_does_without_sleds_derived_files(tmp_path):
    with single(tmp_path) as node:
        node.start(), serves(node), create(node, "kept"), node.stop()
        for pattern in "conf", "snap.*":
            node.start(), serves(node), node.stop()
            flip(next(node.data.glob(f"controller/log/{pattern}")), 3)
            node.start()
            assert serves(node) and knows(node, "kept"), said(node)
            node.stop()


def unpack_release(root):
    with tarfile.open(RELEASED) as packed:
        packed.extractall(root, filter="data")


def test_a_store_from_an_earlier_release_becomes_private(tmp_path):
    unpack_release(tmp_path)
    with Cluster(tmp_path, {"metadata.log.max.snapshot.interval.ms": 1}) as cluster:
        folder = cluster[1].data / "controller"
        until((folder / "snapshot").exists)
        cluster[1].stop()
        assert [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077] == []


@pytest.fixture
def other_disk():
    """A folder that is on another file system than the tests' own, where the machine has one."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


def test_a_store_from_an_earlier_release_is_carried_over_to_metadata_log_dir(tmp_path, other_disk):
    unpack_release(tmp_path)
    cluster = Cluster(tmp_path, {"log.retention.ms": -1})
    for node in cluster.nodes.values():
        node.config.write_text(node.config.read_text() + f"metadata.log.dir={other_disk}/{node.id}\n")
    for _ in range(2):
        with cluster:
            assert len(cluster.values("orders")) == 255
    for node in cluster.nodes.values():
        assert (other_disk / f"{node.id}/controller/log/db").exists() and not list(node.data.glob("controller*"))
        assert "does not trust" not in said(node)


def test_a_controller_alone_keeps_everything_in_metadata_log_dir(launch, other_disk):
    cluster = launch(split=True)
    node = cluster[CONTROLLER]
    create(cluster[1], "before")
    node.kill()
    node.config.write_text(node.config.read_text() + f"metadata.log.dir={other_disk}\n")
    node.start(), create(cluster[1], "moved"), node.kill()
    # As a reboot does to a temporary folder.
    shutil.rmtree(node.data)
    node.start(), create(cluster[1], "after")
    assert all(knows(cluster[1], name) for name in ("before", "moved")) and not node.data.exists()


def test_a_lost_metadata_log_dir_starts_no_new_cluster(tmp_path):
    with single(tmp_path, **{"metadata.log.dir": tmp_path / "metadata"}) as node:
        node.start(), serves(node), node.stop()
        shutil.rmtree(tmp_path / "metadata")
        node.start()
        assert node.process.wait(30) == 1 and "belongs to a cluster" in said(node)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="it changes a running process's limit")
def test_a_controller_without_a_free_descriptor_goes_on_deciding(launch):
    cluster = launch(FREQUENT_SNAPSHOTS, split=True)
    node = cluster[CONTROLLER]
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    for number in range(30):
        create(cluster[1], f"topic-{number}")
    until(lambda: "cannot save a snapshot" in said(node))
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, limits)
    until((node.data / "controller/snapshot").exists)
    create(cluster[1], "after")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("it needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_up(disk):
    with contextlib.suppress(OSError), (disk / "filling").open("ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass
    assert os.statvfs(disk).f_bavail == 0


def test_a_controller_decides_and_starts_on_a_full_disk_and_takes_its_reserve_again(small_disk, tmp_path):
    cluster = Cluster(tmp_path, FREQUENT_SNAPSHOTS, split=True)
    node, spare = cluster[CONTROLLER], small_disk / "controller.reserve"
    node.config.write_text(node.config.read_text() + f"metadata.log.dir={small_disk}\n")
    with cluster:
        reserved = until(lambda: spare.stat().st_size)
        fill_up(small_disk)
        for number in range(30):
            create(cluster[1], f"topic-{number}")
        assert "neither votes nor leads" not in said(node)
        node.kill(), node.start()
        create(cluster[1], "started")
        assert spare.stat().st_size < reserved
        (small_disk / "filling").unlink()
        until(lambda: spare.stat().st_size == reserved and (small_disk / "controller/snapshot").exists())


def test_a_cluster_starts_on_the_full_disk_that_it_shares_and_deletes_a_topic(small_disk, tmp_path):
    cluster = Cluster(tmp_path)
    for node in cluster.nodes.values():
        node.data = small_disk / str(node.id)
        node.config.write_text(node.config.read_text() + f"log.dirs={node.data}\n")
    with cluster:
        big, small = cluster.topic(), cluster.topic()
        for _ in range(8):
            cluster.write(big, [bytes(900_000)])
        cluster.write(small, [b"kept"])
        fill_up(small_disk)
    with cluster:
        assert highwater("topic", "delete", big, "-b", cluster.bootstrap).returncode == 0
        until(lambda: not any(node.segments(big) for node in cluster.nodes.values()))
        cluster.await_state(small, lambda p: len(p.isr) == 3)
        cluster.write(small, [b"more"])
        assert cluster.values(small) == [b"kept", b"more"]


def test_a_damaged_log_keeps_its_bytes_while_no_other_copy_is_known(tmp_path):
    with single(tmp_path) as node:
        node.start(), serves(node), create(node, "early-topic"), create(node, "late-topic"), node.kill()
        log = node.data / "controller/log"
        sound = (log / "db").read_bytes()
        (log / "db").write_bytes(sound.replace(b"early-topic", b"EARLY-topic"))
        before = {path: path.read_bytes() for path in log.rglob("*") if path.is_file()}
        node.start()
        assert node.process.wait(30) == 1, said(node)
        assert before == {path: path.read_bytes() for path in log.rglob("*") if path.is_file()}
        # As a kill leaves it, when a failed read has made sled overwrite a sound log.
        shutil.copytree(log, log.with_name("log.backup"))
        (log.with_name("log.backup") / "db").write_bytes(sound)
        node.start()
        assert serves(node) and knows(node, "late-topic"), said(node)
        assert not log.with_name("log.backup").exists()


def test_metadata_log_dir_may_be_the_stores_own_folder_but_nothing_inside_it(tmp_path):
    with single(tmp_path) as node:
        node.start(), serves(node), create(node, "kept"), node.stop()
        config = node.config.read_text()
        (tmp_path / "link").symlink_to(node.data)
        node.config.write_text(config + f"metadata.log.dir={tmp_path}/link/controller/inner\n")
        node.start()
        assert node.process.wait(30) == 1 and "metadata.log.dir is inside" in said(node)
        node.config.write_text(config + f"metadata.log.dir={node.data}/controller/\n")
        node.start()
        assert serves(node) and knows(node, "kept"), said(node)
        assert {path.name for path in (node.data / "controller").iterdir()} <= {"log", "snapshot"}


def test_a_controller_alone_leaves_a_store_in_log_dirs_only_if_it_is_anothers(launch, tmp_path):
    cluster = launch(split=True)
    node = cluster[CONTROLLER]
    create(cluster[1], "before")
    node.kill()
    config = node.config.read_text()
    node.config.write_text(config + f"metadata.log.dir={tmp_path}/metadata\n")

    def assert_refused(cause):
        since = len(said(node))
        node.start()
        assert node.process.wait(30) == 1 and cause in said(node, since), said(node, since)
        assert not (tmp_path / "metadata/controller").exists()

    with (node.data / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert_refused("is locked")
    stamp = (node.data / "node.json").read_bytes()
    (node.data / "node.json").unlink(), (node.data / "node.copy.json").unlink()
    assert_refused("nothing says whose it is")
    (node.data / "node.json").write_bytes(stamp)
    node.start(), create(cluster[1], "moved"), node.kill()

    # Broker 1 has locked its directory, and its stamp names it.
    (cluster[1].data / "controller").mkdir()
    node.config.write_text(node.config.read_text() + f"log.dirs={cluster[1].data}\n")
    node.start(), create(cluster[1], "after")
    assert knows(cluster[1], "before") and "is another node's" in said(node)
