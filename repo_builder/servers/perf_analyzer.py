"""NVIDIA's perf_analyzer: find or fetch it, give it the user's samples, and read what it measured."""

import base64
import csv
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from repo_builder.domain import Signature, SweepPoint
from repo_builder.errors import BuildError, UnavailableError, brief
from repo_builder.runtime.structure import Array, Arrays
from repo_builder.servers import embedded, wheels
from repo_builder.system import machine, stored
from repo_builder.system.processes import Guarded
from repo_builder.triton import config

PROGRAM = "perf_analyzer"
# The last release whose binary runs on glibc before 2.38. There, pip's perf-analyzer is an empty placeholder.
WHEEL = wheels.Wheel(
    purpose=PROGRAM,
    name="tritonclient",
    version="2.51.0",
    platform="manylinux1_x86_64",
    sha256="c485bb0123bdf310f90bc8b03d3489b28df2ffed55b30c7eee0b795b48113d52",
)
_LIBRARIES = {"libcudart.so.12": "libcudart*", "libb64.so.0d": "libb64*"}  # it needs these; the server's wheel has them
_MOST_BYTES = 16 << 20
# What it says when no answer reached it in a window, and when the server's statistics did not move in one.
_EMPTY_WINDOW = ("No valid requests recorded", "failed to find the requested model version")


def locate(fetch: bool = False) -> Path | None:
    """A perf_analyzer that runs: the one on PATH, or else the one in the user's cache."""
    cached = machine.cache_folder() / f"{PROGRAM}-{WHEEL.version}" / PROGRAM
    for program in (shutil.which(PROGRAM), cached):
        if program and _runs(Path(program)):
            return Path(program)
    if not fetch:
        return None
    if not embedded.platform_obstacle():
        _install(cached)
    if not _runs(cached):
        raise UnavailableError(f"no {PROGRAM} runs here. Install perf-analyzer with pip, or use NVIDIA's SDK image.")
    return cached


def _runs(program: Path) -> bool:
    try:
        return subprocess.run([program, "--version"], capture_output=True, timeout=30, check=False).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def _install(script: Path) -> None:
    binary = next(wheels.unpacked(WHEEL).glob(f"*.data/data/bin/{PROGRAM}"))
    libraries = wheels.unpacked(embedded.WHEEL) / "nvidia_pytriton.libs"
    with wheels.drafted(script.parent) as draft:
        for name, pattern in _LIBRARIES.items():
            (draft / name).symlink_to(next(libraries.glob(pattern)))
        command = f'LD_LIBRARY_PATH={shlex.quote(str(script.parent))} exec {shlex.quote(str(binary))} "$@"'
        (draft / PROGRAM).write_text(f"#!/bin/sh\n{command}\n", encoding="utf-8")
        (draft / PROGRAM).chmod(0o755)


def write_input_data(path: Path, requests: Sequence[Arrays], signature: Signature) -> None:
    """One entry a request, without the batch axis. Left to itself, perf_analyzer sends random bytes."""
    entries = []
    size = 0
    filled = [request for request in requests if all(array.size for array in request.values())]
    for request in filled or requests:  # it crashes on a tensor with no values
        arrays = request
        if signature.batched:
            arrays = {name: array[0, ...] for name, array in request.items()}
        entries.append({name: _entry(array) for name, array in arrays.items()})
        size += sum(len(config.raw_bytes(array)) for array in arrays.values())
        if size > _MOST_BYTES:
            break
    stored.write_atomically(path, json.dumps({"data": entries}))


def _entry(array: Array) -> dict[str, object]:
    """Base64 carries what JSON cannot: half precision, NaN, 64-bit integers and bytes that are not text."""
    content = base64.b64encode(config.raw_bytes(array)).decode()
    return {"content": {"b64": content}, "shape": list(array.shape or [1])}


def command(program: Path | str, model: str, url: str, data: Path, clients: int) -> list[str]:
    words = [program, "-m", model, "-i", "grpc", "-u", url, "--input-data", data, "--concurrency-range", clients]
    return [str(word) for word in words]


def measure(words: Sequence[str], label: str, table: Path, seconds: float, timeout: float) -> SweepPoint:
    """Run one level of concurrency: within a sweep, an unstable level ends all later ones without a word.

    It times windows, since with a request count it rounds the time to whole seconds.
    """
    table.unlink(missing_ok=True)
    log = table.with_suffix(".log")
    timing = ["--measurement-interval", f"{seconds * 1000:.0f}", "--stability-percentage", "999", "--max-trials", "6"]
    without_proxies = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with (
        log.open("wb") as output,
        Guarded([*words, *timing, "-f", table], output=output, env=without_proxies) as process,
    ):
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise BuildError(f"{PROGRAM} did not finish within {timeout:g} s") from None
    rows = []
    if table.exists():
        rows = list(csv.DictReader(table.read_text().splitlines()))
    if not rows or not float(rows[0]["Inferences/Second"]):
        lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
        if any(sign in line for line in lines for sign in _EMPTY_WINDOW) and 6 * seconds < timeout:
            return measure(words, label, table, 2 * seconds, timeout)  # a whole window fell between two batches
        raise BuildError(f"{PROGRAM} gave no result: {brief(' '.join(lines[-2:]), 200)}")
    row = rows[0]
    p50, p99 = (float(row[f"p{percentile} latency"]) / 1000 for percentile in (50, 99))
    return SweepPoint(label, int(row["Concurrency"]), float(row["Inferences/Second"]), p50, p99)
