"""JPEG bytes in, boxes in the original's pixels out. `size` goes from the preprocess function around the network.

This checkpoint needs `pip install timm`.
"""

import io
from pathlib import Path

import numpy as np
from photos import DEVIATION, MEAN, synthetic_jpeg
from PIL import Image
from transformers import AutoConfig, AutoModelForObjectDetection

CHECKPOINT = "facebook/detr-resnet-50"
SIDE = 320


def get_model():
    return AutoModelForObjectDetection.from_pretrained(CHECKPOINT)


def get_dataloader(folder: str = ""):
    """The JPEG files in --folder, or else a few synthetic pictures."""
    files = []
    if folder:
        files = [path.read_bytes() for path in sorted(Path(folder).glob("*.jp*g"))]
    if not files:
        files = [synthetic_jpeg(seed) for seed in range(5)]
    return [files[:2], *([file] for file in files[2:])]


def get_preprocess():
    def preprocess(jpeg):
        pictures = [Image.open(io.BytesIO(content)).convert("RGB") for content in jpeg]
        pixels = np.stack([np.asarray(picture.resize((SIDE, SIDE)), np.float32) for picture in pictures])
        size = np.array([picture.size for picture in pictures], np.float32)
        return {"pixel_values": ((pixels / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2), "size": size}

    return preprocess


def get_postprocess():
    labels = AutoConfig.from_pretrained(CHECKPOINT).id2label

    def objects(logits, boxes, size):
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        scores = (odds / odds.sum(-1, keepdims=True))[:, :-1]  # the last class is "nothing"
        corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]) * np.tile(size, 2)
        return [
            {"label": labels[by_class.argmax()], "score": by_class.max(), "box": box}
            for by_class, box in zip(scores, corners, strict=True)
            if by_class.max() > 0.5
        ]

    return lambda logits, pred_boxes, size: list(map(objects, logits, pred_boxes, size))
