"""Counts the records of each key exactly once, and writes each new count. Usage: quix_count.py BOOTSTRAP STATE_DIR"""

import sys

from quixstreams import Application, State


def count(_: bytes, state: State) -> int:
    total = state.get("total", 0) + 1
    state.set("total", total)
    return total


application = Application(
    broker_address=sys.argv[1],
    state_dir=sys.argv[2],
    consumer_group="counter",
    auto_offset_reset="earliest",
    processing_guarantee="exactly-once",
    commit_interval=0.2,
    # A killed process would otherwise keep its partitions for 45 seconds.
    consumer_extra_config={"session.timeout.ms": 6000},
    # Its successor has another transactional id, and waits until the open transaction has timed out.
    producer_extra_config={"transaction.timeout.ms": 20_000},
)
words = application.dataframe(application.topic("words", value_deserializer="bytes"))
words.apply(count, stateful=True).to_topic(application.topic("counts"))
application.run()
