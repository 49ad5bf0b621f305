"""The suite's own rules: every test is in one tier, CI runs the first two, and none leaves a file or reports home."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import uuid

import pytest
import temporary_files
from helpers import ROOT, write

pytestmark = pytest.mark.unit
TIERS = ("builds", "slow", "generated")
ELSEWHERE = ("container", "gpu", "native")


def run_pytest(*words):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--rootdir=.", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True)


def selection_of(target):
    """The marker expression that this target of the Makefile gives pytest."""
    recipe = subprocess.check_output(["make", "--dry-run", "--no-print-directory", target], cwd=ROOT, text=True)
    words = shlex.split(next(line for line in recipe.splitlines() if "/pytest " in line))
    return words[words.index("-m") + 1]


def test_a_test_is_run_by_one_target_however_it_is_marked():
    declared = re.findall(r'^    "(\w+): .*`make test', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert sorted(declared) == sorted(["unit", *TIERS, *ELSEWHERE])

    expected, text = {}, "import pytest\n"
    for number, (tiers, machine) in enumerate(itertools.product(all_subsets(TIERS), [None, *ELSEWHERE])):
        marks = [*tiers, machine] if machine else tiers
        text += "".join(f"@pytest.mark.{mark}\n" for mark in marks) + f"def test_{number}(): pass\n"
        expected[f"test_{number}"] = [f"test-{marks[-1]}" if marks else "test"]
    write("test_marked.py", text)

    targets = {name: [] for name in expected}
    for target in ["test", *(f"test-{mark}" for mark in (*TIERS, *ELSEWHERE))]:
        listing = run_pytest("--collect-only", "--disable-plugin-autoload", "-m", selection_of(target)).stdout
        for name in re.findall(r"^test_marked.py::(\w+)$", listing, re.MULTILINE):
            targets[name].append(target)
    assert targets == expected


def all_subsets(items):
    return [subset for size in range(len(items) + 1) for subset in itertools.combinations(items, size)]


def test_no_test_is_in_a_file_that_pytest_passes_over():
    files = [path for path in (ROOT / "tests").rglob("*.py") if not path.name.startswith("test_")]
    assert [path for path in files if re.search(r"^def test_", path.read_text(), re.MULTILINE)] == []


def test_ci_runs_the_first_two_tiers():
    assert {"make lint", "make test", "make test-builds"} <= set((ROOT / ".ci/run").read_text().splitlines())


LITTERING = """
import subprocess, sys, tempfile

def test_tidy():
    tempfile.TemporaryDirectory().cleanup()

def test_untidy():
    subprocess.run([sys.executable, "-c", "import tempfile; tempfile.mkdtemp(prefix='litter')"], check=True)

def test_last():
    assert "onnxruntime" not in sys.modules, "conftest.py imports it before its usage data is turned off"
"""


def test_a_run_that_leaves_a_file_fails_names_the_test_and_clears_up(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/conftest.py", ".")
    write("test_littering.py", LITTERING)
    (system := tmp_path / "t").mkdir()
    monkeypatch.setenv("TMPDIR", str(system))
    run = run_pytest("--basetemp=base", "-o", f"pythonpath={shlex.quote(str(ROOT / 'tests/support'))}")
    assert "3 passed, 1 error" in run.stdout
    assert re.search(r"left behind:\n  litter\w+, from test_littering.py::test_untidy\n=", run.stdout)
    assert list(system.iterdir()) == []


def test_shared_memory_whose_triton_has_gone_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(temporary_files, "SHARED_MEMORY", tmp_path)
    older = {write("build_repo_older_1", "")}
    region = write(f"build_repo_{uuid.uuid4().hex}_1", "")
    assert temporary_files.abandoned_shared_memory(older, patience=0) == [region]


def test_onnx_runtime_leaves_no_trace_of_usage_data(tmp_path):
    environment = {**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", "import onnxruntime"], env=environment, check=True)
    assert list(tmp_path.iterdir()) == []
