"""What inspection reads from a torch model's code and operators: its decisions, its rows and its state."""

import re
import textwrap
from operator import attrgetter
from pathlib import Path

import pytest
from helpers import write

from repo_builder import BuildError
from repo_builder.inspection.loading import loading
from repo_builder.inspection.services import chain
from repo_builder.options import make_options
from repo_builder.worker.parent import Worker

pytestmark = pytest.mark.xdist_group("torch_code")
MODEL = """
import contextlib, os, torch
from torch import equal, nn

class Model(nn.Module):
    total = 0

    def __init__(self):
        super().__init__()
        self.head, self.conv = nn.Linear(4, 4), nn.Conv1d(4, 4, 3, stride=4, padding=1)
        self.register_buffer("codes", torch.tensor([-999.0, 4242.0]))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))
        self.calls, self.log, self.cache, self.centre = 0, [], {{}}, None
        self.lazy = nn.LazyLinear(4) if {lazy} else None

    def forward(self, x):
{body}

def get_model(): return Model()
def get_dataloader(): return [torch.randn(rows, steps, 4) for rows, steps in ((2, 5), (3, 7), (2, 6))]
"""


@pytest.fixture(scope="module")
def inspected():
    """One worker for all, since importing torch takes longer than an inspection."""
    numbers = iter(range(1000))

    def inspect(body, **options):
        text = MODEL.format(body=textwrap.indent(body, " " * 8), lazy="lazy" in body)
        path, settings = write(f"m{next(numbers)}.py", text), make_options({"name": "m", **options})
        loaded = worker.hold(loading.load, path, settings)
        found = worker.hold(chain.inspect_all, loaded.there, settings, Path("build").absolute())
        return worker.call(attrgetter("reference", "network.decisions"), found.there)

    with Worker(120) as worker:
        yield inspect


def lengths(reference):
    return {case.shapes[0][1] for case in reference.cases}


@pytest.mark.parametrize(
    ("condition", "woken"),
    [
        ("x.shape[1] > 3000", lambda n: n == 3001),
        ("x.size(1) % 97 == 96", lambda n: n % 97 == 96),
        ("x.shape[1] == 20011", lambda n: n == 20011),
        ("self.conv(x.transpose(1, 2)).shape[2] == 250", lambda n: 997 <= n <= 1000),
        ("x.shape[1] > 100 and x.shape[1] % 211 == 0", lambda n: n and n % 211 == 0),
    ],
)
def test_each_side_of_a_condition_on_sizes_becomes_a_case(inspected, condition, woken):
    reference, decisions = inspected(f"return -x if {condition} else x")
    assert any(map(woken, lengths(reference)))
    assert not decisions.unsettled


@pytest.mark.parametrize(
    "loop",
    [
        "while x.shape[1] > 256:\n    x = x[:, ::2]\nreturn x",
        "return torch.cat([x[:, s : s + 32].cumsum(1) for s in range(0, x.shape[1], 32)], 1)",
    ],
)
def test_a_loop_is_not_followed_without_end(inspected, loop):
    reference, decisions = inspected(loop)
    assert 256 < max(lengths(reference)) < 20_000
    assert decisions.unsettled


def test_a_window_is_probed_from_beyond_it(inspected):
    assert 474 in lengths(inspected("return x[:, -473:]")[0])


@pytest.mark.parametrize(
    ("body", "options", "unsettled"),
    [
        ("return x * 2 if len(x[0]) > 500 else x", {}, [True]),
        ("return x * 2 if len(x[0]) > 500 else x", {"shape": "x:1:6:40"}, [False]),
        ("return x * 2 if x.shape[1] > 30_000_000 else x", {}, [True]),  # too large to try
        ("return x * 2 if x.shape[1] in {77, 99} else x", {}, [True]),
        ("return torch.cat(x.split(64, 1), 1)", {}, [True]),
        ("return x.reshape(len(x), -1, 4)[:, : x.shape[1] - 1]", {}, []),  # rows are bounded, and a slice is traced
    ],
)
def test_a_decision_with_sides_that_cannot_all_be_tried_is_unsettled(inspected, body, options, unsettled):
    assert list(inspected(body, **options)[1].unsettled.values()) == unsettled


CAUGHT = "try:\n    assert x.max() < 1e9\nexcept AssertionError:\n    x = x * 0\nreturn x"


@pytest.mark.parametrize(
    ("body", "exporter_meets_it"),
    [
        (CAUGHT, [False]),
        ("if x.shape[1] > 90 and x.sum() == 77:\n    x = x * 0\nreturn x", [False]),
        ("return x * 0 if x.data.max() > 1e9 else x", [True]),
        ("return x * 0 if equal(x, x * 2) else x", [True]),
        ("assert x.max() < 1e9\nreturn x", []),
        ("try:\n    assert x.max() < 1e9\nexcept AssertionError:\n    raise ValueError('big')\nreturn x", []),
    ],
)
def test_decisions_on_values_are_found_on_every_path(inspected, body, exporter_meets_it):
    assert list(inspected(body)[1].on_values.values()) == exporter_meets_it


def test_an_operator_whose_error_is_caught_is_a_decision(inspected):
    body = "with contextlib.suppress(RuntimeError):\n    x = x + torch.linalg.inv(x[:, :4]).sum(1, True) * 0\nreturn x"
    assert "catches what its operators may raise" in inspected(body)[1].caught


NARROW = "((x - 71.3).abs() < 1e-3)"  # no probe lands there


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (f"return torch.where({NARROW}, x.mean(0), x)", "flows into another's answer, at m"),
        (f"return x + {NARROW}.sum()", "flows into"),
        (f"return self.head(x + {NARROW}.float().cumsum(0))", "flows into"),
        (f"y = x.clone()\ny[1:] += {NARROW}[:-1]\nreturn y", "flows into"),
        (f"return x + self.codes[{NARROW}.any().long()]", "one row can change"),
        (f"return x / 2 if {NARROW}.any() else x", "one row can change the path"),
        ("x = x.clone()\nodd = torch.isin(x, self.codes)\nx[odd] = x.mean(0).expand_as(x)[odd]\nreturn x", "4242|999"),
    ],
)
def test_rows_that_reach_each_other_are_not_batched(inspected, body, why):
    signature = inspected(body)[0].signature
    assert not signature.batched
    assert re.search(why, signature.batching)


@pytest.mark.parametrize(
    "body",
    [
        "return torch.stack([self.head(row).softmax(0) for row in x])",
        "keep, y = x[:, 0, 0] > 0, x.clone()\nif keep.any():\n    y[keep] = self.head(x[keep])\nreturn y",
        "top, order = x.sum((1, 2)).sort()\nreturn (self.head(x[order]) * top[:, None, None])[order.argsort()]",
        "return self.head(x.transpose(0, 1).reshape(-1, 4)).reshape(x.shape[1], -1, 4).transpose(0, 1)",
        "self.calls += 1\nself.steps += 1\nself.log.append(1)\nreturn x",
        "n = x.shape[1]\nif n not in self.cache:\n    self.cache[n] = torch.ones(n, 1)\nreturn x + self.cache[n]",
        "return self.lazy(x)",
        "if self.centre is None:\n    self.centre = torch.tensor(os.urandom(1)[0])\nreturn x + self.centre",
    ],
)
def test_picked_rows_counters_and_caches_are_batched(inspected, body):
    assert inspected(body)[0].signature.batched


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("self.calls += 1\nreturn x * (self.calls < 5_000_000)", "calls"),
        ("self.calls += 1\nreturn x.clamp(max=1e3) if self.calls > 9000 else x", "calls"),
        ("self.steps += 1\nreturn x * (self.steps != 70_000)", "steps"),
        ("Model.total += 1\nreturn x * (Model.total < 90_000)", "total"),
        ("self.log.append(1)\nreturn x * (len(self.log) < 100_000)", "log"),
        ("self.calls |= bool((x == self.codes[1]).any())\nreturn x + self.calls", "calls"),
        ("self.centre = x.mean() if self.centre is None else self.centre\nreturn x - self.centre", "centre"),
        ("self.calls = max(self.calls, 600, x.shape[1])\nreturn x / self.calls", "calls"),
    ],
)
def test_state_is_refused_however_late_it_shows(inspected, body, name):
    with pytest.raises(BuildError, match=f"keeps state between calls, in .*{name}`"):
        inspected(body)
