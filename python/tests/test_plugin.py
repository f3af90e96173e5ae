"""The plug-in, in pytest runs of their own."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest

ORDER_TEST = Path(__file__).with_name("test_order_service.py")
ROOT = Path(__file__).parents[2]


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def processes_with(variable: str) -> list[Path]:
    """Returns the running processes that have inherited this NAME=VALUE."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if variable.encode() in (process / "environ").read_bytes().split(b"\0"):
                found.append(process)
    return found


def test_the_manual_shows_the_order_test_and_it_is_short() -> None:
    source = ORDER_TEST.read_text()
    assert source in (ROOT / "docs/python.md").read_text()
    assert len(source.splitlines()) < 20


def test_the_order_test_fails_a_wrong_service_under_xdist_and_shows_the_events(pytester: pytest.Pytester) -> None:
    right = 'Path(__file__).parents[2] / "examples/at_least_once.py"'
    wrong = repr(str(ROOT / "examples/wrong/unchecked_writes.py"))
    pytester.makepyfile(ORDER_TEST.read_text().replace(right, wrong))
    result = pytester.runpytest_subprocess("--numprocesses=1")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "E * assert * == 100",
            "*- Highwater events and faults -*",
            "*fail produce NOT_ENOUGH_REPLICAS*",
            "*fault kill leader:shipments/0: killed broker *",
            "*shipments/0: leader *",
        ]
    )
    result.stdout.no_fnmatch_line("*__consumer_offsets/*")


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the processes in /proc")
@pytest.mark.parametrize("whole_group", [False, True])
def test_nothing_outlives_a_killed_pytest(pytester: pytest.Pytester, whole_group: bool) -> None:
    pytester.makepyfile(
        """
        import pathlib, time, pytest

        @pytest.mark.highwater(brokers=1, controllers=1)
        def test_waits(highwater):
            highwater.spawn("sh", "-c", "sleep 600 & sleep 600")
            highwater.pause(1)
            pathlib.Path("ready").touch()
            time.sleep(600)
        """
    )
    scratch = pytester.mkdir("scratch")
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen([sys.executable, "-m", "pytest"], env=environment, process_group=0) as run:
        try:
            until(lambda: (pytester.path / "ready").exists() or run.poll() is not None)
            assert len(processes_with(f"TMPDIR={scratch}")) >= 6
            assert list(scratch.glob("highwater-*"))
        finally:
            (os.killpg if whole_group else os.kill)(run.pid, signal.SIGKILL)
    until(lambda: not processes_with(f"TMPDIR={scratch}"))
    assert not list(scratch.glob("highwater-*"))
