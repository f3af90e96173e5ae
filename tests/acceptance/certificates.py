"""A certificate authority for tests, which makes PEM keys and certificates with the `openssl` command."""

import ipaddress
import secrets
import subprocess
from dataclasses import dataclass
from pathlib import Path

NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]


@dataclass(frozen=True)
class Identity:
    key: Path
    certificate: Path
    keystore: Path  # Both in one file.


class Authority:
    def __init__(self, directory, name="ca"):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.key = self.directory / f"{name}.key"
        self.certificate = self.directory / f"{name}.crt"
        # Python's ssl module refuses an authority that does not say what its key is for.
        usage = ["-addext", "keyUsage=critical,keyCertSign"]
        openssl("req", "-x509", *NEW_KEY, "-subj", f"/CN={name}", *usage, "-keyout", self.key, "-out", self.certificate)

    def issue(self, name, subject=None, hosts=("127.0.0.1", "localhost")):
        """A key with its certificate, for /CN=name by default. Without hosts, the certificate has no extension."""
        key, certificate, keystore, extensions = (
            self.directory / f"{name}.{ending}" for ending in ("key", "crt", "pem", "ext")
        )
        request = openssl("req", "-new", *NEW_KEY, "-subj", subject or f"/CN={name}", "-keyout", key)
        signing = ["-CA", self.certificate, "-CAkey", self.key, "-set_serial", secrets.randbits(63)]
        if hosts:
            extensions.write_text(f"subjectAltName={','.join(map(alternative_name, hosts))}\n")
            signing += ["-extfile", extensions]
        openssl("x509", "-req", *signing, "-out", certificate, given=request)
        keystore.write_text(key.read_text() + certificate.read_text())
        return Identity(key, certificate, keystore)


def alternative_name(host):
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"


def openssl(*arguments, given=""):
    done = subprocess.run(["openssl", *map(str, arguments)], input=given, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def keytool(*arguments):
    command = ["keytool", "-J-XX:TieredStopAtLevel=1", "-noprompt", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def pkcs12(identity, path, password, *options):
    """Writes the key and its certificate to a PKCS #12 store."""
    given = ["-inkey", identity.key, "-in", identity.certificate, "-name", "own"]
    openssl("pkcs12", "-export", *given, "-passout", f"pass:{password}", "-out", path, *options)
    return path


def truststore(certificate, path, password, kind):
    keytool("-importcert", "-file", certificate, "-keystore", path, "-storepass", password, "-storetype", kind)
    return path
