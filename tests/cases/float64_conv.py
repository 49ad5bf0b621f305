"""A float64 convolution, which few runtimes implement, over readings with a large
common offset. Narrowing to float32 passes on the examples and erases the signal once
the offset grows.
"""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 2, 3, dtype=torch.float64)

    def forward(self, readings):
        return self.conv(readings - readings[:, :, :1])


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [offset + torch.randn(n, 1, 8, generator=rng, dtype=torch.float64) for n, offset in specs]


def get_dataloader():
    return _samples(1, [(2, 0.0), (3, 5.0), (2, 10.0), (4, 20.0)])


def get_holdout():
    return _samples(2, [(1, 1e9), (2, 10.0), (5, 1e7), (8, 1.7e9)])
