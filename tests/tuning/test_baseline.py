"""A stated gain is one that the machine's noise cannot explain."""

import itertools
from dataclasses import replace
from pathlib import Path

import pytest
from simulation import Simulation

from repo_builder.domain import BuildResult, ServerInfo
from repo_builder.report import words

pytestmark = pytest.mark.unit


def searched(monkeypatch, gain, *, disturbed=(), budget=None, **noise):
    """`disturbed` numbers the baseline's windows in which other work takes two thirds of the machine."""
    rates = {"onnx-fp32": lambda *_: 1000 * gain, "python-fp32": lambda *_: 1000}
    lab, windows = Simulation(monkeypatch, rates, 1, ServerInfo("embedded", "", 1), **noise), itertools.count()
    undisturbed = lab.measure

    def measure(served, requests, clients, seconds, *more):
        window = undisturbed(served, requests, clients, seconds, *more)
        is_hit = served[0] == "python-fp32" and seconds >= 0.1 + 0.2 * (not budget) and next(windows) in disturbed
        return replace(window, throughput=window.throughput / 3) if is_hit else window

    monkeypatch.setattr("repo_builder.tuning.load.measure", measure)
    run, winner, trial = lab.search(8, time_budget=budget)
    candidates = {timed.candidate.name: run.measured(timed.candidate) for timed in run.trials.configs}
    candidates[winner] = replace(candidates[winner], trial=trial)
    return BuildResult("m", Path(), chosen=winner, candidates=tuple(candidates.values())), candidates


@pytest.mark.parametrize("budget", [0.2, 5, None])
@pytest.mark.parametrize("disturbed", [[0], [1], [2]])
@pytest.mark.parametrize("gain", [1, 2])
def test_one_disturbed_window_does_not_change_the_gain(monkeypatch, gain, disturbed, budget):
    result, candidates = searched(monkeypatch, gain, disturbed=disturbed, budget=budget)
    assert result.speedup(candidates["onnx-fp32"]) == pytest.approx(gain)
    assert result.untuned_speedup(candidates["onnx-fp32"]) in (None, pytest.approx(gain))


@pytest.mark.parametrize("budget", [0.2, 30, None])
@pytest.mark.parametrize("seed", range(5))
def test_the_baseline_is_timed_as_often_as_the_winner(monkeypatch, seed, budget):
    _, candidates = searched(monkeypatch, 4, budget=budget, noise=0.05, seed=seed)
    assert len(candidates["python-fp32"].trial.windows) >= len(candidates["onnx-fp32"].trial.windows) >= 2


def test_identical_candidates_seldom_show_a_gain(monkeypatch):
    results = [searched(monkeypatch, 1, noise=0.08, seed=seed) for seed in range(100)]
    assert sum(result.speedup(candidates["onnx-fp32"]) > 1 for result, candidates in results) <= 5


def test_a_gap_within_the_noise_is_said_to_be_none(monkeypatch):
    result, candidates = searched(monkeypatch, 1.02)
    assert result.speedup(candidates["onnx-fp32"]) == 1
    assert "shows no gain over python-fp32" in words.baseline(result)


@pytest.mark.parametrize(("native_rate", "brief", "windows"), [(5, True, 1), (20, True, 2), (10, False, 4)])
def test_a_brief_search_times_a_slow_loser_once(monkeypatch, native_rate, brief, windows):
    rates = {"onnx-fp32": lambda *_: 5 * native_rate, "python-fp32": lambda *_: native_rate}
    run, _, trial = Simulation(monkeypatch, rates, 1, ServerInfo("embedded", "", 1)).search(8, brief=brief)
    (native,) = [timed for timed in run.trials.configs if timed.candidate.name == "python-fp32"]
    assert (len(native.windows), len(trial.windows) >= 2) == (windows, True)
