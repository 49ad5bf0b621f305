"""Intercept the model's calls of `torch._assert`, `torch._check` and their like, which exporters drop."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import torch

from repo_builder.sources.torch import guards

#: Gets what must be true, and the frame that asks for it.
OnCheck = Callable[[Any, FrameType], None]
#: By function, the position of its condition. `torch._check` and the rest of that family call the last two.
_FUNCTIONS = {"_assert": 0, "_assert_async": 0, "_check_with": 1, "_check_tensor_all_with": 1}
_FOR_OPERATORS: dict[object, Callable[..., object]] = {
    torch.ops.aten._assert_scalar.default: torch._check,
    torch.ops.aten._assert_async.default: torch._assert_async,
    torch.ops.aten._assert_async.msg: torch._assert_async,
}
_PASS_IT_ON = ("torch_compilable_check",)  # Hugging Face's


@contextlib.contextmanager
def intercepted(wrapper: torch.nn.Module, on_check: OnCheck) -> Iterator[None]:
    """While the wrapper runs, `on_check` is called in place of each check that raises all the way out of the model.

    An exporter makes checks of its own afterwards, which are left alone.
    """
    holders = {name: _holders_of(name) for name in _FUNCTIONS}
    patches = contextlib.ExitStack()

    def begin(*_: object) -> None:
        if torch.compiler.is_dynamo_compiling():  # an exporter's last try, which would trace this code too
            return
        patches.close()  # those of an earlier try that raised
        for name, position in _FUNCTIONS.items():
            replacement = _intercepting(getattr(torch, name), position, on_check)
            for module in holders[name]:
                patches.enter_context(mock.patch.object(module, name, replacement))

    def end(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            patches.close()

    with contextlib.ExitStack() as undo:
        undo.callback(end)
        undo.callback(wrapper.register_forward_pre_hook(begin).remove)
        undo.callback(wrapper.register_forward_hook(end).remove)
        for part in wrapper.modules():
            if isinstance(part, torch.fx.GraphModule):
                _use_the_functions(part, undo)
        yield


def _holders_of(name: str) -> list[ModuleType]:
    """torch, and each module that has imported this function from it."""
    function = getattr(torch, name)
    return [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get(name) is function]


def _use_the_functions(program: torch.fx.GraphModule, undo: contextlib.ExitStack) -> None:
    """An exported program has its checks as operators."""
    nodes = [node for node in program.graph.nodes if node.target in _FOR_OPERATORS]
    if not nodes:
        return
    undo.callback(program.recompile)
    for node in nodes:
        undo.callback(setattr, node, "target", node.target)
        node.target = _FOR_OPERATORS[node.target]
    program.recompile()


def _intercepting(original: Callable[..., object], position: int, on_check: OnCheck) -> Callable[..., object]:
    takes_hints = original.__name__ == "_check_with"

    def check(*args: Any, **kwargs: object) -> object:
        frame = _asking(sys._getframe(1))
        if len(args) <= position or guards.is_torchs(frame) or guards.is_caught(frame):
            return original(*args, **kwargs)
        condition = args[position]
        on_check(condition, frame)
        if not isinstance(condition, (torch.Tensor, torch.SymBool)) or (takes_hints and _is_a_hint(condition)):
            return original(*args, **kwargs)
        return None

    return check


def _asking(frame: FrameType) -> FrameType:
    while frame.f_back and (frame.f_globals is vars(torch) or frame.f_code.co_name in _PASS_IT_ON):
        frame = frame.f_back
    return frame


def _is_a_hint(condition: object) -> bool:
    """The dynamo exporter may need to know a bound. Told of an equality, it would take the check itself for true."""
    return isinstance(condition, torch.SymBool) and not condition.node.expr.is_Equality
