"""That what we require can be installed where the README says that it can."""

import re
from importlib import metadata

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

pytestmark = pytest.mark.unit


def required(platform):
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    found = map(Requirement, re.findall(r'^ +"(.*?)",', listed[1], re.MULTILINE))
    return {r.name: r for r in found if not r.marker or r.marker.evaluate({"sys_platform": platform})}


def test_only_linux_gets_tritonclients_cuda_parts():
    assert [required(name)["tritonclient"].extras for name in ("linux", "darwin")] == [{"all"}, {"grpc", "http"}]


def test_onnxscript_has_what_torch_imports():
    assert "0.5.7" not in required("linux")["onnxscript"].specifier


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
def test_every_pin_suits_every_python_that_it_applies_to(python):
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = [r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate({"python_version": python})]
    installed = [
        found for pin in pins for found in metadata.distributions(name=pin.name) if found.version in pin.specifier
    ]
    assert len(installed) > 10
    assert [d.name for d in installed if python not in SpecifierSet(d.metadata.get("Requires-Python", ""))] == []
