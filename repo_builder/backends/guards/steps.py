"""Write the graphs that see each request alone: the guard before the network, and the verdict after it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from repo_builder.backends import guards
from repo_builder.backends.guards import FILE, GUARD, VERDICT, slices
from repo_builder.backends.guards.origins import is_refusal
from repo_builder.backends.guards.sizes import Size, Sizes
from repo_builder.backends.guards.slices import Slice
from repo_builder.backends.onnx import graphs
from repo_builder.backends.onnx.graphs import Nodes
from repo_builder.domain import Signature, TensorSpec


@dataclass
class Checks:
    """A graph of refusals, which has yet to be given its outputs."""

    model: ir.Model
    inputs: dict[str, ir.Value]  # by name; it may not read them all
    add: Nodes = field(default_factory=lambda: Nodes("build_repo.step"))

    @classmethod
    def of_file(cls, file: Path, signature: Signature) -> "Checks":
        """Those of a guard that was written before, or none if there is no such file."""
        if not file.exists():
            graph = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name=GUARD)
            return cls(
                ir.Model(graph, ir_version=8), {spec.name: ir.Value(name=spec.name) for spec in signature.inputs}
            )
        model = ir.load(file)
        inputs = {spec.name: ir.Value(name=spec.name) for spec in signature.inputs}
        return cls(model, inputs | {str(value.name): value for value in model.graph.inputs}, Nodes("build_repo.more"))

    def passed(self) -> ir.Value:
        """[1], once every refusal has let the request through."""
        ones = [node.outputs[0] for node in (*self.model.graph, *self.add.nodes) if is_refusal(node)]
        return reduce(lambda first, second: self.add("Mul", first, second), ones, self.add("Identity", [1]))

    def read(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in specs if self.inputs[spec.name].uses())

    def save(self, signature: Signature, outputs: Sequence[ir.Value], folder: Path) -> None:
        graph = self.model.graph
        graph.extend(self.add.nodes)
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        graph.inputs.clear()
        graph.inputs.extend(self.inputs[spec.name] for spec in signature.inputs)
        graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        folder.mkdir(exist_ok=True)
        graphs.save_as(self.model, signature, folder / FILE)


@dataclass
class Cutter:
    """Cuts refusals out of a graph, with all that decides them."""

    model: ir.Model
    sizes: Sizes
    signature: Signature
    folder: Path  # the artifact's

    @cached_property
    def costly(self) -> set[ir.Value]:
        return slices.costly_values(self.model.graph)

    def slice_of(self, wanted: Sequence[ir.Node], evidence: Collection[ir.Value] = ()) -> Slice:
        """Back to the request, to the evidence, and to those shapes of costly values that the request tells."""

        def is_end(value: ir.Value) -> bool:
            return value in evidence or self._shape_in(value) is not None

        return slices.slice_of([refusal.outputs[0] for refusal in wanted], is_end)

    def write_guard(self, wanted: Sequence[ir.Node]) -> tuple[str, ...]:
        """Returns the inputs that it reads, from the one that it hands on, which is the cheapest to copy."""
        checks = self._cut(wanted, {})
        inputs = tuple(sorted(checks.read(self.signature.inputs), key=_cost_of_a_copy))
        handed_on = checks.add.after(checks.inputs[inputs[0].name], checks.passed())
        signature = replace(self.signature, inputs=inputs, outputs=(guards.checked(inputs[0]),))
        checks.save(signature, [handed_on], self.folder / GUARD)
        return tuple(spec.name for spec in inputs)

    def cut_verdict(self, wanted: Sequence[ir.Node], evidence: Mapping[ir.Value, TensorSpec]) -> Checks:
        """While the graph still has them. `write_verdict` needs the network, which is made by taking them out."""
        return self._cut(wanted, {value: spec.name for value, spec in evidence.items()})

    def write_verdict(
        self, checks: Checks, evidence: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
    ) -> tuple[str, ...]:
        """Returns the request's inputs that it reads. Each answer waits, since a client may ask for only one."""
        answers = guards.unchecked(outputs)
        checks.inputs |= {spec.name: ir.Value(name=spec.name) for spec in answers}
        passed = checks.passed()
        handed_on = [checks.add.after(checks.inputs[spec.name], passed) for spec in answers]
        read = checks.read(self.signature.inputs)
        signature = replace(self.signature, inputs=(*read, *evidence, *answers), outputs=tuple(outputs))
        checks.save(signature, handed_on, self.folder / VERDICT)
        return tuple(spec.name for spec in read)

    def _cut(self, wanted: Sequence[ir.Node], evidence: Mapping[ir.Value, str]) -> Checks:
        part = self.slice_of(wanted, evidence)
        originals = list(dict.fromkeys([*self.model.graph.inputs, *part.ends]))
        model = slices.copy_of(self.model, part, originals)
        copies = dict(zip(originals, model.graph.inputs, strict=True))
        checks = Checks(model, {str(value.name): copies[value] for value in self.model.graph.inputs})
        for value in part.ends:
            if value in evidence:
                copies[value].shape = None
                checks.inputs[evidence[value]] = copies[value]
            elif (shape := self._shape_in(value)) is not None:
                sizes = [size.computed(checks.add, checks.inputs) for size in shape]
                copies[value].replace_all_uses_with(checks.add("Concat", *sizes, axis=0))
        return checks

    def _shape_in(self, value: ir.Value) -> list[Size] | None:
        """If this is the shape of a costly value, and follows from the request's."""
        node = value.producer()
        if node is None or node.op_type != "Shape" or node.inputs[0] not in self.costly:
            return None
        assert node.inputs[0] is not None
        shape = self.sizes.shape_of(node.inputs[0]) or []
        return shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")] or None


def _cost_of_a_copy(spec: TensorSpec) -> tuple[bool, int]:
    return spec.dtype == "object", math.prod(spec.opt_shape[1:] or [abs(size) for size in spec.shape])
