"""A small text model whose requests differ in length, and what must hold wherever it is served with them merged."""

import numpy as np
import pytest
import torch
from helpers import import_file

from repo_builder.triton.client import Client, RequestError

ENCODER = """
import torch
from torch.nn import functional as F

class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = torch.nn.Embedding(50, 16), torch.nn.Embedding(40, 16)
        self.q, self.k, self.v, self.out, self.up = (torch.nn.Linear(16, 16) for _ in range(5))
        self.norm, self.tags = torch.nn.LayerNorm(16), torch.nn.Linear(16, 3)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = (layer(x).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        hidden = (mask == 0)[:, None, None] * -1e9
        attended = (q @ k.transpose(-1, -2) * 0.3 + hidden).softmax(-1) @ v
        x = self.norm(x + self.out(attended.transpose(1, 2).flatten(2)))
        x = F.gelu(self.up(x))
        on = (mask != 0).unsqueeze(-1).float()
        mean = (x * on).sum(1) / on.sum(1).clamp(min=1e-9)
        return {"mean": mean, "tags": self.tags(x) * on, "score": mean.sum(-1)}

def get_model():
    torch.manual_seed(0)
    return Encoder()

def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    shapes = [(1, 5), (2, 9), (1, 12), (3, 7), (1, 4), (1, 15)]
    return [(torch.randint(1, 50, shape, generator=rng), torch.ones(shape, dtype=torch.int64)) for shape in shapes]
"""


def request(rows, length):
    ids = np.random.default_rng(length).integers(1, 50, (rows, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def assert_lengths_merge_and_fail_alone(url, path):
    native, client = import_file(path).get_model().eval(), Client(url)
    model = client.model(path.stem)
    (network,) = (step.name for step in model.steps() if any(t.allow_ragged_batch for t in step.config.input))
    good = [request(1 + length % 2, length) for length in range(1, 31)]
    bad = {
        "": request(1, 41),
        "mask must be as long as ids": {**request(1, 6), "mask": np.ones((1, 8), np.int64)},
        "the indices in ids must be from 0 to 49": {**request(1, 6), "ids": np.full((1, 6), 50)},
    }
    for words, inputs in bad.items():
        with pytest.raises(RequestError, match=words or None):
            model(inputs)

    before, sent = client.statistics(network), [*good[:9], *bad.values(), *good[9:]]
    for _ in range(20):
        results = client._grpc_together(model.name, "", [(client._inputs(inputs), {}) for inputs in sent])
        assert [isinstance(result, Exception) for result in results] == [False] * 9 + [True] * 3 + [False] * 21
        for inputs, result in zip(good, results[:9] + results[12:], strict=True):
            with torch.no_grad():
                want = native(*map(torch.from_numpy, inputs.values()))
            for name, got in model._from_wire(result).items():
                assert got.shape == want[name].shape
                np.testing.assert_allclose(got, want[name], atol=1e-4)
    after = client.statistics(network)
    assert after.execution_count - before.execution_count < 20 * len(good)  # no two in a burst are equally long


PADDED = """
def get_dataloader():
    ids = torch.randint(1, 50, (6, 1, 12), generator=torch.Generator().manual_seed(1))
    masks = [(torch.arange(12) < real).long()[None] for real in (3, 12, 5, 7, 4, 9)]
    return [((row * mask)[:, : {cut}], mask[:, : {cut}]) for n, (row, mask) in enumerate(zip(ids, masks))]
"""


def padded(result, *, lengths_vary=False):
    """The encoder with another result, on samples that the client has padded."""
    start, _, end = ENCODER.partition('{"mean": mean, "tags": self.tags(x) * on, "score": mean.sum(-1)}')
    return start + result + end + PADDED.format(cut="12 - n // 2" if lengths_vary else 12)


def assert_right_under_any_mask(run, path, lengths=(12,)):
    native, rng = import_file(path).get_model().eval(), np.random.default_rng(0)
    for length in lengths:
        for share in (0, 0.1, 0.5, 0.9, 1):
            inputs = {**request(5, length), "mask": (rng.random((5, length)) < share).astype(np.int64)}
            with torch.no_grad():
                want = native(*map(torch.from_numpy, inputs.values()))
            for name, got in run(inputs).items():
                np.testing.assert_allclose(got, want[name], atol=1e-4)
