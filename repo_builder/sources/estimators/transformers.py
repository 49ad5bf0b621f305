"""A pipeline's transformers as ONNX, computing in the types and the order that scikit-learn does.

skl2onnx works in float32 and folds a scaler's arithmetic, which moves values across a tree's thresholds.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from repo_builder.sources.estimators import allowed, encoders, parts, texts
from repo_builder.sources.estimators.columns import (
    Column,
    DType,
    bounded,
    bounded_like,
    check_comparable,
    columns_of,
    finite_matrix,
    float_type,
    matrix,
    refuse,
    refuse_odd_numbers,
    rounder_of,
)
from repo_builder.sources.estimators.parts import Step
from repo_builder.sources.sketch import Sketch

Converter = Callable[[Sketch, Step, list[Column]], list[Column]]
_SCALERS = ("StandardScaler", "MinMaxScaler", "RobustScaler", "MaxAbsScaler")
_TAKE_NAN = (*_SCALERS, *parts.ENCODERS, "SimpleImputer", "PowerTransformer")  # but no infinity


def transformed(g: Sketch, steps: Sequence[Step], columns: list[Column]) -> list[Column]:
    """`steps` have passed the allow-list."""
    for step in steps:
        kind = parts.kind_of(step)
        _refuse_as_it_does(g, step, columns)
        if kind in _CONVERTERS:
            columns = _CONVERTERS[kind](g, step, columns)
        elif hasattr(step, "get_support"):
            columns = list(itertools.compress(columns, step.get_support()))
        else:
            raise allowed.unknown(f"{kind} as a transformer")
    return columns


def _refuse_as_it_does(g: Sketch, step: Step, columns: list[Column]) -> None:
    """For the steps that take NaN, or only do by their settings. The others ask for a `finite_matrix`."""
    kind = parts.kind_of(step)
    numbers = [column for column in columns if column.dtype.kind == "f"]
    selects = hasattr(step, "get_support") and not encoders.gives_frames(step)
    takes_nan = kind in _TAKE_NAN
    takes_neither = kind == "TfidfTransformer" or (kind == "FunctionTransformer" and step.validate)
    if numbers and (takes_nan or takes_neither or (selects and not parts.takes_nan(step))):
        refuse_odd_numbers(
            g, numbers, np.result_type(np.float32, *(one.dtype for one in numbers)), kind, takes_nan=takes_nan
        )


def _side_by_side(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    result = []
    for name, inner, positions in parts.branches(step, len(columns)):
        branch = transformed(g, allowed.steps_of(inner), [columns[position] for position in positions])
        weight = (step.transformer_weights or {}).get(name)
        if branch and weight is not None:
            dtype = float_type(branch)
            weighted = g.Mul(matrix(g, branch, dtype), dtype.type(weight))
            branch = bounded_like(columns_of(weighted, len(branch), dtype, rounded_by=rounder_of(branch)), branch)
        result += branch
    return result


def _scaled(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    """A scaler works in place. Only StandardScaler first rounds what it learned to the input's type."""
    dtype = float_type(columns)
    kind = parts.kind_of(step)
    value = matrix(g, columns, dtype)
    if kind == "MinMaxScaler":
        operations = [("Mul", step.scale_), ("Add", step.min_)]
    else:
        centre = step.mean_ if getattr(step, "with_mean", False) else getattr(step, "center_", None)
        operations = [("Sub", centre), ("Div", step.scale_)]
    for operation, operand in operations:
        if operand is not None:
            wide = dtype if kind == "StandardScaler" else np.result_type(dtype, operand)
            value = g.cast(getattr(g, operation)(g.cast(value, wide), operand.astype(wide)), dtype)
    if getattr(step, "clip", False):
        clipped = g.Clip(value, *map(dtype.type, getattr(step, "feature_range", (-1, 1))))
        value = g.Where(g.IsNaN(value), value, clipped)
    return bounded_like(columns_of(value, len(columns), dtype, rounded_by=rounder_of(columns)), columns)


def _normalised(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    dtype = float_type(columns)
    value = texts.with_norm(g, finite_matrix(g, columns, dtype, "Normalizer"), step.norm, dtype)
    return bounded_like(columns_of(value, len(columns), dtype, rounded_by="Normalizer"), columns)


def _binarised(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    check_comparable(columns, "Binarizer")
    dtype = float_type(columns)
    above = g.Greater(finite_matrix(g, columns, dtype, "Binarizer"), dtype.type(step.threshold))
    return bounded(columns_of(g.cast(above, dtype), len(columns), dtype))


def _binned(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    """A value's bin is the number of inner edges that it has reached."""
    check_comparable(columns, "KBinsDiscretizer", in_float64_too=True)
    dtype = np.dtype(step.dtype) if step.dtype else float_type(columns)
    value = g.cast(finite_matrix(g, columns, dtype, "KBinsDiscretizer"), np.float64)
    edges = np.full((len(columns), max(step.n_bins_)), np.inf)
    for row, of_column in zip(edges, step.bin_edges_, strict=True):
        row[: len(of_column) - 2] = of_column[1:-1]
    bins = g.ReduceSum(g.cast(g.GreaterOrEqual(g.Unsqueeze(value, [2]), edges), np.int64), [2], keepdims=0)
    if step.encode == "ordinal":
        return bounded(columns_of(g.cast(bins, dtype), len(columns), dtype))
    owners = np.repeat(np.arange(len(columns)), step.n_bins_)
    is_hot = g.Equal(g.Gather(bins, owners, axis=1), np.concatenate([np.arange(count) for count in step.n_bins_]))
    return bounded(columns_of(g.cast(is_hot, dtype), len(owners), dtype))


def _multiplied(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    """Each term is the product of its factors, from the last, with a column of ones for those that it lacks."""
    dtype = float_type(columns)
    powers = step.powers_
    value = g.Pad(finite_matrix(g, columns, dtype, "PolynomialFeatures"), [0, 0, 0, 1], dtype.type(1))
    factors = np.full((len(powers), max(1, powers.sum(1).max())), len(columns))
    for row, of_term in zip(factors, powers, strict=True):
        row[: of_term.sum()] = np.repeat(np.arange(len(columns)), of_term)[::-1]
    product = g.fold("Mul", [g.Gather(value, np.ascontiguousarray(indices), axis=1) for indices in factors.T])
    return columns_of(product, len(powers), dtype, rounded_by=rounder_of(columns))


def _projected(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    kind = parts.kind_of(step)
    dtype = np.result_type(float_type(columns), step.components_)
    components = step.components_.T.astype(dtype)
    value = g.MatMul(finite_matrix(g, columns, dtype, kind), np.ascontiguousarray(components))
    if kind != "TruncatedSVD":
        value = g.Sub(value, (step.mean_ @ components).astype(dtype))
        if step.whiten:
            scale = np.sqrt(step.explained_variance_)
            value = g.Div(value, np.maximum(scale, np.finfo(scale.dtype).eps).astype(dtype))
    return bounded_like(columns_of(value, components.shape[1], dtype, rounded_by=kind), columns)


def _powered(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    dtype = float_type(columns)
    powers = step.lambdas_.astype(np.float64)
    value = matrix(g, columns, np.float64)
    if step.method == "box-cox":
        refuse(g, g.LessOrEqual(value, 0.0), "the Box-Cox transformation takes only positive values")
        value = _box_cox(g, value, powers)
    else:
        size = g.Add(g.Abs(value), 1.0)
        value = g.Where(g.Less(value, 0.0), g.Neg(_box_cox(g, size, 2 - powers)), _box_cox(g, size, powers))
    result = columns_of(g.cast(value, dtype), len(columns), dtype, rounded_by="PowerTransformer")
    if step.standardize:
        return _scaled(g, step._scaler, result)
    return result


def _box_cox(g: Sketch, value: str, powers: np.ndarray) -> str:
    if (np.abs(powers) < 1e-6).any():
        raise allowed.unknown("PowerTransformer with a lambda that is all but 0 or 2")
    return g.Div(g.Sub(g.Pow(value, powers), 1.0), powers)


_FUNCTIONS: dict[object, Callable[[Sketch, str, DType], str]] = {
    np.log1p: lambda g, value, dtype: g.cast(g.Log(g.Add(g.cast(value, np.float64), 1.0)), dtype),
    np.log: lambda g, value, _: g.Log(value),
    np.sqrt: lambda g, value, _: g.Sqrt(value),
    np.abs: lambda g, value, _: g.Abs(value),
}


def _applied(g: Sketch, step: Step, columns: list[Column]) -> list[Column]:
    """NumPy takes the logarithm of a narrow integer in a narrow float."""
    name = getattr(step.func, "__name__", type(step.func).__name__)
    if not isinstance(step.func, np.ufunc) or step.func not in _FUNCTIONS:
        raise allowed.unknown(f"FunctionTransformer with func={name}")
    if any(column.dtype.kind != "f" and column.dtype.itemsize < 4 for column in columns):
        raise allowed.unknown(f"FunctionTransformer with func={name}, on integers of under 32 bits")
    dtype = float_type(columns)
    return columns_of(_FUNCTIONS[step.func](g, matrix(g, columns, dtype), dtype), len(columns), dtype, rounded_by=name)


_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("ColumnTransformer", "FeatureUnion"), _side_by_side),
    **dict.fromkeys(parts.ENCODERS, encoders.encoded),
    **dict.fromkeys(("CountVectorizer", "TfidfVectorizer"), texts.vectorised),
    **dict.fromkeys(_SCALERS, _scaled),
    **dict.fromkeys(("PCA", "IncrementalPCA", "TruncatedSVD"), _projected),
    "TfidfTransformer": texts.weighted,
    "SimpleImputer": encoders.imputed,
    "Normalizer": _normalised,
    "Binarizer": _binarised,
    "KBinsDiscretizer": _binned,
    "PolynomialFeatures": _multiplied,
    "PowerTransformer": _powered,
    "FunctionTransformer": _applied,
}
