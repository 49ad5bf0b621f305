"""Serve every model in a repository."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from repo_builder.backends import BACKENDS
from repo_builder.errors import BuildError, UnavailableError, UsageError, brief
from repo_builder.options import BuildOptions
from repo_builder.release import interface, manifest
from repo_builder.servers.choice import IMAGE_NAME, choose_launcher, holder_of
from repo_builder.servers.server import CannotHost, Launcher, Server, running
from repo_builder.triton import fields, versions


@contextlib.contextmanager
def serve(repository: str | os.PathLike[str], options: BuildOptions, **ports: Any) -> Iterator[Server]:
    if not options.output.is_dir():
        raise UsageError(f"{repository} is not a folder. Build a model into it first, with build-repo --model.")
    if (options.output / "config.pbtxt").exists():
        raise UsageError(f"{repository} is one model, not a repository. Serve the folder that holds it.")
    launcher = _launcher_for(options.output, options)
    descriptor, log = tempfile.mkstemp(prefix="triton-", suffix=".log")
    os.close(descriptor)
    arguments = ["--load-model=*"]
    if _wants_response_cache(options.output):
        arguments.append(interface.CACHE_ARGUMENT)
    with running(launcher, options.output, Path(log), arguments=arguments, **ports) as server:
        for name, fault in server.client.states().items():
            if fault:
                raise BuildError(
                    f"Triton cannot load {name}: {load_fault(name, fault, Path(log))}. "
                    f"Mend or remove it. The log is {log}."
                )
        try:
            yield server
        finally:
            if not server.death():  # a dead server's log is still wanted
                Path(log).unlink()


def _wants_response_cache(repository: Path) -> bool:
    configs = [interface.parse(file.read_bytes(), newer_fields=True) for file in repository.glob("*/config.pbtxt")]
    return any(config and config.response_cache.enable for config in configs)


def _launcher_for(repository: Path, options: BuildOptions) -> Launcher:
    """A server that is ready for a repository's models: unless told otherwise, the image that checked them."""
    models = sorted(folder for folder in repository.iterdir() if (folder / interface.CONFIG).is_file())
    if options.server in ("auto", "container") and not options.image and not options.triton_dir:
        options = replace(options, image=_common_image(models))
    launcher = choose_launcher(options)
    _install_requirements(launcher, models)
    return launcher


def _common_image(models: Sequence[Path]) -> str | None:
    """The one image that checked these models, if it is here already: a file's word alone never starts a download."""
    images = [image for image in set(map(_checked_on, models)) if image]
    if len(images) == 1 and holder_of(images[0]):
        return images[0]
    return None


def _checked_on(model: Path) -> str | None:
    try:
        record = manifest.read(model)
    except UsageError:  # Triton serves a model whose manifest is damaged
        return None
    if record and IMAGE_NAME.fullmatch(record.server.image or ""):
        return record.server.image
    return None


def _install_requirements(launcher: Launcher, models: Sequence[Path]) -> None:
    """One server runs them all, so each model is asked for together with those before it."""
    code_backends = {backend.triton_name for backend in BACKENDS.values() if backend.packaging.runs_code}
    version_folders: dict[str, list[Path]] = {}  # by backend
    for model in models:
        config = interface.parse((model / interface.CONFIG).read_bytes(), newer_fields=True)
        if not config or config.backend not in code_backends:
            continue
        served = versions.served(fields.of(config), versions.in_folder(model))
        folders = version_folders.setdefault(config.backend, [])
        folders += [model / str(number) for number in served]
        try:
            launcher.install_requirements(config.backend, folders)
        except CannotHost as error:
            raise UnavailableError(f"{model.name} cannot be served: {error}. Or choose another --server.") from None


def load_fault(name: str, stated: str, log: Path) -> str:
    """A model whose config cannot be read has no state on the server. Only the log says why."""
    text = log.read_text(errors="replace")
    if typo := re.search(rf"ModelConfig: (\d+):\d+: (.*)\n.*'{re.escape(name)}': failed to read text proto", text):
        return brief(f"config.pbtxt:{typo[1]}: {typo[2].rstrip('.')}")
    errors = [line for line in text.splitlines() if line.startswith("E") and name in line]
    if stated == "not loaded" and errors:
        return brief(re.sub(r"^E\d{4} .*?\] ", "", errors[0]))
    return brief(stated)
