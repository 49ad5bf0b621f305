"""A streaming GRU. Its state goes in and out, and the server should keep it."""

import torch


class Stream(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = torch.nn.GRU(8, 16, batch_first=True), torch.nn.Linear(16, 2)

    def forward(self, x, h):  # h is [layers, batch, hidden], as torch has it
        y, h = self.gru(x, h)
        return {"y": self.head(y), "h": h}


def get_model():
    torch.manual_seed(0)
    return Stream()


def get_dataloader():
    torch.manual_seed(1)
    return [(torch.randn(b, 5, 8), torch.randn(1, b, 16)) for b in (1, 2, 1, 4)]
