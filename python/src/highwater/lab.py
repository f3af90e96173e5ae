"""The client of a lab's HTTP API: faults, nodes, events and the verdict."""

import contextlib
import http.client
import json
import os
import time
import urllib.parse
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import HighwaterError
from .results import ActiveFault, Applied, Finding, Node, Verdict

Target = int | str
"""A node's id, a role such as "leader:orders/0", "rack:NAME", "client:ID", "brokers", "controllers" or "all"."""
Count = int | Literal["all"]

POLL_INTERVAL = 0.1
# This is longer than the lab waits for a node to stop.
_HTTP_TIMEOUT = 300


class Lab:
    """The lab of a cluster that runs already, at `address` or else at $HIGHWATER_LAB.

    Each fault is a method, and durations are in seconds. A request fault hits the next `count` requests of an API such
    as "produce" or "offset-commit", after letting `skip` pass. With `topic` or `client`, only those count.
    """

    address: str
    """The `host:port` of the lab's API and its live page."""

    def __init__(self, address: str | None = None) -> None:
        address = address or os.environ.get("HIGHWATER_LAB") or "localhost:9080"
        self.address = address.removeprefix("http://").rstrip("/")

    def fault(self, text: str) -> Applied:
        """Applies any fault, as `highwater fault` spells it."""
        return Applied.from_json(self._call("faults", {"fault": text}))

    def kill(self, *targets: Target) -> Applied:
        """Ends nodes as `kill -9` does."""
        return self._apply("kill", *targets)

    def stop(self, *targets: Target) -> Applied:
        """Stops nodes with SIGTERM, so that they hand over first."""
        return self._apply("stop", *targets)

    def start(self, *targets: Target) -> Applied:
        """Starts nodes again. This does not wait until they serve."""
        return self._apply("start", *targets)

    def restart(self, *targets: Target) -> Applied:
        """Stops nodes and starts them again. This does not wait until they serve."""
        return self._apply("restart", *targets)

    def pause(self, *targets: Target) -> Applied:
        """Freezes nodes with SIGSTOP."""
        return self._apply("pause", *targets)

    def resume(self, *targets: Target) -> Applied:
        """Lets paused nodes go on."""
        return self._apply("resume", *targets)

    def isolate(self, *targets: Target) -> Applied:
        """Cuts nodes off from every other node, or clients from every broker."""
        return self._apply("isolate", *targets)

    def cut(self, a: Target, b: Target, *, one_way: bool = False) -> Applied:
        """Silences the links between `a` and `b`, or only from `a` to `b`."""
        return self._apply("cut", a, b, "--one-way" if one_way else None)

    def slow(self, a: Target, b: Target, delay: float = 0.5, *, one_way: bool = False) -> Applied:
        """Delays what passes between `a` and `b`, or only from `a` to `b`."""
        return self._apply("slow", a, b, _delay(delay), "--one-way" if one_way else None)

    def heal(self, *targets: Target) -> Applied:
        """Ends every link, disk and request fault, or those of the targets. This starts and resumes nothing."""
        return self._apply("heal", *targets)

    def power_cut(self, *targets: Target) -> Applied:
        """Kills nodes, and drops the records that they have not fsynced."""
        return self._apply("power-cut", *targets)

    def wipe(self, *targets: Target) -> Applied:
        """Kills nodes, and deletes their data."""
        return self._apply("wipe", *targets)

    def corrupt(self, target: Target, partition: str | None = None) -> Applied:
        """Flips a byte in a replica of a partition such as "orders/0". A leader or follower target names its own."""
        return self._apply("corrupt", target, partition)

    def disk_full(self, *targets: Target) -> Applied:
        """Fails each write that needs space."""
        return self._apply("disk-full", *targets)

    def disk_slow(self, *targets: Target, delay: float = 0.5) -> Applied:
        """Delays each write and fsync."""
        return self._apply("disk-slow", *targets, _delay(delay))

    def disk_hang(self, *targets: Target) -> Applied:
        """Blocks each write and fsync."""
        return self._apply("disk-hang", *targets)

    def disk_error(self, *targets: Target) -> Applied:
        """Fails each write and fsync. A replica that met this stays out until its broker restarts."""
        return self._apply("disk-error", *targets)

    def throttle(self, client: str, *, rate: int = 10_000) -> Applied:
        """Gives a client, such as "client:billing", a quota of `rate` bytes per second to produce and to fetch."""
        return self._apply("throttle", client, f"--rate={rate}")

    def add_broker(self) -> Node:
        """Starts a broker under the lowest free id, and waits until it serves."""
        return self.node(self._apply("add", "broker").nodes[0])

    def add_controller(self) -> Node:
        """Starts a controller under the lowest free id, and waits until it votes."""
        return self.node(self._apply("add", "controller").nodes[0])

    def remove(self, target: Target) -> Applied:
        """Drains a broker or ends a controller's vote, then stops the node and deletes its data."""
        return self._apply("remove", target)

    def drain(self, target: Target, *, undo: bool = False) -> Applied:
        """Moves every replica off a broker and waits for that. With `undo`, it lets the broker have replicas again."""
        return self._apply("drain", target, "--undo" if undo else None)

    def rebalance(self) -> Applied:
        """Evens out the replicas and the leaders, and waits for that."""
        return self._apply("rebalance")

    def lose_reply(
        self, api: str, *, topic: str | None = None, client: str | None = None, count: Count = 1, skip: int = 0
    ) -> "RequestFault":
        """The broker applies the request, and the connection closes without the answer."""
        return self._arm(_join("lose-reply", api, *_filter(topic, client, count, skip)))

    def fail(
        self,
        api: str,
        error: str | int,
        *,
        topic: str | None = None,
        client: str | None = None,
        count: Count = 1,
        skip: int = 0,
    ) -> "RequestFault":
        """The client gets an error such as "NOT_ENOUGH_REPLICAS", and nothing is applied."""
        return self._arm(_join("fail", api, error, *_filter(topic, client, count, skip)))

    def delay(
        self,
        api: str,
        delay: float = 2,
        *,
        topic: str | None = None,
        client: str | None = None,
        count: Count = 1,
        skip: int = 0,
    ) -> "RequestFault":
        """The broker applies the request, and its answer is held."""
        return self._arm(_join("delay", api, _delay(delay), *_filter(topic, client, count, skip)))

    def late(
        self,
        api: str,
        delay: float = 2,
        *,
        topic: str | None = None,
        client: str | None = None,
        count: Count = 1,
        skip: int = 0,
    ) -> "RequestFault":
        """The connection closes, and the broker gets the request afterwards."""
        return self._arm(_join("late", api, _delay(delay), *_filter(topic, client, count, skip)))

    def on(
        self,
        api: str,
        fault: str,
        *,
        after: bool = False,
        topic: str | None = None,
        client: str | None = None,
        count: Count = 1,
        skip: int = 0,
    ) -> "RequestFault":
        """Fires a fault such as "kill leader:orders/0" before the broker sees a request, or `after` it applied it."""
        trigger = _join("on", api, "--after" if after else "--before", *_filter(topic, client, count, skip))
        return self._arm(f"{trigger} {fault}")

    def faults(self) -> list[ActiveFault]:
        """Returns the faults in force, which are those that `heal` would end."""
        return [ActiveFault.from_json(fields) for fields in self._call("faults")["faults"]]

    def nodes(self) -> list[Node]:
        """Returns the brokers and then the controllers."""
        return [Node.from_json(fields) for fields in self._call("cluster")["nodes"]]

    def node(self, target: Target) -> Node:
        """Returns the node that a target names. While no node holds a role, this waits for up to ten seconds."""
        return Node.from_json(self._call("node?" + urllib.parse.urlencode({"target": target})))

    def events(self) -> list[str]:
        """Returns a line for each of the cluster's events and each fault, oldest first."""
        return list(self._call("events")["events"])

    def verdict(self) -> Verdict:
        """Judges the traffic of your own clients so far."""
        reply = self._call("verdict")
        return Verdict(reply["clean"], [Finding.from_json(fields) for fields in reply["findings"]], reply["gaps"])

    def assert_clean(self, *, allow_unfired: bool = False) -> None:
        """Raises AssertionError unless the verdict is clean. What the verdict could not judge is a warning.

        A test whose fault never happened has shown nothing. So this also fails if a request fault is still waiting for
        its first request, or `on` could not apply its fault, unless `allow_unfired` is set.
        """
        __tracebackhide__ = True
        verdict = self.verdict()
        if not verdict.clean:
            raise AssertionError(str(verdict))
        if not allow_unfired:
            listed = self._call("faults")
            problems = [f"never fired: {it['fault']}" for it in listed["faults"] if it["fired"] == 0]
            failed = (it for it in listed["faults"] + listed["ended"] if it.get("error"))
            problems += [f"failed: {it['fault']}: {it['error']}" for it in failed]
            if problems:
                raise AssertionError("\n".join(["The verdict is clean, but not every fault happened.", *problems]))
        for gap in verdict.gaps:
            warnings.warn(f"the verdict could not judge everything: {gap}", stacklevel=2)

    def _apply(self, *words: str | int | None) -> Applied:
        return self.fault(_join(*words))

    def _arm(self, text: str) -> "RequestFault":
        return RequestFault(self, self._call("faults", {"fault": text})["id"], text)

    def _call(self, route: str, body: object = None) -> Any:
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with contextlib.closing(http.client.HTTPConnection(self.address, timeout=_HTTP_TIMEOUT)) as connection:
                connection.request(method, f"/v1/{route}", text, {"Content-Type": "application/json"})
                response = connection.getresponse()
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise HighwaterError(f"no lab answers at {self.address}: {error}") from error
        if response.getheader("Content-Type") != "application/json":
            raise HighwaterError(f"what answers at {self.address} is not a lab, or too old a one for /v1/{route}")
        reply = json.loads(content)
        if response.status != 200:
            raise HighwaterError(reply.get("error", f"the lab answered with status {response.status}"))
        return reply


@dataclass(frozen=True)
class RequestFault:
    """A fault that waits for requests."""

    _lab: Lab = field(repr=False)
    id: int
    fault: str

    @property
    def fired(self) -> int:
        """How many requests it has hit."""
        return self._status()[0].fired or 0

    def wait(self, timeout: float = 60) -> None:
        """Waits until it is used up and what it does has happened, or until it first fires if its count is "all"."""
        deadline = time.monotonic() + timeout
        while True:
            status, is_in_force = self._status()
            if status.error:
                raise HighwaterError(f"{self.fault}: {status.error}")
            if status.fired and (not is_in_force or "--count=all" in self.fault.split()):
                return
            if not is_in_force:
                raise HighwaterError(f"{self.fault}: it was healed before it fired")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.fault}: it has hit {status.fired} requests in {timeout} s")
            time.sleep(POLL_INTERVAL / 10)

    def _status(self) -> tuple[ActiveFault, bool]:
        """Also returns whether it is in force."""
        listed = self._lab._call("faults")
        # A fault that ends during the call is in both lists.
        for name in "ended", "faults":
            for fields in listed[name]:
                if fields.get("id") == self.id:
                    return ActiveFault.from_json(fields), name == "faults"
        raise HighwaterError(f"{self.fault}: it has ended, and the lab keeps only the latest such faults")


def _join(*words: str | int | None) -> str:
    texts = [str(word) for word in words if word is not None]
    for text in texts:
        if text.split() != [text]:
            raise ValueError(f"{text!r} must be one word")
    return " ".join(texts)


def _delay(seconds: float) -> str:
    return f"--delay={round(seconds * 1000)}ms"


def _filter(topic: str | None, client: str | None, count: Count, skip: int) -> list[str]:
    options = {"topic": topic, "client": client, "count": None if count == 1 else count, "skip": skip or None}
    return [f"--{name}={value}" for name, value in options.items() if value is not None]
