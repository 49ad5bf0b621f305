"""An input for a served model, when the caller gives none.

Triton has no way to hand a client a model's files, and a sample in the config would be open to every client. So the
build leaves a pointer from the release's id to its repository, in the user's cache.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.errors import RepoBuilderError
from repo_builder.options import BuildOptions
from repo_builder.release import history, interface, manifest, samples
from repo_builder.runtime.rows import take_rows
from repo_builder.runtime.structure import Arrays
from repo_builder.system import machine
from repo_builder.triton.client import Model, numpy_type
from repo_builder.workspace import Workspace

_FREE_SIZES = (1, 32, 224)  # for an axis that varies: a convolution refuses an input smaller than its kernel
_MOST_VALUES = 1 << 26


def _pointers() -> Path:
    return machine.cache_folder() / "releases"


def remember(workspace: Workspace) -> None:
    """Leave a pointer to the promoted release, and drop those whose repositories are gone."""
    with contextlib.suppress(OSError, RepoBuilderError):
        if record := manifest.read(workspace.model):
            _pointers().mkdir(parents=True, exist_ok=True)
            for pointer in _pointers().iterdir():
                if (target := pointer.read_bytes()) and not Path(os.fsdecode(target)).is_dir():
                    pointer.unlink(missing_ok=True)
            (_pointers() / record.release_id).write_bytes(os.fsencode(workspace.repository.resolve()))


def saved(model: Model) -> Arrays | None:
    """The first sample of the very release that is served, as one request, if this machine has it."""
    release_id = interface.release_id(model.config) or ""
    if not re.fullmatch(r"[0-9a-f]+", release_id):  # it comes from a server, and becomes a file name
        return None
    repositories = [BuildOptions.output, *(Path(folder.name) for folder in Path().glob(".build-repo/*"))]
    with contextlib.suppress(OSError):
        repositories.insert(0, Path(os.fsdecode((_pointers() / release_id).read_bytes())))
    for repository in dict.fromkeys(repositories):
        release = history.with_id(history.releases(Workspace(repository, model.name)), release_id)
        if release and release.samples:
            with contextlib.suppress(RepoBuilderError):
                gate = samples.load(release.samples, release.manifest).gate
                inputs = gate.first_sample()
                if model.config.max_batch_size:
                    return take_rows(inputs, 0, 1)
                return inputs
    return None


def zeros(config: Any) -> Iterator[Arrays]:
    """Requests of zeros and empty strings to try in turn, shaped as the config's warm-up is if it has one."""
    dims = _dims(config)
    dtypes = {tensor.name: np.dtype(numpy_type(tensor.data_type)) for tensor in config.input}
    for free in _FREE_SIZES:
        shapes = {name: [free if size < 0 else size for size in shape] for name, shape in dims.items()}
        if free > 1 and sum(map(math.prod, shapes.values())) > _MOST_VALUES:
            return
        yield {name: np.full(shapes[name], b"" if dtype.kind == "O" else 0, dtype) for name, dtype in dtypes.items()}
        if shapes == dims:  # no axis varies
            return


def _dims(config: Any) -> dict[str, list[int]]:
    """The shape of each input in a request of one row, with -1 where nothing says how long an axis is."""
    warmup = {name: tensor.dims for entry in config.model_warmup[:1] for name, tensor in entry.inputs.items()}
    dims = {}
    for tensor in config.input:
        shape = list(tensor.dims)
        if -1 in shape and tensor.name in warmup:
            shape = list(warmup[tensor.name])
        if config.max_batch_size:
            shape.insert(0, 1)
        dims[tensor.name] = shape
    return dims
