"""Programs that tests/setup/ installs, and ports for them."""

import contextlib
import os
import shutil
import socket
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "build-repo-tests"


def installed(script, path):
    if found := ((TOOLS / script / path).exists() and TOOLS / script / path) or shutil.which(Path(path).name):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {path}: run tests/setup/{script}.sh")


def free_ports(number):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(number)]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
