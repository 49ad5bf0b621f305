"""A user's model as the worker holds it, from loading to the end of inspection."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from repo_builder.accuracy.axes import Axis, Member
from repo_builder.accuracy.sides import Decisions
from repo_builder.domain.graph import Fields
from repo_builder.runtime.generation import looks_ahead
from repo_builder.runtime.generation_facts import Facts, heard
from repo_builder.runtime.hub_texts import LongTexts
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.request_limits import Content, RequestCheck
from repo_builder.runtime.structure import Array, Arrays

if TYPE_CHECKING:
    from pandas import DataFrame
    from transformers import Pipeline, PreTrainedModel, PreTrainedTokenizerBase, SequenceFeatureExtractor

    from repo_builder.interfaces.source import Source


Triple = tuple[object, object, object]  # a sample's ids, its inputs and its labels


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
    is_setting: bool = False  # the same, for one that has no fixed choices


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
    #: Once the samples are read, it adds whatever they must show for every input to be served.
    complete: Callable[[LoadedModel], LoadedModel] | None = None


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
    #: Whether probes may hold huge integers. Not for code that nothing can stop, and that may count up to one.
    takes_huge_counts: bool = True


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
    samples: tuple[Arrays, ...] = ()  # requests as on the wire, such as those that its callers were seen to send
    made_up: bool = False  # whether those, or the requests that led to them, were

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
