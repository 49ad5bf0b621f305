"""Which configs are tried, and which of them wins."""

from dataclasses import replace

import pytest

from repo_builder.domain import Candidate, OutputError, ServerInfo, ServingConfig, StageCheck
from repo_builder.tuning import race, space
from repo_builder.tuning.load import Window

pytestmark = pytest.mark.unit


def timed(name, *rates, error=0.0):
    check = StageCheck("served", 1, (OutputError("s", "y", error, error, error, 1.0, None),))
    candidate = Candidate(name, "onnx", "fp32", checks=(check,))
    return race.TimedConfig(candidate, ServingConfig(8), 16, [Window(rate, [0.01], 1, 1) for rate in rates])


def chosen(*configs, incumbent=None):
    winner, tied = race.choose(configs, race.spread_of(configs), incumbent and (incumbent, ServingConfig(8)))
    return winner.candidate.name, [other.candidate.name for other in tied]


def test_a_clear_lead_wins_and_a_tie_goes_to_the_more_accurate_then_to_what_is_promoted():
    rough, exact, old = (
        timed("rough", 101, 97, 105, error=0.01),
        timed("exact", 100, 96, 104),
        timed("old", 99, 95, 103),
    )
    assert chosen(timed("rough", 150, 155, 148, error=0.01), exact, incumbent="exact") == ("rough", [])
    assert chosen(rough, exact, incumbent="rough") == ("exact", ["rough"])
    assert chosen(exact, old, incumbent="old") == ("old", ["exact"])


def test_a_queue_delay_or_a_larger_batch_must_be_clearly_faster():
    plain = timed("m", 100, 96, 104)
    for other in (ServingConfig(8, queue_delay_us=500), ServingConfig(16)):
        for gain, best in ((1.02, plain.config), (1.5, other)):
            configs = [replace(timed("m", 100 * gain, 96 * gain, 104 * gain), config=other), plain]
            assert race.choose(configs, race.spread_of(configs), None)[0].config == best


def test_noise_does_not_make_plain_batching_worth_any_loss():
    waiting = replace(timed("m", 140, 90, 120), config=ServingConfig(8, queue_delay_us=500))
    configs = [waiting, timed("m", 120, 80, 110)]
    assert race.choose(configs, race.spread_of(configs), None) == (waiting, [configs[1]])


def test_a_small_lead_counts_where_fuller_batches_explain_it():
    plain = timed("m", 100, 90, 110)
    for rows, delay in ((1, 0), (2, 500)):
        windows = [Window(rate, [0.01], rows, 1) for rate in (104, 94, 114)]
        configs = [replace(plain, config=ServingConfig(8, queue_delay_us=500), windows=windows), plain]
        assert race.choose(configs, race.spread_of(configs), None)[0].config.queue_delay_us == delay


def test_the_space_fills_the_cores_and_never_lowers_the_batch():
    plain = ServingConfig(8, 1, 8)
    layouts = list(space.layouts(plain, ServerInfo("embedded", "", 8), 16))
    assert {(c.instances, c.threads) for c in layouts} == {(8, 1), (4, 2), (2, 4), (1, 1), (1, 4)}
    assert {c.max_batch_size for c in space.batchings(plain, 12, 16, 0.01)} == {8, 12}
    assert not space.could_be(replace(plain, max_batch_size=4), plain, 8, stages_can_merge=False)
