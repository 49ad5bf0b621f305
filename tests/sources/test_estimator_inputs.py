"""What an estimator is loaded as, what it is given, and the probes that its content leads to."""

import re
from pathlib import Path

import cloudpickle
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import calibration, compose, linear_model
from sklearn import preprocessing as pre
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline as chain

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import first_run, loading
from repo_builder.inspection.loading.model_file import InMemory
from repo_builder.options import make_options
from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import outline, tensors
from repo_builder.sources.estimators.probes import probes

pytestmark = [pytest.mark.unit, pytest.mark.filterwarnings("ignore")]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 2))
Y = X.sum(1) + RNG.normal(size=400) > 0


def load(model, samples=None, **options):
    given = Path(model).absolute() if isinstance(model, str) else InMemory(cloudpickle.dumps((model, samples)), ())
    loaded = loading.load(given, make_options({"name": "m", "trust_code": True, **options}))
    return loaded, first_run.first_call(loaded.loaded_model, loaded.samples)


def probed(model, samples, words):
    """The rows of the probes with these words in their titles."""
    loaded, native = load(model, samples)
    inputs = [sample.inputs for sample in loaded.samples.items]
    native.layout["result"] = outline(native.call(inputs[0]), "result", {})
    for (name,), node in tensors(native.layout["result"]):
        node["name"] = name
    return join([rows for _, title, rows in probes(loaded.loaded_model, native, inputs, 8) if re.search(words, title)])


@pytest.mark.parametrize("name", ["m.json", "m.ubj"])
def test_a_rankers_file_stops_at_its_best_iteration(name):
    grades, queries = np.digitize(X[:, 0], [0, 1]), np.arange(400) // 20
    model = xgboost.XGBRanker(n_estimators=30, early_stopping_rounds=3, n_jobs=1)
    model.fit(X, grades, qid=queries, eval_set=[(X, grades[::-1])], eval_qid=[queries], verbose=False).save_model(name)
    assert not np.allclose(model.get_booster().inplace_predict(X), model.predict(X))
    np.testing.assert_array_equal(load(name)[1].call({"X": X})["prediction"], model.predict(X))


def test_a_booster_with_several_targets_labels_each():
    booster = xgboost.train({"objective": "binary:logistic", "nthread": 1}, xgboost.DMatrix(X, X > 0), 5)
    np.testing.assert_array_equal(load(booster, [X[:4]])[1].call({"X": X})["label"], booster.inplace_predict(X) > 0.5)


def test_xgboosts_categories_beyond_ascii_are_recovered_or_refused():
    names = ["Åre", "Tromsø", "Oslo", "Bodø"]
    rows = pd.DataFrame({"town": pd.Categorical(names * 30, names)})
    model = xgboost.XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1).fit(rows, np.arange(120) % 4)
    rows[:4].to_csv("all.csv", index=False)
    got = load(model, dataloader="all.csv")[1].call({"town": np.array([name.encode() for name in names], object)})
    np.testing.assert_array_equal(got["prediction"], model.predict(rows[:4]))
    rows[:2].to_csv("some.csv", index=False)
    with pytest.raises(UsageError, match="stored the categories of town cut short"):
        load(model, dataloader="some.csv")


def test_lightgbms_categories_are_not_guessed_where_a_csv_file_fits_two_columns():
    rows = pd.DataFrame({"a": RNG.integers(1, 3, 200), "b": pd.Categorical(RNG.integers(1, 4, 200))})
    model = lightgbm.LGBMRegressor(n_estimators=3, verbose=-1).fit(rows, rows.a, categorical_feature=["a", "b"])
    rows.to_csv("rows.csv", index=False)
    with pytest.raises(UsageError, match="has not kept which columns they were"):
        load(model, dataloader="rows.csv")


class Taking(TransformerMixin, BaseEstimator):
    """A user's own first step, which keeps no column names."""

    def __init__(self, take):
        self.take = take

    def fit(self, rows, _):
        return self

    def transform(self, rows):
        return self.take(rows)


def test_the_users_own_step_gets_a_csv_files_whole_numbers_as_pandas_reads_them():
    rows = pd.DataFrame({"zip": RNG.choice([101, 205], 400), "fee": X[:, 0]})
    encoder = pre.OneHotEncoder(handle_unknown="ignore")
    model = chain(Taking(lambda rows: rows[["zip"]].astype(str)), encoder, linear_model.Ridge()).fit(rows, rows.zip)
    rows[:9].to_csv("rows.csv", index=False)
    loaded, native = load(model, dataloader="rows.csv")
    got = native.call(join([sample.inputs for sample in loaded.samples.items]))
    np.testing.assert_array_equal(got["prediction"], model.predict(rows[:9]))


def test_the_users_own_step_gets_texts_in_the_samples_dtype():
    texts = pd.Series(["İzmir ΟΔΟΣ", "Oslo"] * 4, dtype="str")
    model = chain(Taking(lambda rows: rows.str.lower()), CountVectorizer(lowercase=False), linear_model.Ridge())
    loaded, native = load(model.fit(texts, [1, 0] * 4), texts)
    np.testing.assert_array_equal(native.call(loaded.samples.items[0].inputs)["prediction"], model.predict(texts[:1]))


def test_a_booster_within_a_pipeline_gets_a_csv_files_text_as_its_categories():
    rows = pd.DataFrame({"fee": X[:, 0], "plan": pd.Categorical(np.where(Y, "007", "010")), "id": "a"})
    columns = compose.make_column_transformer((pre.StandardScaler(), ["fee"]), ("passthrough", ["plan"]))
    model = chain(columns.set_output(transform="pandas"), lightgbm.LGBMRegressor(n_estimators=3, verbose=-1))
    rows[:9].to_csv("rows.csv", index=False)
    loaded, native = load(model.fit(rows, Y), dataloader="rows.csv")
    got = native.call(join([sample.inputs for sample in loaded.samples.items]))
    np.testing.assert_array_equal(got["prediction"], model.predict(rows[:9]))
    assert loaded.samples.layout["columns"]["id"]["unused"]


@pytest.mark.parametrize(
    ("take", "tags", "words"),
    [
        (lambda rows: np.c_[rows.index], "a", "once a sample has lost its index"),
        (lambda rows: np.c_[rows.tags.map(len)], ["a", "b"], "sample 0 cannot be used: tags holds a list"),
    ],
)
def test_samples_that_tensors_cannot_carry_are_refused_by_name(take, tags, words):
    rows = pd.DataFrame({"tags": [tags] * 400}, index=np.arange(400) + 50)
    model = chain(Taking(take), linear_model.Ridge()).fit(rows, X[:, 0])
    with pytest.raises(UsageError, match=words):
        load(model, rows[:4])


def test_probes_lie_on_the_ramps_of_an_isotonic_calibration():
    model = calibration.CalibratedClassifierCV(linear_model.LogisticRegression(), method="isotonic", ensemble=False)
    (fold,) = model.fit(X, Y).calibrated_classifiers_
    scores = fold.estimator.decision_function(probed(model, [X[:8]], "on a ramp")["X"])
    knots, heights = fold.calibrators[0].X_thresholds_, fold.calibrators[0].y_thresholds_
    within = np.searchsorted(knots, scores[np.abs(scores[:, None] - knots).min(1) > 1e-7]) - 1
    assert set(within) == set(np.flatnonzero(np.diff(heights)))


def test_probes_hold_each_bin_edge_category_and_word_that_no_sample_has():
    rows = pd.DataFrame({"fee": X[:, 0], "code": np.arange(400) % 40, "note": ["plain"] * 399 + ["οδός"]})
    steps = [(pre.KBinsDiscretizer(5), ["fee"]), (pre.OneHotEncoder(min_frequency=11), ["code"])]
    columns = compose.make_column_transformer(*steps, (CountVectorizer(), "note"))
    model = chain(columns, linear_model.LogisticRegression()).fit(rows, Y)
    found = probed(model, rows[:3], "an edge|each category|its words")
    assert set(columns.transformers_[0][1].bin_edges_[0]) <= set(found["fee"])
    assert set(found["code"]) == set(range(40))
    assert any("ΟΔΌΣ".encode() in text for text in found["note"])
