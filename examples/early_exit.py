"""A dynamic network: each row leaves at the first head that is confident about it.

A trace would freeze the exits that its example happened to take. The build notices, and promotes a scripted form.
"""

import torch
from torch import nn


class EarlyExit(nn.Module):
    def __init__(self, width=64, classes=10, depth=4, confidence=0.6):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth))
        self.heads = nn.ModuleList(nn.Linear(width, classes) for _ in range(depth))
        self.classes = classes
        self.confidence = confidence

    def forward(self, features):
        answer = features.new_zeros(features.size(0), self.classes)
        layers = torch.zeros(features.size(0), dtype=torch.int64, device=features.device)
        waiting = layers == 0
        for block, head in zip(self.blocks, self.heads):  # noqa: B905 - TorchScript's zip takes no keywords
            if bool(waiting.any()):  # once every row has left, the deeper layers never run
                features = features + block(features)
                scores = head(features).softmax(-1)
                answer = torch.where(waiting[:, None], scores, answer)
                layers = layers + waiting.long()
                waiting = waiting & (scores.max(-1)[0] < self.confidence)
        return {"scores": answer, "layers": layers}


def get_model():
    torch.manual_seed(0)
    return EarlyExit()


def get_dataloader():
    rng = torch.Generator().manual_seed(1)
    return [spread * torch.randn(4, 64, generator=rng) for spread in (1, 2, 3, 4, 6, 8)]
