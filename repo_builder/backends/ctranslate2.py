"""CTranslate2, within Triton's `python` backend."""

import json
from typing import Any

from repo_builder.backends import ctranslate2_int8, engines, python
from repo_builder.interfaces import Backend, ConversionError, Job, NotApplicable, Writer
from repo_builder.system.extras import required

_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "int8": "int8"}
# Its penalties see only what it has generated, where transformers' see a decoder's prompt too.
_FOLLOWED = {
    "decoder": {"min_new_tokens", "suppress_tokens", "bad_words_ids"},
    "encoder-decoder": {
        *("min_new_tokens", "min_length", "suppress_tokens", "bad_words_ids", "forced_bos_token_id"),
        *("repetition_penalty", "no_repeat_ngram_size"),
    },
    "speech": {"suppress_tokens", "begin_suppress_tokens", "repetition_penalty", "no_repeat_ngram_size"},
}


def _adopt(job: Job, writer: Writer) -> None:
    with required("generate", "CTranslate2"):
        from ctranslate2.converters import TransformersConverter

    if setting := engines.unfollowed(writer, _FOLLOWED[writer.facts.kind]):
        raise NotApplicable(f"CTranslate2 cannot apply {setting} as transformers does")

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
    config, own = writer.config, json.loads((folder / "config.json").read_bytes())
    if writer.facts.kind == "speech":
        config["language_and_task"] = _language_and_task(config)
        own["suppress_ids_begin"] = config.get("begin_suppress_tokens", [])
    elif writer.facts.kind == "encoder-decoder":  # it answers nothing to a prompt of only the tokens that these name
        own |= dict.fromkeys(("bos_token", "eos_token"), "<no such token>")
    (folder / "config.json").write_text(json.dumps(own))
    engines.write(job, writer, "ctranslate2", _TYPES[job.precision], {"ctranslate2"}, config)


def _language_and_task(config: dict[str, Any]) -> list[int | None]:
    """The tokens after Whisper's first. None stands for the language that it detects."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if not config.get("lang_to_id") or config.get("is_multilingual") is False:
        return []
    language, forced = config.get("language", "").lower(), dict(config.get("forced_decoder_ids") or ())
    token = config["lang_to_id"].get(f"<|{TO_LANGUAGE_CODE.get(language, language.strip('<|>'))}|>")
    if language or config.get("task"):
        return [token, config["task_to_id"][config.get("task", "transcribe")]]
    return [forced.get(1), *([forced[2]] if 2 in forced else [])]


BACKEND = Backend(
    name="ctranslate2",
    triton_name="python",
    takes="writer",
    adopt=_adopt,
    key=lambda job: job.server.device,
    settings=python.BACKEND.settings,
    dtypes=python.BACKEND.dtypes,
    listed=False,
    runs_code=True,
    takes_any_call=True,
)
