"""What an XGBoost or LightGBM booster has stored about its task and its columns."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.sources.estimators import parts
from repo_builder.sources.estimators.parts import Step, Table

_TASKS = {
    **dict.fromkeys(("binary:logistic", "multi:softprob", "binary", "multiclass", "multiclassova"), "probabilities"),
    **dict.fromkeys(("multi:softmax", "binary:hinge"), "labels"),
}
Categories = dict[int, list[object]]  # by the position of their column
_MOST_PAIRINGS = 64


def learner_of(booster: Step) -> dict[str, Any]:
    """XGBoost's settings."""
    return dict(json.loads(booster.save_config())["learner"])


def is_linear(booster: Step) -> bool:
    return parts.library_of(booster) == "xgboost" and learner_of(booster)["gradient_booster"]["name"] == "gblinear"


def objective_of(booster: Step) -> str:
    if parts.library_of(booster) == "xgboost":
        return str(learner_of(booster)["objective"]["name"])
    return header_of(booster).get("objective", "").partition(" ")[0]


def header_of(booster: Step) -> dict[str, str]:
    """The lines above the first tree of LightGBM's file."""
    lines = booster.model_to_string(1).partition("\n\n")[0].splitlines()
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def task_of(booster: Step) -> str:
    objective = objective_of(booster)
    if objective == "binary:logistic" and int(learner_of(booster)["learner_model_param"].get("num_target", 1)) > 1:
        return "multilabel"
    return _TASKS.get(objective, "prediction")


def method_of(booster: Step) -> str:
    """XGBoost's bare booster predicts from its own kind of matrix, which trees can do without."""
    if parts.library_of(booster) != "xgboost":
        return "predict"
    if is_linear(booster):
        return "DMatrix"
    return "inplace_predict"


def categories_of(booster: Step, frame: Table = None) -> Categories:
    """Those of the columns that were pandas categories when it was fitted, as far as it and `frame` show them."""
    if parts.library_of(booster) == "xgboost":
        return _of_xgboost(booster, frame)
    lists = booster.pandas_categorical or []
    typed = []
    if frame is not None:
        typed = [position for position, dtype in enumerate(frame.dtypes) if dtype.name == "category"]
    if not lists or len(typed) == len(lists):
        return dict(zip(typed, lists, strict=False))
    pairings = _pairings(booster, lists, frame)
    if len(pairings) == 1:
        return dict(zip(pairings[0], lists, strict=True))
    if frame is None:
        return {}
    raise UsageError(
        f"LightGBM was fitted with {len(lists)} pandas categories, and has not kept which columns they were. Give "
        "samples whose columns have that dtype: a Parquet file, or a DataFrame from get_dataloader()."
    )


def takes_categories(booster: Step, position: int) -> bool:
    """Whether this column may have been a pandas category."""
    if parts.library_of(booster) == "lightgbm":
        return bool(booster.pandas_categorical)
    return bool(booster.feature_types and booster.feature_types[position] == "c")


def _of_xgboost(booster: Step, frame: Table) -> Categories:
    if "c" not in (booster.feature_types or ()) or not hasattr(booster, "get_categories"):
        return {}
    stored = booster.get_categories(export_to_arrow=True)
    categories: Categories = {}
    if stored.empty():  # it was fitted on codes
        return {}
    for position, (name, values) in enumerate(stored.to_arrow()):
        if not values:
            continue
        if "string" not in str(values.type):
            categories[position] = values.to_pylist()
            continue
        series = None if frame is None else frame.iloc[:, position]
        if names := _names(values.cast("binary").to_pylist(), series):
            categories[position] = list(names)
        elif frame is not None:
            raise UsageError(
                f"XGBoost has stored the categories of {name} cut short, as it does beyond ASCII. Give samples that "
                "have them all in their dtype: a Parquet file, or a DataFrame from get_dataloader()."
            )
    return categories


def _names(stored: list[bytes], series: Table) -> list[str] | None:
    """XGBoost 3.2 counts a name's characters, and then keeps that many bytes. So the last names may be incomplete."""
    joined = b"".join(stored)
    if joined.isascii():
        return [name.decode() for name in stored]
    if series is None:
        return None
    if series.dtype.name == "category":
        typed = series.cat.categories.tolist()
        if "".join(map(str, typed)).encode().startswith(joined) and len(typed) == len(stored):
            return list(typed)
    shown = {cell for cell in series.astype("category").cat.categories if isinstance(cell, str)}
    text = joined.decode(errors="ignore")
    names: list[str] = []
    for size in map(len, stored):
        start = text[:size]
        text = text[size:]
        if len(start) == size:
            names.append(start)
            continue
        fitting = [cell for cell in shown - set(names) if len(cell) == size and cell.startswith(start)]
        if len(fitting) != 1:
            return None
        names.append(fitting[0])
    # A later XGBoost may have counted bytes. Then the samples have its names, and not these.
    whole = [name.decode(errors="replace") for name in stored]
    return max(names, whole, key=lambda reading: len(shown.intersection(reading)))


def _pairings(booster: Step, lists: Sequence[list[object]], frame: Table) -> list[tuple[int, ...]]:
    """The columns that LightGBM's lists may belong to. They are in the columns' order, and it has no more on that."""
    ranges = header_of(booster)["feature_infos"].split(" ")
    seen: list[list[object]] = [[] for _ in ranges]
    if frame is not None:
        seen = [frame.iloc[:, position].dropna().tolist() for position in range(len(ranges))]
    texts = {column for column, cells in enumerate(seen) if any(isinstance(cell, str) for cell in cells)}
    pairings: list[tuple[int, ...]] = [()]
    for number, categories in enumerate(lists):
        room = range(number, len(ranges) - (len(lists) - 1 - number))
        fitting = [
            column
            for column in room
            if _may_be_codes(ranges[column], len(categories)) and _are_among(seen[column], categories)
        ]
        longer = (
            (*before, column)
            for before, column in itertools.product(pairings, fitting)
            if column > max(before, default=-1) and texts.intersection(range(column)) <= set(before)
        )
        pairings = list(itertools.islice(longer, _MOST_PAIRINGS))
        if len(pairings) == _MOST_PAIRINGS:
            return []
    return _telling([pairing for pairing in pairings if texts <= set(pairing)], ranges, lists, frame is not None)


def _telling(
    pairings: list[tuple[int, ...]], ranges: Sequence[str], lists: Sequence[list[object]], has_samples: bool
) -> list[tuple[int, ...]]:
    """One, if that is the usual one, or if they all come to the same."""
    # An ordered category is split as a number.
    numbers = {position for position, stated in enumerate(ranges) if stated.startswith("[")}
    usual = tuple(position for position, stated in enumerate(ranges) if stated != "none" and position not in numbers)
    are_texts = all(isinstance(cell, str) for categories in lists for cell in categories)
    if usual in pairings and (has_samples or are_texts):
        return [usual]
    # Categories 0, 1, 2 and so on are their own codes, as are the plain integers that it splits as categories.
    are_codes = [categories == list(range(len(categories))) for categories in lists]
    effects = {
        tuple(
            None if is_code and position not in numbers else position
            for position, is_code in zip(pairing, are_codes, strict=True)
        )
        for pairing in pairings
    }
    if len(effects) == 1:
        return pairings[:1]
    return pairings


def _may_be_codes(stated: str, count: int) -> bool:
    """`stated` is what it saw in a column: "[low:high]", its categories with colons between, or "none"."""
    if stated == "none":
        return True
    values = [float(text) for text in stated.strip("[]").split(":")]
    return all(value.is_integer() and -1 <= value < count for value in values)


def _are_among(cells: Sequence[object], categories: Sequence[object]) -> bool:
    """Some of them, since samples may hold categories that it never saw."""
    spellings = {*categories, *map(str, categories)}
    return not cells or any(cell in spellings for cell in cells)
