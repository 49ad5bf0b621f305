"""Fitted estimators of every sort, each with rows like those that it was fitted on."""

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import compose, decomposition, ensemble, impute, linear_model, model_selection, neural_network, svm, tree
from sklearn import preprocessing as pre
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.pipeline import make_pipeline as chain

WORDS = ["late", "Refund", "great", "never", "again", "Größe", "price", "été", "support", "x"]


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, rows),
            "monthly fee": rng.normal(50, 10, rows),
            "calls": np.where(rng.random(rows) < 0.2, np.nan, rng.poisson(3, rows)),
            "city": rng.choice(["Oslo", "Lima", "São Paulo", "007"], rows),
            "plan": pd.Series(rng.choice(["basic", "plus", None], rows), dtype="str"),
            "note": [" ".join(rng.choice(WORDS, rng.integers(1, 7))) for _ in range(rows)],
        }
    )
    risk = (frame.age > 40) * 1.0 + (frame.city == "Lima") + frame.note.str.contains("late") + frame.calls.isna()
    return frame, risk + (frame["monthly fee"] - 50) / 10 + rng.normal(0, 0.3, rows)


FRAME, VALUE = table(400)
CHURN, GRADE = np.where(VALUE > 1.5, "churn", "stay"), np.digitize(VALUE, [0.7, 2.0])
NUMBERS = FRAME[["age", "monthly fee", "calls"]]
FULL = NUMBERS.fillna(0).to_numpy()
TYPED = FRAME.drop(columns="note").astype({"city": "category", "plan": "category"})
FEW = {"n_estimators": 12, "random_state": 0, "n_jobs": 1}
QUIET = {**FEW, "verbose": -1, "min_child_samples": 5}


def columns(scaler=None, encoder=None, text=None, **settings):
    numbers = chain(impute.SimpleImputer(add_indicator=True), scaler or pre.StandardScaler())
    encoder = encoder or pre.OneHotEncoder(handle_unknown="ignore")
    parts = [("n", numbers, list(NUMBERS)), ("c", encoder, ["city", "plan"]), *[("t", text, "note")] * bool(text)]
    return compose.ColumnTransformer(parts, **settings)


def forest():
    return ensemble.RandomForestClassifier(**FEW)


def stopped_early():
    model = xgboost.XGBClassifier(n_estimators=60, learning_rate=0.9, early_stopping_rounds=2, n_jobs=1)
    return model.fit(FULL[:300], GRADE[:300], eval_set=[(FULL[300:], GRADE[300:])], verbose=False)


filled = impute.SimpleImputer(strategy="most_frequent")
rare = pre.OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=3, drop="first")
ordinal = pre.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
grams = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
#: Each is an estimator with what to fit it on, or a function that gives a fitted one with its rows.
MODELS = {
    "forest on a table with text": (chain(columns(text=TfidfVectorizer()), forest()), FRAME, CHURN),
    "forest on float32": (chain(pre.StandardScaler(), pre.MinMaxScaler(), forest()), FULL.astype("float32"), GRADE),
    "forest with NaN": (ensemble.ExtraTreesRegressor(**FEW), NUMBERS, VALUE),
    "forest of two targets": (ensemble.RandomForestRegressor(**FEW), FULL, np.stack([VALUE, -VALUE], 1)),
    "one tree": (
        chain(columns(pre.RobustScaler(), chain(filled, rare)), tree.DecisionTreeClassifier()),
        FRAME,
        VALUE > 1,
    ),
    "gradient boosting": (
        chain(columns(encoder=pre.TargetEncoder()), ensemble.GradientBoostingClassifier(n_estimators=9)),
        FRAME,
        GRADE,
    ),
    "histograms with categories": (ensemble.HistGradientBoostingClassifier(max_iter=12), TYPED, CHURN),
    "xgboost on a sparse matrix": (
        chain(columns(text=CountVectorizer(), sparse_threshold=1), xgboost.XGBClassifier(**FEW)),
        FRAME,
        GRADE,
    ),
    "xgboost with categories": (xgboost.XGBRegressor(enable_categorical=True, **FEW), TYPED, VALUE),
    "xgboost stopped early": lambda: (stopped_early(), FULL),
    "xgboost booster": lambda: (
        xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(FULL, VALUE > 1), 9),
        FULL,
    ),
    "lightgbm with categories": (lightgbm.LGBMClassifier(min_data_per_group=5, **QUIET), TYPED, GRADE),
    "lightgbm for counts": (
        chain(columns(encoder=ordinal), lightgbm.LGBMRegressor(objective="poisson", **QUIET)),
        FRAME,
        abs(VALUE),
    ),
    "lightgbm booster": lambda: (
        lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(FULL, VALUE > 1), 9),
        FULL,
    ),
    "logistic on n-grams": (chain(grams, linear_model.LogisticRegression()), FRAME.note.tolist(), CHURN),
    "search over ridge": (
        model_selection.GridSearchCV(chain(columns(), linear_model.Ridge()), {"ridge__alpha": [1, 9]}),
        FRAME,
        VALUE,
    ),
    "perceptron after PCA": (
        chain(pre.StandardScaler(), decomposition.PCA(2), neural_network.MLPClassifier(8, random_state=0)),
        FULL,
        GRADE,
    ),
    "no probabilities": (chain(pre.StandardScaler(), svm.LinearSVC()), FULL, GRADE),
}


def get_model(which: str):
    entry = MODELS[which]
    model, get_model.rows = entry() if callable(entry) else (entry[0].fit(*entry[1:]), entry[1])
    return model


def get_dataloader():
    return [get_model.rows[start : start + 4] for start in range(0, 48, 4)]
