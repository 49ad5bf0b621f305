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
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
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
# The same, with the operators that write at indices. Those must stay as they are when an operator is run again.
_INDICES = _LOOKUPS | {"index_put": 1, "_index_put_impl": 1}
_INDICES |= dict.fromkeys(("index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce"), 2)
_INDICES |= {"masked_select": 1, "masked_scatter": 1, "_pack_padded_sequence": 1}
_REDUCTIONS = ("any", "all", "argmax", "argmin", "count_nonzero", "nansum", "nanmedian")  # that do not pass NaN on
_PICKERS = ("nonzero", "_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave")
_EQUALITIES = ("eq", "ne", "isin")
_ORDERINGS = ("gt", "ge", "lt", "le")
#: Which way more rows can move the result of a reduction, and how an operator on that result turns this.
_PULLS = {"any": 1, "max": 1, "amax": 1, "sum": 1, "count_nonzero": 1, "all": -1, "min": -1, "amin": -1}
_TURNS = {"gt": 1, "ge": 1, "ne": 1, "_to_copy": 1, "lt": -1, "le": -1, "eq": -1, "logical_not": -1, "bitwise_not": -1}
_MOST_VALUES = 64  # in a tensor of special values
_MOST_FORCED = 8


@dataclass
class _Shadow:
    bits: Tensor  # a byte for each element of the storage, with a bit for each row
    mixed_at: str | None = None  # where values of different rows first met
    pull: int = 0  # which way more rows could move the value: 1, -1, or 0 if that is not known


@dataclass(frozen=True)
class _Step:
    """One operator that has run."""

    function: OpOverload
    name: str  # without the underscores of an in-place form
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    args_before: Sequence[Any]  # as they were before the operator wrote to them
    outputs: list[Tensor]


class _Follower(Interceptor):
    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows = rows
        self.shadows = weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow]()
        self.sentinels: list[float] = []
        self.limits: list[float] = []
        self.caught: str | None = None
        self.reads = 0  # of a tensor as a Python value
        self.forceable: dict[str, int] = {}  # by place, the first read whose outcome another row could have turned

    def shadow(self, value: object) -> _Shadow | None:
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            return self.shadows.get(value.untyped_storage())
        return None

    def bits(self, value: object) -> Tensor:
        """For each of its elements, the rows that it depends on."""
        if isinstance(value, Tensor) and (shadow := self.shadow(value)):
            return shadow.bits.as_strided(value.shape, value.stride(), value.storage_offset())
        return torch.zeros(getattr(value, "shape", ()), dtype=torch.uint8)

    def mark(self, tensor: Tensor, bits: Tensor) -> _Shadow:
        storage = tensor.untyped_storage()
        if storage not in self.shadows:
            self.shadows[storage] = _Shadow(torch.zeros(storage.nbytes() // tensor.element_size(), dtype=torch.uint8))
        self.bits(tensor).copy_(bits)
        return self.shadows[storage]

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_")
        is_read = name == "_local_scalar_dense"
        if is_read:
            self.reads += 1
        operands = pytree.tree_leaves((args, kwargs))
        sources = list(filter(None, map(self.shadow, operands)))
        if not sources:
            return func(*args, **kwargs)
        if not self.caught and (frame := guards.catcher(sys._getframe())):
            self.caught = f"the model catches what its operators may raise, at {guards.place_of(frame)}"
        with contextlib.suppress(Exception):
            self._note_constants(name, args)
        args_before = args
        if func._schema.is_mutable and torch.is_tensor(args[0]):
            args_before = (args[0].clone(), *args[1:])
        result = func(*args, **kwargs)
        if is_read and _could_be_turned(result, sources[0]):
            self.forceable.setdefault(_place(), self.reads)
        step = _Step(func, name, args, kwargs, args_before, _tensors_in(result))
        if self._computes_values(step):
            self._mark_outputs(step, sources, self.shadow(operands[0]))
        return result

    def _computes_values(self, step: _Step) -> bool:
        """A view already shares its source's shadow, and an operator like `zeros_like` reads no value."""
        is_view = not step.function._schema.is_mutable and any(map(self.shadow, step.outputs))
        if is_view or torch.Tag.inplace_view in step.function.tags:
            return False
        return not (step.name.startswith("new_") or step.name.endswith("_like"))

    def _mark_outputs(self, step: _Step, sources: list[_Shadow], first_operand: _Shadow | None) -> None:
        try:
            all_bits = self._follow(step)
        except Exception:
            all_bits = _no_bits(step)
        mixed_earlier = next((source.mixed_at for source in sources if source.mixed_at), None)
        pull = _pull(step, first_operand)
        for output, bits in zip(step.outputs, all_bits, strict=False):
            with contextlib.suppress(RuntimeError):  # a sparse or nested tensor has no plain storage
                shadow = self.mark(output, bits)
                shadow.mixed_at = mixed_earlier
                if not mixed_earlier and (bits & (bits - 1)).any():  # some element has two bits or more
                    shadow.mixed_at = _place()
                shadow.pull = pull

    def _follow(self, step: _Step) -> list[Tensor]:
        """The bits of each output."""
        args = step.args
        if step.name == "where" and not self.shadow(args[0]):
            return [torch.where(args[0], self.bits(args[1]), self.bits(args[2]))]
        if torch.Tag.pointwise in step.function.tags or step.name in _POINTWISE:
            operands = [item for item in (*args, *step.kwargs.values()) if isinstance(item, Tensor)]
            return [functools.reduce(operator.or_, map(self.bits, operands))] * len(step.outputs)
        if step.name in ("sort", "topk"):
            return self._follow_order(step)
        if step.name in _PICKERS:
            return _no_bits(step)
        by_row = [self._reached(step, row) for row in range(self.rows)]
        return [
            functools.reduce(operator.or_, (reached.byte() << row for row, reached in enumerate(of_output)))
            for of_output in zip(*by_row, strict=True)
        ]

    def _follow_order(self, step: _Step) -> list[Tensor]:
        """An order among rows only picks them. The indices belong to a row only if all that they order does."""
        axis_position = 2 if step.name == "topk" else 1
        axis = _argument(step, axis_position, "dim", -1)
        bits = self.bits(step.args[0])
        least = bits.amin(axis, keepdim=True)
        most = bits.amax(axis, keepdim=True)
        return [bits.gather(axis, step.outputs[1]), torch.where(least == most, least, 0)]

    def _of_row(self, tensor: Tensor, row: int) -> Tensor:
        """Which of its elements depend on this row."""
        return (self.bits(tensor) & (1 << row)).bool()

    def _reached(self, step: _Step, row: int) -> list[Tensor]:
        """For each output, which of its elements depend on this row."""
        if step.name in _REDUCTIONS:
            axes = _argument(step, 1, "dim", None)
            return [self._of_row(step.args[0], row).sum(axes).bool().reshape(step.outputs[0].shape)]
        if step.name in _LOOKUPS and not self.shadow(step.args[0]):
            return [self._reached_by_index(step, row)]
        return self._reached_by_nan(step, row)

    def _reached_by_index(self, step: _Step, row: int) -> Tensor:
        """In a fixed table, the index decides the value. So this row's indices are changed, in a table of places."""

        def changed(index: Tensor) -> Tensor:
            if index.dtype == torch.bool:
                return index
            return torch.where(self._of_row(index, row), index.eq(0), index)

        table, *indices = step.args
        places = torch.arange(table.numel(), dtype=torch.int32).reshape(table.shape)
        before: Tensor = step.function(places, *indices)
        after: Tensor = step.function(places, *pytree.tree_map_only(Tensor, changed, indices))
        return before != after

    def _reached_by_nan(self, step: _Step, row: int) -> list[Tensor]:
        """Run the operator again with NaN in this row's places, and see where that comes out."""

        def poisoned(now: object, before: Tensor) -> object:
            if not isinstance(now, Tensor):
                return now
            values = before if before.is_floating_point() else before.float()
            if self.shadow(now) or now is not before:  # the operator must not write to `before` itself
                return values.masked_fill(self._of_row(now, row), torch.nan)
            return values

        args = [
            before if position == _INDICES.get(step.name) else pytree.tree_map(poisoned, now, before)
            for position, (now, before) in enumerate(zip(step.args, step.args_before, strict=True))
        ]
        settings = {key: value for key, value in step.kwargs.items() if key not in ("dtype", "out")}
        results = _tensors_in(step.function(*args, **settings))
        reached = [result.isnan() & ~real.isnan() for result, real in zip(results, step.outputs, strict=True)]
        if step.name == "index_put" and len(step.args[1]) == 1 and step.args[1][0].dtype == torch.bool:
            mask = step.args[1][0]
            reached[0] |= self._of_row(mask, row).reshape(*mask.shape, *[1] * (reached[0].ndim - mask.ndim))
        # An output of the first one's shape goes with that, as the indices of a maximum do.
        return [reached[0] if output.shape == reached[0].shape else output for output in reached]

    def _note_constants(self, name: str, args: Sequence[Any]) -> None:
        """The fixed values that the inputs are compared with, and the odd entries of a table that they look up."""
        if name in _EQUALITIES:
            self.sentinels.extend(self._fixed_values(args[:2]))
        elif name in _ORDERINGS:
            self.limits.extend(self._fixed_values(args[:2]))
        elif name in _LOOKUPS and not self.shadow(args[0]) and args[0].ndim == 1:
            table = args[0]
            odd = (table != table.double().median()).nonzero().flatten()
            if len(odd) < len(table) / 4:
                self.sentinels += odd[:4].tolist()

    def _fixed_values(self, operands: Sequence[object]) -> Iterator[float]:
        for operand in operands:
            if not self.shadow(operand):
                values = torch.as_tensor(operand)
                if values.dtype != torch.bool:
                    yield from values.unique()[:_MOST_VALUES].tolist()


def _tensors_in(result: object) -> list[Tensor]:
    return [item for item in pytree.tree_leaves(result) if isinstance(item, Tensor)]


def _no_bits(step: _Step) -> list[Tensor]:
    return [torch.tensor(0, dtype=torch.uint8)] * len(step.outputs)


def _argument(step: _Step, position: int, name: str, default: object) -> Any:
    """One that may have been passed by name or by position, or left out."""
    if name in step.kwargs:
        return step.kwargs[name]
    if position < len(step.args):
        return step.args[position]
    return default


def _pull(step: _Step, first_operand: _Shadow | None) -> int:
    """Which way more rows could move this operator's result."""
    if step.name in _PULLS:
        return _PULLS[step.name]
    if first_operand is None or (step.name in ("eq", "ne") and not _is_zero(step.args[1])):
        return 0
    return _TURNS.get(step.name, 0) * first_operand.pull


def _could_be_turned(outcome: object, source: _Shadow) -> bool:
    """Whether a value that Python read is a decision on several rows, which one more row could turn."""
    is_flag = isinstance(outcome, bool) or (type(outcome) is int and outcome == 0)
    towards_the_other = -1 if outcome else 1
    return is_flag and bool(source.mixed_at) and source.pull == towards_the_other


class _Forcer(Interceptor):
    """Turns the outcome of one read, given by its number, as a further row in the batch could."""

    def __init__(self, read: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads_left = read

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if func is aten._local_scalar_dense.default:
            self.reads_left -= 1
            if self.reads_left == 0:
                return type(result)(not result)
        return result


def _is_zero(value: object) -> bool:
    return isinstance(value, (int, float)) and not value


def _place() -> str:
    return next(map(guards.place_of, guards.callers(sys._getframe())), "one of torch's layers")


def follow(native: NativeModel, inputs: Arrays, by_rows: bool) -> Flow:
    """`by_rows` says that axis 0 of every input could be the batch. It may hold up to eight rows."""
    follower = _Follower(rows_of(inputs) if by_rows else 0)

    def marked(node: Node) -> object:
        value = native.argument(node, inputs[node["name"]])
        if isinstance(value, Tensor):
            follower.mark(value, _bit_of_each_row(value, follower.rows) if by_rows else torch.tensor(0))
        return value

    given = {node["name"]: marked(node) for _, node in tensors(native.layout["call"]) if node["name"] in inputs}
    outputs = []
    with torch.no_grad(), follower:  # it follows a state's batch axis to its place, and back
        result = native.call_with(lambda node: given[node["name"]], inputs)
        if by_rows:
            outputs = [output for _, output, _ in leaves(native.layout["result"], result, "result")]
    crossing = _crossing(follower, outputs)
    answer = flatten(native.layout["result"], result, "result")
    forced = dict(_forced(native, inputs, follower.forceable))
    return Flow(crossing, answer, forced, tuple(follower.sentinels), tuple(follower.limits), follower.caught)


def _bit_of_each_row(tensor: Tensor, rows: int) -> Tensor:
    """In a shape that broadcasts to the tensor's."""
    return (1 << torch.arange(rows)).byte().reshape(-1, *[1] * (tensor.ndim - 1))


def _crossing(follower: _Follower, outputs: Sequence[Tensor]) -> str | None:
    """The place where rows met, if a row of some output depends on another."""
    for output in reversed(outputs):
        shadow = follower.shadow(output)
        if shadow and output.shape[:1] == (follower.rows,):
            other_rows = follower.bits(output) & ~_bit_of_each_row(output, follower.rows)
            if other_rows.any():
                return shadow.mixed_at or "a place where rows are moved"
    return None


def _forced(native: NativeModel, inputs: Arrays, reads: dict[str, int]) -> Iterator[tuple[str, Arrays]]:
    """By place, the answer when that place's read is turned."""
    for place, read in list(reads.items())[:_MOST_FORCED]:
        with contextlib.suppress(Exception):  # to fail a request is not to answer it wrongly
            with _Forcer(read):
                result = native.call(inputs)
            yield place, flatten(native.layout["result"], result, "result")
