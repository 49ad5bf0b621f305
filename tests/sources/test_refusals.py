"""What the native model refuses, each export refuses too, though no probe trips the condition."""

import textwrap

import forked
import numpy as np
import pytest
from helpers import write

from repo_builder.backends import BACKENDS

pytestmark = pytest.mark.xdist_group("refusals")
MODEL = """
import math, torch
from torch import _assert, nn
from torch.nn import functional as F

def checked(x):
    assert not bool(((x - 71.3).abs() < 1e-3).any()), "not that"
    return x

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.words = nn.Linear(4, 4), nn.Embedding(20, 4)
        self.register_buffer("table", torch.arange(20.0))
        {layers}

    def forward(self, x):
{body}

def get_model():
    torch.manual_seed(0)
    return Model()

def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    return [{sample} for rows, steps in ((2, 5), (3, 7), (2, 6))]
"""
FLOATS = "torch.randn(rows, steps, 4, generator=rng)"
IDS = "torch.randint(1, 20, (rows, steps), generator=rng)"
TRACED = ("onnx-fp32", "onnx-legacy-fp32", "torchscript-trace-fp32")
SCRIPTED = ("onnx-script-fp32", "torchscript-fp32")
FEW_PROBES = "scale,negate,mixed"


@pytest.fixture(scope="module")
def converted():
    numbers = iter(range(1000))

    def converted(body, only=TRACED, sample=FLOATS, layers="", skip_probes=FEW_PROBES, **options):
        text = MODEL.format(body=textwrap.indent(textwrap.dedent(body), " " * 8), sample=sample, layers=layers)
        path = write(f"m{next(numbers)}.py", text)
        _, candidates = convert(path, backends="onnx,torchscript", only=only, skip_probes=skip_probes, **options)
        return {name: candidates[name] for name in only}

    with forked.converter() as convert:
        yield converted


def runners(candidates):
    assert {name: candidate.reason for name, candidate in candidates.items()} == dict.fromkeys(candidates)
    return [BACKENDS[one.backend].in_process.load(one.artifact, 1)[0] for one in candidates.values()]


def holding(*values, steps=5):
    x = np.full((2, steps, 4), 0.5, np.float32)
    x.flat[: len(values)] = values
    return {"x": x}


def assert_refused(run, inputs, words):
    with pytest.raises(Exception, match=f"refused: .*{words}"):
        run(inputs)


def near(value):
    """A test that no probe passes."""
    return f"((x - {value}).abs() < 1e-3).any()"


def test_conditions_of_every_spelling_are_carried(converted):
    body = f"""
        assert not {near(11.1)}, "no eleven"
        if {near(12.2)} and not {near(13.3)}:
            raise ValueError("twelve needs thirteen")
        assert (x - 14.4).abs().min().item() > 1e-3 or math.isnan(float(x.sum()))
        _assert(~{near(15.5)}, "aliased")
        torch._check_tensor_all((x - 16.6).abs() > 1e-3)
        torch._assert_async(~{near(17.7)})
        assert 1 <= x.shape[1] < 5000 and x.shape[1] not in (777, 999)
        assert x.shape[2] == 4 and x.dim() == 3
        return self.head(x)
    """
    for run in runners(converted(body)):
        assert_refused(run, holding(11.1), "no eleven")
        assert_refused(run, holding(12.2), "twelve needs thirteen")
        run(holding(12.2, 13.3))
        for value in (14.4, 15.5, 16.6, 17.7):
            assert_refused(run, holding(value), r"check at m\d+.py")
        for steps in (777, 5000):
            assert_refused(run, holding(steps=steps), "")
        run(holding(steps=4999))


@pytest.mark.builds
def test_a_distribution_keeps_its_validation(converted):
    body = "return torch.distributions.Normal(self.head(x), ((x - 71.3).abs() - 1e-3).clamp(0, 1)).log_prob(x)"
    for run in runners(converted(body)):
        assert_refused(run, holding(71.3), "distribution.py")


@pytest.mark.builds
def test_a_check_of_a_python_number_is_carried_by_the_exporter_that_follows_it(converted):
    candidates = converted("torch._check((x - 71.3).abs().min().item() > 1e-3)\nreturn self.head(x)")
    assert "froze a decision" in candidates.pop("onnx-legacy-fp32").reason
    (run,) = runners({"onnx-fp32": candidates["onnx-fp32"]})
    assert_refused(run, holding(71.3), "check at")


@pytest.mark.builds
def test_scripting_keeps_a_raise_within_a_branch_and_a_loop(converted):
    body = f"""
        assert not bool({near(11.1)}), "no eleven"
        for _ in range(x.size(1)):
            if bool(x.sum() > 0):
                if bool({near(12.2)}):
                    raise ValueError("no twelve")
                x = x + 1
        return self.head(x)
    """
    for run in runners(converted(body, SCRIPTED)):
        for value, words in ((11.1, "no eleven"), (12.2, "no twelve"), (10.2, "no twelve")):
            with pytest.raises(Exception, match=words):
                run(holding(value))
        run(holding(12.2, -1000))


@pytest.mark.parametrize(
    "body",
    [
        "assert 71.25 not in x.flatten().tolist()\nreturn self.head(x)",
        pytest.param(
            f"if x.shape[1] > 40:\n    assert not {near(71.3)}\n    x = x * 1\nreturn self.head(x)",
            marks=pytest.mark.builds,
        ),
    ],
)
def test_a_condition_that_cannot_be_carried_fails_the_candidate(converted, body):
    for candidate in converted(body, TRACED[1:]).values():
        assert "it cannot keep the condition at m" in candidate.reason


@pytest.mark.slow
def test_an_assert_on_a_number_that_was_taken_out_earlier_is_not_assumed(converted):
    body = "low = (x - 71.3).abs().min().item()\nassert low > 1e-3\nreturn self.head(x)"
    assert "it cannot keep the condition at m" in converted(body, TRACED[:1])["onnx-fp32"].reason


@pytest.mark.slow
def test_a_raise_in_a_scripted_function_is_not_lost_by_a_trace(converted):
    candidates = converted(
        "return self.head(self.check(x))", TRACED[1:], layers="self.check = torch.jit.script(checked)"
    )
    assert "it cannot keep the condition at m" in candidates.pop("onnx-legacy-fp32").reason
    (run,) = runners(candidates)
    with pytest.raises(Exception, match="not that"):
        run(holding(71.3))


@pytest.mark.builds
def test_sizes_that_must_agree_are_checked_where_they_would_broadcast(converted):
    body = "x, weights = x['a'], x['b']\nif weights.shape != x.shape[:2]:\n    raise ValueError('unlike')\n"
    sample = f"dict(x=dict(a={FLOATS}, b=torch.rand(rows, steps, generator=rng)))"
    candidates = converted(body + "return self.head(x) * weights[..., None]", TRACED[1:], sample)
    for candidate, run in zip(candidates.values(), runners(candidates), strict=True):
        names = [spec.name for spec in candidate.artifact.inputs]
        arrays = np.ones((1, 9, 4), np.float32), np.ones((1, 1), np.float32)
        assert_refused(run, dict(zip(names, arrays, strict=True)), "unlike")


@pytest.mark.slow
def test_one_refused_size_is_not_taken_for_a_limit(converted):
    body = "if x.shape[1] != 777:\n    return self.head(x)\nraise ValueError('not that size')"
    assert "answers what the native model refuses" in converted(body, TRACED[1:2])["onnx-legacy-fp32"].reason


@pytest.mark.slow
def test_nan_that_one_column_alone_would_hide_is_refused(converted):
    body = "return x[:, :17].sum(1) + x[:, 17:19].amax(1) + x[:, 19:].sum(1)"
    (run,) = runners(converted(body, TRACED[1:2], "torch.randn(rows, 40, generator=rng)"))
    assert_refused(run, {"x": np.where(np.arange(40) == 18, np.nan, 1).astype(np.float32)[None]}, "x holds NaN")


@pytest.mark.builds
def test_operators_refuse_what_torchs_do_and_no_more(converted):
    body = """
        words = self.words(x % 20 - 20 * ((x == 7).sum(1, keepdim=True) == 30)).sum((1, 2))
        classes = F.one_hot(x % 3 + ((x == 8).sum(1, keepdim=True) == 30), 3).sum((1, 2))
        return words + classes + self.table[x % 40 - 20].sum(1) + x[:, 0] % 9 // (30 - (x == 9).sum(1))
    """
    for run in runners(converted(body, TRACED[:2], IDS)):
        for value, words in ((7, "negative index"), (8, "out of range"), (9, "divides")):
            assert_refused(run, {"x": np.full((1, 30), value)}, words)
        run({"x": np.full((1, 30), -1)})


def test_nan_is_refused_only_by_a_graph_that_would_hide_it(converted):
    only = ("onnx-legacy-fp32", "torchscript-trace-fp32")
    graph, trace = runners(converted("return F.max_pool1d(self.head(x), 2).argmax(2), x.amax(1)", only))
    assert_refused(graph, holding(1, np.nan), "x holds NaN")
    assert np.isnan(trace(holding(1, np.nan))["output__1"]).any()

    candidates = converted("assert x.shape[2] == 4\nreturn self.head(x)", only[:1])
    (passing,) = runners(candidates)
    assert np.isnan(passing(holding(np.nan))["output__0"]).any()
    assert b"refused" not in (candidates[only[0]].artifact.folder / "model.onnx").read_bytes()


@pytest.mark.builds
def test_a_stock_transformer_layer_keeps_its_graph_and_refuses_an_empty_tensor(converted):
    layers = "self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)"
    for run in runners(converted("return self.layer(x)", TRACED[:1], layers=layers)):
        assert_refused(run, holding(steps=0), "axis 1 of x is empty")


@pytest.mark.builds
def test_a_request_with_no_rows_does_not_abort_a_recurrent_graph(converted):
    layers = "self.gru = nn.GRU(4, 4, batch_first=True)"
    for run in runners(converted("return self.gru(x - x.mean(0))[0]", TRACED[1:2], layers=layers)):
        assert_refused(run, {"x": np.zeros((0, 5, 4), np.float32)}, "axis 0 of x is empty")


@pytest.mark.slow
def test_an_aotinductor_package_checks_its_inputs():
    model = """
        import torch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.words = torch.nn.Embedding(20, 4)

            def forward(self, ids, x):
                assert not ((x - 71.3).abs() < 1e-3).any(), "not that"
                return torch.stack([self.words(ids).sum(2), x, ids // (ids + 1 - 8 * (x > 3e7))]).sum(0)

        def get_model():
            return Model()

        def get_dataloader():
            return [(torch.randint(20, shape), torch.rand(shape)) for shape in ((2, 5), (3, 7))]
    """
    with forked.converter() as convert:
        _, candidates = convert(write("m.py", model), backends="torch_aoti", only="aoti-fp32")
    (run,) = runners(candidates)
    ids, x = np.full((2, 300), 7), np.ones((2, 300), np.float32)
    bad = [(ids + 13, x), (ids - 8, x), (ids, x * 71.3), (ids, x * 4e7), (ids, x[:, :9]), (ids[:, :0], x[:, :0])]
    for bad_ids, bad_x in bad:
        with pytest.raises(RuntimeError):
            run({"ids": bad_ids, "x": bad_x})
    assert run({"ids": ids, "x": x})["output__0"].shape == (2, 300)
