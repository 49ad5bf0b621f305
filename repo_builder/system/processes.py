"""Child processes that cannot outlive us."""

import json
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from repo_builder.runtime.aoti import SCRATCH_VARIABLE


class Guarded(AbstractContextManager["Guarded"]):
    """A command run under `guard.py`. Leaving the `with` block ends it, and so does our own death."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        output: IO[bytes] | int,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        fds: Sequence[int] = (),
        grace: float = 0,
        cleanup: Sequence[str] = (),
        litter: Sequence[Path] = (),
    ) -> None:
        """Start `command`, with both of its output streams going to `output`.

        `grace` is how many seconds it gets between SIGTERM and SIGKILL. After its end, `cleanup` is run, and
        every file or folder whose path starts with one in `litter` is removed. A command with an `env` of its
        own finds in it the name of a scratch folder, which is removed too.
        """
        if env is not None:
            scratch = Path(tempfile.gettempdir(), f"build-repo-{uuid.uuid4().hex}")  # made by whatever needs it
            env = {**env, SCRATCH_VARIABLE: str(scratch)}
            litter = [*litter, scratch]
        job = {"command": command, "fds": fds, "grace": grace, "cleanup": cleanup, "litter": litter}
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("guard.py"), json.dumps(job, default=str)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            cwd=cwd,
            pass_fds=fds,
            start_new_session=True,  # Ctrl-C goes to us alone, and we stop things in order
        )

    def poll(self) -> int | None:
        return self._guard.poll()

    def wait(self, timeout: float | None = None) -> int:
        return self._guard.wait(timeout)

    def stop(self, *, at_once: bool = False) -> None:
        assert self._guard.stdin
        if at_once:  # with no grace
            self._guard.send_signal(signal.SIGQUIT)
        self._guard.stdin.close()
        self._guard.terminate()  # a fork of this process may still hold the pipe open
        self._guard.wait()

    def __exit__(self, *_: object) -> None:
        self.stop()


def how_it_ended(code: int) -> str:
    """Put an exit status into words. Both -N and 128+N mean signal N."""
    try:
        name = signal.Signals(-code if code < 0 else code - 128).name
    except ValueError:
        return f"exited with status {code}"
    if name == "SIGKILL":
        return "was killed by SIGKILL (out of memory?)"
    return f"was killed by {name}"
