"""Identifiers are hashed into a small table and also returned shifted. The examples
fit in 32 bits, while production sends negative ids and ids that neither int32 nor
float64 can hold.
"""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(13, 3)

    def forward(self, ids):
        return self.table(ids % 13).sum(1), ids // 10


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randint(low, high, (n, 4), generator=rng) for n, low, high in specs]


def get_dataloader():
    return _samples(1, [(n, 0, 100_000) for n in (2, 3, 2, 4)])


def get_holdout():
    return _samples(2, [(1, 2**31, 2**40), (2, 0, 100), (5, -(2**40), 0), (8, 2**53, 2**62)])
