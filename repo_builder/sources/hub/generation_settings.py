"""The settings that a model's own call generates under. Each is served, changes no text, or is refused by name."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn
from unittest import mock

from repo_builder.errors import UsageError

if TYPE_CHECKING:
    from transformers import Pipeline, PreTrainedModel, WhisperFeatureExtractor

Settings = dict[str, Any]

_SERVED = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("num_beams", "early_stopping", "length_penalty", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("do_sample", "temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
    *("guidance_scale", "watermarking_config", "renormalize_logits", "remove_invalid_values"),
}
_SERVED_FOR_WHISPER = {
    *("language", "task", "prompt_ids", "forced_decoder_ids", "return_timestamps"),
    *("is_multilingual", "lang_to_id", "task_to_id", "no_timestamps_token_id"),
}
#: These decide Whisper's text only where it writes timestamps.
_WITH_TIMESTAMPS = ("max_initial_timestamp_index", "prev_sot_token_id", "condition_on_prev_tokens")
_CHANGE_NO_TEXT = {
    *("transformers_version", "_from_model_config", "tokenizer"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("compile_config", "disable_compile", "max_cache_len", "prefill_chunk_size", "cache_config"),
    # Only for an assistant model, which is refused.
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
    "alignment_heads",  # only for the timestamps of single words, which are refused too
    *_WITH_TIMESTAMPS,
}
_EXACT_CACHES = ("dynamic", "static", "offloaded", "offloaded_static", "sliding_window", "hybrid", "hybrid_chunked")
#: The values at which a setting does nothing.
_NEUTRAL: Settings = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("do_sample", "early_stopping", "renormalize_logits", "remove_invalid_values"), False),
    **dict.fromkeys(("token_healing", "low_memory", "is_assistant", "use_mtp", "return_timestamps"), False),
    **{name: [] for name in ("suppress_tokens", "begin_suppress_tokens")},
    "use_cache": True,
}
_INPUTS = ("input_ids", "input_features", "attention_mask")
_ENCODING = ("add_special_tokens", "truncation", "max_length")
_TEMPLATING = ("tools", "documents", "continue_final_message")
_DECODING = ("skip_special_tokens", "clean_up_tokenization_spaces")


def _refuse(name: str) -> NoReturn:
    raise UsageError(f"the pipeline sets {name}, which would not be served. Leave it out.")


def deciding(model: PreTrainedModel, arguments: Mapping[str, object], *, hears: bool) -> Settings:
    """The settings that decide the text of `model.generate(**arguments)`, as JSON holds them."""
    stated = _stated(model, arguments)
    served = _SERVED | _SERVED_FOR_WHISPER if hears else _SERVED
    settings: Settings = {}
    for name, value in sorted(stated.items()):
        if name in _CHANGE_NO_TEXT or (name in _NEUTRAL and _plain(value) == _NEUTRAL[name]):
            continue
        if name not in served and name in arguments:
            _refuse(name)
        if name not in served:
            raise UsageError(
                f"the generation config sets {name}, which would not be served. Take it out of "
                "generation_config.json, or set it to None in get_model()."
            )
        settings[name] = _plain(value)
    if isinstance(settings.get("temperature"), list):
        _refuse("a temperature for each of several tries")
    if "num_beams" not in settings:
        settings.pop("length_penalty", None)
        settings.pop("early_stopping", None)
    return settings


def with_timestamps(model: PreTrainedModel, arguments: Mapping[str, object]) -> Settings:
    """The further settings that decide the text of a Whisper that writes timestamps."""
    return {name: value for name, value in _stated(model, arguments).items() if name in _WITH_TIMESTAMPS}


def _stated(model: PreTrainedModel, arguments: Mapping[str, object]) -> Settings:
    """All that has a value, as `generate` merges it: the model's config, a config that is passed, other arguments."""
    arguments = dict(arguments)
    stated = _with_values(vars(model.generation_config))
    if passed_config := arguments.pop("generation_config", None):
        stated |= _with_values(vars(passed_config))
    stated |= arguments
    if "top_k" in stated and stated["top_k"] is None:  # as an argument, it turns the default off
        stated["top_k"] = 0
    if stated.get("min_new_tokens") is not None:  # it takes the other's place, even as 0
        stated.pop("min_length", None)
    if stated.get("cache_implementation") in _EXACT_CACHES:
        del stated["cache_implementation"]
    return _with_values(stated)


def _with_values(settings: Mapping[str, object]) -> Settings:
    return {name: value for name, value in settings.items() if value is not None and not name.startswith("_")}


def _plain(value: object) -> object:
    """A setting as JSON holds it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "to_dict"):  # a watermark's config
        return value.to_dict()
    if isinstance(value, dict) and any(isinstance(key, tuple) for key in value):  # sequence_bias has a form as a list
        return [[list(tokens), bias] for tokens, bias in value.items()]
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value


class _Reached(Exception):
    """The pipeline has got as far as `generate`."""


def passed_on(pipeline: Pipeline, prompt: object, **request: object) -> Settings:
    """The arguments that the pipeline gives `generate`: its own defaults, and what it was made with."""
    with mock.patch.object(pipeline.model, "generate", side_effect=_Reached) as generate, contextlib.suppress(_Reached):
        pipeline(prompt, **request)
    return {name: value for name, value in generate.call_args.kwargs.items() if name not in _INPUTS}


def _kept_arguments(pipeline: Pipeline) -> Settings:
    """The pipeline's arguments that it does not pass on to `generate`."""
    arguments = pipeline._preprocess_params | pipeline._postprocess_params
    return {
        name: value for name, value in arguments.items() if name in _ENCODING or name not in pipeline._forward_params
    }


def around_text(pipeline: Pipeline) -> Settings:
    """The fields of `Facts` that say how a text pipeline reads its prompt and words its answer."""
    arguments = _kept_arguments(pipeline)

    def take(*names: str) -> Settings:
        """Move these out of `arguments`. Whatever is left there in the end is refused."""
        taken = {name: arguments.pop(name) for name in names if name in arguments}
        for name, value in taken.items():
            try:
                json.dumps(value)
            except TypeError:
                _refuse(f"{name} to what JSON cannot hold")
        return taken

    encoding = take(*_ENCODING) | take("tokenizer_encode_kwargs").get("tokenizer_encode_kwargs", {})
    decoding = {"skip_special_tokens": True} | take(*_DECODING)
    if getattr(pipeline.tokenizer, "response_template", None):  # it keeps them, for that template to read
        decoding["skip_special_tokens"] = False
    if arguments.get("padding") in (True, False, "longest", "do_not_pad"):  # none of these pads a lone prompt
        del arguments["padding"]
    if "padding" in encoding:
        _refuse("padding")
    returns = getattr(arguments.pop("return_type", None), "name", None)
    if returns == "TENSORS":
        _refuse("return_tensors")
    facts = {
        "encoding": encoding,
        "decoding": decoding,
        "templating": take(*_TEMPLATING),
        "continues_chats": True,
        "prefix": arguments.pop("prefix", ""),
        "echoes": returns == "FULL_TEXT",
    }
    if arguments:
        _refuse(min(arguments))
    return facts


def around_audio(pipeline: Pipeline) -> Settings:
    """The field of `Facts` that says how a speech pipeline cuts a recording."""
    arguments = pipeline._preprocess_params | pipeline._postprocess_params
    seconds = arguments.pop("chunk_length_s", None)
    overlap = arguments.pop("stride_length_s", None)
    has_timestamps = arguments.pop("return_timestamps", None)
    if has_timestamps == "word":
        _refuse("return_timestamps to 'word'")
    if unserved := [name for name, value in arguments.items() if value]:
        _refuse(min(unserved))
    if seconds:
        return {"chunking": chunking(pipeline.feature_extractor, seconds, overlap)}
    config = pipeline.model.generation_config
    can_write_timestamps = (
        hasattr(config, "no_timestamps_token_id") and getattr(config, "return_timestamps", None) is None
    )
    if has_timestamps or can_write_timestamps:
        return {"chunking": ()}
    return {}  # its own call raises for a recording, unless it is told to cut it


def chunking(
    extractor: WhisperFeatureExtractor, seconds: float, overlap: float | Sequence[float] | None = None
) -> tuple[int, ...]:
    """In samples, from a pipeline's `chunk_length_s` and `stride_length_s`."""
    if seconds > extractor.chunk_length:
        raise UsageError(
            f"the pipeline sets chunk_length_s to {seconds}, and would drop what Whisper cannot hear of each chunk. "
            f"Make it {extractor.chunk_length} or less."
        )
    if overlap is None:
        overlap = seconds / 6
    sides = overlap if isinstance(overlap, Sequence) else (overlap, overlap)
    length, left, right = (round(part * extractor.sampling_rate) for part in (seconds, *sides))
    if left + right >= length:
        raise UsageError("the pipeline's stride_length_s leaves nothing of a chunk. Make it shorter.")
    return length, left, right
