"""Unpickle a torch module whose weights are parametrised, as by `weight_norm`. This is pickled with it, by value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.nn import Module


def blank(original: type[Module], names: Sequence[str]) -> Module:
    """A module of that class with no state yet, whose tensors of these names come from its parametrisations.

    `register_parametrization` cannot do this: it would compute the stored weights anew, from the parametrised ones.
    """
    from torch.nn.utils import parametrize

    module = original.__new__(original)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module
