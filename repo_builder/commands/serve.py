"""Serve every model in a repository."""

import contextlib
import logging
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

log = logging.getLogger(__name__)


@contextlib.contextmanager
def serve(repository: str | os.PathLike[str], options: BuildOptions, **ports: Any) -> Iterator[Server]:
    if not options.output.is_dir():
        raise UsageError(f"{repository} is not a folder. Build a model into it first, with build-repo --model.")
    if (options.output / "config.pbtxt").exists():
        raise UsageError(f"{repository} is one model, not a repository. Serve the folder that holds it.")
    launcher = _launcher_for(options.output, options)
    descriptor, log_name = tempfile.mkstemp(prefix="triton-", suffix=".log")
    os.close(descriptor)
    log_file = Path(log_name)
    arguments = ["--load-model=*"]
    if _wants_response_cache(options.output):
        arguments.append(interface.CACHE_ARGUMENT)
    if any(map(_is_unchecked, options.output.iterdir())):
        arguments.append("--strict-readiness=false")
    with running(launcher, options.output, log_file, arguments=arguments, **ports) as server:
        _report_faults(server, options.output, log_file)
        try:
            yield server
        finally:
            if not server.death():  # a dead server's log is still wanted
                log_file.unlink()


def _report_faults(server: Server, repository: Path, log_file: Path) -> None:
    """A model that was carried over unchecked may need another server, and must not stop the rest."""
    for name, stated in server.client.states().items():
        if not stated:
            continue
        fault = load_fault(name, stated, log_file)
        if not _is_unchecked(repository / name):
            raise BuildError(f"Triton cannot load {name}: {fault}. Mend or remove it. The log is {log_file}.")
        log.warning("%s is not served: %s. It was carried over unchecked.", name, fault)


def _record_of(model: Path) -> manifest.Manifest | None:
    try:
        return manifest.read(model) if model.is_dir() else None
    except UsageError:  # Triton serves a model whose manifest is damaged
        return None


def _is_unchecked(model: Path) -> bool:
    record = _record_of(model)
    return bool(record and record.unchecked)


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
    record = _record_of(model)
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
            if _is_unchecked(model):
                version_folders[config.backend] = [folder for folder in folders if folder.parent != model]
                continue
            raise UnavailableError(f"{model.name} cannot be served: {error}. Or choose another --server.") from None


def load_fault(name: str, stated: str, log_file: Path) -> str:
    """A model whose config cannot be read has no state on the server. Only the log says why."""
    text = log_file.read_text(errors="replace")
    if typo := re.search(rf"ModelConfig: (\d+):\d+: (.*)\n.*'{re.escape(name)}': failed to read text proto", text):
        return brief(f"config.pbtxt:{typo[1]}: {typo[2].rstrip('.')}")
    errors = [line for line in text.splitlines() if line.startswith("E") and name in line]
    if stated == "not loaded" and errors:
        return brief(re.sub(r"^E\d{4} .*?\] ", "", errors[0]))
    return brief(stated)
