"""How NVIDIA's PyTorch backend pairs a config's tensors with a TorchScript model's arguments and results."""

from __future__ import annotations

from collections.abc import Sequence


def positions(names: Sequence[str], arguments: Sequence[str] = ()) -> list[int]:
    """By `forward`'s argument names if all match, else by `name__<index>` if all have that form, else in order."""
    if all(name in arguments for name in names):
        return [arguments.index(name) for name in names]
    indices = [name.partition("__")[2] for name in names]
    if all(index.isascii() and index.isdigit() for index in indices):
        return [int(index) for index in indices]
    return list(range(len(names)))
