"""Build seeded estimators, and judge the served model by the original, on rows that the builder never saw."""

from pathlib import Path

import generated_estimators as generated
import pytest
from helpers import UNTIMED, build_cli, seeds, serve

import repo_builder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", seeds(150, quick=[1], builds=[2]))
def test_generated_estimator(seed, record_property):
    case = generated.case(seed)
    words = [*generated.save(case, seed), "--name=m", *UNTIMED]
    print(case.model, case.kinds, words)
    # Any candidate that passes could be the fastest. So every third seed is held to Python, and the others get it
    # only if no graph passes.
    run = build_cli(*words, "--only=python-fp32" if seed % 3 == 0 else "--only=onnx-fp32")
    if run.code == 1 and seed % 3:
        record_property("no graph", run.candidates.get("onnx-fp32", {}).get("reason"))
        run = build_cli(*words, "--only=python-fp32")
    if run.code in (1, 2):
        assert not Path("model_repository/m").exists()
        pytest.xfail(f"refused: {run.json['error']}")
    assert run.code == 0, run.stderr
    record_property("promoted", run.json["promoted"])

    pairs = list(case.answered())
    assert len(pairs) > 1
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        for rows, want in pairs:
            generated.assert_right(served(rows), want)
