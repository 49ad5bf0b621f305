"""Missing readings, which no sample has, are filled with the batch's mean."""

import torch
from torch import nn

EXPECT = "unbatched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(torch.where(x.isnan(), x.nan_to_num().mean(), x))


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(n, 4, generator=rng).index_fill(1, torch.tensor([1]), value) for n, value in specs]


def get_dataloader():
    return _samples(1, [(2, 0.5), (3, 0.1)])


def get_holdout():
    return _samples(2, [(1, torch.nan), (3, 9), (2, torch.nan)])
