"""Run the gate against a model on somebody's running Triton, whoever wrote its config."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.client.served import find_model
from repo_builder.commands import adopt, idle_flags
from repo_builder.commands.model import inspect
from repo_builder.domain import Case, Signature, StageCheck, TensorSpec, Turn, count
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.loading.loading import load
from repo_builder.inspection.loading.model_file import Given, check_source
from repo_builder.kinds import check_served
from repo_builder.lab.admission import is_bounded
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.servers.choice import choose_launcher
from repo_builder.triton.client import Client, Model
from repo_builder.triton.config import PRECISION_PARAMETER
from repo_builder.worker.parent import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteCheck:
    check: StageCheck
    server_version: str
    notes: tuple[str, ...]
    failing_input: Path | None


def check_remote(path: Path | str, options: BuildOptions, client: Client, version: str) -> RemoteCheck:
    check_source(path, options)
    server_version, model = client.server_version(), find_model(client, options.name, version)
    max_batch = model.config.max_batch_size
    if max_batch:  # what is served decides which batch sizes must be right
        options = replace(options, batch_sizes=(*(size for size in options.batch_sizes if size < max_batch), max_batch))
    options = replace(options, concurrency=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(options.step_timeout) as worker,
        contextlib.ExitStack() as stack,
    ):
        log.info("Inspecting the native model")
        given: Given = path
        if isinstance(path, Path) and adopt.is_model_folder(path):
            given = stack.enter_context(
                adopt.hosted(path, choose_launcher(options), Path(folder), options.step_timeout)
            )
        held, reference, _ = inspect(worker, worker.hold(load, given, options), options, Path(folder))
        store = CaseStore.of(Path(folder))
        if model.keeps_state != bool(reference.signature.states):
            has = "has" if model.keeps_state else "has no"
            raise UsageError(f"the served model {has} sequence_batching. Pass --state exactly as its build did.")
        if model.config.model_transaction_policy.decoupled != reference.signature.generates:
            raise UsageError(
                "only one of the served model and the native one generates text. Check --name and --model."
            )
        gate, signature = Gate(reference, store, options, lossy=_is_lossy(model, options)), reference.signature
        adapted = _Adapted(replace(model, batcher=(inner := _batching_step(model))), signature)
        bounded = is_bounded(model)
        cases = [c for c in reference.cases if c.kind == "sample" or (adapted.admits(c) and not (bounded and c.far))]
        notes = [*reference.notes, *adapted.notes]
        if not gate.lossy and (idle := idle_flags.lower_precision_gates(options)):
            notes.append(f"{' and '.join(idle)} had no effect, since the served model is at full precision.")
        if left_out := len(reference.cases) - len(cases):
            notes.append(
                f"The served config does not admit the shapes of {count(left_out, 'probe')}, which were left out."
            )

        log.info("Checking %s at %s (Triton %s)", options.name, client.url, server_version)
        merges = max_batch if model.config.HasField("dynamic_batching") or inner else 0
        if merges > 1 and not signature.batched:
            fault = f"the server merges requests, which is unsafe because {signature.batching}. Set max_batch_size: 0"
            check = StageCheck("served", 0, fault=fault)
        else:
            check = check_served(gate, adapted, cases, merges, held.ask_user)
        notes += [f"{options.name} {check.nan_note}"] if check.nan_note else []
        notes += [f"{options.name} {check.note}"] if check.note else []
        if check.merged is False and not check.fault:
            notes.append("The server merged none of the concurrent requests, so merging was not checked.")
        saved = None
        if case := next((case for case in (*cases, *reference.sequences) if case.id == check.failed_case), None):
            saved = Path(tempfile.mkdtemp(prefix="build-repo-check-"), "failing-input.npz")
            shutil.copyfile(store.inputs_file(case), saved)
        if check.fault:
            client.server_version()  # a server that went away is not a wrong model
    return RemoteCheck(check, server_version, tuple(notes), saved)


def _is_lossy(model: Model, options: BuildOptions) -> bool:
    """A build notes the precision in the config. For any other model, stating a lossy gate says that it is lossy."""
    if PRECISION_PARAMETER in model.config.parameters:
        return bool(model.config.parameters[PRECISION_PARAMETER].string_value != "fp32")
    return bool(idle_flags.lower_precision_gates(options))


def _batching_step(model: Model) -> str | None:
    """An ensemble merges nothing itself, so its steps' statistics are the ones that tell."""
    return next((step.name for step in model.steps() if step.config.HasField("dynamic_batching")), None)


class _Adapted:
    """The served model, under the signature's names and ranks."""

    def __init__(self, model: Model, signature: Signature) -> None:
        self._model, self._signature = model, signature
        self.notes: list[str] = []
        self._inputs = self._pair("inputs", signature.on_the_wire(signature.inputs), model.config.input)
        self._outputs = self._pair("outputs", signature.on_the_wire(signature.outputs), model.config.output)

    def _pair(self, side: str, specs: Sequence[TensorSpec], listed: Any) -> dict[str, Any]:
        by_name, names = {tensor.name: tensor for tensor in listed}, [spec.name for spec in specs]
        if set(names) <= by_name.keys():
            return {name: by_name[name] for name in names}
        if len(names) != len(by_name):
            raise BuildError(
                f"the served model has the {side} {list(by_name)}, and the native one {names}. "
                "Check --name, or name the tensors in get_model()."
            )
        self.notes.append(f"The {side} {names} were paired, in order, with the served {list(by_name)}.")
        return dict(zip(names, listed, strict=True))

    def _wire_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        one_per_row = self._model.config.max_batch_size and len(shape) == 1 and list(self._inputs[name].dims) == [1]
        return (*shape, 1) if one_per_row else shape

    def admits(self, case: Case) -> bool:
        limit = self._model.config.max_batch_size
        for spec, native in zip(self._signature.inputs, case.shapes, strict=True):
            if spec.name in self._signature.states:
                continue
            shape, dims = self._wire_shape(spec.name, native), self._inputs[spec.name].dims
            if (limit and shape and shape[0] > limit) or any(
                dim not in (-1, n) for dim, n in zip(dims, shape[bool(limit) :], strict=False)
            ):
                return False
        return True

    def _send(self, inputs: Arrays) -> Arrays:
        return {self._inputs[name].name: a.reshape(self._wire_shape(name, a.shape)) for name, a in inputs.items()}

    def _receive(self, answer: Arrays) -> Arrays:
        outputs = {}
        for spec in self._signature.on_the_wire(self._signature.outputs):
            if (array := answer.get(self._outputs[spec.name].name)) is not None:
                outputs[spec.name] = array[:, 0] if len(spec.shape) == 1 and array.shape[1:] == (1,) else array
        return outputs

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._receive(self._model(self._send(inputs)))

    def together(self, requests: Sequence[Arrays]) -> list[Arrays]:
        return [self._receive(answer) for answer in self._model.together([self._send(inputs) for inputs in requests])]

    def in_sequences(self, requests: Sequence[Arrays], turns: Sequence[Turn]) -> list[Arrays]:
        return list(map(self._receive, self._model.in_sequences(list(map(self._send, requests)), turns)))

    def statistics(self) -> Any:
        return self._model.statistics()

    def is_ragged(self) -> bool:
        return self._model.is_ragged()

    def generate(self, requests: Sequence[Arrays]) -> list[list[Arrays] | Exception]:
        return self._model.generate(requests)
