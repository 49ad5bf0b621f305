"""Cut an operation short at each of its steps in turn, and check what is left. Run by test_promote.py.

It is a script, since it forks, which is not safe in a process that has used gRPC.
"""

import errno
import itertools
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

from releases import release, workspace

from repo_builder.errors import RepoBuilderError
from repo_builder.release import deploy, history, manifest, promote
from repo_builder.release.history import Release

GROWING = {"open", "os.mkdir", "os.link", "os.rename"}
CHANGING = GROWING | {"os.remove", "os.rmdir", "ctypes.dlsym"}  # the last comes just before the exchange


def sabotage(step, how):
    """From now on, count every change to the disk."""
    counter = itertools.count()

    def hook(event, arguments):
        if event not in (CHANGING if how == "kill" else GROWING):
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if next(counter) >= step:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            hit.append(event)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)


def attempt(operation):
    """0 if it never reached the sabotaged step, 1 if it said that it failed, and 2 if it went on."""
    try:
        if operation == "promote":
            promote.promote(*promotion)
        elif operation == "rollback":
            promote.rollback(workspace(), None, keep=2)
        else:
            deploy.deploy(workspace(), None, "published")
    except (RepoBuilderError, OSError):
        return 1
    return 2 if hit else 0


def whole_release(repository):
    record = manifest.read(repository / "m")
    assert Release(record, repository, None).damage() is None
    return record


def lay_out():
    for folder in ("model_repository", ".build-repo", "published"):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(Path("start", folder), folder)


def remember(checked, steps, winner, result, gate, workspace):
    """Keep what a promotion is given, for the attempts."""
    kept = shutil.copytree(checked.parent, Path("checked").absolute())
    gate = replace(gate, store=type(gate.store)(kept))
    promotion.extend([kept / "m", [kept / step.name for step in steps], winner, result, gate, workspace])


operation, how = sys.argv[1:]
hit, promotion = [], []
os.fsync = lambda _: None  # only a power cut needs it, and it would take most of the time
release(6, steps=(2, 3))
deploy.deploy(workspace(), None, "published")
release(10, steps=(2, 5))
real, promote.promote = promote.promote, remember
release(14, steps=(2, 7), keep=2)
promote.promote = real
for folder in ("model_repository", ".build-repo", "published"):
    shutil.copytree(folder, Path("start", folder))
repository = Path("published" if operation == "publish" else "model_repository")
old, versions = whole_release(repository).version, []

for step in itertools.count():
    lay_out()
    if not (child := os.fork()):
        sabotage(step, how)
        os._exit(attempt(operation))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    record = whole_release(repository)
    versions.append(record.version)
    assert {1: old, 0: old + 1, 2: old + 1}.get(code, record.version) == record.version, (step, code)
    assert all(path.name == "m" or path.name.startswith("m.0") for path in repository.iterdir())
    known = history.releases(workspace())
    assert known[-1].manifest == manifest.read(workspace().model), step
    assert not any(release.damage() for release in known), step

    # The next run carries on, and clears up.
    if operation != "rollback" or record.version == old:
        assert attempt(operation) == 0, step
    else:
        promote.rollback(workspace(), record.version, keep=2)
    record = whole_release(repository)
    assert record.version == old + 1, step
    assert {path.name for path in repository.iterdir()} == {"m", *record.steps, *record.old_steps}, step
    assert len(list(workspace().releases.iterdir())) == 2, step
    if code == 0:
        break
print(versions.count(old), versions.count(old + 1))
