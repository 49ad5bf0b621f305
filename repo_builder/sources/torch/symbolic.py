"""Rewrite a condition so that it gives a tensor, which an exporter can follow, in place of a Python value.

`assert x.min() >= 0 or len(x) < 9` asks Python for a truth value, and an export would keep only the example's. Here
`and`, `or`, `not`, `item()`, `len()` and their like become calls of the methods of `Operations`.
"""

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

#: The name by which rewritten code finds an `Operations`.
NAME = "_build_repo_conditions"
Truth = bool | Tensor  # a tensor has no axes
_COMPARISONS = {ast.Eq: "equal_to", ast.NotEq: "other_than", ast.In: "among", ast.NotIn: "not_among"}
_BUILT_INS = ("bool", "int", "float", "len", "any", "all")
_METHODS = ("item", "equal", "allclose", "_is_all_true", "_is_any_true")
_OF_MATH = ("math.isnan", "math.isinf", "math.isfinite")


def call(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(NAME, ast.Load()), method, ast.Load()), list(arguments), [])


def as_truth(test: ast.expr) -> ast.expr:
    """An expression for a `Truth`. What follows a plain `False and` is still not evaluated."""
    if isinstance(test, ast.BoolOp):
        method = "all_of" if isinstance(test.op, ast.And) else "any_of"
        return call(method, *(_deferred(as_truth(value)) for value in test.values))
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return call("negated", as_truth(test.operand))
    if isinstance(test, ast.Compare):
        operands = [_Values().visit(operand) for operand in (test.left, *test.comparators)]
        links = map(_compared, operands, test.ops, operands[1:])
        return call("all_of", *map(_deferred, links))
    return call("truth", _Values().visit(test))


def _compared(left: ast.expr, comparison: ast.cmpop, right: ast.expr) -> ast.expr:
    if method := _COMPARISONS.get(type(comparison)):
        return call(method, left, right)
    return call("truth", ast.Compare(left, [comparison], [right]))


def _deferred(expression: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), expression)


class _Values(ast.NodeTransformer):
    """Keeps as tensors the numbers that a condition takes out of tensors."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        is_built_in = isinstance(function, ast.Name) and function.id in _BUILT_INS
        if is_built_in and len(node.args) == 1 and not node.keywords:
            (argument,) = node.args
            name = ast.unparse(function)
            if name in ("any", "all") and isinstance(argument, (ast.GeneratorExp, ast.ListComp)):
                argument.elt = as_truth(argument.elt)
                return call(f"as_{name}", argument)
            return call(f"as_{name}", as_truth(argument) if name == "bool" else self.visit(argument))
        self.generic_visit(node)
        if ast.unparse(function) in _OF_MATH:
            return call("of_a_number", function, *node.args)
        if isinstance(function, ast.Attribute) and function.attr in _METHODS:
            rewritten = call("method", function.value, ast.Constant(function.attr), *node.args)
            rewritten.keywords = node.keywords
            return rewritten
        return node


class Operations:
    """Each does as Python would, unless it is given a tensor or a symbolic size."""

    def truth(self, value: Any) -> Truth:
        if isinstance(value, Tensor):
            if value.dtype != torch.bool:
                value = value != 0
            return torch.reshape(value, [])
        if isinstance(value, (torch.SymInt, torch.SymFloat)):
            value = value != 0
        if isinstance(value, torch.SymBool):
            return torch.ops.aten.scalar_tensor(value, dtype=torch.bool)  # type: ignore[no-any-return]
        return bool(value)

    def negated(self, truth: Truth) -> Truth:
        if isinstance(truth, Tensor):
            return truth.logical_not()
        return not truth

    def all_of(self, *parts: Callable[[], Truth]) -> Truth:
        return self.as_all(part() for part in parts)

    def any_of(self, *parts: Callable[[], Truth]) -> Truth:
        return self.as_any(part() for part in parts)

    def as_all(self, items: Iterable[object]) -> Truth:
        if isinstance(items, Tensor):
            return self.truth(items.bool().all())
        return self._joined(items, torch.logical_and, decisive=False)

    def as_any(self, items: Iterable[object]) -> Truth:
        if isinstance(items, Tensor):
            return self.truth(items.bool().any())
        return self._joined(items, torch.logical_or, decisive=True)

    def _joined(self, items: Iterable[object], join: Callable[[Tensor, Tensor], Tensor], *, decisive: bool) -> Truth:
        undecided = []
        for truth in map(self.truth, items):
            if isinstance(truth, Tensor):
                undecided.append(truth)
            elif truth == decisive:
                return decisive
        if undecided:
            return functools.reduce(join, undecided)
        return not decisive

    def equal_to(self, left: Any, right: Any) -> Truth:
        """Two shapes are compared size by size."""
        if any(isinstance(left, kind) and isinstance(right, kind) for kind in (tuple, list)):
            return len(left) == len(right) and self.as_all(map(self.equal_to, left, right))
        return self.truth(left == right)

    def other_than(self, left: Any, right: Any) -> Truth:
        if isinstance(left, (tuple, list)):
            return self.negated(self.equal_to(left, right))
        return self.truth(left != right)

    def among(self, item: Any, container: Any) -> Truth:
        if isinstance(container, Tensor):
            return self.truth((container == item).any())
        is_followed = isinstance(item, (Tensor, torch.SymInt, tuple))
        if is_followed and isinstance(container, range):
            low, high = sorted((container[0], container[-1]))
            return self.as_all([item >= low, item <= high, (item - low) % abs(container.step) == 0])
        if isinstance(container, (tuple, list)) or (is_followed and isinstance(container, (set, frozenset, dict))):
            return self.as_any(self.equal_to(item, entry) for entry in container)
        return item in container

    def not_among(self, item: object, container: object) -> Truth:
        return self.negated(self.among(item, container))

    def as_bool(self, truth: Truth) -> Truth:
        return truth

    def as_int(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return value.reshape([]).long()
        return torch.sym_int(value)

    def as_float(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return value.reshape([]).to(torch.promote_types(value.dtype, torch.float32))
        return torch.sym_float(value)

    def as_len(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return value.size(0)
        return len(value)

    def of_a_number(self, test: Callable[[float], bool], value: Any) -> object:
        """`test` is one of `math`'s, which torch has under the same name."""
        if isinstance(value, Tensor):
            return getattr(torch, test.__name__)(value)
        return test(value)

    def method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> object:
        """`owner.name(...)`, where the owner may be a tensor, or torch itself."""
        if isinstance(owner, Tensor):
            return _ON_TENSORS[name](owner, *args, **kwargs)
        if owner is torch:
            return _ON_TENSORS[name](*args, **kwargs)
        return getattr(owner, name)(*args, **kwargs)


def _item(tensor: Tensor) -> Tensor:
    """Python's integers do not overflow, as a narrow tensor would."""
    if not tensor.is_floating_point() and tensor.dtype != torch.bool:
        tensor = tensor.long()
    return tensor.reshape([])


def _equal(first: Tensor, second: Tensor) -> Truth:
    operations = Operations()
    return operations.all_of(lambda: operations.equal_to(first.shape, second.shape), lambda: (first == second).all())


_ON_TENSORS: dict[str, Callable[..., object]] = {
    "item": _item,
    "equal": _equal,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "_is_all_true": operator.methodcaller("all"),
    "_is_any_true": operator.methodcaller("any"),
}
