"""A backend takes one form, and owns all its facts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repo_builder.accuracy.rules import Rule
from repo_builder.domain import (
    Artifact,
    Guard,
    ServerInfo,
    ServingConfig,
    Settings,
    Signature,
)
from repo_builder.domain.graph import Generated, Graph, Servable, Step, TritonModel
from repo_builder.domain.measurements import Spent
from repo_builder.interfaces.route import (
    Job,
    Route,
)
from repo_builder.runtime.structure import DTYPES, Arrays

if TYPE_CHECKING:
    from tritonclient.grpc.model_config_pb2 import ModelConfig


Runner = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class ToServe:
    """A candidate under one serving config, for its backend to say which Triton models that makes."""

    artifact: Artifact
    signature: Signature
    config: Generated  # all but the backend's settings

    @property
    def serving(self) -> ServingConfig:
        return self.config.serving

    @property
    def precision(self) -> str:
        return self.config.precision

    def as_one_model(self, settings: Settings | None = None, calls: Sequence[Step] = ()) -> TritonModel:
        """`calls` are the models that its code calls. Their files may be in folders within its own."""
        config = replace(self.config, settings=settings or Settings())
        if calls:  # Triton would send a warm-up before they are loaded
            config = replace(config, warmups=())
        return TritonModel(self.signature, self.artifact.folder, config, tuple(calls))

    def as_steps(self, *steps: Step, settings: Settings | None = None) -> Graph:
        """An ensemble. `settings` are the candidate's as a whole, which tell the gate what shapes it takes."""
        return Graph(self.signature, steps, origin=self.as_one_model(settings))


@dataclass(frozen=True)
class Making:
    """How a backend's artifacts are made."""

    #: Writes an export's content into the job's folder. It may return a list of notes.
    write_files: Callable[[Job, Any], object]
    derived: tuple[Route, ...] = ()
    #: Reads what the artifact says about its own tensors.
    describe: Callable[[Job], Artifact] = lambda job: Artifact(job.folder, job.signature.inputs, job.signature.outputs)
    #: What decides its files beside the model, the route and the gate.
    key: Callable[[Job], object] = lambda _: None
    #: Rewrites the artifact in this folder so that it refuses a request that breaks one of these rules.
    confine: Callable[[Artifact, Sequence[Rule]], None] | None = None
    differs_on_a_gpu: bool = False  # its kernels there may treat NaN or an empty tensor unlike those that were checked
    #: Looks for what can fail on a request's values, and writes the steps that keep such a fault from other requests.
    guard: Callable[[Job, Artifact], Guard] = lambda _job, _artifact: Guard()
    converts_alone: bool = False  # other conversions would disturb it
    of_parts: str | None = None  # the backend that builds its parts, wherever that cannot take the whole model
    instead_of: str | None = None  # unless it is asked for, it is tried only if that backend has nothing sound
    is_spare: bool = False  # as a route can be: on a CPU it seldom beats another backend that takes the same form
    listed: bool = True  # whether a build says why it was skipped, for a model that does not offer its form


@dataclass(frozen=True)
class Limits:
    """What a backend can serve, and where."""

    dtypes: frozenset[str] = DTYPES
    devices: tuple[str, ...] = ("cpu", "gpu")
    takes_any_call: bool = False  # one with optional inputs or lists of any length
    #: Who keeps a sequence's state: "triton", its own "code", or None if nothing can under the model's tensor names.
    state_keeper: str | None = "triton"
    #: Why its routes cannot work for this server, as with a missing tool.
    obstacle: Callable[[ServerInfo], str | None] = lambda _: None
    unsupported: str | None = None  # a pattern for the words of a server whose runtime lacks an artifact's operator


@dataclass(frozen=True)
class OnServer:
    """How a backend's models behave once Triton has loaded them."""

    #: What NVIDIA's backend would reject or misread in a parsed config, beyond the rules that all backends share.
    faults: Callable[[ModelConfig, Artifact], Iterable[str]] = lambda _config, _artifact: ()
    #: Whether, under this parsed config, it refuses the sizes beyond a profile, which the build reports.
    bounded: Callable[[ModelConfig], bool] = lambda _: False
    #: What to know about a full-precision artifact on the device that serves it, whether it passes or fails.
    caveat: Callable[[Artifact], str | None] = lambda _: None
    has_cuda_graphs: bool = False
    shares_threads: bool = False  # NVIDIA's backend has one thread count for all its models in a server
    #: It claims nearly all of the GPU's memory as it loads, so no other model may be loaded beside it.
    fills_the_gpu: bool = False
    instance_bytes: int = 250 << 20  # its runtime and working memory, beside the weights


@dataclass(frozen=True)
class InProcess:
    """How to run a backend's artifact with no server."""

    #: Runs the artifact with no server, on this many threads. Also gives the device that it really got.
    load: Callable[[Artifact, int], tuple[Runner, str]] | None = None
    #: The stages at which it is loaded and checked before it is served, in order, and whether each is optimised.
    stages: Callable[[Artifact], Mapping[str, bool]] = lambda _: {}
    #: For an artifact that only the server's tools can run: the milliseconds of this many runs.
    time: Callable[[Artifact, Arrays, int, ServerInfo, Path], list[float]] | None = None
    #: Profiles it, and writes a trace to the path. By default, torch's profiler around `load`.
    profile: Callable[[Artifact, Arrays, ServerInfo, Path], Spent] | None = None
    first_calls: int = 0  # that are slow enough to count as part of loading it


@dataclass(frozen=True)
class CandidateFiles:
    """The files of a backend that --candidate accepts."""

    suffixes: tuple[str, ...] = ()  # of the files that --candidate accepts
    parts: Callable[[Path], Iterable[Path]] = lambda file: [file]  # such a file, with those that it names
    #: The lowest precision that such a file computes in, if that can be read from it. Else its name may say.
    precision_of: Callable[[Path], str | None] = lambda _: None


@dataclass(frozen=True)
class Packaging:
    """What a package may hold of a backend's artifact."""

    #: A pattern for all that it may hold in an untrusted package. Triton runs a library or model.py beside these.
    data_files: str = ""
    runs_code: bool = False  # the user's own
    portable: bool = True  # False if an artifact is locked to the hardware that built it


@dataclass(frozen=True)
class Backend:
    """One of Triton's backends. The parent reads these, so import a framework only inside a function."""

    name: str
    triton_name: str
    takes: str  # a form
    making: Making
    #: The Triton models that a candidate is served as: by default, one with no settings.
    served_as: Callable[[ToServe], Servable] = ToServe.as_one_model
    limits: Limits = field(default_factory=Limits)
    on_server: OnServer = field(default_factory=OnServer)
    in_process: InProcess = field(default_factory=InProcess)
    candidate_files: CandidateFiles = field(default_factory=CandidateFiles)
    packaging: Packaging = field(default_factory=Packaging)
