"""Read from the tracer's graph where a value came from: the inputs' data, or a formula of sizes."""

import math
from typing import Any

from repo_builder.accuracy.sides import OPERATIONS, Formula

_SIZE_READERS = ("aten::size", "aten::numel")
_SIZE_TAKERS = ("_like", "aten::new_")  # these read only the size and type of their first argument
_DATA_SIZED = ("nonzero", "masked_select", "unique", "argwhere", "repeat_interleave", "bincount", "nms")
_CARRIERS = ("NumToTensor", "Int", "ScalarImplicit", "detach", "clone", "alias", "lift_fresh")


def origin_of(values: list[Any], size_only: bool, inputs: set[int]) -> str | None:
    """Whether the values depend on the inputs' "data", only on their "size", or on neither."""
    origin, seen, stack = None, set(), [(value, size_only) for value in values]
    while stack:
        value, only_size = stack.pop()
        if (value.unique(), only_size) in seen:
            continue
        seen.add((value.unique(), only_size))
        if value.unique() in inputs:
            if not only_size:
                return "data"
            origin = "size"
        node = value.node()
        kind, sources = node.kind(), list(node.inputs())
        if _sizes_from_data(kind, sources):
            only_size = False
        for position, source in enumerate(sources):
            reads_size = kind in _SIZE_READERS or (position == 0 and any(part in kind for part in _SIZE_TAKERS))
            # A size that is passed as a number, as to arange(n), comes from that number's value.
            is_number = source.node().kind() in ("aten::Int", "aten::ScalarImplicit")
            stack.append((source, reads_size or (only_size and not is_number)))
    return origin


def _sizes_from_data(kind: str, sources: list[Any]) -> bool:
    if kind == "aten::index":
        return any(
            str(index.type()) == "Tensor" and index.type().scalarType() == "Bool"
            for index in sources[1].node().inputs()
        )
    if kind == "aten::repeat_interleave":
        return any(str(source.type()) == "Tensor" for source in sources[1:2])
    return any(part in kind for part in _DATA_SIZED) or (kind == "aten::where" and len(sources) == 1)


def formula_of(value: Any, sizes: list[int]) -> Formula:
    """How the value follows from tensors' sizes, which are added to `sizes` as they were in this trace.

    Raises LookupError if it is not plain arithmetic on them.
    """
    node = value.node()
    name, sources = node.kind().partition("::")[2].strip("_"), list(node.inputs())
    if node.kind() in _SIZE_READERS:
        sizes.append(size_of(sources[0], sources[1].toIValue() if sources[1:] else None))
        return "size", len(sizes) - 1
    if name == "Constant":
        constant = value.toIValue()
        if isinstance(constant, (int, float)) or (hasattr(constant, "numel") and constant.numel() == 1):
            return "number", constant if isinstance(constant, (int, float)) else constant.item()
    if name in _CARRIERS:
        return formula_of(sources[0], sizes)
    if name in ("to", "type_as"):
        inner = formula_of(sources[0], sizes)
        return {"Float": inner, "Double": inner, "Long": ("trunc", inner), "Int": ("trunc", inner)}[
            value.type().scalarType()
        ]
    if name == "div" and sources[2:] and (rounding := sources[2].toIValue()):
        return rounding, ("div", *(formula_of(source, sizes) for source in sources[:2]))
    if name == "rsub":
        name, sources = "sub", sources[1::-1]
    if len(sources) < (count := OPERATIONS[name].nin):
        raise LookupError(name)
    return name, *(formula_of(source, sizes) for source in sources[:count])


def size_of(tensor: Any, axis: int | None) -> int:
    """Of one axis, or else the number of elements."""
    if (shape := tensor.type().sizes()) is None:
        raise LookupError(tensor.debugName())
    return int(math.prod(shape) if axis is None else shape[axis])
