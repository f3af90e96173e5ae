"""TLS and SASL between stock clients and a cluster whose every listener is protected, and the HTTP side's login."""

import asyncio
import base64
import os
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request

import aiokafka
import kafka
import pytest
from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ConfigResource,
    NewTopic,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)

from certificates import Authority, openssl
from clients import admin, consume, result, settings
from cluster import BINARY, KAFKA_HOME, Cluster, free_port, until
from wire import Connection, array, blob, pack, string

pytestmark = [pytest.mark.beyond, pytest.mark.skipif(bool(KAFKA_HOME), reason="Kafka needs its SCRAM users formatted")]

MODULES = "org.apache.kafka.common.security"
SECRET = "hunter2"  # Every password begins with it.
TOPIC = "payroll"
LIFETIME_S = 2
SASL_AUTHENTICATION_FAILED, UNSUPPORTED_SASL_MECHANISM = 58, 33


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """CLIENT has TLS and a login, CERT and CONTROLLER mutual TLS, INTERNAL a login that only the nodes have."""
    root = tmp_path_factory.mktemp("logins")
    authority = Authority(root / "keys")
    own = authority.issue("node")
    key = openssl("pkcs8", "-topk8", "-in", own.key, "-passout", f"pass:{SECRET}-key")
    users = " ".join(f'user_{name}="{SECRET}-{name}"' for name in ("root", "app"))
    plain = f"{MODULES}.plain.PlainLoginModule required {users};"
    cluster = Cluster(
        root,
        {
            "listener.security.protocol.map": "CLIENT:SASL_SSL,CERT:SSL,BARE:SASL_PLAINTEXT,INTERNAL:SASL_SSL,"
            "CONTROLLER:SSL",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.key": key.replace("\n", " \\\n  "),
            "ssl.key.password": f"{SECRET}-key",
            "ssl.keystore.certificate.chain": own.certificate.read_text().replace("\n", " "),
            "ssl.truststore.location": authority.certificate,
            "ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^CN=([^,]*),OU=staff$/$1/L,DEFAULT",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.client.plain.sasl.jaas.config": plain,
            "listener.name.bare.plain.sasl.jaas.config": plain,
            "listener.name.bare.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
            "listener.name.bare.connections.max.reauth.ms": LIFETIME_S * 1000,
            "listener.name.internal.sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.internal.scram-sha-512.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required "
            f'username="node" password="{SECRET}-node";',
            "connections.max.login.ms": 3000,
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:root;User:node",
            "logging.level": "trace",
        },
    )
    cluster.authority = authority
    for node in cluster.nodes.values():
        node.cert_port, node.bare_port, node.http_port = free_port(), free_port(), free_port()
        more = f"CERT://127.0.0.1:{node.cert_port},BARE://127.0.0.1:{node.bare_port},CLIENT://"
        text = node.config.read_text().replace("CLIENT://", more)
        node.config.write_text(f"{text}http.listener=https://127.0.0.1:{node.http_port}\n")
    cluster.await_brokers = lambda: until(lambda: topics(cluster, **login(cluster, "root")) is not None, 90)
    with cluster:
        client = admin(cluster, **login(cluster, "root"))
        until(lambda: len(client.list_topics(timeout=5).brokers) == 3)
        result(client.create_topics([NewTopic(TOPIC, 1, 3, config={"min.insync.replicas": "3"})]))
        for mechanism in ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512:
            set_password(client, "root", mechanism)
        until(lambda: all(get(cluster, "/", "root", via=n)[0] == 200 for n in cluster.nodes))
        yield cluster


def login(cluster, user, mechanism="PLAIN", password=None):
    return {
        "security_protocol": "SASL_SSL",
        "ssl_ca_location": str(cluster.authority.certificate),
        "sasl_mechanism": mechanism,
        "sasl_username": user,
        "sasl_password": password or f"{SECRET}-{user}",
    }


def set_password(client, user, mechanism=ScramMechanism.SCRAM_SHA_256):
    upsertion = UserScramCredentialUpsertion(user, ScramCredentialInfo(mechanism, 4096), f"{SECRET}-{user}".encode())
    result(client.alter_user_scram_credentials([upsertion]))


def topics(cluster, **credentials):
    """The topics that this caller sees, or None if it does not get in."""
    try:
        return set(admin(cluster, **credentials).list_topics(timeout=1).topics)
    except KafkaException:
        return None


def trusting(cluster):
    return ssl.create_default_context(cafile=cluster.authority.certificate)


def get(cluster, path, user=None, password=None, via=1):
    request = urllib.request.Request(f"https://127.0.0.1:{cluster[via].http_port}{path}")
    if user:
        pair = f"{user}:{password or f'{SECRET}-{user}'}"
        request.add_header("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
    try:
        with urllib.request.urlopen(request, timeout=10, context=trusting(cluster)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def log_in(connection, user, password=None):
    """A PLAIN login; returns its error code."""
    assert connection.call(17, 1, string("PLAIN")).get("h") == 0
    return connection.call(36, 1, blob(f"\0{user}\0{password or f'{SECRET}-{user}'}".encode())).get("h")


def is_closed(connection):
    try:
        return connection.socket.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_kcat_writes_and_reads_over_tls_with_scram(secured, mechanism):
    options = [f"-X{name.replace('_', '.')}={value}" for name, value in login(secured, "root", mechanism).items()]
    kcat = ["kcat", "-b", secured.bootstrap, "-t", mechanism, *options]
    lines = b"".join(os.urandom(500).hex().encode() + b"\n" for _ in range(3000))
    subprocess.run([*kcat, "-P"], input=lines, check=True, timeout=60)
    assert subprocess.run([*kcat, "-C", "-e", "-q"], capture_output=True, check=True, timeout=60).stdout == lines


def test_every_replica_gets_a_write_and_a_leader_fails_over(secured):
    root = login(secured, "root", "SCRAM-SHA-512")
    client = admin(secured, **root)
    result(client.create_topics([NewTopic("moving", 1, replica_assignment=[[3, 1, 2]])]))

    def state():
        found = client.list_topics("moving", timeout=5).topics["moving"].partitions.get(0)
        return found and (found.leader, len(found.isrs))

    until(lambda: state() == (3, 3))
    producer = Producer(settings(secured, enable_idempotence=True, **root))
    producer.produce("moving", b"before")
    assert producer.flush(30) == 0
    secured[3].kill()
    producer.produce("moving", b"after")
    assert producer.flush(30) == 0
    secured[3].start()
    until(lambda: state() == (1, 3))
    secured.await_identical("moving")
    assert [message.value() for message in consume(secured, "moving", 2, **root)] == [b"before", b"after"]


def test_the_pure_python_clients_log_in(secured):
    options = {"bootstrap_servers": secured.bootstrap, "security_protocol": "SASL_SSL"}
    options |= {"ssl_context": trusting(secured), "sasl_mechanism": "SCRAM-SHA-512"}
    options |= {"sasl_plain_username": "root", "sasl_plain_password": f"{SECRET}-root"}
    producer = kafka.KafkaProducer(**options)
    first = producer.send(TOPIC, b"kafka-python").get(30).offset
    producer.close()

    async def write():
        async with aiokafka.AIOKafkaProducer(**options) as producer:
            return (await producer.send_and_wait(TOPIC, b"aiokafka")).offset

    assert asyncio.run(write()) == first + 1


def test_a_certificate_names_its_holder_and_must_come_from_the_authority(secured, tmp_path):
    def seen_with(identity):
        options = {"security_protocol": "SSL", "ssl_ca_location": str(secured.authority.certificate)}
        if identity:
            options |= {"ssl_key_location": str(identity.key), "ssl_certificate_location": str(identity.certificate)}
        return topics(secured, bootstrap_servers=f"127.0.0.1:{secured[1].cert_port}", **options)

    issue, namesake = secured.authority.issue, Authority(tmp_path)
    for hosts in ("localhost",), ():
        assert TOPIC in seen_with(issue("mapped", "/OU=staff/CN=Root", hosts))
        assert seen_with(namesake.issue("forged", "/OU=staff/CN=root", hosts)) is None
    assert seen_with(issue("posing", "/CN=root,OU=staff")) == set()
    assert seen_with(None) is None

    kinds = ResourceType.TOPIC, TOPIC, ResourcePatternType.LITERAL
    rule = AclBinding(*kinds, "User:CN=Jo\\, Jr,O=Shop,C=DE", "*", AclOperation.READ, AclPermissionType.ALLOW)
    client = admin(secured, **login(secured, "root"))
    result(client.create_acls([rule]))
    whole = issue("whole", "/C=DE/O=Shop/CN=Jo, Jr")
    until(lambda: seen_with(whole) == {TOPIC})


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_both_versions_of_tls_carry_a_client_certificate(secured, version):
    context = trusting(secured)
    context.minimum_version = context.maximum_version = version
    context.load_cert_chain(secured.authority.issue("versions", "/OU=staff/CN=root", ()).keystore)
    with Connection(secured[1].cert_port) as connection:
        connection.socket = context.wrap_socket(connection.socket, server_hostname="127.0.0.1")
        assert connection.metadata(TOPIC)[1] == 0


def test_a_removed_user_no_longer_logs_in(secured):
    client, brief = admin(secured, **login(secured, "root")), login(secured, "brief", "SCRAM-SHA-256")
    set_password(client, "brief")
    until(lambda: topics(secured, **brief) == set())
    result(client.alter_user_scram_credentials([UserScramCredentialDeletion("brief", ScramMechanism.SCRAM_SHA_256)]))
    until(lambda: topics(secured, **brief) is None)


def test_before_a_login_only_small_requests_for_one_are_answered(secured):
    def connect():
        return Connection(secured[1].bare_port)

    silent = connect()
    with connect() as connection:
        assert connection.call(18, 0, b"").get("h") == 0
        connection.send(3, 1, pack("i", -1))
        assert is_closed(connection)
    with connect() as connection:
        connection.socket.sendall(pack("i", 1 << 20))
        assert is_closed(connection)
    with connect() as connection:
        connection.send(36, 1, blob(f"\0root\0{SECRET}-root".encode()))
        assert is_closed(connection)
    with connect() as connection:
        answer = connection.call(17, 1, string("SCRAM-SHA-512"))
        assert (answer.get("h"), answer.array(answer.string)) == (
            UNSUPPORTED_SASL_MECHANISM,
            ["PLAIN", "SCRAM-SHA-256"],
        )
        assert is_closed(connection)
    with connect() as connection:
        assert log_in(connection, "root", f"{SECRET}-app") == SASL_AUTHENTICATION_FAILED
        assert is_closed(connection)
    with connect() as connection:
        assert log_in(connection, "node") == SASL_AUTHENTICATION_FAILED, "the nodes' login is for their listener"
    with silent:
        assert is_closed(silent)
    for cause in "sasl.server.max.receive.size", "connections.max.login.ms", 'wrong for "root"':
        until(lambda: cause in secured[1].output.read_text(), what=cause)


def test_the_first_version_of_the_handshake_is_followed_by_bare_messages(secured):
    with Connection(secured[1].bare_port) as connection:
        assert connection.call(17, 0, string("PLAIN")).get("h") == 0
        connection.socket.sendall(blob(f"\0root\0{SECRET}-root".encode()))
        assert connection.read(4) == bytes(4)
        assert connection.metadata(TOPIC)[1] == 0


def test_a_login_runs_out_and_only_its_user_can_renew_it(secured):
    lapsing, renewing, switching = (Connection(secured[1].bare_port) for _ in range(3))
    with lapsing, renewing, switching:
        assert [log_in(lapsing, "root"), log_in(renewing, "root"), log_in(switching, "app")] == [0, 0, 0]
        assert log_in(switching, "root") == SASL_AUTHENTICATION_FAILED
        time.sleep(LIFETIME_S)
        lapsing.send(3, 1, array([]))
        assert is_closed(lapsing)
        assert log_in(renewing, "root") == 0
        assert renewing.metadata(TOPIC)[1] == 0


def test_the_page_is_for_those_who_may_describe_everything(secured):
    client = admin(secured, **login(secured, "root"))
    set_password(client, "stored")
    for path in "/", "/page/main.js", "/page/picture":
        assert [get(secured, path, *who)[0] for who in ((), ("root", "guess"), ("nobody",))] == [401] * 3
        assert get(secured, path, "app")[0] == 403
    until(lambda: get(secured, "/page/picture", "stored")[0] == 403)
    until(lambda: TOPIC in get(secured, "/page/picture", "root")[1])
    for kind, name in (ResourceType.BROKER, "kafka-cluster"), (ResourceType.TOPIC, "*"), (ResourceType.GROUP, "*"):
        assert get(secured, "/page/picture", "stored")[0] == 403
        allowed = "User:stored", "*", AclOperation.DESCRIBE, AclPermissionType.ALLOW
        result(client.create_acls([AclBinding(kind, name, ResourcePatternType.LITERAL, *allowed)]))
    until(lambda: TOPIC in get(secured, "/page/picture", "stored")[1])
    assert get(secured, "/health/ready") == (200, "ready\n")


def test_metrics_have_names_only_with_a_login(secured):
    until(lambda: any(TOPIC in get(secured, "/metrics", "root", via=n)[1] for n in secured.nodes))
    for n in secured.nodes:
        status, text = get(secured, "/metrics", via=n)
        assert status == 200 and "highwater_partitions" in text
        assert "topic=" not in text and "group=" not in text
    assert get(secured, "/metrics", "root", "guess")[0] == 401


def test_no_secret_is_printed_described_or_stored(secured):
    with socket.create_connection(("127.0.0.1", secured[1].port)) as mistaken:
        mistaken.sendall(blob(f"\0root\0{SECRET}-root".encode()))
    client = admin(secured, **login(secured, "root"))
    described = result(client.describe_configs([ConfigResource("broker", "1")]))
    assert described["ssl.key.password"].is_sensitive
    checked = subprocess.run([BINARY, "server", secured[1].config, "--check"], capture_output=True, check=True)
    assert b"# ssl.keystore.key is set, and hidden" in checked.stdout
    texts = [str({name: entry.value for name, entry in described.items()}).encode(), checked.stdout, checked.stderr]
    for node in secured.nodes.values():
        texts += [node.output.read_bytes(), *(path.read_bytes() for path in node.data.rglob("*") if path.is_file())]
    for text in texts:
        assert SECRET.encode() not in text and b"PRIVATE KEY" not in text
