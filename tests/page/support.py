"""A real cluster for the page to show."""

import os
import re
import subprocess
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

BINARY = os.path.abspath(os.environ.get("HIGHWATER", "target/release/highwater"))
LAPTOP = {"width": 1366, "height": 768}
MARKUP = "<img/src=x/onerror=alert(1)><b>bold"


@contextmanager
def cluster(directory, *options):
    """A `highwater up`, its pages, and a way to run commands against it."""
    command = [BINARY, "up", "--port", "0", "--data-dir", directory, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            text = ""
            while "Ctrl-C stops" not in text:
                text += process.stdout.readline() or pytest.fail(text)
            lab, servers = re.search(r"break it at (\S+)", text)[1], re.search(r"ready at (\S+)", text)[1]
            environment = {**os.environ, "HIGHWATER_LAB": lab, "HIGHWATER_BOOTSTRAP_SERVER": servers}

            def run(*arguments, stdin=""):
                subprocess.run([BINARY, *arguments], input=stdin, text=True, env=environment, check=True)

            nodes = {int(node): url for node, url in re.findall(r"^(\d+) .*(http://\S+)/metrics", text, re.MULTILINE)}
            yield SimpleNamespace(lab=lab, nodes=nodes, servers=servers, run=run)
        finally:
            process.terminate()


def until(check):
    deadline = time.monotonic() + 60
    while not (result := check()):
        assert time.monotonic() < deadline, "the cluster did not get there"
        time.sleep(0.1)
    return result


def screenshot(page, name):
    """Saves what the window shows, if SCREENSHOTS names a directory."""
    if directory := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1000)
        page.screenshot(path=f"{directory}/{name}.png")
