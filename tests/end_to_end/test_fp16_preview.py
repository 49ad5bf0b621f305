"""What a default build for a GPU says of fp16. It runs here on the CPU, where fp16 is as right and only no faster."""

import re
from pathlib import Path

import pytest
from helpers import build_cli
from models import mlp

import repo_builder
from repo_builder.commands import fp16_preview
from repo_builder.domain import Trial


def test_the_advised_flag_accepts_fp16_and_until_then_nothing_of_it_is_kept(monkeypatch):
    monkeypatch.setattr(fp16_preview, "DEVICES", ("cpu",))
    monkeypatch.setattr(Trial, "gain_over", lambda *_: 3.14)
    model = mlp()
    result = repo_builder.build(model, name="m", backends="onnx", time_budget=1)
    (note,) = [note for note in result.notes if "--min-cosine" in note]
    flags = r"--min-cosine (0\.9\d+) --skip-probes scale,outlier[a-z,]*"  # its inputs are floats
    advice = re.match(rf"fp16 would serve 3\.1x, at cosine (0\.9\d+): pass ({flags})\. That leaves", note)
    assert advice, note
    assert float(advice[1]) >= float(advice[3])
    assert {candidate.precision for candidate in result.candidates} == {"fp32"}
    assert result.promoted.endswith("-fp32")
    assert not list(Path().rglob("*fp16*"))

    accepted = build_cli(model, "--backends", "onnx", "--precisions", "fp16", *advice[2].split())
    assert accepted.json["promoted"] == "onnx-fp16"


@pytest.mark.unit
@pytest.mark.parametrize(
    ("score", "reached", "limit"),
    [("cosine", 0.99999, 0.999), ("cosine", 0.9992, 0.99), ("cosine", 0.99, 0.99), ("top1", 0.98, 0.95)],
)
def test_the_advised_limit_leaves_a_margin(score, reached, limit):
    assert fp16_preview._advised_limit(score, reached) == limit
