"""Image classification: microsoft/resnet-50 as it comes, with no wrapper."""

import torch
from transformers import AutoModelForImageClassification


def get_model():
    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def get_dataloader(images: int = 16):
    """Synthetic pictures with detail at several scales, normalised like ImageNet's. Use your own for a real build."""
    rng = torch.Generator().manual_seed(0)
    for _ in range(images):
        layers = [torch.randn(1, 3, size, size, generator=rng) / size**0.3 for size in (3, 7, 28, 112)]
        yield {"pixel_values": sum(torch.nn.functional.interpolate(x, 224, mode="bilinear") for x in layers)}
