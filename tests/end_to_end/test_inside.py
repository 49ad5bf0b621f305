"""The steps and callees of an adopted model: their samples, their conversion, and the way back."""

from pathlib import Path

import numpy as np
import pytest
from hand_written import X, adopt, graph, tensors
from helpers import UNTIMED, serve, write

from repo_builder.commands.adoption import flow, recording
from repo_builder.commands.adoption.samples import Requests
from repo_builder.options import make_options
from repo_builder.triton import config

PYTHON = """
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb

def call(name, x):
    request = pb.InferenceRequest(model_name=name, inputs=[pb.Tensor("x", x)], requested_output_names=["y"])
    response = request.exec()
    return None if response.has_error() else response.output_tensors()[0].as_numpy()

class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]

    def execute(self, requests):
        {first}
        xs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", {answer})]) for x in xs]
"""


def python(name, text, answer, first="pass"):
    write(f"old/{name}/config.pbtxt", f'backend: "python"\n{text}')
    write(f"old/{name}/1/model.py", PYTHON.format(answer=answer, first=first))


def ensemble(name, text, *steps):
    shared = ["x", *(f"after_{step}" for step in steps[:-1]), "y"]
    listed = [
        f'step {{ model_name: "{step}" model_version: -1 input_map {{ key: "x" value: "{takes}" }} '
        f'output_map {{ key: "y" value: "{gives}" }} }}'
        for step, takes, gives in zip(steps, shared, shared[1:], strict=False)
    ]
    write(f"old/{name}/config.pbtxt", f'platform: "ensemble"\n{text}ensemble_scheduling {{ {" ".join(listed)} }}')
    Path(f"old/{name}/1").mkdir()


def test_each_model_is_given_what_it_really_gets_however_deep_it_lies():
    graph("bls_net", f'backend: "onnxruntime"\n{tensors([-1, 3])}')
    graph("last", f'backend: "onnxruntime"\n{tensors([-1, 3])}')
    # Its first call is refused, and it makes its callee's name from its own.
    answer = '[call(self.name + "_net", rows) for rows in (x[:, :2].copy(), x + 1, np.tile(x, (2, 1)))][1]'
    python("bls", f"max_batch_size: 4\n{tensors([3])}", answer)
    python("first", tensors([3]), "10 * x")
    write("old/bls/1/callees.py", 'NAMES = ["bls_net"]')
    ensemble("m", tensors([3]).replace("[3]  }", "[-1, 3] }"), "first", "bls", "last")

    Path("scratch").mkdir()
    with flow._surveying(Path("old").absolute(), make_options({"name": "m"}), Path("scratch").absolute()) as survey:
        survey.samples.known["m"] = Requests(tuple({"x": row} for row in (*X, X[0])))
        survey.add(["m"])
        recording.record(survey)

    rows = [10 * row[None] for row in X]  # Triton gives a step that batches an axis for that
    expected = {  # and the request that came twice is one sample
        "first": list(X),
        "bls": rows,
        # Its rows are not those of its caller's request, so it may get none.
        "bls_net": [*(sent for row in rows for sent in (row + 1, np.tile(row, (2, 1)))), X[:0]],
        "last": [2 * (row + 1) for row in rows],
    }
    for name, arrays in expected.items():
        recorded = survey.samples.known[name]
        assert not recorded.made_up
        assert [request["x"].tolist() for request in recorded.items] == [array.tolist() for array in arrays], name


@pytest.mark.slow
def test_only_the_step_that_breaks_the_whole_is_put_back():
    graph("good", f'backend: "onnxruntime"\n{tensors([1, 3])}', batch=1)
    graph("bad", f'backend: "onnxruntime"\n{tensors([1, 3])}', batch=1)
    # Triton adds this step's batch axis only while the one before it has none.
    python("last", f"max_batch_size: 4\n{tensors([1, 3])}", "x + 1")
    ensemble("m", tensors([1, 3]).replace("[1, 3]  }", "[-1, 1, 3] }"), "good", "bad", "last")
    np.savez("samples.npz", x=X)
    adopt("m", "--dataloader=samples.npz", "--only=onnx-fp32", *UNTIMED)
    assert config.read(Path("model_repository/good")).max_batch_size
    assert not config.read(Path("model_repository/bad")).max_batch_size
    with serve() as server:
        np.testing.assert_allclose(server.client.model("m")({"x": X[:1]})["y"], 4 * X[None, :1] + 1, rtol=1e-6)
        np.testing.assert_allclose(server.client.model("good")({"x": X[:1]})["y"], 2 * X[:1])


@pytest.mark.slow
def test_a_callee_that_makes_the_whole_slower_is_put_back():
    python("net", tensors([-1, 3]), "2 * x", first="time.sleep(0.01)")  # a cost for each call, so that tuning pays
    is_tuned = '"dynamic_batching" in Path(__file__).parents[2].joinpath("net/config.pbtxt").read_text()'
    python("m", tensors([-1, 3]), 'call("net", x)', first=f"time.sleep(0.3 if {is_tuned} else 0)")
    np.savez("samples.npz", x=X)
    run, _ = adopt("m", "--dataloader=samples.npz", *UNTIMED)
    assert not config.read(Path("model_repository/net")).HasField("dynamic_batching")
    assert "slower" in " ".join(note for model in run.json["models"] for note in model["notes"])


@pytest.mark.slow
def test_a_caller_that_waits_gets_more_instances():
    graph("net", f'backend: "onnxruntime"\n{tensors([-1, 3])}')
    python("m", tensors([-1, 3]), 'call("net", x)')
    _, promoted = adopt("m", "--only=onnx-fp32,original-waiting-fp32", *UNTIMED)
    assert promoted.instance_group[0].count > 2
    with serve() as server:
        np.testing.assert_allclose(server.client.model("m")({"x": X})["y"], 2 * X)
