"""Restated functions compile with TorchScript, and take the same paths as the originals."""

import inspect

import pytest
import torch
from helpers import import_file, write

from repo_builder.sources.torch import scriptable
from repo_builder.worker.user_code import recorded_calls

pytestmark = [pytest.mark.unit, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

HEAD = """
import torch

def shifted(x, by, pair):
    return x + by * pair[1] if x.sum() > 0 else pair[0]

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(4))
"""
FORWARDS = {
    "early_exit": """
    def forward(self, x):
        for depth, layer in enumerate(self.layers):
            x = x + layer(x)
            scores = x.softmax(-1)
            if scores.max() > 0.8:
                break
        else:
            scores = -scores
        return scores, depth
    """,
    "skipped_layers": """
    @torch.no_grad()
    def forward(self, x):
        for layer in self.layers:
            if x.mean() < 0:
                if x.max() > 3:
                    break
                x = x + 1
                continue
            change = layer(x)
            for _ in range(3):
                change = change / 2
                if change.max() < 0.2:
                    break
            x = x + change
        return x
    """,
    "plain_arguments": """
    def forward(self, x, *, steps=2, gain=0.5, mask=None, sizes=(1, 3)):
        for _ in range(steps):
            x = shifted(x, gain, (x.abs(), 2))
        return x.split(list(sizes), 1) if mask is None else [x * mask]
    """,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_what_torchscript_refuses_compiles_once_restated(name, tmp_path):
    torch.manual_seed(0)
    original, model = (import_file(write(f"{name}_{n}.py", HEAD + FORWARDS[name])).Model() for n in (0, 1))
    model.load_state_dict(original.state_dict())
    with pytest.raises(Exception, match=r"break or continue|else branches|keyword-only"):
        torch.jit.script(original)

    with recorded_calls() as calls:
        model(torch.ones(1, 4))
    before = model.forward, calls[0].code
    with scriptable.restated(calls, tmp_path):
        scripted = torch.jit.script(model)
    assert (model.forward, inspect.unwrap(model.forward).__code__) == before
    for spread in torch.linspace(0.1, 6, 60):
        x = spread * torch.randn(1, 4)
        with torch.no_grad():
            torch.testing.assert_close(scripted(x), original(x))
