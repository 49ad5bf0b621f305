"""Turn each `raise` of a scripted model into a further output, since the ONNX exporter deletes them."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from repo_builder.sources.flags import refusal

#: torch's layers check ranks and settings, which a config fixes. So does our own wrapper.
_NOT_THE_MODELS = re.compile(r"torch/nn/|flat_module\.py")
_PLACE = re.compile(r'File "(?:[^"]*/)?([^"/]*)", line (\d+)')


def as_flags(wrapper: torch.nn.Module) -> list[str]:
    """Change the wrapper, so that it goes on and says where it would have raised. Returns the words for each flag."""
    graph: Any = wrapper.graph
    torch._C._jit_pass_inline(graph)
    raises = within(graph)
    if not raises:
        return []
    flags = _Flags(graph)
    by_refusal: dict[str, list[Any]] = {}
    for node in raises:
        by_refusal.setdefault(_words(node), []).append(flags.is_reached(node))
    flags.add_to_the_result([flags.any_of(reached) for reached in by_refusal.values()])
    return list(by_refusal)


def within(graph: Any) -> list[torch.Node]:
    """The model's own, in a graph whose calls have been inlined."""
    return [node for node in _nodes(graph) if node.kind() == "prim::RaiseException" and _is_the_models(node)]


def place_of(node: torch.Node) -> str:
    found = _PLACE.search(str(node.sourceRange()))
    return f"{found[1]}:{found[2]}" if found else "a scripted `raise`"


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for nested in node.blocks():
            yield from _nodes(nested)


def _is_the_models(node: torch.Node) -> bool:
    return not _NOT_THE_MODELS.search(str(node.sourceRange()))


def _words(node: torch.Node) -> str:
    message = next(node.inputs()).toIValue()
    if isinstance(message, str) and message.removeprefix("AssertionError: "):
        return refusal(message.removeprefix("AssertionError: "))
    return refusal(f"it fails the check at {place_of(node)}")


class _Flags:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._yes = self._constant(True)
        self._no = self._constant(False)

    def _constant(self, flag: bool) -> Any:
        constant = self._graph.insertConstant(torch.tensor([flag]))
        constant.node().moveBefore(next(iter(self._graph.nodes())))
        return constant

    def is_reached(self, node: Any) -> Any:
        """A value of the outermost block, which each branch and loop around the node passes out."""
        flag = self._yes
        block = node.owningBlock()
        while (owner := block.owningNode()) is not None:
            if owner.kind() == "prim::If":
                for branch in owner.blocks():
                    branch.registerOutput(flag if branch == block else self._no)
            elif owner.kind() == "prim::Loop":
                owner.addInput(self._no)
                so_far = block.addInputToBlock().setType(self._no.type())
                block.registerOutput(self._either(so_far, flag, before=block.returnNode()))
            else:
                raise NotImplementedError(f"a `raise` within {owner.kind()} cannot be kept")
            flag = owner.addOutput().setType(self._no.type())
            block = owner.owningBlock()
        return flag

    def any_of(self, flags: list[Any]) -> Any:
        first, *others = flags
        for other in others:
            first = self._either(first, other, before=self._graph.return_node())
        return first

    def _either(self, first: Any, second: Any, before: Any) -> Any:
        node = self._graph.create("aten::logical_or", [first, second]).insertBefore(before)
        return node.output().setType(self._no.type())

    def add_to_the_result(self, flags: list[Any]) -> None:
        (result,) = self._graph.outputs()
        values = [*result.node().inputs(), *flags]
        longer = self._graph.create("prim::TupleConstruct", values).insertBefore(self._graph.return_node())
        longer.output().setType(torch.TupleType([torch.TensorType.get()] * len(values)))
        self._graph.return_node().replaceInput(0, longer.output())
        for node in [node for node in _nodes(self._graph) if node.kind() == "prim::RaiseException"]:
            node.destroy()
