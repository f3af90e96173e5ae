"""The values that a lab and a cluster return."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self


@dataclass(frozen=True)
class _Result:
    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Leaves out the fields that a later release of the program has added."""
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})


@dataclass(frozen=True)
class Node(_Result):
    """A node, as it was when it was asked for."""

    id: int
    role: Literal["broker", "controller"]
    state: Literal["running", "paused", "down"]
    disk: Literal["ok", "full", "slow", "hang", "error"]
    address: str
    http_address: str
    rack: str | None = None


@dataclass(frozen=True)
class Applied(_Result):
    """What a fault did, and the ids of the nodes that it hit."""

    message: str
    nodes: list[int]


@dataclass(frozen=True)
class ActiveFault(_Result):
    """A fault that is in force."""

    fault: str
    """As `highwater fault` spells it."""
    fired: int | None = None
    """How many requests it has hit, if it is a request fault."""
    error: str | None = None
    """Why `on` could not apply its fault."""


@dataclass(frozen=True)
class Finding(_Result):
    """One way in which a client's records came to harm."""

    kind: str
    """One of "lost", "duplicated", "reordered", "refused" and "skipped"."""
    client: str
    topic: str
    partition: int
    records: int
    offsets: list[list[int]]
    """The first and last offset of each run of those records."""
    cause: str
    advice: str
    message: str

    def __str__(self) -> str:
        subject = f"{self.kind}: {self.topic}/{self.partition}, client {self.client}"
        return f"{subject}\n  what: {self.message}\n  cause: {self.cause}\n  advice: {self.advice}"


@dataclass(frozen=True)
class Verdict:
    """The judgement of the clients' traffic. It is true if it is clean."""

    clean: bool
    findings: list[Finding]
    gaps: list[str]
    """What the lab could not see or judge."""

    def __bool__(self) -> bool:
        return self.clean

    def __str__(self) -> str:
        summary = "The verdict is clean." if self.clean else "The verdict is not clean."
        return "\n".join([summary, *map(str, self.findings), *(f"not judged: {gap}" for gap in self.gaps)])


@dataclass(frozen=True)
class Record:
    """A committed record."""

    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
