"""However the command ends, it leaves no process behind, and the repository whole."""

import contextlib
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import BUILD_REPO, DOUBLE, UNPROBED, build_cli, wait_for, write

from repo_builder.system import files

# The model stalls, and says so, wherever STALL_IN is in its process's command line.
STALLING = (
    DOUBLE.replace("x * np.float32(factor)", "stall() or x * np.float32(factor)")
    + """
import os, pathlib, subprocess, time

def stall():
    if os.environ.get("STALL_IN", "-nowhere-") in pathlib.Path("/proc/self/cmdline").read_text():
        subprocess.Popen(["sleep", "600"])
        pathlib.Path(os.environ["STALLED"]).touch()
        time.sleep(600)
"""
)
WORKER, SERVER = "repo_builder.worker.host", "triton_python_backend_stub"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    assert build_cli(write(folder / "m.py", STALLING), UNPROBED, cwd=folder).code == 0
    return folder


@contextlib.contextmanager
def started(*words, cwd):
    command = [BUILD_REPO, *words, "--json"]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def shared_memory(processes):
    words = [word for process in processes for word in process.cmdline() if word.startswith("--backend-config=python")]
    return [path for word in words for path in Path("/dev/shm").glob(word.rpartition("=")[2] + "*")]


def end(process, number):
    """Signal the command alone, and see all that it started go."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    names, regions = {child.name() for child in descendants}, shared_memory(descendants)
    process.send_signal(number)
    assert process.wait(120) == (-number if number == signal.SIGKILL else 130)
    if number == signal.SIGKILL:
        wait_for(lambda: all(map(is_gone, descendants)))
    assert [child for child in descendants if not is_gone(child)] == []
    assert [path for path in regions if path.exists()] == []
    return names


@pytest.mark.builds
@pytest.mark.xdist_group("interrupted")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("stage", [WORKER, SERVER], ids=["inspecting", "serving"])
def test_a_stopped_build_leaves_nothing_running_and_the_old_release(built, stage, number, monkeypatch):
    before, stalled = files.hashes(built / "model_repository"), Path("stalled").absolute()
    monkeypatch.setenv("STALL_IN", stage)
    monkeypatch.setenv("STALLED", str(stalled))
    with started("--model", "m.py", "--factor", "3", cwd=built) as process:
        wait_for(stalled.exists)
        names = end(process, number)
        if number != signal.SIGKILL:
            assert json.loads(process.stdout.read())["error"] == "interrupted"
    assert "sleep" in names
    assert ("tritonserver" in names) == (stage == SERVER)
    assert files.hashes(built / "model_repository") == before


@pytest.mark.xdist_group("interrupted")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_stopped_serve_leaves_nothing_running(built, number):
    before = files.hashes(built / "model_repository")
    with started("serve", "--http-port", "0", "--grpc-port", "0", cwd=built) as process:
        assert json.loads(process.stdout.readline())["models"] == ["m"]
        listening = [
            connection.laddr.ip
            for child in psutil.Process(process.pid).children(recursive=True)
            for connection in child.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 2
        assert "tritonserver" in end(process, number)
    assert files.hashes(built / "model_repository") == before


@pytest.mark.builds
@pytest.mark.xdist_group("interrupted")
def test_the_next_build_clears_away_what_a_killed_one_left(built, monkeypatch):
    stalled = Path("stalled").absolute()
    with monkeypatch.context() as environment:
        environment.setenv("STALL_IN", WORKER)
        environment.setenv("STALLED", str(stalled))
        with started("--model", "m.py", cwd=built) as process:
            wait_for(stalled.exists)
            end(process, signal.SIGKILL)
    assert build_cli("m.py", UNPROBED, "--factor", "5", cwd=built).json["version"] == 2
    assert len(list(built.glob(".build-repo/*/m/builds/*"))) == 1
