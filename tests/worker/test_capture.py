"""Stock Triton has no repo_builder. The embedded one can import it, and so would hide a pickle that names it."""

import pickle
import subprocess
import sys
import types
from pathlib import Path

from helpers import scaling_graph, write

from repo_builder.worker import capture

DUMP = """
import functools, pathlib, torch
from repo_builder.runtime import model_files, stages
from repo_builder.runtime.structure import Fields
from repo_builder.worker import capture

@functools.cache
def table(): return 2

models = {
    "onnx": model_files.OnnxFunction(pathlib.Path("net.onnx")),
    "before": stages.Before(lambda x: {"y": x * table()}),
    "after": stages.After(lambda x: Fields(y=x * 2), None),
    "scripted": torch.jit.script(torch.nn.ReLU()),
    "parametrised": torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 1, bias=False)),
}
models["parametrised"].parametrizations.weight.original0.data.fill_(10)
models["parametrised"].parametrizations.weight.original1.data = torch.tensor([[3.0, 4.0]])
for name, model in models.items():
    capture.dump(model, pathlib.Path(f"{name}.pkl"))
"""
LOAD = """
import pickle, sys, numpy as np, torch
sys.modules["repo_builder"] = None
for name in ("onnx", "before", "after"):
    print(pickle.load(open(f"{name}.pkl", "rb"))(np.float32([[1, 2, 3]]))["y"].tolist())
print(torch.load("scripted.pkl", weights_only=False)(torch.tensor([-1, 1])).tolist())
print(torch.load("parametrised.pkl", weights_only=False)(torch.ones(2)).round().tolist())
"""


def test_every_kind_of_pickle_runs_without_the_package():
    scaling_graph("net.onnx", 2.0)
    subprocess.run([sys.executable, write("dump.py", DUMP)], check=True)
    Path("net.onnx").unlink()
    printed = subprocess.check_output([sys.executable, "-c", LOAD], text=True)
    assert printed == "[[2.0, 4.0, 6.0]]\n" * 3 + "[0, 1]\n[14.0]\n"


def test_a_function_that_has_an_attribute_named_like_one_of_torchs_modules_is_stored():
    scope = {"__name__": "nowhere"}
    exec("import torch\ndef count(model): return torch.tensor(model.classes)", scope)
    assert pickle.loads(capture.dumps(scope["count"]))(types.SimpleNamespace(classes=3)) == 3
