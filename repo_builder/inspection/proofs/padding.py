"""Prove, on the native model, that padding changes no row's answer. Requests of different lengths may then merge."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from repo_builder.accuracy.axes import Axis
from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.gate import skip_advice
from repo_builder.domain import Padding, Signature
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost

_MOST_FILLS, _TOGETHER = 12, 8
_FURTHER, _SECONDS = (64, 128, 256, 512), 3
_Batch = tuple[Sequence[Answered], int]  # and the length that they are padded to


def prove_padding(
    study: NativeAnswers, items: Sequence[Answered], axes: Sequence[Axis], masks: Collection[str], signature: Signature
) -> Padding | str | None:
    """The proof, or why there is none. None if all requests that can be merged have one shape anyway."""
    free = [axis for axis in axes if not axis.leading and axis.low < axis.high]
    if not (free and signature.batched) or signature.states:
        return None
    axis = free[0]
    names = [name for name, _ in axis.members]
    if len(free) > 1 or any(index != 1 for _, index in axis.members):
        return "only a model whose inputs vary in one length, on axis 1, can be padded"
    if any(spec.optional or spec.dtype == "object" for spec in (*signature.inputs, *signature.outputs)):
        return "a model with strings or optional inputs cannot be padded"
    items = [item for item in items if item.rows and item.kind not in ("batch", "mixed")]
    if any(len({item.inputs[name].shape[1] for name in names}) > 1 for item in items):
        return f"the model takes {' and '.join(names)} at different lengths"
    items = [item for item in items if axis.size(item.inputs) and axis.allows(axis.size(item.inputs))]
    items.sort(key=lambda item: axis.size(item.inputs))
    lengths = sorted({axis.size(item.inputs) for item in items})
    samples = [item for item in items if item.kind == "sample" and axis.size(item.inputs) < lengths[-1]]
    if not samples:
        return None
    per_token = tuple(
        spec.name
        for spec in signature.outputs
        if spec.shape[1:2] == (-1,) and -1 not in spec.shape[2:]
        if all(item.answer[spec.name].shape[1] == axis.size(item.inputs) for item in items)
    )
    first = [(samples[:1], min(lengths[-1], axis.size(samples[0].inputs) + 3))]
    batches = list(_batches(items, samples[0], axis, lengths, min(_TOGETHER, signature.batch_limit), study.thorough))
    faults: list[str] = []
    for fills in itertools.islice(_fills(study, samples[0].inputs, names, masks), _MOST_FILLS):
        padding = Padding(fills, per_token, lengths[0], lengths[-1])
        if fault := _fault(study, padding, first):
            faults.append(fault)
        elif fault := _fault(study, padding, batches):
            faults.insert(0, fault)  # it came closer
        else:
            return _extended(study, padding, samples[0], axis)
    return faults[0]


def _extended(study: NativeAnswers, padding: Padding, short: Answered, axis: Axis) -> Padding:
    """Real requests are often far longer than the samples."""
    for length in (length for length in _FURTHER if length > padding.high and axis.allows(length)):
        seconds = study.row_seconds * short.rows * length / axis.typical
        if seconds > _SECONDS or _fault(study, padding, [([short], length)]):
            break
        padding = replace(padding, high=length)
    return padding


def _fills(
    study: NativeAnswers, sample: Arrays, names: Sequence[str], masks: Collection[str]
) -> Iterator[dict[str, int]]:
    """Likeliest first. A mask may mark the tokens or the padding, and ids may have a number of their own for it."""

    def choices(name: str) -> list[int]:
        dtype = sample[name].dtype
        if name in masks or dtype.kind == "b":
            return [0, 1]
        whole = [int(number) for number in study.runner.hints.sentinels if number % 1 == 0]
        if dtype.kind == "f":
            return [0, *whole]
        return list(dict.fromkeys([0, *(n for n in whole if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max), 1]))

    for values in itertools.product(*map(choices, names)):
        yield dict(zip(names, values, strict=True))


def _batches(
    items: Sequence[Answered], short: Answered, axis: Axis, lengths: Sequence[int], most: int, thorough: bool
) -> Iterator[_Batch]:
    """Every case with a little padding, and one sample at every length: probes lie on each side of a decision."""
    ordinary = [
        i for i in items if axis.size(i.inputs) < lengths[-1] and (thorough or axis.size(i.inputs) <= axis.high)
    ]
    groups: list[list[Answered]] = []
    for item in ordinary:
        has_room = groups and sum(other.rows for other in groups[-1]) + item.rows <= most
        if has_room and axis.size(item.inputs) <= 2 * axis.size(groups[-1][0].inputs) + 4:
            groups[-1].append(item)
        else:
            groups.append([item])
    for group, more in zip(groups, itertools.cycle((1, 2, 3))):
        yield group, min(lengths[-1], axis.size(group[-1].inputs) + more)
    own = axis.size(short.inputs)
    for length in sorted({*lengths, *range(own + 1, own + 5)}):
        if own < length <= lengths[-1]:
            yield [short], length


def _padded(inputs: Arrays, padding: Padding, length: int) -> Arrays:
    padded = dict(inputs)
    for name, fill in padding.fills.items():
        rows, own, *rest = inputs[name].shape
        padded[name] = np.concatenate([inputs[name], np.full((rows, length - own, *rest), fill, inputs[name].dtype)], 1)
    return padded


def _fault(study: NativeAnswers, padding: Padding, batches: Sequence[_Batch]) -> str | None:
    inputs = [join([_padded(item.inputs, padding, length) for item in items]) for items, length in batches]
    for (items, length), answer in zip(batches, study.ask(inputs), strict=True):
        if isinstance(answer, Lost):
            return f"the model rejects {items[0].title} padded to length {length} ({answer.reason})"
        start = 0
        for item in items:
            for name, want in item.answer.items():
                got = answer[name][start : start + item.rows]
                got = got[:, : want.shape[1]] if name in padding.per_token else got
                allowance = study.tolerance.allowance(name, want, item.noise.get(name, 0.0))
                if fault := compare(name, got, want, allowance).fault:
                    advice = "" if item.kind == "sample" else f". {skip_advice([item.kind])}"
                    return f"padding {item.title} to length {length} changes its answer: {fault}{advice}"
            start += item.rows
    return None
