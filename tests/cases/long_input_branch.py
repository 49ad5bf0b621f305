"""Sequences far longer than any sample are subsampled. The threshold is in the code, and nowhere in the data."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        if x.shape[1] > 100:
            x = x[:, ::2]
        return self.head(x).mean(1)


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(n, length, 4, generator=rng) for n, length in specs]


def get_dataloader():
    return _samples(1, [(2, 5), (3, 9), (2, 7)])


def get_holdout():
    return _samples(2, [(1, 3), (2, 101), (5, 300)])
