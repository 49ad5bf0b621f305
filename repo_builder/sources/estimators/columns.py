"""A pipeline's transformers as ONNX, computing in the types that scikit-learn does.

skl2onnx works in float32 and folds a scaler's arithmetic, which moves values across a tree's thresholds. So the steps
that usually come before trees are written here, and all others are left to it.
"""

import contextlib
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import skl2onnx
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType

from repo_builder.interfaces import ConversionError
from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators import parts, texts
from repo_builder.sources.sketch import OPSETS, Sketch

_IN_FLOAT32 = {"LinearClassifier", "LinearRegressor", "Scaler", "Normalizer"}  # whatever they are given
_UNSEEN = "\x01unseen"
_REFUSED = 1 << 30  # as an index into a table, it fails the request


@dataclass(frozen=True)
class Column:
    """One column of a tensor of rank 2."""

    tensor: str
    index: int
    width: int  # of the tensor
    dtype: np.dtype[Any]


def columns_of(tensor: str, width: int, dtype: Any) -> list[Column]:
    return [Column(tensor, index, width, np.dtype(dtype)) for index in range(width)]


def float_type(columns: Sequence[Column]) -> np.dtype[Any]:
    common = np.result_type(*{column.dtype for column in columns})
    return common if common == np.float32 else np.dtype(np.float64)


def matrix(g: Sketch, columns: Sequence[Column], dtype: Any) -> str:
    pieces = []
    for (tensor, width, own), run in itertools.groupby(columns, lambda c: (c.tensor, c.width, c.dtype)):
        if (own.kind == "O") != (np.dtype(dtype).kind == "O"):
            raise ConversionError("a step gets strings where it should get numbers, or the reverse")
        indices = [column.index for column in run]
        piece = tensor if indices == list(range(width)) else g.Gather(tensor, indices, axis=1)
        pieces.append(piece if own == dtype else g.cast(piece, dtype))
    return g.join(pieces, 1)


def transformed(g: Sketch, steps: Sequence[Any], columns: list[Column]) -> list[Column]:
    for step in steps:
        kind = parts.kind_of(step)
        if kind in ("ColumnTransformer", "FeatureUnion"):
            columns = _side_by_side(g, step, columns)
        elif kind in parts.ENCODERS:
            columns = [new for number in range(len(columns)) for new in _encoded(g, step, number, columns[number])]
        elif kind == "SimpleImputer":
            columns = _imputed(g, step, columns)
        elif kind in parts.VECTORISERS[:2]:
            counts = texts.vectorised(g, step, matrix(g, columns, object))
            columns = columns_of(counts, len(step.vocabulary_), np.float64)
        elif kind in ("StandardScaler", "MinMaxScaler", "RobustScaler", "MaxAbsScaler"):
            columns = _scaled(g, step, columns)
        elif hasattr(step, "get_support") and kind:
            columns = list(itertools.compress(columns, step.get_support()))
        else:
            (value, *_), dtype = by_skl2onnx(g, step, columns)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                width = step.transform(np.ones((1, len(columns)))).shape[1]
            columns = columns_of(g.cast(value, dtype), width, dtype)
    return columns


def by_skl2onnx(g: Sketch, step: Any, columns: Sequence[Column]) -> tuple[list[str], np.dtype[Any]]:
    dtype = float_type(columns)
    if dtype == np.float64:
        with contextlib.suppress(Exception):  # then the converter or the runtime has only a float32 form
            model = converted(step, [("x", DoubleTensorType([None, len(columns)]))], black_op=_IN_FLOAT32)
            onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
            return g.include(model, [matrix(g, columns, dtype)]), dtype
    model = converted(step, [("x", FloatTensorType([None, len(columns)]))])
    return g.include(model, [matrix(g, columns, np.float32)]), dtype


def converted(step: Any, tensors: list[tuple[str, Any]], **settings: Any) -> Any:
    """By skl2onnx, with probabilities as a tensor."""
    convert = partial(skl2onnx.convert_sklearn, step, "step", tensors, target_opset=dict(OPSETS), **settings)
    try:
        return convert(options={"zipmap": False} if hasattr(step, "classes_") else None)
    except NameError:  # it has no such option
        return convert()


def _side_by_side(g: Sketch, step: Any, columns: list[Column]) -> list[Column]:
    if parts.kind_of(step) == "FeatureUnion":
        branches = [(name, inner, range(len(columns))) for name, inner in step.transformer_list if inner != "drop"]
    else:
        branches = list(parts.branches(step))  # type: ignore[arg-type]
    result = []
    for name, inner, positions in branches:
        own = transformed(g, parts.steps_of(inner), [columns[position] for position in positions])
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            dtype = float_type(own)
            own = columns_of(g.Mul(matrix(g, own, dtype), dtype.type(weight)), len(own), dtype)
        result += own
    return result


def _scaled(g: Sketch, step: Any, columns: list[Column]) -> list[Column]:
    """A scaler works in place. Only StandardScaler first rounds what it learned to the input's type."""
    dtype, kind = float_type(columns), parts.kind_of(step)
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
        value = g.Clip(value, *map(dtype.type, getattr(step, "feature_range", (-1, 1))))
    return columns_of(value, len(columns), dtype)


def _imputed(g: Sketch, step: Any, columns: list[Column]) -> list[Column]:
    filled, gaps, absent = [], [], step.missing_values
    is_nan = not isinstance(absent, (str, int, float)) or absent != absent
    numbers = [column for column in columns if column.dtype != object]
    for column, fill in zip(columns, step.statistics_, strict=True):
        dtype = column.dtype if column.dtype == object else float_type(numbers)
        value = matrix(g, [column], dtype)
        marker = (
            np.array("" if is_nan else absent, object)
            if dtype.kind == "O"
            else np.array(np.nan if is_nan else absent, dtype)
        )
        gaps.append(g.IsNaN(value) if is_nan and dtype.kind != "O" else g.Equal(value, marker))
        if fill == fill:  # a column that was all missing is dropped
            filled += columns_of(g.Where(gaps[-1], np.array(fill, dtype), value), 1, dtype)
    flagged = step.indicator_.features_ if step.add_indicator else ()
    return filled + [Column(gaps[position], 0, 1, np.dtype(bool)) for position in flagged]


def position_in(g: Sketch, column: Column, categories: Sequence[Any], otherwise: int) -> str:
    """Of each row's value, as a tensor of rank 1."""
    gaps = [n for n, value in enumerate(categories) if value is None or value != value]
    if column.dtype == object:
        keys = dict.fromkeys([""], gaps[0]) if gaps else {}
        keys |= {value: n for n, value in enumerate(categories) if isinstance(value, str)}
        table = {"keys_strings": list(keys), "values_int64s": list(keys.values()), "default_int64": otherwise}
        return g.Reshape(g.LabelEncoder(matrix(g, [column], object), domain="ai.onnx.ml", **table), [-1])
    value = matrix(g, [column], np.float64)
    hits = g.Concat(g.Equal(value, np.array([categories], np.float64)), g.IsNaN(value), axis=1)
    first = g.ArgMax(g.Pad(g.cast(hits, np.float32), [0, 0, 0, 1], np.float32(1)), axis=1, keepdims=0)
    return g.Gather([*range(len(categories)), next(iter(gaps), otherwise), otherwise], first)


def _encoded(g: Sketch, step: Any, number: int, column: Column) -> list[Column]:
    """The encoder itself says what each category becomes, so its rules on dropped and rare ones need no copy."""
    categories = step.categories_[number].tolist()
    is_one_hot, takes_unseen = parts.kind_of(step) == "OneHotEncoder", getattr(step, "handle_unknown", "") != "error"
    numbers = [value for value in categories if not isinstance(value, str) and value is not None and value == value]
    values = [*categories, *[_UNSEEN if column.dtype == object else int(max(numbers, default=0)) + 2] * takes_unseen]
    widths = step._n_features_outs if is_one_hot else None
    pieces: list[Array] = []
    for start in range(0, len(values), 256):
        rows = np.array([[own[0] for own in step.categories_]] * len(values[start : start + 256]), object)
        rows[:, number] = values[start : start + 256]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = step.transform(rows)
        result = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
        widths = widths or [result.shape[1] // len(step.categories_)] * len(step.categories_)
        own = result[:, sum(widths[:number]) :][:, : widths[number]]
        pieces.append(np.where(own.any(1), own.argmax(1), -1)[:, None] if is_one_hot and own.size else own)
    assert widths
    if not widths[number]:
        return []
    position = position_in(g, column, categories, len(categories) if takes_unseen else _REFUSED)
    value = g.Gather(np.concatenate(pieces), position)
    value = g.cast(g.Equal(value, np.arange(widths[number])[None]), result.dtype) if is_one_hot else value
    return columns_of(value, widths[number], result.dtype)
