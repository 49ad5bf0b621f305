"""Build seeded models, and judge what passed on inputs that the builder never saw."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
from helpers import UNTIMED, build_cli, import_file, seeds, serve, write

import repo_builder
from repo_builder.backends import BACKENDS
from repo_builder.workspace import Workspace


def answered(model, requests):
    """Those that the native model takes and has a finite answer to, each with that answer."""
    for request in requests:
        with contextlib.suppress(RuntimeError, IndexError), torch.no_grad():
            if (answer := model(request.clone())).isfinite().all():
                yield request.numpy(), answer.numpy()


def assert_right(who, got, request, want):
    where = f"{who} on {request.shape}, with values up to {np.abs(request).max(initial=0):g}"
    assert got.shape == want.shape, where
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-3 * np.abs(want).max(initial=0.01), err_msg=where)


@pytest.mark.parametrize("seed", seeds(203, builds=[1]))
def test_generated_model(seed):
    text, blocks = generated.model(seed)
    print(text)
    run = build_cli(write(f"m{seed}.py", text), *UNTIMED)
    if any(block.is_state for block in blocks):
        assert run.code == 1
        assert "keeps state between calls" in run.json["error"]
        return
    assert run.code == 0, run.stderr
    print(
        run.json["promoted"], run.json["batching"], *(f"\n{name}: {c['reason']}" for name, c in run.candidates.items())
    )
    native, limit = import_file(run.model).get_model(), run.json["max_batch_size"]
    groups = [list(answered(native, group)) for group in generated.holdout(seed, blocks)]
    pairs = [pair for group in groups for pair in group if len(pair[0]) <= (limit or 100)]
    assert pairs

    for group in groups if limit else ():  # the server merges only by chance, so this is what it would answer if it did
        small = [pair for pair in group if len(pair[0]) <= 2]
        for (one, _), (other, want) in zip(small, small[1:] + small[:1], strict=True):
            for _, both in answered(native, [torch.tensor(np.concatenate([one, other]))]):
                assert_right("a merged request", both[len(one) :], other, want)

    # Any candidate that passed could have been the fastest.
    for candidate in Workspace(Path("model_repository"), run.model.stem).last_build().candidates:
        if candidate.passing and (load := BACKENDS[candidate.backend].in_process.load):
            compiled, _ = load(candidate.artifact, 1)
            for request, want in pairs:
                assert_right(candidate.name, compiled({"x": request})["output__0"], request, want)

    with (
        serve() as server,
        repo_builder.connect(server.grpc_url, run.model.stem) as served,
        ThreadPoolExecutor(8) as pool,
    ):
        for (request, want), got in zip(pairs, pool.map(served, [request for request, _ in pairs]), strict=True):
            assert_right(run.json["promoted"], got, request, want)
