"""JKS and PKCS #12 stores, as keytool and openssl write them, for a node and for the client."""

import subprocess
from types import SimpleNamespace

import pytest

from certificates import Authority, keytool, pkcs12, truststore
from cluster import BINARY, until
from single_nodes import Nodes

pytestmark = pytest.mark.beyond
PASSWORD = "store-secret"


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("stores")
    authority = Authority(root)
    identity = authority.issue("node")
    modern = pkcs12(identity, root / "openssl.p12", PASSWORD, "-certfile", authority.certificate)
    for name, kind, key_password in ("keytool.jks", "JKS", "key-secret"), ("pkcs12.jks", "PKCS12", PASSWORD):
        source = ["-srckeystore", modern, "-srcstorepass", PASSWORD, "-srcalias", "own"]
        target = ["-destkeystore", root / name, "-deststoretype", kind, "-deststorepass", PASSWORD]
        keytool("-importkeystore", *source, *target, "-destkeypass", key_password)
    pkcs12(identity, root / "legacy.p12", PASSWORD, "-legacy")
    truststore(authority.certificate, root / "trust.jks", PASSWORD, "JKS")
    truststore(authority.certificate, root / "trust.p12", PASSWORD, "PKCS12")
    return SimpleNamespace(root=root, authority=authority)


def settings(stores, keystore, trusted):
    given = {"ssl.keystore.type": "JKS", "ssl.keystore.location": stores.root / keystore}
    given |= {"ssl.keystore.password": PASSWORD, "ssl.truststore.location": stores.root / trusted}
    given |= {"ssl.key.password": "key-secret"} if keystore == "keytool.jks" else {}
    # As in Java, a JKS truststore can be read without its password.
    return given | ({"ssl.truststore.password": PASSWORD} if trusted.endswith(".p12") else {})


def highwater(*arguments):
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("keystore", "trusted"),
    [("keytool.jks", "trust.jks"), ("pkcs12.jks", "trust.p12"), ("openssl.p12", "trust.jks"), ("legacy.p12", "ca.crt")],
)
def test_a_node_and_the_client_know_each_other_by_their_stores(stores, tmp_path, keystore, trusted):
    given = settings(stores, keystore, trusted)
    with Nodes(tmp_path) as nodes:
        node = nodes.new(1)
        own = {"listeners": f"SSL://127.0.0.1:{node.port}", "ssl.client.auth": "required", "log.dirs": node.data}
        nodes.start(node, given | own)
        until(lambda: "is ready" in node.output.read_text(), what=node.output)
        command = ["topic", "list", "-b", f"127.0.0.1:{node.port}"]
        properties = [f"-X{name}={value}" for name, value in given.items()]
        done = highwater(*command, "-Xsecurity.protocol=SSL", *properties)
        assert done.returncode == 0, done.stderr
        stranger = Authority(tmp_path, "other").issue("stranger")
        assert highwater(*command, "--tls-ca", stores.authority.certificate, "--tls-cert", stranger.keystore).returncode


def test_a_store_that_cannot_be_opened_stops_the_node_with_the_cause_and_no_password(stores):
    for name in "keytool.jks", "openssl.p12":
        whole = (stores.root / name).read_bytes()
        (stores.root / f"cut-{name}").write_bytes(whole[: len(whole) // 2])
    # The key's length is at byte 29, after an alias of three letters. The count of its certificates follows the key.
    damaged = bytearray((stores.root / "keytool.jks").read_bytes())
    damaged[33 + int.from_bytes(damaged[29:33], "big")] = 0xFF
    (stores.root / "count.jks").write_bytes(damaged)
    unchecked = {"ssl.truststore.location": stores.root / "count.jks", "ssl.truststore.password": ""}
    for keystore, change, expected in [
        ("openssl.p12", unchecked, "an entry reaches beyond the end"),
        ("keytool.jks", {"ssl.keystore.password": "hunter2"}, "ssl.keystore.password is wrong"),
        ("keytool.jks", {"ssl.key.password": "hunter2"}, "check ssl.key.password"),
        ("openssl.p12", {"ssl.keystore.password": "hunter2"}, "ssl.keystore.password is wrong"),
        ("openssl.p12", {"ssl.keystore.password": ""}, "set ssl.keystore.password"),
        ("openssl.p12", {"ssl.truststore.password": "hunter2"}, "ssl.truststore.password is wrong"),
        ("trust.jks", {}, "has no private key"),
        ("cut-keytool.jks", {}, "damaged"),
        ("cut-openssl.p12", {}, "damaged"),
        ("node.ext", {}, "is not PEM, JKS or PKCS #12"),
    ]:
        given = settings(stores, keystore, "trust.jks") | {"listeners": "SSL://:1"} | change
        done = highwater("server", "--check", *(f"--override={name}={value}" for name, value in given.items()))
        (line,) = done.stderr.splitlines()
        assert done.returncode and expected in line and "hunter2" not in line and PASSWORD not in line, line
