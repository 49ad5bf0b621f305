"""The rate that a window's latencies stand for."""

from types import SimpleNamespace

import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.grpc.service_pb2 import ModelStatistics

from repo_builder.tuning import load

pytestmark = pytest.mark.unit


def rate_of(monkeypatch, cycles):
    monkeypatch.setattr(load, "_drive", lambda *_: [load._Timings(cycles, [])])
    client = SimpleNamespace(address="", timeout=1)
    model = SimpleNamespace(config=ModelConfig(), client=client, keeps_state=False, statistics=ModelStatistics)
    return load.measure(model, [], len(cycles), 0.4, 30).throughput


def test_the_first_answers_are_not_timed(monkeypatch):
    assert rate_of(monkeypatch, [[3.0, 0.5, 0.5]] * 16) == pytest.approx(32)


def test_one_client_that_had_a_batch_to_itself_does_not_feign_a_gain(monkeypatch):
    """As ResNet-50 answered on two cores. Each client's own rate adds up to 50."""
    assert 32 < rate_of(monkeypatch, [[0.5, 0.05], *[[0.5, 0.5]] * 15]) < 34
