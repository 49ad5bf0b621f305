"""Split a Hugging Face model into its network and stages, with the library's own call as the judge of all three."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input, Subject
from repo_builder.options import ModelOptions
from repo_builder.runtime import hub_networks as networks
from repo_builder.runtime import hub_stages as stages
from repo_builder.runtime.native import prepared
from repo_builder.runtime.rows import rows_of, take_rows
from repo_builder.sources import function
from repo_builder.sources.hub import generation
from repo_builder.sources.hub.fetching import PIPELINES
from repo_builder.sources.torch import module
from repo_builder.system.extras import required

_SENTENCES = (
    "The train left an hour late.",
    "Thanks!",
    "Is there a cheaper plan for small teams?",
    "I would not buy this again, although the delivery was quick and the box was intact.",
    "Water boils at 100 degrees at sea level.",
    "What a wonderful evening",
)
_TEXT, _PAIR = (Input(name, "str", (-1,), examples=_SENTENCES) for name in ("text", "text_pair"))


@dataclass(frozen=True)
class _Split:
    inputs: tuple[Input, ...]
    before: Callable[..., Any]
    network: Any
    after: Callable[..., Any] | None
    judge: Callable[..., Any]
    as_json: bool = False
    by_row: bool = False


def adapt(subject: Subject, options: ModelOptions) -> Subject:
    model, is_pipeline = subject.model, hasattr(subject.model, "postprocess")
    task = _task_of(model)
    if is_pipeline and not task and not subject.hooks.keys() & {"get_preprocess", "get_postprocess"}:
        head, subject = subject.peek(options.max_samples)
        if (options.task in ("text-generation", "speech") or _is_new(head, True)) and (
            writer := generation.of_pipeline(model)
        ):
            return generation.adapt(replace(subject, model=writer), options)
    if options.task not in (None, task):
        raise UsageError(f"--task is {options.task}, and this model is set up for {task or model.task}. Leave it out.")
    head, subject = subject.peek(options.max_samples)
    has_stages = subject.hooks.keys() & {"get_preprocess", "get_postprocess"}
    is_fetched = hasattr(model, "fetched_from")
    if has_stages and (is_fetched or options.task):
        raise UsageError(
            f"a Hugging Face task brings its own stages. Remove {min(has_stages)}(), or return the network."
        )
    # A tagger's results differ in form, so no plain callable could serve them.
    is_new = (
        is_fetched or options.task or task in ("token-classification", "object-detection") or _is_new(head, is_pipeline)
    )
    if not task or has_stages or not is_new:
        # As the function or module that it also is, which a released build-repo served under these tensors.
        source = function.SOURCE if is_pipeline else module.SOURCE
        note = f"It is served as the plain callable that it is. --task {task} would convert it, with other tensors."
        notes = (*subject.notes, *[note] * bool(task and is_pipeline and not has_stages))
        return replace(subject, model=source.open(model), source=source, notes=notes)
    prepared(model.model if is_pipeline else model)
    if is_pipeline:
        model.device = torch.device("cpu")
    split = _SPLITS[task](model)
    hooks = {
        **subject.hooks,
        "get_preprocess": split.before,
        **({"get_postprocess": split.after} if split.after else {}),
    }
    config = next(
        part.config for part in split.network.modules() if hasattr(getattr(part, "config", None), "model_type")
    )
    commit = getattr(config, "_commit_hash", None)
    origin = getattr(model, "fetched_from", None) or (f"hf:{config.name_or_path}@{commit}" if commit else None)
    notes = (*subject.notes, f"The task is {task}" + (f", and the model {origin}." if origin else "."))
    # With no module, the Python backend does not try get_model() again, which gives more than the network.
    subject = replace(
        subject, model=prepared(split.network), source=module.SOURCE, hooks=hooks, module=None, notes=notes
    )
    subject = replace(subject, inputs=split.inputs, rows=2 - split.by_row, judge=split.judge, origin=origin)
    subject = replace(subject, as_json=split.as_json, by_row=split.by_row)
    rate = getattr(getattr(model, "feature_extractor", None), "sampling_rate", 0)
    subject = subject.with_samples(partial(as_tensors, split.inputs, rate, options.label))
    return replace(subject, loader=_row_by_row(subject.loader)) if split.by_row and subject.has_loader else subject


def _row_by_row(triples: Iterable[Any]) -> Iterator[Any]:
    for title, tensors, _ in triples:
        yield from ((title, take_rows(tensors, row, row + 1), None) for row in range(rows_of(tensors)))


def _task_of(model: Any) -> str | None:
    if not hasattr(model, "postprocess"):
        return "embeddings" if hasattr(model, "encode") else "reranking"
    kind = type(model).__name__.lower()
    task = next((task for task, name in PIPELINES.items() if kind == f"{name.replace('-', '')}pipeline"), None)
    return None if task == "speech" and not model.type.startswith("ctc") else task


def _is_new(samples: Sequence[Any], is_pipeline: bool) -> bool:
    """Whether the model could not be served as a plain callable on these samples."""
    if not samples:
        return True
    if not is_pipeline:
        first = samples[0][0] if isinstance(samples[0], (tuple, list)) and samples[0] else samples[0]
        return not (
            isinstance(first, Mapping) and any(isinstance(v, Mapping) or torch.is_tensor(v) for v in first.values())
        )
    is_texts = all(isinstance(sample, list) and all(isinstance(item, str) for item in sample) for sample in samples)
    is_single = all(isinstance(sample, np.ndarray) for sample in samples)
    return not (is_single or (is_texts and len(set(map(len, samples))) == 1))


def _tokenising(model: Any) -> stages.Tokenise:
    settings = {"padding": True, "truncation": "longest_first", "max_length": model.max_seq_length}
    return stages.Tokenise(
        model.tokenizer, settings | {"return_attention_mask": True}, model.prompts.get(model.default_prompt_name) or ""
    )


def _embeddings(model: Any) -> _Split:
    before = _tokenising(model)
    features = model.preprocess(["a"], prompt=before.prompt or None)
    network = networks.Embed(model, {name: value for name, value in features.items() if not torch.is_tensor(value)})
    return _Split((_TEXT,), before, network, None, lambda text: {"embedding": _singles(model.encode(list(text)))})


def _reranking(model: Any) -> _Split:
    def judge(text: Any, text_pair: Any) -> dict[str, Any]:
        return {"score": _singles(model.predict(list(zip(text, text_pair, strict=True))))}

    return _Split((_TEXT, _PAIR), _tokenising(model), networks.Rerank(model.model, model.activation_fn), None, judge)


def _singles(values: Any) -> Any:
    return np.asarray(values, np.float32)


def _call(pipeline: Any, inputs: list[Any], **settings: Any) -> Any:
    try:
        return pipeline(inputs, **settings)
    finally:
        pipeline.call_count = 0  # it feeds only a warning, but the search for state would follow it up at length


def _best_class(pipeline: Any) -> stages.BestClass:
    config, stated = pipeline.model.config, pipeline._postprocess_params.get("function_to_apply")
    each_alone = config.problem_type == "multi_label_classification" or config.num_labels == 1
    usual = "none" if config.problem_type == "regression" else "sigmoid" if each_alone else "softmax"
    labels = [config.id2label[index] for index in range(config.num_labels)]
    return stages.BestClass(labels, str(getattr(stated, "value", stated) or usual).lower())


def _best_of(rankings: Sequence[Any]) -> dict[str, Any]:
    return {
        "label": [best["label"] for (best,) in rankings],
        "score": _singles([best["score"] for (best,) in rankings]),
    }


def _text_classification(pipeline: Any) -> _Split:
    limit = min(pipeline.tokenizer.model_max_length, getattr(pipeline.model.config, "max_position_embeddings", 1 << 20))
    cutting = {"truncation": True, "max_length": limit} | pipeline._preprocess_params

    def judge(text: Any, text_pair: Any = None) -> dict[str, Any]:
        pairs = [] if text_pair is None else [{"text": a, "text_pair": b} for a, b in zip(text, text_pair, strict=True)]
        return _best_of(_call(pipeline, pairs or list(text), top_k=1, **cutting))

    before = stages.Tokenise(pipeline.tokenizer, cutting | {"padding": True, "return_attention_mask": True})
    inputs = _TEXT, replace(_PAIR, required=False)
    return _Split(inputs, before, networks.Classify(pipeline.model), _best_class(pipeline), judge)


def _token_classification(pipeline: Any) -> _Split:
    stated, tokenizer = pipeline._postprocess_params, pipeline.tokenizer
    if pipeline._preprocess_params.get("tokenizer_params") or pipeline._preprocess_params.get("is_split_into_words"):
        raise UsageError("a pipeline with a stride, or on split words, cannot be converted. Set it up without.")
    settings = dict.fromkeys(("padding", "truncation", "return_offsets_mapping", "return_special_tokens_mask"), True)
    before, strategy = (
        stages.Tokenise(tokenizer, settings),
        getattr(stated.get("aggregation_strategy"), "value", "none"),
    )
    after = stages.Entities(tokenizer, pipeline.model.config.id2label, strategy, stated.get("ignore_labels", ["O"]))
    network = networks.Classify(pipeline.model)
    return _Split((_TEXT,), before, network, after, lambda text: _call(pipeline, list(text)), as_json=True)


def _images() -> tuple[Input]:
    with required("hf", "reading images"):
        from PIL import Image

    grids = np.random.default_rng(0).integers(256, size=(6, 6, 6, 3), dtype=np.uint8)
    blurs = [Image.fromarray(grid).resize((240, 200 + 20 * number)) for number, grid in enumerate(grids)]
    return (Input("image", "bytes", (-1,), examples=[_encoded(blur, 0) for blur in blurs]),)


def _opened(image: Any) -> list[Any]:
    from PIL import Image

    return [Image.open(io.BytesIO(content)) for content in image]


def _image_classification(pipeline: Any) -> _Split:
    def judge(image: Any) -> dict[str, Any]:
        return _best_of(_call(pipeline, _opened(image), top_k=1))

    before = stages.PrepareImages(pipeline.image_processor)
    return _Split(_images(), before, networks.ClassifyImages(pipeline.model), _best_class(pipeline), judge)


def _object_detection(pipeline: Any) -> _Split:
    before, threshold = (
        stages.PrepareScenes(pipeline.image_processor),
        pipeline._postprocess_params.get("threshold", 0.5),
    )

    def judge(image: Any) -> Any:
        before(image)  # what that refuses is no request of this service
        return _call(pipeline, _opened(image))

    after = stages.Objects(pipeline.image_processor, pipeline.model.config.id2label, threshold)
    return _Split(_images(), before, networks.Detect(pipeline.model), after, judge, as_json=True, by_row=True)


def sweeps(rate: int) -> list[bytes]:
    """Audio files to make samples of."""
    return [_encoded(0.3 * np.sin(np.linspace(0, 40 + 9 * n, rate // 2 + n * rate // 8) ** 2), rate) for n in range(6)]


def _speech(pipeline: Any) -> _Split:
    with required("hf", "reading audio"):
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    if pipeline.type != "ctc":
        raise UsageError("this speech model decodes with a language model. Load it without, or write a Python file.")
    rate = pipeline.feature_extractor.sampling_rate

    def judge(audio: Any) -> Any:
        clips = [{"raw": stages.decoded_audio(content, rate), "sampling_rate": rate} for content in audio]
        return [{"text": answer["text"]} for answer in _call(pipeline, clips)]

    inputs = (Input("audio", "bytes", (-1,), examples=sweeps(rate)),)
    before, after = stages.PrepareAudio(pipeline.feature_extractor), stages.Transcribe(pipeline.tokenizer)
    return _Split(inputs, before, networks.Listen(pipeline.model), after, judge, as_json=True)


_SPLITS = {
    "embeddings": _embeddings,
    "reranking": _reranking,
    "text-classification": _text_classification,
    "image-classification": _image_classification,
    "token-classification": _token_classification,
    "object-detection": _object_detection,
    "speech": _speech,
}


def as_tensors(inputs: Sequence[Input], rate: int, stated: str | None, sample: Any, label: Any) -> tuple[Any, Any]:
    """From the forms that the libraries take: one item or a list, a mapping, and for two texts a pair or pairs."""
    names, needs_pair = [item.name for item in inputs], len(inputs) > 1 and inputs[1].required
    is_pair = needs_pair and isinstance(sample, (list, tuple)) and len(sample) == 2 and isinstance(sample[1], str)
    if isinstance(sample, tuple) and len(sample) == 2 and not needs_pair and (stated or not isinstance(sample[1], str)):
        sample, label = sample[0], np.ravel(sample[1])
    if isinstance(sample, Mapping) and names[0] in sample:
        columns, label = [sample[name] for name in names if name in sample], sample.get(stated, label)
    elif is_pair or (needs_pair and isinstance(sample, tuple) and isinstance(sample[0], list)):
        columns = list(sample)
    elif isinstance(sample, list) and sample and isinstance(sample[0], Mapping) and names[0] in sample[0]:
        columns = [[row[name] for row in sample] for name in names if name in sample[0]]
    elif len(inputs) > 1 and isinstance(sample, list) and sample and isinstance(sample[0], (list, tuple)):
        columns = list(zip(*sample, strict=True))
    else:
        columns = [sample[0] if isinstance(sample, tuple) and len(sample) == 1 else sample]
    tensors = {}
    for item, column in zip(inputs, columns, strict=False):
        is_many = isinstance(column, (list, tuple)) or (isinstance(column, np.ndarray) and column.dtype.kind in "OU")
        values = list(column) if is_many else [column]
        tensors[item.name] = np.array([_encoded(v, rate) for v in values] if item.dtype == "bytes" else values, object)
    if needs_pair and len(tensors) < 2:
        raise UsageError("a reranker takes pairs. Give each sample as a list of (query, document).")
    return tensors, label


def _encoded(value: Any, rate: int) -> bytes:
    """A file's bytes, from its name, a PIL image or audio samples."""
    if isinstance(value, (str, os.PathLike)):
        return Path(value).read_bytes()
    if isinstance(value, bytes):
        return value
    content = io.BytesIO()
    if hasattr(value, "save"):
        value.save(content, "PNG")
    else:
        import soundfile

        own = (
            (value.get("raw", value.get("array")), value["sampling_rate"])
            if isinstance(value, Mapping)
            else (value, rate)
        )
        soundfile.write(content, *own, format="WAV", subtype="PCM_32")  # a float file holds the time of writing
    return content.getvalue()
