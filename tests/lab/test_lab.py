"""What the build's server is given, and when it is started anew."""

from dataclasses import replace
from pathlib import Path

import pytest

from repo_builder import kinds
from repo_builder.accuracy.gate import gates_of
from repo_builder.domain import ServingConfig
from repo_builder.lab.lab import Lab
from repo_builder.servers.embedded import Embedded
from repo_builder.tuning import load
from repo_builder.workspace import Workspace


@pytest.fixture
def built(linear):
    result = Workspace(Path(linear.json["repository"]), "linear").last_build()
    return result, {candidate.name: candidate for candidate in result.candidates}


def test_only_what_will_be_promoted_is_loaded_with_its_warm_up(built):
    result, candidates = built
    with Lab(Embedded(), Path("lab").absolute(), result) as lab:
        with lab.serving(candidates["onnx-fp32"], ServingConfig(8)) as trial:
            assert not trial.config.model_warmup
            assert trial.statistics().inference_count >= 2  # it came as requests; the last may not be counted yet
        assert lab.make_up_warmups(candidates["onnx-fp32"], ServingConfig(8))
        with lab.serving(candidates["onnx-fp32"], ServingConfig(8), "linear") as final:
            assert final.config.model_warmup


def test_nvidias_pytorch_backend_gets_a_new_server_for_another_thread_count(built):
    result, candidates = built
    launcher, servers = Embedded(), []
    launcher.info = replace(launcher.info, kind="local")
    with Lab(launcher, Path("lab").absolute(), result) as lab:
        for name, threads in [("torchscript-fp32", 2), ("onnx-fp32", 1), ("torchscript-fp32", 1)]:
            with lab.serving(candidates[name], ServingConfig(8, 1, threads)):
                servers.append(lab.server)
    assert servers[0] is servers[1] is not servers[2]


def test_several_processes_share_a_load_and_a_preferred_batch_caps_the_merging(built):
    result, candidates = built
    with (
        Lab(Embedded(), Path("lab").absolute(), result) as lab,
        lab.serving(candidates["onnx-fp32"], ServingConfig(8, preferred_batch=2)) as model,
        load.Generators(8, 60) as generators,
    ):
        assert [len(generators.needed_for(clients)) for clients in (16, 65, 1000)] == [0, 2, 2]
        window = load.measure(model, kinds.workload(gates_of(result)[1]), 65, 0.2, 30, generators.needed_for(65))
    assert window.rows >= len(window.latencies) >= 65
    assert 1.5 < window.rows / window.executions <= 2
