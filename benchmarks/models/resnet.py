"""ResNet-50 with random weights, on pictures of 224 by 224. `small` is for a CPU."""

import torch
from transformers import ResNetConfig, ResNetForImageClassification

SMALL = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}


def _pictures(number, small, seed):
    side = 32 if small else 224
    return torch.randn(number, 3, side, side, generator=torch.Generator().manual_seed(seed))


def get_model(small: bool = False):
    torch.manual_seed(0)
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **(SMALL if small else {})))
    # Untrained batch norms scale nothing, so values would grow with each block until fp16 overflowed.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(_pictures(4, small, seed=2))
    return model.eval()


def get_dataloader(small: bool = False):
    return [{"pixel_values": picture[None]} for picture in _pictures(8, small, seed=1)]
