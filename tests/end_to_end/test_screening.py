"""A costly model's build: what it leaves out, and that whatever it promotes or offers has had the whole gate."""

from pathlib import Path

import numpy as np
import pytest
from helpers import UNTIMED, build_cli, cli, inspect, serve, write

from repo_builder.conversion.plan import HELD_BACK
from repo_builder.workspace import Workspace

#: It has 4 MiB of weights. Its Python is slow, which no export is. With `clips`, its ONNX graphs are wrong for values
#: that no sample has. With `wavers`, so is its native code once it has been pickled, as it is for the server.
NET = """
import time
import torch

class Net(torch.nn.Module):
    def __init__(self, clips, wavers):
        super().__init__()
        self.register_buffer("table", torch.ones(1 << 20))
        self.clips, self.wavers, self.limit = clips, wavers, float("inf")

    def __setstate__(self, state):
        super().__setstate__(state | {"limit": 50.0 if state["wavers"] else state["limit"]})

    def forward(self, x):
        time.sleep(0.02)
        limit = 50.0 if self.clips and torch.onnx.is_in_onnx_export() else self.limit
        return x.clamp(-limit, limit) * 2 * self.table[:4]

def get_model(clips: bool = False, wavers: bool = False):
    return Net(clips, wavers)

def get_dataloader():
    torch.manual_seed(1)
    return [torch.randn(1, 4) for _ in range(12)]
"""


def build(*words):
    return build_cli(write("m.py", NET), *UNTIMED, *words)


def served_cases(name):
    (candidate,) = [c for c in Workspace(Path("model_repository"), "m").last_build().candidates if c.name == name]
    return candidate.checks[-1].cases


@pytest.mark.builds
def test_only_the_leader_has_the_whole_gate_until_a_loser_is_offered():
    run = build("--wavers")
    candidates = run.candidates
    assert (run.json["promoted"], candidates["onnx-legacy-fp32"]["screened"]) == ("onnx-legacy-fp32", False)
    assert (candidates["python-fp32"]["status"], candidates["python-fp32"]["screened"]) == ("passed", True)
    assert {candidates[name]["reason"] for name in ("onnx-fp32", "torchscript-trace-fp32")} == {HELD_BACK}
    assert served_cases("python-fp32") == 8 < 12 < served_cases("onnx-legacy-fp32")
    assert "| python-fp32 | screened |" in Path(run.json["report"]).with_suffix(".md").read_text()

    packed = cli("pack", "--output-path=m.zip", "--json")
    assert packed.json["candidates"] == ["onnx-legacy-fp32"], packed.stderr


@pytest.mark.slow
def test_compare_leaves_out_a_loser_that_fails_the_rest_of_its_gate():
    build("--wavers")
    compared = cli("compare", "--concurrency=1", "--json")
    assert {point["candidate"] for point in compared.json["points"]} == {"onnx-legacy-fp32"}, compared.stderr


@pytest.mark.slow
def test_a_leader_that_is_right_only_on_the_samples_makes_way_for_what_was_left_out():
    run = build("--clips")
    assert run.json["promoted"].startswith("torchscript"), run.stderr
    assert run.candidates["onnx-legacy-fp32"]["status"] == "failed"
    assert "probe" in run.candidates["onnx-legacy-fp32"]["reason"]
    with serve() as server:
        (answer,) = server.client.model("m")({"x": np.full((1, 4), 1000, np.float32)}).values()
    assert answer.tolist() == [[2000] * 4]


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--thorough", "--only=python-fp32,onnx-fp32"])
def test_these_flags_give_every_candidate_the_whole_gate(flag):
    candidates = build("--wavers", flag).candidates
    assert (candidates["python-fp32"]["status"], bool(candidates["onnx-fp32"]["throughput"])) == ("failed", True)
    assert not any(candidate["screened"] for candidate in candidates.values())


@pytest.mark.builds
def test_a_slow_call_gets_fewer_probes_and_so_merges_fewer_rows():
    text = """
    import time
    import numpy as np

    def get_model():
        return lambda x: time.sleep({delay}) or np.where(x == -999, 0, x * 2)

    def get_dataloader():
        return [np.ones((1, 3), np.float32) * number for number in (1, 2)]
    """
    quick, slow = (inspect(text.format(delay=delay))[0] for delay in (0, 0.045))
    assert len(slow.cases) < len(quick.cases) / 2
    assert (quick.signature.batch_limit, slow.signature.batch_limit) == (16, 8)
    assert any("-999" in case.title for case in slow.cases)
