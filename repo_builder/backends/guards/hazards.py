"""Find where an ONNX graph can raise on a request's values, and put a named refusal in front of each such place.

After this, all that can fail is a refusal. `of_onnx` then moves those out of the step that merges.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends.guards import operators, refusals
from repo_builder.backends.guards.bounds import Integers, is_whole
from repo_builder.backends.guards.operators import Lookup
from repo_builder.backends.guards.origins import REFUSED, Origins, in_words, is_refusal, source_of, subgraphs_of
from repo_builder.backends.guards.sizes import Size, Sizes
from repo_builder.backends.onnx import graphs
from repo_builder.backends.onnx.graphs import INT64, Nodes

_LEAST_OPSET = 11  # that has every operator of the checks


@dataclass(frozen=True)
class Gate:
    """An operand that waits for a check."""

    gated: ir.Value  # as the operator reads it
    harmless: ir.Value  # the same, with something safe at each place where the check would refuse


@dataclass(frozen=True)
class Check:
    refusal: ir.Node
    gate: Gate | None = None
    is_stated: bool = False  # the graph had this refusal already
    is_fatal: bool = False  # without it, the fault would end the server

    @property
    def can_wait(self) -> bool:
        """Whether the network can run to its end on a request that this would refuse."""
        return self.is_stated or self.gate is not None


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # what can fail, and has no check


def prepared(model: ir.Model) -> ir.Model:
    """With no functions of its own, and every value named and, as far as ONNX knows, typed."""
    if model.opset_imports.setdefault("", 17) < _LEAST_OPSET:
        model = graphs.with_opset(model, _LEAST_OPSET)
    if model.functions:
        model = passes.InlinePass()(model).model
    for step in (passes.NameFixPass(), passes.ShapeInferencePass(strict_mode=False)):
        model = step(model).model
    return model


def with_checks(model: ir.Model, sizes: Sizes, *, indexes_safely: bool = False) -> Findings:
    """Change a `prepared` graph. `indexes_safely` if its source vouches for every index and size."""
    search = _Search(model.graph, sizes, indexes_safely)
    checks = list(search.checks_in(model.graph))
    return Findings(checks, search.obstacles)


def outside(add: Nodes, places: ir.Value, end: ir.Value, *, wraps: bool) -> ir.Value:
    """Which of these int64 are no places on an axis that ends there."""
    too_low = add("Less", places, add("Neg", end) if wraps else np.array(0))
    return add("Or", too_low, add("Not", add("Less", places, end)))


def index_refusal(places: ir.Value, names: frozenset[str], end: int | None, *, wraps: bool) -> str:
    allowed = "within the axis that they select from"
    if end is not None:
        allowed = f"from {-end if wraps else 0} to {end - 1}"
    if source_of(places).is_graph_input():
        return f"{REFUSED}the indices in {in_words(names)} must be {allowed}"
    return f"{REFUSED}the indices that the model computes from {in_words(names)} must be {allowed}"


def division_refusal(names: frozenset[str]) -> str:
    return f"{REFUSED}{in_words(names)} must not make the model divide an integer by 0, or beyond its range"


class _Search:
    def __init__(self, graph: ir.Graph, sizes: Sizes, indexes_safely: bool) -> None:
        self.obstacles: list[str] = []
        self._origins = Origins(graph)
        self._sizes = sizes
        self._integers = Integers(sizes)
        self._indexes_safely = indexes_safely
        self._never_negative = refusals.kept_from_being_negative(graph)
        self._numbers = itertools.count()

    def checks_in(self, graph: ir.Graph) -> Iterator[Check]:
        for node in list(graph):
            if is_refusal(node):
                yield from self._stated(node)
                continue
            if node.op_type in ("Div", "Mod"):
                yield from self._of_division(node)
            yield from self._within(node)
            if not self._indexes_safely:
                yield from self._of_operator(node)

    def _stated(self, refusal: ir.Node) -> Iterator[Check]:
        names = self._origins.of(refusal.inputs[1])
        text = str(refusal.name).removeprefix(REFUSED)
        if names and not any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text) for name in names):
            refusal.name = f"{REFUSED}in {in_words(names)}: {text}"
        if refusals.concerns_others(refusal, self._origins):
            yield Check(refusal, is_stated=True)

    def _within(self, node: ir.Node) -> Iterator[Check]:
        """A check in a branch or a loop cannot be taken out of it, so the whole node is tried."""
        inner = [check for graph in subgraphs_of(node) for check in self.checks_in(graph)]
        if inner:
            yield Check(self._trial(node, str(inner[0].refusal.name)), is_fatal=any(one.is_fatal for one in inner))

    def _of_operator(self, node: ir.Node) -> Iterator[Check]:
        for lookup in operators.lookups_of(node):
            yield from self._of_lookup(node, lookup)
        if names := self._origins.of(*operators.sizing_operands(node)):
            self.obstacles.append(f"the values in {in_words(names)} decide the size of what its {node.op_type} gives")
        operands, needs = operators.doubtful_operands(node)
        if names := self._origins.of(*operands):
            node.name = f"{REFUSED}{in_words(names)} {needs}"
            yield Check(self._trial(node, node.name))

    def _of_lookup(self, node: ir.Node, lookup: Lookup) -> Iterator[Check]:
        places = node.inputs[lookup.position]
        table = node.inputs[lookup.table]
        names = self._origins.of(places)
        if not names or places is None or table is None:
            return
        axes = self._axes(places, lookup)
        if not axes:
            self.obstacles.append(f"its {node.op_type} takes indices of an unknown form from {in_words(names)}")
            return
        if self._are_safe(places, table, axes, lookup):
            return
        wraps = lookup.wraps and source_of(places, refusals.KEEP_ALL) not in self._never_negative
        beyond = int(lookup.are_lengths)
        add = self._nodes()
        end = add("Concat", *(self._end(add, table, axis, beyond) for axis in axes), axis=0)
        if not lookup.has_columns:
            end = add("Squeeze", end)
        stated = Sizes.stated(table, axes[0]) if len(axes) == 1 else None
        text = index_refusal(places, names, stated and stated + beyond, wraps=wraps)
        faults = outside(add, add("Cast", places, to=INT64), end, wraps=wraps)
        yield Check(*_gated(add, node, lookup.position, faults, text, instead=0))

    def _axes(self, places: ir.Value, lookup: Lookup) -> Sequence[int]:
        """Of the table."""
        if not lookup.has_columns:
            return [lookup.axis]
        columns = self._sizes.of(places, -1)
        if columns is None or columns.axes:
            return []
        return range(lookup.axis, lookup.axis + columns.factor)

    def _are_safe(self, places: ir.Value, table: ir.Value, axes: Sequence[int], lookup: Lookup) -> bool:
        columns: Sequence[ir.Value | None] = [places] * len(axes)
        joined = source_of(places, ["Identity"]).producer()
        if joined and joined.op_type == "Concat" and len(joined.inputs) == len(axes) > 1:
            last = {-1, len(places.shape or ()) - 1}
            if joined.attributes.get_int("axis") in last:
                columns = joined.inputs
        for column, axis in zip(columns, axes, strict=True):
            if column is None or not self._origins.of(column):
                continue
            bounds = self._integers.bounds_of(column)
            size: Size | None = self._sizes.of(table, axis) if bounds.are_narrow else None
            if not (size and bounds.lie_within(size, wraps=lookup.wraps)):
                return False
        return True

    @staticmethod
    def _end(add: Nodes, table: ir.Value, axis: int, beyond: int) -> ir.Value:
        stated = Sizes.stated(table, axis)
        return add("Add", add.size(table, axis) if stated is None else [stated], [beyond])

    def _of_division(self, node: ir.Node) -> Iterator[Check]:
        """The processor itself traps on these, and ONNX Runtime 1.19 does not look first."""
        number, divisor = node.inputs
        if number is None or divisor is None or not (is_whole(number) or is_whole(divisor)):
            return
        bounds = self._integers.bounds_of(divisor)
        may_be_zero = self._origins.of(divisor) and bounds.low <= 0 <= bounds.high
        may_overflow = self._origins.of(number, divisor) and bounds.low <= -1 <= bounds.high
        if not (may_be_zero or (may_overflow and bounds.are_narrow)):  # so a size, which has no bounds, is not taken
            return
        add = self._nodes()
        wide = add("Cast", divisor, to=INT64)
        dtype = divisor.dtype or number.dtype
        assert dtype
        is_least = add("Equal", add("Cast", number, to=INT64), np.array(np.iinfo(dtype.numpy()).min, np.int64))
        faults = add("Equal", wide, np.array(0))
        if dtype.is_signed():
            faults = add("Or", faults, add("And", is_least, add("Equal", wide, np.array(-1))))
        text = division_refusal(self._origins.of(divisor) or self._origins.of(number))
        yield Check(*_gated(add, node, 1, faults, text, instead=1, dtype=dtype), is_fatal=True)

    def _trial(self, node: ir.Node, text: str) -> ir.Node:
        """A refusal that never fires itself, and makes the guard run this node on the request alone."""
        add = self._nodes()
        result = node.outputs[0]
        count = add("SequenceLength" if isinstance(result.type, ir.SequenceType) else "Size", result)
        add.one_unless(add("Less", count, [0]), text)
        assert node.graph
        node.graph.insert_after(node, add.nodes)
        return add.nodes[-1]

    def _nodes(self) -> Nodes:
        return Nodes(f"build_repo.check_{next(self._numbers)}")


def _gated(
    add: Nodes,
    node: ir.Node,
    position: int,
    faults: ir.Value,
    text: str,
    instead: int,
    dtype: ir.DataType | None = None,
) -> tuple[ir.Node, Gate]:
    """Have this input of the node wait for a refusal."""
    operand = node.inputs[position]
    assert operand is not None
    one = add.one_unless(add.any(faults), text)
    refusal = add.nodes[-1]
    gated = add.after(operand, one)
    gated.type = operand.type
    gated.shape = operand.shape
    mended = add("Where", faults, np.array(instead), add("Cast", operand, to=INT64))
    harmless = add("Cast", mended, to=int(dtype or operand.dtype or ir.DataType.INT64))
    node.replace_input_with(position, gated)
    assert node.graph is not None
    node.graph.insert_before(node, add.nodes)
    return refusal, Gate(gated, harmless)
