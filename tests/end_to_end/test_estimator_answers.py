"""Estimators that converters are known to get wrong, served and judged by the user's own object."""

from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
from helpers import UNTIMED, build_cli, serve
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import repo_builder

pytestmark = pytest.mark.filterwarnings("ignore")


def served_answer(model, samples, rows, candidate="onnx-fp32"):
    if not isinstance(model, str):
        joblib.dump(model, "m.joblib")
        model = "m.joblib"
    words = ["--name=m", "--trust-code", f"--only={candidate}", *UNTIMED]
    run = build_cli(model, "--dataloader", samples, *words)
    assert run.json.get("promoted") == candidate, run.stderr
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        return served(rows)


def in_a_loader(frame):
    joblib.dump(frame, "rows.joblib")
    Path("rows.py").write_text('import joblib\n\ndef get_dataloader():\n    return joblib.load("rows.joblib")\n')
    return "rows.py"


@pytest.mark.slow
@pytest.mark.parametrize("candidate", ["onnx-fp32", "python-fp32"])
def test_true_false_and_each_kind_of_gap_reach_the_encoder_as_they_are(candidate):
    rng = np.random.default_rng(0)
    insured, plan = rng.integers(3, size=600), rng.integers(4, size=600)
    rows = pd.DataFrame(
        {
            "insured": pd.Series(np.array([True, np.nan, False], object)[insured], dtype=object),
            "plan": pd.Series(np.array(["basic", None, np.nan, ""], object)[plan], dtype=object),
        }
    )
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["insured", "plan"]))
    model = make_pipeline(encoder, LogisticRegression()).fit(rows, insured + plan + rng.normal(size=600) > 2.5)
    got = served_answer(model, in_a_loader(rows[:12]), rows[500:], candidate)
    np.testing.assert_allclose(got["probabilities"], model.predict_proba(rows[500:]), atol=1e-9)


@pytest.mark.builds
@pytest.mark.parametrize("way", ["a DataFrame", pytest.param("a CSV file", marks=pytest.mark.slow)])
def test_lightgbms_categories_pair_with_the_columns_that_were_categories(way):
    rng = np.random.default_rng(0)
    month, depot = rng.integers(12, size=900), rng.choice([500, 100, 300], 900)
    size = pd.Categorical(rng.choice(["S", "M", "L"], 900), ["S", "M", "L"], ordered=True)
    rows = pd.DataFrame({"month": month, "depot no": pd.Categorical(depot), "size": size})
    model = lightgbm.LGBMRegressor(n_estimators=15, n_jobs=1, verbose=-1)
    model.fit(rows, month % 4 + 3 * (depot == 300) + size.codes, categorical_feature=["month", "depot no"])
    rows[:20].to_csv("rows.csv", index=False)
    sent = rows[700:].assign(**{"depot no": pd.Categorical(rng.choice([100, 300, 500, 900, np.nan], 200))})
    got = served_answer(model, in_a_loader(rows[:20]) if way == "a DataFrame" else "rows.csv", sent)
    np.testing.assert_allclose(got["prediction"], model.predict(sent), atol=1e-5)


def test_lightgbm_with_zero_as_missing_is_compiled():
    rng = np.random.default_rng(0)
    rows = np.where(rng.random((800, 3)) < 0.3, 0, rng.normal(size=(800, 3)))
    settings = {"zero_as_missing": True, "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(settings, lightgbm.Dataset(rows, np.where(rows, rows, [4, -4, 2]).sum(1)), 15)
    booster.save_model("m.txt")
    np.save("rows.npy", rows[:20])
    sent = rng.choice([0, np.nan, 1e-37, -1e-35, 1e-30, 0.4, -1.2], (300, 3))
    np.testing.assert_allclose(served_answer("m.txt", "rows.npy", sent)["prediction"], booster.predict(sent), atol=1e-5)


@pytest.mark.builds
def test_capitals_beyond_ascii_are_lowered_as_python_lowers_them():
    reviews = ["fine room", "ήσυχος δρόμος", "İnce işçilik", "noisy room", "παλιός χώρος", "İmkansız park"]  # noqa: RUF001
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(C=50)).fit(
        reviews, [1, 1, 1, 0, 0, 0]
    )
    Path("texts.txt").write_text("fine room\nnoisy room\n")
    sent = [spelt for review in reviews for spelt in (review, review.upper(), review.title())]
    got = served_answer(model, "texts.txt", sent)
    np.testing.assert_allclose(got["probabilities"], model.predict_proba(sent), atol=1e-9)


@pytest.mark.builds
def test_isotonic_calibration_is_compiled_with_its_ramps():
    rng = np.random.default_rng(0)
    rows, fresh = rng.normal(size=(2, 30_000, 3))
    model = CalibratedClassifierCV(LogisticRegression(), method="isotonic", ensemble=False, cv=2)
    model.fit(rows, rows.sum(1) + rng.logistic(size=len(rows)) > 0)
    np.save("rows.npy", rows[:20])
    steps = model.calibrated_classifiers_[0].calibrators[0].y_thresholds_
    on_ramps = fresh[np.abs(model.predict_proba(fresh)[:, 1:] - steps).min(1) > 1e-6]
    assert len(on_ramps) > 20
    got = served_answer(model, "rows.npy", on_ramps)
    np.testing.assert_allclose(got["probabilities"], model.predict_proba(on_ramps), atol=1e-8)
