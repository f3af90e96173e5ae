"""The wheel, the Debian package, the archive and the crates."""

import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PACKAGES = Path(os.environ.get("PACKAGES", ROOT / "target/packages"))
IMAGE = "highwater-standin-user"
DOCKERFILE = """FROM highwater-standin-debian
RUN apt-get update && apt-get install -y --no-install-recommends adduser python3-venv systemd
"""


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """What the user has: the packages, the wheel's dependencies in place of an index, and two tests."""
    run("docker", "build", "--network", "host", "--tag", IMAGE, "-", input=DOCKERFILE)
    folder = tmp_path_factory.mktemp("user") / "downloads"
    shutil.copytree(PACKAGES, folder)
    run(sys.executable, "-m", "pip", "download", "--dest", folder / "index", *folder.glob("*.whl"))
    shutil.copy(HERE / "fault", folder)
    shutil.copy(HERE / "user_test.py", folder)
    return folder


def in_container(downloads, script):
    options = ["--rm", "--init", "--network", "none", "--volume", f"{downloads}:/downloads:ro", "--workdir", "/root"]
    return run("docker", "run", *options, IMAGE, "bash", "-euxo", "pipefail", "-c", script)


def test_the_wheel_is_all_that_pytest_needs(downloads):
    script = """
        python3 -m venv venv
        venv/bin/pip install --no-compile --no-index --find-links /downloads/index /downloads/*.whl
        cp /downloads/user_test.py .
        venv/bin/pytest
        source venv/bin/activate
        /downloads/fault
    """
    assert "1 passed" in in_container(downloads, script)


def test_the_debian_package_runs_a_node_and_leaves_its_records(downloads):
    # No systemd runs in the container, so the script does what the unit says.
    script = r"""
        dpkg --install /downloads/*.deb
        unit=/lib/systemd/system/highwater.service
        test -z "$(systemd-analyze verify --man=no $unit 2>&1 || echo failed)"
        test -s /usr/share/man/man1/highwater-topic-create.1.gz
        source /usr/share/bash-completion/completions/highwater
        complete -p highwater
        /downloads/fault

        setting() { sed -n "s/^$1=//p" $unit; }
        install -d -o "$(setting User)" "/var/lib/$(setting StateDirectory)"
        setpriv --reuid "$(setting User)" --regid "$(setting User)" --clear-groups $(setting ExecStart) &
        highwater wait healthy --timeout 2m
        echo kept | highwater produce orders
        kill $!
        wait $!

        dpkg --purge highwater
        test ! -e /etc/highwater
        grep --recursive kept /var/lib/highwater/orders-0
    """
    in_container(downloads, script)


def test_lintian_accepts_the_debian_package():
    run("lintian", "--allow-root", "--fail-on", "error,warning", *PACKAGES.glob("*.deb"))


def test_the_archive_runs_where_it_is_unpacked(downloads):
    script = """
        (cd /downloads && sha256sum --check SHA256SUMS)
        tar --extract --file /downloads/*.tar.gz
        PATH=$(echo ~/highwater-*/bin):$PATH /downloads/fault
    """
    in_container(downloads, script)


def test_the_packaged_crates_are_built_as_the_repository_is():
    def third_party(lock):
        return {(each["name"], each["version"]) for each in lock["package"] if not each["name"].startswith("highwater")}

    workspace = tomllib.loads(run("git", "show", "HEAD:Cargo.toml", cwd=ROOT))
    assert "patch" not in workspace, "a package cannot take a patch along"
    run(ROOT / "packaging/crates", "package", "--no-verify")
    name = f"highwater-{workspace['workspace']['package']['version']}"
    with tarfile.open(ROOT / f"target/package/{name}.crate") as crate:
        manifest, lock = (tomllib.load(crate.extractfile(f"{name}/Cargo.{end}")) for end in ("toml", "lock"))
    assert manifest["profile"] == workspace["profile"]
    assert third_party(lock) <= third_party(tomllib.loads(run("git", "show", "HEAD:Cargo.lock", cwd=ROOT)))
