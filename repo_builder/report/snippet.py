"""A client for the promoted model that needs only tritonclient."""

import math

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import BuildResult
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array
from repo_builder.system import templating

_SPELLED_OUT = 64  # values


def client(result: BuildResult) -> str | None:
    """It sends the smallest sample, since a model may well refuse zeros."""
    if not (result.reference and result.folder):
        return None
    store, batched = CaseStore.of(result.folder), bool(result.max_batch_size)
    case = min(result.reference.samples, key=lambda c: sum(math.prod(shape[batched:]) or 1e18 for shape in c.shapes))
    if not store.inputs_file(case).is_file():
        return None
    signature = result.reference.signature
    if signature.generates:
        prompt = store.inputs(case).get("text_input", [b""])[0].decode()
        return templating.render(
            "generation-client.py.j2", model=result.model, audio=signature.inputs[0].name == "audio", prompt=prompt
        )
    inputs = {name: array for name, array in store.inputs(case).items() if name not in signature.states}
    if batched:  # one value per row travels as [rows, 1]
        inputs = {name: a[:, None] if a.ndim == 1 else a for name, a in take_rows(inputs, 0, 1).items()}
    return templating.render(
        "client.py.j2",
        model=result.model,
        inputs=[(name, np_to_triton_dtype(array.dtype), literal(array)) for name, array in inputs.items()],
        outputs=[spec.name for spec in signature.on_the_wire(signature.outputs)],
        in_sequence=bool(signature.states),
    )


def literal(array: Array) -> str:
    """Python for the array. A large one is filled with its median, which is a value that the model has accepted."""
    dtype = f'"{array.dtype.name}"'
    if array.dtype.kind == "O":
        return f"np.array({array.tolist()!a}, {dtype})"
    finite = array[np.isfinite(array)]
    if 0 < finite.size == array.size <= _SPELLED_OUT:
        return f"np.array({_spelled(array)}, {dtype})"
    middle = np.sort(finite)[finite.size // 2] if finite.size else 0
    return f"np.full({array.shape}, {middle!s}, {dtype})"


def _spelled(array: Array) -> str:
    """`str` gives the fewest digits that tell a value apart in its own type."""
    return f"[{', '.join(_spelled(item) for item in array)}]" if array.ndim else str(array)
