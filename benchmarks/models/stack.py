"""A stack of square layers, of any size."""

import torch


def get_model(width: int = 256, layers: int = 4):
    torch.manual_seed(0)
    return torch.nn.Sequential(
        *(part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.ReLU()))
    )


def get_dataloader(width: int = 256, samples: int = 8):
    rng = torch.Generator().manual_seed(1)
    return [torch.randn(2, width, generator=rng) for _ in range(samples)]
