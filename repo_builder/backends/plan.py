"""Decide which routes to try, round by round."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from repo_builder.backends import TABLE
from repo_builder.backends.backend import Backend, Route
from repo_builder.domain import Artifact, Candidate, Reference, ServerInfo
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import BuildOptions

ROUNDS = 1 + max(route.round for backend in TABLE.values() for route in backend.routes)
_SOURCES = {"function": "a function on NumPy arrays", "onnx": "an ONNX file", "torchscript": "a TorchScript model"}


@dataclass(frozen=True)
class Attempt:
    """A candidate to be made. It names its route, since functions do not cross to the worker."""

    candidate: Candidate
    route: int | None = None  # an index into the backend's routes; None for a --candidate file
    base: Artifact | None = None
    file: Path | None = None


def candidate_name(backend: Backend, route: Route) -> str:
    return "-".join(part for part in (backend.name, route.label, route.precision) if part)


def check_request(options: BuildOptions, server: ServerInfo) -> None:
    """Refuse what cannot be done before any time is spent."""
    asked = {*options.backends, *(_backend_for(file).name for file in options.candidate)}
    for backend in (TABLE[name] for name in sorted(asked)):
        if server.device not in backend.devices and options.backends == (backend.name,):
            raise UnavailableError(
                f"{backend.name} needs an NVIDIA GPU, and this build has none. Choose other --backends."
            )
    for file in options.candidate:
        if not file.is_file():
            raise UsageError(f"--candidate {file} does not exist. Check the path.")
    names = {candidate_name(backend, route) for backend in TABLE.values() for route in backend.routes}
    names |= {attempt.candidate.name for attempt in _files(options)}
    if unknown := set(options.only) - names:
        raise UsageError(f"--only {min(unknown)} is not a candidate. Choose from: {', '.join(sorted(names))}.")


def plan_round(
    number: int, done: Sequence[Candidate], reference: Reference, options: BuildOptions, server: ServerInfo
) -> Iterator[Attempt]:
    """This round's attempts. One whose candidate is already `skipped` is only there to be listed."""
    for backend in TABLE.values():
        asked = not options.backends or backend.name in options.backends
        obstacle = _obstacle(backend, reference, server)
        usable = [route for route in backend.routes if reference.source in route.sources]
        if asked and (obstacle or not usable) and number == 0 and not options.only:
            reason = obstacle or f"{_SOURCES[reference.source]} cannot be converted to it"
            yield Attempt(Candidate(f"{backend.name}-fp32", backend.name, "fp32", "skipped", reason=reason))
        for route in usable if asked and not obstacle else ():
            name = candidate_name(backend, route)
            if route.round == number and _wanted(backend, route, done, options):
                base = _fastest(route.starts_from, done)
                if base or not route.starts_from:
                    yield Attempt(Candidate(name, backend.name, route.precision), backend.routes.index(route), base)
    for attempt in _files(options) if number == 0 else ():
        candidate = attempt.candidate
        if obstacle := _obstacle(TABLE[candidate.backend], reference, server):
            yield Attempt(Candidate(candidate.name, candidate.backend, "fp32", "skipped", reason=obstacle))
        elif not options.only or candidate.name in options.only:
            yield attempt


def _wanted(backend: Backend, route: Route, done: Sequence[Candidate], options: BuildOptions) -> bool:
    if options.only:  # what a named candidate starts from is built too
        bases = {r.starts_from for b in TABLE.values() for r in b.routes if candidate_name(b, r) in options.only}
        return candidate_name(backend, route) in options.only or (backend.name in bases and route.round == 0)
    return route.wanted([candidate for candidate in done if candidate.backend == backend.name])


def _fastest(backend: str | None, done: Sequence[Candidate]) -> Artifact | None:
    artifacts = [
        c.artifact for c in done if c.backend == backend and c.passing and c.precision == "fp32" and c.artifact
    ]
    return min(artifacts, key=lambda artifact: artifact.seconds, default=None)


def _obstacle(backend: Backend, reference: Reference, server: ServerInfo) -> str | None:
    if server.device not in backend.devices:
        return "needs an NVIDIA GPU"
    for spec in (*reference.signature.inputs, *reference.signature.outputs):
        if spec.dtype not in backend.dtypes:
            return f"Triton's {backend.triton_name} backend cannot carry {spec.name}, which is {spec.dtype}"
    return None


def _files(options: BuildOptions) -> Iterator[Attempt]:
    taken: set[str] = set()
    for file in options.candidate:
        backend = _backend_for(file).name
        name = f"{backend}-file-{re.sub(r'[^A-Za-z0-9_.-]', '_', file.stem)[:40]}"
        name += f"-{len(taken)}" if name in taken else ""
        taken.add(name)
        yield Attempt(Candidate(name, backend, "fp32"), file=file)


def _backend_for(file: Path) -> Backend:
    for backend in TABLE.values():
        if file.suffix.lower() in backend.suffixes:
            return backend
    endings = ", ".join(suffix for backend in TABLE.values() for suffix in backend.suffixes)
    raise UsageError(f"--candidate {file.name} is of no known kind. Its name must end in one of {endings}.")
