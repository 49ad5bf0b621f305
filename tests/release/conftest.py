"""A real S3 server, SeaweedFS, on this machine, with keys of no worth."""

import json
import os
import uuid
from pathlib import Path

import fsspec
import pytest
from helpers import wait_for, write
from programs import free_ports, installed, listens

from repo_builder.system.processes import Guarded

KEY, SECRET = "test-key", "test-secret"


@pytest.fixture(autouse=True)
def _no_cloud(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    values = {"EC2_METADATA_DISABLED": "true", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    values.update(DEFAULT_REGION="us-east-1", CONFIG_FILE=os.devnull, SHARED_CREDENTIALS_FILE=os.devnull)
    for name, value in values.items():
        monkeypatch.setenv(f"AWS_{name}", value)


def _sockets(port):
    """Those that SeaweedFS may make for a port. They are in /tmp, whatever TMPDIR says."""
    return [Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock") for part in ("s3", "master", "volume", "filer")]


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    weed, folder = installed("seaweedfs", "bin/weed"), tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    write(folder / "s3.json", json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16", "-volume.max=200"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    env = {**os.environ, "TMPDIR": str(folder)}  # for its logs
    sockets = [socket for port in ports.values() for socket in _sockets(port)]
    with (folder / "log").open("wb") as log, Guarded(command, output=log, cwd=folder, env=env, litter=sockets):
        wait_for(lambda: listens(ports["s3.port"]), 300)
        yield f"127.0.0.1:{ports['s3.port']}"


@pytest.fixture
def s3(seaweed):
    """A new repository's address, as Triton and we take it, and its objects."""
    store = fsspec.filesystem(
        "s3", endpoint_url=f"http://{seaweed}", skip_instance_cache=True, use_listings_cache=False
    )
    root = f"{uuid.uuid4().hex}/models"
    store.mkdir(root.partition("/")[0])
    store.pipe_file(f"{root}/README", b"Triton needs the folder to exist.")
    return f"s3://{seaweed}/{root}", store, root
