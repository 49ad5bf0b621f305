"""The text of the configs that we generate. A release's id hashes it, so no byte of it may change without need."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from google.protobuf import text_format

from repo_builder import kinds
from repo_builder.domain import Signature, TensorSpec
from repo_builder.domain.graph import Generated, Graph, Warmup, core_of
from repo_builder.system import templating
from repo_builder.triton import config, fields
from repo_builder.triton.client import COLUMNS_PARAMETER
from repo_builder.triton.config import Tensor


def model_text(name: str, signature: Signature, generated: Generated, callees: Sequence[str] = ()) -> str:
    """`callees` are the names of the models that its code calls."""
    kind = kinds.of(signature)
    settings = generated.settings
    is_batched = generated.max_batch_size > 0

    parameters = dict(settings.parameters)
    if generated.purpose == "candidate":
        parameters |= _for_connect(signature, generated.precision)
    if callees:
        parameters[config.PARTS_PARAMETER] = json.dumps(callees)
    parameters |= kind.parameters(generated)

    inputs = signature.on_the_wire(settings.inputs or signature.inputs)
    outputs = signature.on_the_wire(generated.outputs or signature.outputs)
    return templating.render(
        "config.pbtxt.j2",
        name=name,
        backend=generated.backend,
        serving=generated.serving,
        settings=settings,
        scheduling=fields.message(kind.scheduling(generated)),
        one_line=partial(text_format.MessageToString, as_one_line=True, as_utf8=False),
        kind=f"KIND_{generated.device.upper()}",
        inputs=[replace(Tensor.of(spec, is_batched), ragged=spec.name in settings.ragged) for spec in inputs],
        outputs=[replace(Tensor.of(spec, is_batched), squeezed=spec.name in settings.squeezed) for spec in outputs],
        warmups=[(warmup, _tensors_of(warmup, is_batched)) for warmup in generated.warmups],
        parameters=parameters,
    )


def _tensors_of(warmup: Warmup, is_batched: bool) -> list[Tensor]:
    specs = [TensorSpec(name, array.dtype.name, array.shape) for name, array in warmup.inputs.items()]
    return [Tensor.of(spec, is_batched) for spec in specs]


def ensemble_text(name: str, graph: Graph, step_names: Sequence[str]) -> str:
    core = core_of(graph).config
    signature = graph.signature
    inputs = [Tensor.of(spec, core.max_batch_size > 0) for spec in signature.on_the_wire(signature.inputs)]
    outputs = [Tensor.of(spec, core.max_batch_size > 0) for spec in signature.on_the_wire(signature.outputs)]
    # An ensemble cannot reshape its tensors, so a parameter names those that a model would.
    columns = [tensor.name for tensor in (*inputs, *outputs) if tensor.per_row_scalar]
    return templating.render(
        "ensemble.pbtxt.j2",
        name=name,
        max_batch_size=core.max_batch_size,
        inputs=[replace(tensor, per_row_scalar=False) for tensor in inputs],
        outputs=[replace(tensor, per_row_scalar=False) for tensor in outputs],
        steps=zip(step_names, graph.steps, strict=True),
        parameters=_for_connect(graph.signature, core.precision) | {COLUMNS_PARAMETER: json.dumps(columns)},
    )


def adopted_parameters(signature: Signature, precision: str) -> dict[str, str]:
    """An adopted model's signature has the shapes on the wire, so a tensor that it reshapes is no column of ours."""
    return _for_connect(signature, precision) | {COLUMNS_PARAMETER: "[]"}


def parameters_text(parameters: Mapping[str, str]) -> str:
    return templating.render("parameters.pbtxt.j2", parameters=parameters)


def _for_connect(signature: Signature, precision: str) -> dict[str, str]:
    """What `connect` and `check` need to know, and no backend reads."""
    layout = json.dumps(signature.layout, separators=(",", ":"))
    return {config.PRECISION_PARAMETER: precision, config.LAYOUT_PARAMETER: layout}
