"""The timeline of the live page, and recorded files, against what a Kafka client sees."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from playwright.sync_api import expect

from support import BINARY, LAPTOP, MARKUP, screenshot, until

HOSTILE = "</script><!--<script>" + MARKUP
CHECK = ["check", "--input", "orders", "--output", "shipments", "--promise", "at-least-once"]
SERVICE = Path(__file__).parents[2] / "examples/wrong/auto_commit.py"


@pytest.fixture
def page(page):
    page.set_viewport_size(LAPTOP)
    yield page
    assert page.locator("img, b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= LAPTOP["width"]


def metadata(servers):
    """The leader and the ISR of orders/0."""
    admin = AdminClient({"bootstrap.servers": servers, "log_level": 0})
    partition = admin.list_topics("orders", 60).topics["orders"].partitions[0]
    return partition.leader, set(partition.isrs)


def epochs(servers):
    """The leader epoch of each record in orders/0."""
    settings = {"bootstrap.servers": servers, "group.id": "unused", "enable.partition.eof": True, "log_level": 0}
    consumer = Consumer(settings | {"fetch.wait.max.ms": 10})
    consumer.assign([TopicPartition("orders", 0, 0)])
    found = []
    while not (message := consumer.poll(60)).error():
        found.append(message.leader_epoch())
    consumer.unassign()
    return found


def write(servers, count, acks="all"):
    producer = Producer({"bootstrap.servers": servers, "acks": acks, "log_level": 0})
    for _ in range(count):
        producer.produce("orders", "secret-value", "secret-key", 0, headers={"secret-name": "secret-header"})
    assert producer.flush(60) == 0


def press(page, key):
    page.keyboard.press(key)
    page.evaluate("new Promise(requestAnimationFrame)")


def caption(page):
    return re.sub(r"\s", " ", page.locator("#rewind-caption p").inner_text())


def step_to(page, text, key="ArrowRight"):
    """Steps on, by keyboard, to the next step that has this text. It fails at the end of the timeline."""
    slider = page.get_by_label("Moment")
    while True:
        place = slider.get_attribute("aria-valuetext")
        press(page, key)
        assert slider.get_attribute("aria-valuetext") != place, f"there is no further step with {text!r}"
        if text in caption(page):
            return


def drawn(page):
    """The leader and the ISR that the page draws."""
    rows = page.locator(".log-row[data-standing]").evaluate_all("rows => rows.map((row) => ({ ...row.dataset }))")
    leaders = [int(row["broker"]) for row in rows if row["standing"] == "leader"]
    return *leaders, {int(row["broker"]) for row in rows if row["standing"] in ("leader", "in_sync")}


def row(page, broker):
    return page.locator(f".log-row[data-broker='{broker}']")


def open_recording(page, path):
    page.context.set_offline(True)
    page.goto(path.as_uri())
    expect(page.locator("#status")).to_contain_text("Recording")


def test_a_failover_is_stepped_through_in_the_lab_and_on_a_node_that_did_not_watch_it(page, up):
    up.run("topic", "create", "orders")
    write(up.servers, 5)
    old, everyone = before = metadata(up.servers)
    page.goto(f"{up.lab}#orders/0")
    up.run("fault", "cut", str(old), "brokers")
    write(up.servers, 3, acks="1")
    expect(row(page, old)).to_contain_text("log end 8")
    up.run("fault", "kill", str(old))
    new, _ = during = until(lambda: (found := metadata(up.servers))[0] in everyone - {old} and found)
    write(up.servers, 4)
    expect(row(page, new)).to_contain_text("log end 9")
    up.run("fault", "heal")
    up.run("fault", "start", str(old))
    after = until(lambda: (found := metadata(up.servers))[1] == everyone and found)
    written = epochs(up.servers)
    takeover = written.index(written[-1])
    expect(page.locator("#events")).to_contain_text(f"broker {old} caught up")

    for address in up.lab, up.nodes[new]:
        is_lab = address == up.lab
        if not is_lab:
            page.goto(f"{address}#orders/0")
        expect(row(page, old)).to_have_attribute("data-standing", "in_sync")
        step_to(page, "topic orders: created", "ArrowLeft")
        expect(page.locator("#status")).to_contain_text("Rewound")
        if is_lab:
            step_to(page, f"killed broker {old}")
            expect(page.locator("#nodes")).not_to_contain_text("fenced")
            expect(page.locator("[data-fault]:visible")).to_have_count(0)
        step_to(page, f"broker {old}: active → fenced")
        assert drawn(page) == before
        expect(page.locator("#status")).to_contain_text("2 of 3 brokers")
        press(page, "ArrowRight")
        assert f"leader {old} → {new} in epoch {written[-1]}" in caption(page)
        assert drawn(page) == during
        expect(page.locator("#status")).to_contain_text("1 under-replicated")
        step_to(page, f"broker {new} takes over in epoch {written[-1]}, at offset {takeover}")
        expect(row(page, new)).to_contain_text(f"log end {takeover}" if is_lab else "not sampled")
        screenshot(page, "rewind-lab" if is_lab else "rewind-node")
        step_to(page, f"broker {old} cut offsets {takeover} to 7")
        expect(row(page, old)).to_contain_text(f"cut: offsets {takeover} to 7")
        step_to(page, f"broker {old}: active → fenced", "ArrowLeft")
        assert drawn(page) == before
        expect(row(page, old)).not_to_contain_text("cut:")
        step_to(page, f"broker {old} caught up at offset {len(written)}")
        assert drawn(page) == after
        expect(row(page, old)).to_contain_text(f"log end {len(written)}" if is_lab else "not sampled")

    step_to(page, f"broker {old}: active → fenced", "ArrowLeft")
    page.get_by_role("button", name="Replay slowly").press("Enter")
    expect(page.locator("#rewind-caption")).to_contain_text(f"leader {old} → {new}")
    expect(page.locator("#rewind-caption")).to_contain_text("takes over")
    page.get_by_role("button", name="Back to live").press("Enter")
    expect(page.locator("#status")).to_contain_text("Live")

    page.get_by_role("button", name="Pause").press("Enter")
    slider = page.get_by_label("Moment")
    frames = slider.get_attribute("max")
    write(up.servers, 1)
    expect(slider).not_to_have_attribute("max", frames)
    expect(row(page, new)).to_contain_text(f"log end {len(written)}")
    page.get_by_role("button", name="Back to live").press("Enter")
    expect(row(page, new)).to_contain_text(f"log end {len(written) + 1}")

    script = """async () => {
      const { addSample, newTimeline } = await import("./page/timeline.js");
      const timeline = newTimeline(null);
      for (let time = 0; time < 400; time++) addSample(timeline, `log ${time % 7}`, time, null, `${time}`.padEnd(1e5));
      return [timeline.samples.at(-1).time, JSON.stringify([...timeline.samplesByKey.values()]).length];
    }"""
    newest, size = page.evaluate(script)
    assert newest == 399 and 15 << 20 < size < 17 << 20


def test_an_interrupted_scenario_replays_with_no_cluster_and_holds_no_records(page, tmp_path):
    scenario, file = tmp_path / "mine.scenario", tmp_path / "mine.html"
    lines = [
        f"title {HOSTILE}",
        "controllers 1",
        "set group.initial.rebalance.delay.ms=0",
        f"> First {HOSTILE}",
        "topic orders replicas=1,2,3",
        "produce orders 4 keys=secret-key",
        "expect records orders/0 has secret-key",
        "> Second",
        f"join {HOSTILE} {HOSTILE} orders",
        f"expect lag {HOSTILE} = 0",
        "wait 2s",
        "kill 1",
        "expect leader orders/0 = 2",
        "write orders/0 2",
        "wait 1s",
        "> Third",
        "wait 10m",
    ]
    scenario.write_text("\n".join(lines))
    command = [BINARY, "scenario", "run", scenario, "--step", "--record", file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def read_to(text):
            return next(line for line in process.stdout if text in line)

        try:
            servers = read_to("connect to").split()[-1]
            read_to("Press Enter")
            before = metadata(servers)
            write(servers, 3)
            print("\n\n", end="", file=process.stdin, flush=True)
            read_to("wait 10m")
            after, written = metadata(servers), epochs(servers)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 1
    assert "secret" not in file.read_text()

    open_recording(page, file)
    expect(page.locator("#tools")).to_contain_text("interrupted")
    expect(page.locator("#lesson h3")).to_have_text(HOSTILE)
    expect(page.locator("#lesson p")).to_have_text(f"First {HOSTILE}")
    step_to(page, "broker 1: active → fenced")
    assert drawn(page) == before
    for panel in "#groups", "#events":
        expect(page.locator(panel)).to_contain_text(HOSTILE)
    step_to(page, f"broker {after[0]} takes over in epoch {written[-1]}, at offset {written.index(written[-1])}")
    assert drawn(page) == after
    screenshot(page, "recorded")
    page.get_by_label("Moment").press("End")
    expect(row(page, after[0])).to_contain_text(f"log end {len(written)}")
    page.get_by_role("button", name="Previous").press("Enter")
    step_to(page, "broker 1: active → fenced", "ArrowLeft")
    page.get_by_role("button", name="Group", exact=True).press("Enter")
    expect(page.locator("#view h3")).to_have_text(HOSTILE)
    expect(page.locator("#view .member")).to_contain_text(HOSTILE)
    page.get_by_role("button", name="Log", exact=True).press("Enter")
    expect(page.locator("#view")).to_contain_text("This page shows no keys or values")


def test_a_failed_scenario_is_recorded_with_its_records_if_they_are_asked_for(page, tmp_path):
    scenario, file = tmp_path / "mine.scenario", tmp_path / "mine.html"
    scenario.write_text(f"controllers 1\ntopic orders\nproduce orders 2 keys={HOSTILE}\nwait 2s\nstart 1\n")
    command = [BINARY, "scenario", "run", scenario, "--record", file, "--record-contents"]
    assert subprocess.run(command, check=False).returncode == 1
    open_recording(page, file)
    expect(page.locator("#tools")).to_contain_text("failed at line 5")
    step_to(page, "failed step: start 1")
    page.get_by_role("button", name="One record").press("Enter")
    expect(page.locator(".one-record")).to_contain_text(HOSTILE[:20])


def test_chaos_is_recorded_with_the_faults_that_it_prints(page, tmp_path):
    file = tmp_path / "chaos.html"
    command = [BINARY, "chaos", "--seed", "7", "--duration", "2s", "--faults", "kill", "--record", file]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    open_recording(page, file)
    expect(page.locator("#lesson h3")).to_have_text("Chaos with seed 7")
    expect(page.locator("#tools .badge")).to_have_text("clean")
    step_to(page, re.search(r"killed \w+ \d+", printed)[0])
    expect(page.locator("#partition h3")).to_have_text("chaos/0")
    screenshot(page, "recorded-chaos")


def test_a_check_that_finds_lost_records_is_recorded_without_their_keys(page, tmp_path):
    file = tmp_path / "check.html"
    command = [BINARY, *CHECK, "--only", "kill-before-write", "--record", file, "--", sys.executable, SERVICE]
    ended = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
    assert ended.returncode == 1
    assert re.search(r"Lost: (key-\d+)", ended.stdout)[1] not in file.read_text()
    open_recording(page, file)
    expect(page.locator("#tools")).to_contain_text("failed in kill-before-write")
    step_to(page, "kill-before-write begins")
    step_to(page, "service: killed")
    expect(page.locator("#partition h3")).to_have_text("shipments/0")
    screenshot(page, "recorded-check")


@pytest.mark.parametrize("command", [["scenario", "run", "acks"], ["chaos"], CHECK], ids=lambda words: words[0])
def test_an_unwritable_path_is_refused_before_the_run(tmp_path, command):
    path = tmp_path / "missing" / "run.html"
    service = ["--", "touch", tmp_path / "started"] if command[0] != "scenario" else []
    ended = subprocess.run([BINARY, *command, "--record", path, *service], check=False, capture_output=True, text=True)
    assert ended.returncode != 0 and f"cannot write the recording {path}" in ended.stderr
    assert ended.stdout == "" and list(tmp_path.iterdir()) == []


def test_a_file_that_is_no_web_page_is_not_overwritten(tmp_path):
    scenario = tmp_path / "mine.scenario"
    scenario.write_text("topic orders\n")
    command = [BINARY, "scenario", "run", scenario, "--record", scenario]
    ended = subprocess.run(command, check=False, capture_output=True, text=True)
    assert ended.returncode != 0 and "must end in .html" in ended.stderr
    assert scenario.read_text() == "topic orders\n"
