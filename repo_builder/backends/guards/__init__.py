"""Make a bad request fail alone. A backend fails a whole batch, so what can raise is checked for each request apart.

An artifact's own file stays whole, and is right for one request. Beside it there may be three folders:

- `guard`: a graph that checks a request before it is merged.
- `network`: the artifact's graph with the checks taken out, where they could still raise in a batch.
- `verdict`: a graph that checks a request afterwards, by the `evidence` that the network gives for each row.

This file says how they are served. `of_onnx`, `of_torchscript` and `of_program` make them.
"""

from collections.abc import Sequence
from dataclasses import replace

from repo_builder.domain import Artifact, Guard, ServingConfig, Settings, Signature, TensorSpec
from repo_builder.domain.graph import Generated, Graph, Servable, Step, TritonModel, same_names

GUARD, NETWORK, VERDICT, FILE = "guard", "network", "verdict", "model.onnx"
_MOST_INSTANCES = 8


def checked(spec: TensorSpec) -> TensorSpec:
    """The input as the guard hands it on. The network waits for this one, and takes the others from the request."""
    return replace(spec, name="build_repo.checked")


def unchecked(outputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """The answers, on their way to the verdict."""
    return tuple(replace(spec, name=f"build_repo.answer.{number}") for number, spec in enumerate(outputs))


def named(specs: Sequence[TensorSpec], names: Sequence[str]) -> tuple[TensorSpec, ...]:
    by_name = {spec.name: spec for spec in specs}
    return tuple(by_name[name] for name in names)


def network_of(artifact: Artifact) -> Artifact:
    """What the step that does the work serves."""
    guard = artifact.guard or Guard()
    network = replace(artifact, outputs=(*(guard.outputs or artifact.outputs), *guard.evidence))
    if guard.outputs:
        return replace(network, folder=artifact.folder / NETWORK)
    return network


def guarded(servable: Servable, artifact: Artifact) -> Servable:
    """What a backend serves the artifact as, which is one model or an ensemble of one, with its guard's steps."""
    guard = artifact.guard
    if not guard or guard == Guard():
        return servable
    if isinstance(servable, Graph):
        origin = servable.origin
        (step,) = servable.steps
    else:
        origin = servable
        takes, gives = map(same_names, map(servable.signature.on_the_wire, (artifact.inputs, artifact.outputs)))
        step = Step(NETWORK, servable, takes, gives, tuned=True)
    assert origin
    network = _network(step.model, artifact, guard)
    if isinstance(servable, TritonModel) and not (guard.reads or guard.evidence):
        return network

    assert isinstance(origin.config, Generated)
    serving = serving_beside(origin.config.serving)
    steps = [replace(step, model=network)]
    if guard.reads:
        steps = _with_guard(steps[0], artifact, guard, serving)
    if guard.evidence:
        steps[-1:] = _with_verdict(steps[-1], artifact, guard, serving)
    return Graph(servable.signature, tuple(steps), origin)


def checking_step(
    role: str, artifact: Artifact, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], serving: ServingConfig
) -> Step:
    """The graph in the artifact's folder of this name. It has no batcher, so it sees each request alone."""
    settings = Settings({"intra_op_thread_count": "1"})
    config = Generated("onnxruntime", serving, settings, merges=False)
    model = TritonModel(Signature.of_part(tuple(inputs), tuple(outputs)), artifact.folder / role, config)
    return Step(role, model, same_names(inputs), same_names(outputs))


def serving_beside(network: ServingConfig) -> ServingConfig:
    """A check takes one request at a time, so a single instance would hold back a network that has many cores."""
    cores = network.instances * network.threads
    return ServingConfig(network.max_batch_size, instances=min(max(1, cores // 2), _MOST_INSTANCES))


def _network(model: Servable, artifact: Artifact, guard: Guard) -> TritonModel:
    assert isinstance(model, TritonModel)
    assert isinstance(model.config, Generated)
    network = network_of(artifact)
    config = replace(model.config, merges=artifact.merges)
    if guard.outputs or guard.evidence:
        config = replace(config, outputs=network.outputs)
    left_out = tuple(role for role in (GUARD, VERDICT) if (network.folder / role).is_dir())
    return replace(model, files=network.folder, config=config, left_out=left_out)


def _with_guard(network: Step, artifact: Artifact, guard: Guard, serving: ServingConfig) -> list[Step]:
    inputs = named(artifact.inputs, guard.reads)
    handed_on = checked(inputs[0])
    before = checking_step(GUARD, artifact, inputs, [handed_on], serving)
    takes = {own: handed_on.name if shared == inputs[0].name else shared for own, shared in network.takes.items()}
    return [before, replace(network, takes=takes)]


def _with_verdict(network: Step, artifact: Artifact, guard: Guard, serving: ServingConfig) -> list[Step]:
    outputs = network.model.signature.on_the_wire(guard.outputs or artifact.outputs)
    answers = unchecked(outputs)
    inputs = (*named(artifact.inputs, guard.reads_after), *guard.evidence, *answers)
    after = checking_step(VERDICT, artifact, inputs, outputs, serving)
    gives = {own.name: shared.name for own, shared in zip(outputs, answers, strict=True)}
    return [replace(network, gives=gives | same_names(guard.evidence)), after]
