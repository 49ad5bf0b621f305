"""The ensemble around FIL, on a real Triton with a stand-in for that backend."""

from pathlib import Path
from types import SimpleNamespace

import fil_stand_in
import lightgbm
import numpy as np
import onnx
import onnx_ir
import pytest
import treelite
from helpers import serve
from rendering import write_model
from sklearn.ensemble import RandomForestRegressor

from repo_builder.backends import fil
from repo_builder.domain import Candidate, ServingConfig, Signature, TensorSpec
from repo_builder.interfaces import NotApplicable, Trees
from repo_builder.options import make_options

X = np.random.default_rng(0).standard_normal((60, 3), np.float32)
CLASSES = X.argmax(1)
OBJECTIVES = {"regression": 1, "binary": 1, "multiclass": 3, "multiclassova": 3}  # each with its number of scores


def unchanged(width):
    given, returned = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", width]) for name in "ab")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["a"], ["b"])], "g", [given], [returned])
    return onnx_ir.from_proto(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]))


def write_forest(name, forest, scores):
    signature = Signature(
        (TensorSpec("x", "float32", (-1, 3)),), (TensorSpec("y", "float32", (-1, scores)),), {}, 8, ""
    )
    network = SimpleNamespace(loaded_model=SimpleNamespace(code=SimpleNamespace(hooks={})))
    job = SimpleNamespace(folder=Path(name).absolute(), signature=signature, network=network, scratch=Path())
    job.options = make_options({"name": name})
    job.folder.mkdir()
    fil.BACKEND.making.write_files(job, Trees(unchanged(3), forest.serialize_bytes(), unchanged(scores), 3, scores))
    candidate = Candidate("fil-fp32", "fil", "fp32", artifact=fil.BACKEND.making.describe(job))
    write_model(Path("models", name), candidate, signature, ServingConfig(8))


@pytest.mark.builds
def test_one_score_keeps_its_axis_and_one_against_all_keeps_its_sigmoids(home):
    fil_stand_in.install(home)
    boosters = {}
    for objective, scores in OBJECTIVES.items():
        settings = {"objective": objective, "num_class": scores, "min_data_in_leaf": 3, "verbose": -1, "num_threads": 1}
        labels = CLASSES == 0 if objective == "binary" else CLASSES
        boosters[objective] = lightgbm.train(settings, lightgbm.Dataset(X, labels), 3)
        write_forest(objective, treelite.frontend.from_lightgbm(boosters[objective]), scores)
    with serve("models", triton_dir=home) as server:
        for objective, booster in boosters.items():
            for rows in (X[:1], X[:5]):
                answer = server.client.model(objective)({"x": rows})["y"]
                expected = np.float32(booster.predict(rows)).reshape(len(rows), -1)
                np.testing.assert_allclose(answer, expected, atol=1e-6, err_msg=objective, strict=True)


def test_a_forest_of_several_targets_is_skipped():
    forest = RandomForestRegressor(2).fit(X, X[:, :2])
    with pytest.raises(NotApplicable, match="several targets"):
        write_forest("two", treelite.sklearn.import_model(forest), 2)
