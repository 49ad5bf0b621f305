"""The Python interface: `build` and `serve`."""

import contextlib
import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from repo_builder.commands import build as building
from repo_builder.commands import serve as serving
from repo_builder.commands.package import model_name
from repo_builder.domain import BuildResult
from repo_builder.errors import RepoBuilderError, UsageError, describe
from repo_builder.inspection.loading.model_file import InMemory
from repo_builder.inspection.loading.sample_files import drawing
from repo_builder.inspection.loading.widening import check_depth
from repo_builder.options import BuildOptions, make_options, values
from repo_builder.options.values import default_name, path
from repo_builder.runtime.frames import is_frame
from repo_builder.servers.server import LOOPBACK, Server
from repo_builder.worker import capture


def build(model: Any = None, samples: Iterable[Any] | os.PathLike[str] | None = None, **options: Any) -> BuildResult:
    """Convert, check, measure and promote a model. The options mirror the flags of `build-repo`.

    `model` is what --model takes, or whatever `get_model()` may return. `samples` is an iterable of them, or what
    --dataloader takes. In the place of both,
    `package` names a file that `build-repo pack` wrote. Options that build-repo does not know go to the model file's
    functions. If nothing is promoted, this raises a `RepoBuilderError` whose `result` lists the candidates.
    """
    if model is None and samples is None:
        if not (package := options.pop("package", None)):
            raise UsageError("there is nothing to build. Call build(model_file), or build(package=...).")
        return _from_package(path(package), options)
    if samples is None and isinstance(model, (str, os.PathLike)) and Path(model).suffix.lower() == ".zip":
        return _from_package(path(model), options)
    named = values.model(model) if isinstance(model, (str, os.PathLike)) else None
    if isinstance(samples, (str, os.PathLike)):
        samples, options = None, {**options, "dataloader": samples}
    name = options.get("name") or (default_name(named) if named else "model")
    settings = make_options({"name": name}, {**options, "name": None})
    if named and samples is None:
        return building.build(named, settings)
    return building.build(_in_memory(model, samples, settings), settings)


def _from_package(file: Path, options: dict[str, Any]) -> BuildResult:
    settings = make_options({**options, "name": options.get("name") or model_name(file)})
    _refuse_unknown(settings)
    return building.build(building.Package(file), settings)


def _refuse_unknown(options: BuildOptions) -> None:
    if options.model_args:
        raise UsageError(f"build() has no option {min(options.model_args)!r}. See build-repo --help for the options.")


def _in_memory(model: Any, samples: Any, options: BuildOptions) -> InMemory:
    if not options.ignore_unknown_parameters:
        _refuse_unknown(options)
    try:
        # Drawn here, since a generator cannot be pickled. One more than is used, so the build can say it cut them.
        if is_frame(samples):
            samples = drawing.from_frame(samples, options)
        elif samples is not None and not isinstance(samples, Mapping):
            samples = list(map(_copied, islice(samples, options.max_samples + 1)))
        return InMemory(capture.dumps((model, samples)), tuple(str(Path(entry).absolute()) for entry in sys.path))
    except RepoBuilderError:
        raise
    except Exception as error:
        raise UsageError(
            f"the model and samples cannot be passed to a worker: {describe(error)}. Use a model file."
        ) from error


def _copied(sample: Any) -> Any:
    check_depth(sample, "a sample")
    return copy.deepcopy(sample)


@contextlib.contextmanager
def serve(
    repository: str | os.PathLike[str] = "model_repository",
    *,
    http_port: int = 0,
    grpc_port: int = 0,
    metrics_port: int | None = None,
    host: str = LOOPBACK,
    **options: Any,
) -> Iterator[Server]:
    """Serve every model in a repository until the block ends. Port 0 means any free one.

    The server has `grpc_url` and `http_url`. `options` are the flags that choose it, such as `server`.
    """
    settings = make_options({**options, "name": "serve", "output": repository})
    if settings.model_args:
        raise UsageError(f"serve() has no option {min(settings.model_args)!r}. See build-repo serve --help.")
    ports = {"http_port": http_port, "grpc_port": grpc_port, "metrics_port": metrics_port}
    with serving.serve(repository, settings, host=host, **ports) as server:
        yield server
