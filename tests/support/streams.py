"""A recurrent model, and many sequences through it at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from helpers import import_file

import repo_builder
from repo_builder.domain import Turn
from repo_builder.triton.client import RequestError

GRU = """
import torch

class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(3, 4, 2, batch_first=True)

    def forward(self, x, h):
        y, h = self.gru(x, h)
        return {"h": h, "y": y}

def get_model(seed: int = 0):
    torch.manual_seed(seed)
    return Stream()

def get_dataloader():
    torch.manual_seed(1)
    return [(torch.randn(rows, 2, 3), torch.randn(2, rows, 4)) for rows in (2, 1, 4)]
"""


def assert_sequences_are_right(url, path):
    native = import_file(path).get_model()

    def stream(number):
        rows = 1 + number % 2
        state, rng = torch.zeros(2, rows, 4), torch.Generator().manual_seed(number)
        with served.sequence() as step, torch.no_grad():
            for _ in range(5 + number % 7):
                state, want = native(x := torch.randn(rows, 2, 3, generator=rng), state).values()
                torch.testing.assert_close(step(x), {"y": want}, atol=1e-4, rtol=0)

    with repo_builder.connect(url, path.stem) as served, ThreadPoolExecutor(32) as pool:
        list(pool.map(stream, range(32)))


# It refuses an id outside its table, and a step that would take its position past the end of the other table.
READER = """
import torch

class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(100, 8), torch.nn.Embedding(400, 8)
        self.head = torch.nn.Linear(8, 3)

    def forward(self, ids, stride, memory, at):
        at = at + stride
        memory = 0.8 * memory + self.words(ids).mean(1) + self.places(at[:, 0])
        return self.head(memory), memory, at

def get_model():
    torch.manual_seed(0)
    return Reader()

def get_dataloader():
    torch.manual_seed(1)
    def sample(rows):
        stride, at = torch.randint(1, 4, (rows, 1)), torch.randint(9, (rows, 1))
        return torch.randint(100, (rows, 2)), stride, torch.randn(rows, 8), at
    return [sample(rows) for rows in (1, 2, 3, 4)]
"""
# By name, Triton would pair `at` with the first of these outputs.
READER_STATES = "--state=memory=output__1", "--state=at=output__2"


def step_of(ids=(1, 2), stride=1):
    return {"ids": np.array([ids]), "stride": np.array([[stride]])}


class NativeSequence:
    """What a sequence of READER must answer. A step that the model refuses gives None, and changes nothing."""

    def __init__(self, native):
        self.native, self.state = native, (torch.zeros(1, 8), torch.zeros(1, 1, dtype=torch.int64))

    def __call__(self, step):
        try:
            with torch.no_grad():
                answer, *self.state = self.native(torch.tensor(step["ids"]), torch.tensor(step["stride"]), *self.state)
        except IndexError:
            return None
        return answer.numpy()


def assert_bad_steps_fail_alone(model, path):
    """Twelve sequences in step with each other. Two thirds of them have bad steps, first, last or in between."""
    native, rng = import_file(path).get_model(), np.random.default_rng(0)
    # The last is bad only once its sequence has got some way.
    bad = [step_of(ids=(3, 7_654_321)), step_of(ids=(-1, 3)), step_of(stride=-999), step_of(stride=395)]
    refusals = 0
    for steps, is_ended in ((9, False), (9, True), (4, True)):  # the same ids again, the first time still open
        sequences = [NativeSequence(native) for _ in range(12)]
        for tick in range(steps):
            requests = [step_of(rng.integers(100, size=2), 3) for _ in sequences]
            for number in range(8):
                if (number + tick) % 3 == 0:
                    requests[number] = bad[number % len(bad)]
            turns = [Turn(1 + number, tick == 0, is_ended and tick == steps - 1) for number in range(12)]
            for sequence, request, got in zip(sequences, requests, model.outcomes(requests, turns), strict=True):
                want = sequence(request)
                if want is None:
                    assert isinstance(got, RequestError)
                    assert "7654321" not in str(got) or request is bad[0]
                    refusals += 1
                else:
                    assert not isinstance(got, RequestError), got
                    np.testing.assert_allclose(got["output__0"], want, atol=1e-4)
    assert refusals > 40
    # Each has ended, also where its last step failed.
    later = model.outcomes([step_of()] * 12, [Turn(1 + number, False, False) for number in range(12)])
    assert all("START flag" in str(outcome) for outcome in later)

    # A shape that Triton itself refuses, a step with no rows, and a batch in which all are bad.
    sequence = NativeSequence(native)
    odd_shapes = [step_of(ids=(1, 2, 3)), {name: array[:0] for name, array in step_of().items()}]
    for tick, request in enumerate([step_of(), *odd_shapes, bad[0], step_of()]):
        (got,) = model.outcomes([request], [Turn(99, tick == 0, tick == 4)])
        if tick in (0, 4):
            np.testing.assert_allclose(got["output__0"], sequence(request), atol=1e-4)
        else:
            assert got.is_refusal
