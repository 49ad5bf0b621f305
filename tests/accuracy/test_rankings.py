import numpy as np
import pytest

from repo_builder.accuracy.rankings import with_ties_as_expected

pytestmark = pytest.mark.unit


def ranking(labels, best=None):
    row = [label.encode() for label in labels]
    scores = np.float32([[0.4, 0.39999, 0.1, 0.05]])
    best = best.encode() if best else row[0]
    return {
        "label": np.array([best], object),
        "score": scores[:, 0],
        "labels": np.array([row], object),
        "scores": scores,
    }


@pytest.mark.parametrize(
    ("got", "matches"),
    [
        (ranking("abcd"), True),
        (ranking("bacd"), True),  # a tie
        (ranking("abcz"), True),  # with the last one's score, it may be the next
        (ranking("acbd"), False),
        (ranking("aacd"), False),
        (ranking("abzd"), False),
        (ranking("abcd", best="c"), False),
    ],
)
def test_only_labels_that_tie_may_change_places(got, matches):
    want = ranking("abcd")
    settled = with_ties_as_expected(got, want, 1e-4)
    assert all((settled[name] == want[name]).all() for name in want) == matches
