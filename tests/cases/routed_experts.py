"""Each row goes to one expert, and an expert that gets no row is skipped. Rows stay independent."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        choice, result = self.router(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = choice == number
            if chosen.any():
                result[chosen] = expert(x[chosen])
        return result


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(n, 8, generator=rng) for n in specs]


def get_dataloader():
    return _samples(1, [2, 3, 2])


def get_holdout():
    return _samples(2, [1, 8, 1, 5])
