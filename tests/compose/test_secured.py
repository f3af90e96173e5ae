"""deploy/secured.yml: it makes its own secrets, and lets in only those who have them."""

import base64
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

from containers import IMAGE, Project, docker, run

ADMIN = "/secrets/client/admin.properties"


@pytest.fixture(scope="module")
def secured():
    with Project("deploy/secured.yml") as project:
        project.env["NODE_IMAGE"] = IMAGE
        project.up()
        yield project


@pytest.fixture
def authority(secured, tmp_path):
    path = tmp_path / "ca.crt"
    path.write_text(secured.execute("client", "cat /secrets/client/ca.crt"))
    return path


def refusal(project, command):
    command = ["docker", "exec", project.container("client"), "env", "-u", "HIGHWATER_COMMAND_CONFIG", *command.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1, done.stdout
    return done.stderr


def test_kcat_writes_as_a_new_user_what_the_rules_allow(secured, authority):
    secured.execute("client", "highwater user set shop", stdin="shop's own")
    secured.execute("client", "highwater topic create orders && highwater acl add shop --producer --topic orders")
    settings = {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": authority,
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "shop",
        "sasl.password": "shop's own",
        "broker.address.family": "v4",
    }
    kcat = ["kcat", "-P", "-b", f"localhost:{secured.ports['BROKER_1_PORT']}"]
    kcat += [part for name, value in settings.items() for part in ("-X", f"{name}={value}")]
    run(*kcat, "-t", "orders", stdin="3 apples\n")
    with pytest.raises(AssertionError, match="authorization failed"):
        run(*kcat, "-t", "payroll", stdin="a raise\n")
    assert secured.execute("client", "highwater consume orders --from-beginning --exit") == "3 apples"
    secured.execute("client", "highwater wait healthy --brokers 3")


def test_every_listener_turns_away_a_caller_without_credentials(secured):
    assert "expects TLS" in refusal(secured, "highwater topic list")
    anonymous = "highwater topic list --tls-ca /secrets/client/ca.crt -b"
    assert "expects a SASL login" in refusal(secured, f"{anonymous} broker-1:9092")
    for port in 9093, 9094:
        assert "requires a client certificate" in refusal(secured, f"{anonymous} broker-1:{port}")


def test_the_aliases_log_in_with_a_properties_file(secured):
    alias = "env -u HIGHWATER_COMMAND_CONFIG {} --bootstrap-server broker-2:9092"
    secured.execute("client", alias.format(f"kafka-topics --command-config {ADMIN} --create --topic by-alias"))
    assert secured.execute("client", alias.format(f"kafka-cluster cluster-id --config {ADMIN}")).startswith("Cluster")


def test_the_page_is_on_https_and_needs_the_login(secured, authority):
    password = secured.execute("client", "cat /secrets/client/admin.password")

    def status(path, login=None):
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"} if login else {}
        address = f"https://127.0.0.1:{secured.ports['BROKER_1_HTTP_PORT']}{path}"
        context = ssl.create_default_context(cafile=authority)
        try:
            with urllib.request.urlopen(urllib.request.Request(address, headers=headers), None, 10, context=context):
                return 200
        except urllib.error.HTTPError as error:
            return error.code

    assert [status("/health/ready"), status("/"), status("/", f"admin:{password}")] == [200, 401, 200]
    assert password not in secured.compose("logs")


def test_a_second_start_keeps_the_secrets(secured):
    before = secured.execute("client", "cat /secrets/client/*")
    docker("start", "--attach", secured.container("secrets"))
    assert secured.execute("client", "cat /secrets/client/*") == before
