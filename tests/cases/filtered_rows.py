"""Rows below a confidence threshold are dropped, so a merged result cannot be split
back by request size. Only one example loses a row, and production may lose them all.
"""

import torch
from torch import nn

EXPECT = "unbatched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.refine = nn.Linear(4, 4)

    def forward(self, boxes, confidence):
        return self.refine(boxes)[confidence > 0.5]


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def _samples(seed, confidences):
    rng = torch.Generator().manual_seed(seed)
    return [(torch.randn(len(row), 4, generator=rng), torch.tensor(row)) for row in confidences]


def get_dataloader():
    return _samples(1, [[0.9, 0.8], [0.7, 0.95, 0.6], [0.85, 0.75], [0.9, 0.3, 0.8]])


def get_holdout():
    return _samples(2, [[0.2], [0.1, 0.9], [0.4, 0.3, 0.2], [0.9], [0.6, 0.4] * 4])
