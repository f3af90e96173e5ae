"""A node without the cluster's credential can neither register, replicate nor vote."""

import socket
import ssl
import subprocess

import pytest

from certificates import Authority
from cluster import BINARY, KAFKA_HOME, Cluster, stays, until
from wire import Connection, Error, batch

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="it reads Highwater's messages")]

PLAIN = "org.apache.kafka.common.security.plain.PlainLoginModule required"
RULES = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": "User:ANONYMOUS",
}
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def protocols(protocol):
    return {"listener.security.protocol.map": f"CLIENT:PLAINTEXT,INTERNAL:{protocol},CONTROLLER:{protocol}"}


def password(user, secret):
    return {"sasl.jaas.config": f'{PLAIN} username="{user}" password="{secret}" user_app="a";'}


def keys(authority, *trusted):
    store = authority.directory / "trusted.pem"
    store.write_text("".join(other.certificate.read_text() for other in (authority, *trusted)))
    return {"ssl.keystore.location": authority.issue("node").keystore, "ssl.truststore.location": store}


def a_wrong_password(_):
    return protocols("SASL_PLAINTEXT") | password("node", "right"), password("node", "wrong"), "password is wrong"


def no_password(_):
    return protocols("SASL_PLAINTEXT") | password("node", "right"), protocols("PLAINTEXT"), "same security protocol"


def a_user_who_is_no_node(_):
    return (
        protocols("SASL_PLAINTEXT") | password("node", "right") | RULES,
        password("app", "a"),
        "may not act as a node",
    )


def a_foreign_certificate(folder):
    ours, theirs = Authority(folder / "ours"), Authority(folder / "theirs")
    mutual = protocols("SSL") | {"ssl.client.auth": "required"}
    return mutual | keys(ours), keys(theirs, ours), "invalid peer certificate"


STRANGERS = [a_wrong_password, no_password, a_user_who_is_no_node, a_foreign_certificate]


def reconfigure(node, changes):
    node.config.write_text(node.config.read_text() + "".join(f"{name}={value}\n" for name, value in changes.items()))


def logs(cluster):
    return cluster[1].output.read_text() + cluster[2].output.read_text()


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_stranger_with_a_members_id_and_disk_neither_registers_nor_votes(tmp_path, stranger):
    shared, own, cause = stranger(tmp_path)
    with Cluster(tmp_path, shared | {"controller.quorum.fetch.timeout.ms": 500}) as cluster:
        topic, genuine = cluster.topic(), cluster[3].config.read_text()
        cluster.write(topic, [b"shared"])
        cluster[3].stop()
        reconfigure(cluster[3], own)
        cluster[3].start()
        until(lambda: cause in logs(cluster))
        with cluster[1].connect() as connection:
            assert connection.produce(topic, batch([b"withheld"]))[0] == Error.NONE
        assert cluster.metadata(topic, via=1)[0] == {1, 2}

        # With its vote, the two that are left would be a majority.
        cluster[2].kill()
        create = [BINARY, "topic", "create", "decided", "--bootstrap-server", f"127.0.0.1:{cluster[1].port}"]
        with subprocess.Popen(create, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as creating:
            stays(lambda: cluster.metadata("decided", via=1)[1] == Error.UNKNOWN_TOPIC_OR_PARTITION, 2)
            assert b"withheld" not in cluster[3].log_bytes(topic)
            cluster[3].kill()
            cluster[3].config.write_text(genuine)
            cluster[3].start()
            until(lambda: cluster.metadata("decided", via=1)[1] == Error.NONE)
            creating.kill()
        cluster.await_identical(topic, replicas=(1, 3))


@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_registered_broker_without_the_credential_for_replication_gets_no_record(tmp_path, stranger):
    shared, own, cause = stranger(tmp_path)
    for given in shared, own:
        if name := next((name for name in given if name.endswith("protocol.map")), None):
            given[name] = given[name].rsplit(":", 1)[0] + ":PLAINTEXT"
    cluster = Cluster(tmp_path, shared | {"replica.lag.time.max.ms": 500})
    reconfigure(cluster[3], own)
    with cluster:
        topic = cluster.topic()
        cluster.write(topic, [b"withheld"])
        until(lambda: cause in logs(cluster))
        # A leader acts on a new ISR before it shows it.
        cluster.await_state(topic, lambda state: state.isr == {1, 2}, via=1)
        assert cluster[3].log_bytes(topic) == b"" != cluster[2].log_bytes(topic)


@pytest.mark.parametrize("hosts", [("localhost",), ()])
def test_a_trusted_certificate_that_is_no_authority_admits_its_holder_and_signs_for_nobody(tmp_path, hosts):
    ours, app = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs").issue("app")
    forger = Authority(tmp_path / "forger")
    forger.key, forger.certificate = app.key, app.certificate
    mutual = protocols("SSL") | {"ssl.client.auth": "required"} | keys(ours, app)

    def brokers_seen_with(identity):
        context = ssl.create_default_context(cafile=ours.certificate)
        context.load_cert_chain(identity.keystore)
        with Connection(cluster[1].internal_port) as connection:
            connection.socket = context.wrap_socket(connection.socket, server_hostname="localhost")
            return connection.metadata("none")[0]

    with Cluster(tmp_path, mutual) as cluster:
        assert brokers_seen_with(app) == {1, 2, 3}
        with pytest.raises((ssl.SSLError, ConnectionError)):
            brokers_seen_with(forger.issue("node", hosts=hosts))


def test_silent_connections_do_not_keep_a_node_out_and_bare_grpc_is_not_served(launch):
    cluster = launch(a_wrong_password(None)[0] | {"max.connections": 40})
    topic = cluster.topic(min_insync_replicas=3)
    for port in cluster[1].internal_port, cluster[1].controller_port:
        with socket.create_connection(("127.0.0.1", port), 10) as bare:
            bare.sendall(HTTP2_PREFACE)
            assert b"same security protocol" in bare.recv(200)
    with cluster[1].connect() as client:
        client.metadata(topic)
        cluster[3].kill()
        ports = [cluster[1].internal_port] * 100 + [node.controller_port for node in (cluster[1], cluster[2])] * 600
        silent = [socket.create_connection(("127.0.0.1", port)) for port in ports]
        until(lambda: client.metadata(topic)[2][0].isr == {1, 2})
        cluster[3].start()
        until(lambda: client.metadata(topic)[2][0].isr == {1, 2, 3}, 8)
        for connection in silent:
            connection.close()
