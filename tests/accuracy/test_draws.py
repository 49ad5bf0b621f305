import numpy as np
import pytest

from repo_builder.accuracy import draws

pytestmark = pytest.mark.unit
LOGITS = -np.arange(50) / 2
TEXTS = [b"%d" % number for number in range(50)]


def shares(temperature):
    weights = np.exp(LOGITS / temperature)
    return weights / weights.sum()


def fault(seed, drawn_at, native):
    texts = [TEXTS[number] for number in np.random.default_rng(seed).choice(50, 64, p=shares(drawn_at))]
    return draws.fault(texts, dict(zip(TEXTS, shares(native), strict=True)))


@pytest.mark.parametrize("temperature", [0.01, 0.5, 4])
def test_the_native_chances_pass(temperature):
    assert {fault(seed, temperature, temperature) for seed in range(300)} == {None}


@pytest.mark.parametrize(("drawn_at", "native"), [(1, 4), (4, 1), (0.01, 1)])
def test_another_temperature_fails(drawn_at, native):
    assert "likeliest answers, whose native chance is" in fault(0, drawn_at, native)


def test_one_text_that_the_native_filters_leave_out_fails():
    assert "it drew 'c'" in draws.fault([b"a", b"b"] * 30 + [b"c"], {b"a": 0.5, b"b": 0.5})
