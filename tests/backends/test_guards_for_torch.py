"""The same for graphs of torch's own operators, whose guards are exported from them."""

import numpy as np
import pytest
import torch
from guarding import assert_fails_alone, guarded, job_for, spoiled, where_it_checks
from torch.nn import functional

pytestmark = [pytest.mark.unit, pytest.mark.filterwarnings("ignore")]
RNG = np.random.default_rng(0)
SAMPLES = [
    {"ids": RNG.integers(1, 3, (3, length)), "x": RNG.normal(size=(3, length, 4)).astype(np.float32)}
    for length in (4, 5, 7)
]


class Model(torch.nn.Module):
    def __init__(self, compute):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.layer, self.compute = torch.nn.Embedding(10, 4), torch.nn.Linear(4, 4), compute

    def forward(self, ids, x):
        return (self.compute(self, ids, x),)


def written_in_place(m, ids, x):
    places = torch.zeros_like(ids)
    places[:, -1] = ids[:, -1]
    return m.words(places)


def floored(m, ids, x):
    h = m.layer(x)
    h[h < 0] = 0
    return h


@torch.jit.script_if_tracing
def none_negative(ids):
    if bool((ids < 0).any()):
        raise ValueError("no id may be negative")
    return ids


@torch.jit.script_if_tracing
def few_in_all(ids):
    assert bool(ids.sum() < 1000)
    return ids


IN_RANGE = "the indices in ids must be from 0 to 9"
GRAPHS = {
    "an id": (lambda m, ids, x: m.layer(m.words(ids)), "before", 10, IN_RANGE),
    "a negative id": (lambda m, ids, x: m.layer(m.words(ids)), "before", -1, IN_RANGE),
    "a sum": (lambda m, ids, x: m.words((ids // 2).cumsum(1)), "before", 40, "computes from ids must be from 0 to 9"),
    "an id that is written in place": (written_in_place, "before", 10, "from 0 to 9"),
    "a class": (lambda m, ids, x: functional.one_hot(ids, 3).float(), "before", 3, "from 0 to 2"),
    "a row of a table": (lambda m, ids, x: m.words.weight[ids], "before", -11, "from -10 to 9"),
    "the last token": (
        lambda m, ids, x: m.layer(x)[torch.arange(ids.size(0)), ids[:, -1]],
        *("before", 4, "the indices in ids must be within the axis"),
    ),
    "a divisor": (lambda m, ids, x: (7 // ids).float(), "before", 0, "ids must not make the model divide"),
    "a raise": (lambda m, ids, x: none_negative(ids).float(), "before", -1, "no id may be negative"),
    "a raise on a sum": (lambda m, ids, x: few_in_all(ids).float(), "before and alone", 1000, "refused: in ids"),
    "an index from a layer": (lambda m, ids, x: m.words(m.layer(x).argmax(2) + ids), "alone", 10, "out of range"),
    "a solver": (
        lambda m, ids, x: torch.linalg.inv(ids[:, -1:, None].float()),
        *("alone", 0, "singular"),
    ),
    "layers": (lambda m, ids, x: m.layer(x) / ids[..., None], "nowhere", None, None),
    "an argmax": (lambda m, ids, x: m.words(m.layer(x).argmax(2)), "nowhere", None, None),
    "a hashed id": (lambda m, ids, x: m.words(ids % 10), "nowhere", None, None),
    "positions": (lambda m, ids, x: x + m.words(torch.arange(ids.size(1))), "nowhere", None, None),
    "a number put under a mask": (floored, "nowhere", None, None),
}


def native_of(module):
    def run(inputs):
        with torch.no_grad():
            return {"y": module(*map(torch.tensor, inputs.values()))[0].numpy()}

    return run


def check(artifact, native, which):
    _, where, value, words = GRAPHS[which]
    assert where_it_checks(artifact) == where, artifact.guard
    if words:
        assert_fails_alone(artifact, native, SAMPLES[0], spoiled(SAMPLES[0], "ids", value), words, network=native)


@pytest.mark.parametrize("which", GRAPHS)
def test_torchscript(which):
    model = Model(GRAPHS[which][0]).eval()
    job = job_for(native_of(model), SAMPLES)
    torch.jit.trace(model, tuple(map(torch.tensor, SAMPLES[0].values()))).save(job.folder / "model.pt")
    check(guarded(job, "torchscript"), native_of(model), which)


@pytest.mark.parametrize(
    "which",
    [
        "an argmax",
        "an index from a layer",
        pytest.param("a negative id", marks=pytest.mark.builds),
        *(pytest.param(which, marks=pytest.mark.slow) for which in ("a sum", "the last token", "a divisor", "a class")),
    ],
)
def test_the_program_of_an_aotinductor_package(which):
    model = Model(GRAPHS[which][0]).eval()
    job = job_for(native_of(model), SAMPLES)
    sizes = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    program = torch.export.export(model, tuple(map(torch.tensor, SAMPLES[0].values())), dynamic_shapes=(sizes, sizes))
    torch.export.save(program, job.scratch / "program.pt2")
    check(guarded(job, "aoti"), native_of(model), which)
