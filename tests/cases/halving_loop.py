"""Each row is halved until it is small. The loop's length depends on the data, but rows stay independent."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        large = x.abs().amax(1, keepdim=True) > 4
        while bool(large.any()):
            x = torch.where(large, x / 2, x)
            large = x.abs().amax(1, keepdim=True) > 4
        return self.head(x)


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [scale * torch.randn(n, 4, generator=rng) for n, scale in specs]


def get_dataloader():
    return _samples(1, [(2, 1), (3, 1), (2, 1)])


def get_holdout():
    return _samples(2, [(1, 50), (2, 1), (5, 900), (8, 7)])
