"""An early exit as most people write it: a `break` in a loop over layers, and no annotations."""

import torch
from torch import nn

EXPECT = "unbatched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.head = nn.Linear(8, 3)

    def forward(self, x, confidence=0.6):
        for layer in self.layers:
            x = x + layer(x)
            scores = self.head(x).softmax(-1)
            if scores.amax(-1).min() > confidence:
                break
        return scores


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [spread * torch.randn(n, 8, generator=rng) for n, spread in specs]


def get_dataloader():
    return _samples(1, [(2, 0.1), (3, 0.2), (2, 0.1)])


def get_holdout():
    return _samples(2, [(1, 10), (8, 1), (2, 30), (1, 2)])
