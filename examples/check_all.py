"""Runs `highwater check` on each example, and says whether it caught the wrong ones and passed the right ones.

The program is the one that $HIGHWATER names, or else the one on the PATH. The exit code is 1 if any run went otherwise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Example:
    path: str
    promise: str
    caught_by: str | None = None
    """The trial that must catch it, if it is wrong."""
    cause: str = ""
    """A part of the likely cause that this trial must name."""


@dataclass(frozen=True)
class Run:
    example: Example
    exit_code: int
    report: dict[str, Any]
    seconds: float

    def is_as_expected(self) -> bool:
        trials = {trial["name"]: trial for trial in self.report.get("trials", [])}
        if self.example.caught_by is None:
            return self.exit_code == 0 and all(trial["result"] == "held" for trial in trials.values())
        aimed = trials.get(self.example.caught_by, {})
        return self.exit_code == 1 and aimed.get("result") == "broken" and self.example.cause in aimed["cause"]


EXAMPLES = [
    Example("at_least_once.py", "at-least-once"),
    Example("at_least_once_kafka_python.py", "at-least-once"),
    Example("exactly_once.py", "exactly-once"),
    Example("wrong/auto_commit.py", "at-least-once", "kill-before-write", "enable.auto.commit=false"),
    Example("wrong/commit_first.py", "at-least-once", "kill-before-write", "before the writes are acknowledged"),
    Example("wrong/unchecked_writes.py", "at-least-once", "refused-write", "Check the result of every write"),
    Example("wrong/acks_one.py", "at-least-once", "leader-dies", "acks=all"),
    Example("wrong/idempotence_only.py", "exactly-once", "kill-after-write", "transactional.id"),
    Example("wrong/offsets_outside.py", "exactly-once", "kill-after-commit", "not committed in the transaction"),
    Example("wrong/off_by_one.py", "exactly-once", "kill-before-read", "plus one"),
]


def check(example: Example, *options: str, program: str = os.environ.get("HIGHWATER", "highwater")) -> Run:
    command = [program, "check", "--input", "orders", "--output", "shipments", "--promise", example.promise, "--json"]
    service = [sys.executable, str(Path(__file__).parent / example.path)]
    began = time.monotonic()
    ended = subprocess.run([*command, *options, "--", *service], capture_output=True, text=True)
    return Run(example, ended.returncode, json.loads(ended.stdout or "{}"), time.monotonic() - began)


def print_table(examples: list[Example], runs: list[Run]) -> None:
    print(f"{'EXAMPLE':32}{'EXPECTED':20}{'AS EXPECTED':13}{'MEDIAN':8}LONGEST")
    for example in examples:
        own = [run for run in runs if run.example == example]
        good = f"{sum(run.is_as_expected() for run in own)} of {len(own)}"
        seconds = [run.seconds for run in own]
        median = f"{statistics.median(seconds):.0f} s"
        print(f"{example.path:32}{example.caught_by or 'held':20}{good:13}{median:8}{max(seconds):.0f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1, metavar="N", help="how often to check each example")
    parser.add_argument("--jobs", type=int, default=4, metavar="J", help="how many checks to run side by side")
    parser.add_argument("names", nargs="*", help="check only the examples whose path has one of these")
    arguments = parser.parse_args()
    examples = [example for example in EXAMPLES if any(name in example.path for name in arguments.names or [""])]
    if not examples or arguments.runs < 1 or arguments.jobs < 1:
        parser.error("that leaves nothing to run")

    runs: list[Run] = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for run in pool.map(check, examples * arguments.runs):
            runs.append(run)
            outcome = "as expected" if run.is_as_expected() else f"NOT AS EXPECTED: {json.dumps(run.report)}"
            print(f"[{len(runs)}] {run.example.path}: {run.seconds:.0f} s, {outcome}", file=sys.stderr)
    print_table(examples, runs)
    return 0 if all(run.is_as_expected() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
