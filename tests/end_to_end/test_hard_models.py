"""Build each hard model, serve what is promoted, and send it what production would."""

import copy
import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, build_cli, import_file, serve

import repo_builder

CASES = sorted(path.stem for path in (ROOT / "tests/cases").glob("*.py"))
NO_GRAPH = {"numpy_two_inputs", "caught_raise", "image_list", "optional_input"}
#: Candidates that must pass (None), or fail with these words.
VERDICTS = {
    "bf16_weights": {"onnx-legacy-fp32": None, "torchscript-fp32": None},
    "block_multiple": {"onnx-fp32": "size 64", "torchscript-fp32": None},
    "caught_raise": {"torchscript-trace-fp32": "caught_raise.py:"},
    "cold_start": {"onnx-fp32": "size 0", "torchscript-fp32": None},
    "early_break": {"onnx-script-fp32": None, "torchscript-fp32": None, "torchscript-trace-fp32": "early_break.py:"},
    "equal_lengths": {"onnx-fp32": None, "onnx-legacy-fp32": "only axis 1 of query"},
    "long_input_branch": {"torchscript-trace-fp32": "size 101", "onnx-fp32": "size 101", "torchscript-fp32": None},
    "ordinary_classifier": {"onnx-legacy-fp32": None, "torchscript-trace-fp32": None},
    "sentinel_value": {"onnx-legacy-fp32": "sentinel_value.py:", "onnx-script-fp32": None},
    "squeezed_output": {"onnx-legacy-fp32": None, "torchscript-fp32": None},
    "structured_branch": {"torchscript-fp32": None},
    "unused_input": {"onnx-legacy-fp32": None},
}
EVERY_RUN = ("call_counter", "image_list", "long_input_branch", "squeezed_output")


def call(model, sample):
    sample = copy.deepcopy(sample)
    with torch.no_grad():
        return (
            model(**sample)
            if isinstance(sample, Mapping)
            else model(*sample)
            if isinstance(sample, tuple)
            else model(sample)
        )


def assert_same(got, want, tolerance):
    if dataclasses.is_dataclass(want):
        want = vars(want)
    if isinstance(want, Mapping):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, list | tuple):
        assert isinstance(got, list) == isinstance(want, list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    elif want is None:
        assert got is None
    else:
        assert type(got) is type(want)
        got, want = np.asarray(got), np.asarray(want.float() if getattr(want, "dtype", 0) is torch.bfloat16 else want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def judge(path, expect, holdout, tolerance=2e-3):
    run = build_cli(path)
    if expect == "refused":
        assert run.code == 1
        assert "disagrees with itself" in run.json["error"]
        assert not Path("model_repository").exists()
        return run
    assert run.code == 0, run.stderr
    assert (run.json["max_batch_size"] > 0) == (expect != "unbatched"), run.json["batching"]
    compiled = [c for c in run.json["candidates"] if c["backend"] != "python" and c["status"] in ("passed", "promoted")]
    assert bool(compiled) == (path.stem not in NO_GRAPH)

    native = import_file(path).get_model()
    if isinstance(native, torch.nn.Module):
        native.eval()
    with (
        serve() as server,
        repo_builder.connect(server.grpc_url, path.stem) as served,
        ThreadPoolExecutor(8) as pool,
    ):
        for sample, answer in zip(holdout * 8, pool.map(lambda sample: call(served, sample), holdout * 8), strict=True):
            assert_same(answer, call(native, sample), tolerance)
    return run


@pytest.mark.parametrize(
    "name", [name if name in EVERY_RUN else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_hard_model(name):
    path = ROOT / "tests/cases" / f"{name}.py"
    case = import_file(path)
    run = judge(path, case.EXPECT, case.get_holdout(), getattr(case, "TOLERANCE", 2e-3))
    for candidate, words in VERDICTS.get(name, {}).items():
        reason = run.candidates[candidate]["reason"]
        assert reason is None if words is None else words in reason


def test_the_early_exit_example_compiles_to_onnx_with_its_branches():
    holdout = [spread * torch.randn(rows, 64) for rows, spread in ((1, 0.1), (8, 50), (3, 3), (5, 1))]
    run = judge(ROOT / "examples/early_exit.py", "batched", holdout)
    assert run.candidates["onnx-script-fp32"]["reason"] is None
    assert "froze a decision" in run.candidates["torchscript-trace-fp32"]["reason"]
