"""The graphs of single steps against the libraries, with no gate between them, and what is left unconverted."""

import functools

import lightgbm
import numpy as np
import onnx_ir
import onnxruntime
import pytest
import xgboost
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn import calibration, decomposition, ensemble, linear_model, neighbors, svm
from sklearn import preprocessing as pre
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline as chain

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import NotApplicable
from repo_builder.sources.estimators import folding, predictors, token_patterns, transformers
from repo_builder.sources.estimators.columns import columns_of, matrix
from repo_builder.sources.sketch import Sketch

pytestmark = [pytest.mark.unit, pytest.mark.filterwarnings("ignore")]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = X @ [1, -1, 0.5] + RNG.normal(size=300) > 0
#: Letters that lower-casing treats apart, word characters and others from beyond ASCII, and the wrapping letters.
ALPHABET = "abQZqz_1 -'.\n\0ΣσςΑαİiÉéß日²ℚﬁ한🙂\N{COMBINING DOT ABOVE}\N{SOFT HYPHEN}\N{NO-BREAK SPACE}"  # noqa: RUF001
VECTORISERS = [
    {},
    {"token_pattern": r"\b\w[\w'-]*\b", "lowercase": False},
    {"token_pattern": r"\b[^\d\W]{1,2}\b|\B\d", "strip_accents": "unicode"},
    {"token_pattern": r"(?i)[A-Z]+|[^\w\s]", "strip_accents": "ascii"},
    {"token_pattern": r"(?a)\b(\w+)\b"},
    {"token_pattern": r"\S", "ngram_range": (1, 2), "stop_words": ["a", "é"]},
]


def session_of(g, dtype, width, value, gives=np.float64):
    model = g.model({"x": TensorSpec("x", np.dtype(dtype).name, (-1, width))}, [(value, gives)])
    session = onnxruntime.InferenceSession(
        onnx_ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return lambda rows: session.run(None, {"x": rows})[0]


def compiled(model, rows=X):
    g = Sketch()
    found = predictors.answers_of(g, model, predictors.Given(columns_of("x", rows.shape[1], rows.dtype), rows[:2]))
    return session_of(g, rows.dtype, rows.shape[1], found.probabilities or found.prediction)


@functools.cache
def counters(number):
    """Its vocabulary has nearly every short token that the alphabet can make."""
    corpus = ["".join(ALPHABET[n] for n in RNG.integers(len(ALPHABET), size=4)) for _ in range(20_000)]
    step, g = CountVectorizer(**VECTORISERS[number]).fit(corpus), Sketch()
    counts = transformers.transformed(g, [step], columns_of("x", 1, object))
    return step, session_of(g, object, 1, matrix(g, counts, np.float64))


@pytest.mark.parametrize("number", range(len(VECTORISERS)))
@given(st.lists(st.text(ALPHABET, max_size=9) | st.text("abQZ -'éÉ", max_size=9), min_size=1, max_size=4))
@example(["ΑΣ Σ ΑΣ.Α Α'Σ ΑΣ'", "İİ iİ", "", "aé-é QZ"])  # noqa: RUF001
def test_words_are_counted_as_python_folds_and_splits_them(number, texts):
    step, run = counters(number)
    np.testing.assert_array_equal(run(np.array(texts, object)[:, None]), step.transform(texts).toarray())


def test_every_character_is_lowered_as_python_lowers_it():
    """Those that the runtime is trusted with go apart, since any other takes a whole batch the slow way."""
    step, g = CountVectorizer(), Sketch()
    translation = token_patterns.translate(step.token_pattern)
    lowered = folding.folded(g, step, g.Reshape("x", [-1]), translation)
    run = session_of(g, object, 1, lowered, object)
    trusted = "".join(map(chr, np.flatnonzero(folding._simple(step, translation))))
    every = "".join(chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000)
    assert set("Éжé日") <= set(trusted)
    for text in (trusted, every):
        assert run(np.array([[text]], object))[0] == text.lower()


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        (r"\w+|\w+'\w+", "may prefer a shorter match"),
        (r"a?(?:ab)?c|a", None),
        (r"https?://\S+|\w+", None),
        (r"ab?(?:bc)?", "may prefer a shorter match"),
        (r"#(\w+)", "captures a part"),
        (r"\w*", "can match no text"),
        (r"\w+?", "a lazy repeat"),
        (r"(?<=#)\w+", "a look-around"),
    ],
)
def test_a_token_pattern_is_converted_only_if_both_engines_must_agree(pattern, why):
    if why is None:
        assert token_patterns.translate(pattern).pattern
    else:
        with pytest.raises(NotApplicable, match=why):
            token_patterns.translate(pattern)


class Doubling(pre.StandardScaler):
    def transform(self, rows):
        return 2 * super().transform(rows)


def trees(**settings):
    return lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1, **settings)


@pytest.mark.parametrize(
    ("model", "dtype", "named"),
    [
        (chain(Doubling(), linear_model.LogisticRegression()), float, "Doubling, a class from outside"),
        (chain(pre.QuantileTransformer(), linear_model.LogisticRegression()), float, "for QuantileTransformer"),
        (chain(pre.FunctionTransformer(np.tanh), linear_model.LogisticRegression()), float, "func=tanh"),
        (ensemble.VotingClassifier([("a", neighbors.KNeighborsClassifier())]), float, "KNeighborsClassifier"),
        (svm.SVC(break_ties=True), float, "SVC with break_ties=True"),
        (trees(pred_early_stop=True), float, "LGBMClassifier with the parameter pred_early_stop"),
        (trees(linear_tree=True), float, "linear_tree=True"),
        (xgboost.XGBClassifier(n_estimators=2, next_year=1), float, "XGBClassifier with the parameter next_year"),
        (chain(decomposition.PCA(2), trees()), "float32", "LGBMClassifier after PCA in float32"),
    ],
)
def test_what_is_not_known_to_be_exact_is_named(model, dtype, named):
    with pytest.raises(NotApplicable, match=named):
        compiled(model.fit(X.astype(dtype), Y), X.astype(dtype))


def test_a_parameter_that_a_later_scikit_learn_adds_is_named(monkeypatch):
    model, known = linear_model.Ridge().fit(X, Y), linear_model.Ridge.get_params
    monkeypatch.setattr(linear_model.Ridge, "get_params", lambda self, deep: known(self, deep) | {"link": None})
    with pytest.raises(NotApplicable, match="Ridge with the parameter link"):
        compiled(model)


@pytest.mark.parametrize(
    "model",
    [
        calibration.CalibratedClassifierCV(ensemble.RandomForestClassifier(9, min_samples_leaf=9), method="isotonic"),
        calibration.CalibratedClassifierCV(trees(), method="isotonic", cv=2),
        calibration.CalibratedClassifierCV(svm.SVC(), method="sigmoid", cv=2),
        svm.SVC(probability=True),
    ],
    ids=["isotonic forest", "isotonic lightgbm", "sigmoid", "libsvm's own"],
)
@pytest.mark.parametrize("labels", [Y, Y + (X[:, 2] > 0.5).astype(int)], ids=["two classes", "three"])
def test_calibrated_probabilities_are_right_far_beyond_float32(model, labels):
    np.random.seed(0)
    fresh = np.random.default_rng(1).normal(size=(2000, 3))
    np.testing.assert_allclose(compiled(model.fit(X, labels))(fresh), model.predict_proba(fresh), rtol=0, atol=1e-9)


def test_lightgbm_takes_a_code_as_it_does_however_large_negative_or_fractional():
    codes = np.array([0.0, 3, 40_000])[RNG.integers(3, size=(300, 1))]
    model = trees(min_data_per_group=5).fit(codes, codes[:, 0] != 3, categorical_feature=[0])
    sent = np.array([0, 3, 40_000, -0.5, -1, 3.7, 1, 1e12, np.nan])[:, None]
    np.testing.assert_allclose(compiled(model, codes)(sent), model.predict_proba(sent), atol=1e-9)


def test_a_nan_that_the_library_refuses_gets_no_label():
    with pytest.raises(Exception, match="refused: LinearSVC takes no NaN or infinity"):
        compiled(svm.LinearSVC().fit(X, Y))(np.array([[0, np.nan, 0]]))
