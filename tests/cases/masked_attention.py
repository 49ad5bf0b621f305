"""Attention with a boolean padding mask. A row that is all padding, which no example
has, gives zeros natively but can give NaN or an average once converted.
"""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x, mask):
        query, key, value = self.qkv(x).unsqueeze(1).chunk(3, dim=-1)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask[:, None, None, :])
        return mixed.squeeze(1)


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def _samples(seed, specs):
    rng = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(len(valid), length, 4, generator=rng),
            torch.arange(length) < torch.tensor(valid)[:, None],
        )
        for length, valid in specs
    ]


def get_dataloader():
    return _samples(1, [(5, [5, 3]), (7, [7, 2, 4]), (5, [4, 5]), (8, [8, 1, 6, 3])])


def get_holdout():
    return _samples(2, [(5, [0]), (6, [6, 2]), (11, [11, 0, 4, 1, 9]), (16, [16, 3, 0, 8] * 2)])
