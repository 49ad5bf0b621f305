"""How a pipeline's models are joined: which tensor goes where, and whether it fits there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from repo_builder.domain.signature import Signature, TensorSpec
from repo_builder.options.pipeline import PipelineError, PipelineStep, check_joined, in_running_order, nearest
from repo_builder.runtime.structure import Node, tensors


@dataclass(frozen=True)
class Port:
    """One tensor of one step."""

    step: PipelineStep
    spec: TensorSpec  # under the model's own name
    node: Node  # in the model's call structure
    is_batched: bool

    @property
    def is_a_column(self) -> bool:
        """Whether it has one value for each row of a batch, and so travels with a second axis of 1."""
        return self.is_batched and len(self.spec.shape) == 1

    @property
    def wire_shape(self) -> tuple[int, ...]:
        if self.is_a_column:
            return -1, 1
        return self.spec.shape

    def admits(self, dtype: str, wire_shape: Sequence[int]) -> bool:
        """A size that varies on either side may fit. The samples then show whether it does."""
        if dtype != self.spec.dtype or len(wire_shape) != len(self.wire_shape):
            return False
        return all(
            ours == theirs or -1 in (ours, theirs) for ours, theirs in zip(self.wire_shape, wire_shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.spec.name}, {self.spec.dtype.replace('object', 'strings')} {list(self.wire_shape)}"


@dataclass(frozen=True)
class WiredStep:
    step: PipelineStep
    #: Each tensor that it takes and gives, after the pipeline's name for it. It may take one tensor twice.
    takes: tuple[tuple[str, Port], ...]
    gives: tuple[tuple[str, Port], ...]


@dataclass(frozen=True)
class Wiring:
    steps: tuple[WiredStep, ...]  # in running order
    inputs: dict[str, Port]  # each as the first step that takes it has it, with the sizes that any step fixes
    outputs: dict[str, Port]


def wire(steps: Sequence[PipelineStep], signatures: Mapping[str, Signature]) -> Wiring:
    """`signatures` are by the steps' `model`."""
    named = [_with_every_name(step, signatures[step.model]) for step in steps]
    check_joined(named)
    wired = [_wired(step, signatures[step.model]) for step in in_running_order(named)]
    given = {name: port for step in wired for name, port in step.gives}
    inputs: dict[str, Port] = {}
    for step in wired:
        for name, taker in step.takes:
            if name in given:
                _check_fit(name, given[name], "gives", taker)
            elif name in inputs:
                _check_fit(name, inputs[name], "takes", taker)
                inputs[name] = _narrowed(inputs[name], taker)
            else:
                inputs[name] = taker
    taken = {name for step in wired for name, _ in step.takes}
    outputs = {name: port for name, port in given.items() if name not in taken}
    _check_json_is_alone(outputs)
    return Wiring(tuple(wired), inputs, outputs)


def _with_every_name(step: PipelineStep, signature: Signature) -> PipelineStep:
    """Where the step has no table of names, its tensors keep their own."""
    required = [spec.name for spec in signature.inputs if not spec.optional]
    inputs = step.inputs or {name: name for name in required}
    outputs = step.outputs or {spec.name: spec.name for spec in signature.outputs}
    _check_known(step, "input", inputs, signature.inputs)
    _check_known(step, "output", outputs, signature.outputs)
    if missing := [name for name in required if name not in inputs]:
        raise PipelineError(f"{step} also needs {', '.join(missing)}. Add that to its `inputs`.")
    return replace(step, inputs=inputs, outputs=outputs)


def _check_known(step: PipelineStep, side: str, names: Mapping[str, str], specs: Sequence[TensorSpec]) -> None:
    known = [spec.name for spec in specs]
    for name in names:
        if name not in known:
            raise PipelineError(
                f"{step} has no {side} {name}, only {', '.join(known)}. In `{side}s`, the model's own name comes "
                f"before the =.{nearest(name, known)}"
            )


def _wired(step: PipelineStep, signature: Signature) -> WiredStep:
    def ports(names: Mapping[str, str] | None, specs: Sequence[TensorSpec], tree: Node) -> tuple[tuple[str, Port], ...]:
        assert names is not None
        nodes = {node["name"]: node for _, node in tensors(tree)}
        used = [spec for spec in specs if spec.name in names]
        return tuple((names[spec.name], Port(step, spec, nodes[spec.name], signature.batched)) for spec in used)

    takes = ports(step.inputs, signature.inputs, signature.layout["call"])
    gives = ports(step.outputs, signature.outputs, signature.layout["result"])
    return WiredStep(step, takes, gives)


def _check_fit(name: str, first: Port, verb: str, taker: Port) -> None:
    if not taker.admits(first.spec.dtype, first.wire_shape):
        raise PipelineError(
            f"{name} does not fit: {first.step} {verb} it as {first}, and {taker.step} takes it as {taker}. "
            "Put a model that converts it between them."
        )


def _narrowed(port: Port, other: Port) -> Port:
    if port.is_a_column:
        return port
    shape = tuple(max(sizes) for sizes in zip(port.wire_shape, other.wire_shape, strict=True))
    return replace(port, spec=replace(port.spec, shape=shape))


def _check_json_is_alone(outputs: Mapping[str, Port]) -> None:
    """A model's answer is JSON either whole or not at all."""
    for name, port in outputs.items():
        if port.node["form"] == "json" and len(outputs) > 1:
            other_name, other = next(pair for pair in outputs.items() if pair[0] != name)
            raise PipelineError(
                f"{port.step} gives {name} as JSON, which must be a pipeline's only output, and {other.step} gives "
                f"{other_name}. Add a step that joins them, or leave one out of `outputs`."
            )
