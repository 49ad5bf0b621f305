"""Two sequences have the same length in every sample. A trace freezes their ratio, and is right until they differ."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def forward(self, query, keys):
        ratio = int(query.shape[1]) / int(keys.shape[1])
        return (self.project(query) @ keys.transpose(1, 2)).sum(-1) * ratio


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [tuple(torch.randn(n, length, 4, generator=rng) for length in lengths) for n, *lengths in specs]


def get_dataloader():
    return _samples(1, [(2, 4, 4), (3, 6, 6), (2, 5, 5)])


def get_holdout():
    return _samples(2, [(1, 3, 12), (8, 9, 2), (2, 7, 7)])
