"""How far two releases' answers are apart."""

import json

import numpy as np
import pytest

from repo_builder.accuracy import drift
from repo_builder.domain import Case, Reference, Signature

pytestmark = pytest.mark.unit


def measured(before, after, name="y", batched=True):
    case = Case("sample-0", "sample", "the sample", len(after) if batched else 1, ())
    reference = Reference("function", Signature((), (), {}, 8, ""), (case,), {}, "float32", 0)
    return drift.measure(reference, "release 1", {case.id: {name: before}}, {case.id: {name: after}})


def test_classes_agree_by_their_top_answer_and_the_worst_row_comes_first():
    before = np.array([[3, 1], [2, 1], [1, 4], [5, 1]], np.float32)
    after = np.array([[9, 1], [1.9, 2], [1, 5], [1, 5]], np.float32)
    moved = measured(before, after)
    assert (moved.outputs[0].holds, moved.agreement) == ("classes", 0.5)
    assert [(row.title, row.change) for row in moved.moved_most] == [
        ("row 3 of the sample", "top-1 was 0, now 1"),
        ("row 1 of the sample", "top-1 was 0, now 1"),
    ]
    assert moved.outputs[0].least_cosine == pytest.approx(10 / 26)
    assert drift.moved_vectors(moved) is None
    assert (drift.too_far(moved, 0.5), "only 50.0%" in drift.too_far(moved, 0.51)) == (None, True)


def unit_vectors(seed):
    vectors = np.random.default_rng(seed).standard_normal((10, 16))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize(("name", "length"), [("output__0", 1), ("sentence_embedding", 7)])
def test_vectors_that_moved_are_announced_and_rounding_is_not(name, length):
    before = unit_vectors(0) * length
    moved = measured(before, unit_vectors(1) * length, name)
    assert (moved.agreement, "NO LONGER MATCH" in list(drift.in_words(moved))[-1]) == (0, True)
    rounded = measured(before, before + np.float32(1e-6), name)
    assert (rounded.agreement, drift.moved_vectors(rounded), rounded.moved_most) == (1, None, ())
    assert "another size" in drift.moved_vectors(measured(before[:, :8], before, name))


def test_a_sure_classifier_is_not_taken_for_an_embedding():
    assert measured(np.eye(10, dtype=np.float32), np.eye(10, dtype=np.float32)).outputs[0].holds == "classes"


def test_a_probability_that_turns_disagrees_though_its_cosine_is_high():
    moved = measured(np.array([0.4, 0.6, 0.45, 0.55]), np.array([0.6, 0.4, 0.451, 0.55]))
    assert (moved.outputs[0].cosine > 0.95, moved.agreement) == (True, 0.5)


def test_json_agrees_while_only_its_floats_move():
    def rows(*results):
        return np.array([json.dumps(result).encode() for result in results], object)

    moved = measured(rows({"a": 0.1, "tag": "x"}, {"tag": "x"}), rows({"a": 0.9, "tag": "x"}, {"tag": "y"}))
    assert (moved.agreement, moved.moved_most[0].title) == (0.5, "row 1 of the sample")
    assert measured(np.array([b"[no json"], object), np.array([b"[nor this"], object)).agreement == 0


def test_an_answer_of_another_length_disagrees():
    moved = measured(np.ones((3, 4), np.float32), np.ones((2, 4), np.float32), batched=False)
    assert (moved.agreement, moved.moved_most[0].change) == (0, "shape [3, 4], now [2, 4]")
