"""The glossary, the lessons' questions, and the forecast before a fault."""

import json
import re

from confluent_kafka.admin import AdminClient
from playwright.sync_api import expect


def leader_of(up, topic):
    admin = AdminClient({"bootstrap.servers": up.servers, "log_level": 0})
    return admin.list_topics(topic, timeout=60).topics[topic].partitions[0].leader


def test_a_fault_button_says_what_it_would_do_to_the_pointer_and_to_the_keyboard(page, up):
    up.run("topic", "create", "orders")
    page.goto(f"{up.lab}#orders/0")
    old, forecast = leader_of(up, "orders"), page.locator("#what-if")
    page.locator("#nodes [data-fault='kill 101']").hover()
    expect(forecast).to_contain_text("would lose their quorum")
    page.locator("h1").hover()
    expect(forecast).to_be_hidden()

    page.get_by_role("button", name="Kill the leader").focus()
    expect(forecast).to_contain_text(f"takes over from broker {old}")
    new = re.search(r"orders/0 broker (\d) takes over", forecast.text_content())[1]
    assert leader_of(up, "orders") == old
    page.keyboard.press("Enter")
    expect(page.locator(".log-row[data-standing=leader]")).to_have_attribute("data-broker", new)
    assert leader_of(up, "orders") == int(new)

    page.get_by_label(f"More faults for node {new}").click()
    for name, words in ("Stop", "refuses acks=all writes"), ("Disk slow", "depends on the load"):
        page.get_by_role("button", name=name, exact=True).focus()
        expect(forecast).to_contain_text(words)
    page.keyboard.press("Escape")
    expect(forecast).to_be_hidden()


def test_a_lesson_explains_its_terms_asks_before_it_shows_and_links_to_its_theory(page, up):
    page.goto(up.lab)
    page.get_by_label("Lessons").select_option("partitions-and-order")
    lesson, tip = page.locator("#lesson"), page.get_by_role("tooltip")
    expect(lesson.locator(".definitions")).to_contain_text("A program that writes records")
    lesson.locator(".term", has_text="broker").hover()
    expect(tip).to_contain_text("A server that stores partitions")
    lesson.locator(".term", has_text="topic").focus()
    expect(tip).to_contain_text("A name under which")
    page.keyboard.press("Escape")
    expect(tip).to_be_hidden()

    theory = page.request.get(f"{up.lab}/{lesson.get_by_role('link').get_attribute('href')}")
    assert theory.text().startswith("## Partitions and order")

    for choice, verdict in ("The same six", "As you predicted"), ("1, 2, 3", "The answer 2, 4, 6"):
        lesson.get_by_role("button", name="Next").click()
        button = lesson.get_by_role("button", name=choice)
        expect(button).to_be_visible()
        progress = json.loads(page.request.get(f"{up.lab}/page/lab").text())["lesson"]
        assert (progress["question"]["right"], progress["steps"]) == (None, [])
        button.press("Enter")
        expect(lesson).to_contain_text(verdict)
    lesson.get_by_role("button", name="Next").click()
    lesson.get_by_role("button", name="Next lesson").click()
    expect(lesson).to_contain_text("who picks the partition")
    expect(page.locator("#tabs [aria-current]")).to_have_text("Producer")
