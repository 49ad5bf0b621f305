"""Pre- and post-processing for Hugging Face models, on NumPy arrays. These are pickled by value."""

from __future__ import annotations

import io
from types import SimpleNamespace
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


class Transcribe:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(self, logits: Any, frames: Any) -> list[Any]:
        tokens = (row[:count].argmax(-1) for row, count in zip(logits, frames, strict=True))
        return [{"text": self.tokenizer.decode(row, skip_special_tokens=False)} for row in tokens]


class Entities:
    """The pipeline's own grouping of tokens, on a pipeline that holds no model."""

    def __init__(self, tokenizer: Any, labels: dict[int, str], strategy: str, ignored: list[str]) -> None:
        self.tokenizer, self.labels, self.strategy, self.ignored = tokenizer, labels, strategy, ignored

    def __call__(
        self, logits: Any, text: Any, input_ids: Any, offset_mapping: Any, special_tokens_mask: Any
    ) -> list[Any]:
        from transformers.pipelines import token_classification as library

        grouper, strategy = (
            object.__new__(library.TokenClassificationPipeline),
            library.AggregationStrategy(self.strategy),
        )
        grouper.tokenizer, grouper.model = self.tokenizer, SimpleNamespace(config=SimpleNamespace(id2label=self.labels))
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        rows = zip(
            text, input_ids, odds / odds.sum(-1, keepdims=True), offset_mapping, special_tokens_mask, strict=True
        )
        found = (grouper.aggregate(grouper.gather_pre_entities(*row, strategy), strategy) for row in rows)
        return [[e for e in row if e.get("entity", e.get("entity_group")) not in self.ignored] for row in found]


class PrepareScenes:
    """A detector's answer changes if its image is padded to another's size."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, image: Any) -> dict[str, Any]:
        images = list(map(decoded_image, image))
        pixels = [self.processor(images=[one], return_tensors="np")["pixel_values"] for one in images]
        if len({one.shape for one in pixels}) > 1:
            raise ValueError("images of different proportions cannot share a request; send each alone")
        return {"pixel_values": np.concatenate(pixels), "size": np.array([one.size[::-1] for one in images])}


class Objects:
    def __init__(self, processor: Any, labels: dict[int, str], threshold: float) -> None:
        self.processor, self.labels, self.threshold = processor, labels, threshold

    def __call__(self, logits: Any, pred_boxes: Any, size: Any) -> list[Any]:
        import torch

        outputs = SimpleNamespace(logits=torch.tensor(logits), pred_boxes=torch.tensor(pred_boxes))
        found = self.processor.post_process_object_detection(outputs, self.threshold, torch.tensor(size))
        rows = (zip(*(one[key].tolist() for key in ("scores", "labels", "boxes")), strict=True) for one in found)
        return [[self._described(*one) for one in row] for row in rows]

    def _described(self, score: float, label: int, box: list[float]) -> dict[str, Any]:
        corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, box), strict=True))
        return {"score": score, "label": self.labels[label], "box": corners}
