"""What this machine can build and serve, and the fix for each gap. Nothing is downloaded or changed."""

import contextlib
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from repo_builder.backends.tensorrt import tools
from repo_builder.domain import ServerInfo, count
from repo_builder.errors import UnavailableError
from repo_builder.options import BuildOptions
from repo_builder.servers import choice, container, cuda_check, embedded, gpu, local, perf_analyzer
from repo_builder.servers.engines import ENGINES, Engine
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import DEFAULT_HOME, Inventory

_PACKAGES = ("triton-repo-builder", "torch", "onnx", "onnxruntime", "onnxscript", "numpy", "tritonclient")
_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")  # two distributions of one module


@dataclass(frozen=True)
class Finding:
    topic: str
    ok: bool
    detail: str
    fix: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    server: str | None  # the kind that a build with these options would use; None if it could not start
    device: str
    findings: tuple[Finding, ...]
    versions: dict[str, str | None]


def diagnose(options: BuildOptions) -> Diagnosis:
    gpus = choice.choose_gpus(options)
    kind = choice.choose_kind(options, gpus)
    image_name = options.image or container.DEFAULT_IMAGE
    holder = choice.holder_of(image_name)
    image_finding, image_inventory = _image(image_name, holder)
    home = options.triton_dir or DEFAULT_HOME
    local_finding, local_inventory = _local(home)
    findings = [_embedded(), local_finding, *map(_engine, ENGINES), image_finding, _gpu(gpus, options)]

    uses_gpu = bool(gpus)
    if kind == "embedded" and gpus:
        cuda_faults = cuda_check.faults(gpu.visible(gpus))
        findings += _frameworks_on_gpu(cuda_faults)
        uses_gpu = choice.embedded_uses_gpu(options, cuda_faults)
    findings += _container_on_gpu(kind, image_name, holder if image_inventory else None, gpus)
    findings.append(_tensorrt(kind, local_inventory if kind == "local" else image_inventory, gpus, home))
    findings.append(_perf_analyzer())
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    findings += _packages(versions)

    device = "gpu" if uses_gpu else "cpu"
    lacks_gpu = choice.demands_gpu(options) and not uses_gpu
    if lacks_gpu or not _starts(kind, findings, has_image=bool(holder)):
        return Diagnosis(None, device, tuple(findings), versions)
    return Diagnosis(kind, device, tuple(findings), versions)


def _starts(kind: str, findings: Sequence[Finding], *, has_image: bool) -> bool:
    """Whether this kind of server would start."""
    ok = {finding.topic: finding.ok for finding in findings}
    if kind != "container":
        return ok[f"{kind} Triton"]
    if not ok.get("GPU in a container", True):
        return False
    if has_image:
        return ok["image"]
    return ok["docker"] or ok["podman"]  # which would pull it


def _embedded() -> Finding:
    if reason := embedded.obstacle():
        return Finding("embedded Triton", False, reason, "Use --server container, with Docker or Podman.")
    detail = embedded.TRITON_VERSION
    if not embedded.WHEEL.folder.is_dir():
        detail += "; the first build fetches it"
    return Finding("embedded Triton", True, detail)


def _frameworks_on_gpu(cuda_faults: Mapping[str, str]) -> Iterator[Finding]:
    for backend, framework in cuda_check.FRAMEWORKS.items():
        topic = f"{framework} on the GPU"
        if backend in cuda_faults:
            yield Finding(topic, False, cuda_faults[backend], f"{cuda_check.FIXES[backend]}.")
        else:
            yield Finding(topic, True, "the embedded Triton can use it")


def _local(home: Path) -> tuple[Finding, Inventory | None]:
    if reason := local.obstacle(home):
        fix = "Run build-repo inside NVIDIA's image, or give --triton-dir the folder with Triton's bin/ and backends/."
        return Finding("local Triton", False, reason, fix), None
    inventory = local.survey(home)
    return Finding("local Triton", True, f"{home}: {_summary(inventory)}"), inventory


def _summary(inventory: Inventory) -> str:
    backends = ", ".join(inventory.backends) or "no backends"
    summary = f"Triton {inventory.version or 'of unknown version'} with {backends}"
    if inventory.python:
        summary += f"; Python {inventory.python}"
    return summary


def _engine(engine: Engine) -> Finding:
    if obstacle := engine.obstacle():
        return Finding(engine.name, False, *obstacle)
    images = [name for name in engine.images() if "triton" in name or name.startswith(container.DERIVED)]
    return Finding(engine.name, True, f"{engine.version()}; images: {', '.join(images) or 'none of Triton'}")


def _image(name: str, holder: Engine | None) -> tuple[Finding, Inventory | None]:
    image = holder and holder.image(name)
    if not holder or not image:
        fix = "--server container pulls it on first use."
        return Finding("image", False, f"{name} is not on this machine", fix), None
    try:
        inventory = container.survey(holder, image)
    except UnavailableError as error:
        detail, _, fix = str(error).rpartition(". ")
        return Finding("image", False, detail, fix), None
    return Finding("image", True, f"{name}, under {holder.name}: {_summary(inventory)}"), inventory


def _gpu(gpus: Sequence[Gpu], options: BuildOptions) -> Finding:
    if gpus:
        detail = f"{count(len(gpus), 'GPU')}: {gpus[0].name}, compute capability {gpus[0].compute_capability}"
        if gpus[0].driver:
            detail += f", driver {gpus[0].driver}"
        return Finding("GPU", True, detail)
    if options.device == "cpu":
        return Finding("GPU", False, "not looked for, with --device cpu", "Leave out --device.")
    fix = "If there is one, install NVIDIA's driver, and check CUDA_VISIBLE_DEVICES."
    return Finding("GPU", False, "nvidia-smi is missing, or lists none that may be used", fix)


def _container_on_gpu(kind: str, name: str, holder: Engine | None, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """`holder` is the engine that has this image and can run it."""
    if kind == "container":
        if doubt := container.old_driver(name, gpus):
            yield Finding("driver", False, *doubt)
        if obstacle := container.too_old(name, gpus):
            yield Finding("GPU in a container", False, *obstacle)
            return
    if holder and gpus:
        yield _pass_through(holder, name, gpus)


def _pass_through(engine: Engine, name: str, gpus: Sequence[Gpu]) -> Finding:
    image = engine.image(name)
    if image and (obstacle := container.gpu_obstacle(engine, image, gpus)):
        return Finding("GPU in a container", False, *obstacle)
    return Finding("GPU in a container", True, f"{engine.name} passes it through")


def _tensorrt(kind: str, inventory: Inventory | None, gpus: Sequence[Gpu], home: Path) -> Finding:
    if not gpus:
        return Finding("TensorRT", False, "it needs an NVIDIA GPU", "Build on the kind of GPU that will serve.")
    if kind == "embedded":
        return Finding("TensorRT", False, "the embedded Triton has none", "Use --server container or local.")
    if not inventory:
        return Finding("TensorRT", False, "it comes with the server, which is not here yet", "See the lines above.")
    is_local = kind == "local"
    server = ServerInfo(kind, "", 1, home=home if is_local else None, tensorrt=inventory.tensorrt)
    reason = tools.obstacle(server)
    if not (reason or is_local or inventory.trtexec):
        reason = "the image has no trtexec"
    if reason:
        detail, _, fix = reason.partition(". ")
        return Finding("TensorRT", False, detail, f"{fix or 'Use a full -py3 image of NVIDIA Triton'}.")
    builder = str(inventory.trtexec)
    if is_local and not tools.uses_trtexec(server):
        builder = "the tensorrt package"
    return Finding("TensorRT", True, f"{inventory.tensorrt}; plans are built by {builder}")


def _perf_analyzer() -> Finding:
    if program := perf_analyzer.locate():
        return Finding("perf_analyzer", True, str(program))
    fix = "Only `build-repo compare` needs it, and fetches it on Linux x86-64. Elsewhere, pip install perf-analyzer."
    return Finding("perf_analyzer", False, "none that runs is on PATH or in the cache", fix)


def _version(name: str) -> str | None:
    distributions = _RUNTIMES if name == "onnxruntime" else (name,)
    for distribution in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return None


def _packages(versions: dict[str, str | None]) -> Iterator[Finding]:
    present = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    yield Finding("versions", True, present)
    if missing := [name for name, version in versions.items() if not version and name != _PACKAGES[0]]:
        yield Finding("packages", False, f"missing: {', '.join(missing)}", "Install build-repo again with pip.")
    if all(any(metadata.distributions(name=name)) for name in _RUNTIMES):
        fix = "Run pip uninstall onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu."
        yield Finding("ONNX Runtime", False, "onnxruntime and onnxruntime-gpu overwrite each other's files", fix)
