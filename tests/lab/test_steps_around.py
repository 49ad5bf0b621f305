"""A step that is put around what `folders.servable_of` returns is gated, warmed up and released with any model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hand_made import INPUTS, OUTPUTS, SIGNATURE, X, build_result, candidate, checks_on, python_files
from helpers import scaling_graph

from repo_builder import folders
from repo_builder.backends import python
from repo_builder.domain import Artifact, ServingConfig, Signature, StageConfig, TensorSpec
from repo_builder.domain.graph import Generated, Step, TritonModel, around
from repo_builder.lab.lab import Lab
from repo_builder.servers.embedded import Embedded
from repo_builder.system import stored
from repo_builder.triton import config
from repo_builder.triton.client import RequestError


def guarded(servable, max_batch_size, files):
    """The example in docs/architecture.md."""
    inputs = servable.signature.inputs
    config = Generated("python", ServingConfig(max_batch_size), purpose="stage", merges=False)
    guard = TritonModel(Signature.of_part(inputs, inputs), files, config)
    return around(servable, before=Step("guard", guard))


def plain(_):
    return candidate("python-fp32", python_files("plain", "return 2 * x"))


def ensemble(monkeypatch):
    def served_as(model):
        between = (TensorSpec("half", "float32", (-1, 3)),)
        steps = []
        for role, inputs, outputs in [("first", INPUTS, between), ("second", between, OUTPUTS)]:
            part = TritonModel(Signature.of_part(inputs, outputs), Path(role), Generated("python", model.serving))
            names = ({spec.name: spec.name for spec in side} for side in (inputs, outputs))
            steps.append(Step(role, part, *names, tuned=role == "first"))
        return model.as_steps(*steps)

    python_files("first", "return 4 * x")
    python_files("second", "return x / 2")
    monkeypatch.setattr(python, "BACKEND", replace(python.BACKEND, served_as=served_as))
    return plain(monkeypatch)


def with_callees(_):
    host = python_files(
        "host",
        "(part,) = json.loads(config['parameters']['build_repo.parts']['string_value'])",
        "inputs = [pb.Tensor.from_dlpack('x', x.copy())]",
        "call = pb.InferenceRequest(model_name=part, requested_output_names=['y'], inputs=inputs)",
        "return np.from_dlpack(call.exec().output_tensors()[0]).copy()",
    )
    (host / "part0").mkdir()
    graph = onnx.load(path := scaling_graph(host / "part0/model.onnx", 2))
    graph.ir_version = 8
    onnx.save(graph, path)
    part = [stored.plain(SIGNATURE), stored.plain(Artifact(Path("part0"), INPUTS, OUTPUTS))]
    return candidate("split-fp32", host, parts=[part], served=True)


def adopted(_):
    python_files("adopted/old/1", "return 2 * x")
    tensors = {
        side: [{"name": name, "data_type": "TYPE_FP32", "dims": [3]}]
        for side, name in [("input", "x"), ("output", "y")]
    }
    written = {"backend": "python", "max_batch_size": 8, **tensors}
    facts = {"name": "old", "configs": {"old": written}, "how": "tuned", "batched": True}
    made = candidate("original-tuned-fp32", Path("adopted").absolute())
    return replace(made, artifact=replace(made.artifact, facts=facts))


@pytest.mark.parametrize(
    ("make", "stages", "roles", "worker"),
    [
        (plain, None, ["guard", "model"], "model"),
        (ensemble, None, ["guard", "first", "second", "model"], "first"),
        (with_callees, None, ["guard", "part0", "model"], "model"),
        (adopted, None, ["guard", "model"], "model"),
        (plain, StageConfig(), ["pre", "guard", "model", "model"], "model"),
    ],
    ids=["plain", "ensemble", "with callees", "adopted", "within stages"],
)
def test_a_step_is_added_in_one_place(monkeypatch, make, stages, roles, worker):
    files = python_files("guard", "assert (x < 1000).all(), 'too large'", "return x.copy()")
    servable_of = folders.servable_of

    def with_a_guard(candidate, signature, serving, requests):
        return guarded(servable_of(candidate, signature, serving, requests), serving.max_batch_size, files)

    monkeypatch.setattr(folders, "servable_of", with_a_guard)
    result = build_result(with_stage=bool(stages), config=json.dumps({"dynamic_batching": {"priority_levels": 0}}))
    serving = ServingConfig(8, queue_delay_us=20_000, stages=stages)
    winner = make(monkeypatch)
    with Lab(Embedded(), Path("lab").absolute(), result) as lab:
        checked = checks_on(lab, result).check(winner, serving, name="m")
        assert checked.passing, checked.reason
        assert checked.checks[0].merged
        with lab.serving(winner, serving, "m") as model:
            assert model.batcher.endswith(f".{worker}")
            (name,) = [tensor.name for tensor in model.config.input]
            np.testing.assert_array_equal(model({name: X})["y"], 2 * (X + 1 if stages else X))
            with pytest.raises(RequestError, match="too large"):
                model({name: 1000 * X})
        steps = folders.steps_of(lab.repository / "m")
        assert [step.suffix[1:] for step in steps] == roles
        guard = config.read(steps[roles.index("guard")])
        assert not guard.HasField("dynamic_batching")  # the user's fields went to the step that does the work
