"""CTranslate2, within Triton's `python` backend."""

import json
from pathlib import Path
from typing import Any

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
from repo_builder.system.extras import required

_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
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


def _followed(writer: TextGenerator) -> set[str]:
    """Its penalties and bans see only the new tokens, where transformers' see a prompt or a start token too."""
    config, facts = writer.config, writer.facts
    if facts.kind == "speech":
        return _FOR_WHISPER
    followed = set(_FOR_TEXT)
    if config.get("forced_eos_token_id") in facts.end_tokens:
        followed.add("forced_eos_token_id")
    words = config.get("bad_words_ids", [])
    if facts.kind == "decoder":
        return followed | {"bad_words_ids"} if all(len(word) == 1 for word in words) else followed
    (start,) = facts.start_tokens
    is_banned = start in config.get("suppress_tokens", ()) or ([start] in words and start not in facts.end_tokens)
    if all(len(word) == 1 or word[0] != start for word in words):
        followed.add("bad_words_ids")
    if is_banned:
        followed.add("repetition_penalty")
    if is_banned or (start in facts.end_tokens and config.get("no_repeat_ngram_size") != 1):
        followed.add("no_repeat_ngram_size")
    return followed | {"min_length", "forced_bos_token_id"}


def unsupported(writer: TextGenerator, precision: str) -> str | None:
    if not writer.facts.end_tokens:  # it would end at its tokenizer's
        return "an eos_token_id of None"
    if writer.facts.kind == "speech":  # it knows these two by name
        end, last = writer.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|notimestamps|>"])
        if list(writer.facts.end_tokens) != [end]:
            return "eos_token_id"
        if writer.facts.start_tokens[-1] != last:
            return "no_timestamps_token_id"
    return generation_exactness.unsupported(writer, _followed(writer), precision)


def _write_files(job: Job, writer: TextGenerator) -> None:
    with required("generate", "CTranslate2"):
        from ctranslate2.converters import TransformersConverter

    if setting := unsupported(writer, job.precision):
        raise NotApplicable(f"CTranslate2 is not known to apply {setting} as transformers does")
    writer.model.config.update(_NORMS.get(writer.model.config.model_type, {}))

    seven_bits = job.precision == "int8" and job.server.device == "cpu"

    class Converter(TransformersConverter):  # type: ignore[misc]
        """On the very model that gave the reference answers. It runs in a fork, so it may change the weights."""

        def load_model(self, *_: Any, **__: Any) -> Any:
            return writer.model.float()

        def load_tokenizer(self, *_: Any, **__: Any) -> Any:
            return writer.tokenizer

        def _load(self) -> Any:
            states = ctranslate2_int8.last_states(job, writer) if job.precision == "int8" else None
            spec = super()._load()
            ctranslate2_int8.even_out(spec.decoder, states)
            if seven_bits:
                ctranslate2_int8.quantise(spec)
            return spec

    writer.model.config.save_pretrained(job.scratch)
    converter, folder = Converter(str(job.scratch), trust_remote_code=job.gate.options.trust_code), job.folder / "model"
    try:
        converter.convert(str(folder), quantization=None if seven_bits else _TYPES[job.precision])
    except ValueError as error:
        if "No conversion is registered" in str(error):
            raise NotApplicable(f"CTranslate2 has no converter for {type(writer.model).__name__}") from None
        raise ConversionError(str(error)) from error
    _complete_config(folder, writer)
    engines.write(job, writer, "ctranslate2", _TYPES[job.precision], {"ctranslate2"})


def _complete_config(folder: Path, writer: TextGenerator) -> None:
    """With what the converter leaves out, or takes from another place than transformers does."""
    own, config = json.loads((folder / "config.json").read_bytes()), writer.model.config
    epsilons = (getattr(config, name, None) for name in ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"))
    own["layer_norm_epsilon"] = next(filter(None, epsilons), 1e-5)
    if writer.facts.kind == "speech":
        own["suppress_ids_begin"] = writer.config.get("begin_suppress_tokens", [])
    elif writer.facts.kind == "encoder-decoder":
        names = json.loads(next(folder.glob("*vocabulary.json")).read_bytes())
        own["decoder_start_token"] = names[writer.facts.start_tokens[0]]
        # It answers nothing to a prompt of only the tokens that these name.
        own |= dict.fromkeys(("bos_token", "eos_token"), "<no such token>")
    (folder / "config.json").write_text(json.dumps(own))


BACKEND = Backend(
    name="ctranslate2",
    triton_name="python",
    takes="writer",
    settings=python.BACKEND.settings,
    making=Making(write_files=_write_files, key=lambda job: job.server.device, listed=False),
    limits=Limits(dtypes=python.BACKEND.limits.dtypes, takes_any_call=True),
    packaging=Packaging(runs_code=True),
)
