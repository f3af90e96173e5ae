import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support import cluster

expect.set_options(timeout=60_000)


def is_expected(request):
    """A page may ask only its own server, and a recorded file nobody."""
    is_recording = request.url.startswith("file:") and request.is_navigation_request()
    return is_recording or re.match("http://localhost:|data:", request.url)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(60_000)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: is_expected(request) or problems.append(request))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def up(tmp_path):
    with cluster(tmp_path, "--controllers", "1") as started:
        yield started
