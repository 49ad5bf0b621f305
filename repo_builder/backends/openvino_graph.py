"""Make the graph that OpenVINO's paged attention takes, from the very model that gave the reference answers.

OpenVINO looks for attention that reads its earlier keys and values from variables, and puts its paged cache in their
place. transformers lets attention be replaced by name, so the model is traced with ours, which has that form. All its
other layers are its own.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers

from repo_builder.backends.generation_cache import KeyShape
from repo_builder.runtime.generation_openvino_import import openvino

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ops = openvino.opset13
_ATTENTION = "build_repo_with_past"
_ROWS, _NEW_TOKENS, _PAST_TOKENS = 2, 3, 5  # of the example that is traced


def save(model: PreTrainedModel, shape: KeyShape, file: Path, *, in_int8: bool) -> None:
    """This runs in a fork, so it may change the model."""
    graph = _stateful(_traced(model.float(), shape), shape)
    if in_int8:
        _quantise(graph)
    openvino.save_model(graph, file, compress_to_fp16=False)


class _WithPast(torch.nn.Module):
    """Takes each layer's earlier keys and values, and returns them with the new ones after the logits."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, *past: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        earlier = iter(past)
        present: list[torch.Tensor] = []
        positions = torch.arange(past[0].shape[2] + input_ids.shape[1])
        is_seen = positions <= position_ids[:, None, :, None]
        mask = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)

        def attend(
            _: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *__: object, **settings: float
        ) -> tuple[torch.Tensor, None]:
            keys = torch.cat([next(earlier), key], 2)
            values = torch.cat([next(earlier), value], 2)
            present.extend([keys, values])
            heads = int(query.shape[1])
            attended = torch.nn.functional.scaled_dot_product_attention(
                query, _repeated(keys, heads), _repeated(values, heads), mask, scale=settings.get("scaling")
            )
            return attended.transpose(1, 2), None

        transformers.AttentionInterface.register(_ATTENTION, attend)
        self.model.set_attn_implementation(_ATTENTION)
        logits = self.model(input_ids=input_ids, position_ids=position_ids, use_cache=False, return_dict=True).logits
        return (logits, *present)


def _repeated(states: torch.Tensor, heads: int) -> torch.Tensor:
    """With one head for each of the query's, by the three steps that OpenVINO knows as shared heads."""
    own_heads, head_size = int(states.shape[1]), int(states.shape[3])
    if own_heads == heads:
        return states
    rows, tokens = states.shape[0], states.shape[2]
    spread = states.unsqueeze(2).expand(rows, own_heads, heads // own_heads, tokens, head_size)
    return spread.reshape(rows, heads, tokens, head_size)


def _stateful(traced: openvino.Model, shape: KeyShape) -> openvino.Model:
    """With the earlier keys and values in variables, and its tensors under the names that OpenVINO expects."""
    input_ids, position_ids, *pasts = traced.get_parameters()
    logits, *presents = traced.get_results()
    beam_idx = ops.parameter([-1], np.int32)
    for name, parameter in {"input_ids": input_ids, "position_ids": position_ids, "beam_idx": beam_idx}.items():
        parameter.set_friendly_name(name)
        parameter.output(0).get_tensor().set_names({name})
    logits.output(0).get_tensor().set_names({"logits"})
    rows = ops.gather(ops.shape_of(input_ids), np.array([0]), 0)
    empty = ops.broadcast(np.float32(0), ops.concat([rows, np.array([shape.heads, 0, shape.head_size])], 0))
    writes = []
    for name, past, present in zip(_variable_names(shape), pasts, presents, strict=True):
        variable = _variable(name, past.get_partial_shape())
        past.output(0).replace(ops.gather(ops.read_value(empty, variable), beam_idx, 0).output(0))
        writes.append(ops.assign(present.input_value(0).get_node(), variable))
    return openvino.Model([logits], writes, [input_ids, position_ids, beam_idx])


def _traced(model: PreTrainedModel, shape: KeyShape) -> openvino.Model:
    from openvino.frontend.pytorch.ts_decoder import TorchScriptPythonDecoder

    tokens = torch.zeros(_ROWS, _NEW_TOKENS, dtype=torch.int64)
    positions = torch.arange(_PAST_TOKENS, _PAST_TOKENS + _NEW_TOKENS).repeat(_ROWS, 1)
    pasts = [torch.zeros(_ROWS, shape.heads, _PAST_TOKENS, shape.head_size) for _ in range(2 * shape.layers)]
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the sizes that are fixed on purpose
        script = torch.jit.trace(_WithPast(model).eval(), (tokens, positions, *pasts), check_trace=False)
        frontend = openvino.frontend.FrontEndManager().load_by_framework("pytorch")
        decoder = TorchScriptPythonDecoder(script, skip_freeze=True)  # it must outlive the conversion
        source = frontend.load(decoder)
        for number, place in enumerate(source.get_inputs()):
            is_past = number >= 2
            source.set_element_type(place, openvino.Type.f32 if is_past else openvino.Type.i64)
            sizes = [-1, shape.heads, -1, shape.head_size] if is_past else [-1, -1]
            source.set_partial_shape(place, openvino.PartialShape(sizes))
        return frontend.convert(source)


def _variable_names(shape: KeyShape) -> Iterator[str]:
    for layer, part in itertools.product(range(shape.layers), ("key", "value")):
        yield f"past_key_values.{layer}.{part}"


def _variable(name: str, shape: openvino.PartialShape) -> openvino.op.util.Variable:
    description = openvino.op.util.VariableInfo()
    description.variable_id = name
    description.data_shape = shape
    description.data_type = openvino.Type.f32
    return openvino.op.util.Variable(description)


def _quantise(graph: openvino.Model) -> None:
    """Put each matrix of weights in int8, with a scale for each of its outputs."""
    for product in graph.get_ordered_ops():
        if product.get_type_name() != "MatMul":
            continue
        weights = product.input_value(1).get_node()
        while weights.get_type_name() == "Convert":
            weights = weights.input_value(0).get_node()
        if weights.get_type_name() != "Constant" or len(weights.shape) != 2:
            continue
        inputs_axis = 1 if product.get_attributes()["transpose_b"] else 0
        scale = np.abs(weights.data).max(inputs_axis, keepdims=True).clip(min=1e-30) / 127
        rounded = ops.constant(np.rint(weights.data / scale).astype(np.int8))
        weights.output(0).replace(ops.multiply(ops.convert(rounded, np.float32), scale).output(0))
