"""Run a command, and end it and all its children when its owner goes away, even by kill -9.

Run as a script by `processes.Guarded`, with the standard library only. The owner holds the other end of our
standard input and never writes to it, so end-of-file means that the owner has closed it or died.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path


def main() -> int:
    job = json.loads(sys.argv[1])
    stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda received, _: stop.append(received))
    try:
        child = subprocess.Popen(job["command"], stdin=subprocess.DEVNULL, pass_fds=job["fds"], start_new_session=True)
    except OSError as error:
        print(f"cannot run {job['command'][0]}: {error.strerror}", file=sys.stderr)
        return 127
    for descriptor in job["fds"]:
        os.close(descriptor)

    while child.poll() is None and not stop and not select.select([sys.stdin], [], [], 0.05)[0]:
        pass
    if job["grace"] and signal.SIGQUIT not in stop:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(job["grace"])
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    code = child.wait()

    if job["cleanup"]:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(job["cleanup"], capture_output=True, timeout=60, check=False)
    for prefix in job["litter"]:
        _remove_all_that_start_with(Path(prefix))
    if code < 0:  # a signal ended it
        return 128 - code
    return code


def _remove_all_that_start_with(prefix: Path) -> None:
    for path in prefix.parent.glob(f"{prefix.name}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


if __name__ == "__main__":
    sys.exit(main())
