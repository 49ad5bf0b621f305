"""Decide which routes to try, round by round."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repo_builder.backends import BACKENDS
from repo_builder.domain import Artifact, Candidate, Reference, ServerInfo
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.interfaces import Backend, Route, Source
from repo_builder.options import PRECISIONS, BuildOptions
from repo_builder.runtime.structure import is_flexible
from repo_builder.sources import SOURCES
from repo_builder.system import machine


def routes_of(backend: Backend, source: Source) -> tuple[Route, ...]:
    exports = source.exports.get(backend.takes, ())
    return *(route for route in backend.making.derived if exports or not route.start.needs_export), *exports


def _every_route() -> list[tuple[Backend, Route]]:
    """Options are checked before the model is loaded, so against what any source could offer."""
    return [(b, route) for b in BACKENDS.values() for source in SOURCES.values() for route in routes_of(b, source)]


def rounds() -> int:
    return 1 + max(route.when.round for _, route in _every_route())


@dataclass(frozen=True)
class Attempt:
    """A candidate to be made. It names its route, since functions do not cross to the worker."""

    candidate: Candidate
    route: int | None = None  # an index into `routes_of`; None for a --candidate file
    base: Artifact | None = None
    file: Path | None = None
    derived: bool = False  # by one of the backend's own routes, and so without the model
    only_a_base: bool = False  # for other candidates to start from; it is not served
    is_base: bool = True
    server_checks: bool = False  # the server will run every case on this same runtime, so only the samples run before


def candidate_name(backend: Backend, route: Route) -> str:
    return "-".join(part for part in (backend.name, route.label, route.precision) if part)


def check_request(options: BuildOptions, server: ServerInfo) -> None:
    """Refuse what cannot be done before any time is spent."""
    asked = {*options.backends, *(backend_for(file).name for file in options.candidate)}
    for backend in (BACKENDS[name] for name in sorted(asked)):
        if server.device not in backend.limits.devices and options.backends == (backend.name,):
            raise UnavailableError(
                f"{backend.name} needs an NVIDIA GPU, and this build has none. Choose other --backends."
            )
        if (
            options.backends == (backend.name,)
            and not options.candidate
            and (reason := backend.limits.obstacle(server))
        ):
            raise UnavailableError(f"{backend.name} cannot be built: {reason}.")
    for file in options.candidate:
        if not file.is_file():
            raise UsageError(f"--candidate {file} does not exist. Check the path.")
    names = {candidate_name(backend, route) for backend, route in _every_route()}
    names |= {attempt.candidate.name for attempt in _files(options)}
    if unknown := set(options.only) - names:
        raise UsageError(f"--only {min(unknown)} is not a candidate. Choose from: {', '.join(sorted(names))}.")
    if not _asked(options, server) and not options.candidate:
        elsewhere = _asked(options, replace(server, device="gpu", compute_capability="inf"))
        where = " on this GPU" if server.device == "gpu" else " without a GPU"
        raise (UnavailableError if elsewhere else UsageError)(
            f"no candidate fits --backends, --precisions and --only{where if elsewhere else ''}. Allow more."
        )


def precisions(options: BuildOptions, server: ServerInfo) -> tuple[str, ...]:
    """Those that were named; else fp32 and, once a gate is stated, the lower ones that this hardware speeds up."""
    if options.precisions or not options.states_a_gate:
        return options.precisions or ("fp32",)
    if server.device == "gpu":
        capability = float(server.compute_capability or 0)
        return "fp32", "fp16", *["bf16"] * (capability >= 8), "int8", *["fp8"] * (capability >= 8.9)
    return "fp32", *(["bf16"] if machine.has_bf16() else []), "int8"


def could_be_lower(candidates: Sequence[Candidate], options: BuildOptions) -> bool:
    """Whether lower precisions were never considered, though a candidate's own backend could derive one."""
    routes = [
        route for candidate in candidates if candidate.sound for route in BACKENDS[candidate.backend].making.derived
    ]
    sound = {candidate.backend for candidate in candidates if candidate.sound}
    considered = options.states_a_gate or options.precisions or options.only
    return not considered and any(route.precision != "fp32" and route.start.starts_from in sound for route in routes)


def _asked(options: BuildOptions, server: ServerInfo) -> list[tuple[Backend, Route]]:
    """The routes that may be promoted."""
    wanted = precisions(options, server)
    return [
        (backend, route)
        for backend, route in _every_route()
        if server.device in backend.limits.devices and server.device in route.when.devices
        if route.served and float(server.compute_capability or 0) >= route.when.least_capability
        if not options.backends or backend.name in options.backends
        if (candidate_name(backend, route) in options.only if options.only else route.precision in wanted)
    ]


def plan_round(
    number: int,
    done: Sequence[Candidate],
    reference: Reference,
    options: BuildOptions,
    server: ServerInfo,
    *,
    has_model: bool = True,
) -> Iterator[Attempt]:
    """This round's attempts. One whose candidate is already skipped or failed is only there to be listed."""
    asked, source = _asked(options, server), SOURCES[reference.source]
    if reference.made_up:
        asked = [(backend, route) for backend, route in asked if route.precision == "fp32"]
        if not asked and not options.candidate:
            raise UsageError("a lower precision cannot be judged on made-up samples. Give real ones with --dataloader.")
    taken = {candidate.name for candidate in done if candidate.status != "skipped" or candidate.artifact}
    for backend in BACKENDS.values():
        if (
            backend.making.instead_of
            and not (options.backends or options.only)
            and not _stands_in(backend, done, number)
        ):
            continue
        obstacle = _obstacle(backend, reference, server) or backend.limits.obstacle(server)
        usable = routes_of(backend, source)
        own = [candidate for candidate in done if candidate.backend == backend.name]
        unasked = not options.backends and bool(backend.making.listed or (usable and not backend.making.of_parts))
        unasked &= not backend.making.instead_of and (
            backend.takes in source.exports or not reference.signature.generates
        )
        listed = not options.only and (unasked or backend.name in options.backends)
        if (
            listed
            and not own
            and number == (0 if obstacle else rounds() - 1)
            and not _fastest_for(backend, usable, done)
        ):
            reason = obstacle or _no_route(usable, source, precisions(options, server))
            yield Attempt(Candidate(f"{backend.name}-fp32", backend.name, "fp32", "skipped", reason=reason))
        for route in () if obstacle else usable:
            name, is_asked = candidate_name(backend, route), (backend, route) in asked
            derived = route in backend.making.derived
            if (
                route.when.round != number
                or name in taken
                or not (has_model or (derived and not route.start.needs_export))
            ):
                continue
            if not (is_asked or _is_base(backend, route, asked, server)):
                continue
            base = _fastest_for(backend, [route], done)
            twin = next((candidate for candidate in own if candidate.name == route.when.rests_on), None)
            if route.when.rests_on and not (twin and twin.sound):
                if twin and name in options.only:
                    reason = f"it is made as {twin.name} is, which failed: {twin.reason}"
                    yield Attempt(Candidate(name, backend.name, route.precision).failed("exported", reason))
            elif (name in options.only or (route.when.wanted(own) and route.when.suits(reference))) and (
                base or not route.start.starts_from
            ):
                candidate = Candidate(name, backend.name, route.precision)
                yield Attempt(candidate, usable.index(route), base, None, derived, not is_asked, route.start.is_base)
    for attempt in _files(options) if number == 0 else ():
        candidate = attempt.candidate
        assert attempt.file
        precision, obstacle = (
            _precision(attempt.file, reference),
            _obstacle(BACKENDS[candidate.backend], reference, server),
        )
        if reference.made_up and precision != "fp32":
            obstacle = "a lower precision cannot be judged on made-up samples"
        if obstacle:
            yield Attempt(Candidate(candidate.name, candidate.backend, "fp32", "skipped", reason=obstacle))
        elif has_model and (not options.only or candidate.name in options.only):
            yield replace(attempt, candidate=replace(candidate, precision=precision))


def _stands_in(backend: Backend, done: Sequence[Candidate], number: int) -> bool:
    return bool(number) and not any(
        candidate.sound for candidate in done if candidate.backend == backend.making.instead_of
    )


def _precision(file: Path, reference: Reference) -> str:
    """A file that is as precise as the model itself is held to the full gate, as "fp32"."""
    found = next((word for word in re.split(r"[^a-z0-9]", file.stem.lower()) if word in PRECISIONS), "fp32")
    with contextlib.suppress(Exception):  # its conversion will say what is wrong with it
        found = backend_for(file).candidate_files.precision_of(file) or found
    return "fp32" if found == {"float16": "fp16", "bfloat16": "bf16"}.get(reference.coarsest_float) else found


def _no_route(usable: Sequence[Route], source: Source, wanted: Sequence[str]) -> str:
    if usable and not any(route.precision in wanted for route in usable):
        return f"it has no {' or '.join(wanted)} form, and --precisions allows no other"
    if any(
        not route.start.starts_from or BACKENDS[route.start.starts_from].takes in source.exports for route in usable
    ):
        return "no graph that it could start from passed"
    return f"{source.noun} cannot be converted to it"


def _is_base(backend: Backend, route: Route, asked: Sequence[tuple[Backend, Route]], server: ServerInfo) -> bool:
    """Whether a route that was asked for may start from this one's artifact."""
    users = [(owner, other) for owner, other in asked if other.start.starts_from == backend.name]
    if not route.start.is_base:
        return any(other.start.prefers == candidate_name(backend, route) for _, other in users)
    if route.precision == "fp32":
        return bool(users) and not route.start.starts_from
    alike = (r.precision == route.precision and (o is not backend or r.start.keeps_precision) for o, r in users)
    return server.device in route.when.devices and any(alike)


def _fastest_for(backend: Backend, routes: Sequence[Route], done: Sequence[Candidate]) -> Artifact | None:
    wanted = {
        (
            r.start.starts_from,
            "fp32" if r.start.starts_from == backend.name and not r.start.keeps_precision else r.precision,
        )
        for r in routes
    }
    sound = {c.name: c.artifact for c in done if (c.backend, c.precision) in wanted and c.sound and c.artifact}
    preferred = [sound[route.start.prefers] for route in routes if route.start.prefers in sound]
    artifacts = preferred or [artifact for artifact in sound.values() if artifact.is_base]
    return min(artifacts, key=lambda artifact: artifact.seconds, default=None)


def _obstacle(backend: Backend, reference: Reference, server: ServerInfo) -> str | None:
    if server.device not in backend.limits.devices:
        return "needs an NVIDIA GPU"
    if is_flexible(reference.signature.layout["call"]) and not backend.limits.takes_any_call:
        return "a graph has fixed inputs, and the samples have one that is optional, or a list of varying length"
    if reference.signature.states and not backend.limits.state_keeper:
        return f"Triton's {backend.triton_name} backend cannot keep state under this model's tensor names"
    for spec in (*reference.signature.inputs, *reference.signature.outputs):
        if spec.dtype not in backend.limits.dtypes:
            kind = "strings" if spec.dtype == "object" else spec.dtype
            return f"Triton's {backend.triton_name} backend cannot carry {spec.name}, which is {kind}"
    return None


def _files(options: BuildOptions) -> Iterator[Attempt]:
    taken: set[str] = set()
    for file in options.candidate:
        backend = backend_for(file).name
        name = f"{backend}-file-{re.sub(r'[^A-Za-z0-9_.-]', '_', file.stem)[:40]}"
        name += f"-{len(taken)}" if name in taken else ""
        taken.add(name)
        yield Attempt(Candidate(name, backend, "fp32"), file=file)


def backend_for(file: Path) -> Backend:
    for backend in BACKENDS.values():
        if file.suffix.lower() in backend.candidate_files.suffixes:
            return backend
    endings = ", ".join(suffix for backend in BACKENDS.values() for suffix in backend.candidate_files.suffixes)
    raise UsageError(f"--candidate {file.name} is of no known kind. Its name must end in one of {endings}.")
