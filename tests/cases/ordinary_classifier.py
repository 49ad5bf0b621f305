"""Nothing is odd here: saturating activations, a top-k and a checked input must not cost it ONNX."""

import torch
from torch import nn

EXPECT = "batched"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 5)
        )

    def forward(self, x):
        if torch.isnan(x).any():
            raise ValueError("NaN in the input")
        logits = self.net(x)
        return {"probabilities": logits.softmax(-1), "risk": logits[:, 0].sigmoid(), "top": logits.topk(2).indices}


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
