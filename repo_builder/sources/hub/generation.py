"""A transformers model that generates text: with its tokenizer or processor, in a pipeline, or by name."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from repo_builder.errors import UsageError
from repo_builder.interfaces import Exported, Input, Job, LoadedModel, Parameters, Route, Source, TextGenerator, When
from repo_builder.options import LEAST_CAPABILITY, ModelOptions
from repo_builder.runtime.generation_facts import Facts
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.hub import adapters, generation_limits, generation_settings
from repo_builder.sources.hub.generation_settings import Settings
from repo_builder.sources.torch import module
from repo_builder.tables import later
from repo_builder.worker.user_code import running

if TYPE_CHECKING:
    from transformers import Pipeline, PreTrainedModel

_PROMPTS = ("The train left an hour late, and", "Thanks!", "Is there a cheaper plan for small teams?", "Water boils at")


def writer_of(model: PreTrainedModel, processor: object, origin: str | None = None) -> TextGenerator:
    """For a model that is called as `model.generate(**processor(prompt))`."""
    return _generator(model, processor, {}, {}, origin=origin)


def of_pipeline(pipeline: Pipeline) -> TextGenerator | None:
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
    on_cpu = copy.copy(pipeline)  # it moves its inputs to its device, and the model is kept on the host
    on_cpu.device = pipeline.model.cpu().device
    return _generator(pipeline.model, pipeline, arguments, around, pipeline=on_cpu)


def _generator(
    model: PreTrainedModel,
    processor: Any,
    arguments: Settings,
    around: Settings,
    origin: str | None = None,
    pipeline: Pipeline | None = None,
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
        forces_an_end="forced_eos_token_id" in config,
        **around,
    )
    extractor = None
    if kind == "speech":
        extractor = processor.feature_extractor
        if "chunking" not in around:
            facts = replace(facts, chunking=generation_settings.chunking(extractor, extractor.chunk_length))
        facts = replace(_for_whisper(facts, config, model), start_by_language=_start_by_language(facts, config, model))
        if facts.has_timestamps or not facts.chunking:
            config |= generation_settings.with_timestamps(model, arguments)
    elif kind == "encoder-decoder":
        start = config.get("decoder_start_token_id", config.get("bos_token_id"))
        limit = generation_limits.context_limit(model, tokenizer, of_encoder=True)
        facts = replace(facts, start_tokens=[start], encoder_limit=limit)
    elif "bos_token_id" in config:
        start = [config["bos_token_id"]]
        if not (pipeline and facts.decoded(tokenizer, start)):  # or its text for an empty prompt starts with this
            facts = replace(facts, start_tokens=start)
    thresholds = generation_limits.thresholds(model, max(facts.limit or 0, facts.encoder_limit or 0))
    return TextGenerator(model.cpu().eval(), tokenizer, extractor, facts, config, thresholds, origin, pipeline)


def _kind(model: PreTrainedModel, processor: object) -> str:
    if model.main_input_name == "input_features":
        if getattr(processor, "feature_extractor", None) is None or model.config.model_type != "whisper":
            raise UsageError("of the models that transcribe, only Whisper is served. Give it with its processor.")
        return "speech"
    if model.main_input_name != "input_ids":
        raise UsageError(f"the model takes {model.main_input_name}, and generation takes text or audio. Wrap it.")
    if model.config.is_encoder_decoder:
        return "encoder-decoder"
    return "decoder"


def _for_whisper(facts: Facts, config: Settings, model: PreTrainedModel) -> Facts:
    """It starts from any prompt, its start token, a language, a task, and the token that turns timestamps off."""
    tokens = [*config.get("prompt_ids", ()), config.get("decoder_start_token_id"), *_language_and_task(config, model)]
    if (last := config.get("no_timestamps_token_id")) is None:
        return replace(facts, start_tokens=tokens)
    if config.get("return_timestamps"):
        return replace(facts, start_tokens=[token for token in tokens if token != last], has_timestamps=True)
    if tokens[-1] != last:
        tokens.append(last)
    return replace(facts, start_tokens=tokens, first_timestamp=last + 1)


def _start_by_language(facts: Facts, config: Settings, model: PreTrainedModel) -> dict[str, Sequence[int | None]]:
    """As where `generate` is called with each `language`."""
    if config.get("is_multilingual") is False or "task_to_id" not in config:
        return {}
    codes = [token.strip("<|>") for token in config.get("lang_to_id", {})]
    return {code: _for_whisper(facts, {**config, "language": code}, model).start_tokens for code in codes}


def _language_and_task(config: Settings, model: PreTrainedModel) -> list[int | None]:
    """None stands for the language that it detects."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    languages = config.get("lang_to_id", {})
    if "language" in config or "task" in config:
        language = str(config.get("language", "")).lower()
        code = TO_LANGUAGE_CODE.get(language, language.strip("<|>"))
        return [languages.get(f"<|{code}|>"), config.get("task_to_id", {}).get(config.get("task", "transcribe"))]
    forced = config.get("forced_decoder_ids") or getattr(model.config, "forced_decoder_ids", None)
    tokens = []
    if forced and forced[0][0] == 1:  # each entry is a position and its token
        tokens = [token for _, token in forced]
    if languages:
        return tokens or [None]
    return [token for token in tokens if token is not None]


def _open(given: object) -> TextGenerator | None:
    if isinstance(given, TextGenerator):
        return given
    if isinstance(given, tuple) and len(given) == 2 and "transformers" in sys.modules:
        for model, processor in (given, given[::-1]):
            can_generate = hasattr(model, "generation_config") and hasattr(model, "generate")
            if can_generate and hasattr(processor, "batch_decode"):
                return writer_of(model, processor)
    return None


def _parameters(generator: TextGenerator) -> Parameters:
    names = [generator.facts.takes]
    return Parameters(names, names, names)


def adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    generator = loaded_model.model
    if options.state:
        raise UsageError("a model that generates text takes no --state. Leave it out.")
    if stages := loaded_model.code.hooks.keys() & {"get_preprocess", "get_postprocess"}:
        raise UsageError(f"a model that generates text takes no {min(stages)}. Leave it out.")
    if adapters.has_adapters(generator.model) and (reason := adapters.why_not_merged(generator.model)):
        raise UsageError(
            f"the engines serve an adapter only once it is merged, and this one cannot be, because {reason}. Return "
            "a function that calls it from get_model(), or train one such as LoRA."
        )
    if generator.extractor:
        rate = generator.extractor.sampling_rate
        prompt = Input(generator.facts.takes, "bytes", (-1,), examples=later(f"{__package__}.samples:sweeps")(rate))
    else:
        rate = 0
        prompt = Input(generator.facts.takes, "str", (-1,), examples=_PROMPTS)
    loaded_model = replace(
        loaded_model.with_inputs([prompt]),
        source=SOURCE,
        origin=generator.origin,
        notes=(*loaded_model.notes, *_notes(generator)),
        judging=replace(loaded_model.judging, judge=generator),
    )
    as_tensors = later(f"{__package__}.samples:as_tensors")
    return loaded_model.with_samples(partial(as_tensors, (prompt,), rate, options.label))


def _notes(generator: TextGenerator) -> Iterator[str]:
    if generator.origin:
        yield f"The task is text generation, and the model {generator.origin}."
    else:
        yield "The task is text generation."
    if adapters.has_adapters(generator.model):
        yield adapters.note_on_merging(generator.model)
    if generator.extractor:
        yield _note_on_recordings(generator.facts, generator.extractor.sampling_rate)
    if generator.facts.has_timestamps:
        yield "Its timestamps decide its text, and only the text is sent."
    if generator.facts.samples:
        yield "The model's own call samples. So does a request with do_sample, a temperature or a seed."


def _note_on_recordings(facts: Facts, rate: int) -> str:
    if facts.chunking:
        return f"A recording is heard in chunks of {facts.chunking[0] / rate:g} s, which overlap."
    return (
        "A recording is heard in sequence, as by its pipeline. With chunk_length_s, other engines could serve it too."
    )


def _to_serve(generator: TextGenerator) -> TextGenerator:
    """With any adapter merged. No engine may then fetch the model by its name."""
    if not adapters.has_adapters(generator.model):
        return generator
    model = later(f"{__package__}.merging:merged")(generator.model)
    return replace(generator, model=model, origin=None, pipeline=None)


def _as_it_is(job: Job) -> Exported:
    return Exported(_to_serve(job.network.loaded_model.model))


def _route(precision: str, *devices: str) -> Route:
    return Route("", _as_it_is, precision, when=When(devices=devices))


def _halved_on_a_gpu(precision: str) -> Route:
    """There, a 16-bit model runs in its own type at full precision already."""
    return Route("", _as_it_is, precision, when=When(devices=("gpu",), suits=module.is_wider_than_16_bits))


_HALVED = (_halved_on_a_gpu("fp16"), _halved_on_a_gpu("bf16"))
#: For a GPU these wait a round, to see whether vLLM serves the model. A CPU has faster engines, so must name them.
_IN_A_RUNNING_BATCH = (
    _route("fp32", "cpu"),
    *(replace(route, when=replace(route.when, round=1)) for route in (_route("fp32", "gpu"), *_HALVED)),
)
_IN_TF32 = Route(
    "",
    _as_it_is,
    "tf32",
    when=When(devices=("gpu",), least_capability=LEAST_CAPABILITY["tf32"], suits=module.is_wider_than_16_bits),
)


def _identity(native: NativeModel, _sample: Arrays) -> object:
    generator = _to_serve(native.model)
    tokenizer = generator.tokenizer.backend_tokenizer.to_str() if generator.tokenizer.is_fast else generator.tokenizer
    settings = (
        generator.config,
        generator.model.config.to_json_string(),
        generator.model.config._attn_implementation,
        str(generator.extractor),
        generator.tokenizer.chat_template,
        generator.tokenizer.clean_up_tokenization_spaces,
        generator.tokenizer.truncation_side,
        generator.tokenizer.model_max_length,
    )
    return type(generator.model), [*generator.model.state_dict().items()], tokenizer, settings, generator.facts


SOURCE = Source(
    name="generation",
    noun="a model that generates text",
    open=_open,
    parameters=_parameters,
    adapt=adapt,
    identity=_identity,
    weights=lambda generator: module.SOURCE.weights(generator.model),
    tensors="torch",
    text_lists=True,
    exports={
        "callable": (_route("fp32", "cpu", "gpu"), _route("bf16", "cpu"), _IN_TF32, *_HALVED),
        "writer": (_route("fp32", "cpu", "gpu"), _route("int8", "cpu", "gpu"), *_HALVED),
        "continuous writer": _IN_A_RUNNING_BATCH,
        "hub writer": (_route("fp32", "gpu"), *_HALVED),
    },
)
