"""Send a served model what production would, and compare its answers with the native model's."""

import copy
import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from helpers import ROOT, import_file, serve

import repo_builder

CASES = sorted(path.stem for path in (ROOT / "tests/cases").glob("*.py"))
NO_GRAPH = {"numpy_two_inputs", "caught_raise", "image_list", "optional_input"}


def call(model, sample):
    sample = copy.deepcopy(sample)
    with torch.no_grad():
        return (
            model(**sample)
            if isinstance(sample, Mapping)
            else model(*sample)
            if isinstance(sample, tuple)
            else model(sample)
        )


def assert_same(got, want, tolerance):
    if dataclasses.is_dataclass(want):
        want = vars(want)
    if isinstance(want, Mapping):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, list | tuple):
        assert isinstance(got, list) == isinstance(want, list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    elif want is None:
        assert got is None
    else:
        assert type(got) is type(want)
        got, want = np.asarray(got), np.asarray(want.float() if getattr(want, "dtype", 0) is torch.bfloat16 else want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def assert_served_rightly(path, holdout, tolerance, *repository, **options):
    native = import_file(path).get_model()
    if isinstance(native, torch.nn.Module):
        native.eval()
    with (
        serve(*repository, **options) as server,
        repo_builder.connect(server.grpc_url, path.stem) as served,
        ThreadPoolExecutor(8) as pool,
    ):
        for sample, answer in zip(holdout * 8, pool.map(lambda sample: call(served, sample), holdout * 8), strict=True):
            assert_same(answer, call(native, sample), tolerance)
