"""JAX's primitives as ONNX operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from repo_builder.interfaces import ConversionError
from repo_builder.runtime.structure import Array
from repo_builder.sources.sketch import Sketch

if TYPE_CHECKING:
    from jax.core import ShapedArray


@dataclass(frozen=True)
class Equation:
    """One use of a primitive. Each rule gets it as `e`, and its operands as values of the graph `e.g`.

    A size is a number, or JAX's formula in the inputs' sizes, which does arithmetic as a number does.
    """

    g: Sketch
    takes: Sequence[ShapedArray]  # each operand's shape and type
    gives: ShapedArray  # the first result's
    shape: Callable[[Sequence[int]], str]  # makes a tensor of these sizes
    settings: Mapping[str, Any]  # the primitive's parameters, which `e[name]` reads

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def number(self, value: float) -> Array:
        """A constant of the first operand's type."""
        return np.array(value, self.takes[0].dtype)

    def size(self, size: int) -> str:
        """A size as a scalar."""
        return self.g.Squeeze(self.shape([size]))

    def reshape(self, value: str, sizes: Sequence[int]) -> str:
        return self.g.Reshape(value, self.shape(sizes), allowzero=1)

    def transpose(self, value: str, order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return value
        return self.g.Transpose(value, perm=list(map(int, order)))

    def unsqueeze(self, value: str, axes: Sequence[int]) -> str:
        if not axes:
            return value
        return self.g.Unsqueeze(value, list(axes))

    def squeeze(self, value: str, axes: Sequence[int]) -> str:
        if not axes:
            return value
        return self.g.Squeeze(value, list(axes))

    def count_along(self, size: int, axis: int, rank: int) -> str:
        """0, 1, 2 and so on along one axis of a tensor of this rank."""
        steps = self.g.Range(np.int64(0), self.size(size), np.int64(1))
        return self.g.Reshape(steps, [-1 if other == axis else 1 for other in range(rank)])


def _where(e: Equation, test: str, yes: str, no: str | Array) -> str:
    """ONNX Runtime has no Where for booleans."""
    g = e.g
    if e.gives.dtype == bool:
        return g.Or(g.And(test, yes), g.And(g.Not(test), no))
    return g.Where(test, yes, no)


def _select(e: Equation, which: str, *cases: str) -> str:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        is_chosen = which if e.takes[0].dtype == bool else e.g.Equal(which, e.number(number))
        result = _where(e, is_chosen, case, result)
    return result


def _broadcast(e: Equation, x: str, *_: str) -> str:
    added = [axis for axis in range(e.gives.ndim) if axis not in e["broadcast_dimensions"]]
    x = e.unsqueeze(x, added)
    kept = [size for axis, size in enumerate(e.gives.shape) if axis not in added]
    if kept == list(e.takes[0].shape) and all(e.gives.shape[axis] == 1 for axis in added):
        return x
    return e.g.Expand(x, e.shape(e.gives.shape))


def _dot(e: Equation, left: str, right: str) -> str:
    """As one MatMul of [batch, free, summed] by [batch, summed, free]."""
    (left_summed, right_summed), (left_batch, right_batch) = e["dimension_numbers"]
    left_type, right_type = e.takes
    sums_inner_axes = list(left_summed) == [left_type.ndim - 1] and list(right_summed) == [0]
    if sums_inner_axes and not left_batch and right_type.ndim == 2:
        return e.g.MatMul(_as_result_type(e, left, left_type), _as_result_type(e, right, right_type))
    left_free = [axis for axis in range(left_type.ndim) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(right_type.ndim) if axis not in (*right_summed, *right_batch)]
    left_groups = [left_free, left_summed]
    right_groups = [right_summed, right_free]
    if left_batch:
        left_groups.insert(0, left_batch)
        right_groups.insert(0, right_batch)
    product = e.g.MatMul(_grouped(e, left, left_type, left_groups), _grouped(e, right, right_type, right_groups))
    return e.reshape(product, e.gives.shape)


def _as_result_type(e: Equation, operand: str, kind: ShapedArray) -> str:
    if kind.dtype == e.gives.dtype:
        return operand
    return e.g.cast(operand, e.gives.dtype)


def _grouped(e: Equation, operand: str, kind: ShapedArray, groups: Sequence[Sequence[int]]) -> str:
    """In the result's type, with one axis for each group of its axes."""
    ordered = e.transpose(_as_result_type(e, operand, kind), [axis for group in groups for axis in group])
    return e.reshape(ordered, [math.prod(kind.shape[axis] for axis in group) for group in groups])


def _padded(e: Equation, x: str, padding: Sequence[Sequence[int]], fill: str | Array) -> str:
    """`padding` has, for each axis, the numbers of values to put before it and after."""
    sizes = [ends[side] for side in (0, 1) for ends in padding]
    if all(size == 0 for size in sizes):
        return x
    return e.g.Pad(x, e.shape(sizes), fill)


def _spread(e: Equation, x: str, sizes: Sequence[int], gaps: Sequence[int], fill: str | Array) -> str:
    """With this many values put between each two, along each axis."""
    sizes = list(sizes)
    for axis, gap in enumerate(gaps):
        if gap:
            x = e.g.Pad(e.g.Unsqueeze(x, [axis + 1]), [0, gap], fill, [axis + 1])
            sizes[axis] *= gap + 1
            x = e.g.Slice(e.reshape(x, sizes), [0], [-gap], [axis])  # none go after the last
            sizes[axis] -= gap
    return x


def _pad(e: Equation, x: str, fill: str) -> str:
    config = e["padding_config"]
    return _padded(e, _spread(e, x, e.takes[0].shape, [gap for *_, gap in config], fill), config, fill)


def _convolve(e: Equation, x: str, kernel: str) -> str:
    """ONNX wants the batch and the channels first. Each order lists a tensor's axes that way."""
    input_order, kernel_order, result_order = e["dimension_numbers"]
    if e["batch_group_count"] != 1:
        raise ConversionError("a convolution with groups of rows has no ONNX form")
    gaps = [0, 0, *(step - 1 for step in e["lhs_dilation"])]
    sizes = [e.takes[0].shape[axis] for axis in input_order]
    x = _spread(e, e.transpose(x, input_order), sizes, gaps, e.number(0))
    x = _padded(e, x, [(0, 0), (0, 0), *e["padding"]], e.number(0))
    settings = {"strides": e["window_strides"], "dilations": e["rhs_dilation"], "group": e["feature_group_count"]}
    result = e.g.Conv(x, e.transpose(kernel, kernel_order), **settings)
    return e.transpose(result, np.argsort(result_order).tolist())


def _pool(e: Equation, x: str, kind: str, fill: float) -> str:
    """ONNX's window stays still on the first two axes. So two such axes go first, or are added."""
    window = e["window_dimensions"]
    strides = e["window_strides"]
    if any(step != 1 for step in (*e["base_dilation"], *e["window_dilation"])):
        raise ConversionError("a dilated pooling has no ONNX form here")
    still = [axis for axis in range(len(window)) if window[axis] == strides[axis] == 1][:2]
    moving = [axis for axis in range(len(window)) if axis not in still]
    added = range(2 - len(still))
    x = _padded(e, x, e["padding"], e.number(fill))
    x = e.unsqueeze(e.transpose(x, [*still, *moving]), added)
    settings = {"kernel_shape": [window[axis] for axis in moving], "strides": [strides[axis] for axis in moving]}
    x = getattr(e.g, kind)(x, **settings)
    return e.transpose(e.squeeze(x, added), np.argsort([*still, *moving]).tolist())


def _window_sum(e: Equation, x: str) -> str:
    return e.g.Mul(_pool(e, x, "AveragePool", 0), e.number(math.prod(e["window_dimensions"])))


def _clamped(e: Equation, start: str, size: int, length: int) -> str:
    """XLA moves a slice of this length so that it lies within an axis of this size."""
    return e.g.Min(e.g.Max(start, np.int64(0)), e.size(size - length))


def _starts(e: Equation, starts: Sequence[str], lengths: Sequence[int]) -> list[str]:
    axes = zip(starts, e.takes[0].shape, lengths, strict=False)
    return [_clamped(e, e.g.cast(start, np.int64), size, length) for start, size, length in axes]


def _dynamic_slice(e: Equation, x: str, *starts: str) -> str:
    first = e.g.join([e.g.Unsqueeze(start, [0]) for start in _starts(e, starts, e.gives.shape)], 0)
    return e.g.Slice(x, first, e.g.Add(first, e.shape(e.gives.shape)))


def _flat_places(e: Equation, places: Sequence[str], sizes: Sequence[int]) -> str:
    """From an index for each of the first operand's axes to one into it flattened, as a tensor of these sizes."""
    strides = [e.size(math.prod(e.takes[0].shape[axis + 1 :])) for axis in range(len(places))]
    return e.g.Expand(e.g.fold("Add", list(map(e.g.Mul, places, strides))), e.shape(sizes))


def _dynamic_update(e: Equation, x: str, update: str, *starts: str) -> str:
    g = e.g
    sizes = e.takes[1].shape
    places = [
        g.Add(start, e.count_along(sizes[axis], axis, len(sizes)))
        for axis, start in enumerate(_starts(e, starts, sizes))
    ]
    flat = [g.Reshape(value, [-1]) for value in (x, _flat_places(e, places, sizes), update)]
    return e.reshape(g.ScatterElements(*flat), e.gives.shape)


def _places(e: Equation, indices: str, lengths: Sequence[int], sizes: Sequence[int]) -> tuple[list[str], str]:
    """XLA's rule for gather and scatter: the index on each of the operand's axes, and whether all are inside it.

    `lengths` are those of one slice of the operand. `sizes` are those of a gather's result, or a scatter's updates.
    """
    # `windows` are the axes of `sizes` that run along a slice. Of the operand's axes, the `dropped` have no window, the
    # `indexed` get a start from the indices, and the `paired` run along the indices' axes in `pairing`.
    windows, dropped, indexed, paired, pairing = e["dimension_numbers"]
    g = e.g
    rank = len(sizes)
    index_axes = [axis for axis in range(rank) if axis not in windows]
    unused_windows = iter(windows)
    places = []
    inside = [g.value(np.True_)]
    for axis, size in enumerate(e.takes[0].shape):
        terms = []
        if axis in indexed:
            start = g.Gather(g.cast(indices, np.int64), np.int64(indexed.index(axis)), axis=-1)
            start = e.unsqueeze(start, windows)
            terms.append(_clamped(e, start, size, lengths[axis]))
            inside.append(g.Equal(terms[0], start))
        if axis not in dropped:
            along = index_axes[pairing[paired.index(axis)]] if axis in paired else next(unused_windows)
            terms.append(e.count_along(sizes[along], along, rank))
        places.append(g.fold("Add", terms or [g.value(np.int64(0))]))
    return places, g.fold("And", inside)


def _gather(e: Equation, x: str, indices: str) -> str:
    g = e.g
    lengths = e["slice_sizes"]
    places, inside = _places(e, indices, lengths, e.gives.shape)
    row_axes = tuple(range(e.takes[1].ndim - 1, e.gives.ndim))
    indexes_first_axis = tuple(e["dimension_numbers"]) == (row_axes, (0,), (0,), (), ())
    if indexes_first_axis and tuple(lengths[1:]) == e.takes[0].shape[1:]:  # whole rows of a table
        result = g.Gather(x, e.squeeze(places[0], row_axes))
    else:
        result = g.Gather(g.Reshape(x, [-1]), _flat_places(e, places, e.gives.shape))
    if e["mode"].name == "FILL_OR_DROP":
        return _where(e, inside, result, e.number(e["fill_value"]))
    return result


def _scatter(e: Equation, x: str, indices: str, updates: str, reduction: str) -> str:
    """An update outside the operand goes to a spare place at its end."""
    g = e.g
    windows, dropped, _, paired, _ = e["dimension_numbers"]
    sizes = e.takes[2].shape
    window_sizes = (sizes[axis] for axis in windows)
    lengths = [1 if axis in (*dropped, *paired) else next(window_sizes) for axis in range(e.gives.ndim)]
    places, inside = _places(e, indices, lengths, sizes)
    flat = _flat_places(e, places, sizes)
    if e["mode"].name != "CLIP":
        flat = g.Where(inside, flat, np.int64(-1))
    spare = g.Pad(g.Reshape(x, [-1]), [0, 1])
    result = g.ScatterElements(spare, g.Reshape(flat, [-1]), g.Reshape(updates, [-1]), reduction=reduction)
    return e.reshape(g.Slice(result, [0], [-1]), e.gives.shape)


def _sort(e: Equation, *values: str) -> list[str]:
    axis = e["dimension"]
    if e["num_keys"] != 1:
        raise ConversionError("a sort by several keys has no ONNX form")
    _, order = e.g.several(2, "TopK", values[0], e.shape([e.gives.shape[axis]]), axis=axis, largest=0)
    return [e.g.GatherElements(value, order, axis=axis) for value in values]


def _top(e: Equation, x: str) -> list[str]:
    values, places = e.g.several(2, "TopK", x, e.shape([e["k"]]), axis=e.settings.get("axis", -1))
    return [values, e.g.cast(places, np.int32)]


def _power(e: Equation, x: str) -> str:
    times = abs(e["y"])
    product = e.g.fold("Mul", [x] * times) if 0 < times < 5 else e.g.Pow(x, e.number(times))
    if e["y"] < 0:
        return e.g.Reciprocal(product)
    return product


def _iota(e: Equation, *_: str) -> str:
    axis = e["dimension"]
    counted = e.count_along(e.gives.shape[axis], axis, e.gives.ndim)
    return e.g.Expand(e.g.cast(counted, e.gives.dtype), e.shape(e.gives.shape))


def _slice(e: Equation, x: str) -> str:
    axes = list(range(e.gives.ndim))
    strides = list(e["strides"] or [1] * len(axes))
    return e.g.Slice(x, e.shape(e["start_indices"]), e.shape(e["limit_indices"]), axes, strides)


def reversed_along(g: Sketch, x: str, axes: Sequence[int]) -> str:
    count = len(axes)
    return g.Slice(x, [-1] * count, [-(2**62)] * count, list(axes), [-1] * count)


def _reduce(kind: str) -> Callable[..., str]:
    def rule(e: Equation, x: str) -> str:
        if e.gives.dtype == bool:
            x = e.g.cast(x, np.int32)
        return e.g.cast(getattr(e.g, kind)(x, list(e["axes"]), keepdims=0, noop_with_empty_axes=1), e.gives.dtype)

    return rule


def _plain(kind: str) -> Callable[..., str]:
    return lambda e, *values: getattr(e.g, kind)(*values)


def _logical(kind: str) -> Callable[..., str]:
    return lambda e, *values: getattr(e.g, kind if e.gives.dtype == bool else f"Bitwise{kind}")(*values)


def _position(kind: str) -> Callable[..., str]:
    return lambda e, x: e.g.cast(getattr(e.g, kind)(x, axis=e["axes"][0], keepdims=0), e.gives.dtype)


def _round(e: Equation, x: str) -> str:
    g = e.g
    if e["rounding_method"].name == "TO_NEAREST_EVEN":
        return g.Round(x)
    return g.Mul(g.Sign(x), g.Floor(g.Add(g.Abs(x), e.number(0.5))))


def _log1p(e: Equation, x: str) -> str:
    return _near_zero(e, x, -1 / 2, 1 / 3, elsewhere=e.g.Log(e.g.Add(x, e.number(1))))


def _expm1(e: Equation, x: str) -> str:
    return _near_zero(e, x, 1 / 2, 1 / 6, elsewhere=e.g.Sub(e.g.Exp(x), e.number(1)))


def _near_zero(e: Equation, x: str, second: float, third: float, elsewhere: str) -> str:
    """The series x + second * x**2 + third * x**3, where the plain formula would cancel."""
    g = e.g
    series = g.Mul(x, g.Add(e.number(1), g.Mul(x, g.Add(e.number(second), g.Mul(x, e.number(third))))))
    return g.Where(g.Less(g.Abs(x), e.number(0.01)), series, elsewhere)


_SAME = "abs add ceil div erf exp floor log max min mul neg sign sqrt sub"
_SAME += " acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh"
_RENAMED = {"add_any": "Add", "logistic": "Sigmoid", "pow": "Pow", "eq": "Equal", "lt": "Less", "gt": "Greater"}
_RENAMED |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}
_RENAMED |= dict.fromkeys(("stop_gradient", "copy", "device_put", "name", "sharding_constraint"), "Identity")

#: By primitive, what writes it: given the equation and its operands, it returns the result or results.
RULES: dict[str, Callable[..., str | list[str]]] = {
    **{name: _plain(name.title()) for name in _SAME.split()},
    **{name: _plain(kind) for name, kind in _RENAMED.items()},
    **{name: _logical(name.title()) for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": _reduce(f"Reduce{name.title()}") for name in ("sum", "max", "min", "prod")},
    "reduce_and": _reduce("ReduceMin"),
    "reduce_or": _reduce("ReduceMax"),
    "argmax": _position("ArgMax"),
    "argmin": _position("ArgMin"),
    "ne": lambda e, a, b: e.g.Not(e.g.Equal(a, b)),
    "rem": lambda e, a, b: e.g.Mod(a, b, fmod=1),
    "square": lambda e, x: e.g.Mul(x, x),
    "rsqrt": lambda e, x: e.g.Reciprocal(e.g.Sqrt(x)),
    "exp2": lambda e, x: e.g.Pow(e.number(2), x),
    "log1p": _log1p,
    "expm1": _expm1,
    "erfc": lambda e, x: e.g.Sub(e.number(1), e.g.Erf(x)),
    "is_finite": lambda e, x: e.g.Less(e.g.Abs(x), e.number(np.inf)),
    "clamp": lambda e, low, x, high: e.g.Min(e.g.Max(x, low), high),
    "round": _round,
    "integer_pow": _power,
    "select_n": _select,
    "convert_element_type": lambda e, x: e.g.cast(x, e.gives.dtype),
    "dim_as_value": lambda e: e.g.cast(e.size(e["dim"]), e.gives.dtype),
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": lambda e, x, *_: e.reshape(e.transpose(x, e["dimensions"] or ()), e.gives.shape),
    "squeeze": lambda e, x: e.g.Squeeze(x, list(e["dimensions"])),
    "transpose": lambda e, x: e.transpose(x, e["permutation"]),
    "tile": lambda e, x: e.g.Tile(x, e.shape(e["reps"])),
    "concatenate": lambda e, *values: e.g.join(values, e["dimension"]),
    "stack": lambda e, *values: e.g.join([e.g.Unsqueeze(value, [e["axis"]]) for value in values], e["axis"]),
    "unstack": lambda e, x: [e.g.Gather(x, np.int64(n), axis=e["axis"]) for n in range(e.takes[0].shape[e["axis"]])],
    "split": lambda e, x: e.g.several(len(e["sizes"]), "Split", x, e.shape(e["sizes"]), axis=e["axis"]),
    "slice": _slice,
    "rev": lambda e, x: reversed_along(e.g, x, e["dimensions"]),
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "scatter": partial(_scatter, reduction="none"),
    **{f"scatter-{name}": partial(_scatter, reduction=name) for name in ("add", "mul", "min", "max")},
    "cumsum": lambda e, x: e.g.CumSum(x, np.int64(e["axis"]), reverse=int(e["reverse"])),
    "sort": _sort,
    "top_k": _top,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_window_max": partial(_pool, kind="MaxPool", fill=-np.inf),
    "reduce_window_sum": _window_sum,
}
