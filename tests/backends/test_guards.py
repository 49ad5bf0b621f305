"""Each way in which an ONNX graph can fail on a value: where it is checked, and that the request then fails alone."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from guarding import assert_fails_alone, guarded, job_for, served_together, spoiled, where_it_checks

from repo_builder.backends import guards
from repo_builder.backends.onnx import graphs
from repo_builder.runtime.onnx_session import open_session, runner_of

pytestmark = pytest.mark.unit
RNG = np.random.default_rng(0)
CONSTANTS = {
    "table": RNG.normal(size=(10, 4)).astype(np.float32),
    "weights": RNG.normal(size=(4, 4)).astype(np.float32),
    "cell": RNG.normal(size=(1, 4, 4)).astype(np.float32),
    "hundred": np.float32(100),
    "zeros": np.int64([0]),
    "ones": np.int64([1]),
    "twos": np.int64([2]),
    "flat": np.int64([-1]),
    **{name: np.int64(number) for name, number in {"zero": 0, "one": 1, "seven": 7, "nine": 9, "ten": 10}.items()},
}
#: `x` has 4 features for each of a row's `ids`. `n` is one number from 1 to 2 for each row.
SAMPLES = [
    {
        "ids": RNG.integers(1, 3, (3, length)),
        "x": RNG.normal(size=(3, length, 4)).astype(np.float32),
        "n": np.int64([[1], [2], [1]]),
    }
    for length in (4, 5, 7)
]
_TYPES = {"int64": "int64", "float32": "float", "object": "string"}


def graph(body, samples=SAMPLES, **settings):
    """The artifact for these lines of ONNX text, which compute `y`; and the function that the graph is."""
    inputs = [f"{_TYPES[a.dtype.name]}[{','.join('?' * a.ndim)}] {name}" for name, a in samples[0].items()]
    header = '<ir_version: 9, opset_import: ["": 17, "ai.onnx.ml": 3, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({', '.join(inputs)}) => (float[] y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(a), name) for name, a in CONSTANTS.items())
    for node in model.graph.node:
        if node.output[0] == "refusal":
            node.name = "refused: that is too much"
    onnx.save(model, "native.onnx")
    native = runner_of(open_session(Path("native.onnx"), threads=1, log_severity_level=4))
    job = job_for(native, samples, **settings)
    graphs.save_as(ir.load("native.onnx"), job.signature, job.folder / guards.FILE)
    return guarded(job), native


def refusing(condition):
    """Lines that give `h` as `y`, unless these lines make `bad` true."""
    return f"""{condition}
        count = Cast<to=7>(bad) one_more = Add(count, ones) refusal = Reshape(ones, one_more) y = Expand(h, refusal)"""


HIDDEN = "h = MatMul(x, weights)"
ROW_NUMBERS = "rows = Shape<end=1>(h) last = Squeeze(rows) each = Range(zero, last, one) column = Unsqueeze(each, ones)"
LOOP = """length = Shape<start=1>(ids) steps = Squeeze(length) start = ReduceSum<keepdims=0>(x, ones)
    y, count = Loop(steps, , start, zero)
    <body = b (int64 i, bool go, float[] s, int64 k) => (bool on, float[] t, int64 j)
    {{ on = Identity(go) j = Add(k, one) {} t = Add(s, part) }}>"""
CAN_FAIL = {
    "an id": ("y = Gather(table, ids)", "before", "ids", 10, "the indices in ids must be from -10 to 9"),
    "a negative id": ("y = Gather(table, ids)", "before", "ids", -11, "the indices in ids must be from -10 to 9"),
    "a sum of ids": (
        "both = Add(ids, n) y = Gather(table, both)",
        *("before", "n", 9, "the model computes from ids or n must be from -10 to 9"),
    ),
    "positions from a mask": (
        "capped = Min(ids, n) mask = Div(capped, n) places = CumSum(mask, one) y = Gather(table, places)",
        *("before", "ids", -40, "computes from ids or n"),
    ),
    "an id that is a float": (
        "first = Gather<axis=2>(x, flat) places = Cast<to=7>(first) y = Gather(table, places)",
        *("before", "x", np.nan, "the indices in x must be from -10 to 9"),
    ),
    "a place in a hidden value": (
        f"{HIDDEN} at = Unsqueeze(n, twos) y = GatherElements<axis=1>(h, at)",
        *("before", "n", 4, "the indices in n must be within the axis"),
    ),
    "the last token": (
        f"{HIDDEN} {ROW_NUMBERS} at = Concat<axis=-1>(column, n) y = GatherND(h, at)",
        *("before", "n", 4, "from n must be within the axis"),
    ),
    "a place to write to": (
        "wide = Cast<to=1>(ids) new = Cast<to=1>(n) y = ScatterElements<axis=1>(wide, n, new)",
        *("before", "n", -5, "the indices in n"),
    ),
    "a feature's number": (
        "at = Reshape(n, flat) row = Gather(table, zeros) got = ai.onnx.ml.ArrayFeatureExtractor(row, at) "
        "y = Transpose(got)",
        *("before", "n", -1, "the indices in n must be from 0 to 3"),
    ),
    "a length": (
        "by_time = Transpose<perm=[1,0,2]>(x) all = Reshape(n, flat) lengths = Cast<to=6>(all) "
        "states, last = RNN<hidden_size=4>(by_time, cell, cell, , lengths) y = Squeeze(last, zeros)",
        *("before", "n", 5, "the indices in n"),
    ),
    "a divisor": ("q = Div(ids, n) y = Cast<to=1>(q)", "before", "n", 0, "n must not make the model divide"),
    "a modulus": ("q = Mod(ids, n) y = Cast<to=1>(q)", "before", "n", 0, "n must not make the model divide"),
    "an overflow": ("q = Div(n, flat) y = Cast<to=1>(q)", "before", "n", -(2**63), "n must not make the model divide"),
    "a category": (
        "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1,2], zeros=0>(n)",
        *("before", "n", 3, "n must hold categories that the model knows"),
    ),
    "an id in a loop": (
        LOOP.format("at = Gather<axis=1>(ids, k) part = Gather(table, at)"),
        *("before", "ids", 10, "the indices in ids must be from -10 to 9"),
    ),
    "an id in a branch": (
        "size = Size(ids) some = Greater(size, zero) y = If(some) <then_branch = a () => (float[] p) "
        "{ p = Gather(table, ids) }, else_branch = b () => (float[] q) { q = Identity(x) }>",
        *("before", "ids", 10, "the indices in ids must be from -10 to 9"),
    ),
    "an index from a layer": (
        f"{HIDDEN} best = ArgMax<axis=2, keepdims=0>(h) at = Add(best, ids) y = Gather(table, at)",
        *("after", "ids", 10, "the model computes from ids or x must be from -10 to 9"),
    ),
    "an index from a layer, with the rows on axis 1": (
        f"{HIDDEN} whole = Cast<to=7>(h) turned = Transpose<perm=[1,0,2]>(whole) half = Div(turned, seven) "
        "found = Gather(table, half) y = Transpose<perm=[1,0,2,3]>(found)",
        *("after", "x", 1e6, "the model computes from x"),
    ),
    "an id, and a divisor from a layer": (
        "e = Gather(table, ids) h = MatMul(e, weights) best = ArgMax<axis=2, keepdims=0>(h) some = Add(best, one) "
        "divisor = Mul(some, n) q = Div(ids, divisor) y = Cast<to=1>(q)",
        *("before and after", "n", 0, "must not make the model divide"),
    ),
    "a condition on a hidden value": (
        refusing(f"{HIDDEN} most = ReduceMax<keepdims=0>(h) bad = Greater(most, hundred)"),
        *("after", "x", 1e6, "refused: in x: that is too much"),
    ),
    "a size from a value": (
        "most = ReduceMax<keepdims=0>(n) all = Range(zero, most, one) far = Gather(table, all) "
        "total = ReduceMax<keepdims=0>(far) zero_f = Sub(total, total) y = Add(x, zero_f)",
        *("before and alone", "n", 11, "refused"),
    ),
    "an index from a layer, in a loop": (
        LOOP.format("h = MatMul(s, weights) whole = Cast<to=7>(h) at = Gather<axis=1>(whole, zero) low = Div(at, ten) "
                    "part = Gather(table, low)"),
        *("alone", "x", 1e9, "out of data bounds"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("which", CAN_FAIL)
def test_a_bad_request_fails_alone(which):
    body, where, name, value, words = CAN_FAIL[which]
    artifact, native = graph(body)
    assert where_it_checks(artifact) == where, artifact.guard
    assert_fails_alone(artifact, native, SAMPLES[0], spoiled(SAMPLES[0], name, value), words)


CANNOT_FAIL = {
    "layers": f"{HIDDEN} y = Div(h, x)",
    "an argmax": f"{HIDDEN} best = ArgMax<axis=2>(h) y = Gather(table, best)",
    "an argmax on an axis that varies": f"{HIDDEN} best = ArgMax<axis=1>(h) y = GatherElements<axis=1>(x, best)",
    "an argmax beside the rows' numbers": (
        f"{HIDDEN} {ROW_NUMBERS} best = ArgMax<axis=1>(ids) at = Concat<axis=-1>(column, best) y = GatherND(h, at)"
    ),
    "the best few": f"{HIDDEN} best, at = TopK(h, twos) y = GatherElements<axis=2>(x, at)",
    "a clipped id": "at = Clip(ids, zero, nine) y = Gather(table, at)",
    "a hashed id": "at = Mod(ids, ten) y = Gather(table, at)",
    "a count of flags": "over = Greater(x, hundred) flags = Cast<to=7>(over) at = ReduceSum(flags, twos) "
    "y = Gather(table, at)",
    "a mapped id": "at = ai.onnx.ml.LabelEncoder<keys_int64s=[1,2], values_int64s=[3,9], default_int64=0>(ids) "
    "y = Gather(table, at)",
    "positions from a shape": "length = Shape<start=1>(ids) end = Squeeze(length) at = Range(zero, end, one) "
    "e = Gather(table, at) y = Add(x, e)",
    "a loop's own counter": LOOP.format("part = Gather<axis=1>(x, k)"),
    "a condition on a length": refusing("h = Identity(x) length = Shape<start=1>(ids) bad = Greater(length, ten)"),
}


@pytest.mark.parametrize("which", CANNOT_FAIL)
def test_a_graph_that_cannot_fail_on_a_value_gets_no_guard(which):
    artifact, _ = graph(CANNOT_FAIL[which])
    assert where_it_checks(artifact) == "nowhere", artifact.guard
    assert [path.name for path in artifact.folder.iterdir()] == [guards.FILE]


@pytest.mark.parametrize(
    "body",
    [
        "low = Clip(ids, zero, ten) y = Gather(table, low)",
        "safe = Clip(x, zero_f, zero_f) at = Cast<to=7>(safe) y = Gather(table, at)",
    ],
)
def test_an_index_that_is_only_nearly_safe_is_checked(body):
    """The first is one too far. In the second, NaN gets through the Clip."""
    artifact, _ = graph(f"zero_f = Sub(hundred, hundred) {body}")
    assert where_it_checks(artifact) == "before"


@pytest.mark.parametrize(
    "condition",
    ["total = ReduceSum<keepdims=0>(n) bad = Greater(total, seven)", "size = Size(n) bad = Greater(size, seven)"],
)
def test_a_condition_that_adds_up_over_the_rows_holds_for_each_request_apart(condition):
    artifact, _ = graph(refusing(f"h = Identity(x) {condition}"))
    outcomes = served_together(artifact, [SAMPLES[0]] * 3)
    assert [isinstance(outcome, dict) for outcome in outcomes] == [True] * 3
    too_many = {name: np.concatenate([array] * 3) for name, array in SAMPLES[0].items()}
    assert "that is too much" in served_together(artifact, [too_many, SAMPLES[0]])[0]


def test_a_condition_on_single_elements_needs_no_second_copy_of_the_network():
    any_negative = "less = Less(ids, zero) flags = Cast<to=6>(less) most = ReduceMax<keepdims=0>(flags)"
    artifact, native = graph(refusing(f"h = Gather(table, ids) {any_negative} bad = Cast<to=9>(most)"))
    assert guards.network_of(artifact).folder == artifact.folder
    assert_fails_alone(artifact, native, SAMPLES[0], spoiled(SAMPLES[0], "ids", -1), "that is too much")
    assert_fails_alone(artifact, native, SAMPLES[0], spoiled(SAMPLES[0], "ids", 10), "must be from 0 to 9")


TEXTS = [{"text": np.array([[b"1"], [b"2.5"], [b"3"]], object)}]


def test_a_string_that_is_no_number_fails_alone():
    artifact, native = graph("y = Cast<to=1>(text)", TEXTS)
    assert_fails_alone(artifact, native, TEXTS[0], spoiled(TEXTS[0], "text", b"one"), "text must hold numbers")


@pytest.mark.parametrize(("limit", "letter"), [(1024, "a"), (1024, "\n"), (100, "é")])
def test_a_text_has_a_limit(limit, letter):
    body = 'y = ai.onnx.ml.LabelEncoder<keys_strings=["1"], values_floats=[1.0]>(text)'
    artifact, _ = graph(body, TEXTS, max_text_bytes=limit)
    requests = [spoiled(TEXTS[0], "text", letter.encode() * length) for length in (0, limit, limit + 1)]
    empty, longest, too_long = served_together(artifact, requests)
    assert (empty["y"].shape, longest["y"].shape) == ((1, 1), (1, 1))
    assert f"text has a text of over {limit} characters" in too_long


@pytest.mark.parametrize(
    ("body", "device", "where"),
    [
        ("y = Gather(table, ids)", "cpu", "nowhere"),
        ("y = Gather(table, ids)", "gpu", "before"),
        ("q = Div(ids, n) y = Cast<to=1>(q)", "cpu", "before"),
    ],
)
def test_a_model_that_is_not_batched_is_guarded_only_from_what_would_not_be_an_error(body, device, where):
    assert where_it_checks(graph(body, batched=False, device=device)[0]) == where
