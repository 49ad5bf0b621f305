"""A client for a promoted model that needs only tritonclient, for the report to show."""

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from repo_builder.domain import Signature
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.system import templating

_SPELLED_OUT = 64  # values


def for_tensors(model: str, signature: Signature, sample: Arrays, is_batched: bool) -> str:
    inputs = {name: array for name, array in sample.items() if signature.is_on_the_wire(name)}
    if is_batched:
        inputs = {name: _as_sent(array) for name, array in take_rows(inputs, 0, 1).items()}
    return templating.render(
        "client.py.j2",
        model=model,
        inputs=[(name, np_to_triton_dtype(array.dtype), literal(array)) for name, array in inputs.items()],
        outputs=[spec.name for spec in signature.on_the_wire(signature.outputs)],
        in_sequence=signature.kind.in_sequences,
    )


def for_generation(model: str, signature: Signature, sample: Arrays, _is_batched: bool) -> str:
    prompt = sample.get("text_input", [b""])[0].decode()
    takes_audio = signature.inputs[0].name == "audio"
    return templating.render("generation-client.py.j2", model=model, audio=takes_audio, prompt=prompt)


def _as_sent(array: Array) -> Array:
    """One value per row travels as [rows, 1]."""
    return array[:, None] if array.ndim == 1 else array


def literal(array: Array) -> str:
    """Python for the array. A large one is filled with its median, which is a value that the model has accepted."""
    dtype = f'"{array.dtype.name}"'
    if array.dtype.kind == "O":
        return f"np.array({array.tolist()!a}, {dtype})"
    finite = array[np.isfinite(array)]
    if 0 < finite.size == array.size <= _SPELLED_OUT:
        return f"np.array({_spelled(array)}, {dtype})"
    median = np.sort(finite)[finite.size // 2] if finite.size else 0
    return f"np.full({array.shape}, {median!s}, {dtype})"


def _spelled(array: Array) -> str:
    """`str` gives the fewest digits that tell a value apart in its own type."""
    if array.ndim == 0:
        return str(array)
    return f"[{', '.join(_spelled(item) for item in array)}]"
