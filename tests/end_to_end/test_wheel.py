"""What users install: the wheel, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from helpers import DOUBLE, ROOT, scaling_graph, write

from repo_builder.cli.parsing import COMMANDS


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    (path,) = folder.glob("*.whl")
    return path


@pytest.mark.xdist_group("wheel")
def test_the_wheel_holds_the_package_with_its_templates_and_nothing_else(wheel):
    def listed(folder):
        found = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(ROOT).as_posix() for path in found}

    with zipfile.ZipFile(wheel) as archive:
        content = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert content == listed("repo_builder") | {f"repo_builder/{name}" for name in listed("templates")}
    assert {"repo_builder/py.typed", "repo_builder/templates/config.pbtxt.j2"} <= content


@pytest.mark.xdist_group("wheel")
def test_the_installed_wheel_builds_a_model(wheel):
    home = Path("an environment").absolute()
    venv.create(home, symlinks=True)
    python, environment = home / "bin/python", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel]
    subprocess.run(install, check=True, capture_output=True, env=environment)
    # The dependencies come from this environment. Its own .pth files, which lead to the checkout, are not read.
    (packages,) = home.glob("lib/python*/site-packages")
    write(packages / "dependencies.pth", sysconfig.get_path("purelib"))

    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=1200)

    model = write("m.py", DOUBLE + "import repo_builder\nprint('using', repo_builder.__file__)\n")
    flags = ["--candidate", scaling_graph("a.onnx", 2.0), "--time-budget=0.2", "--json"]
    done = run(home / "bin/build-repo", "--model", model, *flags)
    assert done.returncode == 0, done.stderr
    assert f"using {packages}/repo_builder" in done.stderr
    passing = {c["name"] for c in json.loads(done.stdout)["candidates"] if c["status"] in ("passed", "promoted")}
    assert passing >= {"onnx-file-a", "python-fp32"}


@pytest.mark.parametrize("words", [[], *([command] for command in COMMANDS)], ids=lambda words: "".join(words))
def test_help_imports_only_the_standard_library(words):
    """With -S no other package can be imported, so help cannot come to wait for one."""
    command = [sys.executable, "-S", "-m", "repo_builder", *words, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(" ".join(["usage: build-repo", *words]))
