"""State that the server keeps. The model is inspected as a function of it, and then run in a loop, from zeros."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.domain import Signature
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.loading import first_run
from repo_builder.inspection.loading.samples import Samples
from repo_builder.inspection.probing import refused
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.inspection.probing.probes import Probe
from repo_builder.interfaces import LoadedModel
from repo_builder.options import GateOptions, ModelOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays, Node, is_flexible, tensors

_SEQUENCES = 32
_LONGEST = 96  # steps in one of them
_MOST_REFUSED = 12  # first steps that the native model refuses
_SECONDS = 6  # for one native run of them all


def _named(stated: str, tree: Node, side: str) -> list[Node]:
    """A tensor by its name, or all the tensors of a tuple such as an LSTM's."""
    nodes = [node for _, node in tensors(tree)]
    matches = (
        [node for node in nodes if node["name"] == stated]
        or [node for node in nodes if node["name"].startswith(f"{stated}.")]
        or [node for node in nodes if node["name"] == f"{stated}_out"]
    )
    if matches:
        return matches
    advice = "Put it in every sample" if side == "input" else "Have the model return it"
    names = ", ".join(node["name"] for node in nodes)
    raise UsageError(f"--state names {stated}, which is not an {side}. {advice}, or choose from: {names}.")


def batch_first(loaded_model: LoadedModel, drawn: Samples, options: ModelOptions, gate: GateOptions) -> Samples:
    """Mark the states. Triton batches along axis 0, and a recurrent layer has its batch on axis 1."""
    if not options.state:
        return drawn
    if is_flexible(drawn.layout["call"]) or gate.max_metric_drop is not None:
        raise UsageError("--state does not go with optional inputs, lists of any length or --max-metric-drop.")
    layout = copy.deepcopy(drawn.layout)
    states: dict[str, Node] = {}
    for pair in options.state:
        states |= {node["name"]: node for node in _named(pair.partition("=")[0], layout["call"], "input")}
    batch_axes = _batch_axes(loaded_model, drawn, list(states))
    for name, node in states.items():
        node["state"] = True
        if batch_axes.get(name):
            node["batch_axis"] = batch_axes[name]

    def moved(inputs: Arrays) -> Arrays:
        return {name: np.moveaxis(array, batch_axes.get(name, 0), 0).copy() for name, array in inputs.items()}

    items = [replace(item, inputs=moved(item.inputs)) for item in drawn.items]
    return replace(drawn, items=items, layout=layout | {"version": 3})


def _batch_axes(loaded_model: LoadedModel, drawn: Samples, states: Sequence[str]) -> dict[str, int]:
    """Of each state, the axis that is as long as the batch and grows with it. Empty if there is no such choice."""
    first = drawn.items[0].inputs
    sent = [name for name in first if name not in states]
    if not sent:
        raise UsageError("--state names every input, so a request would be empty. Leave one for the client to send.")
    native = first_run.first_call(loaded_model, drawn)

    def as_long_as_the_batch(name: str) -> list[int]:
        pairs = [(item.inputs[name].shape, len(item.inputs[sent[0]])) for item in drawn.items]
        return [axis for axis in range(first[name].ndim) if all(shape[axis] == rows for shape, rows in pairs)]

    for choice in itertools.islice(itertools.product(*map(as_long_as_the_batch, states)), 64):
        axes = dict(zip(states, choice, strict=True))
        with contextlib.suppress(Exception):
            doubled = {name: np.concatenate([array, array], axes.get(name, 0)) for name, array in first.items()}
            if native.call(doubled) is not None:
                return axes
    return {}


def paired(native: NativeModel, options: ModelOptions) -> dict[str, str]:
    """Mark the outputs that the states become, and return them by input."""
    next_values: dict[str, Node] = {}
    for pair in options.state:
        given, _, returned = pair.partition("=")
        inputs = _named(given, native.layout["call"], "input")
        outputs = _named(returned, native.layout["result"], "output")
        if [node["rank"] for node in inputs] != [node["rank"] for node in outputs]:
            raise UsageError(f"--state {given}={returned}: the two differ in form. Pair an input with its next value.")
        for before, after in zip(inputs, outputs, strict=True):
            after.update({key: before[key] for key in ("state", "batch_axis") if key in before})
            next_values[before["name"]] = after
    if next_values and all("state" in node for _, node in tensors(native.layout["result"])):
        raise UsageError("--state names every output, so an answer would be empty. Return the state twice.")
    if len({node["name"] for node in next_values.values()}) < len(next_values):
        raise UsageError("--state names one output twice. Return it once for each input.")
    _name_in_the_same_order(next_values, native.layout)
    return {name: node["name"] for name, node in next_values.items()}


def _name_in_the_same_order(next_values: Mapping[str, Node], layout: Node) -> None:
    """Triton gives the first output by name to the first input by name, and so on, whatever the config pairs.

    So where the two orders differ, the outputs are named after their inputs. No client sees these names.
    """
    outputs = [next_values[name]["name"] for name in sorted(next_values)]
    if outputs == sorted(outputs):
        return
    taken = [node["name"] for side in ("call", "result") for _, node in tensors(layout[side])]
    prefix = "next_"
    while any(name.startswith(prefix) for name in taken):
        prefix = f"next_{prefix}"
    for name, node in next_values.items():
        node["name"] = prefix + name


def with_states(signature: Signature, states: dict[str, str], has_rows: bool) -> Signature:
    if not states:
        return signature
    specs = {spec.name: spec for spec in (*signature.inputs, *signature.outputs)}
    for before, after in ((specs[name], specs[other]) for name, other in states.items()):
        if (before.dtype, before.shape[1:]) != (after.dtype, after.shape[1:]) or -1 in before.shape[1:]:
            raise UsageError(
                f"--state: {before.name} is {before.dtype}{list(before.shape)} and {after.name} is {after.dtype}"
                f"{list(after.shape)}. Triton mixes up a state that grows, so give both one fixed shape and type."
            )
    return replace(signature, states=states, layout=signature.layout | {"sequence_rows": has_rows})


def try_refused_as_first_steps(answers: NativeAnswers, states: Collection[str], *, has_rows: bool) -> None:
    """Add to `answers.refused` some that a client can send as they are: one row, from a state of zeros."""
    if not states:
        return
    probes = []
    for item in refused.telling(answers.refused, thorough=answers.thorough)[:_MOST_REFUSED]:
        inputs = item.probe.inputs
        inputs = inputs | {name: np.zeros_like(inputs[name]) for name in states}
        steps = [take_rows(inputs, row, row + 1) for row in range(min(4, rows_of(inputs)))] if has_rows else [inputs]
        for row, step in enumerate(steps):
            probes.append(Probe(item.probe.kind, f"row {row} of {item.probe.title}, as a first step", step))
    afresh = replace(answers, dropped={}, not_taken=set(), refused=[], odd=[], unstable=[])
    afresh.examine(probes)
    answers.refused[:0] = afresh.refused[:_MOST_REFUSED]


@dataclass(frozen=True)
class _Loop:
    """The native model over a whole sequence, whose steps each have this many rows."""

    native: NativeModel
    states: dict[str, str]
    zeros: Arrays
    rows: dict[str, int]

    def __call__(self, inputs: Arrays) -> Arrays:
        state = self.zeros
        answers = []
        for step in range(rows_of(inputs) // self.rows[next(iter(inputs))]):
            sent = {
                name: array[step * self.rows[name] : (step + 1) * self.rows[name]] for name, array in inputs.items()
            }
            answer = self.native(sent | state)
            state = {name: answer.pop(output) for name, output in self.states.items()}
            answers.append(answer)
        return join(answers)


def run(answers: NativeAnswers, signature: Signature, has_rows: bool) -> list[tuple[int, Answered]]:
    """Sequences of many lengths, from the samples' rows, each with its number of steps."""
    steps = [item.inputs for item in answers.samples]
    if has_rows:
        steps = [take_rows(inputs, row, row + 1) for inputs in steps for row in range(rows_of(inputs))]
    zeros = {name: np.zeros_like(steps[0][name]) for name in signature.states}
    rows = {name: len(array) for name, array in steps[0].items()}
    groups = _joinable(steps, signature.states, rows)
    loop_answers = replace(
        answers,
        native=_Loop(answers.native, signature.states, zeros, rows),  # type: ignore[arg-type]
        runner=replace(answers.runner, timeout=max(answers.runner.timeout, 4 * _SECONDS)),
        thorough=False,
        dropped={},
        unstable=[],
    )
    rng = np.random.default_rng(0)
    affordable = int(np.clip(_SECONDS / (_SEQUENCES * answers.row_seconds), 8, _LONGEST))
    longest = 2 ** (affordable.bit_length() - 1)  # so that the machine's speed seldom changes the cases
    while longest:
        lengths = [1, *rng.integers((longest + 1) // 2, longest + 1, _SEQUENCES - 1).tolist()]
        probes = []
        length_by_title = {}
        for number, length in enumerate(lengths):
            title = f"sequence {number}, of {length} steps"
            probes.append(Probe("sequence", title, _drawn(groups[number % len(groups)], length, rng)))
            length_by_title[title] = length
        stable = loop_answers.examine(probes)
        if len(stable) > _SEQUENCES / 2:
            return [(length_by_title[item.title], item) for item in stable]
        longest //= 4  # where a recurrence is chaotic, rounding alone decides a long sequence
    reason = next(iter(loop_answers.dropped.values()))
    raise BuildError(f"no sequence from a state of zeros can be judged: {reason}. Check --state.")


def _joinable(steps: Sequence[Arrays], states: Collection[str], rows: Mapping[str, int]) -> list[list[Arrays]]:
    """What a client sends in each of the steps that have these numbers of rows, in groups of one shape."""
    groups: dict[object, list[Arrays]] = {}
    for inputs in steps:
        sent = {name: array for name, array in inputs.items() if name not in states}
        if all(len(array) == rows[name] for name, array in sent.items()):
            groups.setdefault(tuple(array.shape for array in sent.values()), []).append(sent)
    return list(groups.values())


def _drawn(steps: Sequence[Arrays], length: int, rng: np.random.Generator) -> Arrays:
    return join([steps[index] for index in rng.integers(len(steps), size=length)])
