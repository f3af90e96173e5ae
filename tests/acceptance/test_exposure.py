"""What a node gives to callers who are no clients of its cluster: salts, its page, and places for connections."""

import base64
import contextlib
import http.client
import re
import socket
import struct
import time
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import (
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)

from clients import admin, result
from cluster import BINARY, CONTROLLER, KAFKA_HOME, Cluster, free_port, until
from wire import Connection, blob, string

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="it knows Highwater's own ways")]

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, SETTINGS_FRAME, END_HEADERS = 0, 1, 4, 4
FOLLOW, DECIDE = "/highwater.replication.v1.Replication/Follow", "/highwater.controller.v1.Controller/Decide"
BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}
PROMETHEUS = {"User-Agent": "Prometheus/3.0.0", "Accept": "application/openmetrics-text;version=1.0.0"}
SCRAM = {
    "listener.security.protocol.map": "CLIENT:PLAINTEXT,INTERNAL:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT",
    "sasl.enabled.mechanisms": "SCRAM-SHA-256",
    "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-256",
    "sasl.jaas.config": "org.apache.kafka.common.security.scram.ScramLoginModule required "
    'username="node" password="secret";',
}


def frame(kind, payload=b"", stream=0, flags=0):
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def http2(port):
    connection = socket.create_connection(("127.0.0.1", port), 20)
    connection.sendall(PREFACE + frame(SETTINGS_FRAME))
    return connection


def begin_call(connection, path, declared):
    """Sends the prefix of a message, and none of its bytes."""
    fields = {":method": "POST", ":scheme": "http", ":path": path, "content-type": "application/grpc"}
    block = b"".join(bytes([0, len(k)]) + k.encode() + bytes([len(v)]) + v.encode() for k, v in fields.items())
    connection.sendall(frame(HEADERS, block, 1, END_HEADERS) + frame(DATA, struct.pack(">BI", 0, declared), 1))


def await_end(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_idle_connections_keep_no_node_out_and_stay_within_the_limit_on_open_files(tmp_path, monkeypatch):
    limited = tmp_path / "limited"
    limited.write_text(f'#!/bin/sh\nulimit -n 256\nexec "{BINARY}" "$@"\n')
    limited.chmod(0o755)
    monkeypatch.setattr("cluster.BINARY", str(limited))
    with Cluster(tmp_path, {"connections.max.login.ms": 600_000}) as cluster, contextlib.ExitStack() as idle:
        topic = cluster.topic()
        cluster[3].stop()
        for node in cluster[1], cluster[2]:
            for port in [node.internal_port, node.controller_port] * 140:
                with contextlib.suppress(ConnectionError):
                    idle.enter_context(http2(port))
        cluster.write(topic, [b"written while broker 3 is away"])
        cluster[3].start()
        cluster.await_brokers()
        cluster.await_identical(topic)
        cluster.topic([(3, 2, 1)])
        for node in cluster.nodes.values():
            assert "Too many open files" not in node.output.read_text()


def test_a_declared_message_takes_no_memory_and_its_stalled_connection_ends(launch):
    cluster = launch({"connections.max.login.ms": 2000}, split=True)
    targets = (
        (cluster[1], cluster[1].internal_port, FOLLOW),
        (cluster[CONTROLLER], cluster[CONTROLLER].controller_port, DECIDE),
    )

    def reserved_mib(node):
        return int(re.search(r"VmData:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())[1]) >> 10

    with contextlib.ExitStack() as stack:
        connections, before = [], [reserved_mib(node) for node, _, _ in targets]
        for _, port, path in targets * 20:
            connections.append(stack.enter_context(http2(port)))
            begin_call(connections[-1], path, 60 << 20)
        time.sleep(1)
        assert all(reserved_mib(node) < mib + 200 for (node, _, _), mib in zip(targets, before))
        for connection in connections:
            await_end(connection)
    cluster.write(cluster.topic(), [b"still served"])


def test_a_name_without_a_user_is_answered_alike_everywhere_and_like_a_user(tmp_path):
    def challenge(node, user):
        with Connection(node.internal_port) as connection:
            assert connection.call(17, 0, string("SCRAM-SHA-256")).get("h") == 0
            connection.socket.sendall(blob(f"n,,n={user},r=nonce".encode()))
            answer = connection.read(struct.unpack(">i", connection.read(4))[0])
            _, salt, iterations = (field[2:] for field in bytes(answer).split(b","))
            return base64.b64decode(salt), int(iterations)

    def answers(cluster):
        credential = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 8192)
        client = admin(cluster)
        result(client.alter_user_scram_credentials([UserScramCredentialUpsertion("ann", credential, b"password")]))
        until(lambda: all(challenge(node, "ann")[1] == 8192 for node in cluster.nodes.values()))
        return {user: challenge(cluster[1], user) for user in ("ann", "nobody", "somebody", "node")}

    with Cluster(tmp_path / "one", SCRAM | {"cluster.id": "same"}) as cluster:
        first = answers(cluster)
        assert len({salt for salt, _ in first.values()}) == 4
        assert len({(len(salt), iterations) for salt, iterations in first.values()}) == 1
        cluster[1].stop(), cluster[1].start()
        cluster.await_brokers()
        for node in cluster.nodes.values():
            assert {user: challenge(node, user) for user in first} == first
    with Cluster(tmp_path / "other", SCRAM | {"cluster.id": "same"}) as cluster:
        assert answers(cluster)["nobody"] != first["nobody"]


def test_an_open_connection_outlasts_a_new_password_but_not_its_user(launch):
    cluster, mechanism = launch(SCRAM), ScramMechanism.SCRAM_SHA_256
    operator = admin(cluster)

    def set_password(password):
        change = UserScramCredentialUpsertion("ann", ScramCredentialInfo(mechanism, 4096), password)
        result(operator.alter_user_scram_credentials([change]))

    def is_delivered():
        errors = []
        producer.produce(topic, b"x", on_delivery=lambda error, _: errors.append(error))
        producer.flush()
        return errors[0] is None

    topic = cluster.topic([(1,)])
    set_password(b"first")
    producer = Producer(
        {
            "bootstrap.servers": f"127.0.0.1:{cluster[1].internal_port}",
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "SCRAM-SHA-256",
            "sasl.username": "ann",
            "sasl.password": "first",
            "message.timeout.ms": 2000,
            "log_level": 0,
        }
    )
    until(is_delivered)
    set_password(b"second")
    until(is_delivered)
    result(operator.alter_user_scram_credentials([UserScramCredentialDeletion("ann", mechanism)]))
    until(lambda: not is_delivered())
    until(lambda: "its user has been removed" in cluster[1].output.read_text())


@pytest.fixture(scope="module")
def get(tmp_path_factory):
    port = free_port()

    def request(path, host, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
            connection.request("GET", path, headers={"Host": host} | (headers or {}))
            response = connection.getresponse()
            return response.status, response.read().decode()

    settings = {"http.listener": f"127.0.0.1:{port}", "http.allowed.hosts": "Proxy.example.com,.ops.example.org"}
    cluster = Cluster(tmp_path_factory.mktemp("page"))
    with cluster[1].config.open("a") as config:
        config.writelines(f"{key}={value}\n" for key, value in settings.items())
    with cluster:
        cluster.write(cluster.topic(name="payroll"), [b"x"])
        until(lambda: all("payroll" in request(path, "localhost")[1] for path in ("/metrics", "/page/picture")))
        yield request


def test_the_page_answers_to_the_names_that_operators_use(get):
    private = "localhost", "10.1.2.3", "[::1]", "node1", "shop-node1-1", "node1.shop_default", "host.docker.internal"
    kubernetes = "hw-0.hw.shop.svc.cluster.local", "hw.shop.svc", "hw.default"
    for host in *private, *kubernetes, socket.gethostname(), "proxy.example.com.", "a.ops.example.org":
        for spelling in host, f"{host.upper()}:8080":
            assert "payroll" in get("/page/picture", spelling, BROWSER)[1], spelling


@pytest.mark.parametrize("host", ["site.example", "localhost.example.com:80", "127.0.0.1.example.net", "a.xn--p1ai"])
def test_another_sites_name_shows_no_topic_and_still_serves_probes_and_scrapers(get, host):
    for path in "/", "/page/picture":
        status, text = get(path, host, BROWSER)
        assert status == 403 and "http.allowed.hosts" in text
    for headers in BROWSER, BROWSER | PROMETHEUS, None:
        status, text = get("/metrics", host, headers)
        assert status == 200 and "highwater_partitions" in text and "payroll" not in text
    assert "payroll" in get("/metrics", host, PROMETHEUS)[1]
    assert get("/health/ready", host) == (200, "ready\n")
