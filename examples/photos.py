"""JPEG bytes in, the top five labels out: microsoft/resnet-50 with its decoding and its labels, as one ensemble."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageClassification

CHECKPOINT = "microsoft/resnet-50"
MEAN = np.float32([0.485, 0.456, 0.406])
DEVIATION = np.float32([0.229, 0.224, 0.225])


def get_model():
    return AutoModelForImageClassification.from_pretrained(CHECKPOINT)


def get_dataloader(folder: str = ""):
    """The JPEG files in --folder, or else a few synthetic pictures."""
    if folder:
        return [[path.read_bytes()] for path in sorted(Path(folder).glob("*.jp*g"))]
    return [[synthetic_jpeg(seed)] for seed in range(8)]


def synthetic_jpeg(seed):
    blots = np.random.default_rng(seed).integers(0, 256, (4 + 3 * seed, 5 + 4 * seed, 3), dtype=np.uint8)
    picture = Image.fromarray(blots).resize((320 + 20 * seed, 240), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return file.getvalue()


def preprocess(jpeg):
    """The shorter side to 256, then the central 224 by 224."""
    pictures = [ImageOps.fit(Image.open(io.BytesIO(content)).convert("RGB"), (256, 256)) for content in jpeg]
    pixels = np.stack([np.asarray(picture, dtype=np.float32)[16:240, 16:240] for picture in pictures])
    return {"pixel_values": ((pixels / 255 - MEAN) / DEVIATION).transpose(0, 3, 1, 2)}


def get_preprocess():
    return preprocess


def get_postprocess():
    labels = AutoConfig.from_pretrained(CHECKPOINT).id2label

    def postprocess(logits):
        best = np.argsort(-logits, axis=-1)[:, :5]
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        scores = np.take_along_axis(odds / odds.sum(-1, keepdims=True), best, -1)
        return {"labels": [[labels[index] for index in row] for row in best], "scores": scores}

    return postprocess
