"""Any number of tensors by position, and more by keyword; the result is a named tuple."""

from typing import NamedTuple

import torch
from torch import nn

EXPECT = "batched"


class Parts(NamedTuple):
    total: torch.Tensor
    positive: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, *parts, **named):
        total = self.head(parts[0] - 2 * parts[1] + sum(named.values()))
        return Parts(total, total > 0)


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [(torch.randn(n, 4, generator=rng), torch.randn(4, n, generator=rng).T) for n in specs]


def get_dataloader():
    return _samples(1, [2, 3, 2, 4])


def get_holdout():
    return _samples(2, [1, 2, 5, 8])
