"""Write a pre- or postprocess function as a Python-backend model that needs no network and no source tree."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from repo_builder.accuracy.cases import write_arrays
from repo_builder.backends import python, requirements
from repo_builder.domain import Artifact, Signature, Stage
from repo_builder.errors import UsageError, describe
from repo_builder.options.values import default_name
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.request_limits import RequestCheck
from repo_builder.runtime.structure import Arrays
from repo_builder.system import files
from repo_builder.worker import capture
from repo_builder.worker.portable import Sources

_TRIAL = """
import runpy, sys
from repo_builder.accuracy.cases import read_arrays
runpy.run_path(sys.argv[1])["load"]()(read_arrays(sys.argv[2]))
"""


def write(
    folder: Path,
    native: NativeModel,
    signature: Signature,
    sample: Arrays,
    forget: Callable[[], None],
    pads_to: dict[str, list[int]] | None = None,
    check: RequestCheck | None = None,
) -> Stage:
    """`forget` has the function drop what it has kept of the samples, which must not be stored with it."""
    folder.mkdir(parents=True)
    with capture.files_read() as read:
        native(sample)
    stored = {name: f"files/{number}-{default_name(Path(name))}" for number, name in enumerate(sorted(read))}
    for name, copy in stored.items():
        (folder / "files").mkdir(exist_ok=True)
        shutil.copyfile(name, folder / copy)
    forget()
    sources = Sources()
    try:
        imported = capture.dump((native.model, native.classes), folder / "model.pkl", sources)
    except Exception as error:
        raise UsageError(
            f"the {folder.name}process function cannot be stored: {describe(error)}. Have it hold only what pickle "
            "can store, and open connections when it is called."
        ) from error

    def write_model(modules: set[str], *, without_torch: bool) -> None:
        settings: dict[str, Any] = {"pads_to": pads_to, "files": stored, "without_torch": without_torch}
        settings["has_bytecode"] = sources.has_bytecode
        settings["request_check"] = check
        python.write_pickled(folder, native.layout, modules, uses_torch="torch" in imported, **settings)

    # Libraries such as transformers import torch whenever they find it, which costs each instance seconds and memory.
    may_import_torch = imported & requirements.providers().keys() - {"numpy", "cloudpickle", "PIL", "repo_builder"}
    write_model(imported, without_torch="torch" not in imported)
    if "torch" not in imported and may_import_torch and not _runs(folder, sample):
        write_model(imported | {"torch"}, without_torch=False)
    facts = {"read": {name: files.sha256(Path(name)) for name in read}}
    return Stage(signature, Artifact(folder, signature.inputs, signature.outputs, facts))


def _runs(folder: Path, sample: Arrays) -> bool:
    """Whether the stored function answers this sample in a fresh process."""
    sample_file = folder.with_suffix(".npz")
    write_arrays(sample_file, sample)
    try:
        command = [sys.executable, "-B", "-c", _TRIAL, str(folder / "model.py"), str(sample_file)]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    finally:
        sample_file.unlink()
