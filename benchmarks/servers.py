"""Start the servers that are compared, ours and others', and talk to each over the same plain HTTP client."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import psutil

from benchmarks.running import run_build
from repo_builder.workspace import Workspace

_NO_USAGE_DATA = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def built(folder, model, *flags):
    """The result of the build in that folder, which is made if there is none."""
    if not (folder / "models/m").exists():
        run_build(folder, model, *flags, "--server", "embedded")
    return Workspace(folder / "models", "m").last_build()


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return _OPENER.open(request, timeout=300)


def cpu_seconds(process):
    """Of a server, with the processes that it has started."""
    return sum(sum(one.cpu_times()[:2]) for one in [process, *process.children(recursive=True)])


@contextlib.contextmanager
def ours(repository, *flags):
    """Its process, and the addresses that `serve --json` prints."""
    command = [sys.executable, "-m", "repo_builder", "serve", repository, "--server=embedded", "--json"]
    with _running([*command, "--http-port=0", "--grpc-port=0", *flags], stdout=subprocess.PIPE) as process:
        started = json.loads(process.stdout.readline())
        if started["error"]:
            sys.exit(started["error"])
        yield process, started


@contextlib.contextmanager
def theirs(command, log):
    """Its process and its URL, for a server that takes --host and --port, and answers at /health."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("wb") as file, _running(command, stdout=file, stderr=file, cwd=log.parent) as process:
        while not _is_healthy(url):
            if process.poll() is not None:
                sys.exit(f"{command[0]} ended as it started. See {log}.")
            time.sleep(0.2)
        yield process, url


def _is_healthy(url):
    try:
        with _OPENER.open(f"{url}/health", timeout=10):
            return True
    except OSError:
        return False


@contextlib.contextmanager
def _running(command, **options):
    with psutil.Popen(command, env=os.environ | _NO_USAGE_DATA, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
