"""The user's Hugging Face object behind each task's tensors, through its public call. These are pickled by value.

Each judges a converted model, and is itself what is served of a model that cannot be converted.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .hub_stages import check_choices, decoded_audio, ranking_columns


def _cut_if_refused(call: Callable[..., Any], cut: Mapping[str, Any]) -> Any:
    """Text is cut only where the library raises for its length. `cut` has the call's own arguments for that."""
    try:
        return call()
    except (IndexError, RuntimeError, ValueError):
        if not cut:
            raise
        return call(**cut)


class PipelineCall:
    """Each row goes through the pipeline alone, so no padding is in its answer."""

    def __init__(
        self, pipeline: Any, arguments: Mapping[str, Any] | None = None, cut: Mapping[str, Any] | None = None
    ) -> None:
        self.pipeline, self.arguments, self.cut = pipeline, dict(arguments or {}), dict(cut or {})

    def answer(self, item: Any) -> Any:
        import torch

        def call(**cut: Any) -> Any:
            return self.pipeline([item], num_workers=0, **self.arguments, **cut)[0]

        # A pipeline counts its calls for a warning, and its DataLoader draws a seed. Neither reaches an answer, but the
        # search for state would follow both up at length.
        count = self.pipeline.call_count
        try:
            with torch.random.fork_rng(devices=[]):
                return _cut_if_refused(call, self.cut)
        finally:
            self.pipeline.call_count = count


class ClassifyTexts(PipelineCall):
    def __call__(self, text: Any, text_pair: Any = None) -> dict[str, Any]:
        items = list(text)
        if text_pair is not None:
            items = [{"text": first, "text_pair": second} for first, second in zip(text, text_pair, strict=True)]
        answers = map(self.answer, items)
        return ranking_columns([answer if isinstance(answer, list) else [answer] for answer in answers])


class TagTexts(PipelineCall):
    def __call__(self, text: Any) -> list[Any]:
        return [self.answer(one) for one in text]


def _opened(content: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(content))


class ClassifyImages(PipelineCall):
    def __call__(self, image: Any) -> dict[str, Any]:
        return ranking_columns([self.answer(_opened(content)) for content in image])


class DetectObjects(PipelineCall):
    def __call__(self, image: Any) -> list[Any]:
        return [self.answer(_opened(content)) for content in image]


class TranscribeClips(PipelineCall):
    def __call__(self, audio: Any) -> list[Any]:
        rate = self.pipeline.feature_extractor.sampling_rate
        return [self.answer(decoded_audio(content, rate)) for content in audio]


class EncoderCall:
    """`choices` has what a request may name, by the argument of `encode` or `predict` that takes it.

    With `alone`, each row has a call of its own.
    """

    def __init__(
        self, model: Any, choices: Mapping[str, Sequence[str]], cut: Mapping[str, Any], alone: bool = False
    ) -> None:
        self.model, self.choices, self.cut, self.alone = model, dict(choices), dict(cut), alone

    def answers(self, method: Callable[..., Any], items: Sequence[Any], **columns: Any) -> Any:
        """The library takes one prompt and one task for a call, so rows that name the same go together."""
        named = {name: list(column) for name, column in columns.items() if column is not None}
        for name, column in named.items():
            check_choices(name, column, self.choices.get(name, ()))
        groups: dict[tuple[str, ...], list[int]] = {}
        for row in range(len(items)):
            groups.setdefault(tuple(column[row] for column in named.values()), []).append(row)
        answers: dict[int, Any] = {}
        for values, rows in groups.items():
            batches = [[row] for row in rows] if self.alone else [rows]
            for batch in batches:
                found = self._call(method, [items[row] for row in batch], dict(zip(named, values, strict=True)))
                answers.update(zip(batch, found, strict=True))
        return np.stack([answers[row] for row in range(len(items))])

    def _call(self, method: Callable[..., Any], items: list[Any], arguments: Mapping[str, str]) -> Any:
        found = _cut_if_refused(lambda **cut: method(items, **arguments, **cut), self.cut)
        if hasattr(found, "to_dense"):
            found = found.to_dense().float().cpu()
        array = np.asarray(found)
        return array.astype(np.float32) if array.dtype.kind == "f" else array


class Encode(EncoderCall):
    def __call__(self, text: Any, prompt_name: Any = None, task: Any = None) -> dict[str, Any]:
        items: list[Any] = list(text)
        if {"image", "audio", "video"} & set(self.model.modalities):
            items = [{"text": one} for one in items]  # or the library would open a text that looks like a path or URL
        return {"embedding": self.answers(self.model.encode, items, prompt_name=prompt_name, task=task)}


class Predict(EncoderCall):
    def __call__(self, text: Any, text_pair: Any, prompt_name: Any = None, task: Any = None) -> dict[str, Any]:
        pairs = list(zip(text, text_pair, strict=True))
        return {"score": self.answers(self.model.predict, pairs, prompt_name=prompt_name, task=task)}
