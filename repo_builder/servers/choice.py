"""Choose the Triton that checks and serves."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import BuildOptions
from repo_builder.release import manifest
from repo_builder.servers import embedded, gpu, local
from repo_builder.servers.container import DEFAULT_IMAGE, Container
from repo_builder.servers.embedded import Embedded
from repo_builder.servers.engines import ENGINES, Engine
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import DEFAULT_HOME
from repo_builder.servers.local import Local
from repo_builder.servers.server import CannotHost, Launcher, equip

log = logging.getLogger(__name__)
_IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)


def choose_launcher(options: BuildOptions) -> Launcher:
    gpus = [] if options.device == "cpu" else gpu.detect()
    kind = choose_kind(options, gpus)
    if options.device == "gpu" and not gpus:
        raise UnavailableError(
            "--device gpu needs an NVIDIA GPU, and nvidia-smi lists none that CUDA_VISIBLE_DEVICES allows. "
            "Check the driver, or leave out --device."
        )
    if kind == "local":
        return Local(options.triton_dir or DEFAULT_HOME, gpus)
    if kind == "container":
        image = options.image or DEFAULT_IMAGE
        if engine := holder_of(image) or working_engine():
            return Container(engine, image, gpus, options.step_timeout)
        reasons = ", and ".join(obstacle.reason for engine in ENGINES if (obstacle := engine.obstacle()))
        raise UnavailableError(f"no container can run: {reasons}. Set up one of them, or choose another --server.")
    if options.device == "gpu":
        raise UnavailableError(
            "the embedded Triton serves on the CPU alone. For --device gpu, use --server container with Docker or "
            "Podman, or --server local."
        )
    if gpus:
        log.warning("The embedded Triton leaves the GPU (%s) unused. --server container uses it.", gpus[0].name)
    return Embedded()


def choose_kind(options: BuildOptions, gpus: Sequence[Gpu]) -> str:
    """Settle `auto`. Naming an image or a folder asks for that kind of server."""
    if options.image is not None and not _IMAGE_NAME.fullmatch(options.image):
        raise UsageError(f"--image {options.image!r} is not an image's name. Write one like {DEFAULT_IMAGE}.")
    kind = options.server
    for flag, value, implied in (
        ("--image", options.image, "container"),
        ("--triton-dir", options.triton_dir, "local"),
    ):
        if value and kind not in ("auto", implied):
            raise UsageError(f"{flag} is for --server {implied}, and this server is {kind}. Leave one of them out.")
        kind = implied if value else kind
    if kind != "auto":
        return kind
    if not local.obstacle(DEFAULT_HOME):
        return "local"
    if holder_of(DEFAULT_IMAGE) or ((gpus or embedded.obstacle()) and working_engine()):
        return "container"
    return "embedded"


def holder_of(image: str) -> Engine | None:
    return next((engine for engine in ENGINES if not engine.absence() and engine.image(image)), None)


def working_engine() -> Engine | None:
    return next((engine for engine in ENGINES if not engine.obstacle()), None)


def launcher_for(repository: Path, options: BuildOptions) -> Launcher:
    """A server that is ready for a repository's models: unless told otherwise, the image that checked them."""
    models = sorted(folder for folder in repository.iterdir() if (folder / "config.pbtxt").is_file())
    if options.server in ("auto", "container") and not options.image and not options.triton_dir:
        images = set(filter(None, map(_checked_on, models)))
        if len(images) == 1 and holder_of(image := images.pop()):  # a file's word alone never starts a download
            options = replace(options, image=image)
    launcher = choose_launcher(options)
    for model in models:
        config = (model / "config.pbtxt").read_text("utf-8-sig", "replace")
        if re.search(r"""^[^#\n]*\bbackend\s*:\s*["']python["']""", config, re.MULTILINE):
            versions = [folder for folder in model.iterdir() if folder.name.isdecimal()]
            try:
                equip(launcher, "python", sorted(versions, key=lambda folder: int(folder.name))[-1:])
            except CannotHost as error:
                raise UnavailableError(f"{model.name} cannot be served: {error}. Or choose another --server.") from None
    return launcher


def _checked_on(model: Path) -> str | None:
    with contextlib.suppress(UsageError):  # Triton serves a model whose manifest is damaged
        if (record := manifest.read(model)) and _IMAGE_NAME.fullmatch(record.server.image or ""):
            return record.server.image
    return None
