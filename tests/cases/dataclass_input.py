"""The argument is a dataclass, and one output is a table that has no batch axis but is often as long as one."""

from dataclasses import dataclass

import torch
from torch import nn

EXPECT = "unbatched"


@dataclass
class Request:
    features: torch.Tensor
    weights: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, request: Request):
        return {"scores": self.head(request.features) * request.weights, "prior": self.head.bias[:2] * 1}


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [Request(torch.randn(n, 4, generator=rng), torch.rand(n, 1, generator=rng)) for n in specs]


def get_dataloader():
    return _samples(1, [2, 2, 2])


def get_holdout():
    return _samples(2, [1, 2, 5, 8])
