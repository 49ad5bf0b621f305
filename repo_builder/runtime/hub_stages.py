"""Pre- and post-processing for Hugging Face models, on NumPy arrays. These are pickled by value."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from .hub_pairs import tokenised_pairs

if TYPE_CHECKING:
    from PIL.Image import Image
    from tokenizers import Tokenizer
    from transformers import BaseImageProcessor, PreTrainedTokenizerBase, SequenceFeatureExtractor

    from .structure import Array, Arrays

_BLOCK = 1 << 22  # samples


def decoded_image(content: bytes) -> Image:
    from PIL import Image, ImageOps

    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def decoded_audio(content: bytes, rate: int) -> Array:
    """Mono, at this rate. It is read in blocks, since an hour of many channels would take gigabytes."""
    import soundfile
    import soxr

    with soundfile.SoundFile(io.BytesIO(content)) as file:
        # soundfile seeks after each read, which garbles the next frames of an MP3 file.
        block = file.frames if file.format == "MP3" else _BLOCK // file.channels
        resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
        parts = []
        left = file.frames
        is_last = False
        while not is_last:
            samples = file.read(min(block, left), dtype="float32", always_2d=True).mean(1)
            left -= len(samples)
            is_last = not left or len(samples) < block
            parts.append(resampler.resample_chunk(samples, is_last) if resampler else samples)
    return np.concatenate(parts)


def check_choices(name: str, given: Iterable[str], choices: Collection[str]) -> None:
    for value in given:
        if value not in choices:
            raise ValueError(f"{name} is {value[:60]!r}. Choose from: {', '.join(choices)}")


def _padded(rows: Sequence[Sequence[int]], fill: int) -> Array:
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
        self,
        tokenizer: PreTrainedTokenizerBase,
        settings: Mapping[str, object],
        pad_id: int,
        capacity: int | None,
        cut: Mapping[str, object],
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = {**settings, "return_attention_mask": True, "verbose": False}
        self.capacity = capacity
        self.cut = dict(cut)
        self.fills = {"input_ids": pad_id, "special_tokens_mask": 1}

    def __call__(self, text: Sequence[str], text_pair: Sequence[str] | None = None) -> Arrays:
        if text_pair is None:
            rows = [self._row(first, None) for first in text]
        else:
            rows = [self._row(first, second) for first, second in zip(text, text_pair, strict=True)]
        return {name: _padded([row[name] for row in rows], self.fills.get(name, 0)) for name in rows[0]}

    def _row(self, text: str, text_pair: str | None) -> Mapping[str, Sequence[int]]:
        row = self._tokenised(text, text_pair, self.settings)
        length = len(row["input_ids"])
        if not length:
            raise ValueError("the text has no tokens")
        if self.capacity is None or length <= self.capacity:
            return row
        if not self.cut:
            raise ValueError(f"the text has {length} tokens, and the model takes {self.capacity}")
        return self._tokenised(text, text_pair, {**self.settings, **self.cut})

    def _tokenised(self, text: str, text_pair: str | None, settings: Mapping[str, object]) -> dict[str, Sequence[int]]:
        if not text_pair:
            return dict(self.tokenizer(text, text_pair, **settings))
        return {name: row for name, (row,) in tokenised_pairs(self.tokenizer, [(text, text_pair)], settings).items()}


class Prompts:
    """Those of a sentence-transformers model. Unless it `mixes` them, the rows of a batch must name the same."""

    def __init__(self, texts: Mapping[str, str], default: str | None, mixes: bool) -> None:
        self.texts = dict(texts)
        self.default = default
        self.mixes = mixes

    def of_rows(self, count: int, prompt_name: Sequence[str] | None) -> list[str]:
        """The text that goes before each of a request's rows."""
        if prompt_name is None:
            default_text = "" if self.default is None else self.texts[self.default]
            return [default_text] * count
        check_choices("prompt_name", prompt_name, self.texts)
        if not self.mixes and len(set(prompt_name)) > 1:
            raise ValueError("padding changes this model's answers, so the rows of a request must name one prompt")
        return [self.texts[name] for name in prompt_name]


class TokeniseBatch:
    """As a sentence-transformers model does: together, padded on its tokenizer's own side.

    With `prompt_lengths`, the tokens of each prompt by its text, `pooled_mask` marks what follows the prompt.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        settings: Mapping[str, object],
        prompts: Prompts,
        prompt_lengths: Mapping[str, int],
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = dict(settings)
        self.prompts = prompts
        self.prompt_lengths = dict(prompt_lengths)

    def tokenise(
        self, text: Sequence[str], text_pair: Sequence[str] | None, prompt_name: Sequence[str] | None
    ) -> Arrays:
        prompts = self.prompts.of_rows(len(text), prompt_name)
        texts = [prompt + row for prompt, row in zip(prompts, text, strict=True)]
        settings = {**self.settings, "return_tensors": "np"}
        if text_pair is None:
            features = dict(self.tokenizer(texts, **settings))
        else:
            features = dict(tokenised_pairs(self.tokenizer, list(zip(texts, text_pair, strict=True)), settings))
        if not features["input_ids"].size:
            raise ValueError("the text has no tokens")
        if self.prompt_lengths:
            mask = features["attention_mask"]
            prompt_lengths = np.array([[self.prompt_lengths.get(prompt, 0)] for prompt in prompts])
            features["pooled_mask"] = np.where(mask.cumsum(1) > prompt_lengths, mask, 0)
        return features


class TokeniseTexts(TokeniseBatch):
    def __call__(self, text: Sequence[str], prompt_name: Sequence[str] | None = None) -> Arrays:
        return self.tokenise(text, None, prompt_name)


class TokenisePairs(TokeniseBatch):
    def __call__(
        self, text: Sequence[str], text_pair: Sequence[str], prompt_name: Sequence[str] | None = None
    ) -> Arrays:
        return self.tokenise(text, text_pair, prompt_name)


class TokeniseBags:
    """For a StaticEmbedding, whose tokenizer is of the `tokenizers` library. It takes a text with no tokens."""

    def __init__(self, tokenizer: Tokenizer, prompts: Prompts) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts

    def __call__(self, text: Sequence[str], prompt_name: Sequence[str] | None = None) -> Arrays:
        prompts = self.prompts.of_rows(len(text), prompt_name)
        texts = [prompt + row for prompt, row in zip(prompts, text, strict=True)]
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch(texts, add_special_tokens=False)]
        return {"input_ids": _padded(rows, 0), "attention_mask": _padded([[1] * len(row) for row in rows], 0)}


class PrepareImages:
    """Each image is prepared alone, since padding it to another's size would change its answer.

    `tensors` is the kind that the processor is asked for. "np" spares the stage an import of torch.
    """

    def __init__(self, processor: BaseImageProcessor, tensors: str) -> None:
        self.processor = processor
        self.tensors = tensors

    def prepared(self, files: Sequence[bytes]) -> tuple[Array, Array]:
        """The pixels, and each image's own height and width. Only one image is held at its full size at a time."""
        each = []
        sizes = []
        for image in map(decoded_image, files):
            each.append(self.processor(images=[image], return_tensors=self.tensors)["pixel_values"])
            sizes.append((image.height, image.width))
        if len({tuple(pixels.shape) for pixels in each}) > 1:
            raise ValueError("images of different proportions cannot share a request; send each alone")
        return np.concatenate([np.asarray(pixels) for pixels in each]), np.array(sizes)

    def __call__(self, image: Sequence[bytes]) -> Arrays:
        pixels, _ = self.prepared(image)
        return {"pixel_values": pixels}


class PrepareScenes(PrepareImages):
    """For a detector, whose boxes are scaled back to each image's height and width."""

    def __call__(self, image: Sequence[bytes]) -> Arrays:
        pixels, sizes = self.prepared(image)
        return {"pixel_values": pixels, "size": sizes}


class PrepareAudio:
    """Each clip is normalised alone, and then padded."""

    def __init__(self, extractor: SequenceFeatureExtractor) -> None:
        self.extractor = extractor

    def __call__(self, audio: Sequence[bytes]) -> Arrays:
        rate = self.extractor.sampling_rate
        name = self.extractor.model_input_names[0]
        clips = [self.extractor(decoded_audio(clip, rate), sampling_rate=rate)[name][0] for clip in audio]
        mask = np.arange(max(map(len, clips))) < np.array([[len(clip)] for clip in clips])
        values = np.zeros((*mask.shape, *np.shape(clips[0])[1:]), np.float32)
        values[mask] = np.concatenate(clips)
        return {"values": values, "attention_mask": mask.astype(np.int64)}


def ranking_columns(rankings: Sequence[Sequence[Mapping[str, object]]]) -> dict[str, object]:
    """A classifier's outputs, from a pipeline's entries for each row: the best, and all of them if there are more."""
    labels = [[str(entry["label"]) for entry in ranking] for ranking in rankings]
    scores = np.array([[entry["score"] for entry in ranking] for ranking in rankings], np.float32)
    best: dict[str, object] = {"label": [row[0] for row in labels], "score": scores[:, 0]}
    if scores.shape[1] == 1:
        return best
    return {**best, "labels": labels, "scores": scores}


def _softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities: Array = odds / odds.sum(-1, keepdims=True)
    return probabilities


class Rank:
    """The `count` best labels. Scores that round to the same float32 keep the labels' order, as in a pipeline."""

    def __init__(self, labels: list[str], activation: str, count: int) -> None:
        self.labels = labels
        self.activation = activation
        self.count = count

    def __call__(self, logits: Array) -> dict[str, object]:
        rankings = []
        for scores in self._scores(logits):
            order = np.argsort(-scores, kind="stable")[: self.count]
            rankings.append([{"label": self.labels[index], "score": scores[index]} for index in order])
        return ranking_columns(rankings)

    def _scores(self, logits: Array) -> Array:
        if self.activation == "softmax":
            return _softmax(logits)
        if self.activation == "sigmoid":
            with np.errstate(over="ignore"):
                probabilities: Array = 1 / (1 + np.exp(-logits))
            return probabilities
        return logits


class Transcribe:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def __call__(self, logits: Array, frames: Array) -> list[object]:
        tokens = (row[:count].argmax(-1) for row, count in zip(logits, frames, strict=True))
        return [{"text": self.tokenizer.decode(row, skip_special_tokens=False)} for row in tokens]


class Entities:
    """The pipeline's own grouping of tokens, on a pipeline that holds no model."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, labels: dict[int, str], strategy: str, ignored: list[str]
    ) -> None:
        self.tokenizer = tokenizer
        self.labels = labels
        self.strategy = strategy
        self.ignored = ignored

    def __call__(
        self, logits: Array, text: Sequence[str], input_ids: Array, offset_mapping: Array, special_tokens_mask: Array
    ) -> list[object]:
        from transformers.pipelines import token_classification as library

        strategy = library.AggregationStrategy(self.strategy)
        pipeline = object.__new__(library.TokenClassificationPipeline)
        pipeline.tokenizer = self.tokenizer
        pipeline.model = SimpleNamespace(config=SimpleNamespace(id2label=self.labels))
        answers: list[object] = []
        for row in zip(text, input_ids, _softmax(logits), offset_mapping, special_tokens_mask, strict=True):
            entities = pipeline.aggregate(pipeline.gather_pre_entities(*row, strategy), strategy)
            answers.append([entity for entity in entities if not self._is_ignored(entity)])
        return answers

    def _is_ignored(self, entity: Mapping[str, object]) -> bool:
        return entity.get("entity", entity.get("entity_group")) in self.ignored


class Objects:
    """The processor's own choice of boxes, in the form that a detection pipeline gives them."""

    def __init__(self, processor: BaseImageProcessor, labels: dict[int, str], threshold: float) -> None:
        self.processor = processor
        self.labels = labels
        self.threshold = threshold

    def __call__(self, logits: Array, pred_boxes: Array, size: Array) -> list[object]:
        import torch

        outputs = SimpleNamespace(logits=torch.tensor(logits), pred_boxes=torch.tensor(pred_boxes))
        scenes = self.processor.post_process_object_detection(outputs, self.threshold, torch.tensor(size))
        answers: list[object] = []
        for scene in scenes:
            objects = zip(scene["scores"].tolist(), scene["labels"].tolist(), scene["boxes"].tolist(), strict=True)
            answers.append([self._described(score, label, box) for score, label, box in objects])
        return answers

    def _described(self, score: float, label: int, box: list[float]) -> dict[str, object]:
        corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), map(int, box), strict=True))
        return {"score": score, "label": self.labels[label], "box": corners}
