"""A short run of the damage sweep, and proof that its checks can fail."""

import random

import pytest

from cluster import KAFKA_HOME
from damage import flip
from sweep import Sweep, warm_up
from sweep_cluster import COMPACTED, PLAIN, SweptCluster
from sweep_load import GROUPS, KEYS

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="the sweep asks Highwater's private API")
ROUNDS = 24


def test_one_damaged_file_costs_nothing_and_the_cluster_heals(tmp_path):
    sweep = Sweep(tmp_path, seed=1)
    failed = sweep.run(first=1, count=ROUNDS, jobs=2)
    assert not failed, "\n".join(f"{each}: {each.failure}" for each in failed)
    assert sum(bool(each.damage) for each in sweep.rounds) == ROUNDS


def test_the_sweep_notices_what_changes_behind_its_back(tmp_path):
    draw = random.Random(1)
    with SweptCluster(tmp_path, patience=30) as cluster:
        plain, _, compacted, groups = warm_up(cluster, draw).parts

        start = plain.start
        plain.delete_before(start + 1)
        plain.start = start
        with pytest.raises(AssertionError, match="lost its head"):
            plain.check(draw)
        plain.start = start + 2
        with pytest.raises(AssertionError, match="deleted records of plain are back"):
            plain.check(draw)
        plain.start = start + 1
        plain.acknowledged[plain.end - 1] = (None, b"another value")
        with pytest.raises(AssertionError, match="another value"):
            plain.check(draw)

        compacted.send([(KEYS[0], b"back")])
        compacted.acknowledged[compacted.end] = (KEYS[0], None)
        with pytest.raises(AssertionError, match=f"of {COMPACTED} is back"):
            compacted.check(draw)

        groups.commit(GROUPS[0], 7)
        groups.committed[GROUPS[0]] = 8
        with pytest.raises(AssertionError, match="is at offset 7"):
            groups.check(draw)

        # Nothing reads a follower's segment before the next scrub.
        cluster.move_leaders(1)
        plain.append([(None, b"the last record")])
        cluster.await_healed()
        segment = cluster[2].segments(PLAIN)[-1]
        flip(segment, segment.stat().st_size - 2)
        cluster.patience = 0
        with pytest.raises(AssertionError, match=f"the replicas of {PLAIN} differ"):
            cluster.await_healed()
