"""Highwater's own client and command line, at listeners with TLS, logins and access rules."""

import json
import os
import pty
import subprocess
import termios
import time
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import (
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from certificates import Authority, openssl
from clients import admin
from cluster import BINARY, KAFKA_HOME, Node, free_port, until

pytestmark = pytest.mark.skipif(bool(KAFKA_HOME), reason="drives Highwater's command line")

MODULES = "org.apache.kafka.common.security"
LISTENERS = {"open": "PLAINTEXT", "mutual": "SSL", "sasl": "SASL_PLAINTEXT", "both": "SASL_SSL", "brief": "SASL_SSL"}
LIFETIME = 2


class Site:
    """One node with a listener of each kind. Its own user and a caller at `open` may do everything."""

    def __init__(self, root):
        self.root, self.authority, self.node = root, Authority(root), Node(root, 1)
        self.ca = self.authority.certificate
        self.address = {name: f"127.0.0.1:{free_port()}" for name in [*LISTENERS, "controller"]}
        protocols = LISTENERS | {"controller": "PLAINTEXT"}
        settings = {
            "node.id": 1,
            "process.roles": "broker,controller",
            "listeners": ",".join(f"{name.upper()}://{address}" for name, address in self.address.items()),
            "listener.security.protocol.map": ",".join(f"{name.upper()}:{each}" for name, each in protocols.items()),
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "OPEN",
            "log.dirs": self.node.data,
            "ssl.keystore.location": self.authority.issue("node", hosts=["127.0.0.1"]).keystore,
            "ssl.truststore.location": self.ca,
            "listener.name.mutual.ssl.client.auth": "required",
            "listener.name.brief.connections.max.reauth.ms": LIFETIME * 1000,
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl.sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl.plain.sasl.jaas.config": f'{MODULES}.plain.PlainLoginModule required user_root="r";',
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS;User:root;User:CN=root",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "group.initial.rebalance.delay.ms": 0,
        }
        self.node.config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    def caller(self, listener, *options, password=None):
        return Caller(["-b", self.address[listener], *options], password)

    def user(self, name, listener="both"):
        """Adds a user, and returns a caller who logs in as that."""
        self.caller("open").does("user", "set", name, given=f"secret of {name}\n")
        return self.caller(listener, "--tls-ca", self.ca, "--user", name, password=f"secret of {name}")

    def file(self, text):
        path = self.root / f"{free_port()}.properties"
        path.write_text(text)
        return path


class Caller:
    def __init__(self, options, password=None):
        self.options = options
        self.env = os.environ | ({"HIGHWATER_CLIENT_PASSWORD": password} if password else {})

    def command(self, *arguments):
        return [BINARY, *map(str, [*arguments, *self.options])]

    def run(self, *arguments, given=""):
        command = self.command(*arguments)
        return subprocess.run(command, input=given, env=self.env, text=True, capture_output=True, timeout=60)

    def does(self, *arguments, given=""):
        done = self.run(*arguments, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def asks(self, *arguments):
        return json.loads(self.does(*arguments, "--json"))

    def is_refused(self, *arguments, given="", code=1):
        """The error. A client that retried would outlast the minute that `run` allows."""
        done = self.run(*arguments, "--timeout", "1h", given=given)
        assert done.returncode == code, done.stdout + done.stderr
        assert "secret" not in done.stderr
        return done.stderr


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.node.start()
    try:
        assert site.caller("open").run("wait", "healthy").returncode == 0, site.node.output.read_text()
        site.user("root")
        yield site
    finally:
        site.node.kill()


@pytest.fixture
def root(site):
    return site.caller("open")


def ways_in(site):
    identity = site.authority.issue("root")
    locked = site.root / "locked.key"
    openssl("pkcs8", "-topk8", "-in", identity.key, "-out", locked, "-passout", "pass:phrase")
    java = f"""
        # As written for Kafka's tools, with a property of a producer's.
        security.protocol=SASL_SSL
        ssl.truststore.type=PEM
        ssl.truststore.location={site.ca}
        sasl.mechanism=SCRAM-SHA-512
        sasl.jaas.config={MODULES}.scram.ScramLoginModule required \\
            username="root" password="secret of root";
        acks=all
        bootstrap.servers=127.0.0.1:{free_port()}"""
    librdkafka = f"""
        security.protocol=ssl
        ssl.ca.location={site.ca}
        ssl.certificate.location={identity.certificate}
        ssl.key.location={locked}
        ssl.key.password=phrase"""
    plain = ["-X", "security.protocol=SASL_PLAINTEXT", "--sasl-mechanism", "plain", "--user", "root"]
    variables = Caller([], "secret of root")
    variables.env |= {"HIGHWATER_BOOTSTRAP_SERVER": site.address["both"], "HIGHWATER_CLIENT_USER": "root"}
    variables.env |= {"HIGHWATER_CLIENT_TLS_CA": str(site.ca)}
    return {
        "java": site.caller("both", "--command-config", site.file(java)),
        "librdkafka": site.caller("mutual", "--command-config", site.file(librdkafka)),
        "keystore": site.caller("mutual", "--tls-ca", site.ca, "--tls-cert", identity.keystore),
        "plain": site.caller("sasl", *plain, "--password-file", site.file("r\n")),
        "variables": variables,
    }


def test_records_go_there_and_back_by_every_way_in(site):
    for name, caller in ways_in(site).items():
        caller.does("topic", "create", name)
        caller.does("produce", name, given=f"{name}\n{'large' * 100_000}")
        read = caller.does("consume", name, "--group", name, "--from-beginning", "--exit")
        assert read.split() == [name, "large" * 100_000], name


def test_the_other_commands_work_with_a_login(site):
    caller = site.user("root")
    caller.does("topic", "create", "watched")
    caller.does("wait", "leader", "watched")
    assert caller.asks("cluster", "health")["healthy"]
    assert caller.asks("explain", "watched/0")["topic"] == "watched"
    assert "watched" in caller.does("events", "--topic", "watched")
    assert caller.asks("perf", "produce", "watched", "--records", "10")["records"] == 10


def test_a_caller_that_cannot_get_in_hears_why_at_once(site):
    trust, stranger = ["--tls-ca", site.ca], Authority(site.root / "stranger", "stranger")
    by_name = site.address["both"].replace("127.0.0.1", "localhost")

    def login(listener, *options, password="secret of root"):
        return site.caller(listener, "--user", "root", *options, password=password)

    cases = [
        (login("both", *trust, password="wrong secret"), 'as "root"'),
        (login("both", "--tls-ca", stranger.certificate), "not signed by a trusted authority"),
        (Caller(["-b", by_name, *trust]), "certificate is for another host"),
        (site.caller("mutual", *trust), "requires a client certificate"),
        (site.caller("mutual", *trust, "--tls-cert", stranger.issue("root").keystore), "does not accept this client's"),
        (site.caller("both"), "expects TLS"),
        (site.caller("both", *trust), "expects a SASL login with SCRAM-SHA-256 or SCRAM-SHA-512"),
        (site.caller("sasl"), "set security.protocol to SASL_PLAINTEXT"),
        (site.caller("open", *trust), "does not speak TLS"),
        (login("open"), "takes no SASL login"),
        (login("sasl"), "set sasl.mechanism to PLAIN"),
    ]
    for caller, words in cases:
        for command in ["topic", "list"], ["wait", "healthy"]:
            assert words in caller.is_refused(*command)


def test_the_host_check_can_be_turned_off(site):
    caller = site.user("root")
    caller.options[1] = caller.options[1].replace("127.0.0.1", "localhost")
    caller.does("topic", "list", "-X", "ssl.endpoint.identification.algorithm=")


def test_settings_that_would_not_protect_are_refused_before_connecting(site):
    def refusal(text):
        return site.caller("open", "--command-config", site.file(text)).is_refused("topic", "list")

    assert "would leave sasl.password unused" in refusal("sasl.password=secret")
    assert "unknown property" in refusal("security.protocl=SSL")
    assert "line 2" in refusal(f"sasl.jaas.config={MODULES}.plain.PlainLoginModule required\npassword=secret;")
    assert "no store to use it on" in refusal("security.protocol=SSL\nssl.truststore.password=secret")
    assert "needs a password" in site.caller("both", "--user", "root").is_refused("topic", "list", code=2)
    unencrypted = site.caller("sasl", "--user", "root", "--sasl-mechanism", "PLAIN", password="secret")
    assert "unencrypted" in unencrypted.is_refused("topic", "list", code=2)


def test_a_password_is_asked_for_once_and_not_echoed(site):
    site.caller("open").does("topic", "create", "typed")
    command = site.caller("both", "--tls-ca", site.ca, "--user", "root").command("consume", "typed", "--exit")
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            until(lambda: not termios.tcgetattr(theirs)[3] & termios.ECHO, what="the echo to be turned off")
            os.write(ours, b"secret of root\n")
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert os.read(ours, 1000).strip() == b"Password for root:"
    os.close(ours)
    os.close(theirs)


def test_a_denial_names_the_resource_and_is_not_retried(site, root):
    root.does("topic", "create", "payroll")
    clerk = site.user("clerk")
    for command in (
        "produce payroll",
        "consume payroll",
        "wait leader payroll",
        "explain payroll/0",
        "events -t payroll",
    ):
        assert "topic payroll" in clerk.is_refused(*command.split())
    for command in "cluster health", "wait healthy", "user list", "acl list", "acl add clerk --operation all --cluster":
        assert "CLUSTER_AUTHORIZATION_FAILED" in clerk.is_refused(*command.split())

    root.does("acl", "add", "clerk", "--operation", "describe", "--topic", "payroll")
    assert "settings are left out" in clerk.run("topic", "describe", "payroll").stderr
    assert "topic payroll" in clerk.is_refused("produce", "payroll", given="a raise")
    root.does("produce", "payroll", given="salaries")
    assert "payroll/0: access to the topic is denied" in clerk.is_refused("consume", "payroll", "--from-beginning")
    assert "group clerks: " in clerk.is_refused("consume", "payroll", "--group", "clerks")


def test_the_shortcuts_allow_what_a_producer_and_a_consumer_need(site, root):
    shop, billing = site.user("shop"), site.user("billing")
    root.does("acl", "add", "shop", "--producer", "--topic-prefix", "shop.")
    root.does("acl", "add", "User:billing", "--consumer", "--topic", "shop.orders", "--group", "billing")
    shop.does("produce", "shop.orders", given="3 apples")
    assert billing.does("consume", "shop.orders", "--group", "billing", "--from-beginning", "--exit") == "3 apples\n"
    root.does("acl", "add", "shop", "--deny", "--operation", "write", "--topic", "*", "--host", "127.0.0.1")
    assert "denied" in shop.is_refused("produce", "shop.orders", given="1 pear")


def test_rules_are_listed_as_librdkafka_sees_them_and_removed(site, root):
    added = root.asks("acl", "add", "ann", "--operation", "Read,describe-configs", "--topic-prefix", "ann.")
    denial = ["ann", "--deny", "--operation", "delete", "--group", "g", "--host", "127.0.0.2"]
    added += root.asks("acl", "add", *denial)
    assert root.asks("acl", "list", "ann") == added
    events = map(json.loads, root.does("events", "--json").splitlines())
    told = {json.dumps(event["rule"]): event["reason"]["principal"] for event in events if "rule" in event}
    assert [told[json.dumps(rule)] for rule in added] == ["User:ANONYMOUS"] * 3
    assert root.asks("acl", "list", "ann", "--topic", "ann.notes") == added[:2]

    anything = ResourceType.ANY, None, ResourcePatternType.ANY, "User:ann", None, AclOperation.ANY
    theirs = admin(SimpleNamespace(bootstrap=site.address["open"]))
    seen = theirs.describe_acls(AclBindingFilter(*anything, AclPermissionType.ANY)).result(30)
    fields = [(r.permission_type, r.operation, r.restype, r.resource_pattern_type, r.name, r.host) for r in seen]
    assert sorted(" ".join(getattr(field, "name", field) for field in rule) for rule in fields) == [
        "ALLOW DESCRIBE_CONFIGS TOPIC PREFIXED ann. *",
        "ALLOW READ TOPIC PREFIXED ann. *",
        "DENY DELETE GROUP LITERAL g 127.0.0.2",
    ]

    assert "no such rule" in root.is_refused("acl", "remove", *denial[:-2])
    assert root.asks("acl", "remove", *denial) == added[2:]
    assert root.asks("acl", "remove", "ann", "--all") == added[:2]
    assert root.asks("acl", "remove", "ann", "--all", "--if-exists") == []


def test_a_rule_that_could_never_apply_is_refused(root):
    assert "no operation on a group" in root.is_refused(
        "acl", "add", "a", "--operation", "write", "--group", "g", code=2
    )
    assert "--topic-prefix" in root.is_refused("acl", "add", "a", "--producer", "--topic", "shop.*", code=2)
    assert "about group g" in root.is_refused("acl", "add", "a", "--producer", "--topic", "t", "--group", "g", code=2)
    assert root.asks("acl", "list", "a") == []


def test_a_user_changes_its_own_password_and_the_old_one_stops_working(site, root):
    old = site.user("keeper")
    root.does("acl", "add", "keeper", "--operation", "alter", "--cluster")
    assert {"user": "keeper", "mechanisms": ["SCRAM-SHA-256", "SCRAM-SHA-512"]} in old.asks("user", "list")
    old.does("user", "set", "keeper", "--mechanism", "SCRAM-SHA-512", "--sasl-mechanism", "SCRAM-SHA-512", given="new")
    for mechanism in "SCRAM-SHA-256", "SCRAM-SHA-512":
        assert "cannot log in" in old.is_refused("user", "list", "--sasl-mechanism", mechanism)

    new = Caller([*old.options, "--sasl-mechanism", "SCRAM-SHA-512"], "new")
    assert "password is empty" in new.is_refused("user", "set", "keeper")
    assert new.asks("user", "remove", "keeper") == {"user": "keeper", "removed": True}
    assert "RESOURCE_NOT_FOUND" in root.is_refused("user", "remove", "keeper")
    assert not root.asks("user", "remove", "keeper", "--if-exists")["removed"]


def test_logins_are_renewed_unseen_until_the_user_is_removed(site, root):
    root.does("topic", "create", "long")
    root.does("acl", "add", "steady", "--producer", "--consumer", "--topic", "long")
    caller = site.user("steady", "brief")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # Without retries, a connection that the broker closed would fail a record.
    commands = (
        ["produce", "long", "-X", "retries=0", "-X", "enable.idempotence=false"],
        ["consume", "long", "--offset", "0"],
    )
    producer, consumer = (
        subprocess.Popen(caller.command(*each), env=caller.env, text=True, bufsize=1, **pipes) for each in commands
    )
    try:
        # Both a busy connection and an idle one outlive their logins.
        for number, pause in enumerate([LIFETIME / 10] * 12 + [LIFETIME * 1.1, 0]):
            print(number, file=producer.stdin)
            assert consumer.stdout.readline() == f"{number}\n"
            time.sleep(pause)
        assert producer.communicate(timeout=30) == ("", "") and producer.returncode == 0
        root.does("user", "remove", "steady")
        assert "cannot log in" in consumer.communicate(timeout=30)[1]
    finally:
        producer.kill()
        consumer.kill()
