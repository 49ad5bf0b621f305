"""Where the native model refuses, so does what is served, and `check` says if it does not."""

import numpy as np
import pytest
from helpers import DOUBLE, UNPROBED, UNTIMED, build_cli, cli, serve, write

import repo_builder

PRICES = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shops, self.head = torch.nn.Embedding(50, 4), torch.nn.Linear(4, 2)

    def forward(self, shop, prices):
        assert not ((prices - 71.3).abs() < 1e-3).any(), "that price is reserved"
        return self.head(self.shops(shop)).sum(1) + prices.argmax(1)

def get_model():
    torch.manual_seed(0)
    return Model()

def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    return [(torch.randint(50, (n,), generator=rng), torch.rand(n, 4, generator=rng)) for n in (2, 3)]
"""


@pytest.mark.builds
def test_a_served_graph_refuses_what_the_model_does():
    run = build_cli(write("m.py", PRICES), "--only=onnx-legacy-fp32", UNPROBED, *UNTIMED)
    assert run.json["promoted"] == "onnx-legacy-fp32", run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        for shop, price, words in ((-1, 1, "shop"), (3, 71.3, "that price is reserved"), (3, np.nan, "holds NaN")):
            with pytest.raises(repo_builder.RepoBuilderError, match=f"refused: .*{words}"):
                served(shop=np.array([shop]), prices=np.array([[1, price, 1, 1]], np.float32))
        assert len(served(shop=np.array([3]), prices=np.ones((1, 4), np.float32))) == 1


def test_check_fails_a_server_that_answers_what_the_model_refuses():
    assert build_cli(write("m.py", DOUBLE), UNPROBED, *UNTIMED).code == 0
    strict = DOUBLE.replace("lambda x: x *", "lambda x: np.asarray_chkfinite(x) *")
    with serve() as server:
        run = cli("check", "--model", write("strict.py", strict), "--name=m", "--url", server.grpc_url)
    assert run.code == 1
    assert "it answers what the native model refuses with ValueError" in run.stdout + run.stderr
