"""The kit for an offline GPU machine. docs/servers.md says how to rehearse it whole."""

import re
import sys
import time
from importlib import metadata
from pathlib import Path

import psutil
import pytest
import tomli
from helpers import ROOT, import_file, wait_for, write
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

kit = import_file(ROOT / "scripts/gpu_kit.py")
run = import_file(ROOT / "scripts/gpu_kit_run.py")


def test_each_dependency_is_carried_or_looked_for_on_the_machine():
    dependencies = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = {canonicalize_name(Requirement(line).name).removesuffix("-gpu") for line in dependencies}
    looked_for = [{"PIL": "pillow"}.get(module, module) for module in run.EXPECTED]
    assert wanted - {canonicalize_name(name) for name in [*kit.CARRIED, *looked_for]} == set()
    assert all(metadata.version(name) for name in kit.CARRIED)


def test_a_kit_over_its_limit_is_not_written(monkeypatch):
    monkeypatch.setattr(kit, "KIT", Path("kit").absolute())
    monkeypatch.setattr(kit, "MOST_MIB", 1)
    monkeypatch.setattr(kit, "download_wheels", Path.mkdir)
    monkeypatch.setattr(kit, "pack_server", lambda archive: archive.write_bytes(bytes(2 << 20)))
    with pytest.raises(SystemExit, match=r"2\.0 MiB, over its limit of 1"):
        kit.main()
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (None, "Run `make gpu-kit`"),
        ("2.7", "the kit is for Python 2.7"),
        (f"{sys.version_info.major}.{sys.version_info.minor}", "cannot import not_installed"),
    ],
)
def test_a_machine_that_cannot_run_it_is_told_why(monkeypatch, version, words):
    monkeypatch.setattr(run, "KIT", Path("kit"))
    monkeypatch.setattr(run, "EXPECTED", ["numpy", "not_installed"])
    if version:
        write("kit/python-version", version)
    with pytest.raises(run.Stop, match=re.escape(words)):
        run.check_machine("bench")


def test_the_deadline_ends_a_step_with_its_children_even_if_they_ignore_ctrl_c(monkeypatch, tmp_path):
    monkeypatch.setattr(run, "_GRACE", 0.1)
    runner = run.Runner(tmp_path, time.monotonic() + 2, "cpu")
    ended = runner.run(["sh", "-c", "trap '' INT; sleep 600 & echo $!; wait"])
    assert ended.code is None

    def has_ended():
        try:
            return psutil.Process(int(ended.output)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended)
