"""A recommender with bags of ids and an optional input."""

import torch


class Rec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.items = torch.nn.Embedding(100, 8), torch.nn.EmbeddingBag(1000, 8)
        self.ctx, self.head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)

    def forward(self, user, history, offsets, context=None):
        v = self.user(user) + self.items(history, offsets)
        if context is not None:
            v = v + self.ctx(context)
        return {"score": self.head(v).sigmoid()}


def get_model():
    torch.manual_seed(0)
    return Rec()


def get_dataloader(optional: bool = True):
    torch.manual_seed(1)
    for i in range(12):
        lengths = torch.randint(1, 9, (1 + i % 3,))
        sample = {
            "user": torch.randint(100, lengths.shape),
            "history": torch.randint(1000, (int(lengths.sum()),)),
            "offsets": lengths.cumsum(0) - lengths,
        }
        if i % 2 or not optional:
            sample["context"] = torch.randn(len(lengths), 4)
        yield sample
