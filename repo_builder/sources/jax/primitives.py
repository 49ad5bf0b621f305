"""JAX's primitives as ONNX operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from repo_builder.interfaces import ConversionError
from repo_builder.sources.sketch import Sketch


@dataclass(frozen=True)
class Equation:
    g: Sketch
    takes: Sequence[Any]  # each operand's shape and type
    gives: Any  # the first result's
    shape: Callable[[Sequence[Any]], str]
    settings: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.settings[name]

    def number(self, value: float) -> Any:
        return np.array(value, self.takes[0].dtype)

    def reshape(self, value: str, sizes: Sequence[Any]) -> str:
        return self.g.Reshape(value, self.shape(sizes), allowzero=1)

    def transpose(self, value: str, order: Sequence[int]) -> str:
        return value if list(order) == sorted(order) else self.g.Transpose(value, perm=list(map(int, order)))

    def count_along(self, size: Any, axis: int, rank: int) -> str:
        steps = self.g.Range(np.int64(0), self.g.Squeeze(self.shape([size])), np.int64(1))
        return self.g.Reshape(steps, [-1 if other == axis else 1 for other in range(rank)])


def _where(e: Equation, test: str, yes: Any, no: Any) -> str:
    """ONNX Runtime has no Where for booleans."""
    g = e.g
    return g.Or(g.And(test, yes), g.And(g.Not(test), no)) if e.gives.dtype == bool else g.Where(test, yes, no)


def _select(e: Equation, which: str, *cases: str) -> str:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = _where(e, which if e.takes[0].dtype == bool else e.g.Equal(which, e.number(number)), case, result)
    return result


def _broadcast(e: Equation, x: str, *_: str) -> str:
    added = [axis for axis in range(e.gives.ndim) if axis not in e["broadcast_dimensions"]]
    x = e.g.Unsqueeze(x, added) if added else x
    kept = [size for axis, size in enumerate(e.gives.shape) if axis not in added]
    is_done = kept == list(e.takes[0].shape) and all(e.gives.shape[axis] == 1 for axis in added)
    return x if is_done else e.g.Expand(x, e.shape(e.gives.shape))


def _dot(e: Equation, left: str, right: str) -> str:
    (summed, batch), sides = e["dimension_numbers"], []
    is_plain = (
        not batch[0] and (list(summed[0]), list(summed[1])) == ([e.takes[0].ndim - 1], [0]) and e.takes[1].ndim == 2
    )
    for number, (value, kind) in enumerate(zip((left, right), e.takes, strict=True)):
        value = value if kind.dtype == e.gives.dtype else e.g.cast(value, e.gives.dtype)
        free = [axis for axis in range(kind.ndim) if axis not in (*summed[number], *batch[number])]
        groups = [batch[number], *([summed[1], free] if number else [free, summed[0]])]
        sizes = [math.prod(kind.shape[axis] for axis in group) for group in groups]
        order = [axis for group in groups for axis in group]
        sides.append(value if is_plain else e.reshape(e.transpose(value, order), sizes[not batch[0] :]))
    return e.g.MatMul(*sides) if is_plain else e.reshape(e.g.MatMul(*sides), e.gives.shape)


def _padded(e: Equation, x: str, padding: Sequence[Sequence[Any]], fill: Any) -> str:
    sizes = [ends[side] for side in (0, 1) for ends in padding]
    return e.g.Pad(x, e.shape(sizes), fill) if any(size != 0 for size in sizes) else x


def _spread(e: Equation, x: str, sizes: Sequence[Any], gaps: Sequence[int], fill: Any) -> str:
    """With this many values put between each two, along each axis."""
    sizes = list(sizes)
    for axis, gap in ((axis, gap) for axis, gap in enumerate(gaps) if gap):
        x = e.g.Pad(e.g.Unsqueeze(x, [axis + 1]), [0, gap], fill, [axis + 1])
        sizes[axis] *= gap + 1
        x = e.g.Slice(e.reshape(x, sizes), [0], [-gap], [axis])
        sizes[axis] -= gap
    return x


def _pad(e: Equation, x: str, fill: str) -> str:
    config = e["padding_config"]
    return _padded(e, _spread(e, x, e.takes[0].shape, [gap for *_, gap in config], fill), config, fill)


def _convolve(e: Equation, x: str, kernel: str) -> str:
    own, kernels, result = e["dimension_numbers"]
    if e["batch_group_count"] != 1:
        raise ConversionError("a convolution with groups of rows has no ONNX form")
    gaps = [0, 0, *(step - 1 for step in e["lhs_dilation"])]
    x = _spread(e, e.transpose(x, own), [e.takes[0].shape[axis] for axis in own], gaps, e.number(0))
    x = _padded(e, x, [(0, 0), (0, 0), *e["padding"]], e.number(0))
    settings = {"strides": e["window_strides"], "dilations": e["rhs_dilation"], "group": e["feature_group_count"]}
    return e.transpose(e.g.Conv(x, e.transpose(kernel, kernels), **settings), np.argsort(result).tolist())


def _pool(e: Equation, x: str, kind: str) -> str:
    window, strides = e["window_dimensions"], e["window_strides"]
    if any(step != 1 for step in (*e["base_dilation"], *e["window_dilation"])):
        raise ConversionError("a dilated pooling has no ONNX form here")
    still = [axis for axis in range(len(window)) if window[axis] == strides[axis] == 1][:2]
    moving = [axis for axis in range(len(window)) if axis not in still]
    x = _padded(e, x, e["padding"], e.number(-np.inf if kind == "MaxPool" else 0))
    added = list(range(2 - len(still)))
    x = e.transpose(x, [*still, *moving])
    settings = {"kernel_shape": [window[a] for a in moving], "strides": [strides[a] for a in moving]}
    x = getattr(e.g, kind)(e.g.Unsqueeze(x, added) if added else x, **settings)
    x = e.transpose(e.g.Squeeze(x, added) if added else x, np.argsort([*still, *moving]).tolist())
    return x if kind == "MaxPool" else e.g.Mul(x, e.number(math.prod(window)))


def _clamped(e: Equation, start: str, size: Any, length: Any) -> str:
    return e.g.Min(e.g.Max(start, np.int64(0)), e.g.Squeeze(e.shape([size - length])))


def _starts(e: Equation, starts: Sequence[str], lengths: Sequence[Any]) -> list[str]:
    pairs = zip(starts, e.takes[0].shape, lengths, strict=False)
    return [_clamped(e, e.g.cast(start, np.int64), size, length) for start, size, length in pairs]


def _dynamic_slice(e: Equation, x: str, *starts: str) -> str:
    first = e.g.join([e.g.Unsqueeze(start, [0]) for start in _starts(e, starts, e.gives.shape)], 0)
    return e.g.Slice(x, first, e.g.Add(first, e.shape(e.gives.shape)))


def _flat_places(e: Equation, places: Sequence[Any], sizes: Sequence[Any]) -> str:
    """Into the first operand, flattened."""
    strides = [e.g.Squeeze(e.shape([math.prod(e.takes[0].shape[axis + 1 :])])) for axis in range(len(places))]
    return e.g.Expand(e.g.fold("Add", list(map(e.g.Mul, places, strides))), e.shape(sizes))


def _dynamic_update(e: Equation, x: str, update: str, *starts: str) -> str:
    sizes, g = e.takes[1].shape, e.g
    places = [g.Add(s, e.count_along(sizes[a], a, len(sizes))) for a, s in enumerate(_starts(e, starts, sizes))]
    flat = [g.Reshape(value, [-1]) for value in (x, _flat_places(e, places, sizes), update)]
    return e.reshape(g.ScatterElements(*flat), e.gives.shape)


def _places(
    e: Equation, indices: str, numbers: Sequence[Any], lengths: Sequence[Any], sizes: Sequence[Any]
) -> tuple[list[Any], Any]:
    """XLA's rule for gather and scatter: each operand axis's index, for these sizes, and whether it is inside."""
    windows, dropped, indexed, paired, pairing = numbers
    g, operand, rank = e.g, e.takes[0].shape, len(sizes)
    rows = [axis for axis in range(rank) if axis not in windows]
    spans = iter(windows)
    places, inside = [], [g.value(np.True_)]
    for axis, size in enumerate(operand):
        terms: list[Any] = []
        if axis in indexed:
            start = g.Gather(g.cast(indices, np.int64), np.int64(indexed.index(axis)), axis=-1)
            start = g.Unsqueeze(start, list(windows)) if windows else start
            terms.append(_clamped(e, start, size, lengths[axis]))
            inside.append(g.Equal(terms[0], start))
        if axis not in dropped:
            along = rows[pairing[paired.index(axis)]] if axis in paired else next(spans)
            terms.append(e.count_along(sizes[along], along, rank))
        places.append(g.fold("Add", terms or [np.int64(0)]))
    return places, g.fold("And", inside)


def _gather(e: Equation, x: str, indices: str) -> str:
    numbers, lengths, operand, g = e["dimension_numbers"], e["slice_sizes"], e.takes[0].shape, e.g
    places, inside = _places(e, indices, numbers, lengths, e.gives.shape)
    last = tuple(range(e.takes[1].ndim - 1, e.gives.ndim))
    if tuple(numbers) == (last, (0,), (0,), (), ()) and tuple(lengths[1:]) == operand[1:]:  # rows of a table
        result = g.Gather(x, g.Squeeze(places[0], list(last)) if last else places[0])
    else:
        result = g.Gather(g.Reshape(x, [-1]), _flat_places(e, places, e.gives.shape))
    return _where(e, inside, result, e.number(e["fill_value"])) if e["mode"].name == "FILL_OR_DROP" else result


def _scatter(e: Equation, x: str, indices: str, updates: str, reduction: str) -> str:
    """An update outside the operand goes to a spare place at its end."""
    numbers, sizes, g = e["dimension_numbers"], e.takes[2].shape, e.g
    spans = iter(numbers[0])
    lengths = [1 if axis in (*numbers[1], *numbers[3]) else sizes[next(spans)] for axis in range(e.gives.ndim)]
    places, inside = _places(e, indices, numbers, lengths, sizes)
    flat = _flat_places(e, places, sizes)
    flat = flat if e["mode"].name == "CLIP" else g.Where(inside, flat, np.int64(-1))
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
    product: str = e.g.fold("Mul", [x] * abs(e["y"])) if 0 < abs(e["y"]) < 5 else e.g.Pow(x, e.number(abs(e["y"])))
    return product if e["y"] >= 0 else e.g.Reciprocal(product)


def _reduce(kind: str) -> Callable[..., str]:
    def rule(e: Equation, x: str) -> str:
        x = e.g.cast(x, np.int32) if e.gives.dtype == bool else x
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
    return (
        g.Round(x)
        if e["rounding_method"].name == "TO_NEAREST_EVEN"
        else g.Mul(g.Sign(x), g.Floor(g.Add(g.Abs(x), e.number(0.5))))
    )


def _near_zero(e: Equation, x: str, sign: float, elsewhere: str) -> str:
    """log1p and expm1, by their series where the plain formula would cancel."""
    g, third = e.g, e.number(1 / 3 if sign < 0 else 1 / 6)
    series = g.Mul(x, g.Add(e.number(1), g.Mul(x, g.Add(e.number(sign / 2), g.Mul(x, third)))))
    return g.Where(g.Less(g.Abs(x), e.number(0.01)), series, elsewhere)


_SAME = "abs add ceil div erf exp floor log max min mul neg sign sqrt sub"
_SAME += " acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh"
_RENAMED = {"add_any": "Add", "logistic": "Sigmoid", "pow": "Pow", "eq": "Equal", "lt": "Less", "gt": "Greater"}
_RENAMED |= {"le": "LessOrEqual", "ge": "GreaterOrEqual"}
_RENAMED |= dict.fromkeys(("stop_gradient", "copy", "device_put", "name", "sharding_constraint"), "Identity")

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
    "log1p": lambda e, x: _near_zero(e, x, -1, e.g.Log(e.g.Add(x, e.number(1)))),
    "expm1": lambda e, x: _near_zero(e, x, 1, e.g.Sub(e.g.Exp(x), e.number(1))),
    "erfc": lambda e, x: e.g.Sub(e.number(1), e.g.Erf(x)),
    "is_finite": lambda e, x: e.g.Less(e.g.Abs(x), e.number(np.inf)),
    "clamp": lambda e, low, x, high: e.g.Min(e.g.Max(x, low), high),
    "round": _round,
    "integer_pow": _power,
    "select_n": _select,
    "convert_element_type": lambda e, x: e.g.cast(x, e.gives.dtype),
    "dim_as_value": lambda e: e.g.cast(e.g.Squeeze(e.shape([e["dim"]])), e.gives.dtype),
    "iota": lambda e, *_: e.g.Expand(
        e.g.cast(e.count_along(e.gives.shape[e["dimension"]], e["dimension"], e.gives.ndim), e.gives.dtype),
        e.shape(e.gives.shape),
    ),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda e, x, *_: e.reshape(e.transpose(x, e["dimensions"] or ()), e.gives.shape),
    "squeeze": lambda e, x: e.g.Squeeze(x, list(e["dimensions"])),
    "transpose": lambda e, x: e.transpose(x, e["permutation"]),
    "tile": lambda e, x: e.g.Tile(x, e.shape(e["reps"])),
    "concatenate": lambda e, *values: e.g.join(values, e["dimension"]),
    "stack": lambda e, *values: e.g.join([e.g.Unsqueeze(value, [e["axis"]]) for value in values], e["axis"]),
    "unstack": lambda e, x: [e.g.Gather(x, np.int64(n), axis=e["axis"]) for n in range(e.takes[0].shape[e["axis"]])],
    "split": lambda e, x: e.g.several(len(e["sizes"]), "Split", x, e.shape(e["sizes"]), axis=e["axis"]),
    "slice": lambda e, x: e.g.Slice(
        x,
        e.shape(e["start_indices"]),
        e.shape(e["limit_indices"]),
        list(range(e.gives.ndim)),
        list(e["strides"] or [1] * e.gives.ndim),
    ),
    "rev": lambda e, x: e.g.Slice(
        x, *([n] * len(e["dimensions"]) for n in (-1, -(2**62))), list(e["dimensions"]), [-1] * len(e["dimensions"])
    ),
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
    "reduce_window_max": partial(_pool, kind="MaxPool"),
    "reduce_window_sum": partial(_pool, kind="AveragePool"),
}
