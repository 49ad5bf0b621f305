"""Seeded scikit-learn, XGBoost and LightGBM models, saved and given to a build in each way that users do."""

import contextlib
import functools
import warnings
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import generated_tables as tables
import joblib
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_selection,
    impute,
    linear_model,
    model_selection,
    multiclass,
    multioutput,
    naive_bayes,
    neighbors,
    neural_network,
    svm,
    tree,
)
from sklearn import preprocessing as pre
from sklearn.feature_extraction import text as words
from sklearn.pipeline import make_pipeline, make_union

ROWS, SAMPLES = 240, 16
PATTERNS = [r"(?u)\b\w\w+\b"] * 4 + [
    *(r"\b\w+\b", r"\S+", r"[a-zA-Z]+", r"\b[a-z]{3,}\b", r"(?u)\b[^\d\W]+\b", r"\b\w[\w'-]*\b", r"\w+|[^\w\s]"),
    *(r"#?\w+(?:'\w+)?", r"(?a)\b\w{2,5}\b", r"\b(\w+)\b", r"\w+(?=\W)", r"\w|\w\w+"),
]


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, share):
        return self.rng.random() < share

    def make(self, kind, **choices):
        """A list is values to choose from. A parameter with a choice keeps its default at times."""
        values = {n: self(*v) if isinstance(v, list) else v for n, v in choices.items() if self._sets(v)}
        made = kind(**values)
        return made.set_params(random_state=0) if "random_state" in made.get_params(deep=False) else made

    def _sets(self, value):
        return not isinstance(value, list) or self.chance(0.6)


@dataclass
class Case:
    model: object  # the user's own, which no build ever touches
    samples: object
    requests: list  # that no build sees
    kinds: tuple = ()  # of its columns

    def answer(self, rows):
        """By the model's public calls, under the names of the tensors."""
        model, rows = self.model, rows.copy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if isinstance(model, (xgboost.Booster, lightgbm.Booster)):
                is_xgboost = isinstance(model, xgboost.Booster)
                return {"scores": model.predict(xgboost.DMatrix(rows, enable_categorical=True) if is_xgboost else rows)}
            if not hasattr(model, "classes_"):
                return {"prediction": model.predict(rows)}
            if not hasattr(model, "predict_proba") or isinstance(model.classes_, list):
                return {"label": model.predict(rows)}
            return {"label": model.predict(rows.copy()), "probabilities": model.predict_proba(rows)}

    def answered(self):
        """The requests that the model takes, each with its answer."""
        for rows in self.requests:
            with contextlib.suppress(Exception):
                yield rows, self.answer(rows)


def assert_right(got, want):
    if "scores" in want:  # a bare booster's
        scores = got.get("probabilities", got.get("prediction", got.get("label")))
        got = {"scores": scores[:, 1] if scores.ndim > want["scores"].ndim else scores}
    assert got.keys() == want.keys()
    for name, array in want.items():
        if name == "label":
            wrong = np.argwhere(got[name].astype(object) != np.asarray(array, object))[:, 0]
            assert got[name].shape == np.shape(array)
            assert not len(wrong), f"labels {got[name][wrong]}, with {want.get('probabilities', array)[wrong]!r}"
        else:
            scale = np.abs(array[np.isfinite(array)]).max(initial=1)
            np.testing.assert_allclose(got[name], array, rtol=0, atol=1e-4 * scale, err_msg=name)


def _scaler(roll):
    return roll(
        lambda: roll.make(pre.StandardScaler, with_mean=[False], copy=[True, False]),
        lambda: pre.StandardScaler(),
        lambda: roll.make(pre.MinMaxScaler, clip=[True], feature_range=[(-1, 2)]),
        lambda: roll.make(pre.RobustScaler, with_centering=[False], unit_variance=[True]),
        lambda: pre.MaxAbsScaler(),
        lambda: roll.make(pre.KBinsDiscretizer, n_bins=4, encode=["ordinal", "onehot-dense"], strategy=["uniform"]),
        lambda: roll.make(pre.PowerTransformer, standardize=[False]),
        lambda: make_pipeline(pre.StandardScaler(), roll.make(pre.Binarizer, threshold=[0.5])),
        lambda: make_pipeline(pre.FunctionTransformer(np.abs), pre.FunctionTransformer(roll(np.log1p, np.sqrt))),
        lambda: make_pipeline(pre.StandardScaler(), roll.make(pre.PolynomialFeatures, interaction_only=[True])),
        lambda: roll(pre.QuantileTransformer(n_quantiles=20), pre.SplineTransformer(3), pre.StandardScaler()),
    )()


def _for_numbers(roll):
    strategies = ["median", "most_frequent", "constant"]
    imputer = roll.make(impute.SimpleImputer, strategy=strategies, add_indicator=[True])
    return roll(make_pipeline(imputer, _scaler(roll)), make_pipeline(imputer, _scaler(roll)), imputer, "passthrough")


def _for_labels(roll):
    encoder = roll(
        lambda: pre.OneHotEncoder(handle_unknown="ignore"),
        lambda: roll.make(
            pre.OneHotEncoder,
            handle_unknown=["ignore", "infrequent_if_exist"],
            drop=["first", "if_binary"],
            min_frequency=[20],
            sparse_output=[False],
            dtype=[np.float32],
        ),
        lambda: roll.make(
            pre.OrdinalEncoder,
            handle_unknown="use_encoded_value",
            unknown_value=-1,
            encoded_missing_value=[-2],
            max_categories=[3],
        ),
        lambda: pre.TargetEncoder(),
    )()
    imputer = roll.make(impute.SimpleImputer, strategy=roll("most_frequent", "constant"), missing_values=[np.nan, None])
    return roll(encoder, encoder, make_pipeline(imputer, encoder))


def _for_text(roll):
    shared = {
        "ngram_range": [(1, 2), (1, 3), (2, 2)],
        "stop_words": ["english", None, ("été", "bad")],
        "lowercase": [True, True, False],
        "strip_accents": [None, "unicode", "ascii"],
        "token_pattern": PATTERNS,
        "binary": [False, True],
        "max_features": [60],
        "analyzer": ["word"] * 9 + ["char_wb"],
    }
    weights = {"sublinear_tf": [True], "norm": ["l1", None, "l2"], "use_idf": [True, False]}
    counter = roll.make(words.CountVectorizer, **shared, dtype=[np.float64])
    tfidf = roll.make(words.TfidfVectorizer, **shared, **weights, dtype=[np.float64, np.float32])
    for step in (counter, tfidf):
        step.stop_words = list(step.stop_words) if isinstance(step.stop_words, tuple) else step.stop_words
    return roll(tfidf, tfidf, counter, make_pipeline(counter, roll.make(words.TfidfTransformer, **weights)))


def _for_others(roll, kind):
    if kind == "text":
        return _for_text(roll)
    if kind == "mixed objects":
        named = pre.FunctionTransformer(lambda series: series.map(repr).to_frame())
        return make_pipeline(named, pre.OneHotEncoder(handle_unknown="ignore"))
    return pre.FunctionTransformer(lambda series: np.c_[series.dt.hour.fillna(-1), series.dt.month.fillna(0)])


def _xgboost_settings(roll, task):
    objectives = {
        "number": ["reg:squarederror", "reg:absoluteerror", "count:poisson", "reg:tweedie", "reg:gamma"],
        "two": ["binary:logistic", "binary:logistic", "binary:hinge", "binary:logitraw"],
        "three": ["multi:softprob", "multi:softmax"],
        "two numbers": ["reg:squarederror"],
        "two labels": ["binary:logistic"],
    }
    settings = {"objective": roll(*objectives[task]), "max_depth": 3, "nthread": 1}
    extras = [{"booster": "dart", "rate_drop": 0.3}, {"num_parallel_tree": 2}, {"tree_method": "approx"}]
    extras += [{"booster": "gblinear"}, {"max_cat_to_onehot": 1}, {"multi_strategy": "multi_output_tree"}]
    return settings | roll({}, {}, {}, *extras)


def _lightgbm_settings(roll, task):
    objectives = {
        "number": ["regression", "regression_l1", "poisson", "tweedie", "quantile", "huber"],
        "two": ["binary"],
        "three": ["multiclass", "multiclassova"],
    }
    settings = {"objective": roll(*objectives[task]), "num_leaves": 6, "min_child_samples": 5, "verbose": -1}
    extras = [{"zero_as_missing": True}] * 3 + [{"use_missing": False}, {"boosting_type": "dart"}, {"sigmoid": 0.6}]
    extras += [{"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}, {"linear_tree": True}]
    extras += [{"reg_sqrt": True}, {"pred_early_stop": True, "pred_early_stop_freq": 2, "pred_early_stop_margin": 0.5}]
    return settings | {"n_jobs": 1, "min_data_per_group": 5, "cat_smooth": 1} | roll({}, {}, {}, *extras)


def _booster(roll, task):
    is_number = "number" in task
    if task in ("two numbers", "two labels") or roll.chance(0.5):
        kinds = (
            (xgboost.XGBRegressor, xgboost.XGBRFRegressor)
            if is_number
            else (xgboost.XGBClassifier, xgboost.XGBRFClassifier)
        )
        settings = _xgboost_settings(roll, task) | roll({}, {}, {"missing": 0.0}, {"missing": -999})
        return roll(kinds[0], kinds[0], *kinds)(n_estimators=8, enable_categorical=True, **settings)
    kind = lightgbm.LGBMRegressor if is_number else lightgbm.LGBMClassifier
    return kind(n_estimators=8, **_lightgbm_settings(roll, task))


def _histograms(roll, task):
    if task == "number":
        losses = ["poisson", "gamma", "absolute_error"]
        return roll.make(ensemble.HistGradientBoostingRegressor, max_iter=8, loss=losses, max_bins=[16])
    return roll.make(ensemble.HistGradientBoostingClassifier, max_iter=8, class_weight=["balanced"], max_bins=[16])


def _regressor(roll):
    return roll(
        lambda: roll.make(roll(linear_model.Ridge, linear_model.LinearRegression), fit_intercept=[False]),
        lambda: roll(linear_model.Lasso(0.01), linear_model.BayesianRidge(), linear_model.HuberRegressor()),
        lambda: roll(linear_model.PoissonRegressor(), linear_model.TweedieRegressor(power=roll(0, 1.5))),
        lambda: roll.make(roll(ensemble.RandomForestRegressor, ensemble.ExtraTreesRegressor), n_estimators=6),
        lambda: roll.make(ensemble.GradientBoostingRegressor, n_estimators=8, loss=["huber"], init=["zero"]),
        lambda: roll.make(tree.DecisionTreeRegressor, max_depth=[4]),
        lambda: roll.make(svm.SVR, kernel=["poly", "linear", "rbf"], max_iter=500),
        lambda: roll.make(neural_network.MLPRegressor, hidden_layer_sizes=6, max_iter=20, activation=["tanh"]),
        lambda: roll(neighbors.KNeighborsRegressor(), ensemble.AdaBoostRegressor(n_estimators=4, random_state=0)),
        lambda: _histograms(roll, "number"),
        *[lambda: _booster(roll, "number")] * 4,
    )()


def _classifier(roll, task):
    forests = (ensemble.RandomForestClassifier, ensemble.ExtraTreesClassifier)
    return roll(
        *[lambda: roll.make(linear_model.LogisticRegression, C=[30], class_weight=["balanced"], max_iter=40)] * 2,
        lambda: roll.make(linear_model.SGDClassifier, loss=["log_loss", "modified_huber"], max_iter=20),
        lambda: roll.make(roll(linear_model.RidgeClassifier, svm.LinearSVC, linear_model.Perceptron)),
        lambda: roll(discriminant_analysis.LinearDiscriminantAnalysis(), neighbors.KNeighborsClassifier()),
        lambda: roll(naive_bayes.GaussianNB, naive_bayes.MultinomialNB, naive_bayes.BernoulliNB)(),
        *[lambda: roll.make(roll(*forests), n_estimators=6, max_depth=[4], class_weight=["balanced"])] * 2,
        lambda: roll.make(ensemble.GradientBoostingClassifier, n_estimators=6, loss=["log_loss", "exponential"]),
        lambda: roll.make(tree.DecisionTreeClassifier, max_depth=[4]),
        lambda: roll.make(svm.SVC, kernel=["poly", "linear", "sigmoid"], probability=[True], max_iter=500),
        lambda: roll.make(neural_network.MLPClassifier, hidden_layer_sizes=6, max_iter=20, activation=["logistic"]),
        lambda: roll.make(roll(ensemble.AdaBoostClassifier, ensemble.BaggingClassifier), n_estimators=5),
        lambda: _histograms(roll, task),
        *[lambda: _booster(roll, task)] * 4,
    )()


def _predictor(roll, task):
    if task == "two numbers":
        forest = ensemble.RandomForestRegressor(4, random_state=0)
        return roll(
            multioutput.MultiOutputRegressor(_regressor(roll)), linear_model.Ridge(), forest, _booster(roll, task)
        )
    if task == "two labels":
        one = _classifier(roll, "two")
        wrapped = (multioutput.MultiOutputClassifier(one), multiclass.OneVsRestClassifier(one))
        return roll(*wrapped, ensemble.RandomForestClassifier(4, random_state=0), _booster(roll, task))
    make = functools.partial(_regressor, roll) if task == "number" else functools.partial(_classifier, roll, task)
    if roll.chance(0.7):
        return make()
    members = [("a", make()), ("b", make())]
    if task == "number":
        return roll(
            lambda: ensemble.VotingRegressor(members, weights=roll(None, [1, 3])),
            lambda: ensemble.StackingRegressor(members, cv=2, passthrough=roll(False, True)),
            lambda: ensemble.BaggingRegressor(make(), 3, max_features=0.7, random_state=0),
            lambda: compose.TransformedTargetRegressor(make(), func=np.log1p, inverse_func=np.expm1),
        )()
    return roll(
        lambda: ensemble.VotingClassifier(members, voting=roll("soft", "hard"), weights=roll(None, [1, 3])),
        lambda: ensemble.StackingClassifier(members, cv=2, passthrough=roll(False, True)),
        lambda: multiclass.OneVsRestClassifier(_classifier(roll, "two")),
        lambda: model_selection.FixedThresholdClassifier(make(), threshold=0.3),
        lambda: model_selection.TunedThresholdClassifierCV(make(), cv=2),
        *[lambda: _calibrated(roll, make())] * 3,
    )()


def _calibrated(roll, model):
    methods = roll("isotonic", "isotonic", "sigmoid", "temperature")
    return calibration.CalibratedClassifierCV(model, method=methods, cv=2, ensemble=roll(True, False))


def _middle(roll):
    return roll(
        *[[]] * 8,
        [roll.make(decomposition.PCA, n_components=2, whiten=[True])],
        [roll.make(decomposition.TruncatedSVD, n_components=2)],
        [roll.make(pre.Normalizer, norm=["l1", "max"])],
        [feature_selection.VarianceThreshold(0.01)],
        [make_union(pre.MaxAbsScaler(), roll.make(decomposition.TruncatedSVD, n_components=1))],
    )


def _target(roll, task, signal, model):
    other = np.roll(signal, 1) + signal
    if task == "number":
        return np.exp(signal / 2) * roll(1, 1000)
    if task in ("two numbers", "two labels"):
        both = np.c_[signal, other]
        return both if task == "two numbers" else (both > 0).astype(int)
    codes = np.digitize(signal, [0.2] if task == "two" else [-0.5, 0.4])
    if "XGB" in repr(model) or isinstance(model, str):
        return codes
    return np.array(roll([0, 1, 2], ["stay", "churn", "élan"], [-1, 7, 3], [False, True, True][: codes.max() + 1]))[
        codes
    ]


def _columns(roll, groups, count):
    kinds = [roll(*roll(*groups)) for _ in range(count)]
    return {roll("c{}", "c{}", "col {}", "größe_{}").format(number): kind for number, kind in enumerate(kinds)}


def _with_requests(roll, model, table, kinds, as_given=lambda rows: rows):
    """Rows of the training data are among them, since those lie on thresholds."""
    fresh = tables.frame(roll.rng, kinds, 120)
    requests = [fresh, table[SAMPLES:], *tables.disturbed(roll.rng, fresh[:12], kinds)]
    if "XGB" in repr(model) or isinstance(model, xgboost.Booster):
        # XGBoost calls a category that it never saw an error, and at times takes it for its neighbour in the alphabet.
        # Its users keep the dtypes of the training data, in which that is a gap.
        typed = {name: dtype for name, dtype in table.dtypes.items() if dtype.name == "category"}
        requests = [
            rows.assign(**{n: rows[n].cat.set_categories(d.categories) for n, d in typed.items()}) for rows in requests
        ]
    return Case(model, as_given(table[:SAMPLES]), list(map(as_given, requests)), tuple(kinds.values()))


def _table_pipeline(roll, task):
    groups = (tables.NUMBERS, tables.NUMBERS, tables.LABELS, tables.LABELS, tables.TYPED, tables.OTHERS)
    kinds = _columns(roll, groups, roll(2, 3, 5))
    table, branches = tables.frame(roll.rng, kinds, ROWS), []
    numbers = [name for name, kind in kinds.items() if kind in tables.NUMBERS]
    labels = [name for name, kind in kinds.items() if kind in tables.LABELS | tables.TYPED]
    for make, names in ((_for_numbers, numbers), (_for_labels, labels)):
        branches += [(make(roll), own) for own in roll([names], [[name] for name in names]) if own]
    branches += [(_for_others(roll, kind), name) for name, kind in kinds.items() if kind in tables.OTHERS]
    kept = branches[len(branches) > 2 and roll.chance(0.3) :]
    columns = compose.make_column_transformer(
        *kept, remainder=roll("drop", "passthrough"), sparse_threshold=roll(0, 0.3, 1)
    )
    model = make_pipeline(columns, *_middle(roll), _predictor(roll, task))
    if roll.chance(0.15):
        model.set_output(transform="pandas")
    if task in ("two", "three") and roll.chance(0.1):
        model = _calibrated(roll, model)
    elif roll.chance(0.1):
        model = model_selection.GridSearchCV(model, {"verbose": [False]}, cv=2, error_score="raise")
    model.fit(table, _target(roll, task, tables.signal(roll.rng, table), model))
    return _with_requests(roll, model, table, kinds)


def _matrix_pipeline(roll, task):
    dtype = roll("float64", "float64", "float32", "int64")
    plain = ["int", "codes"] if dtype == "int64" else ["float", "cents", "mostly zero", "int", "float with gaps"]
    kinds = _columns(roll, [plain], roll(1, 3, 6))
    table = tables.frame(roll.rng, kinds, ROWS)
    last = roll.make(cluster.KMeans, n_clusters=3) if roll.chance(0.05) else _predictor(roll, task)
    model = roll(last, make_pipeline(_for_numbers(roll), *_middle(roll), last))
    model.fit(table.to_numpy(dtype), _target(roll, task, tables.signal(roll.rng, table), model))
    return _with_requests(roll, model, table, kinds, lambda rows: _as_matrix(rows, dtype))


def _as_matrix(rows, dtype):
    return (rows.fillna(0) if dtype == "int64" else rows).to_numpy(dtype)


def _text_pipeline(roll, task):
    kinds = {"text": "text"}
    table = tables.frame(roll.rng, kinds, ROWS)
    first = roll(*[_for_text(roll)] * 4, make_union(_for_text(roll), _for_text(roll)))
    cleaning = [pre.FunctionTransformer(lambda texts: [text.strip("!") for text in texts])] if roll.chance(0.1) else []
    model = make_pipeline(*cleaning, first, *_middle(roll), _predictor(roll, task))
    signal = np.array([len(text) % 7 + text.count("o") for text in table.text], float)
    model.fit(table.text.tolist(), _target(roll, task, (signal - signal.mean()) / signal.std(), model))
    case = _with_requests(roll, model, table, kinds, lambda rows: rows.text.tolist())
    case.samples = ["good price", "not very good", "the refund", "bad and bad"]  # production is more varied
    return case


def _boosted_table(roll, task):
    """Boosters read categories themselves."""
    kinds = _columns(roll, (tables.NUMBERS, tables.TYPED, ["codes"]), roll(2, 3, 5))
    table = tables.frame(roll.rng, kinds, ROWS)
    signal = tables.signal(roll.rng, table)
    target = _target(roll, task, signal, "codes")
    way = roll("wrapper", "wrapper", "wrapper", "histograms", "xgboost", "lightgbm", "ranker")
    stated = [name for name, kind in kinds.items() if kind == "codes" or kind in tables.TYPED]
    as_categories = roll("auto", stated)
    classes = {"num_class": 3} if task == "three" else {}
    if way == "xgboost":
        rows = xgboost.DMatrix(table, target, enable_categorical=True)
        model = xgboost.train(_xgboost_settings(roll, task) | classes, rows, 8)
    elif way == "lightgbm":
        rows = lightgbm.Dataset(table, target, categorical_feature=as_categories)
        model = lightgbm.train(_lightgbm_settings(roll, task) | classes, rows, 8)
    elif way == "ranker":
        grades, queries = np.digitize(signal, [0, 1]), np.arange(ROWS) // 20
        model = xgboost.XGBRanker(n_estimators=30, learning_rate=0.9, early_stopping_rounds=1, enable_categorical=True)
        model.fit(table, grades, qid=queries, eval_set=[(table, grades[::-1])], eval_qid=[queries], verbose=False)
    else:
        model = _histograms(roll, task) if way == "histograms" else _booster(roll, task)
        model.fit(table[:200], target[:200], **_fit_settings(roll, model, as_categories, (table[200:], target[200:])))
    return _with_requests(roll, model, table, kinds)


def _fit_settings(roll, model, as_categories, held_out):
    stops_early = roll.chance(0.4)
    if isinstance(model, lightgbm.LGBMModel):
        stopping = {"eval_set": [held_out], "callbacks": [lightgbm.early_stopping(1, verbose=False)]}
        return {"categorical_feature": as_categories} | (stopping if stops_early else {})
    if isinstance(model, xgboost.XGBModel) and stops_early:
        model.set_params(early_stopping_rounds=1, learning_rate=0.95, n_estimators=30)
        return {"eval_set": [held_out], "verbose": False}
    return {}


def case(seed):
    """Many draws are models that their own library refuses to fit or to call. The first that it takes is the seed's."""
    family = Dice(seed)(*[_table_pipeline] * 4, *[_matrix_pipeline] * 2, *[_text_pipeline] * 2, *[_boosted_table] * 3)
    for attempt in range(200):
        roll = Dice(seed, attempt)
        np.random.seed(seed)  # for the steps that are given no random_state
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drawn = family(roll, roll(*["two"] * 4, *["three"] * 3, *["number"] * 3, "two numbers", "two labels"))
            drawn.answer(drawn.samples)
            drawn.answer(drawn.requests[0])
            return drawn
    raise AssertionError(f"seed {seed} gave no model")


def save(drawn, seed):
    """Writes the model and its samples here, and returns the words that give them to a build."""
    roll = Dice(seed, 1 << 20)
    return [_save_model(roll, drawn.model), "--dataloader", _save_samples(roll, drawn), "--trust-code"]


def _save_model(roll, model):
    booster = getattr(model, "booster_", model)
    # These files hold neither `missing`, nor LightGBM's classes and the parameters of its predictor.
    if isinstance(booster, (xgboost.Booster, xgboost.XGBModel)) and np.isnan(getattr(model, "missing", np.nan)):
        name = roll("m.json", "m.ubj", "m.joblib")
    elif isinstance(model, (lightgbm.Booster, lightgbm.LGBMRegressor)):
        name = roll("m.txt", "m.txt", "m.pkl")
    else:
        name = "m.pkl" if "lambda" in repr(getattr(model, "get_params", dict)()) else roll("m.joblib", "m.pkl")
    if name == "m.joblib":
        joblib.dump(model, name, compress=roll(0, 3))
    elif name == "m.pkl":
        Path(name).write_bytes(cloudpickle.dumps(model))
    else:
        booster.save_model(name)
    return name


def _save_samples(roll, drawn):
    samples, ways = drawn.samples, ["whole", "batches"]
    if isinstance(samples, pd.DataFrame):
        ways += ["rows.csv"] * 3 if tables.NOT_IN_CSV.isdisjoint(drawn.kinds) else []
        ways += ["rows.parquet"] if tables.NOT_IN_PARQUET.isdisjoint(drawn.kinds) else []
    else:
        ways += ["rows.txt"] * 2 if isinstance(samples, list) else ["rows.npy"] * 2
    way = roll(*ways)
    if way == "rows.csv":
        samples.to_csv(way, index=roll(False, True))
        # Such a file has no float32, so the service takes float64. That is what the original is then asked about.
        wide = {name: "float64" for name, dtype in samples.dtypes.items() if dtype == np.float32}
        drawn.requests = [rows.astype(wide) for rows in drawn.requests]
    elif way == "rows.parquet":
        samples.to_parquet(way)
    elif way == "rows.txt":
        Path(way).write_text("\n".join(samples), encoding="utf-8")
    elif way == "rows.npy":
        np.save(way, samples)
    else:
        joblib.dump(
            samples if way == "whole" else [samples[n : n + 4] for n in range(0, len(samples), 4)], "rows.joblib"
        )
        Path("rows.py").write_text('import joblib\n\ndef get_dataloader():\n    return joblib.load("rows.joblib")\n')
        return "rows.py"
    return way
