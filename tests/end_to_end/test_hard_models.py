"""Build each hard model, serve what is promoted, and send it what production would."""

from pathlib import Path

import pytest
import torch
from helpers import ROOT, UNTIMED, build_cli, import_file
from judging import CASES, NO_GRAPH, assert_served_rightly

#: Candidates that must pass (None), or fail with these words.
VERDICTS = {
    "bf16_weights": {"onnx-legacy-fp32": None, "torchscript-fp32": None},
    "block_multiple": {"onnx-fp32": "of size 64", "torchscript-fp32": None},
    "caught_raise": {"torchscript-trace-fp32": "caught_raise.py:"},
    "cold_start": {"onnx-fp32": "size 0", "torchscript-fp32": None},
    "early_break": {"onnx-script-fp32": None, "torchscript-fp32": None, "torchscript-trace-fp32": "early_break.py:"},
    "equal_lengths": {"onnx-script-fp32": None, "onnx-legacy-fp32": "only axis 1 of query"},
    "long_input_branch": {"torchscript-trace-fp32": "size 101", "onnx-fp32": "size 101", "torchscript-fp32": None},
    "ordinary_classifier": {"onnx-legacy-fp32": None, "torchscript-trace-fp32": None},
    "sentinel_value": {"onnx-legacy-fp32": "sentinel_value.py:", "onnx-script-fp32": None},
    "squeezed_output": {"onnx-legacy-fp32": None, "torchscript-fp32": None},
    "structured_branch": {"torchscript-fp32": None},
    "unused_input": {"onnx-legacy-fp32": None},
}
#: Each builds every candidate, so CI has time for only a few. The rest are slow.
TIERS = {
    "call_counter": (),
    "long_input_branch": (),
    "cold_start": pytest.mark.builds,
    "coupled_batchnorm": pytest.mark.builds,
    "early_break": pytest.mark.builds,
}


def judge(path, expect, holdout, tolerance=2e-3):
    run = build_cli(path, *UNTIMED)
    if expect == "refused":
        assert run.code == 1
        assert "disagrees with itself" in run.json["error"]
        assert not Path("model_repository").exists()
        return run
    assert run.code == 0, run.stderr
    assert (run.json["max_batch_size"] > 0) == (expect != "unbatched"), run.json["batching"]
    whole = [c for c in run.json["candidates"] if c["backend"] not in ("python", "split")]
    compiled = [c for c in whole if c["status"] in ("passed", "promoted")]
    assert bool(compiled) == (path.stem not in NO_GRAPH)

    assert_served_rightly(path, holdout, tolerance)
    return run


@pytest.mark.parametrize("name", [pytest.param(name, marks=TIERS.get(name, pytest.mark.slow)) for name in CASES])
def test_hard_model(name):
    path = ROOT / "tests/cases" / f"{name}.py"
    case = import_file(path)
    run = judge(path, case.EXPECT, case.get_holdout(), getattr(case, "TOLERANCE", 2e-3))
    for candidate, words in VERDICTS.get(name, {}).items():
        reason = run.candidates[candidate]["reason"]
        assert reason is None if words is None else words in reason


@pytest.mark.slow
def test_the_early_exit_example_compiles_to_onnx_with_its_branches():
    holdout = [spread * torch.randn(rows, 64) for rows, spread in ((1, 0.1), (8, 50), (3, 3), (5, 1))]
    run = judge(ROOT / "examples/early_exit.py", "batched", holdout)
    assert run.candidates["onnx-script-fp32"]["reason"] is None
    assert "froze a decision" in run.candidates["torchscript-trace-fp32"]["reason"]
