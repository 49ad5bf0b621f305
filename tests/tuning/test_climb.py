"""The search on a GPU, against simulated throughput curves."""

import itertools
from dataclasses import replace

import pytest
from simulation import GPU, Simulation

from repo_builder.domain import ServingConfig
from repo_builder.tuning import space

pytestmark = pytest.mark.unit
PLAIN = ServingConfig(8, 1, 4)
BEST = [1, 2, 3, 4, 8, 12, 16, 24, 32, 48, 64, 100, 128, 200, 256, 384, 512]
#: A sweep as Model Analyzer's: each batch size and number of instances, at each concurrency.
SWEEP = list(itertools.product([2**n for n in range(11)], (1, 2, 4), [2**n for n in range(12)]))
# Each gives the rate at batch `b`, for a model whose best is at `best`.
CURVES = {
    "levels off": lambda b, best: b / (b + best / 30) if b < best else 30 / 31,
    "rises in a line, then is flat": lambda b, best: min(b, best) / best,
    "peaks": lambda b, best: 2 / ((b / best) ** 0.7 + (best / b) ** 0.7),
    "falls off a cliff": lambda b, best: (b / best) ** 0.5 if b <= best else 0.5,
}


def gpu(curve, best, *, rate=4000, overlap=0.0, memory=None, graphs=1.0):
    """Clients fall into one group for each instance and one that waits. `overlap` is a second instance's gain."""

    def throughput(config, clients):
        if memory and config.max_batch_size * config.instances > memory:
            return None
        batch = max(1, min(config.batch, clients / (config.instances + 1)))
        gain = 1 + overlap * (min(config.instances, clients) > 1)
        return rate * CURVES[curve](batch, best) * gain * (graphs if config.cuda_graphs else 1)

    return throughput


def best_of(throughput, points, bound_ms=1e9):
    configs = [(replace(space.merging_up_to(PLAIN, b, PLAIN), instances=n), clients) for b, n, clients in points]
    rates = [(throughput(config, clients), clients) for config, clients in configs]
    return max(rate for rate, clients in rates if rate and 1e3 * clients / rate <= bound_ms)


def assert_near_the_best(lab, best, bound_ms=None):
    _, name, trial = lab.search(max_latency_ms=bound_ms)
    exact = [(best, n, clients) for n in (1, 2) for clients in range(1, 4 * best + 1)]
    target = max(best_of(rates, [*SWEEP, *exact], bound_ms or 1e9) for rates in lab.rates.values())
    assert lab.rates[name](trial.config, trial.clients) >= 0.95 * target, (trial.config, trial.clients)
    assert len(lab.tried) <= len(SWEEP) / 5
    assert trial.config.max_batch_size >= 8
    return name, trial


@pytest.mark.parametrize("best", BEST)
@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("overlap", [0, 0.25])
def test_it_ends_within_5_percent_of_the_best_in_a_fifth_of_a_sweep(monkeypatch, curve, best, overlap):
    assert_near_the_best(Simulation(monkeypatch, {"only": gpu(curve, best, overlap=overlap)}), best)


@pytest.mark.parametrize("best", BEST)
@pytest.mark.parametrize("curve", CURVES)
def test_it_does_so_with_noise_of_1_percent(monkeypatch, curve, best):
    assert_near_the_best(Simulation(monkeypatch, {"only": gpu(curve, best)}, noise=0.01, seed=best), best)


@pytest.mark.parametrize("memory", [12, 40, 100, 300, 700])
def test_it_finds_the_edge_of_the_memory(monkeypatch, memory):
    assert_near_the_best(Simulation(monkeypatch, {"only": gpu("peaks", 1024, memory=memory)}), memory)


@pytest.mark.parametrize("bound_ms", [20, 35, 60, 100, 200])
def test_it_takes_the_most_load_that_meets_a_latency_bound(monkeypatch, bound_ms):
    _, trial = assert_near_the_best(Simulation(monkeypatch, {"only": gpu("peaks", 512)}), 512, bound_ms)
    assert trial.p99_ms <= bound_ms


def test_a_candidate_that_leads_only_at_large_batches_wins(monkeypatch):
    rates = {"early": gpu("peaks", 64), "late": gpu("peaks", 512, rate=9000)}
    assert rates["early"](PLAIN, 16) > 1.5 * rates["late"](PLAIN, 16)
    assert assert_near_the_best(Simulation(monkeypatch, rates), 512)[0] == "late"


@pytest.mark.parametrize(
    ("name", "gain", "used"), [("tensorrt-a", 1.3, True), ("tensorrt-a", 1, False), ("a", 2, False)]
)
def test_cuda_graphs_are_kept_where_the_backend_has_them_and_they_pay(monkeypatch, name, gain, used):
    assert Simulation(monkeypatch, {name: gpu("peaks", 32, graphs=gain)}).search()[2].config.cuda_graphs == used


def test_the_load_grows_with_the_gpus_and_the_batch_stays_within_what_was_proved(monkeypatch):
    trial = Simulation(monkeypatch, {"only": gpu("peaks", 512)}, info=replace(GPU, gpus=4)).search(48)[2]
    assert (trial.config.max_batch_size, trial.clients) == (48, 2 * 48 * 4)


def test_a_model_that_cannot_be_batched_tries_more_instances(monkeypatch):
    trial = Simulation(monkeypatch, {"only": gpu("peaks", 1, overlap=0.5)}).search(0)[2]
    assert (trial.config.max_batch_size, trial.config.preferred_batch, trial.config.instances > 1) == (0, None, True)
