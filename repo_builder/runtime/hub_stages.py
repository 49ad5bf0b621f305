"""Pre- and post-processing for Hugging Face models, on NumPy arrays. These are pickled by value."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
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


def check_choices(name: str, given: Iterable[str], known: Collection[str]) -> None:
    for value in given:
        if value not in known:
            raise ValueError(f"{name} is {value[:60]!r}. Choose from: {', '.join(known)}")


def _padded(rows: Sequence[Any], fill: int) -> Any:
    """On the right, where no token's position changes. A network takes no length of 0."""
    longest = max(1, *map(len, rows))
    padded = np.full((len(rows), longest, *np.shape(rows[0])[1:]), fill, np.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded


class TokeniseRows:
    """Each row as a pipeline tokenises it, alone, and then padded.

    A row of more than `capacity` tokens is tokenised again with the settings in `cut`, or refused if there are none.
    """

    def __init__(
        self, tokenizer: Any, settings: Mapping[str, Any], pad_id: int, capacity: int | None, cut: Mapping[str, Any]
    ) -> None:
        self.tokenizer, self.settings = tokenizer, {**settings, "return_attention_mask": True, "verbose": False}
        self.capacity, self.cut = capacity, dict(cut)
        self.fills = {"input_ids": pad_id, "special_tokens_mask": 1}

    def __call__(self, text: Any, text_pair: Any = None) -> dict[str, Any]:
        pairs = [None] * len(text) if text_pair is None else text_pair
        rows = [self._row(*pair) for pair in zip(text, pairs, strict=True)]
        return {name: _padded([row[name] for row in rows], self.fills.get(name, 0)) for name in rows[0]}

    def _row(self, text: str, text_pair: str | None) -> Any:
        row = self.tokenizer(text, text_pair, **self.settings)
        length = len(row["input_ids"])
        if not length:
            raise ValueError("the text has no tokens")
        if self.capacity is None or length <= self.capacity:
            return row
        if not self.cut:
            raise ValueError(f"the text has {length} tokens, and the model takes {self.capacity}")
        return self.tokenizer(text, text_pair, **{**self.settings, **self.cut})


class Prompts:
    """Those of a sentence-transformers model. Unless it `mixes` them, the rows of a batch must name the same."""

    def __init__(self, texts: Mapping[str, str], default: str | None, mixes: bool) -> None:
        self.texts, self.default, self.mixes = dict(texts), default, mixes

    def of_rows(self, count: int, prompt_name: Any) -> list[str]:
        if prompt_name is None:
            return ["" if self.default is None else self.texts[self.default]] * count
        check_choices("prompt_name", prompt_name, self.texts)
        if not self.mixes and len(set(prompt_name)) > 1:
            raise ValueError("padding changes this model's answers, so the rows of a request must name one prompt")
        return [self.texts[name] for name in prompt_name]


class TokeniseBatch:
    """As a sentence-transformers model does: together, padded on its tokenizer's own side.

    With `prompt_lengths`, the tokens of each prompt by its text, `pooled_mask` marks what follows the prompt.
    """

    def __init__(
        self, tokenizer: Any, settings: Mapping[str, Any], prompts: Prompts, prompt_lengths: Mapping[str, int]
    ) -> None:
        self.tokenizer, self.settings = tokenizer, dict(settings)
        self.prompts, self.prompt_lengths = prompts, dict(prompt_lengths)

    def tokenise(self, text: Any, text_pair: Any, prompt_name: Any) -> dict[str, Any]:
        prompts = self.prompts.of_rows(len(text), prompt_name)
        texts: list[Any] = [prompt + one for prompt, one in zip(prompts, text, strict=True)]
        if text_pair is not None:
            texts = list(zip(texts, text_pair, strict=True))
        features = dict(self.tokenizer(texts, **self.settings, return_tensors="np"))
        if not features["input_ids"].size:
            raise ValueError("the text has no tokens")
        if self.prompt_lengths:
            mask = features["attention_mask"]
            skipped = np.array([[self.prompt_lengths.get(prompt, 0)] for prompt in prompts])
            features["pooled_mask"] = mask * (mask.cumsum(1) > skipped)
        return features


class TokeniseTexts(TokeniseBatch):
    def __call__(self, text: Any, prompt_name: Any = None) -> dict[str, Any]:
        return self.tokenise(text, None, prompt_name)


class TokenisePairs(TokeniseBatch):
    def __call__(self, text: Any, text_pair: Any, prompt_name: Any = None) -> dict[str, Any]:
        return self.tokenise(text, text_pair, prompt_name)


class TokeniseBags:
    """For a StaticEmbedding, whose tokenizer is of the `tokenizers` library. It takes a text with no tokens."""

    def __init__(self, tokenizer: Any, prompts: Prompts) -> None:
        self.tokenizer, self.prompts = tokenizer, prompts

    def __call__(self, text: Any, prompt_name: Any = None) -> dict[str, Any]:
        prompts = self.prompts.of_rows(len(text), prompt_name)
        texts = [prompt + one for prompt, one in zip(prompts, text, strict=True)]
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch(texts, add_special_tokens=False)]
        return {"input_ids": _padded(rows, 0), "attention_mask": _padded([[1] * len(row) for row in rows], 0)}


class PrepareImages:
    """Each image is prepared alone, since padding it to another's size would change its answer.

    `tensors` is the kind that the processor is asked for. "np" spares the stage an import of torch.
    """

    def __init__(self, processor: Any, tensors: str) -> None:
        self.processor, self.tensors = processor, tensors

    def pixels(self, images: Sequence[Any]) -> Any:
        each = [self.processor(images=[one], return_tensors=self.tensors)["pixel_values"] for one in images]
        if len({tuple(one.shape) for one in each}) > 1:
            raise ValueError("images of different proportions cannot share a request; send each alone")
        return np.concatenate([np.asarray(one) for one in each])

    def __call__(self, image: Any) -> dict[str, Any]:
        return {"pixel_values": self.pixels(list(map(decoded_image, image)))}


class PrepareScenes(PrepareImages):
    def __call__(self, image: Any) -> dict[str, Any]:
        images = list(map(decoded_image, image))
        return {"pixel_values": self.pixels(images), "size": np.array([one.size[::-1] for one in images])}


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


def ranking_columns(rankings: Sequence[Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """A classifier's outputs, from a pipeline's entries for each row: the best, and all of them if there are more."""
    labels = [[str(entry["label"]) for entry in ranking] for ranking in rankings]
    scores = np.array([[entry["score"] for entry in ranking] for ranking in rankings], np.float32)
    best = {"label": [row[0] for row in labels], "score": scores[:, 0]}
    if scores.shape[1] == 1:
        return best
    return {**best, "labels": labels, "scores": scores}


class Rank:
    """The `count` best labels. Scores that round to the same float32 keep the labels' order, as in a pipeline."""

    def __init__(self, labels: list[str], activation: str, count: int) -> None:
        self.labels, self.activation, self.count = labels, activation, count

    def __call__(self, logits: Any) -> dict[str, Any]:
        rankings = []
        for scores in self._scores(logits):
            order = np.argsort(-scores, kind="stable")[: self.count]
            rankings.append([{"label": self.labels[index], "score": scores[index]} for index in order])
        return ranking_columns(rankings)

    def _scores(self, logits: Any) -> Any:
        if self.activation == "softmax":
            odds = np.exp(logits - logits.max(-1, keepdims=True))
            return odds / odds.sum(-1, keepdims=True)
        if self.activation == "sigmoid":
            with np.errstate(over="ignore"):
                return 1 / (1 + np.exp(-logits))
        return logits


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
