"""The requests that each adopted model is judged on."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.commands.adoption import talking
from repo_builder.commands.adoption.calls import Calls
from repo_builder.commands.adoption.originals import Originals
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.loading import requests as loaded_requests
from repo_builder.interfaces import Input
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.runtime.values import to_strings
from repo_builder.sources import made_up, made_up_requests, triton_folder
from repo_builder.worker.parent import Worker


@dataclass(frozen=True)
class Requests:
    """In their shapes on the wire."""

    items: tuple[Arrays, ...]
    made_up: bool = False


@dataclass
class Samples:
    originals: Originals
    calls: Calls
    options: BuildOptions
    files: dict[str, Path] = field(default_factory=dict)  # the user's, by model
    #: For a model with no file: what its callers were seen to send it, or what an earlier adoption has saved.
    known: dict[str, Requests] = field(default_factory=dict)
    _found: dict[str, Requests] = field(default_factory=dict)  # read from files, or made up

    def of(self, name: str) -> Requests:
        if name in self.known and name not in self.files:
            return self.known[name]
        if name not in self._found:
            self._found[name] = self._read(name, self.files[name]) if name in self.files else self._make_up(name)
        return self._found[name]

    def try_names(self, name: str) -> None:
        """For a model that calls whichever other a request names, and so refuses any made-up text."""
        if name in self.files or name in self.known:
            return
        inputs = self._inputs(name)
        if not any(spec.dtype == "str" for spec in inputs) or self._answers(name, self.of(name).items[0]):
            return
        by_callee = []
        for other in self.originals.configs:
            if name in self.calls.with_callees([other]):  # it would wait for itself
                continue
            requests = made_up.make(inputs, made_up.Style(strings=(other,), one_row=True))
            if self._answers(name, _with_bytes(requests[0])):
                by_callee.append(requests)
        if by_callee:
            in_turn = [request for alike in zip(*by_callee, strict=True) for request in alike]
            chosen = in_turn[: max(made_up.COUNT, len(by_callee))]
            self.known[name] = Requests(tuple(map(_with_bytes, chosen)), made_up=True)

    def offer(self, file: Path, names: Iterable[str]) -> list[str]:
        """Give one file to each of these models that answers it. Returns why each of the others does not."""
        refusals = []
        for name in names:
            try:
                requests = self._read(name, file)
                self._ask(name, requests.items[0])
            except (UsageError, BuildError) as error:
                refusals.append(f"{name}: {error}")
            else:
                self.files[name] = file
                self._found[name] = requests
        return refusals

    def _read(self, name: str, file: Path) -> Requests:
        with Worker(self.options.step_timeout) as worker:
            options = replace(self.options, name=name, dataloader=file)
            return Requests(worker.call(loaded_requests.read, self.originals.folder(name), options))

    def _make_up(self, name: str) -> Requests:
        inputs = self._inputs(name)
        requests = made_up_requests.answered_by(lambda request: self._ask(name, _with_bytes(request)), inputs)
        return Requests(tuple(map(_with_bytes, requests)) or ({},), made_up=True)

    def _inputs(self, name: str) -> list[Input]:
        folder = self.originals.folder(name)
        return triton_folder.called(folder, folder.versions[name]).inputs

    def _answers(self, name: str, request: Arrays) -> bool:
        try:
            self._ask(name, request)
        except BuildError:
            return False
        return True

    def _ask(self, name: str, request: Arrays) -> None:
        """Raises if the model refuses it."""
        planned = talking.talks_for(self.originals, self.calls, name, [request])
        first = next(talk for talk in planned if talk.version == planned[-1].version)
        (entry,) = talking.listen(self.originals, name, [replace(first, requests=first.requests[:1])])
        if error := entry.replies[0].error:
            raise BuildError(error)


def _with_bytes(request: Arrays) -> Arrays:
    return {name: to_strings(array, name) if array.dtype == object else array for name, array in request.items()}


def by_model(folder: Path, names: Collection[str]) -> dict[str, Path]:
    """What a folder has under the models' names, as NAME.npz or NAME/. Empty if it is one set of samples."""
    if not folder.is_dir():
        return {}
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "__pycache__"))]
    named = [(entry.name if entry.is_dir() else entry.stem, entry) for entry in entries]
    if not any(name in names for name, _ in named):
        return {}
    found: dict[str, Path] = {}
    for name, entry in named:
        if name not in names:
            raise UsageError(f"{entry} is named after no model. Remove it, or name it after one of: {_listed(names)}.")
        if name in found:
            raise UsageError(f"{found[name].name} and {entry.name} in {folder} are both for {name}. Keep one.")
        found[name] = entry
    return found


def _listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names))
