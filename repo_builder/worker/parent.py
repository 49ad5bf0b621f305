"""The parent's end of the worker process, in which all of the user's code runs."""

import atexit
import contextlib
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from repo_builder.errors import RepoBuilderError, UsageError
from repo_builder.system import machine
from repo_builder.system.processes import Guarded, how_it_ended
from repo_builder.worker.host import Handle, keep
from repo_builder.worker.user_code import last_place

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

#: The worker's environment, unless the user's has these.
_DEFAULTS = {
    "TOKENIZERS_PARALLELISM": "false",
    # Otherwise `torch.cuda.is_available()` starts CUDA, which no later fork could then use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Huge pages where the kernel gives them only on request. Imports, forks and exports then spend less on page faults.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # A build sends no usage data.
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_EXIT_SECONDS = 2  # for the worker's exit handlers
# `python -c` puts the working directory on the path, where a stray onnx.py would shadow the real one.
# The last argument is a file for the worker's process id, and then for its stack when it crashes or is asked.
_START = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[2]]; "
    "import faulthandler, os, signal; stack = int(sys.argv[3]); faulthandler.enable(stack, all_threads=False); "
    "faulthandler.register(signal.SIGUSR2, stack, all_threads=False); os.write(stack, b'%d ' % os.getpid()); "
    "from repo_builder.worker.host import main; main(int(sys.argv[1]))"
)


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Runs functions in one other process, which can hold their results. What they print goes to standard error."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._is_idle = False  # it has answered the last call
        ours, theirs = socket.socketpair()
        self._stack = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the worker
        fds = [theirs.fileno(), self._stack.fileno()]
        with theirs:
            self._process = Guarded(
                [sys.executable, "-u", "-c", _START, str(fds[0]), Path(__file__).parents[2], str(fds[1])],
                output=2,
                fds=fds,
                # A fixed hash seed keeps set order, and so the fingerprint, the same from run to run.
                env={**_DEFAULTS, **machine.BRIEF_SPINNING, **os.environ, "PYTHONHASHSEED": "0"},
            )
        self._connection = Connection(ours.detach())

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function in the worker. The time limit starts again whenever it reports progress."""
        return self.call_meanwhile(partial(function, *args, **kwargs), lambda _: None)

    def call_meanwhile(self, work: Callable[[], T], use: Callable[[Any], None]) -> T:
        """Like `call`. Whenever the worker has nothing to say, `use` gets one of the values that it has offered."""
        offered: list[object] = []
        self._is_idle = False
        try:
            self._connection.send(work)
            while self._connection.poll(self._timeout):
                kind, value = self._connection.recv()
                self._is_idle = kind in ("result", "error")
                if kind == "result":
                    return cast(T, value)
                if kind == "error":
                    raise cast(RepoBuilderError, value)
                if kind == "offer":
                    offered.append(value)
                elif value:
                    log.info("%s", value)
                while offered and not self._connection.poll():
                    use(offered.pop())
        except (EOFError, ConnectionError):
            ending = how_it_ended(self._process.wait()) + self._where()
            raise UsageError(f"the process running your model {ending}. Run the model by itself to see why.") from None
        self._ask_for_its_stack()
        raise UsageError(
            f"your model's code made no progress for {self._timeout:g} s{self._where()}. "
            "If it is slow, raise --step-timeout."
        )

    def _ask_for_its_stack(self) -> None:
        with contextlib.suppress(ValueError, ProcessLookupError):
            pid = int(self._written().partition(" ")[0])
            os.kill(pid, signal.SIGUSR2)
            deadline = time.monotonic() + 3
            while "<string>" not in self._written() and time.monotonic() < deadline:  # the stack's last frame
                time.sleep(0.02)

    def _written(self) -> str:
        return os.pread(self._stack.fileno(), 1 << 20, 0).decode(errors="replace")

    def _where(self) -> str:
        place = last_place(self._written())
        return f", at {place}" if place else ""

    def hold(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Handle[T]:
        """Like `call`, but the result stays in the worker."""
        return Handle(self.call(keep, partial(function, *args, **kwargs)))

    def close(self) -> None:
        try:
            if self._is_idle:
                self._run_exit_handlers()
        finally:
            self._process.stop()
            self._connection.close()
            self._stack.close()

    def _run_exit_handlers(self) -> None:
        """Libraries delete their temporary files in these. The rest of Python's exit is slow, so it is skipped."""
        self._is_idle = False
        with contextlib.suppress(OSError):
            self._connection.send(atexit._run_exitfuncs)
            self._connection.poll(_EXIT_SECONDS)

    def __exit__(self, *_: object) -> None:
        self.close()
