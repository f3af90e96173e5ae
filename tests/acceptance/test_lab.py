"""The lab from outside: the lessons, the fault command and its HTTP API, chaos, and the examples in its manual."""

import http.client
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from confluent_kafka import Producer

from cluster import BINARY, KAFKA_HOME, until

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Apache Kafka has no lab")]
ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/lab.md").read_text()
LESSONS = sorted(path.stem for path in (ROOT / "crates/lab/lessons").glob("*.scenario"))


def highwater(*arguments, **options):
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, **options)


def example(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def request(lab, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(lab, timeout=60)
    connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json", **headers})
    response = connection.getresponse()
    return response.status, json.loads(response.read() or "null")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """The address of the lab of a `highwater up`."""
    command = [BINARY, "up", "--port", "0", "--controllers", "1", "--data-dir", tmp_path / "data"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        try:
            address = next(found[1] for line in up.stdout if (found := re.search(r"break it at http://(\S+)", line)))
            monkeypatch.setenv("HIGHWATER_LAB", address)
            yield address
            up.send_signal(signal.SIGINT)
            assert up.wait(90) == 0
        finally:
            up.kill()


@pytest.mark.parametrize("name", LESSONS)
def test_lesson_meets_its_expectations(name):
    run = highwater("scenario", "run", name)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_course_lists_every_lesson_in_order_with_a_link_to_its_theory_that_resolves():
    listed = [line.split()[0] for line in highwater("scenario", "list").stdout.splitlines()]
    rows = re.findall(r"\| `([\w-]+)` \| \[.*\]\((\S+)#(\S+)\) \|", (ROOT / "docs/course.md").read_text())
    assert sorted(listed) == LESSONS and [name for name, _, _ in rows] == listed
    for name, page, anchor in rows:
        assert f"\ntheory {page}#{anchor}\n" in highwater("scenario", "show", name).stdout
        heading = highwater("scenario", "theory", name).stdout.splitlines()[0]
        assert heading in (ROOT / "docs" / page).read_text().splitlines()
        assert re.sub(r"[^\w -]", "", heading).strip().lower().replace(" ", "-") == anchor


def test_a_lesson_explains_its_terms_and_takes_a_prediction_before_it_shows_the_answer():
    run = highwater("scenario", "run", "partitions-and-order", "--step", input="\n2\n\n1\n")
    parts = ["* offset: ", "Predict: ", "consume shipping", "As you predicted", "Not as you predicted", "Next lesson"]
    assert re.search(".*".join(map(re.escape, parts)), run.stdout, re.DOTALL) and run.returncode == 0, run


def test_a_file_is_stepped_through_and_an_unmet_expectation_fails_with_its_line(tmp_path):
    path = tmp_path / "mine"
    path.write_text(example("text") + "> Wrong.\nexpect lost orders = 1\n")
    run = highwater("scenario", "run", path, "--step", input="\n")
    assert run.returncode == 1 and "Press Enter" in run.stdout
    assert f"{path}, line {len(path.read_text().splitlines())}: the expectation is not met" in run.stderr


def test_a_mistake_in_a_file_is_reported_with_its_line(tmp_path):
    path = tmp_path / "mine"
    path.write_text("topic orders\nkill 9\n")
    run = highwater("scenario", "run", path)
    assert (run.returncode, run.stdout, run.stderr) == (1, "", f"error: {path}, line 2: the cluster has no node 9\n")


@pytest.mark.parametrize("name", ["open-transaction", "zombie-producer"])
def test_the_page_steps_through_a_lesson_on_transactions(lab, name):
    def advance():
        lesson = request(lab, "GET", "/page/lab")[1]["lesson"]
        if lesson["state"] == "waiting":
            request(lab, "POST", "/page/lab", {"do": "next_step"})
        return lesson["state"] in ("passed", "failed")

    assert request(lab, "POST", "/page/lab", {"do": "start_lesson", "name": name})[0] == 200
    until(advance, 120, "the lesson ends", pause=0.1)
    lesson = request(lab, "GET", "/page/lab")[1]["lesson"]
    assert (lesson["state"], lesson["error"]) == ("passed", None)
    assert request(lab, "GET", f"/page/lab/records?topic={lesson['topic']}&index=0")[1]


def test_the_rust_example_is_the_one_that_cargo_runs():
    source = (ROOT / "crates/highwater/tests/lab/example.rs").read_text()
    assert source.replace(".program(crate::PROGRAM)", "").endswith(example("rust"))


def test_the_command_and_the_api_see_the_same_cluster(lab):
    assert highwater("fault", "cut", 1, "controllers", "--one-way").returncode == 0
    assert highwater("fault", "slow", 2, 3, "--delay", "20ms", "--one-way").returncode == 0
    assert highwater("fault", "pause", 3).stdout == "paused broker 3\n"
    assert request(lab, "GET", "/v1/cluster")[1]["links"] == [
        {"from": 1, "to": 101, "state": "cut"},
        {"from": 2, "to": 3, "state": "slow", "delay_ms": 20},
    ]
    assert request(lab, "GET", "/v1/node?target=3")[1]["state"] == "paused"
    assert request(lab, "POST", "/v1/faults", {"fault": "start 1"}) == (409, {"error": "node 1 is already running"})
    assert request(lab, "POST", "/v1/faults", {"fault": "maim 1"})[0] == 400
    refused = highwater("fault", "kill", 7)
    assert (refused.returncode, refused.stderr) == (1, "error: the cluster has no node 7\n")


def test_only_a_group_that_exists_has_a_coordinator(lab):
    def states():
        return [node["state"] for node in request(lab, "GET", "/v1/cluster")[1]["nodes"]]

    servers = request(lab, "GET", "/v1/cluster")[1]["bootstrap_servers"]
    assert highwater("produce", "orders", "-b", servers, input="a\n").returncode == 0
    assert highwater("group", "reset", "billing", "--topic", "orders", "--to-latest", "-b", servers).returncode == 0
    refused = highwater("fault", "kill", "coordinator:biling")
    assert (refused.returncode, refused.stderr) == (1, "error: there is no group called biling\n")
    assert set(states()) == {"running"}
    paused = highwater("fault", "pause", "coordinator:billing").stdout
    assert highwater("fault", "resume", "coordinator:billing").stdout == paused.replace("paused", "resumed")
    assert highwater("fault", "kill", "coordinator:billing").returncode == 0
    assert states().count("down") == 1


def test_a_transactional_id_has_a_coordinator_under_a_prefix_of_its_own(lab):
    servers = request(lab, "GET", "/v1/cluster")[1]["bootstrap_servers"]
    producer = Producer({"bootstrap.servers": servers, "transactional.id": "billing"})
    producer.init_transactions(60)
    refused = highwater("fault", "kill", "coordinator:billing")
    assert (refused.returncode, refused.stderr) == (1, "error: there is no group called billing\n")
    refused = highwater("fault", "kill", "transaction-coordinator:biling")
    assert (refused.returncode, refused.stderr) == (1, "error: there is no transactional id called biling\n")
    first = request(lab, "GET", "/v1/node?target=transaction-coordinator:billing")[1]["id"]
    assert highwater("fault", "pause", "transaction-coordinator:billing").stdout == f"paused broker {first}\n"
    assert highwater("fault", "kill", "transaction-coordinator:billing").stdout == f"killed broker {first}\n"
    assert request(lab, "GET", "/v1/node?target=transaction-coordinator:billing")[1]["id"] != first


def test_only_the_lab_takes_faults_and_only_under_its_own_name(lab):
    kill = {"fault": "kill 1"}
    for headers in {"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}:
        for path in "/v1/faults", "/page/lab/faults":
            assert request(lab, "POST", path, kill, **headers)[0] == 403
    assert request(lab, "GET", "/v1/cluster", Host="localhost.other.test")[0] == 403
    assert request(lab, "GET", "/v1/cluster", **{"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert request(lab, "POST", "/v1/faults", kill, **{"Content-Type": "text/plain"})[0] == 400
    node = request(lab, "GET", "/v1/node?target=1")[1]
    assert node["state"] == "running"
    assert request(node["http_address"], "POST", "/v1/faults", kill)[0] == 404
    assert request(lab, "POST", "/v1/faults", kill, Origin=f"http://{lab}")[1]["nodes"] == [1]


def test_chaos_loses_nothing_at_acks_all():
    run = highwater("chaos", "--seed", 1, "--duration", "15s")
    assert run.returncode == 0 and "verdict      clean" in run.stdout, run.stdout + run.stderr


def test_chaos_keeps_a_hung_disk_until_its_partitions_take_writes_again():
    # This seed begins by hanging a leader's disk, in a round that waits for writes.
    run = highwater("chaos", "--seed", 2, "--duration", "15s", "--faults", "disk-hang")
    assert run.returncode == 0 and "disk-hang leader:chaos/0" in run.stdout, run.stdout + run.stderr
    waited = re.search(r"unwritable   0 times; .* waited for up to ([\d.]+) s, and may for 12.0 s", run.stdout)
    assert waited and float(waited[1]) > 4, run.stdout


def test_chaos_damages_replicas_and_no_reader_sees_that():
    run = highwater(
        "chaos", "--seed", 1, "--duration", "10s", "--faults", "corrupt", "--controllers", 1, "--racks", "a,b,c"
    )
    assert run.returncode == 0 and "damaged offsets" in run.stdout, run.stdout + run.stderr
    assert re.search(r"read live +[1-9]", run.stdout), run.stdout


@pytest.mark.parametrize(
    ("kind", "steps"),
    [
        ("replace-controller", ["added controller 104", "removed controller"]),
        ("rebalance", ["added broker 4", "rebalanced the cluster", "removed broker"]),
    ],
)
def test_chaos_replaces_nodes_under_its_faults(kind, steps):
    run = highwater("chaos", "--seed", 1, "--duration", "3s", "--faults", kind)
    assert run.returncode == 0 and "verdict      clean" in run.stdout, run.stdout + run.stderr
    assert all(step in run.stdout for step in steps), run.stdout


def test_chaos_names_the_records_that_acks_1_loses(tmp_path):
    # This seed begins by isolating a leader for longer than its session.
    options = ["--seed", 14, "--duration", "6s", "--acks", 1, "--faults", "isolate", "--data-dir", tmp_path]
    run = highwater("chaos", *options)
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.search(r"lost +[1-9]\d*\n  partition \d, offsets \d+ to \d+: writes \d+ to \d+", run.stdout), run.stdout


def test_chaos_keeps_transactions_whole_and_copies_them_once():
    # This seed begins by killing a writer's coordinator.
    kinds = "kill,stop,pause,isolate,cut,slow,power-cut,wipe,corrupt"
    run = highwater("chaos", "--transactions", "--seed", 29, "--duration", "15s", "--faults", kinds)
    assert run.returncode == 0 and "verdict      clean" in run.stdout, run.stdout + run.stderr
    assert "kill transaction-coordinator:chaos-writer-4: killed broker" in run.stdout, run.stdout
    assert "The copier has group.protocol=consumer." in run.stdout, run.stdout
    assert re.search(r"transactions [1-9]\d+ committed, [1-9]\d* aborted, \d+ unknown", run.stdout), run.stdout
    assert re.search(r"copied +[1-9]", run.stdout), run.stdout


def test_chaos_names_the_aborted_records_that_read_uncommitted_gets(tmp_path):
    options = ["--duration", "2s", "--faults", "slow", "--brokers", 1, "--controllers", 1, "--data-dir", tmp_path]
    run = highwater("chaos", "--transactions", "--isolation", "read_uncommitted", "--seed", 1, *options)
    assert run.returncode == 1, run.stdout + run.stderr
    assert re.search(r"aborted read [1-9]\d*\n  partition \d, offsets? \d+", run.stdout), run.stdout


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--transactions --acks 1", "--acks"),
        ("--transactions --partitions 1", "--partitions"),
        ("--isolation read_committed", "--transactions"),
        ("--group-protocol consumer", "--transactions"),
        ("--racks a,b --brokers 1", "the rack b"),
        ("--racks a --override broker.rack=b", "broker.rack"),
    ],
)
def test_chaos_refuses_options_that_do_not_go_together(options, named):
    run = highwater("chaos", *options.split())
    assert (run.returncode, run.stdout) == (2, "") and named in run.stderr, run.stderr


def test_chaos_gives_a_command_the_cluster_and_passes_on_its_exit_code():
    script = "import os, socket; socket.create_connection(os.environ['BOOTSTRAP_SERVERS'].split(':')); exit(7)"
    options = ["--brokers", 1, "--controllers", 1, "--faults", "slow", "--duration", "1h"]
    assert highwater("chaos", *options, "--", sys.executable, "-c", script).returncode == 7
