"""`highwater up`, as a newcomer uses it: with kcat, a big text file and kill -9."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import pytest

from cluster import BINARY, KAFKA_HOME, until
from wire import LATEST, Connection

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka has no such command")]
TEXT_BYTES = 100 << 20


@pytest.fixture
def brokers(tmp_path):
    """The port and the process id of each broker, as `highwater up` prints them."""
    command = [BINARY, "up", "--port", "0", "--data-dir", tmp_path / "data"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            found = {}
            for line in up.stdout:
                if row := re.match(r"(\d+) +broker +localhost:(\d+) +(\d+)", line):
                    found[int(row[1])] = int(row[2]), int(row[3])
                if "is ready" in line:
                    break
            assert len(found) == 3
            yield found
            up.send_signal(signal.SIGINT)
            assert up.wait(90) == 0
        finally:
            up.kill()
    shutil.rmtree(tmp_path / "data")


@pytest.fixture
def text(tmp_path):
    """A file of real source code and its number of lines. It has no empty line, since kcat would skip that."""
    cargo = Path(os.environ.get("CARGO_HOME", "~/.cargo")).expanduser()
    sources = sorted((cargo / "registry/src").rglob("*.rs")) or sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    path, count = tmp_path / "text", 0
    with path.open("wb") as output:
        while output.tell() < TEXT_BYTES:
            for source in sources:
                lines = [line + b"\n" for line in source.read_bytes().split(b"\n") if 0 < len(line) < 500_000]
                output.writelines(lines)
                count += len(lines)
                if output.tell() >= TEXT_BYTES:
                    break
    yield path, count
    path.unlink()


def test_kcat_reads_back_a_big_file_whose_leader_was_killed_midway(brokers, text):
    path, lines = text
    kcat = ["kcat", "-b", ",".join(f"localhost:{port}" for port, _ in brokers.values()), "-t", "text", "-p", "0"]
    with Connection(brokers[1][0]) as connection:
        partition = until(lambda: connection.metadata("text", create=True)[2].get(0))
    assert len(partition.replicas) == 3
    port, pid = brokers[partition.leader]

    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(subprocess.Popen([*kcat, "-P", "-E", "-X", "enable.idempotence=true", "-l", path]))
        stack.callback(writer.kill)
        leader = stack.enter_context(Connection(port))
        while (stored := leader.list_offset("text", LATEST)[1]) < lines // 3:
            assert writer.poll() is None, "kcat ended early"
            time.sleep(0.005)
        os.kill(pid, signal.SIGKILL)
        assert stored < lines, "the kill came too late to prove anything"
        assert writer.wait(240) == 0

    with subprocess.Popen([*kcat, "-C", "-E", "-e", "-q", "-X", "check.crcs=true"], stdout=subprocess.PIPE) as reader:
        read = hashlib.file_digest(reader.stdout, "sha256").hexdigest()
    with path.open("rb") as written:
        assert (reader.returncode, read) == (0, hashlib.file_digest(written, "sha256").hexdigest())
