"""State that the server keeps. The model is inspected as a function of it, and then run in a loop, from zeros."""

import contextlib
import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from repo_builder.domain import Signature
from repo_builder.errors import BuildError, UsageError
from repo_builder.inspection.loading import first_run
from repo_builder.inspection.loading.samples import Samples
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.inspection.probing.probes import Probe
from repo_builder.interfaces import LoadedModel
from repo_builder.options import BuildOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.rows import join, rows_of, take_rows
from repo_builder.runtime.structure import Arrays, Node, is_flexible, tensors

_SEQUENCES, _LONGEST, _SECONDS = 32, 96, 6  # the last for one native run of them all


def _named(stated: str, tree: Node, side: str) -> list[Node]:
    """A tensor by its name, or all the tensors of a tuple such as an LSTM's."""
    nodes = [node for _, node in tensors(tree)]
    for spelling in (stated, f"{stated}_out"):
        found = [node for node in nodes if node["name"] == spelling] or [
            node for node in nodes if node["name"].startswith(f"{stated}.")
        ]
        if found:
            return found
    advice = "Put it in every sample" if side == "input" else "Have the model return it"
    names = ", ".join(node["name"] for node in nodes)
    raise UsageError(f"--state names {stated}, which is not an {side}. {advice}, or choose from: {names}.")


def batch_first(loaded_model: LoadedModel, drawn: Samples, options: BuildOptions) -> Samples:
    """Mark the states. Triton batches along axis 0, and a recurrent layer has its batch on axis 1."""
    if not options.state:
        return drawn
    if is_flexible(drawn.layout["call"]) or options.max_metric_drop is not None:
        raise UsageError("--state does not go with optional inputs, lists of any length or --max-metric-drop.")
    layout, first = copy.deepcopy(drawn.layout), drawn.items[0].inputs
    nodes = {n["name"]: n for pair in options.state for n in _named(pair.partition("=")[0], layout["call"], "input")}
    if not (others := [name for name in first if name not in nodes]):
        raise UsageError("--state names every input, so a request would be empty. Leave one for the client to send.")
    native = first_run.first_call(loaded_model, drawn)

    def could_be(name: str) -> list[int]:
        pairs = [(item.inputs[name].shape, len(item.inputs[others[0]])) for item in drawn.items]
        return [axis for axis in range(first[name].ndim) if all(shape[axis] == rows for shape, rows in pairs)]

    def takes_twice_the_rows(axes: Mapping[str, int]) -> bool:
        with contextlib.suppress(Exception):
            return native.call({n: np.concatenate([a, a], axes.get(n, 0)) for n, a in first.items()}) is not None
        return False

    choices = (dict(zip(nodes, axes, strict=True)) for axes in itertools.product(*map(could_be, nodes)))
    axes = next(filter(takes_twice_the_rows, itertools.islice(choices, 64)), {})
    for name, node in nodes.items():
        node.update({"state": True}, **({"batch_axis": axes[name]} if axes.get(name) else {}))
    items = [
        replace(item, inputs={n: np.moveaxis(a, axes.get(n, 0), 0).copy() for n, a in item.inputs.items()})
        for item in drawn.items
    ]
    return replace(drawn, items=items, layout=layout | {"version": 3})


def paired(native: NativeModel, options: BuildOptions) -> dict[str, str]:
    """Mark the outputs that the states become, and return them by input."""
    states = {}
    for given, _, returned in (pair.partition("=") for pair in options.state):
        inputs, outputs = (
            _named(given, native.layout["call"], "input"),
            _named(returned, native.layout["result"], "output"),
        )
        if [node["rank"] for node in inputs] != [node["rank"] for node in outputs]:
            raise UsageError(f"--state {given}={returned}: the two differ in form. Pair an input with its next value.")
        for before, after in zip(inputs, outputs, strict=True):
            after.update({key: before[key] for key in ("state", "batch_axis") if key in before})
            states[before["name"]] = after["name"]
    if states and all("state" in node for _, node in tensors(native.layout["result"])):
        raise UsageError("--state names every output, so an answer would be empty. Return the state twice.")
    if len(set(states.values())) < len(states):
        raise UsageError("--state names one output twice. Return it once for each input.")
    return states


def with_states(signature: Signature, states: dict[str, str], has_rows: bool) -> Signature:
    specs = {spec.name: spec for spec in (*signature.inputs, *signature.outputs)}
    for before, after in ((specs[name], specs[other]) for name, other in states.items()):
        if (before.dtype, before.shape[1:]) != (after.dtype, after.shape[1:]) or -1 in before.shape[1:]:
            raise UsageError(
                f"--state: {before.name} is {before.dtype}{list(before.shape)} and {after.name} is {after.dtype}"
                f"{list(after.shape)}. Triton mixes up a state that grows, so give both one fixed shape and type."
            )
    layout = signature.layout | ({"sequence_rows": has_rows} if states else {})
    return replace(signature, states=states, layout=layout)


@dataclass(frozen=True)
class _Loop:
    """The native model over a whole sequence, whose steps each have this many rows."""

    native: NativeModel
    states: dict[str, str]
    zeros: Arrays
    rows: dict[str, int]

    def __call__(self, inputs: Arrays) -> Arrays:
        state, answers = self.zeros, []
        for step in range(rows_of(inputs) // self.rows[next(iter(inputs))]):
            own = {name: a[step * self.rows[name] : (step + 1) * self.rows[name]] for name, a in inputs.items()}
            answers.append(answer := self.native(own | state))
            state = {name: answer.pop(other) for name, other in self.states.items()}
        return join(answers)


def run(study: NativeAnswers, signature: Signature, has_rows: bool) -> list[tuple[int, Answered]]:
    """Sequences of many lengths, from the samples' rows, each with its number of steps."""
    steps = [item.inputs for item in study.samples]
    if has_rows:
        steps = [take_rows(inputs, row, row + 1) for inputs in steps for row in range(rows_of(inputs))]
    zeros = {name: np.zeros_like(steps[0][name]) for name in signature.states}
    groups: dict[object, list[Arrays]] = {}
    for inputs in steps:
        sent = {name: array for name, array in inputs.items() if name not in zeros}
        groups.setdefault(tuple(array.shape for array in sent.values()), []).append(sent)
    rows = {name: len(array) for name, array in steps[0].items()}
    alike = [group for group in groups.values() if all(len(array) == rows[name] for name, array in group[0].items())]
    timeout = max(study.runner.timeout, 4 * _SECONDS)
    own = replace(study, native=_Loop(study.native, signature.states, zeros, rows), dropped={}, unstable=[])  # type: ignore[arg-type]
    own.runner, own.thorough = replace(study.runner, timeout=timeout), False
    own.random_outputs, rng = study.random_outputs, np.random.default_rng(0)
    longest = int(np.clip(_SECONDS / (_SEQUENCES * study.row_seconds), 8, _LONGEST))
    longest = 1 << longest.bit_length() - 1  # so that the machine's speed seldom changes the cases
    while longest:  # where a recurrence is chaotic, rounding alone decides a long sequence
        lengths = [1, *rng.integers((longest + 1) // 2, longest + 1, _SEQUENCES - 1).tolist()]
        asked = {
            f"sequence {number}, of {length} steps": (length, _drawn(alike[number % len(alike)], length, rng))
            for number, length in enumerate(lengths)
        }
        found = own.examine([Probe("sequence", title, inputs) for title, (_, inputs) in asked.items()])
        if len(found) > _SEQUENCES / 2:
            return [(asked[item.title][0], item) for item in found]
        longest //= 4
    raise BuildError(
        f"no sequence from a state of zeros can be judged: {next(iter(own.dropped.values()))}. Check --state."
    )


def _drawn(steps: Sequence[Arrays], length: int, rng: np.random.Generator) -> Arrays:
    return join([steps[index] for index in rng.integers(len(steps), size=length)])
