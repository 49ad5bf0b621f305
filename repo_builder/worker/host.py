"""The worker's end: it holds the loaded model, and runs what the parent sends.

The model is loaded once. Risky work runs in forks of this process, so each job sees exactly the same weights,
imports nothing twice, and can crash or hang at no cost to the others.
"""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from repo_builder.errors import as_known

if TYPE_CHECKING:
    from repo_builder.accuracy.axes import Axis
    from repo_builder.domain import Reference
    from repo_builder.inspection.model_file import Subject
    from repo_builder.inspection.samples import Samples
    from repo_builder.runtime.native import NativeModel
    from repo_builder.runtime.structure import Arrays


class Host:
    # Set by `inspection.load`:
    subject: Subject
    samples: Samples
    whole: Host  # itself, or its like for the model together with its pre- and post-processing
    # Set by `inspection.inspect`:
    native: NativeModel
    forkable: bool  # whether the native model works in a fork
    axes: tuple[Axis, ...]
    reference: Reference
    labels: dict[str, object]  # by case id

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pid = os.getpid()
        self.whole = self
        #: Turns this model's answer into the ensemble's, where there is a postprocess function.
        self.finish: Callable[[Arrays], Arrays] | None = None

    def present(self, answer: Arrays) -> Arrays:
        """An answer as the user's verify function and metric get it: the end result, with text as str."""
        from repo_builder.runtime.structure import from_array, tensors

        if self.finish:
            return self.whole.present(self.finish(answer))
        texts = [node for _, node in tensors(self.native.layout["result"]) if "holder" in node]
        as_arrays = [{**node, "holder": "O", "rank": 1} for node in texts]
        return answer | {n["name"]: from_array(n, answer[n["name"]], as_torch=False) for n in as_arrays}

    def report(self, text: str = "") -> None:
        """Show progress to the user. With no text, only tell the parent that we are still working."""
        if os.getpid() == self._pid:
            self._connection.send(("progress", text))


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # The parent learns of our crash from the closed socket, so a fork must not keep it open.
    os.register_at_fork(after_in_child=connection.close)
    host = Host(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args, kwargs = connection.recv()
            try:
                reply = ("result", function(host, *args, **kwargs))
            except Exception as error:
                failure = as_known(error)
                failure.details = traceback.format_exc()
                reply = ("error", failure)
            connection.send(reply)
