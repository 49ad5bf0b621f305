import json

import numpy as np
import pytest

from repo_builder.accuracy.compare import Tolerance, compare, typical_scales

pytestmark = pytest.mark.unit
WANT = [{"box": [640.0, 0.5], "score": 0.5, "label": "cat", "index": 3}]


def as_output(value):
    return np.array([json.dumps(value).encode()], object)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"box": [640.01, 0.51], "score": 0.50001}, None),
        ({"score": 0.51}, "r[0][0]['score'] is 0.51, expected 0.5 (off by 0.01, allowed 5e-05)"),
        ({"score": float("nan")}, "r[0][0]['score'] is nan, expected 0.5"),
        ({"index": 4}, "r[0][0]['index'] is 4, expected 3"),
        ({"label": "dog"}, "r[0][0]['label'] is 'dog', expected 'cat'"),
        ({"box": [640.0]}, "r[0][0]['box'] is 'a list of 1', expected 'a list of 2'"),
    ],
)
def test_each_field_is_held_to_its_own_scale(change, fault):
    want = as_output(WANT)
    allowance = Tolerance(typical_scales([{"r": want}], ["r"]), "float32").allowance("r", want, 0.0)
    assert compare("r", as_output([WANT[0] | change]), want, allowance).fault == fault


def test_a_string_that_only_looks_like_json_must_be_equal():
    want = as_output(0.5)
    allowance = Tolerance(typical_scales([{"r": want}]), "float32").allowance("r", want, 0.0)
    assert compare("r", as_output(0.500001), want, allowance).fault
