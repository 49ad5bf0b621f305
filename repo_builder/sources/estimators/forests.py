"""Any library's trees, as Treelite reads them, in ONNX with float64 thresholds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import numpy_helper

from repo_builder.runtime.structure import Array
from repo_builder.sources.sketch import Sketch

if TYPE_CHECKING:
    import treelite

Test = tuple[int, tuple[int, ...]]  # a feature, and the categories that go one way

_MODES = np.array(["LEAF", "BRANCH_EQ", "BRANCH_LT", "BRANCH_LEQ", "BRANCH_GT", "BRANCH_GTE"])  # by Treelite's numbers
_LEAF = 0
_CATEGORICAL = 2
_GREATER = 4
# In the place of a category's code:
_OTHER = -1
_GAP = -2


@dataclass(frozen=True)
class _Tree:
    nodes: dict[str, Array]  # ONNX's attributes
    leaves: Array
    weights: Array  # a row for each leaf
    places: Array  # the score that each column of the weights adds to


def field(forest: treelite.Model, name: str) -> Any:
    return forest.get_header_accessor().get_field(name)


def score_count(forest: treelite.Model) -> int:
    return len(field(forest, "base_scores"))


def margins(g: Sketch, forest: treelite.Model, features: str, *, truncates: bool, in_full: bool) -> str:
    """From float64 features to the scores before their link, in float64.

    `truncates` if a code between -1 and 0 is category 0. ONNX rounds each sum to float32, unless it is `in_full`.
    """
    tests: dict[Test, int] = {}  # each becomes a feature of its own, by which the node then splits
    trees = [_tree(forest, number, tests) for number in range(forest.num_tree)]
    count = score_count(forest)
    features = _with_tests(g, features, forest.num_feature, list(tests), truncates)
    if in_full:
        sums = _summed(g, features, _in_two_parts(trees, count), 2 * count)
        total = g.Add(*g.several(2, "Split", sums, axis=1, num_outputs=2))
    else:
        total = _summed(g, features, trees, count)
    if field(forest, "average_tree_output")[0]:
        total = g.Div(total, np.bincount(np.concatenate([tree.places for tree in trees])).astype(np.float64))
    return g.Add(total, field(forest, "base_scores").astype(np.float64))


def _tree(forest: treelite.Model, number: int, tests: dict[Test, int]) -> _Tree:
    read = forest.get_tree_accessor(number).get_field
    kinds = read("node_type")
    feature = read("split_index").clip(0)
    threshold = read("threshold").astype(np.float64)
    modes = np.where(kinds == _LEAF, _LEAF, read("cmp"))
    yes = read("cleft").clip(0)
    no = read("cright").clip(0)
    missing = read("default_left").astype(np.int64)
    for node in np.flatnonzero(kinds == _CATEGORICAL).tolist():
        listed = read("category_list")[read("category_list_begin")[node] : read("category_list_end")[node]]
        feature[node] = tests.setdefault((int(feature[node]), tuple(listed.tolist())), forest.num_feature + len(tests))
        modes[node] = _GREATER
        threshold[node] = 0.5
        if read("category_list_right_child")[node]:
            yes[node], no[node] = no[node], yes[node]
            missing[node] = 1 - missing[node]
    leaves = np.flatnonzero(kinds == _LEAF)
    if read("leaf_vector").size:
        width = int(np.prod(field(forest, "leaf_vector_shape")))
        weights = read("leaf_vector")[read("leaf_vector_begin")[leaves, None].astype(int) + np.arange(width)]
    else:
        weights = read("leaf_value")[leaves, None]
    first = max(0, field(forest, "target_id")[number]) * field(forest, "num_class").max()
    first += max(0, field(forest, "class_id")[number])
    nodes = {
        "nodes_treeids": np.full(len(kinds), number),
        "nodes_nodeids": np.arange(len(kinds)),
        "nodes_featureids": feature,
        "nodes_modes": _MODES[modes],
        "nodes_truenodeids": yes,
        "nodes_falsenodeids": no,
        "nodes_missing_value_tracks_true": missing,
        "nodes_values_as_tensor": threshold,
    }
    return _Tree(nodes, leaves, weights.astype(np.float64), first + np.arange(weights.shape[1]))


def _in_two_parts(trees: Sequence[_Tree], count: int) -> list[_Tree]:
    """Each weight as a multiple of a step so coarse that any sum of those is a float32, and the small rest."""
    largest = sum(float(np.abs(tree.weights).max()) for tree in trees) or 1.0
    step = 2.0 ** (np.ceil(np.log2(largest)) - 23)
    split = []
    for tree in trees:
        coarse = np.round(tree.weights / step) * step
        weights = np.concatenate([coarse, tree.weights - coarse], 1)
        split.append(_Tree(tree.nodes, tree.leaves, weights, np.concatenate([tree.places, tree.places + count])))
    return split


def _summed(g: Sketch, features: str, trees: Sequence[_Tree], count: int) -> str:
    each = [
        tree.nodes
        | {
            "target_treeids": np.full(tree.weights.size, number),
            "target_nodeids": np.repeat(tree.leaves, len(tree.places)),
            "target_ids": np.tile(tree.places, len(tree.leaves)),
            "target_weights_as_tensor": tree.weights.ravel(),
        }
        for number, tree in enumerate(trees)
    ]
    settings = {}
    for name in each[0]:
        joined = np.concatenate([of_tree[name] for of_tree in each])
        settings[name] = numpy_helper.from_array(joined) if name.endswith("tensor") else joined.tolist()
    return g.cast(g.TreeEnsembleRegressor(features, domain="ai.onnx.ml", n_targets=count, **settings), np.float64)


def _with_tests(g: Sketch, features: str, width: int, tests: Sequence[Test], truncates: bool) -> str:
    """The features, and then for each test 1 if its feature is among its categories. NaN stays NaN."""
    if not tests:
        return features
    order = sorted(range(len(tests)), key=lambda number: tests[number][0])
    pieces = []
    for feature in sorted({feature for feature, _ in tests}):
        sets = [categories for tested, categories in tests if tested == feature]
        pieces.append(_among(g, g.Gather(features, np.int64(feature), axis=1), sets, truncates))
    places = np.concatenate([np.arange(width), width + np.argsort(order)])
    return g.Gather(g.join([features, *pieces], 1), places, axis=1)


def _among(g: Sketch, value: str, sets: Sequence[tuple[int, ...]], truncates: bool) -> str:
    """A table has a row for each code that some set holds, one for all other values, and one for NaN."""
    rows = {code: row for row, code in enumerate(sorted({0}.union(*sets)))}
    table = np.zeros((len(rows) + 2, len(sets)))
    for number, codes in enumerate(sets):
        table[[rows[code] for code in codes], number] = 1
    table[-1] = np.nan
    is_code = g.Greater(value, -1.0) if truncates else g.GreaterOrEqual(value, 0.0)
    code = g.Where(g.And(is_code, g.Less(value, max(rows) + 1.0)), value, float(_OTHER))
    row_of_value = g.LabelEncoder(
        g.cast(g.Where(g.IsNaN(value), float(_GAP), code), np.int64),
        domain="ai.onnx.ml",
        keys_int64s=[*rows, _GAP],
        values_int64s=[*rows.values(), len(rows) + 1],
        default_int64=len(rows),
    )
    return g.Gather(table, row_of_value)
