"""Classes that were pickled as source load in a process that has never imported their module."""

import subprocess
import sys

import pytest
from helpers import ROOT, write

pytestmark = pytest.mark.unit

SETTINGS = """
from __future__ import annotations
import dataclasses
import typing as t
from dataclasses import KW_ONLY, InitVar

@dataclasses.dataclass
class Settings:
    size: int
    unit: t.ClassVar[str] = "px"
    scale: InitVar[int] = 1
    _: KW_ONLY
    names: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self, scale):
        self.size *= scale
"""
DUMP = """
import pathlib, cloudpickle, settings
from repo_builder.worker import capture, portable
cloudpickle.register_pickle_by_value(settings)
capture.dump(settings.Settings(2), pathlib.Path("settings.pkl"), portable.Sources())
"""
LOAD = """
import dataclasses, pickle, sys
Settings = type(pickle.load(open("settings.pkl", "rb")))
assert "settings" not in sys.modules
print(Settings(2, 3, names=["a"]), Settings.unit, {field.name: field.type for field in dataclasses.fields(Settings)})
"""


def test_a_dataclass_with_string_annotations_keeps_its_fields(tmp_path):
    write("settings.py", SETTINGS)
    subprocess.run([sys.executable, "-c", DUMP], check=True)
    (tmp_path / "settings.py").unlink()
    (tmp_path / "triton_glue").symlink_to(ROOT / "repo_builder/runtime")
    loaded = subprocess.run([sys.executable, "-c", LOAD], check=True, stdout=subprocess.PIPE, text=True)
    assert loaded.stdout == "Settings(size=6, names=['a']) px {'size': 'int', 'names': 'list[str]'}\n"
