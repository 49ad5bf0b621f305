"""Stages, loaded by another Python than stored them."""

import shutil
import subprocess
import sys

import pytest
from helpers import inspect, write
from models import ORNATE, ornate_model
from programs import TOOLS
from stand_ins import require

RUN = """
import runpy, sys, numpy
stage = runpy.run_path(sys.argv[1])["load"]()
print(*(array.tolist() for array in stage({"text": numpy.array([b"THE Cat meows"], dtype=object)}).values()))
"""


@pytest.fixture
def other():
    require((TOOLS / "python/ready").exists(), "needs a second Python: run tests/setup/python.sh")
    return TOOLS / "python/bin/python"


def loaded_by(python, store):
    command = [python, "-I", "-c", RUN, store.folder.parent / "chain/pre/model.py"]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_stage_runs_from_its_source_with_what_it_had_loaded(other):
    ornate_model(".")
    _, store = inspect(ORNATE, skip_probes="text")
    for name in ("m.py", "vocabulary.json"):
        shutil.move(name, f"{name}.gone")
    for python in (sys.executable, other):
        done = loaded_by(python, store)
        assert done.stdout == "[[6.0, 5.0, 112.0]]\n", done.stderr


def test_a_function_with_no_source_stays_bytecode_and_says_so(other):
    write("vocabulary.json", '{"cat": 100}')
    _, store = inspect(ORNATE.replace('lambda: ["the"]', "eval('lambda: [\"the\"]')"))
    assert loaded_by(sys.executable, store).stdout == "[[6.0, 5.0, 112.0]]\n"
    assert "bytecode, and this is Python" in loaded_by(other, store).stderr
