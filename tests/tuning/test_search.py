"""How the search spends its time. The clock and the rates are simulated, so the machine's speed plays no part."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from repo_builder.domain import Artifact, Candidate, ServerInfo, ServingConfig
from repo_builder.options import DEFAULT_BUDGET, make_options
from repo_builder.system.cache import Cache
from repo_builder.tuning import budget, load, race, search

pytestmark = pytest.mark.unit


class Simulation:
    """A lab on which a second instance gains 40%, and batching settings change nothing."""

    info, log = ServerInfo("embedded", "", 2), Path()

    def __init__(self, monkeypatch, rates, load_seconds):
        self.now, self.rates, self.loaded = 0.0, rates, set()
        self.load_seconds = dict.fromkeys(rates, load_seconds)
        for module in (budget, search):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(load, "measure", self.measure)

    def measure(self, rate, _requests, clients, seconds, _limit):
        self.now += max(seconds, 2 * clients / rate) + clients / rate
        return load.Window(rate, [clients / rate], 1, 1, {"compute": 8 / rate})

    @contextlib.contextmanager
    def serving(self, candidate, config):
        self.now += 0 if self.is_loaded(candidate, config) else self.load_seconds[candidate.name]
        self.loaded.add((candidate.name, config))
        yield self.rates[candidate.name] * (1.4 if config.instances == 2 else 1)

    def is_loaded(self, candidate, config):
        return (candidate.name, config) in self.loaded

    def fits(self, *_):
        return True

    def prepare(self, _):
        pass

    def search(self, seconds=None):
        options, signature = make_options({"name": "m", "time_budget": seconds}), SimpleNamespace(batch_limit=32)
        run = search.Search(self, signature, [], options, ServingConfig(8, 1, 2), None, Cache(Path("cache"), None))
        run.run([Candidate(name, "onnx", "fp32", artifact=Artifact(Path(), (), ())) for name in self.rates])
        return run, race.choose(run.arms, run.spread, None)[0]


@pytest.mark.parametrize(("rate", "load_seconds"), [(5000, 0.3), (300, 1), (50, 3), (15, 5)])
def test_by_default_a_model_of_any_speed_gets_its_second_instance(monkeypatch, rate, load_seconds):
    rates = {"slow": rate / 3, "fast": rate, "near": rate / 1.2, "slower": rate / 4}
    lab = Simulation(monkeypatch, rates, load_seconds)
    run, winner = lab.search()
    assert (winner.candidate.name, winner.config, run.cut_short) == ("fast", ServingConfig(8, 2, 1), False)
    assert len(winner.windows) >= 2
    assert lab.now <= DEFAULT_BUDGET[1]
    assert [len(arm.windows) for arm in run.arms if arm.candidate.name.startswith("slow")] == [1, 1]


@pytest.mark.parametrize("seconds", range(30, 100, 7))
def test_a_stated_budget_is_kept_and_goes_first_to_the_second_instance(monkeypatch, seconds):
    lab = Simulation(monkeypatch, {"fast": 15, "near": 14}, 5)
    _, winner = lab.search(seconds)
    assert winner.config.instances == 2
    assert lab.now <= seconds


def test_with_no_time_to_spare_each_candidate_is_timed_once_and_the_search_says_so(monkeypatch):
    run, winner = Simulation(monkeypatch, {"slow": 5, "fast": 15}, 5).search(1)
    assert (winner.candidate.name, [len(arm.windows) for arm in run.arms], run.cut_short) == ("fast", [1, 1], True)
