"""A transformers model that generates text: with its tokenizer or processor, in a pipeline, or by name."""

import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.interfaces import Exported, Input, Job, Parameters, Route, Source, Subject, Writer
from repo_builder.options import ModelOptions
from repo_builder.runtime.generation import Facts
from repo_builder.sources.torch import module
from repo_builder.tables import later

_DEFAULT_TOKENS = 128
_PROMPTS = ("The train left an hour late, and", "Thanks!", "Is there a cheaper plan for small teams?", "Water boils at")
_UNSERVED = {
    "prefix_length": "prefix would not be served. Leave it out, and put it in the prompts",
    "stop_strings": "stop strings would not be served. Leave them out, and send `stop` with each request",
    "return_timestamps": "timestamps would not be served. Leave out return_timestamps",
}


def writer_of(model: Any, processor: Any, origin: str | None = None) -> Writer:
    tokenizer, extractor = getattr(processor, "tokenizer", processor), getattr(processor, "feature_extractor", None)
    hears = model.main_input_name == "input_features"
    if hears and (extractor is None or model.config.model_type != "whisper"):
        raise UsageError("of the models that transcribe, only Whisper is served. Give it with its processor.")
    if not hears and model.main_input_name != "input_ids":
        raise UsageError(f"the model takes {model.main_input_name}, and generation takes text or audio. Wrap it.")
    kind = "speech" if hears else "encoder-decoder" if model.config.is_encoder_decoder else "decoder"
    own, config = model.config.get_text_config(), model.generation_config
    sizes = (getattr(own, name, None) for name in ("max_target_positions", "max_position_embeddings", "n_positions"))
    limit = next(filter(None, sizes), tokenizer.model_max_length if tokenizer.model_max_length < 1e8 else None)
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    length = None if config.max_new_tokens or config.max_length == 20 else config.max_length  # 20 is the library's
    tokens, ends = config.max_new_tokens or _DEFAULT_TOKENS, [token for token in ends if token is not None]
    facts = Facts(kind, limit, tokens, length, ends, config.forced_eos_token_id is not None)
    return Writer(model.cpu().eval(), tokenizer, extractor if hears else None, facts, origin)


def of_pipeline(pipeline: Any) -> Writer | None:
    """With the settings that the pipeline was given, and not those that it has by default."""
    model = pipeline.model
    if type(pipeline).__name__ != "TextGenerationPipeline" and getattr(pipeline, "type", "") != "seq2seq_whisper":
        return None
    if hasattr(pipeline, "generation_config"):  # early releases of transformers 5 merge them with their defaults
        usual, own = (c.to_diff_dict() for c in (pipeline._default_generation_config, pipeline.generation_config))
        stated = {name: value for name, value in own.items() if usual.get(name) != value}
    else:
        stated = dict(pipeline._generate_kwargs)
    stated |= pipeline._forward_params | pipeline._forward_params.get("generate_kwargs", {})
    stated = whole.to_diff_dict() | stated if (whole := stated.pop("generation_config", None)) else stated
    if unserved := [words for name, words in _UNSERVED.items() if stated.get(name)]:
        raise UsageError(f"the pipeline's {unserved[0]}.")
    model.generation_config = copy.deepcopy(model.generation_config)
    for name, value in stated.items():
        if hasattr(model.generation_config, name) or name in ("language", "task"):
            setattr(model.generation_config, name, value)
    return writer_of(model, pipeline)


def _open(given: Any) -> Writer | None:
    if isinstance(given, tuple) and len(given) == 2 and "transformers" in sys.modules:
        for model, processor in (given, given[::-1]):
            if (
                hasattr(model, "generation_config")
                and hasattr(model, "generate")
                and hasattr(processor, "batch_decode")
            ):
                return writer_of(model, processor)
    return given if isinstance(given, Writer) else None


def _parameters(writer: Writer) -> Parameters:
    names = [writer.facts.takes]
    return Parameters(names, names, names)


def adapt(subject: Subject, options: ModelOptions) -> Subject:
    writer, config = subject.model, subject.model.config
    if stages := subject.hooks.keys() & {"get_preprocess", "get_postprocess"} or options.state:
        raise UsageError(
            f"a model that generates text takes no {'--state' if options.state else min(stages)}. Leave it out."
        )
    notes = [f"The task is text generation{f', and the model {writer.origin}' if writer.origin else ''}."]
    if ways := ["samples"] * bool(config.get("do_sample")) + ["uses beams"] * (config.get("num_beams", 1) > 1):
        notes.append(
            f"The model's own config {' and '.join(ways)}. It is served greedily unless a request says otherwise."
        )
    config = writer.model.generation_config  # transformers refuses to save settings that greedy decoding leaves unused
    for name in (
        "do_sample",
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "typical_p",
        "num_beams",
        "length_penalty",
        "early_stopping",
        "num_return_sequences",
    ):
        setattr(config, name, None)
    rate = writer.extractor.sampling_rate if writer.extractor else 0
    examples = later(f"{__package__}.tasks:sweeps")(rate) if rate else _PROMPTS
    inputs = (Input(writer.facts.takes, "bytes" if rate else "str", (-1,), examples=examples),)
    subject = replace(
        subject, source=SOURCE, inputs=inputs, judge=writer, origin=writer.origin, notes=(*subject.notes, *notes)
    )
    return subject.with_samples(partial(later(f"{__package__}.tasks:as_tensors"), inputs, rate, options.label))


def _as_it_is(job: Job) -> Exported:
    return Exported(job.network.subject.model)


def _routes(*precisions: str, on_gpu: Sequence[str] = ()) -> tuple[Route, ...]:
    anywhere = (Route("", _as_it_is, precision) for precision in precisions)
    return *anywhere, *(Route("", _as_it_is, precision, devices=("gpu",)) for precision in on_gpu)


def _identity(native: Any, _: Any) -> object:
    writer = native.model
    tokenizer = writer.tokenizer.backend_tokenizer.to_str() if writer.tokenizer.is_fast else writer.tokenizer
    settings = (
        writer.config,
        writer.model.config.to_json_string(),
        str(writer.extractor),
        writer.tokenizer.chat_template,
    )
    return type(writer.model), [*writer.model.state_dict().items()], tokenizer, settings, writer.facts


SOURCE = Source(
    name="generation",
    noun="a model that generates text",
    open=_open,
    parameters=_parameters,
    adapt=adapt,
    identity=_identity,
    weights=lambda writer: module.SOURCE.weights(writer.model),
    tensors="torch",
    text_lists=True,
    exports={
        "callable": _routes("fp32", "bf16", on_gpu=["fp16"]),
        "writer": _routes("fp32", "int8", on_gpu=["fp16", "bf16"]),
        "hub writer": _routes(on_gpu=["fp32", "fp16", "bf16"]),
    },
)
