"""What an engine other than transformers is known to compute exactly. Whatever is not listed here keeps it out.

Probes reach only so far into a context, and compare only the likeliest token. So they cannot be what shows that an
engine has a model's window, rope scaling or soft cap.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from repo_builder.interfaces import TextGenerator

if TYPE_CHECKING:
    from transformers import PreTrainedModel

#: Of a generation config: what every engine applies, or what changes no choice of a token.
_ALWAYS_FOLLOWED = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"),
    *("temperature", "top_k", "renormalize_logits"),
}
#: Of a model's config: what only names it, trains it, or belongs to another head.
_NO_PART_IN_GENERATION = re.compile(
    r"_.*|.*(drop|dropout|_token_id|label|label2id)|(summary|mask|output|init|initializer|classifier)_.*|architectures"
    r"|dtype|model_type|problem_type|return_dict|transformers_version|use_cache|chunk_size_feed_forward"
    r"|pretraining_tp|slow_but_exact|reorder_and_upcast_attn|n_ctx|apply_spec_augment|median_filter_width"
    r"|(begin_)?suppress_tokens|forced_decoder_ids|max_length|use_weighted_layer_sum"
)

_GPT = "n_positions n_embd n_layer n_head n_inner activation_function layer_norm_epsilon"
_STACK = "hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings"
_LLAMA = f"{_STACK} num_key_value_heads rms_norm_eps"
_T5 = (
    "d_model d_kv d_ff num_layers num_decoder_layers num_heads layer_norm_epsilon scale_decoder_outputs "
    "relative_attention_num_buckets relative_attention_max_distance feed_forward_proj dense_act_fn is_gated_act"
)
_SIDES = (
    "d_model encoder_layers encoder_ffn_dim encoder_attention_heads decoder_layers decoder_ffn_dim num_hidden_layers"
)
_BART = f"{_SIDES} max_position_embeddings activation_function scale_embedding"
#: For each architecture, the fields of its config that may have any value. The others must have their defaults.
_FREE = {
    "GPT2LMHeadModel": _GPT,
    "GPTJForCausalLM": f"{_GPT} rotary_dim",
    "CodeGenForCausalLM": f"{_GPT} rotary_dim",
    "GPTBigCodeForCausalLM": _GPT,
    "GPTNeoXForCausalLM": f"{_STACK} hidden_act layer_norm_eps use_parallel_residual",
    "OPTForCausalLM": f"{_STACK} ffn_dim word_embed_proj_dim activation_function do_layer_norm_before",
    "BloomForCausalLM": "hidden_size n_layer n_head layer_norm_epsilon",
    "FalconForCausalLM": f"{_STACK} ffn_hidden_size num_kv_heads layer_norm_epsilon",
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": f"{_LLAMA} head_dim",
    "Qwen2ForCausalLM": f"{_LLAMA} max_window_layers",
    "Qwen3ForCausalLM": f"{_LLAMA} max_window_layers head_dim",
    "GemmaForCausalLM": f"{_LLAMA} head_dim",
    "Phi3ForCausalLM": f"{_LLAMA} original_max_position_embeddings",
    "T5ForConditionalGeneration": f"{_T5} n_positions",
    "MT5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _BART,
    "MBartForConditionalGeneration": _BART,
    "PegasusForConditionalGeneration": _BART,
    "WhisperForConditionalGeneration": f"{_SIDES} decoder_attention_heads num_mel_bins max_target_positions",
}
#: For each architecture, the kinds of rope that may have any parameters. The others must have their default rope.
_ROPES = {
    "LlamaForCausalLM": ("default", "linear", "llama3"),
    **dict.fromkeys(("MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"), ("default", "linear")),
    "Phi3ForCausalLM": ("default",),
}
_ACTIVATIONS = ("relu", "silu", "swish", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_ROPE_PARAMETERS = {
    *("rope_type", "type", "rope_theta", "factor"),
    *("low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def unsupported_setting(generator: TextGenerator, followed: Collection[str]) -> str | None:
    """The name of something that decides the model's text, and that an engine is not known to apply.

    `followed` has the generation settings that this engine applies, beyond those that all do.
    """
    if settings := generator.config.keys() - _ALWAYS_FOLLOWED - set(followed):
        return ", ".join(sorted(settings))
    model_class = type(generator.model)
    architecture = model_class.__name__
    if architecture not in _FREE or not model_class.__module__.startswith("transformers."):
        return f"the layers of {architecture}"
    config = generator.model.config
    defaults = type(config)().to_dict()
    free = {"vocab_size", "tie_word_embeddings", *_FREE[architecture].split()}
    for name, value in sorted(config.to_dict().items()):
        if name in ("activation_function", "hidden_act", "dense_act_fn") and value not in _ACTIVATIONS:
            return str(name)
        if name in free or _NO_PART_IN_GENERATION.fullmatch(name):
            continue
        if not _is_exact(generator, name, value, defaults):
            return str(name)
    return None


def is_16_bit(generator: TextGenerator) -> bool:
    return generator.dtype in ("float16", "bfloat16")


def must_round_natively(generator: TextGenerator, precision: str, device: str) -> bool:
    """Whether only the native call itself will do: no other engine, and no batch.

    In 16 bits, other rounding often changes a token. A CPU can avoid that, by serving the very call that made the
    reference. A GPU serves such checkpoints as a rule, and there the gate excuses a token that all but ties.
    """
    return is_16_bit(generator) and precision == "fp32" and device == "cpu"


def _is_exact(generator: TextGenerator, name: str, value: Any, defaults: Mapping[str, Any]) -> bool:
    """Whether the engines compute as transformers does, with this value in a field that is not free."""
    config = generator.model.config
    if name == "sliding_window":  # one that is as long as the context never starts
        return name not in generator.thresholds
    if name == "layer_types":
        return set(value) == {"full_attention"} or "sliding_window" not in generator.thresholds
    if name == "rope_parameters":
        return _is_exact_rope(type(generator.model).__name__, value, defaults.get(name) or {})
    if name == "head_dim":
        return bool(value * config.num_attention_heads == config.hidden_size)
    if name == "decoder_attention_heads":
        return bool(value == config.encoder_attention_heads)
    if name in defaults:
        return bool(value == defaults[name])
    return value is None or not _is_read(generator.model, name)


def _is_exact_rope(architecture: str, stated: Mapping[str, object], defaults: Mapping[str, object]) -> bool:
    changed = {name for name, value in stated.items() if value != defaults.get(name)}
    if architecture == "GPTNeoXForCausalLM":
        return changed <= {"partial_rotary_factor"}
    return not changed or (stated["rope_type"] in _ROPES.get(architecture, ()) and changed <= _ROPE_PARAMETERS)


def _is_read(model: PreTrainedModel, name: str) -> bool:
    """Published configs keep many fields from older code. One that the library never names does nothing."""
    from transformers import cache_utils, masking_utils, modeling_rope_utils

    if name == "quantization_config":
        return True
    modules = (inspect.getmodule(type(model)), cache_utils, masking_utils, modeling_rope_utils)
    pattern = rf"""config(\.|, *["']){re.escape(name)}\b"""
    return any(re.search(pattern, inspect.getsource(module)) for module in modules if module)
