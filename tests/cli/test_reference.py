"""What the command says about itself."""

import subprocess
import sys
from importlib import metadata

import pytest
from helpers import DOUBLE, ROOT, cli, inspect

from repo_builder.cli import build, parsing

pytestmark = pytest.mark.unit


def test_the_command_reference_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "scripts/command_reference.py"], text=True)
    assert (ROOT / "docs/commands.md").read_text() == made, "run make docs"


def test_version():
    version = metadata.version("triton-repo-builder")
    assert (cli("--version").stdout, cli("--version", "--json").json["version"]) == (f"build-repo {version}\n", version)


def test_a_model_file_keeps_its_own_version_flag():
    options = parsing.model_options(parsing.Parser.of("build", build), ["--model", "m.py", "--version", "3"])[2]
    text = DOUBLE.replace("factor: float = 2.0", "version: int = 1").replace("(factor)", "(version)")
    reference, store = inspect(text, model_argv=options.model_argv)
    assert (store.answer(reference.samples[0])["output__0"] == 3 * store.inputs(reference.samples[0])["x"]).all()
