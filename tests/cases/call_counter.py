"""The model counts its calls in a buffer, and its answer drifts with the count."""

import torch
from torch import nn

EXPECT = "refused"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.head(x) + 0.01 * self.calls


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(n, 4, generator=rng) for n in specs]


def get_dataloader():
    return _samples(1, [2, 3, 2, 4])


def get_holdout():
    return _samples(2, [1, 2, 5, 8])
