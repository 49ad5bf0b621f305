"""Run the TensorRT builder that matches the server, since a plan is locked to its version and its GPU."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import IO

from repo_builder.backends.tensorrt import PLAN, Profile
from repo_builder.domain import ServerInfo
from repo_builder.errors import brief
from repo_builder.interfaces import ConversionError
from repo_builder.servers import container, gpu, local
from repo_builder.servers.engines import Engine, last_words, mount
from repo_builder.system import machine
from repo_builder.system.processes import Guarded, how_it_ended

_TIMINGS = "timing.cache"
_DISTRIBUTIONS = ("tensorrt", "tensorrt-cu13", "tensorrt-cu12")
#: How the builder and CUDA say it. Older versions misspell the second.
_NO_MEMORY = re.compile(r"out ?of ?memory|insuff?icient (workspace|memory)|memory is insufficient", re.IGNORECASE)
#: The error for a layer whose every kernel was skipped. Only warnings before it, if anything, say that memory was why.
_NO_KERNEL = "Could not find any implementation"
_TOO_MANY_ELEMENTS = re.compile(r"volume exceeds|exceeds? \(?2\^31", re.IGNORECASE)


class TooLarge(ConversionError):
    """The build may succeed for smaller shapes."""


@dataclass(frozen=True)
class Order:
    """What to build."""

    onnx: Path  # any external weights lie beside it
    shapes: Profile
    tf32: bool
    shorter: Sequence[Profile] = ()  # further profiles, for shorter inputs

    @property
    def profiles(self) -> list[Profile]:
        """A graph with no varying axis must be given none."""
        if not self.shapes:
            return []
        return [self.shapes, *self.shorter]


def package_version() -> str | None:
    """None if the `tensorrt` package is missing, and "" if only importing it would tell."""
    for name in _DISTRIBUTIONS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return ".".join(metadata.version(name).split(".")[:3])
    return "" if importlib.util.find_spec("tensorrt") else None


def obstacle(server: ServerInfo) -> str | None:
    """Why no plan can be built for a server that has a GPU."""
    if not server.tensorrt:
        return "the server has no TensorRT backend of a known version"
    if int(server.tensorrt.partition(".")[0]) < 10:
        return f"the server runs TensorRT {server.tensorrt}, and plans need 10 or later. Use Triton 24.05 or later"
    if server.home is None or uses_trtexec(server):
        return None
    package = package_version()
    advice = f"Run pip install 'tensorrt=={server.tensorrt}.*'"
    if package is None:
        return f"neither the tensorrt package nor a trtexec of version {server.tensorrt} is installed. {advice}"
    if package and package != server.tensorrt:
        return f"the tensorrt package is {package}, and the server's {server.tensorrt} would refuse its plans. {advice}"
    return None


def uses_trtexec(server: ServerInfo) -> bool:
    """Whether trtexec builds, and not the package. It usually came with the server, while pip installs the newest."""
    if server.image:
        return True
    if not server.home:
        return False
    installed = local.survey(server.home)
    if installed.trtexec_version:
        return installed.trtexec_version == server.tensorrt
    return bool(installed.trtexec) and package_version() != server.tensorrt


def trtexec_arguments(order: Order, folder: str, out: str) -> list[str]:
    """Only flags that TensorRT 10 and 11 both take. Precision comes from the graph, as 11 has no flags for it."""
    words = [f"--onnx={folder}/{order.onnx.name}", f"--saveEngine={out}/{PLAN}", f"--timingCacheFile={out}/{_TIMINGS}"]
    words += ["--stronglyTyped", "--skipInference"]
    if not order.tf32:
        words.append("--noTF32")
    if odd := [name for name in order.shapes if re.search("[,'*]", name)]:
        raise ConversionError(f"trtexec cannot be given the input {odd[0]!r}. Name it without a comma, quote or star")
    for number, profile in enumerate(order.profiles):
        if order.shorter:
            words.append(f"--profile={number}")
        for position, flag in enumerate(("--minShapes", "--optShapes", "--maxShapes")):
            listed = (f"{name}:{'x'.join(map(str, bounds[position]))}" for name, bounds in profile.items())
            words.append(f"{flag}={','.join(listed)}")
    return words


def build(order: Order, server: ServerInfo, scratch: Path, target: Path, *, reuse_timings: bool) -> int:
    """Write the plan to `target`, and print what the builder said. Returns the bytes that it says an instance needs."""
    out = scratch / uuid.uuid4().hex
    out.mkdir()
    cache = timing_cache(server)
    if reuse_timings:
        with contextlib.suppress(OSError):
            shutil.copyfile(cache, out / _TIMINGS)
    with (out / "log").open("w+b") as log:
        try:
            with _start(order, server, out, log) as process:
                code = process.wait()
        finally:
            log.seek(0)
            output = log.read().decode(errors="replace")
            print(output, flush=True)
    if code or not (out / PLAN).is_file():
        raise _failure(output, code)
    _check_loadable(output, server)
    shutil.copyfile(out / PLAN, target)  # not a move: a rootful engine's files belong to root
    with contextlib.suppress(OSError):  # the cache only saves time
        cache.parent.mkdir(parents=True, exist_ok=True)
        staged = cache.with_name(out.name)
        shutil.copyfile(out / _TIMINGS, staged)
        staged.replace(cache)
    return sum(map(int, re.findall(r"Total Activation Memory: (\d+)", output)))


def _check_loadable(output: str, server: ServerInfo) -> None:
    """The builder succeeds with some plans that Triton cannot load."""
    if warning := re.search(r"Profile k\w+ values are not self-consistent.*", output):
        raise ConversionError(f"the model does not take its whole range: set --shape. {brief(warning[0], 200)}")
    version = re.search(r"TensorRT version: (\d+\.\d+\.\d+)", output)
    if version and version[1] != server.tensorrt:
        raise ConversionError(f"trtexec is {version[1]}, and the server's {server.tensorrt} would refuse its plans")


def timing_cache(server: ServerInfo) -> Path:
    """Kernel timings hold for one TensorRT on one model of GPU, whatever the network."""
    return machine.cache_folder() / "tensorrt" / re.sub(r"[^\w.]+", "-", f"{server.tensorrt} {server.gpu}.cache")


def start_trtexec(
    server: ServerInfo, given: Path, out: Path, words: Callable[[str, str], list[str]], log: IO[bytes]
) -> Guarded:
    """Run the server's own trtexec in `out`. `words` gets both folders as trtexec will see them."""
    if server.engine and server.image:
        engine = Engine(server.engine)
        image = engine.image(server.image)
        trtexec = container.survey(engine, image).trtexec if image else None
        if not image or not trtexec:
            raise ConversionError(f"{server.image} has no trtexec. Give --image one of NVIDIA's full -py3 images")
        # As the container's root, who under a rootless engine is the user that owns these folders.
        flags = [mount(given, "/given"), mount(out, "/out", writable=True), "--workdir=/out", "--user=0"]
        flags += ["--network=none", *engine.gpu_flags(gpu.detect())]
        return engine.start(image, flags, [trtexec, *words("/given", "/out")], log)
    trtexec = local.survey(server.home).trtexec if server.home else None
    if not trtexec:
        raise ConversionError("the server has no trtexec")
    return _on_the_gpus([trtexec, *words(str(given.absolute()), str(out))], out, log)


def _start(order: Order, server: ServerInfo, out: Path, log: IO[bytes]) -> Guarded:
    if uses_trtexec(server):
        return start_trtexec(server, order.onnx.parent, out, partial(trtexec_arguments, order), log)
    job = {
        "onnx": str(order.onnx),
        "profiles": order.profiles,
        "tf32": order.tf32,
        "version": server.tensorrt,
        "plan": str(out / PLAN),
        "timing_cache": str(out / _TIMINGS),
    }
    script = Path(__file__).with_name("builder.py")
    return _on_the_gpus([sys.executable, str(script), json.dumps(job)], out, log)


def _on_the_gpus(command: list[str], out: Path, log: IO[bytes]) -> Guarded:
    return Guarded(command, output=log, cwd=out, env=dict(os.environ, CUDA_VISIBLE_DEVICES=gpu.visible(gpu.detect())))


def _failure(output: str, code: int) -> ConversionError:
    """The first error is the cause, and the rest follow from it. The parser leads in with lines that say where."""
    errors = re.findall(r"\[E\] (?:\[TRT\] )?(.+)", output)
    causes = [line for line in errors if not re.search(r"While parsing node|--- (Begin|End) node|^\W*$", line)]
    reason = f"the TensorRT builder {how_it_ended(code)}: {last_words(output)}"
    if causes:
        reason = brief(causes[0], 280)
    error_text = "\n".join(errors)
    # A build that fails for another reason may have warned of memory too, for kernels that it could do without.
    warnings_count = _NO_KERNEL in error_text or not causes
    if _NO_MEMORY.search(output if warnings_count else error_text):
        return TooLarge(f"the GPU's memory ran out: lower --batch-sizes or --shape. {reason}")
    was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # as the kernel does when the host's memory runs out
    if _NO_KERNEL in error_text or _TOO_MANY_ELEMENTS.search(error_text) or was_killed:
        return TooLarge(reason)
    return ConversionError(reason)
