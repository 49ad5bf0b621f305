"""Decide which routes to try, round by round."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from repo_builder.accuracy.rounding import full_precisions
from repo_builder.backends import BACKENDS
from repo_builder.conversion import request
from repo_builder.conversion.request import backend_for, candidate_name, routes_of
from repo_builder.domain import Artifact, Candidate, Reference, ServerInfo
from repo_builder.errors import UsageError
from repo_builder.interfaces import Backend, Route, Source
from repo_builder.options import PRECISIONS, BuildOptions
from repo_builder.runtime.structure import is_flexible
from repo_builder.sources import SOURCES

_MADE_UP = "a lower precision cannot be judged on made-up samples"
HELD_BACK = "left out, since it seldom wins"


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


def rounds() -> int:
    return 1 + max(route.when.round for _, route in request.every_route())


def plan_round(
    number: int,
    done: Sequence[Candidate],
    reference: Reference,
    options: BuildOptions,
    server: ServerInfo,
    *,
    has_model: bool = True,
    holds_back: bool = False,
) -> Iterator[Attempt]:
    """This round's attempts. One whose candidate is already skipped or failed is only there to be listed."""
    this_round = _Round(number, done, reference, options, server, has_model, holds_back)
    if reference.made_up and not this_round.asked and not options.candidate:
        raise UsageError(f"{_MADE_UP}. Give real ones with --dataloader.")
    for backend in BACKENDS.values():
        if this_round.considers(backend):
            yield from this_round.attempts_of(backend)
    if number == 0:
        yield from this_round.attempts_of_files()


def could_be_lower(candidates: Sequence[Candidate], options: BuildOptions) -> bool:
    """Whether lower precisions were never considered, though a candidate's own backend could derive one."""
    if not request.leaves_precision_open(options):
        return False
    sound = {candidate.backend for candidate in candidates if candidate.sound}
    routes = [route for backend in sound for route in BACKENDS[backend].making.derived]
    return any(route.precision != "fp32" and route.start.starts_from in sound for route in routes)


@dataclass(frozen=True)
class _Round:
    number: int
    done: Sequence[Candidate]  # of the rounds before
    reference: Reference
    options: BuildOptions
    server: ServerInfo
    has_model: bool  # False in a build from a package
    holds_back: bool  # the spare routes are only listed

    @property
    def source(self) -> Source:
        return SOURCES[self.reference.source]

    @cached_property
    def asked(self) -> list[tuple[Backend, Route]]:
        """The routes whose candidates may be promoted."""
        asked = request.asked_routes(self.options, self.server)
        if self.reference.made_up:
            return [(backend, route) for backend, route in asked if route.precision == "fp32"]
        return asked + self.routes_back_to_bf16()

    def routes_back_to_bf16(self) -> list[tuple[Backend, Route]]:
        """A bf16 model is widened for its export to ONNX. For a GPU, its own type is full precision too."""
        if "bf16" not in full_precisions(self.reference) or not request.leaves_precision_open(self.options):
            return []
        if "bf16" not in request.gpu_precisions(self.server):
            return []
        in_bf16 = request.asked_routes(replace(self.options, precisions=("bf16",)), self.server)
        return [(backend, route) for backend, route in in_bf16 if route in backend.making.derived]

    def candidates_of(self, backend_name: str) -> list[Candidate]:
        return [candidate for candidate in self.done if candidate.backend == backend_name]

    def considers(self, backend: Backend) -> bool:
        """Unless it is named, a backend that stands in for another waits until that one has come to nothing."""
        usual = backend.making.instead_of
        if not usual or self.options.backends or self.options.only:
            return True
        return self.number > 0 and not any(candidate.sound for candidate in self.candidates_of(usual))

    def attempts_of(self, backend: Backend) -> Iterator[Attempt]:
        routes = routes_of(backend, self.source)
        obstacle = self.obstacle_for(backend) or request.server_obstacle(backend, self.server)
        if obstacle:
            if self.number == 0 and self.would_be_missed(backend, routes):
                yield _skipped(f"{backend.name}-fp32", backend, obstacle)
            return
        if self.number == rounds() - 1 and self.would_be_missed(backend, routes):
            yield _skipped(f"{backend.name}-fp32", backend, self.why_no_route(routes))
        for index, route in enumerate(routes):
            if self.is_due(backend, route) and (attempt := self.attempt_by(backend, route, index)):
                yield attempt

    def obstacle_for(self, backend: Backend) -> str | None:
        """Why the backend cannot serve this model on this device."""
        signature = self.reference.signature
        if self.server.device not in backend.limits.devices:
            return "needs an NVIDIA GPU"
        if is_flexible(signature.layout["call"]) and not backend.limits.takes_any_call:
            return "a graph has fixed inputs, and the samples have one that is optional, or a list of varying length"
        if signature.kind.in_sequences and not backend.limits.state_keeper:
            return f"Triton's {backend.triton_name} backend cannot keep state under this model's tensor names"
        for spec in (*signature.inputs, *signature.outputs):
            if spec.dtype not in backend.limits.dtypes:
                content = "strings" if spec.dtype == "object" else spec.dtype
                return f"Triton's {backend.triton_name} backend cannot carry {spec.name}, which is {content}"
        return None

    def would_be_missed(self, backend: Backend, routes: Sequence[Route]) -> bool:
        """Whether the user expects a candidate of this backend, and it has neither one nor a graph to start from."""
        if self.candidates_of(backend.name) or self.base_for(backend, routes):
            return False
        return self.is_expected(backend, routes)

    def is_expected(self, backend: Backend, routes: Sequence[Route]) -> bool:
        if self.options.only:
            return False
        if self.options.backends:
            return backend.name in self.options.backends
        if backend.making.instead_of:
            return False
        if backend.takes not in self.source.exports and not self.reference.signature.kind.lists_every_backend:
            return False
        return backend.making.listed or bool(routes and not backend.making.of_parts)

    def why_no_route(self, routes: Sequence[Route]) -> str:
        wanted = request.precisions(self.options, self.server)
        if routes and not any(route.precision in wanted for route in routes):
            return f"it has no {' or '.join(wanted)} form, and --precisions allows no other"
        for route in routes:
            base_backend = route.start.starts_from
            if not base_backend or BACKENDS[base_backend].takes in self.source.exports:
                return "no graph that it could start from passed"
        return f"{self.source.noun} cannot be converted to it"

    def is_due(self, backend: Backend, route: Route) -> bool:
        """Whether the route belongs to this round, has not been tried, can run, and is of use."""
        if route.when.round != self.number:
            return False
        name = candidate_name(backend, route)
        if any(earlier.name == name and (earlier.status != "skipped" or earlier.artifact) for earlier in self.done):
            return False
        needs_model = route not in backend.making.derived or route.start.needs_export
        if needs_model and not self.has_model:
            return False
        return (backend, route) in self.asked or self.is_needed_as_a_base(backend, route)

    def is_needed_as_a_base(self, backend: Backend, route: Route) -> bool:
        """Whether a route that was asked for may start from this one's artifact."""
        followers = [(owner, later) for owner, later in self.asked if later.start.starts_from == backend.name]
        if not route.start.is_base:
            return any(later.start.prefers == candidate_name(backend, route) for _, later in followers)
        if route.precision == "fp32":
            return bool(followers) and not route.start.starts_from
        if self.server.device not in route.when.devices:
            return False
        return any(_base_precision(owner, later) == route.precision for owner, later in followers)

    def attempt_by(self, backend: Backend, route: Route, index: int) -> Attempt | None:
        candidate = Candidate(candidate_name(backend, route), backend.name, route.precision)
        is_named = candidate.name in self.options.only
        siblings = self.candidates_of(backend.name)
        if route.when.rests_on:
            twin = next((sibling for sibling in siblings if sibling.name == route.when.rests_on), None)
            if twin and not twin.sound and is_named:
                reason = f"it is made as {twin.name} is, which failed: {twin.reason}"
                return Attempt(candidate.failed("exported", reason))
            if not twin or not twin.sound:
                return None
        if not is_named and not (route.when.wanted(siblings) and route.when.suits(self.reference)):
            return None
        base = self.base_for(backend, [route])
        if route.start.starts_from and not base:
            return None
        is_spare = backend.making.is_spare or route.when.is_spare(self.reference)
        if self.holds_back and is_spare and not is_named:
            if (backend, route) not in self.asked:
                return None
            return Attempt(replace(candidate, status="skipped", reason=HELD_BACK))
        return Attempt(
            candidate,
            route=index,
            base=base,
            derived=route in backend.making.derived,
            only_a_base=(backend, route) not in self.asked,
            is_base=route.start.is_base,
        )

    def base_for(self, backend: Backend, routes: Sequence[Route]) -> Artifact | None:
        """The artifact that one of these routes would start from: one that it prefers, or else the fastest."""
        wanted = {(route.start.starts_from, _base_precision(backend, route)) for route in routes}
        sound: dict[str, Artifact] = {}
        for candidate in self.done:
            if (candidate.backend, candidate.precision) in wanted and candidate.sound and candidate.artifact:
                sound[candidate.name] = candidate.artifact
        preferred = [sound[route.start.prefers] for route in routes if route.start.prefers in sound]
        choices = preferred or [artifact for artifact in sound.values() if artifact.is_base]
        return min(choices, key=lambda artifact: artifact.seconds, default=None)

    def attempts_of_files(self) -> Iterator[Attempt]:
        for name, file in request.candidate_files(self.options).items():
            backend = backend_for(file)
            precision = _precision_of(file, self.reference)
            if self.reference.made_up and precision != "fp32":
                yield _skipped(name, backend, _MADE_UP)
            elif obstacle := self.obstacle_for(backend) or self.server.missing_backends.get(backend.triton_name):
                yield _skipped(name, backend, obstacle)
            elif self.has_model and (not self.options.only or name in self.options.only):
                yield Attempt(Candidate(name, backend.name, precision), file=file)


def _skipped(name: str, backend: Backend, reason: str) -> Attempt:
    return Attempt(Candidate(name, backend.name, "fp32", "skipped", reason=reason))


def _base_precision(backend: Backend, route: Route) -> str:
    """A backend lowers its own fp32 artifact. It takes another backend's in the precision that it is to have."""
    if route.start.starts_from == backend.name and not route.start.keeps_precision:
        return "fp32"
    return route.precision


def _precision_of(file: Path, reference: Reference) -> str:
    """A file that is as precise as the model itself is held to the full gate, as "fp32"."""
    words = re.split(r"[^a-z0-9]", file.stem.lower())
    precision = next((word for word in words if word in PRECISIONS), "fp32")
    with contextlib.suppress(Exception):  # its conversion will say what is wrong with it
        precision = backend_for(file).candidate_files.precision_of(file) or precision
    if precision == {"float16": "fp16", "bfloat16": "bf16"}.get(reference.coarsest_float):
        return "fp32"
    return precision
