"""Read from the tracer's graph where a value came from: the inputs' data, or a formula of sizes."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, Value

from repo_builder.accuracy.sides import OPERATIONS, Formula

_SIZE_READERS = ("aten::size", "aten::numel")
_SIZE_TAKERS = ("_like", "aten::new_")  # these read only the size and type of their first argument
_DATA_SIZED = ("nonzero", "masked_select", "unique", "argwhere", "repeat_interleave", "bincount", "nms")
_CARRIERS = ("NumToTensor", "Int", "ScalarImplicit", "detach", "clone", "alias", "lift_fresh")


def origin_of(values: list[Value], size_only: bool, inputs: set[int]) -> str | None:
    """Whether the values depend on the inputs' "data", only on their "size", or on neither.

    With `size_only`, it is the values' sizes that are asked about. `inputs` has the inputs' numbers in the graph.
    """
    origin = None
    seen = set()
    waiting = [(value, size_only) for value in values]
    while waiting:
        value, only_size = waiting.pop()
        if (value.unique(), only_size) in seen:
            continue
        seen.add((value.unique(), only_size))
        if value.unique() in inputs:
            if not only_size:
                return "data"
            origin = "size"
        waiting += _sources(value, only_size)
    return origin


def _sources(value: Value, only_size: bool) -> Iterator[tuple[Value, bool]]:
    """What the value, or only its size, is made from: each a value, and whether only that one's size matters."""
    kind = value.node().kind()
    sources = list(value.node().inputs())
    if _sizes_from_data(kind, sources):
        only_size = False
    for position, source in enumerate(sources):
        reads_size = kind in _SIZE_READERS or (position == 0 and any(part in kind for part in _SIZE_TAKERS))
        # A size that is passed as a number, as to arange(n), comes from that number's value.
        is_number = source.node().kind() in ("aten::Int", "aten::ScalarImplicit")
        yield source, reads_size or (only_size and not is_number)


def _sizes_from_data(kind: str, sources: list[Value]) -> bool:
    """Whether the size of such a node's result depends on its sources' values."""
    if kind == "aten::index":
        return any(_is_tensor(index) and _scalar_type(index) == "Bool" for index in sources[1].node().inputs())
    if kind == "aten::repeat_interleave":
        return len(sources) > 1 and _is_tensor(sources[1])
    return any(part in kind for part in _DATA_SIZED) or (kind == "aten::where" and len(sources) == 1)


def _is_tensor(value: Value) -> bool:
    return str(value.type()) == "Tensor"


def _scalar_type(tensor: Value) -> str | None:
    return tensor.type().scalarType()


def formula_of(value: Value, sizes: list[int]) -> Formula:
    """How the value follows from tensors' sizes, which are added to `sizes` as they were in this trace.

    Raises LookupError if it is not plain arithmetic on them.
    """
    node = value.node()
    name = node.kind().partition("::")[2].strip("_")
    sources = list(node.inputs())
    if node.kind() in _SIZE_READERS:
        axis: Any = sources[1].toIValue() if len(sources) > 1 else None
        sizes.append(size_of(sources[0], axis))
        return "size", len(sizes) - 1
    if name == "Constant":
        return "number", _number(value.toIValue())
    if name in _CARRIERS:
        return formula_of(sources[0], sizes)
    if name in ("to", "type_as"):
        return _cast(formula_of(sources[0], sizes), _scalar_type(value))
    if name == "div" and len(sources) > 2 and (rounding := sources[2].toIValue()):
        return rounding, ("div", formula_of(sources[0], sizes), formula_of(sources[1], sizes))
    if name == "rsub":
        return "sub", formula_of(sources[1], sizes), formula_of(sources[0], sizes)
    count = OPERATIONS[name].nin
    if len(sources) < count:
        raise LookupError(name)
    return name, *(formula_of(source, sizes) for source in sources[:count])


def _number(constant: object) -> float:
    if isinstance(constant, (int, float)):
        return constant
    if isinstance(constant, Tensor) and constant.numel() == 1:
        return constant.item()
    raise LookupError("a constant that is no single number")


def _cast(formula: Formula, scalar_type: str | None) -> Formula:
    if scalar_type in ("Float", "Double"):
        return formula
    if scalar_type in ("Long", "Int"):
        return "trunc", formula
    raise LookupError(scalar_type)


def size_of(tensor: Value, axis: int | None) -> int:
    """Of one axis, or else the number of elements."""
    shape = tensor.type().sizes()  # type: ignore[attr-defined]
    if shape is None:
        raise LookupError(tensor.debugName())
    if axis is None:
        return int(math.prod(shape))
    return int(shape[axis])
