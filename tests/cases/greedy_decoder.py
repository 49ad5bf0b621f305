"""Decoding stops once every row has produced the stop token, so an answer's length depends on its neighbours."""

import torch
from torch import nn

EXPECT = "unbatched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.head = nn.Embedding(3, 4), nn.GRUCell(4, 4), nn.Linear(4, 3, bias=False)

    def forward(self, x):
        state, token = x, torch.ones(x.size(0), dtype=torch.int64)
        done, tokens = token == 0, []
        for _ in range(12):
            state = self.cell(self.embed(token), state)
            token = torch.where(done, torch.zeros_like(token), self.head(state).argmax(-1))
            tokens.append(token)
            done = done | (token == 0)
            if bool(done.all()):
                break
        return torch.stack(tokens, 1)


def get_model():
    torch.manual_seed(0)
    return Model()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [torch.randn(n, 4, generator=rng) for n in specs]


def get_dataloader():
    return _samples(1, [2, 3, 2, 4])


def get_holdout():
    return _samples(2, [1, 2, 5, 8])
