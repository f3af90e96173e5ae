"""`highwater check` from outside: on the examples, on services with quirks, and with bad input.

A check mostly waits. So the first test that needs one starts them all, a few side by side.
"""

import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cluster import BINARY, KAFKA_HOME

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka has no lab")]
ROOT = Path(__file__).parents[2]
CHECK_ALL = runpy.run_path(str(ROOT / "examples/check_all.py"))
EXAMPLES = {example.path: example for example in CHECK_ALL["EXAMPLES"]}
SERVICE = [sys.executable, str(Path(__file__).with_name("check_service.py"))]
HOSTILE_KEY = '<a href="x">&\x1b[2J\uffff'
FILES = {
    "windows.jsonl": '\ufeff{"id": 7, "item": "größe"}\r\n\r\n{"id": 8, "item": "pear"}\r\n',
    "hostile.jsonl": "".join(json.dumps({"key": key, "value": "v"}) + "\n" for key in ["plain", HOSTILE_KEY]),
    "two.txt": "a:1\nb:2\n",
}
# The options and the service's quirks of each check.
CASES = {
    "defaults": ("--json --only kill-after-write,frozen-leader --max-stall 6s", ""),
    "new id": ("--json --only kill-after-write,kill-before-commit --max-stall 3s", "transaction"),
    "shared id": ("--json --only rebalance", "transaction=copy"),
    "auto-commit": ("--json --only kill-before-write,kill-after-commit", "store create"),
    "kip-848": ("--json --only kill-after-write,kill-before-commit,rebalance --max-stall 6s", "protocol=consumer"),
    "latest": ("--only kill-before-read,kill-after-commit", "latest"),
    "hang": ("--json --only refused-write --timeout 20s", "hang assign=3"),
    "lock": ("--json --only lost-write-reply,rebalance --output-key header:order", "header lock=lock"),
    "assign": ("--only rebalance --partitions 1", "assign=1"),
    "feed": ("--json --only lost-write-reply --feed windows.jsonl --output-key json:order.id", "json"),
    "hostile": ("--feed hostile.jsonl --junit hostile.xml", "drop=href"),
    "double": ("--json", "double=key-2"),
    "copies": ("--feed two.txt --key-separator :", "drop=-"),
    "key elsewhere": ("", "json"),
    "other topic": ("", "topic=parcels"),
}
EXACTLY_ONCE = {"new id", "shared id", "double"}


def command(options, service, promise="at-least-once"):
    topics = ["--input", "orders", "--output", "shipments"]
    return [str(BINARY), "check", *topics, "--promise", promise, *options.split(), "--", *service]


def check(options, service, promise="at-least-once", cwd=None):
    return subprocess.run(command(options, service, promise), capture_output=True, text=True, cwd=cwd)


def trials(run):
    return {trial["name"]: trial for trial in json.loads(run.stdout)["trials"]}


def results(run):
    return [trial["result"] for trial in trials(run).values()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("check")
    for name, text in FILES.items():
        (path / name).write_bytes(text.encode())
    return path


@pytest.fixture(scope="module")
def outcome(folder):
    """Waits for the check of an example or a case. A right example gets every trial, and a wrong one its own."""
    with ThreadPoolExecutor(6) as pool:
        runs = {}
        for path, example in EXAMPLES.items():
            only = ["--only", example.caught_by] if example.caught_by else []
            runs[path] = pool.submit(CHECK_ALL["check"], example, *only, program=str(BINARY))
        for name, (options, quirks) in CASES.items():
            promise = "exactly-once" if name in EXACTLY_ONCE else "at-least-once"
            runs[name] = pool.submit(check, options, SERVICE + quirks.split(), promise, folder)
        yield lambda name: runs[name].result()
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("path", EXAMPLES)
def test_a_wrong_example_is_caught_and_a_right_one_passes_every_trial(outcome, path):
    assert outcome(path).is_as_expected(), json.dumps(outcome(path).report, indent=1)


def test_every_example_and_trial_is_described(outcome):
    files = {str(path.relative_to(ROOT / "examples")) for path in (ROOT / "examples").rglob("*.py")}
    assert files - {"check_all.py"} == set(EXAMPLES)
    assert [path for path in EXAMPLES if f"({path})" not in (ROOT / "examples/README.md").read_text()] == []
    names = [trial["name"] for trial in outcome("at_least_once.py").report["trials"]]
    assert len(names) == 13
    assert [name for name in names if f"| `{name}` |" not in (ROOT / "docs/check.md").read_text()] == []


def test_stalls_are_cut_short_and_name_the_setting(outcome):
    run = outcome("defaults")
    assert run.returncode == 0, run.stdout
    stalls = [trial["stall"] for trial in trials(run).values()][1:]
    assert [(stall["setting"], stall["at_least"], stall["milliseconds"]) for stall in stalls] == [
        ("session.timeout.ms", True, 6000),
        ("socket.timeout.ms", True, 6000),
    ]
    assert "[3/3] frozen-leader" in run.stderr


def test_a_member_of_a_kip_848_group_is_rebalanced_and_waits_for_the_brokers_settings(outcome):
    run = outcome("kip-848")
    assert results(run) == ["held"] * 4, run.stdout
    assert trials(run)["kill-after-write"]["stall"]["setting"] == "group.consumer.session.timeout.ms"
    assert trials(run)["rebalance"]["stall"]["setting"] == "group.consumer.heartbeat.interval.ms"
    # The killed member was removed, so its successor did not wait out that session.
    assert trials(run)["kill-before-commit"]["stall"]["milliseconds"] < 40_000


def test_a_transaction_that_no_successor_aborts_is_a_stall_and_no_loss(outcome):
    run = outcome("new id")
    assert results(run) == ["held"] * 3, run.stdout
    assert trials(run)["kill-after-write"]["stall"]["at_least"]


@pytest.mark.parametrize("name", ["shared id", "auto-commit", "feed"])
def test_a_right_service_of_another_kind_is_not_accused(outcome, name):
    run = outcome(name)
    assert (run.returncode, set(results(run))) == (0, {"held"}), run.stdout


def test_a_loss_comes_with_keys_a_story_a_cause_and_a_command_that_repeats_it(outcome):
    run = outcome("latest")
    assert run.returncode == 1
    for part in ["Lost: key-", "It went on from offset", "auto.offset.reset=earliest", "has committed no offsets"]:
        assert part in run.stdout
    repeat = next(line.partition("Repeat: ")[2] for line in run.stdout.splitlines() if "Repeat: " in line)
    assert shlex.split(repeat) == command("--only kill-before-read", [*SERVICE, "latest"])


def test_a_service_that_hangs_is_stuck_and_has_lost_nothing(outcome):
    run = outcome("hang")
    trial = trials(run)["refused-write"]
    assert (run.returncode, trial["result"], trial["lost"]) == (1, "stuck", []), run.stdout
    assert "cannot write" in trial["service_output"]


def test_a_trial_whose_fault_did_not_fire_is_not_tried(outcome):
    run = outcome("lock")
    assert (run.returncode, results(run)) == (0, ["held", "held", "not-tried"]), run.stdout
    assert trials(run)["rebalance"]["reason"] == "a second instance ended with exit code 1"
    run = outcome("assign")
    assert run.returncode == 2 and "rebalance was not tried: the service joins no group" in run.stderr


def test_a_repeat_without_a_fault_fails_the_baseline(outcome):
    run = outcome("double")
    assert (run.returncode, results(run)) == (1, ["broken"] + ["not-tried"] * 12)
    assert trials(run)["baseline"]["duplicated"] == ["key-2"]


def test_keys_stay_text_in_the_terminal_and_in_junit(outcome, folder):
    run = outcome("hostile")
    assert run.returncode == 1 and "\x1b" not in run.stdout and r'<a href="x">&\u{1b}[2J' in run.stdout
    suite = ElementTree.parse(folder / "hostile.xml").find("testsuite")
    assert [suite.get(name) for name in ["tests", "failures", "skipped"]] == ["13", "1", "12"]
    assert r'Lost: <a href="x">&\u{1b}[2J\u{ffff}' in suite.find("testcase[@name='baseline']/failure").text


@pytest.mark.parametrize(
    "name, advice",
    [
        ("copies", "give it at least 400 records"),
        ("key elsewhere", "pass --output-key json:order.id"),
        ("other topic", "wrote to parcels, but not to shipments"),
    ],
)
def test_output_that_cannot_be_matched_is_no_verdict(outcome, name, advice):
    run = outcome(name)
    assert (run.returncode, run.stdout) == (2, "") and advice in run.stderr, run.stderr


@pytest.mark.parametrize(
    "options, service, reason",
    [
        ("", ["sh", "-c", r"printf 'no \033[1mconfig\n'; exit 3"], "exit code 3 before it had read from orders"),
        ("", ["./missing"], "cannot run ./missing"),
        ("--timeout 1s", ["sleep", "600"], "did not connect within 1.0 s"),
        ("--feed missing.txt", ["true"], "cannot read missing.txt"),
        ("--feed two.txt --key-separator =", ["true"], "two.txt: line 1: it has no key separator"),
    ],
)
def test_a_test_that_cannot_be_run_says_why_in_every_format(folder, options, service, reason):
    run = check(f"{options} --json --junit error.xml", service, cwd=folder)
    assert run.returncode == 2 and reason in run.stderr and "\x1b" not in run.stderr, run.stderr
    assert reason in run.stdout and json.loads(run.stdout)["error"]
    assert reason in ElementTree.parse(folder / "error.xml").find(".//error").text
    assert (r"| no \u{1b}[1mconfig" in run.stderr) == (service[0] == "sh")


@pytest.mark.parametrize("options", ["--only nothing", "--output-key json:", "--partitions 0", "--junit /missing/a"])
def test_a_bad_option_is_refused(options):
    run = check(options, ["true"])
    assert run.returncode == 2 and options.split()[1] in run.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_check(tmp_path, number):
    # The wrapper has a child, and an orphan that has left its session.
    service = ["sh", "-c", "(setsid sleep 600 &); sleep 600 & touch started; wait"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}

    def processes():
        return [
            link.parent.name for link in Path("/proc").glob("[0-9]*/cwd") if os.path.realpath(link) == str(tmp_path)
        ]

    with subprocess.Popen(command("", service), cwd=tmp_path, env=environment, start_new_session=True) as run:
        try:
            while not (tmp_path / "started").exists():
                assert run.poll() is None
                time.sleep(0.05)
            assert len(processes()) >= 10
        finally:
            os.killpg(run.pid, number)
    assert run.returncode == (-number if number == signal.SIGKILL else 2)
    deadline = time.monotonic() + 20
    while processes() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes() == []
