"""Follow each row's values through the operators that a call runs, to see whether they reach another row's answer.

Every tensor that depends on the inputs has a shadow, with one bit in each element for each row that the element
depends on. Most operators are followed by running them again with NaN in one row's places. An operator that cannot
be followed passes nothing on, so what lies behind it is judged by the answers alone.
"""

import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from repo_builder.interfaces import Flow
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import rows_of
from repo_builder.runtime.structure import Arrays, Node, flatten, leaves, tensors
from repo_builder.sources.torch import guards
from repo_builder.sources.torch.rounding import Interceptor

aten = torch.ops.aten
_POINTWISE = ("_to_copy", "masked_fill", "where", "floor_divide", "__and", "__or", "hardtanh", "softplus", "elu")
# For each of these, the position of the indices that pick from its first argument.
_LOOKUPS = {"embedding": 1, "index": 1, "index_select": 2, "gather": 2, "take": 1}
_INDICES = _LOOKUPS | {"index_put": 1, "_index_put_impl": 1}
_INDICES |= dict.fromkeys(("index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce"), 2)
_INDICES |= {"masked_select": 1, "masked_scatter": 1, "_pack_padded_sequence": 1}
_REDUCTIONS = ("any", "all", "argmax", "argmin", "count_nonzero", "nansum", "nanmedian")  # that do not pass NaN on
_PICKERS = ("nonzero", "_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave")
_EQUALITIES, _ORDERINGS = ("eq", "ne", "isin"), ("gt", "ge", "lt", "le")
#: Which way more rows can move the result of a reduction, and how an operator on that result turns this.
_PULLS = {"any": 1, "max": 1, "amax": 1, "sum": 1, "count_nonzero": 1, "all": -1, "min": -1, "amin": -1}
_TURNS = {"gt": 1, "ge": 1, "ne": 1, "_to_copy": 1, "lt": -1, "le": -1, "eq": -1, "logical_not": -1, "bitwise_not": -1}
_MOST_VALUES = 64  # in a tensor of special values
_MOST_FORCED = 8


@dataclass
class _Shadow:
    bits: Any  # one for each element of the storage
    mixed_at: str | None = None  # where values of different rows first met
    pull: int = 0


class _Follower(Interceptor):
    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows, self.shadows = rows, weakref.WeakKeyDictionary[Any, _Shadow]()
        self.sentinels: list[float] = []
        self.limits: list[float] = []
        self.caught: str | None = None
        self.reads = 0
        self.forceable: dict[str, int] = {}  # by place, the first read whose outcome another row could have turned

    def shadow(self, value: Any) -> _Shadow | None:
        plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
        return self.shadows.get(value.untyped_storage()) if plain else None

    def bits(self, tensor: Any) -> Any:
        if shadow := self.shadow(tensor):
            return shadow.bits.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return torch.zeros(getattr(tensor, "shape", ()), dtype=torch.uint8)

    def mark(self, tensor: Any, bits: Any) -> _Shadow:
        storage = tensor.untyped_storage()
        if storage not in self.shadows:
            self.shadows[storage] = _Shadow(torch.zeros(storage.nbytes() // tensor.element_size(), dtype=torch.uint8))
        self.bits(tensor).copy_(bits)
        return self.shadows[storage]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_").removesuffix("_")
        given = pytree.tree_leaves((args, kwargs))
        sources = list(filter(None, map(self.shadow, given)))
        self.reads += name == "_local_scalar_dense"
        if not sources:
            return func(*args, **kwargs)
        if not self.caught and (frame := guards.catcher(sys._getframe())):
            self.caught = f"the model catches what its operators may raise, at {guards.place_of(frame)}"
        with contextlib.suppress(Exception):
            self._note_constants(name, args)
        before = (args[0].clone(), *args[1:]) if func._schema.is_mutable and torch.is_tensor(args[0]) else args
        result = func(*args, **kwargs)
        is_flag = name == "_local_scalar_dense" and (isinstance(result, bool) or (result == 0 and type(result) is int))
        if is_flag and sources[0].mixed_at and sources[0].pull == (-1 if result else 1):
            self.forceable.setdefault(_place(), self.reads)
        outputs = [item for item in pytree.tree_leaves(result) if isinstance(item, torch.Tensor)]
        is_view = not func._schema.is_mutable and any(map(self.shadow, outputs))
        if is_view or torch.Tag.inplace_view in func.tags or name.startswith("new_") or name.endswith("_like"):
            return result
        try:
            found = self._follow(func, name, args, before, kwargs, outputs)
        except Exception:
            found = [torch.tensor(0, dtype=torch.uint8)] * len(outputs)
        earlier = next((source.mixed_at for source in sources if source.mixed_at), None)
        pull = _PULLS.get(name) or _TURNS.get(name, 0) * getattr(self.shadow(given[0]), "pull", 0)
        for output, bits in zip(outputs, found, strict=False):
            with contextlib.suppress(RuntimeError):  # a sparse or nested tensor has no plain storage
                shadow = self.mark(output, bits)
                shadow.mixed_at = earlier or (_place() if (bits & (bits - 1)).any() else None)
                shadow.pull = pull if name not in ("eq", "ne") or _is_zero(args[1]) else 0
        return result

    def _follow(self, func: Any, name: str, args: Any, before: Any, kwargs: Any, outputs: list[Any]) -> list[Any]:
        """The bits of each output. `before` are the arguments as they were before the operator wrote to them."""
        if name == "where" and not self.shadow(args[0]):
            return [torch.where(args[0], self.bits(args[1]), self.bits(args[2]))]
        if torch.Tag.pointwise in func.tags or name in _POINTWISE:
            tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)]
            return [functools.reduce(operator.or_, map(self.bits, tensors))] * len(outputs)
        if name in ("sort", "topk"):  # an order among rows only picks them
            axis = kwargs.get("dim", (*args[1 + (name == "topk") :], -1)[0])
            bits = self.bits(args[0])
            least, most = bits.amin(axis, True), bits.amax(axis, True)
            return [bits.gather(axis, outputs[1]), least * (least == most)]
        if name in _PICKERS:
            return [torch.tensor(0, dtype=torch.uint8)] * len(outputs)
        by_row = [self._reached(func, name, args, before, kwargs, outputs, 1 << row) for row in range(self.rows)]
        return [sum(hit.byte() << row for row, hit in enumerate(hits)) for hits in zip(*by_row, strict=True)]

    def _reached(
        self, func: Any, name: str, args: Any, before: Any, kwargs: Any, outputs: list[Any], bit: int
    ) -> list[Any]:
        """For each output, which of its elements depend on this row."""

        def of_row(tensor: Any) -> Any:
            return (self.bits(tensor) & bit).bool()

        if name in _REDUCTIONS:
            axes = (*args[1:], kwargs.get("dim"))[0]
            return [of_row(args[0]).sum(axes).bool().reshape(outputs[0].shape)]
        if name in _LOOKUPS and not self.shadow(args[0]):  # in a fixed table, the index decides the value

            def moved(index: Any) -> Any:
                return index if index.dtype == torch.bool else torch.where(of_row(index), index.eq(0), index)

            table = torch.arange(args[0].numel(), dtype=torch.int32).reshape(args[0].shape)
            return [func(table, *args[1:]) != func(table, *pytree.tree_map_only(torch.Tensor, moved, args[1:]))]

        def poisoned(now: Any, then: Any) -> Any:
            if not isinstance(now, torch.Tensor):
                return now
            values = then if then.is_floating_point() else then.float()
            return values.masked_fill(of_row(now), torch.nan) if self.shadow(now) or now is not then else values

        changed = [
            then if position == _INDICES.get(name) else pytree.tree_map(poisoned, now, then)
            for position, (now, then) in enumerate(zip(args, before, strict=True))
        ]
        settings = {key: value for key, value in kwargs.items() if key not in ("dtype", "out")}
        results = [item for item in pytree.tree_leaves(func(*changed, **settings)) if isinstance(item, torch.Tensor)]
        hits = [ours.isnan() & ~real.isnan() for ours, real in zip(results, outputs, strict=True)]
        if name == "index_put" and len(args[1]) == 1 and (mask := args[1][0]).dtype == torch.bool:
            hits[0] |= of_row(mask).reshape(*mask.shape, *[1] * (hits[0].ndim - mask.ndim))
        return [hits[0] if hit.shape == hits[0].shape else hit for hit in hits]  # as for the indices of a maximum

    def _note_constants(self, name: str, args: Any) -> None:
        """The fixed values that the inputs are compared with, and the odd entries of a table that they look up."""
        if name in (*_EQUALITIES, *_ORDERINGS):
            for operand in (torch.as_tensor(operand) for operand in args[:2] if not self.shadow(operand)):
                values = operand.unique()[:_MOST_VALUES].tolist() if operand.dtype != torch.bool else []
                (self.sentinels if name in _EQUALITIES else self.limits).extend(values)
        elif name in _LOOKUPS and not self.shadow(table := args[0]) and table.ndim == 1:
            odd = (table != table.double().median()).nonzero().flatten()
            self.sentinels += odd[:4].tolist() if len(odd) < len(table) / 4 else []


class _Forcer(Interceptor):
    """Turns the outcome of one decision, as a further row in the batch could."""

    def __init__(self, read: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.left = read

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.left -= func is aten._local_scalar_dense.default
        return type(result)(not result) if func is aten._local_scalar_dense.default and not self.left else result


def _is_zero(value: Any) -> bool:
    return isinstance(value, (int, float)) and not value


def _place() -> str:
    return next(map(guards.place_of, guards.callers(sys._getframe())), "one of torch's layers")


def follow(native: NativeModel, inputs: Arrays, by_rows: bool) -> Flow:
    """`by_rows` says that axis 0 of every input could be the batch. It may hold up to eight rows."""
    follower = _Follower(rows_of(inputs) if by_rows else 0)

    def own_bits(tensor: Any) -> Any:
        return (1 << torch.arange(follower.rows)).byte().reshape(-1, *[1] * (tensor.ndim - 1))

    def leaf(node: Node) -> Any:
        value = native.argument(node, inputs[node["name"]])
        if isinstance(value, torch.Tensor):
            follower.mark(value, own_bits(value) if by_rows else torch.tensor(0))
        return value

    given = {node["name"]: leaf(node) for _, node in tensors(native.layout["call"]) if node["name"] in inputs}
    with torch.no_grad(), follower:  # it follows a state's batch axis to its place, and back
        result = native.call_with(lambda node: given[node["name"]], inputs)
        outputs = list(leaves(native.layout["result"], result, "result")) if by_rows else []
    crossing = None
    for _, output, _ in outputs:
        shadow = follower.shadow(output)
        if shadow and output.shape[:1] == (follower.rows,) and (follower.bits(output) & ~own_bits(output)).any():
            crossing = shadow.mixed_at or "a place where rows are moved"
    answer = flatten(native.layout["result"], result, "result")
    forced = dict(_forced(native, inputs, follower.forceable))
    return Flow(crossing, answer, forced, tuple(follower.sentinels), tuple(follower.limits), follower.caught)


def _forced(native: NativeModel, inputs: Arrays, reads: dict[str, int]) -> Iterator[tuple[str, Arrays]]:
    for place, read in list(reads.items())[:_MOST_FORCED]:
        with contextlib.suppress(Exception):  # to fail a request is not to answer it wrongly
            with _Forcer(read):
                result = native.call(inputs)
            yield place, flatten(native.layout["result"], result, "result")
