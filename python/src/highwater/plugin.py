"""The pytest plug-in: the `highwater` fixture, and its cluster's events in the report of a failed test."""

import re
from collections.abc import Generator, Iterator

import pytest

from .cluster import Cluster
from .errors import HighwaterError

_CLUSTER = pytest.StashKey[Cluster]()
_SHOWN_EVENTS = 200
# One death of a broker changes each of the 50 partitions of an internal topic.
_INTERNAL_PARTITION = re.compile(r"\S+  __(consumer_offsets|transaction_state)/\d+:")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "highwater(brokers=3, controllers=3, racks=(), settings={}): shapes the highwater fixture's cluster"
    )


@pytest.fixture
def highwater(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """A Highwater cluster of this test's own. The marker `highwater` takes the arguments of `highwater.Cluster`."""
    marker = request.node.get_closest_marker("highwater")
    with Cluster(*marker.args, **marker.kwargs) if marker else Cluster() as cluster:
        request.node.stash[_CLUSTER] = cluster
        yield cluster
        del request.node.stash[_CLUSTER]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        # A test may also get its cluster from a fixture of its own, such as one for the whole module.
        values = [item.stash.get(_CLUSTER, None), *(getattr(item, "funcargs", None) or {}).values()]
        for cluster in dict.fromkeys(value for value in values if isinstance(value, Cluster) and not value.is_closed):
            report.sections.append(("Highwater events and faults", _describe(cluster)))
    return report


def _describe(cluster: Cluster) -> str:
    try:
        events = cluster.events()
        lines = [line for line in events if not _INTERNAL_PARTITION.match(line)]
        if len(lines) < len(events):
            lines.append(f"({len(events) - len(lines)} events of internal topics are left out)")
        if len(lines) > _SHOWN_EVENTS:
            lines = [f"({len(lines) - _SHOWN_EVENTS} earlier lines are left out)", *lines[-_SHOWN_EVENTS:]]
        for active in cluster.faults():
            lines.append(f"still in force: {active.fault}" + (" (never fired)" if active.fired == 0 else ""))
    except HighwaterError as error:
        lines = [str(error)]
    return "\n".join([*lines, cluster.output()]).rstrip()
