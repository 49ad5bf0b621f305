"""Only scripting can keep this branch, and TorchScript balks at both the dataclass and the dict of unlike values."""

from dataclasses import dataclass

import torch
from torch import nn

EXPECT = "unbatched"


@dataclass
class Request:
    features: torch.Tensor
    urgency: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.refine = nn.Linear(4, 4)

    def forward(self, request):
        x, steps = request.features, 0
        if request.urgency.mean() < 0.5:
            x, steps = self.refine(x), 1
        return {"features": x, "steps": steps, "range": [x.amin(1), x.amax(1)]}


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [Request(torch.randn(n, 4, generator=rng), torch.full((n,), urgency)) for n, urgency in specs]


def get_dataloader():
    return _samples(1, [(2, 0.1), (3, 0.3)])


def get_holdout():
    return _samples(2, [(1, 0.9), (8, 0.2), (4, 0.7)])
