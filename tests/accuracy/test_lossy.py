"""The gates that judge a lower precision."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import DOUBLE, inspect

from repo_builder.accuracy import lossy
from repo_builder.accuracy.gate import Gate
from repo_builder.options import make_options

pytestmark = [pytest.mark.unit, pytest.mark.xdist_group("scores")]


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """A gate on a function with three classes, a score and a label."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("scores"))
        model = "lambda x: {'logits': x * 2, 'score': x[:, 0] * 2, 'label': x.argmax(1)}"
        text = DOUBLE.replace("lambda x: x * np.float32(factor)", model).replace("(1, 2, 3)", "[1] * 40")
        return Gate.of(*inspect(text), make_options({"name": "m"}))


def verdict(gate, change, precision="int8", **stated):
    """`change` alters the native answers, given them and the case."""
    gate = replace(gate, options=replace(gate.options, **stated)).at(precision)
    cases = iter(gate.reference.cases)
    return gate.check("converted", lambda _: change(gate.store.answer(case := next(cases)), case), gate.reference.cases)


def slightly_off(answer, _):
    return {**answer, "logits": answer["logits"] * np.float32(1.01)}


@pytest.mark.parametrize(
    ("precision", "stated", "passes"),
    [
        ("int8", {"min_cosine": 0.99}, True),
        ("int8", {"min_top1": 1.0}, True),
        ("int8", {"rtol": 0.02}, True),
        ("int8", {}, False),
        ("int8", {"min_cosine": 0.99, "atol": 1e-4}, False),
        ("int8", {"min_cosine": 0.99, "max_l2": 1e-4}, False),
        ("fp32", {"min_cosine": 0.99, "min_top1": 0.5}, False),
    ],
)
def test_every_stated_gate_holds_and_none_loosens_full_precision(scores, precision, stated, passes):
    assert (verdict(scores, slightly_off, precision, **stated).fault is None) == passes


def test_top1_is_counted_on_the_held_out_samples(scores):
    tuning, unseen = lossy.tuning_samples(scores.reference), lossy.held_out(scores.reference)
    assert (len(tuning), len(unseen), {case.id for case in tuning} & {case.id for case in unseen}) == (20, 20, set())

    def flipped(answer, case):
        return {**answer, "label": answer["label"] + (case in unseen[:2])}

    assert verdict(scores, flipped, min_top1=0.9).scores["top1"] == 0.9
    assert "90.0% of its top-1 answers on the held-out" in verdict(scores, flipped, min_top1=0.94).fault
    assert "label[0] is" in verdict(scores, flipped, min_cosine=0.5).fault


@pytest.mark.parametrize(
    ("name", "kind", "change", "fault"),
    [
        ("logits", "batch", lambda y: np.concatenate([y[:-1], -y[-1:]]), "cosine similarity of logits is -1"),
        ("score", "sample", np.sign, "cosine similarity of score is 0."),
        ("logits", "outlier", lambda y: y + np.float32("inf"), "logits overflows"),
        ("logits", "outlier", np.negative, None),
    ],
)
def test_cosine_is_by_row_and_probes_ask_only_for_no_overflow(scores, name, kind, change, fault):
    def changed(answer, case):
        return {**answer, name: change(answer[name])} if case.kind == kind else answer

    found = verdict(scores, changed, min_cosine=0.99).fault
    assert fault in found if fault else found is None


@pytest.mark.parametrize(("size", "advised"), [(1.0, False), (0.01, True)])
def test_a_row_near_zero_that_misses_the_cosine_names_other_gates(scores, size, advised):
    card = lossy.Scorecard(scores.reference, replace(scores.options, min_cosine=0.98))
    want = {"logits": np.float32([[1, 2, 1]]) * size}
    fault = card.see(scores.reference.samples[0], scores.first_sample(), {"logits": -want["logits"]}, want)
    assert ("--min-top1 may suit" in fault) == advised
