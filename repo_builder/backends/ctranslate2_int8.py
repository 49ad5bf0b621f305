"""Put a CTranslate2 model's weights in int8.

A few channels of a language model's last hidden state are hundreds of times the rest. CTranslate2 gives a row one
scale, which would round the rest to nothing. So the last norm is made to take off each channel's mean and even out
their sizes, and the projection to put both back.
"""

import math
from typing import Any

from repo_builder.interfaces import Job, TextGenerator

_PROMPTS, _TOKENS = 4, 24


def even_out(decoder: Any, states: Any) -> None:
    """`decoder` is CTranslate2's description of one, and `states` are its `last_states`."""
    import torch

    def stated(layer: Any, name: str) -> Any:
        value = getattr(layer, name, None)
        return None if isinstance(value, str) else value  # a string marks what it does not have

    norm, projection = stated(decoder, "layer_norm"), decoder.projection
    if norm is None or stated(decoder, "project_out") or states is None:
        return
    weight, gamma = (torch.as_tensor(array).detach() for array in (projection.weight, norm.gamma))
    if stated(norm, "beta") is not None and not stated(decoder, "scale_outputs"):
        mean, bias = states.mean(0), stated(projection, "bias")
        projection.bias = weight @ mean + (0 if bias is None else torch.as_tensor(bias).detach())
        norm.beta, states = torch.as_tensor(norm.beta).detach() - mean, states - mean
    sizes = [side.abs().amax(0) for side in (states, weight)]
    scale = (sizes[0].clamp(min=sizes[0].median() / 8 + 1e-9) / sizes[1].clamp(min=1e-9)).sqrt()
    offset = float(bool(stated(norm, "layer_norm_use_residual")))  # such a norm multiplies by 1 + gamma
    projection.weight, norm.gamma = weight * scale, (gamma + offset) / scale - offset
    if stated(norm, "beta") is not None:
        norm.beta = torch.as_tensor(norm.beta).detach() / scale


def quantise(spec: Any) -> None:
    """With 7 bits for products, where the converter gives 8. Without VNNI those saturate."""
    import torch
    from ctranslate2.specs import common_spec, model_spec

    def visit(layer: Any, name: str, value: Any) -> None:
        if name.endswith("/weight") and hasattr(layer, "weight_scale"):
            most = 127 if isinstance(layer, common_spec.EmbeddingsSpec) else 63
            weight = torch.as_tensor(value).detach().float()
            scale = most / weight.flatten(1).abs().amax(1).clamp(min=1e-30)
            layer.weight = (weight.flatten(1) * scale[:, None]).round().to(torch.int8).reshape(weight.shape)
            layer.weight_scale = scale

    model_spec.visit_spec(spec, visit)


def last_states(job: Job, writer: TextGenerator) -> Any:
    """What the projection is given while the model answers some samples, a row for each token."""
    import torch

    from repo_builder.runtime.generation_transformers import generate

    seen: list[Any] = []
    if (layer := writer.model.get_output_embeddings()) is None:
        return None
    with layer.register_forward_pre_hook(lambda _, given: seen.append(given[0][:, -1])):
        samples = job.gate.reference.samples
        for case in samples[:: math.ceil(len(samples) / _PROMPTS)]:
            inputs = job.gate.store.inputs(case)
            prompt = writer.prompt_of(inputs[writer.facts.takes][0], chat="chat" in inputs)
            settings = {"max_new_tokens": writer.facts.room(len(prompt), _TOKENS), "do_sample": False, "num_beams": 1}
            generate(writer.model, writer.facts.kind, writer.config, [prompt], **settings)
    return torch.cat(seen) if len(seen) >= 8 else None
