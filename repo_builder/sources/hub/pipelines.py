"""The tasks of transformers' pipelines. A pipeline is converted only if every one of its settings is known here."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input
from repo_builder.runtime import hub_calls as calls
from repo_builder.runtime import hub_networks as networks
from repo_builder.runtime import hub_stages as stages
from repo_builder.runtime.request_limits import Content
from repo_builder.sources.hub import contents, limits, padding, probes, samples
from repo_builder.sources.hub.service import (
    TEXT,
    TEXT_PAIR,
    TOKEN_TENSORS,
    TOKENIZER_ARGUMENTS,
    Service,
    Split,
    Unconvertible,
    allow_only,
)
from repo_builder.system.extras import required
from repo_builder.tables import later

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, Pipeline, PreTrainedModel

#: transformers' class for each task.
CLASSES = {
    "text-classification": "TextClassificationPipeline",
    "zero-shot-classification": "ZeroShotClassificationPipeline",
    "image-classification": "ImageClassificationPipeline",
    "token-classification": "TokenClassificationPipeline",
    "object-detection": "ObjectDetectionPipeline",
    "speech": "AutomaticSpeechRecognitionPipeline",
}
_RANKING = ("top_k", "function_to_apply", "_legacy")
_LOADING = ("local_files_only", "framework", "timeout")  # `pipeline` passes these on, and they are only for loading
_IMAGE_LABELS = 5  # that an image pipeline gives unasked


def settings_of(pipeline: Pipeline) -> dict[str, Any]:
    return {**pipeline._preprocess_params, **pipeline._forward_params, **pipeline._postprocess_params}


def allow_settings(pipeline: Pipeline, allowed: Collection[str]) -> None:
    allow_only(settings_of(pipeline), {*allowed, *_LOADING}, "the pipeline")


def _plain(value: object) -> object:
    """A setting that the pipeline may have turned into a member of an enum."""
    return getattr(value, "value", value)


def _ranking(pipeline: Pipeline, usual: int) -> tuple[int, dict[str, int]]:
    """How many labels a classifier gives, and the arguments that have its pipeline give them.

    Where labels do not exclude each other, the best one is not the answer. So unless `top_k` is stated, all are given.
    """
    config = pipeline.model.config
    settings = settings_of(pipeline)
    if "top_k" in settings:
        count = config.num_labels if settings["top_k"] is None else settings["top_k"]
        if count < 1:
            raise UsageError(f"the pipeline has top_k={count}. Make it 1 or more, or None for all labels.")
        return min(count, config.num_labels), {}
    if config.problem_type in ("multi_label_classification", "regression") or _activation(pipeline) == "sigmoid":
        return config.num_labels, {"top_k": config.num_labels}
    return min(usual, config.num_labels), {}


def _activation(pipeline: Pipeline) -> str:
    config = pipeline.model.config
    if stated := settings_of(pipeline).get("function_to_apply"):
        return str(_plain(stated))
    if config.problem_type == "regression":
        return "none"
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return "sigmoid"
    return "softmax"


def _rank(pipeline: Pipeline, count: int) -> stages.Rank:
    config = pipeline.model.config
    activation = _activation(pipeline)
    if activation not in ("softmax", "sigmoid", "none"):
        raise Unconvertible(f"its function_to_apply is {activation}")
    return stages.Rank([config.id2label[index] for index in range(config.num_labels)], activation, count)


def check_padding(split: Split, pairs: Iterable[Sequence[padding.Row]], model: PreTrainedModel) -> None:
    assert isinstance(split.network, torch.nn.Module)
    answer = padding.through(split.before, split.network)
    if limits.rotates_by_length(model.config.to_dict()) or padding.changes_answers(answer, pairs, model.dtype):
        raise Unconvertible("its network does not answer a padded row as it does that row alone")


def row_tokeniser(
    pipeline: Pipeline, settings: Mapping[str, object], capacity: int | None, cut: Mapping[str, object]
) -> stages.TokeniseRows:
    """`settings` are for the tokenizer, and `cut` are its further ones for a text of more than `capacity` tokens."""
    model = pipeline.model
    tokenizer = pipeline.tokenizer
    allow_only(tokenizer.model_input_names, TOKEN_TENSORS, "its tokenizer")
    if "attention_mask" not in tokenizer.model_input_names:
        # The stage can add a mask, unless the network takes none, or the pipeline's own padding goes unmasked.
        can_be_masked = "attention_mask" in inspect.signature(model.forward).parameters and not settings.get("padding")
        if not can_be_masked:
            raise Unconvertible("it has no attention mask, so padding would change its answers")
    # A decoder finds the end of a text by the padding token that its config names.
    pad_ids = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id, 0)
    pad_id = next(number for number in pad_ids if number is not None and number >= 0)
    return stages.TokeniseRows(tokenizer, settings, pad_id, capacity, cut)


def _text_split(
    pipeline: Pipeline, settings: Mapping[str, object], capacity: int | None, cut: Mapping[str, object]
) -> Split:
    before = row_tokeniser(pipeline, settings, capacity, cut)
    long_texts = contents.long_texts(pipeline.tokenizer, settings, capacity, cut)
    split = Split(before, networks.Classify(pipeline.model), long_texts=long_texts)
    check_padding(split, padding.TEXTS, pipeline.model)
    return split


def text_probes(pipeline: Pipeline, capacity: int | None, cut_at: int | None) -> probes.TextProbes:
    """`cut_at` is the length past which no text reaches the network."""
    lengths = {size: name for name, size in limits.windows(pipeline.model.config.to_dict())}
    lengths[pipeline.tokenizer.model_max_length] = "model_max_length"
    if capacity:
        lengths[capacity] = "the most that the network takes"
    if cut_at:
        lengths[cut_at] = "the length that it is cut to"
    longest = min(filter(None, (capacity, cut_at)), default=max(lengths))
    reached = {size: name for size, name in lengths.items() if size <= longest}
    return probes.TextProbes(pipeline.tokenizer, reached, is_cut=longest == cut_at or bool(capacity))


def text_classification(pipeline: Pipeline) -> Service:
    count, arguments = _ranking(pipeline, 1)
    settings = {name: value for name, value in pipeline._preprocess_params.items() if name not in _LOADING}
    capacity = limits.capacity(pipeline.model)
    length = settings.get("max_length") or pipeline.tokenizer.model_max_length
    truncation = _plain(settings.get("truncation"))
    cut: dict[str, object] = {}
    if capacity and truncation not in (False, "do_not_truncate"):
        cut = {"truncation": truncation or True, "max_length": min(length, capacity)}

    def split() -> Split:
        allow_settings(pipeline, {*TOKENIZER_ARGUMENTS, *_RANKING})
        return replace(_text_split(pipeline, settings, capacity, cut), after=_rank(pipeline, count))

    is_cut = truncation not in (None, False, "do_not_truncate") or "max_length" in settings
    of_texts = text_probes(pipeline, capacity, length if is_cut else None)
    inputs = TEXT, replace(TEXT_PAIR, required=False)
    call = calls.ClassifyTexts(pipeline, arguments, cut)
    notes = list(of_texts.notes)
    if any(label.lower().startswith("entail") for label in pipeline.model.config.id2label.values()):
        notes.append("With --task zero-shot-classification, each request could bring labels of its own.")
    return Service(inputs, call, pipeline.model, split, of_texts, ranks=count > 1, notes=tuple(notes))


def token_classification(pipeline: Pipeline) -> Service:
    settings = settings_of(pipeline)
    tokenizer = pipeline.tokenizer
    for name in ("is_split_into_words", "offset_mapping"):
        if settings.get(name):
            raise UsageError(f"the pipeline sets {name}, and a request holds whole texts. Set it up without that.")
    capacity = limits.capacity(pipeline.model)
    has_stride = "tokenizer_params" in settings

    def split() -> Split:
        if has_stride:
            raise Unconvertible("the pipeline sets stride")
        allow_settings(pipeline, ("aggregation_strategy", "ignore_labels", "is_split_into_words"))
        if not tokenizer.is_fast:
            raise Unconvertible("its tokenizer gives no offsets")
        tokenising = dict.fromkeys(("truncation", "return_offsets_mapping", "return_special_tokens_mask"), True)
        strategy = str(_plain(settings.get("aggregation_strategy", "none")))
        after = stages.Entities(
            tokenizer, pipeline.model.config.id2label, strategy, settings.get("ignore_labels", ["O"])
        )
        return replace(_text_split(pipeline, tokenising, capacity, {}), after=after)

    of_texts = text_probes(pipeline, capacity, tokenizer.model_max_length)
    call = calls.TagTexts(pipeline)
    return Service((TEXT,), call, pipeline.model, split, of_texts, as_json=True, notes=of_texts.notes)


def image_split(processor: BaseImageProcessor, before: stages.PrepareImages, network: torch.nn.Module) -> Split:
    prepared = [processor(images=stages.decoded_image(example), return_tensors="pt") for example in samples.blurs()]
    for features in prepared:
        allowed = ["pixel_values"]
        if "pixel_mask" in features and features["pixel_mask"].all():  # a mask that hides nothing can be left out
            allowed.append("pixel_mask")
        allow_only(features, allowed, "its image processor")
    keeps_proportions = len({features["pixel_values"].shape for features in prepared}) > 1
    if keeps_proportions or isinstance(before, stages.PrepareScenes):
        return Split(before, network, admit=before, by_row=True)
    return Split(before, network)


def image_classification(pipeline: Pipeline) -> Service:
    count, arguments = _ranking(pipeline, _IMAGE_LABELS)
    processor = pipeline.image_processor

    def split() -> Split:
        allow_settings(pipeline, _RANKING)
        gives_only_torch = pipeline.model.config.model_type == "timm_wrapper"
        before = stages.PrepareImages(processor, "pt" if gives_only_torch else "np")
        unfinished = image_split(processor, before, networks.ClassifyImages(pipeline.model))
        return replace(unfinished, after=_rank(pipeline, count))

    inputs = (samples.image_input(),)
    call = calls.ClassifyImages(pipeline, arguments)
    known = {"image": contents.of_images(processor)}
    return Service(inputs, call, pipeline.model, split, probes.image_probes, ranks=count > 1, contents=known)


def object_detection(pipeline: Pipeline) -> Service:
    processor = pipeline.image_processor

    def split() -> Split:
        allow_settings(pipeline, ("threshold",))
        if pipeline.tokenizer is not None:
            raise Unconvertible("it reads the words in an image")
        threshold = settings_of(pipeline).get("threshold", 0.5)
        after = stages.Objects(processor, pipeline.model.config.id2label, threshold)
        unfinished = image_split(processor, stages.PrepareScenes(processor, "np"), networks.Detect(pipeline.model))
        return replace(unfinished, after=after)

    inputs = (samples.image_input(),)
    call = calls.DetectObjects(pipeline)
    known = {"image": contents.of_images(processor)}
    return Service(inputs, call, pipeline.model, split, probes.image_probes, as_json=True, contents=known)


def speech(pipeline: Pipeline) -> Service:
    with required("hf", "reading audio"):
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    if pipeline.type != "ctc":
        raise UsageError("this speech model decodes with a language model. Load it without, or write a Python file.")
    rate = pipeline.feature_extractor.sampling_rate
    examples = samples.sweeps(rate)

    def split() -> Split:
        allow_settings(pipeline, ())
        before = stages.PrepareAudio(pipeline.feature_extractor)
        parts = Split(before, networks.Listen(pipeline.model), stages.Transcribe(pipeline.tokenizer))
        check_padding(parts, [examples[:2], examples[::5]], pipeline.model)
        return parts

    inputs = (Input("audio", "bytes", (-1,), examples=examples),)
    audio_probes = partial(probes.audio_probes, rate=rate)
    call = calls.TranscribeClips(pipeline)
    known = {"audio": Content("audio", is_chunked=bool(settings_of(pipeline).get("chunk_length_s")))}
    return Service(inputs, call, pipeline.model, split, audio_probes, as_json=True, contents=known)


SERVICES: dict[str, Callable[[Pipeline], Service]] = {
    "text-classification": text_classification,
    "zero-shot-classification": later(f"{__package__}.zero_shot:service_of"),
    "image-classification": image_classification,
    "token-classification": token_classification,
    "object-detection": object_detection,
    "speech": speech,
}
