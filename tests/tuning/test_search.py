"""How the search spends its time on a CPU."""

import pytest
from simulation import Simulation

from repo_builder.domain import ServerInfo, ServingConfig
from repo_builder.options import DEFAULT_BUDGET

pytestmark = pytest.mark.unit


def two_cores(monkeypatch, rates, load_seconds):
    """A second instance gains 40%, and batching settings change nothing."""
    curves = {name: lambda c, _, rate=rate: rate * (1.4 if c.instances == 2 else 1) for name, rate in rates.items()}
    return Simulation(monkeypatch, curves, load_seconds, ServerInfo("embedded", "", 2))


@pytest.mark.parametrize(("rate", "load_seconds"), [(5000, 0.3), (300, 1), (50, 3), (15, 5)])
def test_by_default_a_model_of_any_speed_gets_its_second_instance(monkeypatch, rate, load_seconds):
    lab = two_cores(monkeypatch, {"slow": rate / 3, "fast": rate, "near": rate / 1.2, "slower": rate / 4}, load_seconds)
    run, winner, trial = lab.search(32)
    assert (winner, trial.config, run.cut_short) == ("fast", ServingConfig(8, 2, 1), False)
    assert len(trial.windows) >= 2
    assert lab.now <= DEFAULT_BUDGET[1]
    assert [len(timed.windows) for timed in run.trials.configs if timed.candidate.name.startswith("slow")] == [1, 1]


@pytest.mark.parametrize("seconds", range(30, 100, 7))
def test_a_stated_budget_is_kept_and_goes_first_to_the_second_instance(monkeypatch, seconds):
    lab = two_cores(monkeypatch, {"fast": 15, "near": 14}, 5)
    assert lab.search(32, time_budget=seconds)[2].config.instances == 2
    assert lab.now <= seconds


def test_with_no_time_to_spare_each_candidate_is_timed_once_and_the_search_says_so(monkeypatch):
    run, winner, _ = two_cores(monkeypatch, {"slow": 5, "fast": 15}, 5).search(32, time_budget=1)
    assert (winner, [len(timed.windows) for timed in run.trials.configs], run.cut_short) == ("fast", [1, 1], True)


def test_on_64_cores_a_candidate_that_only_instances_speed_up_is_not_screened_out(monkeypatch):
    def amdahl(rate, serial):
        return lambda config, _: rate * config.instances / (serial + (1 - serial) / config.threads)

    rates = {"threads": amdahl(100, 0.05), "instances": amdahl(300, 0.8)}
    assert rates["threads"](ServingConfig(8, 1, 64), 16) > 4 * rates["instances"](ServingConfig(8, 1, 64), 16)
    _, winner, trial = Simulation(monkeypatch, rates, 1, ServerInfo("container", "", 64)).search(16)
    assert (winner, trial.config.instances) == ("instances", 16)


def test_a_second_instance_that_leads_only_with_a_queue_delay_gets_one(monkeypatch):
    def batch(_, config):
        return 5 if config.instances == 2 and not config.queue_delay_us else 8

    rates = {"m": lambda config, _: 100 if config.instances == 1 else 120 if config.queue_delay_us else 95}
    lab = Simulation(monkeypatch, rates, 1, ServerInfo("embedded", "", 2), batch=batch)
    config = lab.search(32)[2].config
    assert (config.instances, config.max_batch_size, bool(config.queue_delay_us)) == (2, 8, True)
    assert not any(c.instances == 2 and c.max_batch_size > 8 for _, c, _ in lab.tried)  # no client is left out


@pytest.mark.parametrize(("load_seconds", "budget", "configs"), [(1, None, 2), (5, None, 1), (5, 90, 2)])
def test_the_baseline_is_tuned_if_that_is_quick_or_a_budget_is_stated(monkeypatch, load_seconds, budget, configs):
    run, _, _ = two_cores(monkeypatch, {"fast": 300, "python-fp32": 80}, load_seconds).search(32, time_budget=budget)
    assert sum(timed.candidate.backend == "python" for timed in run.trials.configs) == configs


@pytest.mark.parametrize("load_seconds", [0.5, 2, 4])
@pytest.mark.parametrize("first_rate", [160, 205])
def test_the_one_candidate_that_merges_gets_a_second_instance_though_it_began_behind(
    monkeypatch, first_rate, load_seconds
):
    rates = dict.fromkeys(("plain", "legacy", "fused", "unoptimised"), lambda c, _: 250 if c.instances == 2 else 210)
    rates["ragged"] = lambda c, _: 400 if c.instances == 2 else first_rate
    server = ServerInfo("embedded", "", 2)
    lab = Simulation(monkeypatch, rates, load_seconds, server, batch=lambda name, _: 7 if name == "ragged" else 1)
    _, winner, trial = lab.search(32)
    assert (winner, trial.config.instances) == ("ragged", 2)


def test_a_tied_backend_gets_its_second_instance_before_the_leader_tries_batching(monkeypatch):
    rates = {
        "python-fp32": lambda config, _: 300 if config.instances == 2 else 232,
        "split-fp32": lambda config, _: 400 if config.instances == 2 else 221,
    }
    lab = Simulation(monkeypatch, rates, 3, ServerInfo("embedded", "", 2))
    lab.load_seconds["split-fp32"] = 6
    _, winner, trial = lab.search(32)
    assert (winner, trial.config.instances) == ("split-fp32", 2)


@pytest.mark.parametrize(("step_seconds", "brief", "instances"), [(0.05, True, 1), (1, True, 2), (0.05, False, 2)])
def test_a_brief_search_tries_no_second_instance_of_a_writer_that_waits_for_its_weights(
    monkeypatch, step_seconds, brief, instances
):
    lab = two_cores(monkeypatch, {"writer": 200}, 1)
    lab.between_tokens = (step_seconds,)
    monkeypatch.setattr("repo_builder.system.files.size_of", lambda _: 500 << 20)
    assert lab.search(0, brief=brief)[2].config.instances == instances
