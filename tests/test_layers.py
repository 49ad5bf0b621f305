"""That the contracts in pyproject.toml, which `make lint` holds, do fail on an import that points the wrong way."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, write

pytestmark = pytest.mark.unit
WRONG_IMPORTS = {
    "repo_builder.system.upward": "repo_builder.commands.build",
    "repo_builder.sources.sideways": "repo_builder.backends",
    "repo_builder.inspection.loading.upward": "repo_builder.inspection.network",
}


def test_each_wrong_import_breaks_a_contract():
    shutil.copytree(ROOT / "repo_builder", "repo_builder", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    for module, imported in WRONG_IMPORTS.items():
        write(module.replace(".", "/") + ".py", f"import {imported}\n")
    write("repo_builder/in_no_layer.py", "")

    run = subprocess.run([Path(sys.executable).with_name("lint-imports"), "--no-cache"], capture_output=True, text=True)
    report = " ".join(run.stdout.split())
    assert run.returncode == 1
    for module, imported in WRONG_IMPORTS.items():
        assert f"{module} -> {imported} " in report
    assert "repo_builder.in_no_layer" in report
