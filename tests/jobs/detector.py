"""A tiny detector: JPEG bytes in, a varying number of boxes in the original's pixels out."""

import io

import numpy as np
import torch
from PIL import Image


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten(), torch.nn.Linear(64, 50))

    def forward(self, pixels):
        y = self.net(pixels).reshape(-1, 10, 5).sigmoid()
        return {"boxes": y[..., :4], "scores": y[..., 4]}


def get_model():
    torch.manual_seed(0)
    return Detector()


def jpeg(seed, w, h):
    out = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (4, 4, 3), dtype="uint8")).resize((w, h)).save(
        out, "JPEG"
    )
    return out.getvalue()


def get_dataloader():
    return [[jpeg(0, 64, 48)], [jpeg(1, 100, 80), jpeg(2, 50, 90)], [jpeg(3, 70, 70)]]


def get_preprocess():
    def decode(image):
        images = [Image.open(io.BytesIO(b)).convert("RGB") for b in image]
        pixels = np.stack([np.asarray(i.resize((32, 32)), "float32").transpose(2, 0, 1) / 255 for i in images])
        return {"pixels": pixels, "size": np.array([i.size * 2 for i in images], "float32")}

    return decode


def get_postprocess():
    return lambda boxes, scores, size: [
        {"boxes": (b * wh)[s > 0.5], "scores": s[s > 0.5]} for b, s, wh in zip(boxes, scores, size, strict=False)
    ]
