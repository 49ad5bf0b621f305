"""Notice the conditions that inspection cannot see, and that an export to ONNX would drop."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from repo_builder.interfaces import Exported
from repo_builder.sources.torch import guards, raises
from repo_builder.sources.torch.guards import not_carried


@contextlib.contextmanager
def asserts_on_numbers() -> Iterator[list[str]]:
    """The place of each, as in `low = x.min().item()` and then `assert low > 0`. The dynamo exporter assumes them."""
    import torch._dynamo
    from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files

    places: list[str] = []
    original = ShapeEnv._is_python_assert

    def is_an_assert(shapes: ShapeEnv) -> bool:
        """Asked where the code needs a truth that follows from the inputs' values."""
        frame = sys._getframe(1)  # the original would take this function for the code that asks
        while frame.f_back and frame.f_code.co_filename in uninteresting_files():
            frame = frame.f_back
        with mock.patch.object(shapes, "_get_user_frame", return_value=frame):
            is_assumed = original(shapes)
        if is_assumed and not guards.is_torchs(frame):
            places.append(guards.place_of(frame))
        return is_assumed

    with (
        mock.patch.object(ShapeEnv, "_is_python_assert", is_an_assert),
        torch._dynamo.config.patch(rewrite_assert_with_torch_assert=False),  # its last try then fails on one
    ):
        yield places


@contextlib.contextmanager
def scripted_raises() -> Iterator[list[str]]:
    """The place of each in the scripted functions that are called. A scripted layer cannot be traced to ONNX at all."""
    places: list[str] = []
    original = torch.jit.ScriptFunction.__call__

    def call(function: Any, *args: Any, **kwargs: Any) -> object:
        graph = function.inlined_graph  # its nodes last only while it is held
        places.extend(map(raises.place_of, raises.within(graph)))
        return original(function, *args, **kwargs)

    with mock.patch.object(torch.jit.ScriptFunction, "__call__", call):
        yield places


def with_verdict(export: Exported, places: list[str]) -> Exported:
    if export.frozen_decision or not places:
        return export
    return replace(export, frozen_decision=not_carried(places[0]))
