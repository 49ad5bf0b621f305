"""What is known of the native model: its tensors, and the inputs that it was asked about."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from repo_builder.domain import kinds

_COSTLY_BYTES = 4 << 20


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as every artifact takes or returns it. A scalar is carried with shape (1,)."""

    name: str
    dtype: str  # NumPy's name for it
    shape: tuple[int, ...]  # batch axis included; -1 where the size varies
    #: For inputs: the smallest and largest sizes that were probed, and the typical ones.
    min_shape: tuple[int, ...] = ()
    opt_shape: tuple[int, ...] = ()
    max_shape: tuple[int, ...] = ()
    optional: bool = False  # an input that a request may leave out


@dataclass(frozen=True)
class Range:
    """The sizes that --shape states for one axis of an input."""

    name: str
    axis: int
    low: int
    high: int

    @property
    def refusal(self) -> str:
        """What an artifact that is right only here says to other sizes. `errors.refusal_in` finds it again."""
        sizes = f"{self.low} to {self.high}"
        return f"refused: axis {self.axis} of {self.name} must have size {sizes}, the range that was checked"


@dataclass(frozen=True)
class Signature:
    """The model as a flat function of named tensors."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    #: How those tensors map to the native call and result: see `runtime.structure`.
    layout: dict[str, Any]
    #: The largest batch for which rows were shown not to affect each other; 0 if the model must not be batched.
    batch_limit: int
    #: The evidence for batching, or the reason against it.
    batching: str
    #: The inputs that stay on the server within a sequence, each with the output that it becomes.
    states: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_part(cls, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> Signature:
        """Of a step that only other steps call. It is batched wherever its config has a largest batch."""
        return cls(inputs, outputs, layout={}, batch_limit=1, batching="")

    @property
    def kind(self) -> kinds.KindFacts:
        if self.generates:
            return kinds.GENERATION
        if self.states:
            return kinds.SEQUENCES
        return kinds.REQUESTS

    @property
    def format_version(self) -> int:
        """Of a file that holds it. An older build-repo would take a sequence for a request, and JSON for plain text."""
        for_the_layout = 2 if self.layout.get("version", 1) > 2 else 1
        return max(for_the_layout, self.kind.format_version)

    @property
    def generates(self) -> bool:
        return self.layout.get("generation") is not None

    def is_on_the_wire(self, name: str) -> bool:
        """Whether clients send or get this tensor. A state stays on the server."""
        return name not in self.states and name not in self.states.values()

    def on_the_wire(self, specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in specs if self.is_on_the_wire(spec.name))

    @property
    def batched(self) -> bool:
        return self.batch_limit > 0


@dataclass(frozen=True)
class Padding:
    """How rows can be made longer, on axis 1, without a change to their answers."""

    fills: dict[str, int]  # by input
    per_token: tuple[str, ...]  # the outputs that grow with them
    low: int  # it was proved for the lengths from here
    high: int  # to here


@dataclass(frozen=True)
class Mark:
    """A value, in an input of [rows, length], that seems to stand where a client has padded."""

    name: str
    value: int


@dataclass(frozen=True)
class Turn:
    """A request's place in a sequence."""

    sequence: int
    start: bool
    end: bool

    @staticmethod
    def new_sequence() -> int:
        """An id that no other client of the server has, with room above it."""
        return 1 + (uuid.uuid4().int >> 66)


@dataclass(frozen=True)
class Case:
    """One input with the native model's answer. The arrays themselves are in a `CaseStore`."""

    id: str
    kind: str  # "sample", "batch" (samples merged), "mixed" (probes merged), or one of options.PROBES
    title: str
    rows: int  # 1 for a model that is not batched
    shapes: tuple[tuple[int, ...], ...]  # of the inputs; () for one that is left out
    #: Per output, how far the native answer moved when its inputs and weights were rounded differently.
    noise: dict[str, float] = field(default_factory=dict)
    far: bool = False  # it has a size outside the inputs' `min_shape` and `max_shape`
    may_refuse: bool = False  # an error is a right answer too, as it is to a tensor that is empty where no sample was
    refusal: str | None = None  # the error that the native model raised. The case then has no answer.

    @property
    def is_probe(self) -> bool:
        return self.kind not in ("sample", "batch", "sequence")

    def fits(self, inputs: Sequence[TensorSpec]) -> bool:
        pairs = [(spec, shape) for spec, shape in zip(inputs, self.shapes, strict=True) if shape]
        return all(dim in (-1, size) for spec, shape in pairs for dim, size in zip(spec.shape, shape, strict=True))


@dataclass(frozen=True)
class Reference:
    """What inspection learned: all that later stages know of the native model."""

    source: str  # its name in tables.SOURCES
    signature: Signature
    cases: tuple[Case, ...]
    scales: dict[str, float]  # each float output's typical magnitude on the samples
    coarsest_float: str  # the least precise float type among the weights, inputs and outputs
    weight_bytes: int
    #: Outputs on which the model disagrees with itself; only the user's verify function can judge their values.
    random_outputs: tuple[str, ...] = ()
    has_verify: bool = False
    is_chain: bool = False  # of the model together with its pre- and post-processing
    dropped_probes: dict[str, str] = field(default_factory=dict)  # title -> why
    notes: tuple[str, ...] = ()
    ranges: tuple[Range, ...] = ()
    #: Inputs with NaN, infinity or no rows, or with an answer that is not finite. Each needs that answer or an error.
    nan_cases: tuple[Case, ...] = ()
    refused: tuple[Case, ...] = ()  # probes on which the native model raised. Each needs an error.
    #: For a model with state: whole sequences from zeros, each with its steps' tensors joined along axis 0.
    sequences: tuple[Case, ...] = ()
    made_up: bool = False  # the samples are from the model's signature, and not the user's
    origin: str | None = None  # where the model was fetched from, with its revision
    padding: Padding | None = None
    no_padding: str | None = None  # why not, for a batched model whose requests differ in shape
    marks: tuple[Mark, ...] = ()
    #: For a 16-bit model in a build for a GPU: by output, the share of its scale that rounding can move it by.
    rounding: dict[str, float] = field(default_factory=dict)
    is_slow: bool = False  # its calls take so long that it was given fewer probes

    @property
    def is_costly(self) -> bool:
        """Whether its cases take longer to run than a runtime takes to start."""
        return self.weight_bytes >= _COSTLY_BYTES or self.is_slow

    @property
    def all_cases(self) -> tuple[Case, ...]:
        """Every case that has files in the store."""
        return *self.cases, *self.nan_cases, *self.refused, *self.sequences

    def with_only(self, cases: Iterable[Case]) -> Reference:
        """With no other request than these, which may be of any of its lists but `sequences`."""
        cases = tuple(cases)
        nan_cases = tuple(case for case in cases if case in self.nan_cases)
        refused = tuple(case for case in cases if case.refusal)
        answered = tuple(case for case in cases if case not in nan_cases and case not in refused)
        return replace(self, cases=answered, nan_cases=nan_cases, refused=refused)

    def length(self, case: Case) -> int:
        """On the axis that can be padded."""
        assert self.padding
        shapes = zip(self.signature.inputs, case.shapes, strict=True)
        return next(shape[1] for spec, shape in shapes if spec.name in self.padding.fills)

    def is_beyond(self, shapes: Sequence[tuple[int, ...]]) -> bool:
        """Whether inputs of these shapes are outside what --shape states."""
        shape_of = {spec.name: shape for spec, shape in zip(self.signature.inputs, shapes, strict=True)}
        for stated in self.ranges:
            shape = shape_of[stated.name]
            if shape and not stated.low <= shape[stated.axis] <= stated.high:
                return True
        return False

    @property
    def is_large(self) -> bool:
        """Whether further copies of the weights are worth some time to avoid."""
        return self.weight_bytes > 400 << 20

    @property
    def samples(self) -> tuple[Case, ...]:
        return tuple(case for case in self.cases if case.kind == "sample")
