"""A throw-away cluster, and the means to feed and read it."""

import base64
import contextlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .errors import HighwaterError
from .lab import POLL_INTERVAL, Lab
from .processes import ProcessGroup
from .results import Applied, Record

StrPath = str | os.PathLike[str]
Data = str | bytes | None

# A client with this id uses up no request fault, and is left out of the verdict.
_OWN_CLIENT = ("-X", "client.id=highwater-lab-python")
_STOP_TIMEOUT = 60


class Cluster(Lab):
    """Starts a cluster of real processes on free ports, and waits until it is ready.

    It ends with `close`, at the end of a `with` block, or when this process dies. Its data is deleted then, unless
    `data_dir` is given. The brokers take the `racks` in turn, and `settings` go to every node.
    `program` defaults to $HIGHWATER, then to the one in this package's wheel, and then to `highwater` on the PATH.
    """

    bootstrap_servers: str
    """The value for a client's `bootstrap.servers`. It follows the brokers that are added and removed."""
    data_dir: Path
    """Holds a folder for each node, with its data and its `output.log`."""

    def __init__(
        self,
        *,
        brokers: int = 3,
        controllers: int = 3,
        racks: Sequence[str] = (),
        settings: Mapping[str, object] | None = None,
        data_dir: StrPath | None = None,
        program: StrPath | None = None,
    ) -> None:
        self._program = _find_program(program)
        self._group: ProcessGroup | None = None
        command = [self._program, "up", "--port=0", "--lab-port=0", "--json", "--exit-with-stdin"]
        command += [f"--brokers={brokers}", f"--controllers={controllers}", *_options("--override", settings)]
        if racks:
            command.append(f"--racks={racks if isinstance(racks, str) else ','.join(racks)}")
        if data_dir is not None:
            command.append(f"--data-dir={os.fspath(data_dir)}")
        with contextlib.ExitStack() as stack:
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            # A session of its own keeps Ctrl-C from the cluster, and lets it clean up if this process group is killed.
            self._up = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors, start_new_session=True
            )
            stack.callback(self._stop)
            line = self._up.stdout.readline() if self._up.stdout else b""
            if not line:
                raise HighwaterError(f"the cluster did not start: {self.output().removeprefix('error: ')}")
            ready = json.loads(line)
            self._cleanup = stack.pop_all()
        super().__init__(ready["lab"])
        self.bootstrap_servers = ready["bootstrap_servers"]
        self.data_dir = Path(ready["data_dir"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills what `spawn` has started, and ends the cluster."""
        self._cleanup.close()

    @property
    def is_closed(self) -> bool:
        return self._errors.closed

    @property
    def environment(self) -> dict[str, str]:
        """The variables through which a program finds this cluster."""
        servers = self.bootstrap_servers
        return {"BOOTSTRAP_SERVERS": servers, "HIGHWATER_BOOTSTRAP_SERVER": servers, "HIGHWATER_LAB": self.address}

    def output(self) -> str:
        """Returns what `highwater up` has reported, such as a node that ended by itself."""
        # The cluster writes through the same descriptor, so its position must not move.
        descriptor = self._errors.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace").strip()

    def fault(self, text: str) -> Applied:
        """Applies any fault, as `highwater fault` spells it."""
        applied = super().fault(text)
        if text.split()[0] in ("add", "remove"):
            self.bootstrap_servers = self._call("cluster")["bootstrap_servers"]
        return applied

    def spawn(self, *command: StrPath, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        """Starts a program with `environment` and `env`. It and its children are killed when the cluster ends."""
        if self._group is None:
            self._group = ProcessGroup()
            self._cleanup.callback(self._group.close)
        return self._group.spawn(
            [os.fspath(word) for word in command], {**os.environ, **self.environment, **(env or {})}
        )

    def run(self, *arguments: str | int, input: str = "") -> str:
        """Runs a `highwater` command on this cluster, such as `run("wait", "healthy")`, and returns its output."""
        command = [self._program, *map(str, arguments)]
        # The shell's login settings are for another cluster.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HIGHWATER_")}
        ran = subprocess.run(
            command,
            input=input,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=inherited | self.environment,
        )
        if ran.returncode:
            raise HighwaterError(f"highwater {' '.join(command[1:])} failed: {(ran.stderr or ran.stdout).strip()}")
        return ran.stdout

    def create_topic(self, name: str, partitions: int = 1, settings: Mapping[str, object] | None = None) -> None:
        """Creates a topic, with three replicas if there are as many brokers."""
        self.run("topic", "create", f"--partitions={partitions}", *_options("--config", settings), "--", name)

    def produce(self, topic: str, records: Mapping[Any, Data] | Iterable[Data | tuple[Data, Data]]) -> None:
        """Writes values, pairs of key and value, or a mapping's items. No request fault hits these writes."""
        items = records.items() if isinstance(records, Mapping) else records
        if isinstance(items, str | bytes):
            raise TypeError("records must be a collection; put a single value in a list")
        pairs = (item if isinstance(item, tuple) else (None, item) for item in items)
        lines = (json.dumps({"key": _encode(key), "value": _encode(value)}) + "\n" for key, value in pairs)
        self.run("produce", "--json", *_OWN_CLIENT, "--", topic, input="".join(lines))

    def consume(
        self, topic: str, *, until: int | Callable[[list[Record]], object] = 0, timeout: float = 60
    ) -> list[Record]:
        """Returns a topic's committed records, once there are `until` of them, or `until(records)` is true.

        No request fault hits these reads. After `timeout` seconds it raises TimeoutError.
        """
        deadline = time.monotonic() + timeout
        options = ("--json", "--from-beginning", "--exit", "-X", "isolation.level=read_committed", *_OWN_CLIENT)
        while True:
            records = [
                _record(json.loads(line)) for line in self.run("consume", *options, "--", topic).split("\n")[:-1]
            ]
            if len(records) >= until if isinstance(until, int) else until(records):
                return records
            if time.monotonic() > deadline:
                raise TimeoutError(f"after {timeout} s, {topic} has {len(records)} records, and not those awaited")
            time.sleep(POLL_INTERVAL)

    def wait_for_group(self, group: str, topic: str, *, timeout: float = 60) -> None:
        """Waits until a consumer group has committed past every record that the topic has now."""
        deadline = time.monotonic() + timeout
        ends = {record.partition: record.offset + 1 for record in self.consume(topic)}
        while True:
            committed: dict[int, int] = {}
            if any(listed["group"] == group for listed in json.loads(self.run("group", "list", "--json"))):
                offsets = json.loads(self.run("group", "describe", "--json", "--", group))["offsets"]
                committed = {it["partition"]: it["committed"] or 0 for it in offsets if it["topic"] == topic}
            if all(committed.get(partition, 0) >= end for partition, end in ends.items()):
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"after {timeout} s, {group} has not read {topic}: it is at {committed} of {ends}")
            time.sleep(POLL_INTERVAL)

    def _stop(self) -> None:
        # Closing the pipe is not enough while a fork of this process holds it too.
        self._up.terminate()
        try:
            self._up.communicate(timeout=_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._up.kill()
            self._up.communicate()


def _find_program(program: StrPath | None) -> str:
    wanted = os.fspath(program or os.environ.get("HIGHWATER") or _bundled_program() or "highwater")
    found = shutil.which(wanted)
    if found is None:
        raise HighwaterError(f"cannot find the program {wanted}; put highwater on the PATH, or name it in HIGHWATER")
    return os.path.abspath(found)


def _bundled_program() -> str | None:
    """Returns the program that came in the same wheel. It is not on the PATH unless its environment is activated."""
    for distribution in importlib.metadata.distributions(name="highwater-lab"):
        for file in distribution.files or []:
            if file.name == "highwater":
                return os.path.normpath(str(file.locate()))
    return None


def _options(option: str, settings: Mapping[str, object] | None) -> list[str]:
    texts = {name: str(value).lower() if isinstance(value, bool) else value for name, value in (settings or {}).items()}
    return [f"{option}={name}={text}" for name, text in texts.items()]


def _encode(data: Data) -> object:
    return {"base64": base64.b64encode(data).decode()} if isinstance(data, bytes) else data


def _decode(data: str | dict[str, str] | None) -> bytes | None:
    if isinstance(data, dict):
        return base64.b64decode(data["base64"])
    return None if data is None else data.encode()


def _record(fields: Mapping[str, Any]) -> Record:
    return Record(fields["partition"], fields["offset"], _decode(fields["key"]), _decode(fields["value"]))
