"""A stock transformer encoder over padded token sequences of varying length. Its
attention reshapes and fused fast path tend to pin the example's length into an
export.
"""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, 8)
        self.positions = nn.Embedding(64, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, ids):
        padding = ids == 0
        steps = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.encoder(self.tokens(ids) + self.positions(steps), src_key_padding_mask=padding)
        return hidden.masked_fill(padding[:, :, None], 0.0)


def get_model():
    torch.manual_seed(0)
    return Model().eval()


def _samples(seed, shapes):
    rng = torch.Generator().manual_seed(seed)
    samples = [torch.randint(1, 20, shape, generator=rng) for shape in shapes]
    for ids in samples:
        ids[1::2, -2:] = 0
    return samples


def get_dataloader():
    return _samples(1, [(2, 6), (3, 9), (2, 12), (4, 9)])


def get_holdout():
    return _samples(2, [(1, 6), (2, 3), (5, 17), (8, 24), (3, 1)])
