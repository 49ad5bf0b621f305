"""Lengths come as a second input, and must stay within the first one's axis when a probe resizes it."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.gru(packed)[1][0]


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [(torch.randn(len(ns), max(ns), 4, generator=rng), torch.tensor(ns)) for ns in specs]


def get_dataloader():
    return _samples(1, [[5, 3], [2, 7, 4], [4, 6]])


def get_holdout():
    return _samples(2, [[1], [3, 14], [9, 2, 9, 4, 1]])
