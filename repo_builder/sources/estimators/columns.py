"""A table while it is converted: the columns of ONNX tensors, each in the type that scikit-learn would have."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from repo_builder.domain import TensorSpec
from repo_builder.runtime import frames
from repo_builder.runtime.frames import Form
from repo_builder.sources.estimators.allowed import unknown
from repo_builder.sources.sketch import Sketch

DType = np.dtype[Any]
_PLAIN = Form("object")
_REFUSED = "refused: "


@dataclass(frozen=True)
class Column:
    """One column of a tensor of rank 2."""

    tensor: str
    index: int
    width: int  # of the tensor
    dtype: DType
    form: Form = _PLAIN  # how a string stands for its cell
    #: The step, if any, whose arithmetic the graph does in another order, so that the last bits may differ.
    rounded_by: str | None = None
    #: Whether pandas has guessed its type anew. That turns None into NaN, but only if some row holds a string.
    is_retyped: bool = False
    is_bounded: bool = False  # no request can make it NaN or infinite, as with a count of words


def columns_of(
    tensor: str, width: int, dtype: DTypeLike, form: Form = _PLAIN, rounded_by: str | None = None
) -> list[Column]:
    return [Column(tensor, index, width, np.dtype(dtype), form, rounded_by) for index in range(width)]


def bounded(columns: Sequence[Column]) -> list[Column]:
    return [replace(column, is_bounded=True) for column in columns]


def bounded_like(columns: Sequence[Column], given: Sequence[Column]) -> list[Column]:
    """The columns that a step makes of those `given`, if its arithmetic keeps bounded numbers so."""
    if all(column.is_bounded for column in given):
        return bounded(columns)
    return list(columns)


def float_type(columns: Sequence[Column]) -> DType:
    common = np.result_type(*{column.dtype for column in columns})
    if common == np.float16:
        raise unknown("arithmetic in float16")
    if common == np.float32:
        return common
    return np.dtype(np.float64)


def rounder_of(columns: Sequence[Column]) -> str | None:
    return next((column.rounded_by for column in columns if column.rounded_by), None)


def check_comparable(columns: Sequence[Column], reader: str, *, in_float64_too: bool = False) -> None:
    """A threshold may be a very value of the training data, which comes up again and must not be rounded otherwise.

    Most trees split between two values, or round to float32 first, so the last bits of a float64 do not matter to them.
    """
    if rounder := rounder_of([column for column in columns if in_float64_too or column.dtype == np.float32]):
        where = "" if in_float64_too else " in float32"
        raise unknown(f"{reader} after {rounder}{where}, whose rounding moves values across its thresholds")


def matrix(g: Sketch, columns: Sequence[Column], dtype: DTypeLike) -> str:
    """The columns as one tensor of this type. Neighbours from one tensor are taken together."""
    wants_text = np.dtype(dtype).kind == "O"
    if not wants_text:
        columns = [_as_number(g, column) if column.dtype == object else column for column in columns]
    pieces = []
    for (tensor, width, piece_type), run in itertools.groupby(columns, attrgetter("tensor", "width", "dtype")):
        if wants_text and piece_type.kind != "O":
            raise unknown("a step that reads text, and is given numbers")
        indices = [column.index for column in run]
        piece = tensor
        if indices != list(range(width)):
            piece = g.Gather(piece, indices, axis=1)
        if piece_type != dtype:
            piece = g.cast(piece, dtype)
        pieces.append(piece)
    return g.join(pieces, 1)


def finite_matrix(g: Sketch, columns: Sequence[Column], dtype: DTypeLike, reader: str) -> str:
    """For a step that raises on NaN and infinity, where its graph would answer with some label."""
    refuse_odd_numbers(g, columns, dtype, reader, takes_nan=False)
    return matrix(g, columns, dtype)


def refuse_odd_numbers(g: Sketch, columns: Sequence[Column], dtype: DTypeLike, reader: str, *, takes_nan: bool) -> None:
    """Infinity, and perhaps NaN, in the type that the step reads them as. A large float64 is infinite as float32."""
    kinds = "f" if takes_nan else "fO"  # among objects, a gap becomes NaN
    doubtful = [column for column in columns if column.dtype.kind in kinds and not column.is_bounded]
    if not doubtful:
        return
    value = matrix(g, doubtful, dtype)
    too_large = f"infinity, or number too large for {np.dtype(dtype).name}"
    if takes_nan:
        refuse(g, g.IsInf(value), f"{reader} takes no {too_large}")
    else:
        refuse(g, g.IsNaN(g.Sub(value, value)), f"{reader} takes no NaN or {too_large}")


def refuse(g: Sketch, faults: str, reason: str) -> None:
    """If any of `faults` is true. A graph cannot raise, so this is a Reshape that fails, and whose name says why.

    Nothing waits for it but the answer, so the graph must get to its end on such a request too.
    """
    flags = g.Concat(g.Reshape(g.cast(faults, np.int32), [-1]), np.zeros(1, np.int32), axis=0)  # never empty
    g.Reshape([1], g.Add(g.cast(g.ReduceMax(flags), np.int64), [1]))
    name = f"{_REFUSED}{reason}"
    earlier = sum(node.name.rstrip() == name for node in g.nodes)
    g.nodes[-1].name = name + " " * earlier  # no two nodes may have one name


def unless_refused(g: Sketch, value: str) -> str:
    """The value, once every refusal so far has let the request through."""
    for one in [node.output[0] for node in g.nodes if node.name.startswith(_REFUSED)]:
        value = g.Expand(value, one)
    return value


def looped(g: Sketch, start: str, dtype: DTypeLike, step: Callable[[Sketch, str], tuple[str, str]], most: int) -> str:
    """Applies `step` to a matrix, once and then for as long as it says to go on. It gives that, and the next matrix."""
    body = g.inner()
    count = body.name()
    is_wanted = body.name()
    current = body.name()
    goes_on, following = step(body, current)
    specs = [(count, "int64", ()), (is_wanted, "bool", ()), (current, np.dtype(dtype).name, (-1, -1))]
    graph = body.graph({spec[0]: TensorSpec(*spec) for spec in specs}, [(goes_on, bool), (following, dtype)])
    return g.Loop(most, np.array(True), start, body=graph)


def looked_up(g: Sketch, texts: str, table: dict[str, int], otherwise: int) -> str:
    keys = table or {"": otherwise}  # it may not be empty
    return g.LabelEncoder(
        texts, domain="ai.onnx.ml", keys_strings=list(keys), values_int64s=list(keys.values()), default_int64=otherwise
    )


def spellings(cell: object, form: Form) -> list[str]:
    """Every string that stands for this cell, or for one that equals it, as True equals 1."""
    if gap := frames.gap_name(cell):
        texts = ["", *(frames.MARK + name for name in frames.GAPS)]
        return [text for text in texts if frames.gap_name(frames.cell_of(text, form)) == gap]
    cell = frames.plain(cell)
    if isinstance(cell, str):
        return [frames.text_of(cell, form)]
    if not isinstance(cell, (bool, int, float)):
        if form.dtype == "category":  # such as the intervals of pandas.cut
            return [frames.text_of(cell, form)]
        raise unknown(f"a category that is a {type(cell).__name__}")
    numbers = [cell, float(cell), bool(cell)]
    if np.isfinite(cell):
        numbers.append(int(cell))
    equals = [other for other in numbers if other == cell]
    texts = [text for other in equals for text in (str(other), str(other).lower(), frames.MARK + json.dumps(other))]
    return [text for text in dict.fromkeys(texts) if frames.cell_of(text, form) == cell]


def _as_number(g: Sketch, column: Column) -> Column:
    """True and False among gaps are objects, which a step that wants numbers takes for 1, 0 and NaN."""
    if column.form.cells != "bool":
        raise unknown("a step that reads numbers, and is given a column of objects")
    cells = (False, True, None, np.nan)
    table = {text: number for number, cell in enumerate(cells) for text in spellings(cell, column.form)}
    positions = looked_up(g, matrix(g, [column], object), table, -1)
    refuse(g, g.Less(positions, 0), "a column of True and False holds something else")
    return Column(g.Gather(np.array([0, 1, np.nan, np.nan]), positions), 0, 1, np.dtype(np.float64))
