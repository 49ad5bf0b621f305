"""A network that keeps state must run to its end on a bad row, and give that row its old state back."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from guarding import guarded, job_for, where_it_checks

from repo_builder.backends import guards
from repo_builder.backends.onnx import graphs
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.runtime.rows import take_rows

pytestmark = pytest.mark.unit
RNG = np.random.default_rng(0)
CONSTANTS = {
    "table": RNG.normal(size=(10, 4)).astype(np.float32),
    "weights": np.eye(4, dtype=np.float32),
    "hundred": np.float32(100),
    "ones": np.int64([1]),
    "twelve": np.int64(12),
}
STATES = {"h": "next_h", "at": "next_at", "is_odd": "next_is_odd"}
GOOD = {
    "ids": np.int64([[1], [2], [3]]),
    "x": 20 + RNG.normal(size=(3, 4)).astype(np.float32),  # over a hundred together, and not alone
    "h": RNG.normal(size=(3, 4)).astype(np.float32),
    "at": np.int64([[4], [2], [0]]),
    "is_odd": np.array([[True], [False], [True]]),
}
TOO_MUCH = """total = ReduceSum<keepdims=0>({}) bad = Greater(total, hundred) count = Cast<to=7>(bad)
    one_more = Add(count, ones) refusal = Reshape(ones, one_more) y = Expand(next_h, refusal)"""
#: The lines that give `y`; an input, and a value of it that the graph refuses; and the words of that refusal.
CAN_FAIL = {
    "an id": ("row = Gather(table, ids) y = Squeeze(row, ones)", "ids", 10, "the indices in ids"),
    "the state that a step meets": ("row = Gather(table, next_at) y = Squeeze(row, ones)", "at", 9, "from at or ids"),
    "a sum over all rows": (TOO_MUCH.format("x"), "x", 30, "too much"),
    "a costly value": (TOO_MUCH.format("next_h"), "h", 30, "too much"),
    "the first of two": (
        "part = Div(twelve, ids) row = Gather(table, part) y = Squeeze(row, ones)",
        "ids",
        0,
        "divide an integer by 0",
    ),
}


def graph(lines, good=GOOD):
    """The guarded artifact, and the function that the graph is."""
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
        g (int64[?, 1] ids, float[?, 4] x, float[?, 4] h, int64[?, 1] at, bool[?, 1] is_odd)
        => (float[?, 4] y, float[?, 4] next_h, int64[?, 1] next_at, bool[?, 1] next_is_odd) {{
            mixed = MatMul(x, weights) next_h = Add(h, mixed) next_at = Add(at, ids) next_is_odd = Not(is_odd) {lines}
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(a), name) for name, a in CONSTANTS.items())
    for node in model.graph.node:
        if node.output[0] == "refusal":
            node.name = "refused: that is too much"
    onnx.save(model, "native.onnx")
    native = runner(Path("native.onnx"))
    job = job_for(native, [good | {"x": good["x"] / 100}], states=STATES)
    graphs.save_as(ir.load("native.onnx"), job.signature, job.folder / guards.FILE)
    return guarded(job), native


def runner(file):
    return runner_of(open_session(file, threads=1, log_severity_level=4))


@pytest.mark.parametrize("way", CAN_FAIL)
def test_a_bad_row_keeps_its_state_and_is_refused_alone(way):
    lines, name, value, words = CAN_FAIL[way]
    good = GOOD | {"ids": GOOD["ids"] + 1}
    artifact, native = graph(lines, good)
    assert where_it_checks(artifact) == "after"
    batch = good | {name: good[name].copy()}
    batch[name][1] = value

    given = runner(artifact.folder / guards.NETWORK / guards.FILE)(batch)
    verdict = runner(artifact.folder / guards.VERDICT / guards.FILE)
    (answer,) = guards.unchecked(artifact.outputs[:1])
    (evidence,) = artifact.guard.evidence
    for row in range(3):
        step, result = take_rows(batch, row, row + 1), take_rows(given, row, row + 1)
        handed_on = {answer.name: result["y"], evidence.name: result[evidence.name]}
        if row == 1:
            with pytest.raises(Exception, match=words):
                verdict(handed_on)
            wanted = {returned: step[taken] for taken, returned in STATES.items()}
        else:
            result |= verdict(handed_on)
            wanted = native(step)
        for output, want in wanted.items():
            np.testing.assert_array_equal(result[output], want)


def test_a_graph_that_cannot_fail_gets_no_verdict():
    artifact, _ = graph("y = Relu(next_h)")
    assert where_it_checks(artifact) == "nowhere"


def test_steps_are_not_merged_where_a_check_cannot_wait():
    artifact, _ = graph("""first = ReduceMax<keepdims=0>(ids) is_low = Less(first, twelve)
        y = If(is_low) <then_branch = a () => (float[] z) { row = Gather(table, ids) z = Squeeze(row, ones) },
                        else_branch = b () => (float[] w) { w = Identity(h) }>""")
    assert where_it_checks(artifact) == "alone"
    assert artifact.facts["max_batch"] == 1
