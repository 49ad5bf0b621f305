"""What a source, a backend and a kind state about themselves. A source offers forms, and a backend takes one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

from repo_builder.accuracy.axes import Axis, Member
from repo_builder.accuracy.gate import Gate, Judge, UserCheck
from repo_builder.accuracy.sides import Decision, Decisions
from repo_builder.domain import (
    Artifact,
    Candidate,
    Case,
    Range,
    Reference,
    ServerInfo,
    ServingConfig,
    Settings,
    Signature,
    Turn,
)
from repo_builder.domain.graph import Fields, Generated, Graph, Servable, Step, TritonModel
from repo_builder.domain.measurements import Spent
from repo_builder.options import JobOptions, ModelOptions
from repo_builder.runtime.generation import looks_ahead
from repo_builder.runtime.generation_facts import Facts, heard
from repo_builder.runtime.hub_texts import LongTexts
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.request_limits import Content, RequestCheck
from repo_builder.runtime.structure import DTYPES, Array, Arrays

if TYPE_CHECKING:
    import onnx_ir
    from pandas import DataFrame
    from transformers import Pipeline, PreTrainedModel, PreTrainedTokenizerBase, SequenceFeatureExtractor
    from tritonclient.grpc.model_config_pb2 import ModelConfig
    from tritonclient.grpc.service_pb2 import ModelStatistics

    from repo_builder.runtime import parts

Runner = Callable[[Arrays], Arrays]
Triple = tuple[object, object, object]  # a sample's ids, its inputs and its labels
TitledInput = tuple[str, str, Arrays]  # its kind, its title and its tensors


class ConversionError(Exception):
    """A route's own account of why it cannot go on."""


class NotApplicable(ConversionError):
    """A route has nothing to do for this model. Its candidate is skipped, not failed."""


@dataclass(frozen=True)
class Parameters:
    """What the model's call accepts."""

    positional: list[str]
    names: list[str]  # all that can be named, in order
    required: list[str]
    rest: str | None = None  # the name of *args
    any_keyword: bool = False
    defaults: dict[str, object] = field(default_factory=dict)  # those that JSON can hold
    unnamed: int = 0  # how many it takes by position only

    def __str__(self) -> str:
        names = list(self.names)
        if self.rest:
            names.append(f"*{self.rest}")
        return f"({', '.join(names)})"

    def accepts(self, key: object) -> bool:
        return isinstance(key, str) and (self.any_keyword or key in self.names)


@dataclass(frozen=True)
class Weights:
    size: int | None = None  # in bytes; None if they cannot be seen
    arrays: Sequence[Array] = ()  # those that the test of rounding noise may disturb, in place
    bfloat16: bool = False  # whether some are of this type, which NumPy lacks


@dataclass(frozen=True)
class Flow:
    """What the operators of one call did with its inputs."""

    crossing: str | None  # where a value of one row flowed towards another row's answer
    answer: Arrays
    #: By place, the answer when a decision on the whole batch is turned as one more row could turn it.
    forced: dict[str, Arrays]
    sentinels: tuple[float, ...]  # fixed values that were compared with the inputs for equality
    limits: tuple[float, ...]  # and for order
    caught: str | None  # in words, where the model would go on if an operator raised


@dataclass(frozen=True)
class Resized:
    """The example input with another size on these axes."""

    members: tuple[Member, ...]
    size: int


@dataclass(frozen=True)
class Input:
    """What the model itself says of an input: enough to read it from a file, and perhaps to make it up."""

    name: str
    #: NumPy's name for it, "str" or "bytes". "number" is float64 unless a file says otherwise. None if unknown.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None  # batch axis included; -1 where the size varies
    required: bool = True
    examples: Sequence[object] = ()  # rows to make samples of
    row_axes: tuple[int, ...] = (0,)  # those that are as long as the batch
    choices: tuple[str, ...] = ()  # for a setting that a request may name for each row: all that it can be


class Title(str):
    """As the ids of a triple, it is the sample's whole title."""


@dataclass(frozen=True)
class GivenSamples:
    """The user's samples, before any is drawn."""

    loader: Iterable[Any]
    yields_triples: bool = False  # of (ids, inputs, labels)
    has_loader: bool = True  # if not, the samples are yet to be read from a file, or made up
    made_up: bool = False
    rows: int = 1  # in each sample that is read from a file
    #: For a model that takes a DataFrame: the model whose samples are the rows of a file, given as one with their
    #: titles as its index, and whether the file states its types. None if it takes that file as a matrix after all.
    with_table: Callable[[DataFrame, bool], LoadedModel | None] | None = None


@dataclass(frozen=True)
class ModelCode:
    """What the model file gave beside the model."""

    module: ModuleType | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)  # what get_model was given
    hooks: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # what get_metric() and its like returned


@dataclass(frozen=True)
class Interface:
    """What is known of the tensors that clients send and get, before the model is called."""

    names: Mapping[str, list[str]] = field(default_factory=dict)
    inputs: tuple[Input, ...] = ()  # from end to end, if the model knows more of them than its parameters tell
    open_axes: tuple[Member, ...] = ()  # on which clients may send any size, whatever the samples show
    as_json: bool = False  # its result is served as that, even if the samples' results have one form
    by_row: bool = False  # rows cannot share a request unless they are alike, so `connect` sends each alone
    context: frozenset[str] = frozenset()  # what the preprocess function makes for the postprocess function alone
    #: By input, how a table's cells travel in its tensor. The call structure keeps this, for `connect`.
    columns: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: By input, what its strings hold, where a task of ours reads them. The limits on requests follow from that.
    contents: Mapping[str, Content] = field(default_factory=dict)
    long_texts: LongTexts | None = None  # for a preprocess function of ours that tokenises
    request_check: RequestCheck | None = None  # once the samples are drawn, for a model whose requests hold strings


@dataclass(frozen=True)
class Judging:
    """What a library adds to the gate for its own models."""

    #: The library's own way from end to end. The model and its stages must answer as this does.
    judge: Callable[..., Any] | None = None
    #: Requests for the gate that are made from the model's own content, by title, given one row of the samples.
    request_probes: Callable[[Arrays], Iterable[tuple[str, Arrays]]] = lambda _: ()
    #: Whether its answers are steps, as a tree's are. No rounding excuses the wrong side of one.
    stepwise: bool = False
    ranks: bool = False  # its outputs `labels` and `scores` are a ranking, in which labels that tie may change places


@dataclass(frozen=True)
class LoadedModel:
    """The model to build, ready to call, and all else that its file gave."""

    model: Any
    source: Source
    samples: GivenSamples
    notes: tuple[str, ...] = ()
    origin: str | None = None  # where the model was fetched from, with its revision
    code: ModelCode = field(default_factory=ModelCode)
    io: Interface = field(default_factory=Interface)
    judging: Judging = field(default_factory=Judging)

    def with_loader(self, triples: Iterable[Triple]) -> LoadedModel:
        """With these samples, each given as (ids, inputs, labels)."""
        return replace(self, samples=replace(self.samples, loader=triples, yields_triples=True, has_loader=True))

    def with_inputs(self, inputs: Iterable[Input]) -> LoadedModel:
        return replace(self, io=replace(self.io, inputs=tuple(inputs)))

    def with_samples(self, change: Callable[[Any, Any], tuple[object, object]]) -> LoadedModel:
        """`change` takes each of the user's samples with its label, or None, and gives both as the model wants them."""

        def changed() -> Iterator[Triple]:
            for number, item in enumerate(self.samples.loader):
                if self.samples.yields_triples:
                    ids, sample, label = item
                else:
                    ids, sample, label = Title(f"sample {number}"), item, None
                yield ids, *change(sample, label)

        if not self.samples.has_loader:
            return self
        return self.with_loader(changed())

    def peek(self, count: int) -> tuple[list[Any], LoadedModel]:
        """The first of the user's samples, and a model whose loader still has them."""
        loader = self.samples.loader
        is_a_series = isinstance(loader, Iterable) and not isinstance(loader, (Mapping, str))
        if not (self.samples.has_loader and is_a_series):
            return [], self
        rest = iter(loader)
        head = list(itertools.islice(rest, count))
        unspent = replace(self, samples=replace(self.samples, loader=itertools.chain(head, rest)))
        if self.samples.yields_triples:
            return [item[1] for item in head], unspent
        return head, unspent

    @property
    def weights(self) -> Weights:
        return self.source.weights(self.model)


@dataclass(frozen=True, eq=False)
class AdoptedFolder:
    """A hand-written model folder, while a copy of it is served."""

    name: str
    address: str  # for HTTP
    repository: Path  # of the copy
    configs: dict[str, Fields]  # as Triton has completed them: its own, and those of an ensemble's steps
    versions: dict[str, int]  # that answer
    notes: tuple[str, ...] = ()

    @property
    def config(self) -> Fields:
        return self.configs[self.name]

    @property
    def has_rows(self) -> bool:
        """Whether it could be batched with no change on the wire, where a batched tensor has two axes or more."""
        return all(len(self.wire_shape(tensor)) > 1 for tensor in (*self.config["input"], *self.config["output"]))

    def wire_shape(self, tensor: Fields) -> tuple[int, ...]:
        dims = tuple(int(size) for size in tensor["dims"])
        if self.config.get("max_batch_size"):
            return -1, *dims
        return dims

    def version_folder(self, name: str) -> Path:
        return self.repository / name / str(self.versions[name])


@dataclass(frozen=True, eq=False)
class TextGenerator:
    """A transformers model that generates text, with what reads its prompts."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    extractor: SequenceFeatureExtractor | None  # of features, if it listens
    facts: Facts
    #: The other settings that decide its text, by their names in a generation config. None has its neutral value.
    config: Mapping[str, Any]
    thresholds: Mapping[str, int]  # the lengths at which it starts to work differently, by their names in its config
    origin: str | None = None
    pipeline: Pipeline | None = None  # if that is what the user calls

    @property
    def dtype(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    @property
    def looks_ahead(self) -> bool:
        return looks_ahead(self.config)

    def prompt_of(self, content: bytes, *, chat: bool = False) -> Any:
        """Its tokens, or the audio's features, as the engines get them."""
        if self.extractor is not None:
            return heard(self.extractor, content)
        return self.facts.encoded(self.tokenizer, content.decode(), chat=chat)

    def __call__(self, *args: Iterable[Any], **kwargs: Iterable[Any]) -> list[int]:
        """Only reads the prompts, which shows whether they are samples for it. Inspection has it generate."""
        (prompts,) = *args, *kwargs.values()
        return [len(self.prompt_of(one if self.extractor else one.encode())) for one in prompts]


@dataclass(frozen=True)
class Network:
    """An inspected model, as the worker holds it."""

    loaded_model: LoadedModel
    native: NativeModel
    axes: tuple[Axis, ...]
    forkable: bool  # whether it works in a fork
    labels: dict[str, object]  # by case id
    #: For each further input, the native answer and its rounding noise; None if it gives none that can judge.
    examine: Callable[[Sequence[Arrays]], list[tuple[Arrays, dict[str, float]] | None]]
    decisions: Decisions = field(default_factory=Decisions)
    masks: frozenset[str] = frozenset()  # the inputs that hold only 0 and 1


@dataclass(frozen=True)
class Job:
    """What a route works from. It runs in a fork of the worker wherever the model survives one."""

    network: Network  # None in a build from a package, where only derived routes run
    user_check: UserCheck
    gate: Gate
    options: JobOptions
    server: ServerInfo
    folder: Path  # where to write the version folder's content
    scratch: Path
    base: Artifact | None = None  # for a route that starts from another candidate
    file: Path | None = None  # from --candidate
    precision: str = "fp32"
    parts: Sequence[Compiled] = ()  # for a backend that is `of_parts`

    @property
    def signature(self) -> Signature:
        return self.gate.reference.signature

    def example(self) -> Arrays:
        """The input to export with. Exporters treat size 1 as fixed, and shortcut a mask that is all on."""
        cases = [case for case in self.gate.reference.cases if not case.far]
        best = max(self._merit(case) for case in cases)
        equally_good = [case for case in cases if self._merit(case) == best]
        return max((self.gate.store.inputs(case) for case in equally_good[:16]), key=_masks_partly_on)

    def _merit(self, case: Case) -> tuple[bool, bool, bool, int]:
        """As an example. In order: no varying size is 1, it is the user's own, its sizes differ, and it is small."""
        varying: list[int] = []
        for spec, shape in zip(self.signature.inputs, case.shapes, strict=True):
            varying += [size for dim, size in zip(spec.shape, shape, strict=True) if dim < 0]
        return all(size >= 2 for size in varying), not case.is_probe, len(set(varying)) > 1, -case.rows


def _masks_partly_on(inputs: Arrays) -> int:
    return sum(1 for array in inputs.values() if array.size and array.min() == 0 and array.max() == 1)


@dataclass(frozen=True)
class Exported:
    """What a route made, and what the exporter said while it worked."""

    #: The model in its form, for the backend to adopt. A derived route writes its own files, and leaves this None.
    content: Any = None
    notes: tuple[str, ...] = ()
    #: Why the artifact may be wrong on inputs that no probe tries: a decision on the data became a constant.
    frozen_decision: str | None = None
    #: The places of decisions on sizes that it froze, and that have a side which no case shows. With each, whether
    #: that side is within the range that --shape states.
    unsettled: dict[str, bool] = field(default_factory=dict)
    #: Where something that the exporter assumed does not hold. The artifact is checked there too.
    doubts: tuple[Resized, ...] = ()
    optimise: bool = True
    accelerator: str | None = None
    fallback_ratio: float | None = None
    advice: str | None = None  # what to try if the artifact fails the gate
    facts: dict[str, object] = field(default_factory=dict)  # for the artifact, beside those that can be read from it


@dataclass(frozen=True)
class Recipe:
    """A "callable" that the server makes anew, by calling get_model() in this module."""

    module: ModuleType
    arguments: Mapping[str, object]
    weights: Path | None  # a torch state dict to load into it


@dataclass(frozen=True)
class Trees:
    """A tree ensemble, between two graphs: from the inputs to its features, and from its scores on."""

    before: onnx_ir.Model
    checkpoint: bytes  # Treelite's
    after: onnx_ir.Model
    features: int
    scores: int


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
class Compiled:
    """A submodule that has been built and checked as a model of its own."""

    name: str
    part: parts.Part  # which calls it in the module's place
    signature: Signature
    artifacts: Mapping[str, Artifact]  # by candidate, with the fastest at full precision as ""


@dataclass(frozen=True)
class Start:
    """The artifact that a derived route starts from."""

    #: The backend whose fastest sound artifact this route starts from: its own backend's in fp32, or another's in
    #: the route's precision.
    starts_from: str | None = None
    keeps_precision: bool = False  # it starts from its own backend's artifact in the route's precision
    prefers: str | None = None  # a candidate to start from, if it is sound, rather than the fastest
    needs_export: bool = False  # for a derived route that is not worth trying on a --candidate file or a package
    is_base: bool = True  # False if only a route that prefers its candidate may start from that


@dataclass(frozen=True)
class When:
    """When a route is tried."""

    #: Routes run in rounds. A later one can be a fallback, or start from an earlier one's artifact.
    round: int = 0
    #: Given the backend's candidates so far, whether to try this route.
    wanted: Callable[[Sequence[Candidate]], bool] = lambda _: True
    suits: Callable[[Reference], bool] = lambda _: True  # whether it is worth trying on this model unasked
    #: A candidate that must be sound for this one to be. A lower precision's own gate would not see a frozen path.
    rests_on: str | None = None
    devices: tuple[str, ...] = ("cpu", "gpu")
    least_capability: float = 0.0  # of a GPU


@dataclass(frozen=True)
class Route:
    """One way to make a candidate: a source's export, or a backend's derivation from a checked artifact."""

    label: str  # "" for the default route
    make: Callable[[Job], Exported]
    precision: str = "fp32"
    served: bool = True  # False if it is made only for another backend to start from
    start: Start = field(default_factory=Start)
    when: When = field(default_factory=When)


def none_passed(candidates: Sequence[Candidate]) -> bool:
    return not any(candidate.sound for candidate in candidates)


def default_is_wrong(candidates: Sequence[Candidate]) -> bool:
    """Both an exporter's optimiser and the runtime's can change an answer, or break a graph."""
    stages = {candidate.stage for candidate in candidates if candidate.name == f"{candidate.backend}-fp32"}
    return none_passed(candidates) and not stages.isdisjoint(("exported", "optimised", "served"))


@dataclass(frozen=True)
class Source:
    """What a model can be given as. The parent reads these, so import a framework only inside a function."""

    name: str
    noun: str  # for messages
    #: The callable model, or None if `given` is not of this source. It is a file's Path, a name or any object.
    open: Callable[[object], object]
    parameters: Callable[[Any], Parameters]
    #: By form: "onnx" is an onnx_ir model, "torchscript" a ScriptModule and "program" an ExportedProgram, each with
    #: the signature's tensors in order, "callable" is a NativeModel, a Recipe or a TextGenerator, "trees" is a Trees,
    #: "parts" is the name of the candidate to take of each of the job's parts, "writer" and "hub writer" are a
    #: TextGenerator, and "folder" is an AdoptedFolder with how to configure it.
    exports: Mapping[str, tuple[Route, ...]]
    suffixes: tuple[str, ...] = ()  # of the files that --model accepts
    #: Loads what a Path or name holds, for any source to open. None if it is not this source's to load.
    read: Callable[[Path | str, ModelOptions], object] = lambda _given, _options: None
    #: Says what the model knows of itself, and puts it and the user's samples in the form in which they are served.
    adapt: Callable[[LoadedModel, ModelOptions], LoadedModel] = lambda loaded_model, _: loaded_model
    #: A plain function shows its framework only when it runs. Given one, and a way to try any callable on the first
    #: sample, this returns the callable model if it is of this source.
    claim: Callable[[Callable[..., object], Callable[[Callable[..., object]], object]], object] = (
        lambda _function, _call: None
    )
    #: Inputs of its own for the gate, by kind and title, given the samples and the largest batch.
    probes: Callable[[LoadedModel, NativeModel, Sequence[Arrays], int], Iterable[TitledInput]] = lambda *_: ()
    #: What the cache's key hashes for the model, given a sample.
    identity: Callable[[NativeModel, Arrays], object] = lambda native, _: native.model
    forks: bool = True  # False if its framework is known not to work after a fork
    weights: Callable[[Any], Weights] = lambda _: Weights()
    tensors: str = "numpy"  # or "torch": what the model is called with
    text_lists: bool = False  # whether a list of strings is data even if no sample changes it
    #: By form, how to read a --candidate file, which may stand for a model of any source.
    from_file: Mapping[str, Callable[[Job], Exported]] = field(default_factory=dict)
    profile: Callable[[Network, Arrays, Path], Spent] | None = None  # by default, torch's profiler
    # A model of a source that lacks the next three is judged by its answers alone.
    #: What the model's Python code decides from these inputs.
    decisions: Callable[[NativeModel, Arrays], list[Decision]] | None = None
    #: Follows the inputs through the operators; by rows, if the flag is set.
    follow: Callable[[NativeModel, Arrays, bool], Flow] | None = None
    #: Within it, the model's operators round as another runtime's may.
    other_rounding: Callable[[], AbstractContextManager[None]] | None = None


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
    #: Rewrites the artifact in this folder so that it refuses sizes outside these ranges, with `Range.refusal`.
    confine: Callable[[Artifact, Sequence[Range]], None] | None = None
    converts_alone: bool = False  # other conversions would disturb it
    of_parts: str | None = None  # the backend that builds its parts, wherever that cannot take the whole model
    instead_of: str | None = None  # unless it is asked for, it is tried only if that backend has nothing sound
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


class Served(Protocol):
    def __call__(self, inputs: Arrays) -> Arrays: ...
    def together(self, requests: Sequence[Arrays]) -> list[Arrays]: ...
    def in_sequences(self, requests: Sequence[Arrays], turns: Sequence[Turn]) -> list[Arrays]: ...
    def statistics(self) -> ModelStatistics: ...
    def is_ragged(self) -> bool: ...
    def generate(self, requests: Sequence[Arrays]) -> list[list[Arrays] | Exception]: ...


@dataclass(frozen=True)
class Kind:
    """How a model is talked to."""

    name: str
    #: The config's blocks that say how requests are queued and answered, with any state.
    scheduling: Callable[[Generated], Fields]
    #: The requests that a client would make of one sample.
    requests: Callable[[Arrays], list[Arrays]]
    #: The config's parameters that the model's own code needs for that.
    parameters: Callable[[Generated], dict[str, str]] = lambda _: {}
    #: Writes a small program that calls the model, given its name, its signature, a sample and whether it is batched.
    #: By default, one that sends the sample's tensors.
    client_snippet: Callable[[str, Signature, Arrays, bool], str] | None = None
    #: Judges the model in its own way, rather than case by case, and says whether requests were merged.
    check_session: Callable[[Judge, Served], bool | None] | None = None
    #: Judges cases among other requests, given the largest batch. Whether they were merged; None if none could be.
    check_merged: Callable[[Judge, Served, Sequence[Case], int], bool | None] = lambda *_: None
