"""The fixture `s3`: a real S3 server, SeaweedFS, that listens on loopback alone.

Import the fixture where it is needed. All importers in a process share one server.
"""

import atexit
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

KEY, SECRET, BUCKET = "test-key", "test-secret", "olmo-resume"


@dataclass(frozen=True)
class S3:
    endpoint: str
    bucket: str = BUCKET

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def url(self):
        """A new, unused prefix."""
        return f"s3://{self.bucket}/{uuid.uuid4().hex[:12]}"

    def client(self):
        from botocore.config import Config
        from botocore.session import Session

        config = Config(retries={"total_max_attempts": 1}, read_timeout=20)
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, **keys
        )


def close_clouds():
    """Leave this process no login and no metadata server, and no bucket but those that a test
    sets up: any other is refused before a connection is made."""
    clouds = ("AWS_", "S3_", "R2_", "WEKA_", "GOOGLE_", "STORAGE_EMULATOR_", "AZURE_")
    for name in [name for name in os.environ if name.startswith(clouds)]:
        del os.environ[name]
    os.environ.update(
        NETRC=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_PROFILE="none-in-tests",
        NO_GCE_CHECK="true",
        GOOGLE_APPLICATION_CREDENTIALS="none-in-tests.json",
    )
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))


def use_environment(patch, environment):
    """Point this process's S3 client, and the ranks that it starts, at an endpoint."""
    for name in ("AWS_PROFILE", "S3_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        patch.delenv(name, raising=False)
    for name, value in environment.items():
        patch.setenv(name, value)


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _stop(process, folder):
    process.kill()
    process.wait(60)
    shutil.rmtree(folder, ignore_errors=True)


@cache
def _start(program):
    folder = Path(tempfile.mkdtemp(prefix="weed-"))
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {
        "name": "test",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{p}.port{k}" for p in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]
    options = {
        **dict(zip(names, _free_ports(len(names)), strict=True)),
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": folder / "s3.sock",
    }
    command = [program, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    atexit.register(_stop, process, folder)
    return S3(f"http://127.0.0.1:{options['s3.port']}"), process, folder / "log"


def _wait_until_writable(server, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    client, deadline = server.client(), time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket=BUCKET)
            for _ in range(3):  # A new server takes one write, and holds the next up for 15 s.
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes" * 1000)
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


def _program():
    return shutil.which(os.environ.get("WEED") or "weed")


def start_early():
    """So that the server's slow first seconds pass while other tests run."""
    if program := _program():
        _start(program)


@contextmanager
def running():
    """The server, with this process's environment set to reach it."""
    if not (program := _program()):
        from tests.conftest import unavailable

        unavailable("needs conda-forge's seaweedfs: put `weed` on PATH, or name it in WEED")
    server, process, log = _start(program)
    with pytest.MonkeyPatch.context() as patch:
        use_environment(patch, server.environment)
        _wait_until_writable(server, process, log)
        yield server


@pytest.fixture(scope="module")
def s3():
    """One server lasts the session, but only the files that ask for it have its keys."""
    with running() as server:
        yield server
