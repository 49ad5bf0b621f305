"""A graph of torch's operators, in one form for TorchScript and for an exported program."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
import torch

from repo_builder.runtime.structure import Arrays


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Assertion:
    condition: Variable
    raises_if: bool
    message: str


@dataclass(frozen=True, eq=False)
class Call:
    operator: str  # as in "aten::gather"
    arguments: Mapping[str, object]  # by their names in its schema: variables, Python's values, and lists of those
    reads: Sequence[Variable]  # all that its results follow from directly
    results: Sequence[Variable]
    schema: torch.FunctionSchema | None = None
    inner: Sequence["Call"] = ()  # in its branches or its body
    carried: Sequence[Variable] = ()  # from one round of a loop to the next
    assertion: Assertion | None = None

    @property
    def name(self) -> str:
        """Without its namespace, and the same whether or not it works in place."""
        return self.operator.partition("::")[2].strip("_")

    @property
    def writes(self) -> bool:
        """To its first argument."""
        return self.schema is not None and self.schema.is_mutable

    @property
    def gives_a_view(self) -> bool:
        """Of its first argument."""
        return self.schema is not None and any(result.alias_info for result in self.schema.returns)

    def with_inner(self) -> Iterator["Call"]:
        yield self
        for call in self.inner:
            yield from call.with_inner()


@dataclass(frozen=True)
class TorchGraph:
    inputs: Mapping[Variable, str]  # each with its name in the signature
    calls: Sequence[Call]
    #: Each takes the calls to keep, and the variables to give. One runs that part, and the other exports it.
    runner: Callable[[Collection[Call], Sequence[Variable]], Callable[[Arrays], Sequence[object]]]
    to_onnx: Callable[[Collection[Call], Sequence[Variable]], ir.Model]


_READ_NO_VALUES = frozenset(
    {"size", "sym_size", "numel", "sym_numel", "dim", "len", "stride", "sym_stride", "shape_as_tensor", "shape"}
    | {"dtype", "device", "layout", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_contiguous", "requires_grad"}
    | {"is_floating_point", "is_complex", "is", "isnot", "isinstance", "assert_tensor_metadata"}
    | {"zeros_like", "ones_like", "empty_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_empty"}
)
_READ_THE_FIRST = ("type_as", "expand_as", "view_as", "reshape_as")


@dataclass
class Flow:
    """Which of a request's inputs each variable's values follow from, as `Origins` has it for ONNX."""

    graph: TorchGraph
    _names: defaultdict[Variable, frozenset[str]] = field(default_factory=lambda: defaultdict(frozenset))
    _bases: dict[Variable, Variable] = field(default_factory=dict)  # of views

    def __post_init__(self) -> None:
        self._names.update({variable: frozenset([name]) for variable, name in self.graph.inputs.items()})
        self._follow(self.graph.calls)

    def of(self, *arguments: object) -> frozenset[str]:
        names: frozenset[str] = frozenset()
        for variable in variables_in(arguments):
            names |= self._names[variable] | self._names[self._base_of(variable)]
        return names

    def calls_for(self, wanted: Iterable[Variable]) -> list[Call]:
        """All that these variables follow from, with what writes to any of that in place."""
        needed = set(wanted)
        kept: dict[Call, None] = {}
        while True:
            count = len(kept)
            for call in reversed(self.graph.calls):
                if call not in kept and self._contributes(call, needed):
                    kept[call] = None
                    needed.update(variable for one in call.with_inner() for variable in one.reads)
            if len(kept) == count:
                return list(kept)

    def _contributes(self, call: Call, needed: set[Variable]) -> bool:
        written = [self._base_of(one.reads[0]) for one in call.with_inner() if one.writes and one.reads]
        return not needed.isdisjoint([*call.results, *written])

    def _base_of(self, variable: Variable) -> Variable:
        return self._bases.get(variable, variable)

    def _follow(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._follow(call.inner)
            if call.carried:
                self._add(call.carried, self.of(*call.reads))
                self._follow(call.inner)
            if call.name in _READ_NO_VALUES or not call.reads:
                continue
            names = self.of(call.reads[0]) if call.name in _READ_THE_FIRST else self.of(*call.reads)
            self._add(call.results, names)
            if call.gives_a_view:
                self._bases.update(dict.fromkeys(call.results, self._base_of(call.reads[0])))
            if call.writes:
                self._add([self._base_of(call.reads[0])], names)

    def _add(self, variables: Iterable[Variable], names: frozenset[str]) -> None:
        for variable in variables:
            self._names[variable] |= names


def variables_in(arguments: Iterable[object]) -> Iterator[Variable]:
    for argument in arguments:
        if isinstance(argument, Variable):
            yield argument
        elif isinstance(argument, (list, tuple)):
            yield from variables_in(argument)
