"""The live page, in a real browser, on a real cluster."""

import re
import subprocess

import pytest
from confluent_kafka import Producer
from playwright.sync_api import expect

from support import MARKUP


def leader(page):
    return page.locator(".log-row[data-standing=leader]")


def in_transaction(up, name, *values):
    """A producer that has written `values` to orders/0, in a transaction that is still open."""
    settings = {"bootstrap.servers": up.servers, "transactional.id": name, "transaction.timeout.ms": 600_000}
    producer = Producer(settings | {"log_level": 0})
    producer.init_transactions(60)
    producer.begin_transaction()
    for value in values:
        producer.produce("orders", value, partition=0)
    assert producer.flush(60) == 0
    return producer


def expect_offsets(row, style, *offsets):
    cells = row.locator(f".cells g.{style}")
    expect(cells).to_have_count(len(offsets))
    assert [int(cell.get_attribute("data-offset")) for cell in cells.all()] == list(offsets)


def test_killing_the_leader_by_its_button_shows_the_new_leader_and_the_reason(page, up):
    page.goto(up.lab)
    page.get_by_role("button", name="Start the demo").click()
    expect(page.locator("#records")).to_contain_text("write ")
    old = leader(page).get_attribute("data-broker")
    page.get_by_role("button", name="Kill the leader").click()

    expect(page.locator(f".log-row[data-broker='{old}']")).to_contain_text(re.compile("out of sync.*no answer"))
    new = leader(page).get_attribute("data-broker")
    assert new != old
    event = page.locator("#events li", has_text=f"leader {old} → {new}")
    # A controller that finds the port closed in time knows more than that the connection is.
    reason = re.compile(f"because (the process of broker {old} is gone|broker {old} closed its connection)")
    expect(event).to_contain_text(reason)
    expect(page.locator("#explanation")).to_contain_text(reason)
    expect(leader(page).locator("rect.epoch-1").first).to_be_visible()
    expect(page.locator("#groups")).to_contain_text("demo-readers")

    page.get_by_role("button", name="Stop and check").click()
    expect(page.locator("#lesson")).to_contain_text(re.compile(r"lost +0.*verdict +clean", re.DOTALL))


def test_a_lesson_is_stepped_through_to_a_tail_that_is_cut(page, up):
    page.goto(up.lab)
    page.get_by_label("Lessons").select_option("zombie-leader")
    for part in 1, 2, 3:
        expect(page.locator("#lesson")).to_contain_text(f"part {part} of 4")
        if part == 3:
            page.get_by_role("button", name="Just show me").click()
            expect(page.locator("#lesson")).to_contain_text("The answer")
            expect(page.locator(".log-row[data-broker='1']")).to_contain_text("thinks that it leads")
            expect(page.locator("#nodes")).to_contain_text("active, term")
        page.locator("#lesson").get_by_role("button", name="Next").click()
    expect(page.locator(".log-row[data-broker='1']")).to_contain_text("cut: offsets 5 to 7")
    expect(page.locator("#lesson")).to_contain_text("Every expectation was met")
    page.get_by_role("button", name="Leave the lesson").click()
    expect(page.locator("#partition")).to_contain_text("There is no topic yet")


def test_records_and_names_stay_text(page, up):
    up.run("produce", "orders", stdin=MARKUP + "\n")
    up.run("consume", "orders", "--group", MARKUP, "--from-beginning", "--exit")
    up.run("fault", "resume", f"coordinator:{MARKUP}")
    page.goto(up.lab)
    for panel in "#records", "#groups", "#events":
        expect(page.locator(panel)).to_contain_text(MARKUP)
    assert page.locator("img, b").count() == 0


@pytest.mark.parametrize("node", [1, 101])
def test_a_node_serves_the_page_read_only_and_it_tells_when_it_is_stale(page, up, node):
    up.run("topic", "create", "orders")
    page.goto(up.nodes[node])
    expect(page.locator(".log-row[data-standing=in_sync]")).to_have_count(2)
    assert page.locator("[data-fault], [data-order]").count() == 0
    up.run("fault", "kill", str(node))
    expect(page.locator("#status")).to_contain_text("Stale")


def test_a_late_follower_counts_down_and_leaves_the_isr(page, up):
    page.goto(up.lab)
    page.get_by_role("button", name="Start the demo").click()
    expect(page.locator("#records")).to_contain_text("write ")
    up.run("fault", "cut", "leader:demo/0", "follower:demo/0")
    expect(page.locator(".countdown")).to_contain_text("evicted in")
    expect(page.locator(".log-row[data-standing=out_of_sync]")).to_contain_text("behind")


def test_client_and_disk_faults_are_applied_listed_and_ended(page, up):
    up.run("topic", "create", "orders")
    page.goto(up.lab)
    form, in_force = page.locator("#client-faults"), page.locator("#in-force")
    form.get_by_label("Kind of fault").select_option("fail")
    form.get_by_label("Topic").fill("orders")
    form.get_by_label("Count").fill("all")
    form.get_by_label("Error").fill("NOT_AN_ERROR")
    form.get_by_role("button", name="Apply").click()
    expect(page.locator("#notice")).to_contain_text("is not one of Kafka's errors")
    form.get_by_label("Error").fill("MESSAGE_TOO_LARGE")
    form.get_by_role("button", name="Apply").click()
    failing = in_force.locator(".node", has_text="fail produce MESSAGE_TOO_LARGE --topic orders --count all")
    expect(failing).to_contain_text("fired 0 times")
    with pytest.raises(subprocess.CalledProcessError):
        up.run("produce", "orders", stdin="refused\n")
    expect(failing).to_contain_text("fired 1 time")

    form.get_by_label("Client").fill(MARKUP)
    for kind, text in {
        "lose-reply": "lose-reply produce --topic",
        "delay": "delay produce --delay 2s",
        "late": "late produce --delay 2s",
        "before": "on produce --before",
        "after": "on produce --after",
        "isolate": f"cut client:{MARKUP} 3",
        "slow": f"slow client:{MARKUP} 3 --delay 2s",
        "cut": f"cut client:{MARKUP} 3",
    }.items():
        form.get_by_label("Kind of fault").select_option(kind)
        form.get_by_role("button", name="Apply").click()
        expect(in_force).to_contain_text(text)
    assert page.locator("img, b").count() == 0

    for row in failing, in_force.locator(".node", has_text=f"cut client:{MARKUP} 2"):
        row.get_by_role("button", name="End").click()
        expect(row).to_have_count(0)
    expect(in_force.locator(".node")).to_have_count(7)
    up.run("produce", "orders", stdin="accepted\n")

    page.get_by_label("More faults for node 2").click()
    page.get_by_role("button", name="Disk full").click()
    expect(in_force).to_contain_text("disk-full 2")
    expect(page.locator("#nodes")).to_contain_text("· disk full")
    page.get_by_role("button", name="Heal all").click()
    expect(in_force).to_be_hidden()
    page.get_by_role("button", name="Restart").click()
    expect(page.locator("#notice")).to_contain_text("restarted broker 2")


def test_one_of_thousands_of_partitions_is_found_on_a_page_that_stays_small(page, up):
    up.run("topic", "create", "wide", "--partitions", "3000", "--replication-factor", "1")
    page.goto(up.lab)
    page.get_by_label("Go to").fill("2950")
    expect(page.locator("#partition h3")).to_have_text("wide/2950")
    assert page.locator("*").count() < 2000


def test_committed_aborted_and_open_transactions_look_different(page, up):
    up.run("produce", "orders", stdin="plain\n")
    page.goto(f"{up.lab}#orders/0")
    expect(page.locator("#records")).to_contain_text("plain")
    expect(page.locator("#partition")).not_to_contain_text(re.compile("stable|transaction"))

    in_transaction(up, "paid", "a", "b").commit_transaction(60)
    expect_offsets(leader(page), "commit-marker", 3)
    in_transaction(up, "withdrawn", "c", "d").abort_transaction(60)
    expect_offsets(leader(page), "abort-marker", 6)
    holder = in_transaction(up, MARKUP, "e")
    up.run("produce", "orders", stdin="behind it\n")
    for broker in 1, 2, 3:
        row = page.locator(f".log-row[data-broker='{broker}']")
        for style, offsets in ("open", [7]), ("committed", [1, 2]), ("aborted", [4, 5]):
            expect_offsets(row, style, *offsets)
    cells = [leader(page).locator(f"[data-offset='{offset}'] rect").first for offset in (1, 3, 4, 6, 7)]
    assert len({cell.evaluate("cell => getComputedStyle(cell).fill") for cell in cells}) == len(cells)
    expect(page.locator("#partition")).to_contain_text(re.compile("high watermark 9.*last stable offset 7"))
    expect(page.locator(".legend.transactions")).to_contain_text("abort marker")
    expect(page.locator(".holder")).to_contain_text(MARKUP)
    expect(page.locator("#explanation")).to_contain_text(f"The transaction of {MARKUP}")
    expect(page.locator("#records tr.aborted")).to_have_count(2)
    assert page.locator("img, b").count() == 0

    holder.commit_transaction(60)
    expect(page.locator("#partition")).to_contain_text("last stable offset 10")
    expect_offsets(leader(page), "committed", 1, 2, 7)
    expect(page.locator(".holder")).to_have_count(0)


def test_a_distant_stable_offset_is_pointed_to_and_a_forced_abort_is_an_event(page, up):
    up.run("topic", "create", "orders")
    in_transaction(up, "till", "held")
    up.run("produce", "orders", stdin="behind it\n" * 500)
    page.goto(f"{up.nodes[1]}#orders/0")
    expect(page.locator("#partition")).to_contain_text("← last stable offset 0")

    in_transaction(up, "till")
    event = page.locator("#events li", has_text="aborted the transaction of till")
    expect(event).to_contain_text("because another producer started with the same transactional id")
    expect(event.locator(".dot.warning")).to_be_visible()
    expect_offsets(leader(page), "abort-marker", 501)
    expect(page.locator("#partition")).to_contain_text("last stable offset 502")
