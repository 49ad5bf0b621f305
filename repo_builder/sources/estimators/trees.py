"""Any library's trees, as Treelite reads them, in ONNX with float64 thresholds."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import treelite
from onnx import numpy_helper

from repo_builder.interfaces import ConversionError
from repo_builder.runtime.structure import Array
from repo_builder.sources.estimators import parts
from repo_builder.sources.sketch import Sketch

_MODES = np.array(["LEAF", "BRANCH_EQ", "BRANCH_LT", "BRANCH_LEQ", "BRANCH_GT", "BRANCH_GTE"])  # by Treelite's numbers
_LEAF, _CATEGORICAL, _GREATER = 0, 2, 4
_FORESTS = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting")


def read(step: Any) -> Any:
    """Treelite's model of it, or None if it is not an ensemble that Treelite knows."""
    kind, booster = parts.kind_of(step), parts.booster_of(step)
    if parts.library_of(step) == "lightgbm":
        return treelite.frontend.from_lightgbm(booster)
    if parts.library_of(step) == "xgboost":
        if json.loads(booster.save_config())["learner"]["gradient_booster"]["name"] == "gblinear":
            return None
        best = booster.attr("best_iteration") if booster is not step else None
        content = json.loads((booster[: int(best) + 1] if best else booster).save_raw("json"))
        inner = content["learner"]["gradient_booster"]
        inner.get("gbtree", inner)["model"].pop("cats", None)  # Treelite refuses their names; our graph looks them up
        return treelite.frontend.from_xgboost_json(json.dumps(content))
    if kind.startswith(("DecisionTree", "ExtraTreeC", "ExtraTreeR")):
        from sklearn import ensemble

        forest = ensemble.RandomForestClassifier(1) if hasattr(step, "classes_") else ensemble.RandomForestRegressor(1)
        vars(forest).update(
            {name: value for name, value in vars(step).items() if name.endswith("_")}, estimators_=[step]
        )
        return treelite.sklearn.import_model(forest)
    if getattr(step, "_preprocessor", None):  # it is converted as a step before this one
        step = copy.copy(step)
        step._preprocessor = None
    return treelite.sklearn.import_model(step) if kind.startswith(_FORESTS) else None


def compares_in_float32(step: Any) -> bool:
    return parts.library_of(step) != "lightgbm" and not hasattr(step, "_predictors")


def score_count(model: Any) -> int:
    return len(model.get_header_accessor().get_field("base_scores"))


def scores(g: Sketch, model: Any, features: str) -> str:
    """From float64 features to what Treelite would predict, in float64."""
    header, count = model.get_header_accessor().get_field, score_count(model)
    classes, targets = header("class_id"), header("target_id")
    nodes: dict[str, list[Array]] = {}
    sets: dict[int, dict[tuple[int, ...], None]] = {}  # the categories that go one way, by feature
    tests: list[tuple[Array, int, int, tuple[int, ...]]] = []
    votes = np.zeros(count)
    for number in range(model.num_tree):
        field = model.get_tree_accessor(number).get_field
        kinds, feature, threshold = field("node_type"), field("split_index").clip(0), field("threshold").astype(float)
        modes, yes, no = field("cmp") * (kinds != _LEAF), field("cleft").clip(0), field("cright").clip(0)
        missing = field("default_left").astype(np.int64)
        for node in np.flatnonzero(
            kinds == _CATEGORICAL
        ).tolist():  # it becomes a test of a feature that says "is among them"
            listed = tuple(
                field("category_list")[field("category_list_begin")[node] : field("category_list_end")[node]]
            )
            sets.setdefault(int(feature[node]), {})[listed] = None
            tests.append((feature, node, int(feature[node]), listed))
            modes[node], threshold[node] = _GREATER, 0.5
            if field("category_list_right_child")[node]:
                yes[node], no[node], missing[node] = no[node], yes[node], 1 - missing[node]
        leaves = np.flatnonzero(kinds == _LEAF)
        if field("leaf_vector").size:
            width = int(np.prod(header("leaf_vector_shape")))
            weights = field("leaf_vector")[field("leaf_vector_begin")[leaves, None].astype(int) + np.arange(width)]
        else:
            weights = field("leaf_value")[leaves, None]
        places = (
            max(0, targets[number]) * header("num_class").max() + max(0, classes[number]) + np.arange(weights.shape[1])
        )
        votes[places] += 1
        for name, array in {
            "nodes_treeids": np.full(len(kinds), number),
            "nodes_nodeids": np.arange(len(kinds)),
            "nodes_featureids": feature,
            "nodes_modes": _MODES[modes],
            "nodes_truenodeids": yes,
            "nodes_falsenodeids": no,
            "nodes_missing_value_tracks_true": missing,
            "nodes_values_as_tensor": threshold,
            "target_treeids": np.full(weights.size, number),
            "target_nodeids": np.repeat(leaves, len(places)),
            "target_ids": np.tile(places, len(leaves)),
            "target_weights_as_tensor": weights.ravel().astype(float),
        }.items():
            nodes.setdefault(name, []).append(array)
    keys = [(feature, listed) for feature, own in sets.items() for listed in own]
    added = {key: model.num_feature + number for number, key in enumerate(keys)}
    for feature_ids, node, original, listed in tests:
        feature_ids[node] = added[original, listed]
    features = g.join([features, *(_among(g, features, feature, list(own)) for feature, own in sets.items())], 1)
    joined = {name: np.concatenate(arrays) for name, arrays in nodes.items()}
    settings = {n: numpy_helper.from_array(a) if n.endswith("tensor") else a.tolist() for n, a in joined.items()}
    total = g.cast(g.TreeEnsembleRegressor(features, domain="ai.onnx.ml", n_targets=count, **settings), np.float64)
    total = g.Div(total, votes) if header("average_tree_output")[0] else total
    return _linked(g, g.Add(total, header("base_scores").astype(float)), header)


def _among(g: Sketch, features: str, feature: int, sets: Sequence[tuple[int, ...]]) -> str:
    """1 where the feature is in a set, for each set. NaN stays NaN."""
    beyond = 1 + max(int(code) for codes in sets for code in (0, *codes))
    table = np.zeros((beyond + 2, len(sets)))
    for number, codes in enumerate(sets):
        table[list(codes), number] = 1
    table[-1] = np.nan
    value = g.Gather(features, np.int64(feature), axis=1)
    code = g.Where(g.And(g.GreaterOrEqual(value, 0.0), g.Less(value, float(beyond))), value, float(beyond))
    return g.Gather(table, g.cast(g.Where(g.IsNaN(value), beyond + 1.0, code), np.int64))


def _linked(g: Sketch, value: str, header: Any) -> str:
    link = header("postprocessor")
    if link in ("identity", "identity_multiclass"):
        return value
    if link in ("sigmoid", "multiclass_ova"):
        return g.Div(1.0, g.Add(1.0, g.Exp(g.Mul(value, -float(header("sigmoid_alpha")[0])))))
    if link == "softmax":
        return g.Softmax(value, axis=1)
    if link == "exponential":
        return g.Exp(value)
    if link == "signed_square":
        return g.Mul(value, g.Abs(value))
    if link == "logarithm_one_plus_exp":
        return g.Log(g.Add(1.0, g.Exp(value)))
    if link == "hinge":
        return g.cast(g.Greater(value, 0.0), np.float64)
    raise ConversionError(f"the trees end in {link}, which has no ONNX form here")
