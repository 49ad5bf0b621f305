"""What a fitted estimator knows of its input columns: their names and types, categories, words and bin edges."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repo_builder.runtime import frames
from repo_builder.sources.estimators import boosters, parts
from repo_builder.sources.estimators.parts import Step, Table

SPREAD = np.linspace(-2, 2, 41)


@dataclass
class Learned:
    """Of one column, by the steps that read its values as they are."""

    samples: Table = None  # a Series
    is_used: bool = False
    is_opaque: bool = False  # code that we do not know reads it
    is_number: bool = False
    is_boosted: bool = False  # a booster reads it, which takes numbers and categories but no objects
    #: Those that an encoder knows, gaps included, with the ones that it treats apart first.
    values: list[object] = field(default_factory=list)
    is_nested: bool = False  # that encoder is not in the pipeline's first step
    as_objects: bool = False  # that encoder was fitted on a column of objects
    gap: str | None = None  # the kind of gap that an imputer of objects fills
    filler: object = None  # what it fills that with
    categories: list[object] | None = None  # of a booster that was fitted on a pandas category
    vectorisers: list[Step] = field(default_factory=list)
    edges: list[float] = field(default_factory=list)  # numbers at which a step changes its behaviour
    typical: Sequence[float] = ()

    @property
    def cells(self) -> list[object]:
        """The values that it is known to hold, without gaps."""
        values = self.categories or self.values or [self.filler]
        return [frames.plain(value) for value in values if not frames.gap_name(value)]

    @property
    def is_closed(self) -> bool:
        """Whether a category that a booster never saw can become a gap, as no other step tells the two apart."""
        return not (self.values or self.is_opaque)

    @property
    def encodes_gaps(self) -> bool:
        return any(map(frames.gap_name, self.values))

    @property
    def has_gaps_among_objects(self) -> bool:
        """Whether it was fitted on objects with gaps, which no tensor of numbers can stand for."""
        return any(value is None for value in self.values) or (self.as_objects and self.encodes_gaps)

    @property
    def gaps(self) -> list[str]:
        """The kinds of gap that it is known to hold, the likeliest first."""
        encoded = {frames.gap_name(value) for value in self.values}
        return [name for name in (self.gap, "null", "NaN") if name and (name == self.gap or name in encoded)]


def column_names(model: Step) -> list[str]:
    """Empty for a model that was fitted on a matrix, whose columns LightGBM names itself."""
    first = parts.steps_of(model)[0]
    if parts.booster_of(first) is not first:
        names = getattr(first, "feature_names_in_", getattr(model, "feature_names_in_", None))
    elif parts.library_of(first) == "lightgbm":
        names = first.feature_name()
    else:
        names = first.feature_names
    if names is None:
        return next((column_names(member) for member in parts.members_of(first)), [])
    names = list(map(str, names))
    if names == [f"Column_{number}" for number in range(len(names))]:
        return []
    return names


def width_of(model: Step) -> int:
    """0 if it does not say."""
    first = parts.steps_of(model)[0]
    if parts.booster_of(first) is not first:
        return int(getattr(first, "n_features_in_", 0))
    if parts.library_of(first) == "lightgbm":
        return int(first.num_feature())
    return int(first.num_features())


def reads_text(model: Step) -> bool:
    """Whether the first step that we know is a vectoriser. The user's own steps may clean the text before it."""
    for step in parts.steps_of(model):
        if parts.kind_of(step) == "FeatureUnion":
            return any(reads_text(inner) for _, inner, _ in parts.branches(step, 1))
        if not is_opaque(step):
            return parts.kind_of(step) in parts.VECTORISERS or any(map(reads_text, parts.members_of(step)))
    return False


def is_opaque(step: Step) -> bool:
    if parts.kind_of(step) == "FunctionTransformer":
        return not isinstance(step.func, np.ufunc)
    return not parts.kind_of(step)


def of_columns(model: Step, count: int, frame: Table = None) -> list[Learned]:
    """`frame` has samples, which may be needed to tell which of a booster's columns are categories."""
    columns = [Learned(samples=None if frame is None else frame.iloc[:, position]) for position in range(count)]
    _follow(parts.steps_of(model), columns, is_nested=False)
    return columns


def _note_categories(booster: Step, columns: Sequence[Learned]) -> None:
    frame = None
    if sampled := [column.samples for column in columns if column.samples is not None]:
        import pandas as pd

        # Nothing is known of the columns that an earlier step has made.
        series = {
            place: np.nan if column.samples is None else column.samples.array for place, column in enumerate(columns)
        }
        frame = pd.DataFrame(series, index=range(len(sampled[0])))
    for position, categories in boosters.categories_of(booster, frame).items():
        columns[position].categories = categories


def _follow(steps: Sequence[Step], columns: Sequence[Learned], *, is_nested: bool, is_filled: bool = False) -> None:
    """Up to the first step that changes the values. An imputer, or a branch with no steps, only passes them on."""
    if not steps:
        for column in columns:
            column.is_used = True
    for step in steps:
        if parts.has_branches(step):
            columns = _through_branches(step, columns, is_nested=is_nested, is_filled=is_filled)
            is_nested = True
        elif parts.kind_of(step) == "SimpleImputer":
            columns = _through_imputer(step, columns)
            is_filled = True
        else:
            _end_at(step, columns, is_nested=is_nested, is_filled=is_filled)
            return


def _end_at(step: Step, columns: Sequence[Learned], *, is_nested: bool, is_filled: bool) -> None:
    """Note what this step knows of the columns, or what the estimators within it do."""
    if members := parts.members_of(step):
        for member in members:
            _follow(parts.steps_of(member), columns, is_nested=True, is_filled=is_filled)
        if getattr(step, "passthrough", False):  # a stack's last estimator gets the columns too
            _follow([], columns, is_nested=True)
    elif preprocessor := getattr(step, "_preprocessor", None):
        for column in _through_branches(preprocessor, columns, is_nested=is_nested, is_filled=is_filled):
            column.is_number = True
    else:
        for position, column in enumerate(columns[: getattr(step, "n_features_in_", None)]):
            _note(step, position, column, is_nested=is_nested, is_filled=is_filled)
        booster = parts.booster_of(step)
        if booster and not is_filled and len(columns) == width_of(step):
            _note_categories(booster, columns)


def _through_branches(step: Step, columns: Sequence[Learned], *, is_nested: bool, is_filled: bool) -> list[Learned]:
    places = getattr(step, "output_indices_", {})
    after = [Learned() for _ in range(max((place.stop for place in places.values()), default=0))]
    for name, inner, positions in parts.branches(step, len(columns)):
        taken = [columns[position] for position in positions if position < len(columns)]
        steps = parts.steps_of(inner)
        _follow(steps, taken, is_nested=is_nested, is_filled=is_filled)
        if not steps and name in places:
            after[places[name]] = taken
    return after


def _through_imputer(step: Step, columns: Sequence[Learned]) -> list[Learned]:
    for column, filler in zip(columns, step.statistics_, strict=False):
        column.is_used = True
        if step.strategy in ("mean", "median") or step._fit_dtype.kind != "O":
            column.is_number = True
            if isinstance(step.missing_values, (int, float)) and not frames.gap_name(step.missing_values):
                column.edges.append(step.missing_values)
        else:
            column.gap = frames.gap_name(step.missing_values)
            column.filler = filler
    # A column that was all gaps is dropped.
    pairs = zip(columns, step.statistics_, strict=False)
    return [column for column, filler in pairs if frames.gap_name(filler) != "NaN"]


def _note(step: Step, position: int, column: Learned, *, is_nested: bool, is_filled: bool) -> None:
    kind = parts.kind_of(step)
    column.is_used = True
    if is_opaque(step):
        column.is_opaque = True
    elif kind in parts.VECTORISERS:
        column.vectorisers.append(step)
    elif kind in parts.ENCODERS:
        column.is_nested = is_nested and (column.is_nested or not column.values)
        column.values += [*_treated_apart(step, position), *step.categories_[position].tolist()]
        column.as_objects |= step.categories_[position].dtype == object and not is_filled
    elif booster := parts.booster_of(step):
        column.is_number |= not boosters.takes_categories(booster, position)
        column.is_boosted = True
        column.edges += _special_to(step)
    else:
        column.is_number = True
        _note_numbers(step, position, column)


def _note_numbers(step: Step, position: int, column: Learned) -> None:
    kind = parts.kind_of(step)
    if kind == "KBinsDiscretizer":
        column.edges += [edge for edge in step.bin_edges_[position].tolist() if np.isfinite(edge)]
    elif kind == "Binarizer":
        column.edges.append(step.threshold)
    elif kind == "BernoulliNB" and step.binarize is not None:
        column.edges.append(step.binarize)
    elif kind == "MinMaxScaler" and step.clip:
        column.edges += [step.data_min_[position], step.data_max_[position]]
    elif kind == "StandardScaler" and step.mean_ is not None and step.scale_ is not None:
        column.typical = step.mean_[position] + step.scale_[position] * SPREAD


def _treated_apart(encoder: Step, position: int) -> list[object]:
    """The category that it drops, and those that it takes together as rare."""
    rare = getattr(encoder, "infrequent_categories_", None)
    dropped = getattr(encoder, "drop_idx_", None)
    apart = []
    if dropped is not None and dropped[position] is not None:
        apart.append(encoder.categories_[position][dropped[position]])
    if rare is not None and rare[position] is not None:
        apart += rare[position][:8].tolist()
    return apart


def _special_to(step: Step) -> list[float]:
    """Zero may be a gap to either library, and LightGBM takes all below 1e-35 for zero."""
    if parts.library_of(step) != "xgboost":
        return [0.0, 1e-40, -float(np.float32(1e-35))]
    missing = getattr(step, "missing", np.nan)
    if frames.gap_name(missing):
        return [0.0]
    return [0.0, missing]
