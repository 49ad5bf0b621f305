"""The page on the Python interface names what is public, and its examples print what they say."""

import dataclasses
import inspect
import re
import subprocess
import sys

import pytest
from helpers import ROOT, write
from pages import blocks, headings

import repo_builder
from repo_builder.client.served import ServedModel
from repo_builder.domain import BuildResult, Candidate
from repo_builder.servers.server import Server

PAGE = ROOT / "docs/python-api.md"


@pytest.mark.unit
def test_every_public_name_has_a_heading_and_no_other_name_does():
    methods = {f"served.{name}" for name in vars(ServedModel) if not name.startswith("_")}
    named = {heading.strip("`") for heading in headings(PAGE) if heading.startswith("`")}
    assert named == {*repo_builder.__all__, *methods}


@pytest.mark.unit
@pytest.mark.parametrize("name", ["build", "serve", "connect"])
def test_every_parameter_is_explained_under_its_function(name):
    section = PAGE.read_text(encoding="utf-8").split(f"\n## `{name}`\n")[1].split("\n## ")[0]
    parameters = inspect.signature(getattr(repo_builder, name)).parameters
    assert [parameter for parameter in parameters if f"`{parameter}`" not in section] == []


@pytest.mark.unit
@pytest.mark.parametrize(
    ("variable", "kind"),
    [("result", BuildResult), ("candidate", Candidate), ("server", Server), ("error", repo_builder.RepoBuilderError)],
)
def test_every_attribute_that_it_names_exists(variable, kind):
    named = set(re.findall(rf"`{variable}\.(\w+)", PAGE.read_text(encoding="utf-8")))
    real = set(dir(kind))
    if dataclasses.is_dataclass(kind):
        real |= {field.name for field in dataclasses.fields(kind)}
    assert named
    assert named - real == set()


@pytest.mark.builds
def test_the_examples_print_what_their_comments_say():
    """All but the one that says that it needs a server with a text generator."""
    examples = [block.code for block in blocks(PAGE) if "needs a server" not in block.lead]
    script = write("examples.py", "\n".join(examples))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    promised = re.findall(r"print\(.*\)  # (.*)", script.read_text())
    assert len(promised) > 5
    assert [line for line in done.stdout.splitlines() if line in promised] == promised
