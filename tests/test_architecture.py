"""The rules of docs/architecture.md that import-linter cannot see."""

import ast
import re
import subprocess
import sys

import pytest
from helpers import ROOT

from repo_builder import tables
from repo_builder.inspection.loading import fingerprint
from repo_builder.worker.user_code import is_users

pytestmark = pytest.mark.unit
PACKAGE = ROOT / "repo_builder"
MODULES = [*tables.SOURCES.items(), *tables.BACKENDS.items()]
NAMES = {name for name, _ in MODULES}


def names_compared(source):
    """The names of sources and backends that this code tests a value against, as they are or in a candidate's name."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        is_affix_test = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith")
        if is_affix_test or isinstance(node, (ast.Compare, ast.MatchValue)):
            sides = list(ast.iter_child_nodes(node))
            parts = [part for side in sides for part in getattr(side, "elts", [side])]
            found |= {str(part.value).partition("-")[0] for part in parts if isinstance(part, ast.Constant)}
    return found & NAMES


def owns(path, name):
    homes = [ROOT.joinpath(*module.split(".")) for known, module in MODULES if known == name]
    return any(path == home.with_suffix(".py") or path.is_relative_to(home) for home in homes)


@pytest.mark.parametrize(
    "code",
    ['c.backend == "onnx"', 'source in ("x", "module")', 'name.startswith("tensorrt-file-")', '"python-fp32" != name'],
)
def test_a_comparison_with_a_name_is_seen(code):
    assert len(names_compared(code)) == 1


def test_only_a_source_or_backend_itself_compares_its_name():
    found = {
        (str(path.relative_to(ROOT)), name)
        for path in PACKAGE.rglob("*.py")
        for name in names_compared(path.read_text())
        if not owns(path, name)
    }
    either = "|".join(NAMES)
    pattern = rf"""(?:[=!]=| in) *[(\[]?["']({either})\b|["']({either})["'] *[=!]="""
    found |= {
        (path.name, hit) for path in (ROOT / "templates").iterdir() for hit in re.findall(pattern, path.read_text())
    }
    assert found == set()


def kinds_told_apart(source):
    """Where this code asks what kind a signature is, in place of asking its kind for a fact."""
    nodes = list(ast.walk(ast.parse(source)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}  # a client's states() is another thing
    reads = [node for node in nodes if isinstance(node, ast.Attribute) and node not in called]
    return [node.lineno for node in reads if node.attr in ("generates", "states")]


def test_a_question_about_the_kind_is_seen():
    assert kinds_told_apart("signature.generates\nclient.states()\nname in job.signature.states.values()") == [1, 3]


def test_only_the_kinds_and_inspection_tell_kinds_apart():
    homes = [PACKAGE / name for name in ("kinds", "inspection", "domain/signature.py")]
    homes.append(PACKAGE / "backends/guards/of_sequences.py")  # it serves that one kind, and reads how its states pair
    others = [path for path in PACKAGE.rglob("*.py") if not any(path.is_relative_to(home) for home in homes)]
    found = {f"{path.relative_to(ROOT)}:{line}" for path in others for line in kinds_told_apart(path.read_text())}
    found |= {
        path.name for path in (ROOT / "templates").iterdir() if re.search(r"\.(generates|states)\b", path.read_text())
    }
    assert found == set()


def test_the_parent_reads_every_source_and_backend_without_importing_a_framework():
    code = (
        "import sys, repo_builder.api; from repo_builder.conversion import plan; plan.rounds(); "
        "print({'torch', 'onnx', 'onnx_ir', 'onnxruntime', 'tensorrt'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_worker_can_fork_since_it_imports_no_grpc():
    modules = "inspection.services.hooks inspection.loading.fingerprint conversion.making"
    modules += " profiling.benchmark profiling.operators"
    code = "".join(f"import repo_builder.{module}; " for module in modules.split())
    code += "import sys; repo_builder.conversion.plan.rounds(); print('grpc' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_all_of_our_code_is_in_the_caches_key_and_none_is_taken_for_the_users():
    ours = {*PACKAGE.rglob("*.py"), *(ROOT / "templates").iterdir()}
    assert set(fingerprint._own_sources()) == ours
    assert not any(is_users(str(path)) for path in ours)
    assert is_users(__file__)
