"""The user's model in the worker, for the commands that run it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate, Opinion, UserCheck
from repo_builder.domain import Chain, Reference
from repo_builder.inspection.loading.loading import Loaded
from repo_builder.inspection.services import gpu_answers, hooks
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
    #: The user's get_metric() on answers by case id, or why it gives no score. It runs in the worker.
    metric: Callable[[dict[str, Arrays]], float | str] | None = None

    def ask_user(self, gate: Gate, answers: dict[str, Arrays]) -> Opinion:
        return self.worker.call(self.user_check, gate, answers)


def inspect(
    worker: Worker, loaded: Handle[Loaded], options: BuildOptions, folder: Path
) -> tuple[WorkerHandles, Reference, Chain | None]:
    """The reference is that from end to end. A chain has the one of the model between its stages."""
    inspected = worker.hold(inspect_all, loaded.there, options, folder).there
    network = worker.hold(attrgetter("network"), inspected).there
    whole, chain = worker.call(attrgetter("reference", "chain"), inspected)
    if options.for_gpu and whole.signature.kind.compares_tensors:  # a model that generates has answered there already
        if chain:
            gate = Gate.of(chain.reference, CaseStore.of(folder, inner=True), options)
            inner, notes = worker.call(gpu_answers.remake, network, gate, options)
            chain = replace(chain, reference=inner)
        else:
            gate = Gate.of(whole, CaseStore.of(folder), options)
            whole, notes = worker.call(gpu_answers.remake, network, gate, options)
        whole = replace(whole, notes=(*whole.notes, *notes))
    metric = partial(hooks.metric, inspected) if worker.call(hooks.has_metric, inspected) else None
    return WorkerHandles(worker, network, partial(hooks.verify, inspected), metric), whole, chain
