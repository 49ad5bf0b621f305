"""Triton folders as people write them, in the repository `old`."""

from pathlib import Path

import numpy as np
import onnx
from helpers import UNPROBED, build_cli, scaling_graph, write

from repo_builder.system import files
from repo_builder.triton import config

X = np.random.default_rng(0).standard_normal((2, 3), np.float32)


def tensors(dims, names=("x", "y"), more=""):
    given, returned = (f'name: "{name}" data_type: TYPE_FP32 dims: {dims}' for name in names)
    return f"input [ {{ {given} }} ]\noutput [ {{ {returned} {more} }} ]\n"


def graph(name, text=None, version=1, factor=2, **options):
    Path(f"old/{name}/{version}").mkdir(parents=True)
    model = onnx.load(path := scaling_graph(f"old/{name}/{version}/model.onnx", factor, **options))
    model.ir_version = 8
    onnx.save(model, path)
    if text:
        write(f"old/{name}/config.pbtxt", text)


def adopt(name, *words):
    before = files.hashes(Path("old"))
    run = build_cli(f"old/{name}", UNPROBED, *words)
    assert run.json["promoted"], run.stderr
    assert files.hashes(Path("old")) == before
    return run, config.read(Path("model_repository", name))
