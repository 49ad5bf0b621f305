"""A model's pre- and post-processing, as a build stores them."""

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
