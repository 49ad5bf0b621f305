"""A recurrent model, and many sequences through it at once."""

from concurrent.futures import ThreadPoolExecutor

import torch
from helpers import import_file

import repo_builder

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
