from pathlib import Path

import pytest
import torch
from helpers import UNPROBED, build_cli, cli, import_file, serve, write
from judging import assert_same, call

import repo_builder
from repo_builder.backends import BACKENDS
from repo_builder.domain import ServerInfo

# ONNX has no such operator.
MODEL = """
import torch

class Model(torch.nn.Module):
    def forward(self, signal, gain):
        return {"peak": torch.special.i0e(signal) * gain[:, None], "total": signal.sum(-1)}

def get_model():
    return Model()

def get_dataloader():
    rng = torch.Generator().manual_seed(0)
    return [(torch.randn(n, 4, generator=rng), torch.rand(n, generator=rng)) for n in (2, 3)]
"""


@pytest.mark.slow
def test_it_is_tried_when_no_onnx_graph_passes():
    run = build_cli(write("m.py", MODEL))
    assert run.candidates["onnx-fp32"]["status"] == "failed"
    assert run.candidates["aoti-fp32"]["status"] in ("passed", "promoted"), run.stderr


@pytest.mark.slow
def test_it_keeps_the_names_and_stays_with_its_hardware():
    run = build_cli(path := write("m.py", MODEL), "--backends=torch_aoti", UNPROBED)
    assert run.json["promoted"] == "aoti-fp32", run.stderr
    (step,) = Path("model_repository").glob("m.*.package")
    assert 'platform: "torch_aoti"' in (step / "config.pbtxt").read_text()
    native, sample = import_file(path).get_model(), {"signal": torch.randn(1, 4), "gain": torch.rand(1)}
    Path("served").mkdir()
    with serve("served") as server:
        assert cli("deploy", "--url", server.grpc_url).code == 0
        with repo_builder.connect(server.grpc_url, "m") as served:
            assert_same(call(served, sample), call(native, sample), 1e-5)
    assert "no artifact that another machine can use" in cli("pack", "--output-path", "m.zip").stderr
    assert "nodes with such a CPU" in cli("manifests", "--kind=kserve", "--storage-uri", "s3://models/m").stdout


@pytest.mark.unit
@pytest.mark.parametrize(
    ("version", "has_it"), [("2.51.0", False), ("2.69.0", False), ("2.70.0", True), ("2.101.0dev", True)]
)
def test_it_needs_a_server_that_batches_it(version, has_it):
    assert (BACKENDS["aoti"].limits.obstacle(ServerInfo("local", version, 1)) is None) == has_it
