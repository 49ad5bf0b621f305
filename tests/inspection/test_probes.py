"""What the first stage asks the native model, and what it concludes about batching and repeatability."""

import re

import numpy as np
import pytest
from helpers import inspect

from repo_builder import BuildError

ROWS = "[rng.standard_normal((n, 4), 'f4') for n in (2, 3, 1)]"
SEQUENCES = "[rng.standard_normal((n, length), 'f4') for n, length in ((2, 3), (1, 6), (1, 5))]"
IDS = "[rng.integers(1, 50, (n, 4)) for n in (2, 3, 1)]"


def inspected(body, samples=ROWS, arguments="x", **options):
    text = f"""
import os, random, time
import numpy as np
rng, state, OFFLINE = np.random.default_rng(0), [0], -7777
def model({arguments}):
    {body}
def get_model(): return model
def get_dataloader(): return {samples}
"""
    return inspect(text, **options)


def probed(reference, store, name="x"):
    return [store.inputs(case)[name] for case in reference.cases if case.is_probe]


def test_floats_are_probed_at_every_batch_size_length_and_magnitude():
    reference, store = inspected("return np.tanh(x)", SEQUENCES)
    assert {case.rows for case in reference.cases} >= set(range(1, 9))
    assert {case.shapes[0][1] for case in reference.cases} == set(range(13))
    assert {case.kind for case in reference.cases} >= {"batch", "length", "scale", "negate", "zero", "outlier", "mixed"}
    peaks = {float(np.abs(array).max()) for array in probed(reference, store) if array.size}
    assert 0 in peaks
    assert min(peaks - {0}) < 1e-6
    assert 1e5 < max(peaks) < np.inf


def test_integers_go_to_their_extremes_and_masks_all_on_and_off():
    samples = "[(rng.integers(1, 50, (2, 4)), rng.random((2, 4)) > 0.5)]"
    reference, store = inspected("return x // 3 * mask", samples, "x, mask")
    assert {-(2**63), 0, 2**63 - 1} <= {int(value) for array in probed(reference, store) for value in array.flat}
    assert {0.0, 1.0} <= {mask.mean() for mask in probed(reference, store, "mask")}


def test_lengths_that_match_in_every_sample_are_also_probed_apart_but_not_a_mask_alone():
    samples = "[(rng.random((1, n)), rng.random((1, n)), np.ones((1, n), bool)) for n in (3, 5)]"
    reference, _ = inspected("return a.sum(1) + b.sum(1)", samples, "a, b, mask")
    lengths = {tuple(shape[1] for shape in case.shapes) for case in reference.cases}
    assert {(6, 5, 5), (5, 6, 6)} <= lengths
    assert not any(a == b != mask for a, b, mask in lengths)


def test_a_large_input_is_probed_at_multiples_of_its_samples_stride():
    reference, _ = inspected("return x.reshape(len(x), -1, 1000).sum(2)", "[np.ones((1, n)) for n in (21000, 25000)]")
    assert {1000, 33000, 50000} <= {case.shapes[0][1] for case in reference.cases}


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("return os.abort() if abs(x).max() > 1e5 else x", "rejects it: crashed"),
        ("return np.sin(x * 100)", "unstable to rounding"),
    ],
)
def test_a_probe_that_the_native_model_cannot_judge_is_dropped(body, why):
    reference, store = inspected(body)
    assert any(why in reason for reason in reference.dropped_probes.values())
    assert reference.signature.batched
    assert np.median([np.abs(array).max() for array in probed(reference, store)]) < 1e3


def test_a_probe_that_the_native_model_refuses_is_kept_with_its_error():
    reference, store = inspected("assert abs(x).max() < 1e5, 'too large'; return x")
    assert {case.refusal for case in reference.refused} == {"AssertionError: too large"}
    assert not any(np.abs(store.inputs(case)["x"]).max() < 1e5 for case in reference.refused)
    assert not reference.dropped_probes
    assert reference.signature.batched


@pytest.mark.builds
def test_a_probe_on_which_the_model_never_finishes_is_dropped():
    reference, _ = inspected("return time.sleep(1000) if (x == 2**63 - 1).any() else x", "[np.array([[5, 6]])]")
    assert any("hung" in reason for reason in reference.dropped_probes.values())


def test_skipped_kinds_are_left_out_but_still_guard_batching():
    reference, _ = inspected("return x - x.mean() if abs(x).max() > 1e5 else x", skip_probes="outlier,mixed")
    assert not {"outlier", "mixed"} & {case.kind for case in reference.cases}
    assert not reference.signature.batched


COUPLED = "rows affect each other"
UNSAFE = {
    "batch statistics": ("return x - x.mean(0)", ROWS, COUPLED),
    "a faint leak": ("return x + 1e-6 * x.sum(0)", ROWS, COUPLED),
    "the row's position": ("return x + np.arange(len(x), dtype='f4')[:, None]", "[np.ones((1, 4), 'f4')]", COUPLED),
    "only from five rows": ("return x[::-1] if len(x) > 4 else x", ROWS, COUPLED),
    "only with an outlier": ("return x / max(1, abs(x).max() / 50)", ROWS, COUPLED),
    "only when long": ("return x - x.mean(0) if x.shape[1] > 9 else x", SEQUENCES, COUPLED),
    "only with a sentinel": ("return np.where(x == OFFLINE, x.max(), x)", ROWS, COUPLED),
    "only with one token": ("return x * 0 if (x == 777).any() else x", IDS, COUPLED),
    "only with NaN": ("return np.where(np.isnan(x), np.nanmean(x), x)", ROWS, COUPLED),
    "rows are dropped": ("return x[x[:, 0] < 100]", ROWS, "axis 0 of output__0 is not the batch"),
    "rows are added": ("return np.tile(x, (2, 1))", ROWS, "axis 0 of output__0 is not the batch"),
    "one output is transposed": ("return x, x.T", "[rng.random((4, 4))]", "axis 0 of output__1 is not the batch"),
    "a scalar result": ("return x, x.sum()", ROWS, "output__1 is a scalar"),
    "a check that another row passes": ("assert x.any(); return x", ROWS, "alone, and answers it beside another row"),
    "small batches only": ("assert len(x) < 4; return x", ROWS, "rejects a batch of 4"),
}


@pytest.mark.parametrize("kind", UNSAFE)
def test_unsafe_batching_is_turned_off_and_the_axis_stays_dynamic(kind):
    body, samples, why = UNSAFE[kind]
    signature = inspected(body, samples)[0].signature
    assert (signature.batched, signature.inputs[0].shape[0]) == (False, -1)
    assert why in signature.batching


def test_an_input_that_is_only_as_long_as_the_batch_by_chance():
    reference, _ = inspected("return x * y + bias", "[(np.ones((4, 4)), np.ones((4, 4)), np.ones(4))]", "x, y, bias")
    assert not reference.signature.batched
    assert [spec.shape for spec in reference.signature.inputs] == [(-1, 4), (-1, 4), (4,)]


@pytest.mark.parametrize(
    "body",
    [
        "return x @ np.random.default_rng(0).standard_normal((4, 64), 'f4')",  # BLAS rounds by the batch's size
        "return x.sum(1).squeeze()",
        "return np.log(x), x.argmax(1)",
        "state[0] += 1; random.random(); return x",  # neither reaches the answer
        "return np.nan_to_num(x) if np.isnan(x).any() else x",
    ],
)
def test_independent_rows_are_batched(body):
    assert inspected(body)[0].signature.batched


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return x + random.random()", "from Python's generator"),
        ("return x * np.random.rand() if abs(x).max() > 50 else x", "from NumPy"),
        ("state[0] += 1; return x * state[0]", "keeps state between calls, in `state`"),
        ("state[0] += 1; return x * (state[0] < 1000)", "keeps state between calls, in `state`"),
        ("state[0] = max(state[0], 100, float(abs(x).max())); return x / state[0]", "keeps state"),
        ("return x + np.random.default_rng().random()", "a random generator of its own"),
    ],
)
def test_a_model_that_disagrees_with_itself_is_refused_with_the_cause(body, cause):
    with pytest.raises(BuildError, match=f"disagrees with itself: .*{re.escape(cause)}.*get_verify_function"):
        inspected(body)


def test_a_lone_string_that_varies_is_probed_as_text():
    reference, _ = inspect("get_model = lambda: lambda text: len(text)\nget_dataloader = lambda: ['a', 'bc']")
    assert {case.kind for case in reference.cases} == {"sample", "text"}
