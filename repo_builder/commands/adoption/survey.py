"""Find out what the models to adopt call, by reading them and by watching them run."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from repo_builder.commands.adoption import layout, talking
from repo_builder.commands.adoption.calls import Calls
from repo_builder.commands.adoption.originals import Originals
from repo_builder.commands.adoption.samples import Samples
from repo_builder.domain import NATIVE_BACKEND
from repo_builder.errors import UsageError, brief
from repo_builder.triton.fields import Fields

log = logging.getLogger(__name__)
#: Triton's names for the backends that run a file, and so call no other model.
_NETWORKS = ("onnxruntime", "pytorch", "tensorrt", "openvino", "fil", "dali", "tensorrtllm", "vllm")


@dataclass
class Survey:
    originals: Originals
    calls: Calls
    samples: Samples
    names: list[str]  # of the models to adopt, each after those that it calls

    def add(self, wanted: Sequence[str]) -> None:
        """These models, and all that they call."""
        self._serve(wanted)
        if any(self._calls_from_code(name) for name in self.names if name in self.originals.configs):
            self._serve_the_neighbours()

    def watch(self) -> None:
        """Run each model whose code makes requests, outermost first, and see which others Triton has run."""
        watched: set[str] = set()
        while name := next((name for name in reversed(self.names) if name not in watched), None):
            watched.add(name)
            reaches_code = any(map(self._calls_from_code, self.calls.with_callees([name])))
            if reaches_code and name in self.originals.configs:
                self.calls.add(name, self._seen_beside(name))
                self._serve([name])
        self.originals.unload([name for name in self.originals.configs if name not in self.names])

    def is_plain(self, name: str) -> bool:
        """Whether it answers each request by itself with one set of tensors, as an ordinary build needs."""
        config = self.originals.configs[name]
        has_tensors = config["input"] and config["output"]
        in_sequences = talking.sequence_batchers(self.originals, self.calls, name)
        return bool(has_tensors) and not in_sequences and not talking.is_streamed(config)

    def is_outermost(self, name: str) -> bool:
        return not self.calls.callers_of(name, self.names)

    def obstacle(self, name: str) -> str | None:
        """Why it cannot be judged here on any samples. It follows "since"."""
        if reason := self._own_obstacle(name):
            return reason
        if callee := next(filter(self._own_obstacle, self.calls.required_by(name)), None):
            return f"it calls {callee}, which cannot be checked here"
        return None

    def _own_obstacle(self, name: str) -> str | None:
        if unloadable := self.originals.unloadable.get(name):
            return unloadable.reason
        if _loses_its_state(self.originals.configs[name], self.originals.launcher.info.kind):
            return "the embedded Triton never moves a Python model's implicit state on, so its answers prove nothing"
        return None

    def offer_samples(self) -> None:
        """The user's one file is for each outermost model that answers it."""
        file = self.samples.options.dataloader
        assert file
        able = [name for name in self.names if self.is_outermost(name) and not self.obstacle(name)]
        refusals = self.samples.offer(file, able)
        if able and len(refusals) == len(able):
            raise UsageError(
                f"no model takes the samples in {file.name} ({brief(refusals[0], 300).rstrip('.')}). Give --dataloader "
                "a folder with a file for each model, named after it."
            )

    def _serve(self, wanted: Sequence[str]) -> None:
        """With every model that their files name."""
        waiting = list(wanted)
        read: set[str] = set()
        while waiting:
            name = waiting.pop()
            read.add(name)
            self._read_calls(name)
            waiting += [callee for callee in self.calls.direct.get(name, ()) if callee not in read]
        self.names = self.calls.with_callees([*self.names, *wanted])
        self.originals.add(self.names)

    def _read_calls(self, name: str) -> None:
        copy = self.originals.copy_of(name)
        self.calls.add(name, [step for step in copy.steps if step in self.originals.names])
        if self._calls_from_code(name):
            self.calls.guess(name, layout.mentioned(copy.untouched, self.originals.names))

    def _calls_from_code(self, name: str) -> bool:
        """Whether it may. Only running it can tell for a backend of the user's own."""
        copy = self.originals.copy_of(name)
        backend = copy.stated.get("backend", NATIVE_BACKEND)
        if copy.steps or backend in _NETWORKS:
            return False
        return backend != NATIVE_BACKEND or layout.makes_requests(copy.untouched)

    def _serve_the_neighbours(self) -> None:
        """Code may work out a model's name as it runs, and may hide that a call has failed."""
        self.originals.add(self.originals.names)

    def _seen_beside(self, name: str) -> list[str]:
        log.info("Watching what %s calls", name)
        self.samples.try_names(name)
        planned = talking.talks_for(self.originals, self.calls, name, self.samples.of(name).items)
        before = self.originals.server.client.request_counts()
        entries = talking.listen(self.originals, name, planned)
        # A model that has killed the server leaves one that has counted nothing.
        counts = self.originals.server.client.request_counts()
        ran = [other for other, count in counts.items() if count > before.get(other, 0)]
        errors = " ".join(reply.error or "" for entry in entries for reply in entry.replies)
        missed = [other for other in self.originals.unloadable if f"'{other}'" in errors]
        return [other for other in (*ran, *missed) if other != name]


def _loses_its_state(config: Fields, server_kind: str) -> bool:
    """Our stand-ins for NVIDIA's backends keep the state themselves."""
    has_implicit_state = bool(config.get("sequence_batching", {}).get("state"))
    return has_implicit_state and server_kind == "embedded" and config.get("backend") == NATIVE_BACKEND
