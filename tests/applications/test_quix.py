"""A Quix Streams application counts exactly while each broker is killed in turn, and then the application itself."""

import collections
import os
import subprocess
import threading
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

from clients import consumer, settings
from cluster import Cluster, until
from test_transactions import THREE, revive


class Service:
    """Keeps the application running, as its supervisor would. Each process restores its state from the cluster."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.starts, self.process = cluster, folder, 0, None

    def keep_running(self):
        if self.process is None or self.process.poll() is not None:
            self.starts += 1
            script, state = Path(__file__).with_name("quix_count.py"), self.folder / f"state-{self.starts}"
            command = [os.environ["APPLICATION_PYTHON"], script, self.cluster.bootstrap, state]
            with (self.folder / "application.out").open("a") as output:
                self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def kill(self):
        self.process.kill()
        self.process.wait()


def write_words(cluster, written, done):
    """Counts in `written` what was acknowledged."""

    def delivered(error, message):
        written[error or message.key()] += 1

    producer, number = Producer(settings(cluster, enable_idempotence=True)), 0
    while not done.wait(0.005):
        number += 1
        producer.produce("words", b"", key=b"word-%d" % (number % 20), on_delivery=delivered)
        producer.poll(0)
    producer.flush()


def test_a_count_is_exact_through_kills(tmp_path):
    written, counts, done = collections.Counter(), collections.defaultdict(list), threading.Event()
    with Cluster(tmp_path) as cluster:
        for topic in "words", "counts":
            cluster.topic(THREE, topic, min_insync_replicas=2)
        service, reader = Service(cluster, tmp_path), consumer(cluster)
        reader.assign([TopicPartition("counts", partition, OFFSET_BEGINNING) for partition in range(3)])
        writer = threading.Thread(target=write_words, args=(cluster, written, done), daemon=True)

        def counted():
            service.keep_running()
            for message in reader.consume(1000, 0.1):
                if not message.error():
                    counts[message.key()].append(int(message.value()))
            return sum(map(len, counts.values()))

        def progress():
            wanted = sum(written.copy().values()) + 200
            until(lambda: counted() >= wanted, 120, "the count catches up")

        writer.start()
        try:
            for victim in cluster.brokers.values():
                progress()
                victim.kill()
                progress()
                revive(cluster, "words", "counts")
            service.kill()
            progress()
            done.set()
            writer.join()
            until(lambda: counted() >= written.total(), 120, "the last count")
        finally:
            done.set()
            service.kill()
            reader.close()
    assert counts == {word: list(range(1, total + 1)) for word, total in written.items()}
