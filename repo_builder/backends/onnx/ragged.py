"""A candidate that merges requests of different lengths. It is an ensemble of a guard and the network.

The network takes `allow_ragged_batch` inputs, which arrive flat, and a `lane` tensor with each row's length.

A graph can fail only a whole batch, so a guard sees each request first, alone. It refuses what would shift or fail the
others' rows, and makes the lane. The lane is not ragged, so Triton merges only requests whose lanes are equally wide.
Similar lengths share a width. A length beyond those that were proved has its own: it is never padded, and if the model
cannot take it, it fails with no others.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from repo_builder.domain import Artifact, ServingConfig, Settings, Signature, Step, TensorSpec
from repo_builder.interfaces import Part, Runner
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.runtime.ragged import merged, scattered
from repo_builder.runtime.structure import Arrays

GUARD, NETWORK, FILE = "guard", "network", "model.onnx"
LANE = TensorSpec("build_repo.lane", "int32", (-1, -1))


def is_ragged(artifact: Artifact) -> bool:
    return "ragged" in artifact.facts


def network_of(artifact: Artifact) -> Artifact:
    return replace(artifact, folder=artifact.folder / NETWORK, inputs=(*artifact.inputs, LANE))


def with_lanes(artifact: Artifact) -> Callable[[Sequence[Arrays]], Arrays]:
    """A function from requests to what the network's graph is given for them."""
    guard = runner_of(open_session(artifact.folder / GUARD / FILE, threads=1))
    return lambda requests: merged([request | guard(request) for request in requests], artifact.facts["ragged"])


def as_one_graph(artifact: Artifact, inputs: Arrays) -> tuple[Artifact, Arrays]:
    """For a profiler: any artifact's one graph, and what that is given for a request."""
    return (network_of(artifact), with_lanes(artifact)([inputs])) if is_ragged(artifact) else (artifact, inputs)


def in_process(artifact: Artifact, network: Runner) -> Callable[[Sequence[Arrays]], list[Arrays]]:
    """A function that answers requests as one batch."""
    batch, source = with_lanes(artifact), artifact.facts["ragged"][0]

    def run(requests: Sequence[Arrays]) -> list[Arrays]:
        outputs, sources = network(batch(requests)), [request[source] for request in requests]
        pieces = {}
        for spec in artifact.outputs:
            dims = spec.shape[1:] if spec.name in artifact.facts["per_token"] else outputs[spec.name].shape[1:]
            pieces[spec.name] = scattered(outputs[spec.name], dims, sources)
        return [{name: own[number] for name, own in pieces.items()} for number in range(len(requests))]

    return run


def parts(artifact: Artifact, settings: Settings, serving: ServingConfig, backend: str) -> list[Part]:
    def step(name: str, own: Artifact) -> Step:
        takes, gives = ({spec.name: spec.name for spec in side} for side in (own.inputs, own.outputs))
        return Step(name, Signature(own.inputs, own.outputs, {}, 1, ""), takes, gives, own)

    def warm(inputs: Arrays) -> Arrays:
        return inputs | {LANE.name: with_lanes(artifact)([inputs])[LANE.name]}

    ragged = tuple(artifact.facts["ragged"])
    settings = replace(settings, ragged=ragged, scattered=dict.fromkeys(artifact.facts["per_token"], ragged[0]))
    guard = step(GUARD, Artifact(artifact.folder / GUARD, artifact.inputs, (LANE,)))
    alone = ServingConfig(serving.max_batch_size)
    return [
        Part("onnxruntime", guard, Settings({"intra_op_thread_count": "1"}), alone, merges=False),
        Part(backend, step(NETWORK, network_of(artifact)), settings, replace(serving, cuda_graphs=False), warm=warm),
    ]
