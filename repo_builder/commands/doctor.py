"""What this machine can build and serve, and the fix for each gap. Nothing is downloaded or changed."""

import contextlib
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata

from repo_builder.backends.tensorrt import tools
from repo_builder.domain import ServerInfo, count
from repo_builder.errors import UnavailableError
from repo_builder.options import BuildOptions
from repo_builder.servers import choice, container, embedded, local, perf_analyzer
from repo_builder.servers.engines import ENGINES, Engine
from repo_builder.servers.gpu import Gpu
from repo_builder.servers.inventory import DEFAULT_HOME, Inventory
from repo_builder.system import machine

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
    name, home = options.image or container.DEFAULT_IMAGE, options.triton_dir or DEFAULT_HOME
    holder = choice.holder_of(name)
    image, in_image = _image(name, holder)
    installed = None if local.obstacle(home) else local.survey(home)
    findings = [_embedded(), _local(options, installed), *map(_engine, ENGINES), image, _gpu(gpus, options)]
    if kind == "container" and (doubt := container.old_driver(name, gpus)):
        findings.append(Finding("driver", False, *doubt))
    if kind == "container" and (obstacle := container.too_old(name, gpus)):
        findings.append(Finding("GPU in a container", False, *obstacle))
    elif holder and in_image and gpus:
        findings.append(_pass_through(holder, name, gpus))
    findings += [_tensorrt(kind, installed if kind == "local" else in_image, gpus, options), _perf_analyzer()]
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    findings += _packages(versions)

    ok = {finding.topic: finding.ok for finding in findings}
    in_container = ok.get("GPU in a container", True) and (ok["image"] if holder else ok["docker"] or ok["podman"])
    device = "gpu" if gpus and kind != "embedded" else "cpu"
    starts = in_container if kind == "container" else ok[f"{kind} Triton"]
    wanted = "gpu" if options.gpus else options.device
    return Diagnosis(kind if starts and wanted in ("auto", device) else None, device, tuple(findings), versions)


def _embedded() -> Finding:
    if reason := embedded.obstacle():
        return Finding("embedded Triton", False, reason, "Use --server container, with Docker or Podman.")
    fetched = (machine.cache_folder() / f"{embedded.WHEEL.name}-{embedded.WHEEL.version}").is_dir()
    state = "" if fetched else "; the first build fetches it"
    return Finding("embedded Triton", True, f"{embedded.TRITON_VERSION}, on the CPU{state}")


def _local(options: BuildOptions, found: Inventory | None) -> Finding:
    home = options.triton_dir or DEFAULT_HOME
    if found:
        return Finding("local Triton", True, f"{home}: {_summary(found)}")
    fix = "Run build-repo inside NVIDIA's image, or give --triton-dir the folder with Triton's bin/ and backends/."
    return Finding("local Triton", False, str(local.obstacle(home)), fix)


def _summary(found: Inventory) -> str:
    python = f"; Python {found.python}" if found.python else ""
    return f"Triton {found.version or 'of unknown version'} with {', '.join(found.backends) or 'no backends'}{python}"


def _engine(engine: Engine) -> Finding:
    if obstacle := engine.obstacle():
        return Finding(engine.name, False, *obstacle)
    images = [name for name in engine.images() if "triton" in name or name.startswith(container.DERIVED)]
    return Finding(engine.name, True, f"{engine.version()}; images: {', '.join(images) or 'none of Triton'}")


def _image(name: str, holder: Engine | None) -> tuple[Finding, Inventory | None]:
    if not holder or not (image := holder.image(name)):
        fix = "--server container pulls it on first use."
        return Finding("image", False, f"{name} is not on this machine", fix), None
    try:
        found = container.survey(holder, image)
    except UnavailableError as error:
        detail, _, fix = str(error).rpartition(". ")
        return Finding("image", False, detail, fix), None
    return Finding("image", True, f"{name}, under {holder.name}: {_summary(found)}"), found


def _gpu(gpus: Sequence[Gpu], options: BuildOptions) -> Finding:
    if gpus:
        detail = f"{count(len(gpus), 'GPU')}: {gpus[0].name}, compute capability {gpus[0].compute_capability}"
        return Finding("GPU", True, detail + (f", driver {gpus[0].driver}" if gpus[0].driver else ""))
    if options.device == "cpu":
        return Finding("GPU", False, "not looked for, with --device cpu", "Leave out --device.")
    fix = "If there is one, install NVIDIA's driver, and check CUDA_VISIBLE_DEVICES."
    return Finding("GPU", False, "nvidia-smi is missing, or lists none that may be used", fix)


def _pass_through(engine: Engine, name: str, gpus: Sequence[Gpu]) -> Finding:
    image = engine.image(name)
    if image and (obstacle := container.gpu_obstacle(engine, image, gpus)):
        return Finding("GPU in a container", False, *obstacle)
    return Finding("GPU in a container", True, f"{engine.name} passes it through")


def _tensorrt(kind: str, found: Inventory | None, gpus: Sequence[Gpu], options: BuildOptions) -> Finding:
    if not gpus:
        return Finding("TensorRT", False, "it needs an NVIDIA GPU", "Build on the kind of GPU that will serve.")
    if kind == "embedded":
        return Finding("TensorRT", False, "the embedded Triton has none", "Use --server container or local.")
    if not found:
        return Finding("TensorRT", False, "it comes with the server, which is not here yet", "See the lines above.")
    home = (options.triton_dir or DEFAULT_HOME) if kind == "local" else None
    reason = tools.obstacle(server := ServerInfo(kind, "", 1, home=home, tensorrt=found.tensorrt))
    if reason or not (home or found.trtexec):
        detail, _, fix = (reason or "the image has no trtexec").partition(". ")
        return Finding("TensorRT", False, detail, f"{fix or 'Use a full -py3 image of NVIDIA Triton'}.")
    builder = "the tensorrt package" if home and not tools.uses_trtexec(server) else found.trtexec
    return Finding("TensorRT", True, f"{found.tensorrt}; plans are built by {builder}")


def _perf_analyzer() -> Finding:
    if program := perf_analyzer.locate():
        return Finding("perf_analyzer", True, str(program))
    fix = "Only `build-repo compare` needs it, and fetches it on Linux x86-64. Elsewhere, pip install perf-analyzer."
    return Finding("perf_analyzer", False, "none that runs is on PATH or in the cache", fix)


def _version(name: str) -> str | None:
    for distribution in _RUNTIMES if name == "onnxruntime" else (name,):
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
