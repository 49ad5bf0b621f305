"""Run the gate against a model on somebody's running Triton, whoever wrote its config."""

from __future__ import annotations

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, UserCheck
from repo_builder.client.served import find_model
from repo_builder.commands import idle_flags
from repo_builder.commands.adoption import flow, layout
from repo_builder.commands.model import inspect
from repo_builder.domain import Case, Signature, StageCheck, TensorSpec, Turn, count
from repo_builder.errors import BuildError, UsageError
from repo_builder.folders.placement import ANY_ROWS
from repo_builder.inspection.loading.loading import load
from repo_builder.inspection.loading.model_file import Given, check_source
from repo_builder.interfaces import AdoptedFolder
from repo_builder.kinds import check_served
from repo_builder.lab.admission import is_bounded
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.triton.client import Client, Model, RequestError
from repo_builder.triton.config import PRECISION_PARAMETER
from repo_builder.worker.parent import Worker

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelInput, ModelOutput

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteCheck:
    check: StageCheck
    server_version: str
    notes: tuple[str, ...]
    failing_input: Path | None


def check_remote(path: Path | str, options: BuildOptions, client: Client, version: str) -> RemoteCheck:
    check_source(path, options)
    server_version = client.server_version()
    model = find_model(client, options.name, version)
    options = replace(options, concurrency=1)
    if max_batch := _largest_batch(model):  # what is served decides which batch sizes must be right
        options = replace(options, batch_sizes=(*(size for size in options.batch_sizes if size < max_batch), max_batch))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        worker = stack.enter_context(Worker(options.step_timeout))
        log.info("Inspecting the native model")
        given: Given = path
        if isinstance(path, Path) and layout.is_model_folder(path):
            given = stack.enter_context(flow.serving_a_copy(path, options, folder))
        # The model keeps its type as in a build for a GPU, but leaves the GPU's memory to the server.
        native_options = replace(options, for_gpu=_is_on_a_gpu(model), device="cpu")
        handles, reference, _ = inspect(worker, worker.hold(load, given, native_options), native_options, folder)
        _refuse_another_kind(model, reference.signature)
        gate = _gate_for(model, Gate.of(reference, CaseStore.of(folder), options))
        if isinstance(given, AdoptedFolder):
            gate = replace(gate, merges_as_written=any("dynamic_batching" in one for one in given.configs.values()))

        log.info("Checking %s at %s (Triton %s)", options.name, client.url, server_version)
        check, notes = _check(model, gate, handles.ask_user)
        if check.note:
            notes.append(f"{options.name} {check.note}")
        if check.merged is False and not check.fault:
            notes.append("The server merged none of the concurrent requests, so merging was not checked.")
        failing_input = _save_failing_input(gate, check)
        if check.fault:
            client.server_version()  # a server that went away is not a wrong model
    return RemoteCheck(check, server_version, tuple(notes), failing_input)


def _largest_batch(model: Model) -> int:
    """An adopted model that takes any number of rows merges them only up to its preferred size."""
    if model.config.max_batch_size != ANY_ROWS:
        return int(model.config.max_batch_size)
    sizes = [size for one in (model, *model.steps()) for size in one.config.dynamic_batching.preferred_batch_size]
    return int(max(sizes, default=max(BuildOptions.batch_sizes)))


def _is_on_a_gpu(model: Model) -> bool:
    groups = [group for one in (model, *model.steps()) for group in one.config.instance_group]
    return any(group.kind in (group.KIND_GPU, group.KIND_MODEL) for group in groups)


def _refuse_another_kind(model: Model, signature: Signature) -> None:
    if model.keeps_state != signature.kind.in_sequences:
        has = "has" if model.keeps_state else "has no"
        raise UsageError(f"the served model {has} sequence_batching. Pass --state exactly as its build did.")
    if model.config.model_transaction_policy.decoupled != signature.kind.is_decoupled:
        raise UsageError("only one of the served model and the native one generates text. Check --name and --model.")


def _gate_for(model: Model, gate: Gate) -> Gate:
    """A build notes the precision in the config. For any other model, stating a lossy gate says that it is lossy."""
    if PRECISION_PARAMETER in model.config.parameters:
        return gate.at(model.config.parameters[PRECISION_PARAMETER].string_value)
    return replace(gate, lossy=bool(idle_flags.lower_precision_gates(gate.options)))


def _check(model: Model, gate: Gate, ask_user: UserCheck) -> tuple[StageCheck, list[str]]:
    """The verdict on the cases that the served config admits, and notes on how it was reached."""
    reference = gate.reference
    batching_step = _batching_step(model)
    adapted = _Adapted(replace(model, batcher=batching_step), reference.signature)
    cases = [case for case in reference.cases if case.kind == "sample" or adapted.admits(case)]
    if is_bounded(model):
        cases = [case for case in cases if case.kind == "sample" or not case.far]

    notes = [*reference.notes, *adapted.notes]
    if not gate.lossy and (idle := idle_flags.lower_precision_gates(gate.options)):
        notes.append(f"{' and '.join(idle)} had no effect, since the served model is at full precision.")
    if left_out := len(reference.cases) - len(cases):
        notes.append(f"The served config does not admit the shapes of {count(left_out, 'probe')}, which were left out.")

    merges_up_to = 0
    if batching_step or model.config.HasField("dynamic_batching"):
        merges_up_to = _largest_batch(model)
    if merges_up_to > 1 and not reference.signature.batched:
        reason = reference.signature.batching
        fault = f"the server merges requests, which is unsafe because {reason}. Set max_batch_size: 0"
        return StageCheck("served", 0, fault=fault), notes
    return check_served(gate, adapted, cases, merges_up_to, ask_user), notes


def _save_failing_input(gate: Gate, check: StageCheck) -> Path | None:
    for case in gate.reference.all_cases:
        if case.id == check.failed_case:
            saved = Path(tempfile.mkdtemp(prefix="build-repo-check-"), "failing-input.npz")
            shutil.copyfile(gate.store.inputs_file(case), saved)
            return saved
    return None


def _batching_step(model: Model) -> str | None:
    """An ensemble merges nothing itself, so its steps' statistics are the ones that tell."""
    merging = (step for step in model.steps() if step.config.HasField("dynamic_batching") or step.keeps_state)
    return next((step.name for step in merging), None)


class _Adapted:
    """The served model, under the signature's names and ranks."""

    def __init__(self, model: Model, signature: Signature) -> None:
        self._model = model
        self._signature = signature
        self.notes: list[str] = []
        # The served tensor for each of the signature's.
        self._inputs = self._pair("inputs", signature.on_the_wire(signature.inputs), model.config.input)
        self._outputs = self._pair("outputs", signature.on_the_wire(signature.outputs), model.config.output)

    def _pair(
        self, side: str, specs: Sequence[TensorSpec], served: Sequence[ModelInput | ModelOutput]
    ) -> dict[str, ModelInput | ModelOutput]:
        """By name if the server has all of ours, and otherwise in order."""
        names = [spec.name for spec in specs]
        by_name = {tensor.name: tensor for tensor in served}
        if set(names) <= by_name.keys():
            return {name: by_name[name] for name in names}
        if self._signature.kind.is_decoupled and by_name.keys() <= set(names):  # it was built with fewer fields
            return by_name
        if len(names) != len(by_name):
            raise BuildError(
                f"the served model has the {side} {list(by_name)}, and the native one {names}. "
                "Check --name, or name the tensors in get_model()."
            )
        self.notes.append(f"The {side} {names} were paired, in order, with the served {list(by_name)}.")
        return dict(zip(names, served, strict=True))

    def _wire_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A batched tensor with one number a row has a second axis on the wire."""
        if self._model.config.max_batch_size and len(shape) == 1 and list(self._inputs[name].dims) == [1]:
            return *shape, 1
        return shape

    def admits(self, case: Case) -> bool:
        shapes = zip(self._signature.inputs, case.shapes, strict=True)
        return all(self._takes(spec.name, shape) for spec, shape in shapes if self._signature.is_on_the_wire(spec.name))

    def _takes(self, name: str, native_shape: tuple[int, ...]) -> bool:
        if name not in self._inputs:
            return not native_shape
        shape = self._wire_shape(name, native_shape)
        max_batch = self._model.config.max_batch_size
        if max_batch and shape:
            if shape[0] > max_batch:
                return False
            shape = shape[1:]
        return all(dim in (-1, size) for dim, size in zip(self._inputs[name].dims, shape, strict=False))

    def _send(self, inputs: Arrays) -> Arrays:
        return {
            self._inputs[name].name: array.reshape(self._wire_shape(name, array.shape))
            for name, array in inputs.items()
        }

    def _receive(self, answer: Arrays) -> Arrays:
        outputs = {}
        for spec in self._signature.on_the_wire(self._signature.outputs):
            array = answer.get(self._outputs[spec.name].name)
            if array is None:
                continue
            if len(spec.shape) == 1 and array.shape[1:] == (1,):
                array = array[:, 0]
            outputs[spec.name] = array
        return outputs

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._receive(self._model(self._send(inputs)))

    def together(self, requests: Sequence[Arrays]) -> list[Arrays]:
        return [self._receive(answer) for answer in self._model.together([self._send(inputs) for inputs in requests])]

    def outcomes(self, requests: Sequence[Arrays], turns: Sequence[Turn] = ()) -> list[Arrays | RequestError]:
        outcomes = self._model.outcomes(list(map(self._send, requests)), turns)
        return [one if isinstance(one, RequestError) else self._receive(one) for one in outcomes]

    def statistics(self) -> Any:
        return self._model.statistics()

    def is_ragged(self) -> bool:
        return self._model.is_ragged()

    def generate(self, requests: Sequence[Arrays]) -> list[list[Arrays] | Exception]:
        return self._model.generate(requests)

    def stream(self, inputs: Arrays) -> Generator[Arrays, None, None]:
        return self._model.stream(inputs)
