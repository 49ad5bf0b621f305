"""A candidate that merges requests of different lengths. It is an ensemble of a guard and the network.

The network takes `allow_ragged_batch` inputs, which arrive flat, and a `lane` tensor with each row's length.

Its guard is that of the graph that it was made from, with more to do: it refuses inputs of unequal length, which would
shift the others' rows, and makes the lane. The lane is not ragged, so Triton merges only requests whose lanes are
equally wide. Similar lengths share a width. A length beyond those that were proved has its own: it is never padded, and
if the model cannot take it, it fails with no others.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from repo_builder.backends.guards import FILE as FILE
from repo_builder.backends.guards import GUARD as GUARD
from repo_builder.backends.guards import NETWORK as NETWORK
from repo_builder.backends.guards import checking_step
from repo_builder.domain import Artifact, ServingConfig, Settings, Signature, TensorSpec
from repo_builder.domain.graph import Generated, Servable, Step, TritonModel, Warmup, same_names
from repo_builder.interfaces import Runner, ToServe
from repo_builder.runtime.onnx_session import open_session, runner_of
from repo_builder.runtime.ragged import merged, scattered
from repo_builder.runtime.structure import Arrays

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
    if not is_ragged(artifact):
        return artifact, inputs
    return network_of(artifact), with_lanes(artifact)([inputs])


def in_process(artifact: Artifact, network: Runner) -> Callable[[Sequence[Arrays]], list[Arrays]]:
    """A function that answers requests as one batch."""
    as_batch = with_lanes(artifact)
    first_ragged = artifact.facts["ragged"][0]

    def run(requests: Sequence[Arrays]) -> list[Arrays]:
        outputs = network(as_batch(requests))
        sources = [request[first_ragged] for request in requests]
        pieces = {}
        for spec in artifact.outputs:
            shape = spec.shape if spec.name in artifact.facts["per_token"] else outputs[spec.name].shape
            pieces[spec.name] = scattered(outputs[spec.name], shape[1:], sources)
        return [{name: pieces[name][number] for name in pieces} for number in range(len(requests))]

    return run


def served_as(model: ToServe, settings: Settings, network_settings: Settings | None = None) -> Servable:
    """The guard and the network, or one model if the artifact is not ragged.

    `settings` are the backend's for the artifact as one model. The network has them too, unless it is given its own.
    """
    if not is_ragged(model.artifact):
        return model.as_one_model(settings)
    serving = ServingConfig(model.serving.max_batch_size)
    guard = checking_step(GUARD, model.artifact, model.artifact.inputs, [LANE], serving)
    return model.as_steps(guard, _network_step(model, network_settings or settings), settings=settings)


def _network_step(model: ToServe, settings: Settings) -> Step:
    network = network_of(model.artifact)
    ragged = tuple(network.facts["ragged"])
    config = Generated(
        model.config.backend,
        replace(model.serving, cuda_graphs=False),
        replace(settings, ragged=ragged, scattered=dict.fromkeys(network.facts["per_token"], ragged[0])),
        device=network.device,
        warmups=tuple(_with_lane(warmup, model.artifact) for warmup in model.config.warmups),
    )
    served = TritonModel(Signature.of_part(network.inputs, network.outputs), network.folder, config)
    return Step(NETWORK, served, same_names(network.inputs), same_names(network.outputs), tuned=True)


def _with_lane(warmup: Warmup, artifact: Artifact) -> Warmup:
    lane = with_lanes(artifact)([warmup.inputs])[LANE.name]
    return replace(warmup, inputs=warmup.inputs | {LANE.name: lane})
