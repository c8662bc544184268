"""A real S3 server on loopback, for tests. Import both fixtures, and ask for `bucket`."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from datetime import timedelta
from uuid import uuid4

import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

BUCKET, KEY, SECRET = "lake", "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def client(endpoint, **options):
    """For a test to change objects behind the product's back."""
    return S3Store(
        BUCKET,
        endpoint=endpoint,
        access_key_id=KEY,
        secret_access_key=SECRET,
        client_options={"allow_http": True},
        **options,
    )


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The endpoint of a SeaweedFS with its telemetry off, and with one bucket."""
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("SeaweedFS (`weed`) is not on PATH")
    folder = tmp_path_factory.mktemp("seaweed")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{s}.port{k}" for s in ("master", "volume", "filer", "s3") for k in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 20,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    log, endpoint = folder / "log", f"http://127.0.0.1:{ports['s3.port']}"
    # A new server makes its first volume at once, and waits a quarter of a minute to make more.
    env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        wait_until_writable(server, endpoint, log)
        yield endpoint
    finally:
        server.kill()
        server.wait()


def wait_until_writable(server, endpoint, log):
    """SeaweedFS makes a bucket when an administrator first writes to it."""
    once = {"max_retries": 0, "retry_timeout": timedelta(seconds=5)}
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client(endpoint, retry_config=once).put("ready", b"yes")
            return
        except (BaseError, FileNotFoundError):
            time.sleep(0.25)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new `s3://` folder. The environment holds the server's endpoint and credentials alone."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return f"s3://{BUCKET}/{uuid4().hex}"
