"""The user's Hugging Face object behind each task's tensors, through its public call. These are pickled by value.

Each judges a converted model, and is itself what is served of a model that cannot be converted.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .hub_images import check_one_of
from .hub_stages import check_choices, decoded_audio, decoded_image, ranking_columns

if TYPE_CHECKING:
    from PIL.Image import Image
    from sentence_transformers.base.model import BaseModel
    from transformers import Pipeline

    from .structure import Array, Arrays


def _cut_if_refused(call: Callable[..., Any], cut: Mapping[str, object]) -> Any:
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
        self, pipeline: Pipeline, arguments: Mapping[str, object] | None = None, cut: Mapping[str, object] | None = None
    ) -> None:
        self.pipeline = pipeline
        self.arguments = dict(arguments or {})
        self.cut = dict(cut or {})

    def answer(self, item: object, **settings: object) -> Any:
        import torch

        def call(**cut: object) -> object:
            return self.pipeline([item], num_workers=0, **self.arguments, **settings, **cut)[0]

        # A pipeline counts its calls for a warning, and its DataLoader draws a seed. Neither reaches an answer, but the
        # search for state would follow both up at length.
        count = self.pipeline.call_count
        try:
            with torch.random.fork_rng(devices=[]):
                return _cut_if_refused(call, self.cut)
        finally:
            self.pipeline.call_count = count


class ClassifyTexts(PipelineCall):
    def __call__(self, text: Sequence[str], text_pair: Sequence[str] | None = None) -> dict[str, object]:
        items: list[object] = list(text)
        if text_pair is not None:
            items = [{"text": first, "text_pair": second} for first, second in zip(text, text_pair, strict=True)]
        answers = map(self.answer, items)
        return ranking_columns([answer if isinstance(answer, list) else [answer] for answer in answers])


class TagTexts(PipelineCall):
    def __call__(self, text: Sequence[str]) -> list[object]:
        return [self.answer(row) for row in text]


def _opened(content: bytes) -> Image:
    from PIL import Image

    return Image.open(io.BytesIO(content))


class ClassifyImages(PipelineCall):
    def __call__(self, image: Sequence[bytes]) -> dict[str, object]:
        return ranking_columns([self.answer(_opened(content)) for content in image])


class DetectObjects(PipelineCall):
    def __call__(self, image: Sequence[bytes]) -> list[object]:
        return [self.answer(_opened(content)) for content in image]


class TranscribeClips(PipelineCall):
    def __call__(self, audio: Sequence[bytes]) -> list[object]:
        rate = self.pipeline.feature_extractor.sampling_rate
        return [self.answer(decoded_audio(content, rate)) for content in audio]


class EncoderCall:
    """`choices` has what a request may name, by the argument of `encode` or `predict` that takes it.

    With `alone`, each row has a call of its own.
    """

    def __init__(
        self, model: BaseModel, choices: Mapping[str, Sequence[str]], cut: Mapping[str, object], alone: bool = False
    ) -> None:
        self.model = model
        self.choices = dict(choices)
        self.cut = dict(cut)
        self.alone = alone

    def answers(self, method: Callable[..., object], items: Sequence[object], **columns: Sequence[str] | None) -> Array:
        """The library takes one prompt and one task for a call, so rows that name the same go together."""
        named = {name: list(column) for name, column in columns.items() if column is not None}
        for name, column in named.items():
            check_choices(name, column, self.choices.get(name, ()))
        rows_by_choice: dict[tuple[str, ...], list[int]] = {}
        for row in range(len(items)):
            choice = tuple(column[row] for column in named.values())
            rows_by_choice.setdefault(choice, []).append(row)
        answers: dict[int, Array] = {}
        for choice, rows in rows_by_choice.items():
            arguments = dict(zip(named, choice, strict=True))
            batches = [[row] for row in rows] if self.alone else [rows]
            for batch in batches:
                answered = self._call(method, [items[row] for row in batch], arguments)
                answers.update(zip(batch, answered, strict=True))
        return np.stack([answers[row] for row in range(len(items))])

    def _call(self, method: Callable[..., object], items: list[object], arguments: Mapping[str, str]) -> Array:
        result = _cut_if_refused(lambda **cut: method(items, **arguments, **cut), self.cut)
        if hasattr(result, "to_dense"):
            result = result.to_dense().float().cpu()
        array = np.asarray(result)
        if array.dtype.kind == "f":
            return array.astype(np.float32)
        return array


class Encode(EncoderCall):
    def __call__(
        self, text: Sequence[str], prompt_name: Sequence[str] | None = None, task: Sequence[str] | None = None
    ) -> Arrays:
        items: list[object] = list(text)
        if {"image", "audio", "video"} & set(self.model.modalities):
            items = [{"text": row} for row in text]  # or the library would open a text that looks like a path or URL
        return {"embedding": self.answers(self.model.encode, items, prompt_name=prompt_name, task=task)}


class EncodeEither:
    """For a model that embeds images too."""

    def __init__(self, texts: Encode) -> None:
        self.texts = texts

    def __call__(
        self,
        text: Sequence[str] | None = None,
        prompt_name: Sequence[str] | None = None,
        task: Sequence[str] | None = None,
        image: Sequence[bytes] | None = None,
    ) -> Arrays:
        check_one_of(text, image)
        if text is not None:
            return self.texts(text, prompt_name, task)
        assert image is not None
        rows = []
        for row, content in enumerate(image):  # only one is held at its full size at a time
            named = {"prompt_name": prompt_name, "task": task}
            columns = {name: column[row : row + 1] for name, column in named.items() if column is not None}
            rows.append(self.texts.answers(self.texts.model.encode, [decoded_image(content)], **columns))
        return {"embedding": np.concatenate(rows)}


class Predict(EncoderCall):
    def __call__(
        self,
        text: Sequence[str],
        text_pair: Sequence[str],
        prompt_name: Sequence[str] | None = None,
        task: Sequence[str] | None = None,
    ) -> Arrays:
        pairs = list(zip(text, text_pair, strict=True))
        return {"score": self.answers(self.model.predict, pairs, prompt_name=prompt_name, task=task)}
