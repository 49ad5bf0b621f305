"""What several test files need: running the command, and small model files."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import forked
import numpy as np
import onnx
import pytest

import repo_builder
from repo_builder.accuracy.cases import CaseStore
from repo_builder.options import make_options

ROOT = Path(__file__).parents[2]
BUILD_REPO = str(Path(sys.executable).with_name("build-repo"))
UNPROBED = "--skip-probes=scale,outlier,negate,zero,offset,mixed,text"  # for a build that is not about the gate
SEARCH = "--time-budget=1"
UNTIMED = ("--warmup-runs=0", "--timed-runs=1")  # for a build whose report need not time each batch size
_PYTHONPATH = os.environ.get("PYTHONPATH")

LINEAR = """
import torch
from layers import head

print("chatter from the model file")

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = head()

    def forward(self, x, gate):
        logits = self.head(x) * gate[:, None]
        return {"logits": logits, "best": logits.amax(-1)}

def get_model():
    torch.manual_seed(0)
    return Model()

def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    return [(torch.randn(n, 4, generator=rng), torch.rand(n, generator=rng)) for n in (2, 3, 20)]
"""

# No torch, so a whole build takes a few seconds.
DOUBLE = """
import numpy as np

def get_model(factor: float = 2.0):
    return lambda x: x * np.float32(factor)

def get_dataloader():
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, 3), dtype=np.float32) for n in (1, 2, 3)]
"""


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    model: Path | None = None

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def candidates(self):
        return {candidate["name"]: candidate for candidate in self.json["candidates"]}


def write(path, text):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def cli(*words, cwd=".", afresh=False):
    """The command, in a process of its own. `afresh` starts the installed program, as does a test's own PYTHONPATH."""
    words = list(map(str, words))
    if not afresh and os.environ.get("PYTHONPATH") == _PYTHONPATH:
        return Run(*forked.command(words, Path(cwd).absolute(), 1200))
    done = subprocess.run([BUILD_REPO, *words], capture_output=True, text=True, timeout=1200, cwd=cwd)
    return Run(done.returncode, done.stdout, done.stderr)


def build_cli(model, *words, **options):
    """Its budget is for timing each candidate once. Add SEARCH to have other configs tried too."""
    run = cli("--model", model, "--json", "--time-budget", "0.2", *words, **options)
    run.model = Path(model)
    return run


def network_folder(name="m", repository="model_repository"):
    """That of the promoted model or, if it has a guard, of the step that does its work."""
    return next(Path(repository).glob(f"{name}.*.network"), Path(repository, name))


@contextlib.contextmanager
def serve(*args, **options):
    """`repo_builder.serve`, without the seconds that Triton takes to unload at the end."""
    with repo_builder.serve(*args, **options) as server:
        yield server
        server.process.stop(at_once=True)
    server.log.unlink()


def inspect(text, **options):
    """Only the first stage, on a model file with this text."""
    path, settings = write("m.py", text), make_options({"name": "m", **options})
    folder = Path(f"build-{time.monotonic_ns()}").absolute()
    return forked.inspection(path, settings, folder), CaseStore.of(folder)


def import_file(path):
    spec = importlib.util.spec_from_file_location(f"imported_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(path).parent))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.pop(0)
    return module


def scaling_graph(path, factor, *, names=("x", "y"), batch="n", opset=17):
    """An ONNX file for y = x * factor, on rows of three."""
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, 3]) for name in names)
    weight = onnx.numpy_helper.from_array(np.array(factor, dtype=np.float32), "factor")
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Mul", [x.name, "factor"], [y.name])], "g", [x], [y], [weight]
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=11), path)
    return Path(path).absolute()


def seeds(count, *, quick=(), builds=()):
    """The seeds of a sweep. A few run in `make test` or `make test-builds`, and the rest in `make test-generated`."""
    marks = dict.fromkeys(range(count), pytest.mark.generated)
    marks.update(dict.fromkeys(builds, pytest.mark.builds))
    marks.update(dict.fromkeys(quick, ()))
    return [pytest.param(seed, marks=mark) for seed, mark in marks.items()]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value
