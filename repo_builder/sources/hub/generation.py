"""A transformers model that generates text: with its tokenizer or processor, in a pipeline, or by name."""

import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Exported, Input, Job, LoadedModel, Parameters, Route, Source, TextGenerator, When
from repo_builder.options import ModelOptions
from repo_builder.runtime.generation_facts import Facts
from repo_builder.sources.hub import generation_limits, generation_settings
from repo_builder.sources.hub.generation_settings import Settings
from repo_builder.sources.torch import module
from repo_builder.tables import later
from repo_builder.worker.user_code import running

_PROMPTS = ("The train left an hour late, and", "Thanks!", "Is there a cheaper plan for small teams?", "Water boils at")


def writer_of(model: Any, processor: Any, origin: str | None = None) -> TextGenerator:
    """For a model that is called as `model.generate(**processor(prompt))`."""
    return _writer(model, processor, {}, {}, origin=origin)


def of_pipeline(pipeline: Any) -> TextGenerator | None:
    """With all that its own call has: the settings that it was made with, and its defaults."""
    with running("the pipeline cannot be called"):
        if type(pipeline).__name__ == "TextGenerationPipeline":
            around = generation_settings.around_text(pipeline)
            # It passes on its defaults for sampling only if it samples.
            arguments = generation_settings.passed_on(pipeline, "a", do_sample=True)
            del arguments["do_sample"]
            arguments |= generation_settings.passed_on(pipeline, "a")
        elif getattr(pipeline, "type", "") == "seq2seq_whisper":
            around = generation_settings.around_audio(pipeline)
            arguments = generation_settings.passed_on(pipeline, np.zeros(1600, np.float32))
        else:
            return None
    on_cpu = copy.copy(pipeline)  # it moves its inputs to its device, and the reference is made on a CPU
    on_cpu.device = pipeline.model.cpu().device
    return _writer(pipeline.model, pipeline, arguments, around, pipeline=on_cpu)


def _writer(
    model: Any, processor: Any, arguments: Settings, around: Settings, origin: str | None = None, pipeline: Any = None
) -> TextGenerator:
    """`arguments` are what `generate` is given, and `around` has the fields of `Facts` that a pipeline decides."""
    kind = _kind(model, processor)
    tokenizer = getattr(processor, "tokenizer", processor)
    config = generation_settings.deciding(model, arguments, hears=kind == "speech")
    ends = config.get("eos_token_id", [])
    facts = Facts(
        kind,
        limit=generation_limits.context_limit(model, tokenizer),
        max_new_tokens=config.pop("max_new_tokens", None),
        max_length=config.pop("max_length", None),
        end_tokens=ends if isinstance(ends, list) else [ends],
        samples=config.pop("do_sample", False),
        **around,
    )
    if kind == "speech":
        facts = _for_whisper(facts, config, model)
    elif kind == "encoder-decoder":
        start = config.get("decoder_start_token_id", config.get("bos_token_id"))
        limit = generation_limits.context_limit(model, tokenizer, of_encoder=True)
        facts = replace(facts, start_tokens=[start], encoder_limit=limit)
    elif "bos_token_id" in config:
        start = [config["bos_token_id"]]
        if not (pipeline and facts.decoded(tokenizer, start)):  # or its text for an empty prompt starts with this
            facts = replace(facts, start_tokens=start)
    extractor = processor.feature_extractor if kind == "speech" else None
    thresholds = generation_limits.thresholds(model, max(facts.limit or 0, facts.encoder_limit or 0))
    return TextGenerator(model.cpu().eval(), tokenizer, extractor, facts, config, thresholds, origin, pipeline)


def _kind(model: Any, processor: Any) -> str:
    if model.main_input_name == "input_features":
        if getattr(processor, "feature_extractor", None) is None or model.config.model_type != "whisper":
            raise UsageError("of the models that transcribe, only Whisper is served. Give it with its processor.")
        return "speech"
    if model.main_input_name != "input_ids":
        raise UsageError(f"the model takes {model.main_input_name}, and generation takes text or audio. Wrap it.")
    return "encoder-decoder" if model.config.is_encoder_decoder else "decoder"


def _for_whisper(facts: Facts, config: Settings, model: Any) -> Facts:
    """It starts from any prompt, its start token, a language, a task, and the token that turns timestamps off."""
    tokens = [*config.get("prompt_ids", ()), config.get("decoder_start_token_id"), *_language_and_task(config, model)]
    if (last := config.get("no_timestamps_token_id")) is None:
        return replace(facts, start_tokens=tokens)
    if tokens[-1] != last:
        tokens.append(last)
    return replace(facts, start_tokens=tokens, first_timestamp=last + 1)


def _language_and_task(config: Settings, model: Any) -> list[int | None]:
    """None stands for the language that it detects."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    languages = config.get("lang_to_id", {})
    if "language" in config or "task" in config:
        language = str(config.get("language", "")).lower()
        code = TO_LANGUAGE_CODE.get(language, language.strip("<|>"))
        return [languages.get(f"<|{code}|>"), config.get("task_to_id", {}).get(config.get("task", "transcribe"))]
    forced = config.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None)
    tokens = [token for _, token in forced] if forced and forced[0][0] == 1 else []
    if languages:
        return tokens or [None]
    return [token for token in tokens if token is not None]


def _open(given: Any) -> TextGenerator | None:
    if isinstance(given, tuple) and len(given) == 2 and "transformers" in sys.modules:
        for model, processor in (given, given[::-1]):
            if (
                hasattr(model, "generation_config")
                and hasattr(model, "generate")
                and hasattr(processor, "batch_decode")
            ):
                return writer_of(model, processor)
    return given if isinstance(given, TextGenerator) else None


def _parameters(writer: TextGenerator) -> Parameters:
    names = [writer.facts.takes]
    return Parameters(names, names, names)


def adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    writer = loaded_model.model
    if stages := loaded_model.code.hooks.keys() & {"get_preprocess", "get_postprocess"} or options.state:
        raise UsageError(
            f"a model that generates text takes no {'--state' if options.state else min(stages)}. Leave it out."
        )
    notes = [f"The task is text generation{f', and the model {writer.origin}' if writer.origin else ''}."]
    if writer.facts.samples:
        notes.append("The model's own call samples. So does a request with do_sample, a temperature or a seed.")
    rate = writer.extractor.sampling_rate if writer.extractor else 0
    examples = later(f"{__package__}.samples:sweeps")(rate) if rate else _PROMPTS
    inputs = (Input(writer.facts.takes, "bytes" if rate else "str", (-1,), examples=examples),)
    loaded_model = replace(
        loaded_model,
        source=SOURCE,
        origin=writer.origin,
        notes=(*loaded_model.notes, *notes),
        io=replace(loaded_model.io, inputs=inputs),
        judging=replace(loaded_model.judging, judge=writer),
    )
    return loaded_model.with_samples(partial(later(f"{__package__}.samples:as_tensors"), inputs, rate, options.label))


def _as_it_is(job: Job) -> Exported:
    return Exported(job.network.loaded_model.model)


def _routes(*precisions: str, on_gpu: Sequence[str] = ()) -> tuple[Route, ...]:
    anywhere = (Route("", _as_it_is, precision) for precision in precisions)
    return *anywhere, *(Route("", _as_it_is, precision, when=When(devices=("gpu",))) for precision in on_gpu)


def _identity(native: Any, _: Any) -> object:
    writer = native.model
    tokenizer = writer.tokenizer.backend_tokenizer.to_str() if writer.tokenizer.is_fast else writer.tokenizer
    settings = (
        writer.config,
        writer.model.config.to_json_string(),
        writer.model.config._attn_implementation,
        str(writer.extractor),
        writer.tokenizer.chat_template,
        writer.tokenizer.clean_up_tokenization_spaces,
        writer.tokenizer.truncation_side,
        writer.tokenizer.model_max_length,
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
