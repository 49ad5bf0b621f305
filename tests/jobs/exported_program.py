"""The module of an exported program, as `torch.export.load(...).module()` gives it."""

import torch


def get_model():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)).eval()
    return torch.export.export(net, (torch.randn(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},)).module()


def get_dataloader():
    torch.manual_seed(0)
    return [torch.randn(2, 4) for _ in range(8)]
