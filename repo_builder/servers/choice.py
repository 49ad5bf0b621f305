"""Choose the Triton that checks and serves."""

import logging
import re
from collections.abc import Sequence

from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import BuildOptions, ServerOptions
from repo_builder.servers import embedded, gpu, local
from repo_builder.servers.container import DEFAULT_IMAGE, Container
from repo_builder.servers.embedded import Embedded
from repo_builder.servers.engines import ENGINES, Engine
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import DEFAULT_HOME
from repo_builder.servers.local import Local
from repo_builder.servers.server import Launcher

log = logging.getLogger(__name__)
IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)


def choose_gpus(options: ServerOptions) -> list[Gpu]:
    if options.gpus and options.device == "cpu":
        raise UsageError("--gpus does not go with --device cpu. Leave one of them out.")
    return [] if options.device == "cpu" else gpu.detect(options.gpus)


def choose_launcher(options: BuildOptions) -> Launcher:
    gpus = choose_gpus(options)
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
    if options.device == "gpu" or options.gpus:
        raise UnavailableError(
            "the embedded Triton serves on the CPU alone. For a GPU, use --server container with Docker or "
            "Podman, or --server local."
        )
    if gpus:
        log.warning("The embedded Triton leaves the GPU (%s) unused. --server container uses it.", gpus[0].name)
    return Embedded()


def choose_kind(options: ServerOptions, gpus: Sequence[Gpu]) -> str:
    """Settle `auto`. Naming an image or a folder asks for that kind of server."""
    if options.image is not None and not IMAGE_NAME.fullmatch(options.image):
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
