"""Python numbers as arguments, one of them left to its default in some calls, and a None."""

import torch
from torch import nn

EXPECT = "unbatched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, k: int, scale: float = 2.0, flip: bool = False, bias: torch.Tensor | None = None):
        scores = self.head(x) * scale
        if bias is not None:
            scores = scores + bias
        return (-scores if flip else scores).topk(k).values


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [{"x": torch.randn(n, 4, generator=rng), "k": k, **rest} for n, k, rest in specs]


def get_dataloader():
    return _samples(1, [(2, 2, {"scale": 1.5, "flip": False, "bias": None}), (3, 2, {}), (2, 2, {"scale": 1})])


def get_holdout():
    return _samples(2, [(1, 1, {}), (5, 3, {"flip": True}), (8, 2, {"scale": 0.1})])
