"""Built models that are joined into one. The user's own models, called in turn, are the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.domain.pipeline import Port, WiredStep
from repo_builder.interfaces import Exported, Input, Job, LoadedModel, Parameters, Route, Source, Title, Weights, When
from repo_builder.interfaces.model import Triple
from repo_builder.interfaces.pipeline import NativeMember, Pipeline
from repo_builder.options import LEAST_CAPABILITY, PRECISIONS, ModelOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import shared_rows
from repo_builder.runtime.structure import Array, Arrays, from_array
from repo_builder.runtime.values import string_kind, to_array, to_strings


@dataclass(frozen=True)
class InTurn:
    """The pipeline as a function of its tensors. Between the steps, they have their shapes on the wire."""

    pipeline: Pipeline
    natives: Mapping[str, NativeMember]  # by the steps' `model`

    def __call__(self, *args: object, **kwargs: object) -> object:
        wiring = self.pipeline.wiring
        given = dict(zip(wiring.inputs, args, strict=False)) | kwargs
        shared = {name: self._received(name, given[name], port) for name, port in wiring.inputs.items()}
        for step in wiring.steps:
            shared |= self._run(step, shared)
        answer = {name: self._returned(shared[name], port) for name, port in wiring.outputs.items()}
        if self.answers_in_json:
            return next(iter(answer.values()))
        return answer

    @property
    def answers_in_json(self) -> bool:
        return any(port.node["form"] == "json" for port in self.pipeline.wiring.outputs.values())

    def shape_for_clients(self, port: Port) -> tuple[int, ...]:
        """Only a batched model can drop the second axis of a column for its clients."""
        if self.pipeline.is_batched:
            return port.spec.shape
        return port.wire_shape

    def _received(self, name: str, value: object, port: Port) -> Array:
        array = np.atleast_1d(to_strings(value, name) if string_kind(value) else to_array(value, name))
        if port.is_a_column and self.pipeline.is_batched:
            return array[..., None]
        return array

    def _run(self, step: WiredStep, shared: Arrays) -> Arrays:
        inputs = {}
        for name, port in step.takes:
            array = shared[name]
            if not port.admits(array.dtype.name, array.shape):
                raise ValueError(f"{name} is {array.dtype} {list(array.shape)}, and {step.step} takes it as {port}")
            inputs[port.spec.name] = array[:, 0] if port.is_a_column else array
        self._check_rows(step, inputs)
        answer = self.natives[step.step.model].call(inputs)
        outputs = {}
        for name, port in step.gives:
            array = answer[port.spec.name]
            outputs[name] = array[:, None] if port.is_a_column else array
        return outputs

    def _check_rows(self, step: WiredStep, inputs: Arrays) -> None:
        """A batched pipeline holds its own requests to its steps' limit."""
        most = self.pipeline.members[step.step.model].serving.max_batch_size
        rows = shared_rows(inputs) or 0
        if not self.pipeline.is_batched and 0 < most < rows:
            raise ValueError(f"{step.step} gets {rows} rows, and takes at most {most}; raise its batch_sizes")

    def _returned(self, array: Array, port: Port) -> object:
        """Text is decoded, so that `connect` gives it back as the step's own model does."""
        if port.node["form"] == "json":
            return from_array(port.node, array, as_torch=False)
        if port.is_a_column and self.pipeline.is_batched:
            array = array[:, 0]
        if port.node["form"] == "str":
            return from_array({**port.node, "rank": array.ndim, "holder": "O"}, array, as_torch=False)
        return array


def _open(given: object) -> InTurn | None:
    if not isinstance(given, Pipeline):
        return None
    return InTurn(given, natives={})


def _parameters(model: InTurn) -> Parameters:
    names = list(model.pipeline.wiring.inputs)
    return Parameters(names, names, names)


def _adapt(loaded_model: LoadedModel, options: ModelOptions) -> LoadedModel:
    pipeline: Pipeline = loaded_model.model.pipeline
    model = InTurn(pipeline, {name: member.load_native() for name, member in pipeline.members.items()})
    members = [native.loaded_model for native in model.natives.values()]
    inputs = tuple(_input(name, port, model) for name, port in pipeline.wiring.inputs.items())
    contents = {}
    for name, port in pipeline.wiring.inputs.items():
        if content := model.natives[port.step.model].loaded_model.io.contents.get(port.spec.name):
            contents[name] = content
    io = replace(
        loaded_model.io,
        names={"inputs": list(pipeline.wiring.inputs), "outputs": list(pipeline.wiring.outputs)},
        inputs=inputs,
        open_axes=tuple(_open_axes(inputs)),
        as_json=model.answers_in_json,
        contents=contents,
    )
    source = replace(SOURCE, forks=all(member.source.forks for member in members))
    loaded_model = replace(loaded_model, model=model, source=source, io=io)
    if loaded_model.samples.has_loader or options.dataloader:
        return loaded_model
    return _with_the_first_steps_samples(loaded_model)


def _input(name: str, port: Port, model: InTurn) -> Input:
    dtype = port.spec.dtype
    if dtype == "object":
        dtype = "str" if port.node["form"] == "str" else "bytes"
    return Input(name, dtype, model.shape_for_clients(port))


def _open_axes(inputs: tuple[Input, ...]) -> Iterator[tuple[str, int]]:
    """The pipeline takes every size that its steps take, whatever sizes its samples have."""
    for spec in inputs:
        for axis, size in enumerate(spec.shape or ()):
            if axis and size < 0:
                yield spec.name, axis


def _with_the_first_steps_samples(loaded_model: LoadedModel) -> LoadedModel:
    """If that step takes all of the pipeline's inputs. Otherwise they are made up."""
    model: InTurn = loaded_model.model
    wiring = model.pipeline.wiring
    first = wiring.steps[0]
    ports = dict(first.takes)
    native = model.natives[first.step.model]
    if ports.keys() != wiring.inputs.keys() or native.loaded_model.samples.made_up:
        return loaded_model

    def as_given(array: Array, port: Port) -> object:
        if len(model.shape_for_clients(port)) > array.ndim:
            array = array[:, None]
        if port.node["form"] == "str":
            return from_array({**port.node, "rank": array.ndim, "holder": "O"}, array, as_torch=False)
        return array

    triples: list[Triple] = []
    for title, inputs in native.samples:
        if all(port.spec.name in inputs for port in ports.values()):
            sample = {name: as_given(inputs[port.spec.name], port) for name, port in ports.items()}
            triples.append((Title(title), sample, None))
    note = f"The pipeline has no dataloader, so its samples are those of {first.step.model}."
    return replace(loaded_model.with_loader(triples), notes=(*loaded_model.notes, note))


def _weights(model: InTurn) -> Weights:
    of_members = [native.loaded_model.weights for native in model.natives.values()]
    return Weights(
        size=sum(weights.size or 0 for weights in of_members),
        arrays=[array for weights in of_members for array in weights.arrays],
        bfloat16=any(weights.bfloat16 for weights in of_members),
    )


def _identity(native: NativeModel, _: Arrays) -> object:
    """A release's id covers all its files and configs."""
    pipeline: Pipeline = native.model.pipeline
    steps = [repr(step.step) for step in pipeline.wiring.steps]
    return steps, [member.release_id for member in pipeline.members.values()]


def _joined(*, shares_cores: bool) -> Callable[[Job], Exported]:
    return lambda job: Exported((job.network.loaded_model.model.pipeline, shares_cores))


def _routes() -> Iterator[Route]:
    """A build asks for the two of its least precise member."""
    for precision in PRECISIONS:
        when = When()
        if precision in ("tf32", "fp8"):  # the others run on a CPU too
            when = When(devices=("gpu",), least_capability=LEAST_CAPABILITY[precision])
        yield Route("", _joined(shares_cores=False), precision, when=when)
        yield Route("tuned", _joined(shares_cores=True), precision, when=when)


SOURCE = Source(
    name="pipeline",
    noun="a pipeline",
    open=_open,
    parameters=_parameters,
    adapt=_adapt,
    identity=_identity,
    weights=_weights,
    exports={"members": tuple(_routes())},
)
