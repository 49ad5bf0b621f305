"""CTranslate2, within Triton's `python` backend."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.backends import ctranslate2_int8, engines, generation_exactness, python
from repo_builder.interfaces import (
    Backend,
    ConversionError,
    Job,
    Limits,
    Making,
    NotApplicable,
    Packaging,
    TextGenerator,
)
from repo_builder.runtime.generation_cuda import CUBLAS_PACKAGE, GPU_TOP_K
from repo_builder.system.extras import required

if TYPE_CHECKING:
    from ctranslate2.specs import ModelSpec
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_NO_TOKEN = "<no such token>"
_FOR_TEXT = {"top_p", "min_new_tokens", "suppress_tokens"}
_FOR_WHISPER = {
    *("suppress_tokens", "begin_suppress_tokens", "language", "task", "forced_decoder_ids"),
    *("is_multilingual", "lang_to_id", "task_to_id", "no_timestamps_token_id"),
}
#: What its converter reads from these configs, and transformers has in its code.
_NORMS = {
    "bart": {"normalize_before": False, "normalize_embedding": True},
    "mbart": {"normalize_before": True, "normalize_embedding": True},
    "pegasus": {"normalize_before": True, "normalize_embedding": False},
}


def _followed(generator: TextGenerator) -> set[str]:
    """The generation settings that it applies as transformers does, for this model."""
    config = generator.config
    if generator.facts.kind == "speech":
        return _FOR_WHISPER
    followed = set(_FOR_TEXT)
    if config.get("forced_eos_token_id") in generator.facts.end_tokens:
        followed.add("forced_eos_token_id")
    if generator.facts.kind == "encoder-decoder":
        return followed | _followed_after_a_start_token(generator)
    # Its bans see only the new tokens, where transformers' see the prompt too.
    if all(len(word) == 1 for word in config.get("bad_words_ids", [])):
        followed.add("bad_words_ids")
    return followed


def _followed_after_a_start_token(generator: TextGenerator) -> set[str]:
    """Its penalties and bans do not see the decoder's start token. So they hold only where that cannot matter."""
    config = generator.config
    (start,) = generator.facts.start_tokens
    words = config.get("bad_words_ids", [])
    start_ends = start in generator.facts.end_tokens
    start_is_banned = start in config.get("suppress_tokens", ()) or ([start] in words and not start_ends)
    followed = {"min_length", "forced_bos_token_id"}
    if all(len(word) == 1 or word[0] != start for word in words):
        followed.add("bad_words_ids")
    if start_is_banned:
        followed.add("repetition_penalty")
    if start_is_banned or (start_ends and config.get("no_repeat_ngram_size") != 1):
        followed.add("no_repeat_ngram_size")
    return followed


def unsupported_setting(job: Job, generator: TextGenerator) -> str | None:
    facts = generator.facts
    if not facts.end_tokens:  # it would end at its tokenizer's
        return "an eos_token_id of None"
    if facts.kind == "speech" and (facts.has_timestamps or not facts.chunking):
        return "the rules for Whisper's timestamps"
    if facts.kind == "speech":  # it knows these two by name
        end, no_timestamps = generator.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|notimestamps|>"])
        if list(facts.end_tokens) != [end]:
            return "eos_token_id"
        if facts.start_tokens[-1] != no_timestamps:
            return "no_timestamps_token_id"
    if _is_top_k_limited(job, generator):
        top_k = generator.config.get("top_k", 50)
        if top_k > GPU_TOP_K or (top_k == 0 and "top_p" in generator.config):
            return f"a top_k of {top_k} on a GPU"
    return engines.unsupported_setting(job, generator, _followed(generator))


def _is_top_k_limited(job: Job, generator: TextGenerator) -> bool:
    return job.server.device == "gpu" and generator.model.config.get_text_config().vocab_size > GPU_TOP_K


def _write_files(job: Job, generator: TextGenerator) -> list[str]:
    if setting := unsupported_setting(job, generator):
        raise NotApplicable(f"CTranslate2 is not known to apply {setting} as transformers does")
    compute_type = _compute_type(job, generator)
    _convert(job, generator, compute_type)
    _complete_config(job.folder / "model", generator)
    requirements = engines.pins(generator, "ctranslate2")
    if job.server.device == "gpu":
        requirements += f"{CUBLAS_PACKAGE}\n"  # at any version, since a torch in the same image may pin one
    engines.write(job, generator, "ctranslate2", requirements, dtype=compute_type)
    engines.save_tokenizer(job, generator)
    if not _is_top_k_limited(job, generator):
        return []
    return [f"On a GPU, a request with top_p or top_k draws from at most the {GPU_TOP_K:,} likeliest tokens."]


def _compute_type(job: Job, generator: TextGenerator) -> str:
    if job.precision != "int8":
        return engines.dtype_of(job, generator)
    if job.server.device == "gpu" and generation_exactness.is_16_bit(generator):
        return f"int8_{generator.dtype}"  # what is not quantised keeps the checkpoint's type
    return "int8"


def _convert(job: Job, generator: TextGenerator, compute_type: str) -> None:
    """Convert the very model that gave the reference answers. This runs in a fork, so it may take the model apart."""
    with required("generate", "CTranslate2"):
        from ctranslate2.converters import TransformersConverter

    seven_bits = job.precision == "int8" and job.server.device == "cpu"
    states = ctranslate2_int8.last_states(job, generator) if job.precision == "int8" else None
    model = generator.model
    if compute_type in ("float32", "int8"):
        model.float()
    model.config.update(_NORMS.get(model.config.model_type, {}))

    class Converter(TransformersConverter):  # type: ignore[misc]
        def load_model(self, *_: object, **__: object) -> PreTrainedModel:
            return model

        def load_tokenizer(self, *_: object, **__: object) -> PreTrainedTokenizerBase:
            return generator.tokenizer

        def _load(self) -> ModelSpec:
            spec = super()._load()
            ctranslate2_int8.even_out(spec.decoder, states)
            if seven_bits:
                ctranslate2_int8.quantise(spec)
            return spec

    model.config.save_pretrained(job.scratch)
    converter = Converter(str(job.scratch), trust_remote_code=job.options.trust_code)
    try:
        converter.convert(str(job.folder / "model"), quantization=None if seven_bits else compute_type)
    except ValueError as error:
        if "No conversion is registered" in str(error):
            raise NotApplicable(f"CTranslate2 has no converter for {type(model).__name__}") from None
        raise ConversionError(str(error)) from error


def _complete_config(folder: Path, generator: TextGenerator) -> None:
    """With what the converter leaves out, or takes from another place than transformers does."""
    converted = json.loads((folder / "config.json").read_bytes())
    config = generator.model.config
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    converted["layer_norm_epsilon"] = next(filter(None, epsilons), 1e-5)
    if generator.facts.kind == "speech":
        converted["suppress_ids_begin"] = generator.config.get("begin_suppress_tokens", [])
    elif generator.facts.kind == "encoder-decoder":
        names = json.loads(next(folder.glob("*vocabulary.json")).read_bytes())
        converted["decoder_start_token"] = names[generator.facts.start_tokens[0]]
        # It answers nothing to a prompt of only the tokens that these name.
        converted["bos_token"] = converted["eos_token"] = _NO_TOKEN
    for name in ("bos_token", "eos_token", "unk_token"):  # a tokenizer may lack one, and it cannot load a null
        if converted.get(name, "") is None:
            converted[name] = _NO_TOKEN
    (folder / "config.json").write_text(json.dumps(converted))


BACKEND = Backend(
    name="ctranslate2",
    triton_name="python",
    takes="writer",
    served_as=python.BACKEND.served_as,
    # No request joins its batch, so it is for the models that a running batch does not take.
    making=Making(write_files=_write_files, key=lambda job: job.server.device, is_spare=True, listed=False),
    limits=Limits(dtypes=python.BACKEND.limits.dtypes, takes_any_call=True, unsupported="needs cuBLAS 12"),
    packaging=Packaging(runs_code=True),
)
