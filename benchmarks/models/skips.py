"""A residual network for 32 by 32 images, in which a gate lets each row skip each block. Its weights are random."""

import numpy as np
import torch
from torch import nn

WIDTH, DEPTH = 32, 8


def convolution(inputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, WIDTH, 3, stride, 1, bias=False), nn.BatchNorm2d(WIDTH), nn.ReLU())


class Skips(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = convolution(3), nn.Linear(WIDTH, 10)
        self.blocks = nn.ModuleList(nn.Sequential(convolution(WIDTH), convolution(WIDTH)) for _ in range(DEPTH))
        self.gates = np.random.default_rng(0).normal(size=(DEPTH, WIDTH)).astype(np.float32)

    def forward(self, image):
        x = self.stem(image)
        for block, gate in zip(self.blocks, self.gates, strict=True):
            pooled = x.mean((2, 3)).numpy()
            if len(rows := np.flatnonzero(pooled @ gate > -0.5 * np.linalg.norm(pooled, axis=1))):
                x[rows] += block(x[rows])
        return self.head(x.mean((2, 3)))


def get_model():
    torch.manual_seed(0)
    return Skips()


def get_dataloader():
    torch.manual_seed(1)
    return [torch.randn(2, 3, 32, 32) / 2 + torch.randn(2, 3, 1, 1) for _ in range(12)]
