"""The user's model in the worker, for the commands that run it."""

from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path

from repo_builder.accuracy.gate import Gate, Opinion, UserCheck
from repo_builder.domain import Chain, Reference
from repo_builder.inspection.loading.loading import Loaded
from repo_builder.inspection.services import hooks
from repo_builder.inspection.services.chain import inspect_all
from repo_builder.interfaces import Network
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.host import Handle
from repo_builder.worker.parent import Worker


@dataclass(frozen=True)
class WorkerHandles:
    """Handles to what inspection left in the worker. A build from a package has no model there."""

    worker: Worker
    network: Network | None = None
    user_check: UserCheck = partial(hooks.verify, None)  # noqa: RUF009

    def ask_user(self, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
        return self.worker.call(self.user_check, gate, answers)


def inspect(
    worker: Worker, loaded: Handle[Loaded], options: BuildOptions, folder: Path
) -> tuple[WorkerHandles, Reference, Chain | None]:
    inspected = worker.hold(inspect_all, loaded.there, options, folder).there
    held = WorkerHandles(worker, worker.hold(attrgetter("network"), inspected).there, partial(hooks.verify, inspected))
    return held, *worker.call(attrgetter("reference", "chain"), inspected)
