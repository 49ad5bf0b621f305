"""Graphs that leave out the places which a client padded, and those which no output reads."""

import forked
import numpy as np
import onnx
import pytest
from helpers import write
from texts import assert_right_under_any_mask, padded, request

from repo_builder.backends import BACKENDS
from repo_builder.backends.onnx import ragged
from repo_builder.domain import Mark, Signature, TensorSpec
from repo_builder.inspection.probing.marks import marks_in
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, open_session

pytestmark = pytest.mark.xdist_group("packing")


@pytest.fixture(scope="module")
def convert():
    with forked.converter() as function:
        yield function


def tokens_in_each_product(artifact, inputs):
    """For the layers that have weights, in order."""
    artifact, inputs = ragged.as_one_graph(artifact, inputs)
    model = onnx.load(artifact.folder / "model.onnx")
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [node.output[0] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    onnx.save(model, path := artifact.folder / "watched.onnx")
    return [array[..., 0].size for array in open_session(path, level=NO_OPTIMISATION).run(names, inputs)]


@pytest.mark.parametrize(
    ("name", "result", "lengths", "tokens"),
    [
        ("onnx-packed-fp32", '{"mean": mean}', (12,), [8] * 5),
        ("onnx-ragged-fp32", '{"first": self.tags(x[:, 0])}', (1, 7, 12), [8, 8, 8, 2, 2]),
    ],
)
def test_only_the_tokens_that_matter_are_computed(convert, name, result, lengths, tokens):
    path = write("m.py", padded(result, lengths_vary=len(lengths) > 1))
    candidate = convert(path, only=name, skip_probes="mask")[1][name]
    assert candidate.passing, candidate.reason
    assert "skip the places where mask is 0" in candidate.notes[-1]
    inputs = {**request(2, 12), "mask": (np.arange(12) < np.array([[3], [5]])).astype(np.int64)}
    assert tokens_in_each_product(candidate.artifact, inputs) == tokens
    run = BACKENDS["onnx"].in_process.load(candidate.artifact, 1)[0]
    assert_right_under_any_mask(run, path, lengths)


def test_nothing_is_skipped_if_an_output_could_read_a_padded_place(convert):
    """No sample is padded at place 1."""
    path = write("m.py", padded('{"mean": mean + x[:, 1]}'))
    candidate = convert(path, only="onnx-packed-fp32", skip_probes="mask")[1]["onnx-packed-fp32"]
    assert (candidate.status, "a change to some answer" in candidate.reason) == ("skipped", True)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ([[7, 8, 9, 1, 1], [7, 3, 4, 9, 1]], [1]),
        ([[0, 0, 0, 5, 6], [0, 3, 4, 5, 6]], [0]),
        ([[7, 8, 2, 9, 9], [7, 9, 4, 2, 3]], []),
        ([[1, 1, 1, 1, 1]], []),
        ([[7, 8, 9], [7, 3, 9]], []),
    ],
)
def test_a_mark_fills_one_end_of_the_rows(rows, values):
    ids = np.array(rows)
    signature = Signature((TensorSpec("ids", "int64", (-1, ids.shape[1])),), (), {}, 8, "")
    assert marks_in([{"ids": ids}], (), signature) == tuple(Mark("ids", value) for value in values)
