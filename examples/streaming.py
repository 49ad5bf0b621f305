"""A recurrent model over a stream of audio frames, whose state the server keeps. Its weights are random.

build-repo --model examples/streaming.py --state state=state

with repo_builder.connect(url, "streaming").sequence() as step:
    for frames in stream:
        print(step(frames)["speech"])
"""

import torch
from torch import nn

BANDS, WIDTH, LAYERS = 40, 64, 2


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(BANDS, WIDTH, LAYERS, batch_first=True)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, frames, state):
        """`state` is the LSTM's pair, each of shape [layers, batch, width]."""
        heard, state = self.lstm(frames, state)
        return {"speech": self.head(heard).sigmoid()[..., 0], "state": state}


def get_model():
    torch.manual_seed(0)
    return Listener()


def get_dataloader():
    torch.manual_seed(1)
    return [(torch.randn(n, 10, BANDS), tuple(torch.randn(2, LAYERS, n, WIDTH) / 2)) for n in (1, 3, 4, 8)]
