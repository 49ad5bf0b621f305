"""A service as Triton runs it: steps that hand each other named tensors."""

from dataclasses import dataclass, field

from repo_builder.domain.candidate import Artifact
from repo_builder.domain.signature import Reference, Signature


@dataclass(frozen=True)
class Stage:
    """Pre- or post-processing, as a model for Triton's Python backend."""

    signature: Signature
    artifact: Artifact
    #: For each tensor that it takes beside the model's outputs: "request" or "pre", and that one's name for it.
    context: dict[str, tuple[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Chain:
    """What an ensemble has beside its end-to-end reference. Its files are in the build's `chain` folder."""

    reference: Reference  # of the inner model, on the preprocessed samples
    pre: Stage | None
    post: Stage | None
    can_merge: bool  # whether the stages may run several requests as one batch

    POST_SAMPLE = "chain/post-sample.npz"  # in a build's folder, where that stage takes more than the model's outputs


@dataclass(frozen=True)
class Step:
    name: str
    signature: Signature
    #: Its own name for each tensor, and the name that the steps share for it.
    takes: dict[str, str]
    gives: dict[str, str]
    artifact: Artifact | None = None  # a step with none is served by each candidate in turn


@dataclass(frozen=True)
class Graph:
    signature: Signature  # from end to end
    steps: tuple[Step, ...]

    @property
    def searched(self) -> Step:
        return next(step for step in self.steps if not step.artifact)


def graph_of(whole: Reference, chain: Chain | None) -> Graph:
    """A lone model is a graph of one step, and a chain one of up to three."""
    outer, inner = whole.signature, (chain.reference if chain else whole).signature
    pre, post = (chain.pre, chain.post) if chain else (None, None)
    given, wanted = ({spec.name: spec.name for spec in specs} for specs in (outer.inputs, outer.outputs))
    prefix = "model."
    while any(name.startswith(prefix) for name in (*given, *wanted)):
        prefix = f"_{prefix}"
    takes, gives = ({spec.name: prefix + spec.name for spec in specs} for specs in (inner.inputs, inner.outputs))
    model = Step("model", inner, takes if pre else dict(zip(takes, given, strict=True)), gives if post else wanted)
    made = {spec.name: prefix + spec.name for spec in pre.signature.outputs} if pre else {}
    shared = {"request": given, "pre": made}
    asked = {own: shared[side][name] for own, (side, name) in post.context.items()} if post else {}
    before = [Step("pre", pre.signature, given, made, pre.artifact)] if pre else []
    after = [Step("post", post.signature, gives | asked, wanted, post.artifact)] if post else []
    return Graph(outer, (*before, model, *after))
