"""Build seeded Hugging Face models, and judge what is served by the untouched original, on inputs that are new."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import build_cli, import_file, seeds, serve

import repo_builder
from repo_builder.triton.client import RequestError

# All of them would take minutes for each model. Python is the fallback of each, as in any build.
CANDIDATES = ["onnx-legacy-fp32"] * 10 + ["onnx-fp32", "torchscript-trace-fp32", "python-fp32"]
QUICK = "--name=m", "--warmup-runs=0", "--timed-runs=1", "--batch-sizes=1,2,4", "--batch-limit=4"


def assert_alike(got, want):
    if isinstance(want, dict):
        assert list(got) == list(want)
        for key in want:
            assert_alike(got[key], want[key])
    elif isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_alike(*pair)
    elif isinstance(want, (float, np.floating)):
        assert got == pytest.approx(want, abs=2e-4, rel=2e-4)
    else:
        assert got == want


def assert_ranked_alike(got, rankings):
    for row, ranking in enumerate(rankings):
        ranking = ranking if isinstance(ranking, list) else [ranking]
        labels, scores = [got["label"][row]], [got["score"][row]]
        if len(ranking) > 1:
            assert (labels[0], scores[0]) == (got["labels"][row][0], got["scores"][row][0])
            labels, scores = got["labels"][row], got["scores"][row]
        assert_alike(list(scores), [entry["score"] for entry in ranking])
        native = {entry["label"]: entry["score"] for entry in ranking}
        assert sorted(labels) == sorted(native)
        assert_alike(list(scores), [native[label] for label in labels])  # labels that tie may change places


def assert_right(got, want):
    if isinstance(want, np.ndarray):
        (array,) = got.values()
        assert array.shape == want.shape
        np.testing.assert_allclose(array, want, rtol=0, atol=3e-4 * np.abs(want[np.isfinite(want)]).max(initial=0.01))
    elif isinstance(got, dict):
        assert_ranked_alike(got, want)
    else:
        assert_alike(got, want)


def judge(seed, made, url, is_converted):
    """Each request goes alone, and then all at once. Returns how many were answered."""
    import generated_hub

    native, requests = import_file("m.py").get_model(), generated_hub.holdout(seed, made)

    def expected(request, cut):
        with contextlib.suppress(Exception):
            if is_converted or made.kind == "pipeline":
                return generated_hub.native_answer(made, native, request, cut)
            rows = [
                {name: [value] for name, value in zip(request, row, strict=True)}
                for row in zip(*request.values(), strict=True)
            ]
            return np.concatenate([generated_hub.native_answer(made, native, row, cut) for row in rows])

    def ask(request):
        with contextlib.suppress(RequestError):
            return served(**request)

    with repo_builder.connect(url, "m") as served, ThreadPoolExecutor(8) as pool:
        alone, together = list(map(ask, requests)), list(pool.map(ask, requests))
    for request, *answers in zip(requests, alone, together, strict=True):
        shown = {name: [row[:60] for row in rows] for name, rows in request.items()}
        if (want := expected(request, False)) is not None:
            assert None not in answers, f"the server refuses {shown}"
        elif made.capacity:  # where the library raises, the server does too, or else it cuts the text
            want = expected(request, True)
        for got in (answer for answer in answers if answer is not None):
            assert want is not None, f"the server answers {shown}, and the library raises"
            try:
                assert_right(got, want)
            except AssertionError as error:
                raise AssertionError(f"a wrong answer to {shown}: {error}") from None
    return sum(answer is not None for answer in alone)


@pytest.mark.parametrize("seed", seeds(150, builds=[2]))
def test_generated_hub_model(seed):
    import generated_hub

    made, words = generated_hub.model(seed)
    print(words[0].name, made.expression, made.words)
    for candidate in dict.fromkeys([CANDIDATES[seed % len(CANDIDATES)], "python-fp32"]):
        run = build_cli(*words, *QUICK, f"--only={candidate}")
        if run.code == 0:
            break
        print(candidate, "was not promoted:", run.stderr[-700:])
    if run.code:
        assert "Traceback" not in run.stderr
        pytest.xfail(f"refused: {run.json['error']}")
    causes = [note for note in run.json["notes"] if "not converted" in note]
    print("promoted", run.json["promoted"], *causes)
    # With no special tokens, the library refuses an empty text alone, and pads it beside another.
    hides_a_refusal = bool(causes) and "with text empty alone" in run.json["batching"]
    assert run.json["max_batch_size"] > 1 or hides_a_refusal, run.json["batching"]
    with serve() as server:
        assert judge(seed, made, server.grpc_url, not causes) >= 5
