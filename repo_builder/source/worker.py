"""The parent's end of the worker process, in which all of the user's code runs."""

from __future__ import annotations

import logging
import os
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from repo_builder.errors import RepoBuilderError, UsageError
from repo_builder.options import BuildOptions
from repo_builder.processes import Guarded, how_it_ended
from repo_builder.source.host import Host
from repo_builder.source.model_file import InMemory

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

# `python -c` puts the working directory on the path, where a stray onnx.py would shadow the real one.
_START = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[2]]; "
    "from repo_builder.source.host import main; main(int(sys.argv[1]))"
)


def check_source(source: Path | InMemory, options: BuildOptions) -> None:
    for flag, path in (("--model", source), ("--dataloader", options.dataloader)):
        if isinstance(path, Path) and not path.is_file():
            raise UsageError(
                f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give {flag} a Python file."
            )
    if isinstance(source, Path) and source.suffix.lower() in (".onnx", ".pt", ".pth", ".plan", ".safetensors"):
        raise UsageError(
            f"--model takes a Python file, not {source.name}. Write one whose get_model() returns that model."
        )


class Worker:
    """Runs functions on the one `Host` that holds the loaded model. What they print goes to standard error."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = Guarded(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), Path(__file__).parents[2]],
                output=2,
                fds=[theirs.fileno()],
                # A fixed hash seed keeps set order, and so the fingerprint, the same from run to run.
                env={"TOKENIZERS_PARALLELISM": "false", **os.environ, "PYTHONHASHSEED": "0"},
            )
        self._connection = Connection(ours.detach())

    def call(self, function: Callable[Concatenate[Host, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `function(host, ...)` in the worker. The time limit starts again whenever it reports progress."""
        try:
            self._connection.send((function, args, kwargs))
            while self._connection.poll(self._timeout):
                kind, value = self._connection.recv()
                if kind == "result":
                    return cast(T, value)
                if kind == "error":
                    raise cast(RepoBuilderError, value)
                if value:
                    log.info("%s", value)
        except (EOFError, ConnectionError):
            ending = how_it_ended(self._process.wait())
            raise UsageError(f"the process running your model {ending}. Run the model by itself to see why.") from None
        raise UsageError(
            f"your model's code made no progress for {self._timeout:g} s. If it is slow, raise --step-timeout."
        )

    def bind(self, function: Callable[Concatenate[Host, P], T]) -> Callable[P, T]:
        return lambda *args, **kwargs: self.call(function, *args, **kwargs)

    def close(self) -> None:
        self._process.stop()
        self._connection.close()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
