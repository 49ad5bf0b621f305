"""Choose the Triton that checks and serves."""

import logging
import re
from collections.abc import Mapping, Sequence

from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import BuildOptions, ServerOptions
from repo_builder.servers import cuda_check, embedded, gpu, local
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
    if options.device == "cpu":
        return []
    return gpu.detect(options.gpus)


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
        return _container(options, gpus)
    return _embedded(options, gpus)


def _container(options: BuildOptions, gpus: Sequence[Gpu]) -> Container:
    image = options.image or DEFAULT_IMAGE
    if engine := holder_of(image) or working_engine():
        return Container(engine, image, gpus, options.step_timeout)
    obstacles = [engine.obstacle() for engine in ENGINES]
    reasons = ", and ".join(obstacle.reason for obstacle in obstacles if obstacle)
    raise UnavailableError(f"no container can run: {reasons}. Set up one of them, or choose another --server.")


def _embedded(options: ServerOptions, gpus: Sequence[Gpu]) -> Embedded:
    if not gpus or embedded.obstacle():
        return Embedded()
    faults = cuda_check.faults(gpu.visible(gpus))
    if embedded_uses_gpu(options, faults):
        return Embedded(gpus, faults)
    advice = f"{faults['pytorch']}. {cuda_check.FIXES['pytorch']}, or use --server container"
    if demands_gpu(options):
        raise UnavailableError(f"the embedded Triton runs models with this Python's packages, and {advice}.")
    if "onnxruntime" not in faults:
        advice += ". --device gpu would build for ONNX Runtime, which can"
    log.warning("The embedded Triton leaves the GPU (%s) unused, since %s.", gpus[0].name, advice)
    return Embedded()


def demands_gpu(options: ServerOptions) -> bool:
    return options.device == "gpu" or bool(options.gpus)


def embedded_uses_gpu(options: ServerOptions, faults: Mapping[str, str]) -> bool:
    """Whether the embedded server takes the GPU that is there, given the `faults` of `cuda_check`.

    Without torch, a model that does not export to ONNX would have no candidate left. So only a user who asks for the
    GPU gets it with ONNX Runtime alone.
    """
    if "pytorch" not in faults:
        return True
    return demands_gpu(options) and "onnxruntime" not in faults


def choose_kind(options: ServerOptions, gpus: Sequence[Gpu]) -> str:
    """Settle `auto`."""
    kind = _stated_kind(options)
    if kind != "auto":
        return kind
    if not local.obstacle(DEFAULT_HOME):
        return "local"
    if holder_of(DEFAULT_IMAGE):
        return "container"
    is_worth_a_pull = gpus or embedded.obstacle()
    if is_worth_a_pull and working_engine():
        return "container"
    return "embedded"


def _stated_kind(options: ServerOptions) -> str:
    """Naming an image or a folder asks for that kind of server."""
    if options.image is not None and not IMAGE_NAME.fullmatch(options.image):
        raise UsageError(f"--image {options.image!r} is not an image's name. Write one like {DEFAULT_IMAGE}.")
    kind = options.server
    for flag, value, implied in (
        ("--image", options.image, "container"),
        ("--triton-dir", options.triton_dir, "local"),
    ):
        if not value:
            continue
        if kind not in ("auto", implied):
            raise UsageError(f"{flag} is for --server {implied}, and this server is {kind}. Leave one of them out.")
        kind = implied
    return kind


def holder_of(image: str) -> Engine | None:
    return next((engine for engine in ENGINES if not engine.absence() and engine.image(image)), None)


def working_engine() -> Engine | None:
    return next((engine for engine in ENGINES if not engine.obstacle()), None)
