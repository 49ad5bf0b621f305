"""Put a CTranslate2 model's weights in int8.

A few channels of a language model's last hidden state are hundreds of times the rest. CTranslate2 gives a row one
scale, which would round the rest to nothing. So the last norm is made to take off each channel's mean and even out
their sizes, and the projection to put both back.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from repo_builder.interfaces import Job, TextGenerator

if TYPE_CHECKING:
    import torch
    from ctranslate2.specs import LayerSpec, ModelSpec

_PROMPTS, _TOKENS = 4, 24  # the samples that are run to see the channels' sizes, and the new tokens for each
_FEWEST_STATES = 8


def _field(layer: LayerSpec, name: str) -> Any:
    """None if the layer does not have it, which CTranslate2 marks with a string."""
    value = getattr(layer, name, None)
    return None if isinstance(value, str) else value


def _in_float32(weight: object) -> torch.Tensor:
    import torch

    return torch.as_tensor(weight).detach().float()


def even_out(decoder: LayerSpec, states: torch.Tensor | None) -> None:
    """`decoder` is CTranslate2's description of one, and `states` are its `last_states`."""
    norm = _field(decoder, "layer_norm")
    if norm is None or _field(decoder, "project_out") or states is None:
        return
    projection = decoder.projection
    weight = _in_float32(projection.weight)
    has_beta = _field(norm, "beta") is not None
    if has_beta and not _field(decoder, "scale_outputs"):
        mean = states.mean(0)
        bias = weight @ mean
        if _field(projection, "bias") is not None:
            bias += _in_float32(projection.bias)
        projection.bias = bias
        norm.beta = _in_float32(norm.beta) - mean
        states = states - mean
    # After this, a channel is as large in the states as in the weights.
    state_sizes = states.abs().amax(0)
    state_sizes = state_sizes.clamp(min=state_sizes.median() / 8 + 1e-9)
    weight_sizes = weight.abs().amax(0).clamp(min=1e-9)
    scale = (state_sizes / weight_sizes).sqrt()
    projection.weight = weight * scale
    if _field(norm, "layer_norm_use_residual"):  # such a norm multiplies by 1 + gamma
        norm.gamma = (_in_float32(norm.gamma) + 1) / scale - 1
    else:
        norm.gamma = _in_float32(norm.gamma) / scale
    if has_beta:
        norm.beta = _in_float32(norm.beta) / scale


def quantise(spec: ModelSpec) -> None:
    """With 7 bits for products, where the converter gives 8. On a CPU without VNNI, those saturate."""
    import torch
    from ctranslate2.specs import common_spec, model_spec

    def quantise_weight(layer: LayerSpec, name: str, value: object) -> None:
        if not (name.endswith("/weight") and hasattr(layer, "weight_scale")):
            return
        largest = 127 if isinstance(layer, common_spec.EmbeddingsSpec) else 63
        weight = _in_float32(value)
        rows = weight.flatten(1)
        scale = largest / rows.abs().amax(1).clamp(min=1e-30)
        layer.weight = (rows * scale[:, None]).round().to(torch.int8).reshape(weight.shape)
        layer.weight_scale = scale

    model_spec.visit_spec(spec, quantise_weight)


def last_states(job: Job, generator: TextGenerator) -> torch.Tensor | None:
    """What the projection is given while the model answers some samples, a row for each token."""
    import torch

    from repo_builder.runtime.generation_transformers import generate

    projection = generator.model.get_output_embeddings()
    if projection is None:
        return None
    states: list[torch.Tensor] = []
    samples = job.gate.reference.samples
    with projection.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][:, -1].float())):
        for case in samples[:: math.ceil(len(samples) / _PROMPTS)]:
            inputs = job.gate.store.inputs(case)
            prompt = generator.prompt_of(inputs[generator.facts.takes][0], chat="chat" in inputs)
            tokens = generator.facts.room(len(prompt), _TOKENS)
            settings = {"max_new_tokens": tokens, "do_sample": False, "num_beams": 1}
            generate(generator.model, generator.facts.kind, generator.config, [prompt], **settings)
    if len(states) < _FEWEST_STATES:
        return None
    return torch.cat(states)
