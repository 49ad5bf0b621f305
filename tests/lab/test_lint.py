"""Rendered configs say what was meant, and each rule of Triton and its backends refuses the config that breaks it."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rendering import write_model

from repo_builder.backends import BACKENDS
from repo_builder.domain import Artifact, Candidate, ServingConfig, Signature, TensorSpec
from repo_builder.lab import lint
from repo_builder.triton import config

pytestmark = pytest.mark.unit

INPUTS = (TensorSpec("x", "float32", (-1, -1, 3)), TensorSpec("gate", "int64", (-1,)))
OUTPUTS = (TensorSpec("y", "float32", (-1, 2)), TensorSpec("z", "float32", (-1, -1)))
FACTS = {"ir_version": 10, "opset": 21, "arguments": ["x", "gate"], "ranks": [2, 2], "training": False}


def written(folder, backend, inputs=INPUTS, outputs=OUTPUTS, max_batch=8, layout=None):
    """A model's folder, its parsed config, and its artifact."""
    (folder / "files").mkdir()
    artifact = Artifact(folder / "files", inputs, outputs, FACTS)
    sample = {spec.name: np.ones([2 if size < 0 else size for size in spec.shape], spec.dtype) for spec in inputs}
    signature = Signature(inputs, outputs, layout or {}, max_batch, "")
    candidate = Candidate("c", backend, "fp32", artifact=artifact)
    parsed = write_model(folder / "m", candidate, signature, ServingConfig(max_batch), sample)
    return folder / "m", parsed, artifact


def assign(message, **fields):
    for name, value in fields.items():
        if isinstance(value, list):
            getattr(message, name)[:] = value
        else:
            setattr(message, name, value)


def warm(parsed):
    return parsed.model_warmup[0].inputs["x"]


@pytest.mark.parametrize("backend", ["onnx", "torchscript", "python"])
@pytest.mark.parametrize("max_batch", [0, 8])
def test_what_we_render_breaks_no_rule(tmp_path, backend, max_batch):
    folder, parsed, artifact = written(tmp_path, backend, max_batch=max_batch)
    assert lint.faults(parsed, folder, BACKENDS[backend], artifact) == []


EDITS = [
    ("python", lambda c: assign(c, name="other"), "named other, but its folder m"),
    ("python", lambda c: c.ClearField("dynamic_batching"), "dynamic_batching must be there"),
    ("python", lambda c: assign(c, max_batch_size=0), "dynamic_batching must be there"),
    ("python", lambda c: assign(c.dynamic_batching, preferred_batch_size=[9]), "preferred batch size is above"),
    ("python", lambda c: c.ClearField("instance_group"), "kind and count"),
    ("python", lambda c: assign(c.instance_group[0], count=0), "kind and count"),
    ("python", lambda c: assign(c.instance_group[0], kind=0), "kind and count"),
    ("python", lambda c: c.input.pop(), "the config has the inputs ['x']"),
    ("python", lambda c: assign(c.output[0], name="w"), "the config has the outputs ['w', 'z']"),
    ("python", lambda c: assign(c.input[0], data_type="TYPE_FP16"), "input x is TYPE_FP16 in the config, but float32"),
    ("python", lambda c: assign(c.input[1], dims=[]), "input gate has dims []"),
    ("python", lambda c: assign(c.input[0], dims=[0, 3]), "input x has dims [0, 3]"),
    ("python", lambda c: assign(c, max_batch_size=0), "input gate is reshaped to a scalar"),
    ("python", lambda c: assign(c.input[0], dims=[-1, -1]), "input x has shape [-1, -1, -1]"),
    ("python", lambda c: assign(c.input[0], dims=[3]), "input x has shape [-1, 3]"),
    ("python", lambda c: c.input[1].ClearField("reshape"), "input gate has shape [-1, 1]"),
    ("python", lambda c: assign(c.model_warmup[0], batch_size=0), "batch_size 0"),
    ("python", lambda c: assign(c.model_warmup[0], batch_size=9), "batch_size 9"),
    ("python", lambda c: c.model_warmup[0].inputs.pop("x"), "exactly the model's inputs"),
    ("python", lambda c: assign(warm(c), dims=[5, 3]), "warm-up file of x"),
    ("python", lambda c: assign(warm(c), dims=[-2, -3]), "warm-up file of x"),
    ("python", lambda c: assign(warm(c), input_data_file="absent"), "warm-up file of x"),
    ("onnx", lambda c: assign(c.output[1], dims=[4]), "output z has dims [4], but ONNX Runtime infers [-1]"),
    ("onnx", lambda c: assign(c.input[0], optional=True), "refuses optional inputs"),
    ("torchscript", lambda c: c.output.reverse(), "bind the outputs ['z', 'y'] in the wrong order"),
    ("torchscript", lambda c: assign(c.parameters["INTER_OP_THREAD_COUNT"], string_value="1"), "INTER_OP"),
]


@pytest.mark.parametrize(("backend", "edit", "words"), EDITS, ids=[words for *_, words in EDITS])
def test_a_config_that_breaks_a_rule(tmp_path, backend, edit, words):
    folder, parsed, artifact = written(tmp_path, backend)
    edit(parsed)
    assert words in "\n".join(lint.faults(parsed, folder, BACKENDS[backend], artifact))


@pytest.mark.parametrize(
    ("backend", "edit"),
    [
        ("onnx", lambda c: assign(c.input[0], dims=[2, 3])),  # a config may fix a varying input axis
        ("torchscript", lambda c: c.input.reverse()),  # these bind by argument name
    ],
)
def test_an_edit_that_the_backend_accepts(tmp_path, backend, edit):
    folder, parsed, artifact = written(tmp_path, backend)
    edit(parsed)
    assert lint.faults(parsed, folder, BACKENDS[backend], artifact) == []


@pytest.mark.parametrize(
    ("backend", "facts", "words"),
    [
        ("onnx", {"ir_version": 11}, "IR version 11"),
        ("onnx", {"opset": 22}, "opset 22"),
        ("torchscript", {"arguments": ["gate", "x"]}, "bind the inputs"),
        ("torchscript", {"ranks": [2, 0]}, "rank 0"),
        ("torchscript", {"training": True}, "training mode"),
    ],
)
def test_an_artifact_that_breaks_a_rule(tmp_path, backend, facts, words):
    folder, parsed, artifact = written(tmp_path, backend)
    (fault,) = lint.faults(parsed, folder, BACKENDS[backend], replace(artifact, facts=FACTS | facts))
    assert words in fault


@pytest.mark.parametrize(
    ("backend", "outputs", "words"),
    [
        ("onnx", [TensorSpec("y", "float32", (1, 2))], "the artifact fixes it as [1, 2]"),
        ("torchscript", [TensorSpec("y", "uint32", (-1, 2))], "the pytorch backend cannot carry"),
        ("torchscript", [TensorSpec(name, "bool", (-1, 2)) for name in ("a__1", "b__0")], "in the wrong order"),
    ],
)
def test_outputs_that_break_a_rule(tmp_path, backend, outputs, words):
    folder, parsed, artifact = written(tmp_path, backend, outputs=tuple(outputs))
    (fault,) = lint.faults(parsed, folder, BACKENDS[backend], artifact)
    assert words in fault


AWKWARD = st.sampled_from(
    ['"', "\\", "\n", "\0", '" } max_batch_size: 99 #', "{{ x }}", "../", "x.0", ":0", "é", "名", "7"]
)
NAMES = st.lists(AWKWARD | st.text(min_size=1, max_size=4), min_size=1, max_size=3).map("".join)
SPECS = st.builds(
    TensorSpec,
    NAMES,
    st.sampled_from(["bool", "uint8", "int8", "int64", "float16", "float32", "float64"]),
    st.lists(st.sampled_from([-1, 1, 3]), max_size=3).map(lambda dims: (-1, *dims)),
)


@given(st.lists(SPECS, min_size=2, max_size=5, unique_by=lambda spec: spec.name), st.sampled_from([0, 1, 8]))
def test_any_tensor_name_survives_rendering(specs, max_batch):
    inputs, outputs, layout = tuple(specs[::2]), tuple(specs[1::2]), {"keys": [spec.name for spec in specs]}
    with tempfile.TemporaryDirectory() as scratch:
        folder, parsed, artifact = written(Path(scratch), "python", inputs, outputs, max_batch, layout)
        assert lint.faults(parsed, folder, BACKENDS["python"], artifact) == []
    assert [tensor.name for tensor in (*parsed.input, *parsed.output)] == [spec.name for spec in (*inputs, *outputs)]
    assert (parsed.max_batch_size, config.layout_of(parsed)) == (max_batch, layout)
