"""The text of a config.pbtxt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from repo_builder.domain import Artifact, Graph, ServingConfig, Settings, Signature, TensorSpec
from repo_builder.runtime.structure import Array
from repo_builder.system import templating
from repo_builder.triton.client import COLUMNS_PARAMETER
from repo_builder.triton.warmup import Warmup

LAYOUT_PARAMETER = "build_repo.layout"
PRECISION_PARAMETER = "build_repo.precision"
PARTS_PARAMETER = "build_repo.parts"
STATE_PARAMETER = "build_repo.state"
RELEASE_PARAMETER = "build_repo.release"


@dataclass(frozen=True)
class _Tensor:
    name: str
    data_type: str
    dims: tuple[int, ...]
    per_row_scalar: bool
    optional: bool
    ragged: bool = False


def data_type(dtype: str) -> str:
    return "TYPE_" + str(np_to_triton_dtype(np.dtype(dtype))).replace("BYTES", "STRING")


def raw_bytes(array: Array) -> bytes:
    """A tensor as Triton reads it: row-major, with each string after its length in four bytes."""
    return bytes(serialize_byte_tensor(array).item()) if array.dtype == object and array.size else array.tobytes()


def _tensor(spec: TensorSpec, batched: bool) -> _Tensor:
    """With batching, `dims` leaves out axis 0. It may not be empty, so one value per row is [1], reshaped to []."""
    dims = spec.shape[batched:]
    return _Tensor(spec.name, data_type(spec.dtype), dims or (1,), not dims, spec.optional)


def tensor_fields(spec: TensorSpec, batched: bool) -> dict[str, Any]:
    """As protobuf's JSON has them."""
    tensor = _tensor(spec, batched)
    own = {"name": tensor.name, "data_type": tensor.data_type, "dims": list(map(str, tensor.dims))}
    return {**own, "optional": tensor.optional, **({"reshape": {}} if tensor.per_row_scalar else {})}


def states(signature: Signature) -> list[dict[str, Any]]:
    """As `sequence_batching` lists them. A sequence has one row."""
    specs, listed = {spec.name: spec for spec in signature.inputs}, []
    for given, returned in signature.states.items():
        rows, *rest = specs[given].opt_shape
        dims = rest if signature.batched else [1 if signature.layout["sequence_rows"] else rows, *rest]
        own = {"input_name": given, "output_name": returned}
        listed.append({**own, "data_type": data_type(specs[given].dtype), "dims": dims})
    return listed


def states_text(listed: Sequence[Mapping[str, Any]]) -> str:
    """Without an initial state, a sequence starts from whatever was in memory."""
    blocks = []
    for state in listed:
        zeros = {"name": "zeros", "data_type": state["data_type"], "dims": state["dims"], "zero_data": True}
        message = json_format.ParseDict(
            {**state, "initial_state": [zeros]}, model_config_pb2.ModelSequenceBatching.State()
        )
        blocks.append(f"{{ {text_format.MessageToString(message, as_one_line=True, as_utf8=False)} }}")
    return f"[ {', '.join(blocks)} ]"


def render(
    name: str,
    backend: str,
    artifact: Artifact,
    serving: ServingConfig,
    settings: Settings,
    scheduling: Mapping[str, Mapping[str, object]],
    warmups: Sequence[Warmup],
) -> str:
    batched = serving.max_batch_size > 0
    samples = [[TensorSpec(key, a.dtype.name, a.shape) for key, a in warmup.inputs.items()] for warmup in warmups]
    return templating.render(
        "config.pbtxt.j2",
        name=name,
        backend=backend,
        serving=serving,
        settings=settings,
        scheduling=scheduling,
        kind=f"KIND_{artifact.device.upper()}",
        inputs=[replace(_tensor(spec, batched), ragged=spec.name in settings.ragged) for spec in settings.inputs],
        outputs=[_tensor(spec, batched) for spec in artifact.outputs],
        warmups=list(zip(warmups, ([_tensor(spec, batched) for spec in specs] for specs in samples), strict=True)),
    )


def render_ensemble(name: str, graph: Graph, models: Sequence[str], max_batch_size: int, precision: str) -> str:
    """`models` has the name under which each step is served."""
    whole = graph.signature
    tensors = [_tensor(spec, max_batch_size > 0) for spec in (*whole.inputs, *whole.outputs)]
    plain = [replace(tensor, per_row_scalar=False) for tensor in tensors]
    columns = json.dumps([tensor.name for tensor in tensors if tensor.per_row_scalar])
    return templating.render(
        "ensemble.pbtxt.j2",
        name=name,
        max_batch_size=max_batch_size,
        inputs=plain[: len(whole.inputs)],
        outputs=plain[len(whole.inputs) :],
        steps=zip(models, graph.steps, strict=True),
        parameters={**own_parameters(whole, precision), COLUMNS_PARAMETER: columns},
    )


def own_parameters(signature: Signature, precision: str) -> dict[str, str]:
    """What `connect` and `check` need to know, and no backend reads."""
    return {PRECISION_PARAMETER: precision, LAYOUT_PARAMETER: json.dumps(signature.layout, separators=(",", ":"))}


def parse(text: str) -> Any:
    return text_format.Parse(text, model_config_pb2.ModelConfig())


def read(folder: Path) -> Any:
    return parse((folder / "config.pbtxt").read_text(encoding="utf-8"))


def unparse(config: Any) -> str:
    return text_format.MessageToString(config, as_utf8=False)


def steps_of(config: Any) -> list[str]:
    """The models that it calls: an ensemble's steps, or a host's parts."""
    parts = json.loads(config.parameters[PARTS_PARAMETER].string_value) if PARTS_PARAMETER in config.parameters else []
    return [*(step.model_name for step in config.ensemble_scheduling.step), *parts]


def layout_of(config: Any) -> Mapping[str, Any] | None:
    """The call structure that a build stored in a config."""
    return (
        json.loads(config.parameters[LAYOUT_PARAMETER].string_value) if LAYOUT_PARAMETER in config.parameters else None
    )
