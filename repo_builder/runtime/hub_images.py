"""The libraries' own calls for CLIP, its like and timm, and their stages. These are pickled by value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .hub_stages import decoded_image, ranking_columns

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

    from .hub_stages import TokeniseRows
    from .structure import Arrays


def check_one_of(text: object, image: object) -> None:
    if (text is None) == (image is None):
        raise ValueError("a request has either text or image. Send one of them.")


def _embeddings(rows: Sequence[Any]) -> Arrays:
    return {"embedding": np.concatenate([row.detach().float().cpu().numpy() for row in rows])}


class EmbedTexts:
    """Each text alone. `settings` are for the processor."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin, settings: Mapping[str, object]) -> None:
        self.model = model
        self.processor = processor
        self.settings = dict(settings)

    def __call__(self, text: Sequence[str]) -> Arrays:
        rows = (self.processor(text=[row], return_tensors="pt", **self.settings).to(self.model.device) for row in text)
        return _embeddings([self.model.get_text_features(**tokens).pooler_output for tokens in rows])


class EmbedImages:
    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.model = model
        self.processor = processor

    def __call__(self, image: Sequence[bytes]) -> Arrays:
        return _embeddings([self._features(content) for content in image])

    def _features(self, content: bytes) -> Any:
        pixels = self.processor(images=[decoded_image(content)], return_tensors="pt")
        return self.model.get_image_features(**pixels.to(self.model.device, self.model.dtype)).pooler_output


class EmbedEither:
    def __init__(self, texts: EmbedTexts, images: EmbedImages) -> None:
        self.texts = texts
        self.images = images

    def __call__(self, text: Sequence[str] | None = None, image: Sequence[bytes] | None = None) -> Arrays:
        check_one_of(text, image)
        if text is not None:
            return self.texts(text)
        assert image is not None
        return self.images(image)


class TokeniseCaptions:
    """It gives only the tensors in `names`. SigLIP was trained with no mask, and answers otherwise with one."""

    def __init__(self, rows: TokeniseRows, names: Sequence[str]) -> None:
        self.rows = rows
        self.names = list(names)

    def __call__(self, text: Sequence[str]) -> Arrays:
        tokens = self.rows(text)
        return {name: tokens[name] for name in self.names}


class TransformImages:
    """By a timm model's own transform. `mode` is Pillow's name for the channels that it takes."""

    def __init__(self, transform: Callable[[Any], Any], mode: str) -> None:
        self.transform = transform
        self.mode = mode

    def __call__(self, image: Sequence[bytes]) -> Arrays:
        each = [self.transform(decoded_image(content).convert(self.mode)).numpy() for content in image]
        return {"pixel_values": np.stack(each)}


class TimmCall:
    """As timm's guide calls a model: on one transformed image at a time."""

    def __init__(self, model: Any, transform: Callable[[Any], Any], mode: str) -> None:
        self.model = model
        self.transform = transform
        self.mode = mode

    def pixels(self, content: bytes) -> Any:
        return self.transform(decoded_image(content).convert(self.mode)).unsqueeze(0).to(next(self.model.parameters()))


class EmbedWithTimm(TimmCall):
    def __call__(self, image: Sequence[bytes]) -> Arrays:
        maps = (self.model.forward_features(self.pixels(content)) for content in image)
        return _embeddings([self.model.forward_head(features, pre_logits=True) for features in maps])


class ClassifyWithTimm:
    """The `count` best of these labels."""

    def __init__(self, call: TimmCall, labels: Sequence[str], count: int) -> None:
        self.call = call
        self.labels = list(labels)
        self.count = count

    def __call__(self, image: Sequence[bytes]) -> dict[str, object]:
        rankings = []
        for content in image:
            (logits,) = self.call.model(self.call.pixels(content)).float()
            best = (logits.softmax(0) if len(logits) > 1 else logits.sigmoid()).topk(self.count)
            entries = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            rankings.append([{"label": self.labels[index], "score": score} for index, score in entries])
        return ranking_columns(rankings)
