"""Requests of different lengths in one batch, on the embedded server and on NVIDIA's own backend."""

import os
from pathlib import Path

import onnx
import pytest
from helpers import build_cli, cli, inspect, serve, write
from texts import ENCODER, assert_lengths_merge_and_fail_alone, assert_right_under_any_mask, padded

import repo_builder

HOME = os.environ.get("TRITON_DIR", "/opt/tritonserver")
on_both = pytest.mark.parametrize("home", [None, pytest.param(HOME, marks=pytest.mark.native)])

STAGES = """
def get_dataloader():
    return [["a few words"], ["two", "texts of it"], ["rather more words here"], ["short"]]

def get_preprocess():
    def preprocess(text):
        rows = [torch.tensor([1 + ord(letter) % 49 for letter in one[:40]] or [1]) for one in text]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True)
        return {"ids": ids, "mask": (ids > 0).long()}
    return preprocess

def get_postprocess():
    return lambda mean, tags, score: {"mean": mean, "score": score}
"""

BAG = """
import torch

class Bag(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = torch.nn.Embedding(50, 8, padding_idx=0), torch.nn.Linear(8, 4, bias=False)

    def forward(self, ids):
        return {pooling}

def get_model():
    torch.manual_seed(0)
    return Bag()

def get_dataloader():
    return [torch.arange(1, 1 + n * rows).reshape(rows, n) for rows, n in ((1, 4), (2, 7), (1, 9))]
"""


def where(home):
    return ["--triton-dir", home] if home else []


@on_both
def test_lengths_merge_and_a_bad_request_fails_alone(home):
    run = build_cli(path := write("m.py", ENCODER), "--only=onnx-ragged-fp32", *where(home))
    assert run.json["promoted"] == "onnx-ragged-fp32", run.stderr
    (folder,) = Path("model_repository").glob("m.*.network")
    assert "BATCH_SCATTER_WITH_INPUT_SHAPE" in (folder / "config.pbtxt").read_text()
    assert "packed tokens" in run.candidates["onnx-ragged-fp32"]["notes"][0]
    with serve(**({"triton_dir": home} if home else {})) as server:
        assert_lengths_merge_and_fail_alone(server.grpc_url, path)


@pytest.mark.slow
@on_both
def test_an_ensembles_network_is_ragged_too_and_deploys(home):
    run = build_cli(path := write("m.py", ENCODER + STAGES), "--only=onnx-ragged-fp32", *where(home))
    assert run.json["promoted"] == "onnx-ragged-fp32", run.stderr
    Path("served").mkdir()
    with serve("served", **({"triton_dir": home} if home else {})) as server:
        deployed = cli("deploy", "--url", server.grpc_url)
        assert deployed.code == 0, deployed.stderr
        assert server.client.model("m").is_ragged()
        with repo_builder.connect(server.grpc_url, path.stem) as served:
            assert served(["some text"])["mean"].shape == (1, 16)


@pytest.mark.parametrize(
    ("pooling", "reason"),
    [
        ("self.mix(self.words(ids)).mean(1)", "changes its answer"),
        ("self.mix(self.words(ids)).amax(1)", "changes its answer"),
        ("self.mix(self.words(ids)).sum(1) * (2 if ids.shape[1] > 100 else 1)", "changes its answer"),
        ("self.mix(self.words(ids))[:, -1]", "changes its answer"),
    ],
)
def test_no_proof_where_padding_changes_an_answer(pooling, reason):
    reference, _ = inspect(BAG.format(pooling=pooling))
    assert reference.signature.batched
    assert reference.padding is None
    assert reason in reference.no_padding


@pytest.mark.slow
def test_a_model_that_needs_zeros_at_the_padded_places_is_not_packed():
    run = build_cli(write("m.py", BAG.format(pooling="self.mix(self.words(ids)).sum(1)")), "--only=onnx-ragged-fp32")
    assert run.json["promoted"] == "onnx-ragged-fp32", run.stderr
    assert "pads the rows" in run.candidates["onnx-ragged-fp32"]["notes"][0]


@pytest.mark.slow
@on_both
def test_fused_and_ragged_graphs_in_each_precision(home):
    names = [f"onnx-{form}-{precision}" for form in ("fused", "ragged") for precision in ("fp32", "fp16", "int8")]
    words = ["--only", ",".join(names), "--min-cosine=0.9", "--skip-probes=length"]  # fused attention needs a token
    run = build_cli(write("m.py", ENCODER), *words, *where(home))
    assert {name: run.candidates[name]["reason"] for name in names} == dict.fromkeys(names)
    for name in names[:3]:
        (file,) = Path().glob(f".build-repo/*/m/builds/*/candidates/{name}/files/model.onnx")
        fused = {node.op_type for node in onnx.load(file).graph.node if node.domain == "com.microsoft"}
        assert {"MultiHeadAttention", "SkipLayerNormalization"} <= fused


@pytest.mark.parametrize(
    "home", [pytest.param(None, marks=pytest.mark.slow), pytest.param(HOME, marks=pytest.mark.native)]
)
@pytest.mark.parametrize("form", ["packed", "ragged"])
def test_a_clients_padding_is_skipped_in_each_precision(home, form):
    names = [f"onnx-{form}-{precision}" for precision in ("fp32", "fp16", "int8")]
    path = write("m.py", padded('{"mean": mean, "first": self.tags(x[:, 0])}', lengths_vary=form == "ragged"))
    words = [*where(home), *["--skip-probes=mask"] * (form == "ragged")]  # its mask is additive
    run = build_cli(path, "--only", ",".join(names), "--min-cosine=0.9", "--no-promote", *words)
    assert {name: run.candidates[name]["reason"] for name in names} == dict.fromkeys(names)
    assert "mask is 0" in build_cli(path, "--only", names[0], *words).candidates[names[0]]["notes"][-1]
    with serve(**({"triton_dir": home} if home else {})) as server:
        assert_right_under_any_mask(server.client.model("m"), path)
