"""Which candidates the user's options ask for on this server, and whether that can be done at all."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from repo_builder.backends import BACKENDS
from repo_builder.domain import ServerInfo
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.interfaces import Backend, Route, Source
from repo_builder.options import LEAST_CAPABILITY, BuildOptions
from repo_builder.sources import SOURCES
from repo_builder.system import machine


def routes_of(backend: Backend, source: Source) -> tuple[Route, ...]:
    """The backend's own derivations, and then the source's exports to its form."""
    exports = source.exports.get(backend.takes, ())
    derived = [route for route in backend.making.derived if exports or not route.start.needs_export]
    return *derived, *exports


def every_route() -> Iterator[tuple[Backend, Route]]:
    """Options are checked before the model is loaded, so against what any source could offer."""
    for backend in BACKENDS.values():
        for source in SOURCES.values():
            for route in routes_of(backend, source):
                yield backend, route


def candidate_name(backend: Backend, route: Route) -> str:
    return "-".join(part for part in (backend.name, route.label, route.precision) if part)


def precisions(options: BuildOptions, server: ServerInfo) -> tuple[str, ...]:
    """Those that were named; else fp32 and, once a gate is stated, the lower ones that this hardware speeds up."""
    if options.precisions:
        return options.precisions
    if not options.states_a_gate:
        return ("fp32",)
    if server.device == "gpu":
        return gpu_precisions(server)
    if machine.has_bf16():
        return "fp32", "bf16", "int8"
    return "fp32", "int8"


def gpu_precisions(server: ServerInfo) -> tuple[str, ...]:
    return tuple(name for name, least in LEAST_CAPABILITY.items() if _capability(server) >= least)


def leaves_precision_open(options: BuildOptions) -> bool:
    """Whether the user has neither stated a gate for lower precisions, nor said which to try."""
    return not (options.states_a_gate or options.precisions or options.only)


def _capability(server: ServerInfo) -> float:
    return float(server.compute_capability or 0)


def asked_routes(options: BuildOptions, server: ServerInfo) -> list[tuple[Backend, Route]]:
    """The routes whose candidates may be promoted."""
    wanted = precisions(options, server)

    def is_asked(backend: Backend, route: Route) -> bool:
        if options.backends and backend.name not in options.backends:
            return False
        if options.only:
            return candidate_name(backend, route) in options.only
        return route.precision in wanted

    return [
        (backend, route)
        for backend, route in every_route()
        if is_asked(backend, route) and _can_be_served(backend, route, server)
    ]


def _can_be_served(backend: Backend, route: Route, server: ServerInfo) -> bool:
    if server.device not in backend.limits.devices or server.device not in route.when.devices:
        return False
    return route.served and _capability(server) >= route.when.least_capability


def server_obstacle(backend: Backend, server: ServerInfo) -> str | None:
    """Why this server can have no candidate of this backend, whatever the model."""
    return server.missing_backends.get(backend.triton_name) or backend.limits.obstacle(server)


def candidate_files(options: BuildOptions) -> dict[str, Path]:
    """Each --candidate file, by the name of its candidate."""
    named: dict[str, Path] = {}
    for file in options.candidate:
        stem = re.sub(r"[^A-Za-z0-9_.-]", "_", file.stem)[:40]
        name = f"{backend_for(file).name}-file-{stem}"
        if name in named:
            name += f"-{len(named)}"
        named[name] = file
    return named


def backend_for(file: Path) -> Backend:
    for backend in BACKENDS.values():
        if file.suffix.lower() in backend.candidate_files.suffixes:
            return backend
    endings = ", ".join(suffix for backend in BACKENDS.values() for suffix in backend.candidate_files.suffixes)
    raise UsageError(f"--candidate {file.name} is of no known kind. Its name must end in one of {endings}.")


def check(options: BuildOptions, server: ServerInfo) -> None:
    """Refuse what cannot be done before any time is spent."""
    files = candidate_files(options)
    if len(options.backends) == 1:
        _check_lone_backend(BACKENDS[options.backends[0]], server, has_files=bool(files))
    for file in files.values():
        if not file.is_file():
            raise UsageError(f"--candidate {file} does not exist. Check the path.")
    names = {candidate_name(backend, route) for backend, route in every_route()} | files.keys()
    if unknown := set(options.only) - names:
        raise UsageError(f"--only {min(unknown)} is not a candidate. Choose from: {', '.join(sorted(names))}.")
    if not files and not asked_routes(options, server):
        raise _nothing_fits(options, server)


def _check_lone_backend(backend: Backend, server: ServerInfo, *, has_files: bool) -> None:
    if server.device not in backend.limits.devices:
        raise UnavailableError(f"{backend.name} needs an NVIDIA GPU, and this build has none. Choose other --backends.")
    if has_files:
        return
    if reason := server_obstacle(backend, server):
        raise UnavailableError(f"{backend.name} cannot be built: {reason}.")
    devices = {device for owner, route in every_route() if owner is backend for device in route.when.devices}
    if devices == {"cpu"} and server.device == "gpu":
        raise UsageError(
            f"--backends {backend.name} is for CPUs, and this build is for a GPU. Pass --device cpu, or choose other "
            "--backends."
        )


def _nothing_fits(options: BuildOptions, server: ServerInfo) -> UsageError | UnavailableError:
    """It is the machine's lack if the newest of GPUs would have a candidate, and otherwise the user's mistake."""
    problem = "no candidate fits --backends, --precisions and --only"
    if not asked_routes(options, replace(server, device="gpu", compute_capability="inf")):
        return UsageError(f"{problem}. Allow more.")
    if server.device == "gpu":
        return UnavailableError(f"{problem} on this GPU. Allow more.")
    return UnavailableError(f"{problem} without a GPU. Allow more.")
