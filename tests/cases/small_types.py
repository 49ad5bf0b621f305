"""Bytes, booleans and half precision, in and out, on images whose height and width differ only in production."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3, padding=1)

    def forward(self, image, gain, keep):
        level = self.conv(image.float() / 255).mean((2, 3)) * keep[:, None]
        return level, (gain * 2).half(), image.amax((1, 2, 3)), (image[:, 0, 0] // 2).to(torch.int8), ~keep


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randint(0, 256, (n, 1, h, w), generator=rng, dtype=torch.uint8),
            torch.randn(n, 2, generator=rng).half(),
            torch.rand(n, generator=rng) > 0.3,
        )
        for n, h, w in specs
    ]


def get_dataloader():
    return _samples(1, [(2, 4, 4), (3, 6, 6), (2, 8, 8)])


def get_holdout():
    return _samples(2, [(1, 3, 9), (5, 12, 5), (8, 16, 16)])
