"""A sensor reports -7777 when it is offline. No probe would hit that value, so only reading the trace can tell."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        assert x.dim() == 2
        if (x == -7777).any():
            x = x.masked_fill(x == -7777, 0.0)
        return self.head(x)


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(n, 4, generator=rng).index_fill(1, torch.tensor([2]), value) for n, value in specs]


def get_dataloader():
    return _samples(1, [(2, 0.5), (3, 0.1), (2, -0.3)])


def get_holdout():
    return _samples(2, [(1, -7777), (2, 1), (5, -7777)])
