"""A model that no exporter takes whole, as compiled parts around its own code."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import UNPROBED, build_cli, cli, import_file, serve, write

import repo_builder
from repo_builder.runtime.parts import Part, taken_apart

DYNAMIC = """
import numpy as np, torch
from torch import nn

class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(64, 64), nn.Tanh())

    def forward(self, x):
        return self.inner(x) if np.all(x.numpy() < 1e9) else x

class Finder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 64)

    def forward(self, x, gain=1.0, mask=None):
        return {"found": self.layer(x) * gain, "mask": mask}

def get_model(seed: int = 0):
    torch.manual_seed(seed)
    finder, reader = Finder(), Reader()

    def service(x):
        found = finder(torch.from_numpy(x), gain=2.0)["found"]
        rows = np.flatnonzero(x[:, 0] > 0)
        found[rows] = reader(found[rows])
        return found.detach().numpy()

    return service

def get_dataloader():
    return [np.random.default_rng(n).normal(size=(n, 4)).astype("float32") for n in (1, 2, 3, 4, 8, 8)]
"""
QUICK = [UNPROBED, "--batch-sizes=1,2"]


def assert_right(url, path, seed=0):
    x = np.random.default_rng(9).normal(size=(30, 4)).astype("float32")
    with repo_builder.connect(url, "m") as served, torch.no_grad():
        np.testing.assert_allclose(served(x), import_file(path).get_model(seed)(x), atol=1e-5)


def test_the_largest_sound_parts_are_compiled_in_process_and_as_models():
    run = build_cli(path := write("m.py", DYNAMIC), *QUICK, "--backends=split")
    assert {name: c["reason"] for name, c in run.candidates.items()} == {"split-fp32": None, "split-bls-fp32": None}, (
        run.stderr
    )
    assert run.candidates["split-fp32"]["notes"] == ["Its compiled parts are finder, reader.inner."]
    with serve() as server:
        assert_right(server.grpc_url, path)


@pytest.mark.slow
def test_a_host_and_its_parts_are_one_release():
    path = write("m.py", DYNAMIC + "def get_parts(): return ['finder']")
    assert build_cli(path, *QUICK, "--only=split-bls-fp32").code == 0
    (first,) = json.loads(Path("model_repository/m/manifest.json").read_text())["steps"]
    assert cli("pack", "--output-path=m.zip").code == 0
    assert cli("manifests", "--kind=kubernetes", "--storage-uri=s3://b/r").stdout.count(f"--load-model={first}") == 1
    Path("empty").mkdir()
    with serve("empty") as server:
        assert cli("deploy", "--url", server.grpc_url).code == 0
        assert_right(server.grpc_url, path)
        assert server.client.statistics(first).inference_count >= 30
        assert build_cli(path, *QUICK, "--only=split-bls-fp32", "--seed=1").code == 0
        assert not Path("model_repository", first).exists()
        assert cli("deploy", "--url", server.grpc_url).code == 0
        assert_right(server.grpc_url, path, seed=1)
        assert cli("rollback", "--url", server.grpc_url).code == 0
        assert_right(server.grpc_url, path)
    assert cli("--package=m.zip", "--trust-code", "--output=other", "--time-budget=0.2").code == 0
    assert Path("other", first).is_dir()


@pytest.mark.slow
def test_a_split_is_tried_unasked_and_in_int8_under_a_stated_gate():
    run = build_cli(write("m.py", DYNAMIC), *QUICK, "--min-cosine=0.9")
    passed = {name for name, candidate in run.candidates.items() if candidate["status"] in ("passed", "promoted")}
    assert passed == {"python-fp32", "split-fp32", "split-bls-fp32", "split-dynamic-int8", "split-static-int8"}, (
        run.stderr
    )


@pytest.mark.slow
def test_where_no_part_compiles_the_result_says_why_for_each():
    text = DYNAMIC.replace("self.layer(x) * gain", "self.layer(torch.special.i0e(x)) * gain")
    run = build_cli(write("m.py", text + "def get_parts(): return ['finder', 'reader']"), *QUICK)
    reason = run.candidates["split-fp32"]["reason"]
    assert re.fullmatch(r"no part could be compiled\. finder: .+\. reader: .+\.", reason)


def test_a_part_that_is_not_in_the_model_is_named():
    run = build_cli(write("m.py", DYNAMIC + "def get_parts(): return ['writer']"), *QUICK, "--backends=split")
    assert (run.code, "gives writer, which is no module" in run.json["error"]) == (2, True)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("shapes", "keywords", "compiled"),
    [
        ([(9, 3), (9, 3)], {"alpha": 2}, True),
        ([(2, 5), (2, 5)], {"alpha": 2}, False),
        ([(2, 3), (2, 1)], {"alpha": 2}, False),
        ([(0, 3), (0, 3)], {"alpha": 2}, False),
        ([(2, 3), (2, 3)], {"alpha": 3}, False),
        ([(2, 3), (2, 3)], {}, False),
    ],
)
def test_a_call_outside_what_was_checked_runs_natively(shapes, keywords, compiled):
    module, x = torch.nn.Module(), torch.ones(2, 3)
    module.forward = torch.add
    part = Part(module, taken_apart(((x, x), {"alpha": 2}))[0], taken_apart(x)[0])
    part.inputs, part.batch, part.ties = dict.fromkeys("ab", ((1, 1), (4, 4))), 4, [[(0, 1), (1, 1)]]
    part.attach(lambda arrays: [-arrays[0]])
    given = list(map(torch.ones, shapes))
    torch.testing.assert_close(module(*given, **keywords), -given[0] if compiled else torch.add(*given, **keywords))


@pytest.mark.unit
def test_a_call_that_the_graph_refuses_gets_the_modules_own_answer_or_exception():
    def refuse(_):
        raise RuntimeError("refused: ids holds a negative index")

    module, ids = torch.nn.Embedding(3, 2), torch.tensor([1, 2])
    expected = module(ids)
    part = Part(module, taken_apart(((ids,), {}))[0], taken_apart(expected)[0])
    part.inputs = {"ids": ((1,), (4,))}
    part.attach(refuse)
    torch.testing.assert_close(module(ids), expected)
    with pytest.raises(IndexError):
        module(-ids)
