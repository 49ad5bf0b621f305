import copy
import json
from pathlib import Path

import fil_stand_in
import joblib
import numpy as np
import onnx_ir
import onnxmltools
import pytest
from helpers import build_cli, cli, import_file, serve, write

import repo_builder
from repo_builder.domain import TensorSpec
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.sources.sketch import Sketch

FILE = Path(__file__).with_name("models") / "estimators.py"
pytestmark = pytest.mark.filterwarnings("ignore")
zoo = import_file(FILE)


QUICK = ["forest on float32", "xgboost with categories", "lightgbm with categories", "logistic on n-grams"]


@pytest.mark.parametrize("which", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in zoo.MODELS])
def test_an_estimator_passes_the_gate_as_onnx(convert, which):
    gate, candidates = convert(FILE, which=which)
    assert candidates["onnx-fp32"].passing, candidates["onnx-fp32"].reason
    assert gate.reference.signature.batched
    names = [spec.name for spec in gate.reference.signature.outputs]
    assert names in (["label", "probabilities"], ["prediction"]) or (which, names) == ("no probabilities", ["label"])


def test_thresholds_rounded_to_float32_pass_the_samples_and_fail_a_probe(convert):
    model, tensor = zoo.get_model("lightgbm booster"), onnxmltools.convert.common.data_types.FloatTensorType
    narrow = onnxmltools.convert_lightgbm(model, initial_types=[("rows", tensor([None, 3]))], zipmap=False)
    g = Sketch()
    label, scores = g.include(narrow, [g.cast("X", np.float32)])
    outputs = [(g.Reshape(label, [-1]), "int64"), (g.cast(scores, np.float64), "float64")]
    onnx_ir.save(g.model({"X": TensorSpec("X", "float64", (-1, 3))}, outputs), "narrow.onnx")
    _, candidates = convert(FILE, which="lightgbm booster", candidate=[Path("narrow.onnx").absolute()], atol=1e-4)
    assert candidates["onnx-fp32"].passing
    assert candidates["onnx-file-narrow"].reason.startswith('probe "rows with a value beside a threshold of X[')


@pytest.mark.parametrize(
    ("which", "reason"),
    [
        ("lightgbm booster", "Booster by skl2onnx or onnxmltools"),
        pytest.param("forest on float32", "StandardScaler by skl2onnx", marks=pytest.mark.slow),
        pytest.param("forest of two targets", "RandomForestRegressor by skl2onnx", marks=pytest.mark.slow),
        pytest.param("xgboost booster", None, marks=pytest.mark.slow),
    ],
)
def test_the_libraries_converters_get_only_a_plain_xgboost(convert, which, reason):
    candidate = convert(FILE, which=which, only="onnx-library-fp32")[1]["onnx-library-fp32"]
    if reason:
        assert (candidate.status, reason in candidate.reason) == ("skipped", True)
    else:
        assert candidate.passing, candidate.reason


def test_a_category_that_the_encoder_refuses_is_refused(convert):
    model = zoo.chain(zoo.columns(encoder=zoo.pre.OneHotEncoder()), zoo.forest()).fit(zoo.FRAME, zoo.CHURN)
    joblib.dump(model, "m.joblib")
    zoo.FRAME[:20].to_parquet("rows.parquet")
    gate, candidates = convert(Path("m.joblib").absolute(), dataloader="rows.parquet", trust_code=True)
    assert {"threshold", "missing"} <= {case.kind for case in gate.reference.cases}
    run = runner_of(open_session(candidates["onnx-fp32"].artifact.folder / "model.onnx"))
    assert run(gate.first_sample())["label"][0].decode() == model.predict(zoo.FRAME[:1])[0]
    with pytest.raises(Exception, match="refused: OneHotEncoder does not know a category"):
        run(gate.first_sample() | {"city": np.array([b"Atlantis"], object)})


@pytest.mark.parametrize(("which", "name"), [("xgboost stopped early", "m.ubj"), ("lightgbm booster", "m.txt")])
def test_a_boosters_own_file_needs_no_trust_and_no_samples(convert, which, name):
    (model := zoo.get_model(which)).save_model(name)
    gate, candidates = convert(Path(name).absolute())
    assert gate.reference.made_up
    got = runner_of(open_session(candidates["onnx-fp32"].artifact.folder / "model.onnx"))({"X": zoo.FULL})
    want = model.predict_proba(zoo.FULL)[:, -1] if hasattr(model, "fit") else model.predict(zoo.FULL)
    np.testing.assert_allclose(got["probabilities"][:, -1], want, atol=1e-5)


def test_a_bound_method_keeps_a_functions_tensors_and_gets_onnx(convert):
    text = """
    import numpy as np, xgboost
    X = np.random.default_rng(0).normal(size=(400, 10)).astype("float32")
    def get_model(): return xgboost.XGBClassifier(n_estimators=20).fit(X, X[:, 0] * X[:, 1] > 0).predict_proba
    def get_dataloader(): return [X[i : i + 4] for i in range(0, 64, 4)]
    """
    gate, candidates = convert(write("method.py", text))
    signature = gate.reference.signature
    assert [(spec.name, spec.dtype) for spec in (*signature.inputs, *signature.outputs)] == [
        ("X", "float32"),
        ("output__0", "float32"),
    ]
    assert candidates["onnx-fp32"].passing


def churn():
    joblib.dump(model := copy.deepcopy(zoo.get_model("forest on a table with text")), "churn.joblib")
    zoo.FRAME.assign(left=zoo.CHURN)[:40].to_csv("rows.csv", index=False)
    return model


def assert_served_as(model, **options):
    rows = zoo.table(300, seed=1)[0]
    rows.loc[:20, "city"] = "Atlantis"
    with serve(**options) as server, repo_builder.connect(server.grpc_url, "churn") as served:
        got = served(rows[rows.columns[::-1]].assign(other=1))
        with pytest.raises(repo_builder.UsageError, match="the DataFrame has no column note"):
            served(rows.drop(columns="note"))
    assert got["label"].tolist() == model.predict(rows).tolist()
    np.testing.assert_allclose(got["probabilities"], model.predict_proba(rows), atol=1e-6)


@pytest.mark.slow
def test_a_pickled_pipeline_and_a_csv_file_are_served_by_onnx():
    model, words = churn(), ["--dataloader", "rows.csv", "--label", "left"]
    refused = build_cli("churn.joblib", *words)
    assert (refused.code, "--trust-code" in refused.json["error"]) == (2, True)
    run = build_cli("churn.joblib", *words, "--trust-code")
    assert run.json["promoted"].startswith("onnx"), run.stderr
    assert run.candidates["python-fp32"]["status"] == "passed"
    assert "no FIL backend" in run.candidates["fil-fp32"]["reason"]
    assert_served_as(model)
    assert build_cli("churn.joblib", *words, "--trust-code").json["unchanged"]


@pytest.mark.slow
def test_fil_serves_the_same_tensors_where_the_server_has_it(home):
    fil_stand_in.install(home)
    model = churn()
    run = build_cli("churn.joblib", "--dataloader=rows.csv", "--trust-code", "--backends=fil", "--triton-dir", home)
    assert run.json["promoted"] == "fil-fp32", run.stderr
    steps = json.loads(Path("model_repository/churn/manifest.json").read_text())["steps"]
    assert sorted(name.rpartition(".")[2] for name in steps) == ["answers", "features", "trees"]
    assert_served_as(model, triton_dir=home)
    assert cli("pack", "--output-path", "churn.zip").code == 0
