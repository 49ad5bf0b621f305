"""Pre- and post-processing for Hugging Face models, on NumPy arrays. These are pickled by value."""

from __future__ import annotations

import io
import json
from typing import Any

import numpy as np


def decoded_image(content: bytes) -> Any:
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def decoded_audio(content: bytes, rate: int) -> Any:
    """Mono, at this rate."""
    import soundfile
    import soxr

    samples, own = soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)
    return samples.mean(1) if own == rate else soxr.resample(samples.mean(1), own, rate)


class Tokenise:
    def __init__(self, tokenizer: Any, settings: dict[str, Any], prompt: str = "") -> None:
        self.tokenizer, self.settings, self.prompt = tokenizer, settings, prompt

    def __call__(self, text: Any, text_pair: Any = None) -> dict[str, Any]:
        pairs = () if text_pair is None else (list(text_pair),)
        return dict(self.tokenizer([self.prompt + one for one in text], *pairs, **self.settings, return_tensors="np"))


class PrepareImages:
    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, image: Any) -> dict[str, Any]:
        return dict(self.processor(images=list(map(decoded_image, image)), return_tensors="np"))


class PrepareAudio:
    """Each clip is normalised alone, and then padded."""

    def __init__(self, extractor: Any) -> None:
        self.extractor = extractor

    def __call__(self, audio: Any) -> dict[str, Any]:
        rate, name = self.extractor.sampling_rate, self.extractor.model_input_names[0]
        clips = [self.extractor(decoded_audio(clip, rate), sampling_rate=rate)[name][0] for clip in audio]
        mask = np.arange(max(map(len, clips))) < np.array([[len(clip)] for clip in clips])
        values = np.zeros((*mask.shape, *np.shape(clips[0])[1:]), np.float32)
        values[mask] = np.concatenate(clips)
        return {"values": values, "attention_mask": mask.astype(np.int64)}


class BestClass:
    def __init__(self, labels: list[str], activation: str) -> None:
        self.labels, self.activation = labels, activation

    def __call__(self, logits: Any) -> dict[str, Any]:
        best = logits.max(-1)
        if self.activation == "softmax":
            best = 1 / np.exp(logits - best[:, None]).sum(-1)
        elif self.activation == "sigmoid":
            best = np.exp(-np.logaddexp(0, -best))
        return {"label": [self.labels[index] for index in logits.argmax(-1)], "score": best}


def as_json(text: str) -> str:
    return json.dumps({"text": text}, ensure_ascii=False)


class Transcribe:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(self, logits: Any, frames: Any) -> dict[str, Any]:
        tokens = (row[:count].argmax(-1) for row, count in zip(logits, frames, strict=True))
        return {"result": [as_json(self.tokenizer.decode(row, skip_special_tokens=False)) for row in tokens]}
