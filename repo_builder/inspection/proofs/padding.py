"""Prove, on the native model, that padding changes no row's answer. Requests of different lengths may then merge."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from repo_builder.accuracy.axes import Axis
from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.gate import skip_advice
from repo_builder.domain import Padding, Signature, TensorSpec
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers
from repo_builder.runtime.rows import join
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost

_MOST_FILLS = 12  # combinations of values to pad with
_TOGETHER = 8  # rows in one padded batch
_FURTHER = (64, 128, 256, 512)  # lengths beyond the probes'
_SECONDS = 3  # that one of those may take
_Batch = tuple[Sequence[Answered], int]  # and the length that they are padded to


def prove_padding(
    answers: NativeAnswers,
    items: Sequence[Answered],
    axes: Sequence[Axis],
    masks: Collection[str],
    signature: Signature,
) -> Padding | str | None:
    """The proof, or why there is none. None if all requests that can be merged have one shape anyway."""
    varying = [axis for axis in axes if not axis.leading and axis.low < axis.high]
    if not varying or not signature.batched or signature.states:
        return None
    items = [item for item in items if item.rows and item.kind not in ("batch", "mixed")]
    if obstacle := _obstacle(varying, items, signature):
        return obstacle
    (axis,) = varying
    items = [item for item in items if axis.size(item.inputs) and axis.allows(axis.size(item.inputs))]
    items.sort(key=lambda item: axis.size(item.inputs))
    return _search(answers, items, axis, masks, signature)


def _obstacle(varying: Sequence[Axis], items: Sequence[Answered], signature: Signature) -> str | None:
    members = varying[0].members
    if len(varying) > 1 or any(index != 1 for _, index in members):
        return "only a model whose inputs vary in one length, on axis 1, can be padded"
    if any(spec.optional or spec.dtype == "object" for spec in (*signature.inputs, *signature.outputs)):
        return "a model with strings or optional inputs cannot be padded"
    names = [name for name, _ in members]
    if any(len({item.inputs[name].shape[1] for name in names}) > 1 for item in items):
        return f"the model takes {' and '.join(names)} at different lengths"
    return None


def _search(
    answers: NativeAnswers, items: Sequence[Answered], axis: Axis, masks: Collection[str], signature: Signature
) -> Padding | str | None:
    """Try each way to fill the padding, on `items` that are sorted by length."""
    lengths = sorted({axis.size(item.inputs) for item in items})
    short = next((item for item in items if item.kind == "sample" and axis.size(item.inputs) < lengths[-1]), None)
    if not short:
        return None
    per_token = tuple(spec.name for spec in signature.outputs if _is_per_token(spec, items, axis))
    quick_trial = [([short], min(lengths[-1], axis.size(short.inputs) + 3))]
    batches = list(_batches(items, short, axis, lengths, min(_TOGETHER, signature.batch_limit), answers.thorough))
    names = [name for name, _ in axis.members]
    faults: list[str] = []
    for fills in itertools.islice(_fills(answers, short.inputs, names, masks), _MOST_FILLS):
        padding = Padding(fills, per_token, lengths[0], lengths[-1])
        if fault := _fault(answers, padding, quick_trial):
            faults.append(fault)
        elif fault := _fault(answers, padding, batches):
            faults.insert(0, fault)  # it came closer
        else:
            return _extended(answers, padding, short, axis)
    return faults[0]


def _is_per_token(output: TensorSpec, items: Sequence[Answered], axis: Axis) -> bool:
    """Whether it is as long as the input, and so must be cut back after padding."""
    if output.shape[1:2] != (-1,) or -1 in output.shape[2:]:
        return False
    return all(item.answer[output.name].shape[1] == axis.size(item.inputs) for item in items)


def _extended(answers: NativeAnswers, padding: Padding, short: Answered, axis: Axis) -> Padding:
    """Real requests are often far longer than the samples."""
    for length in _FURTHER:
        if length <= padding.high or not axis.allows(length):
            continue
        seconds = answers.row_seconds * short.rows * length / axis.typical
        if seconds > _SECONDS or _fault(answers, padding, [([short], length)]):
            break
        padding = replace(padding, high=length)
    return padding


def _fills(
    answers: NativeAnswers, sample: Arrays, names: Sequence[str], masks: Collection[str]
) -> Iterator[dict[str, int]]:
    """Likeliest first. A mask may mark the tokens or the padding, and ids may have a number of their own for it."""

    def choices(name: str) -> list[int]:
        dtype = sample[name].dtype
        if name in masks or dtype.kind == "b":
            return [0, 1]
        whole = [int(number) for number in answers.runner.hints.sentinels if number % 1 == 0]
        if dtype.kind == "f":
            return [0, *whole]
        return list(dict.fromkeys([0, *(n for n in whole if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max), 1]))

    for values in itertools.product(*map(choices, names)):
        yield dict(zip(names, values, strict=True))


def _batches(
    items: Sequence[Answered], short: Answered, axis: Axis, lengths: Sequence[int], most: int, thorough: bool
) -> Iterator[_Batch]:
    """Every case with a little padding, and one sample at every length: probes lie on each side of a decision."""
    ordinary = [item for item in items if axis.size(item.inputs) < lengths[-1]]
    if not thorough:
        ordinary = [item for item in ordinary if axis.size(item.inputs) <= axis.high]
    groups: list[list[Answered]] = []
    for item in ordinary:
        has_room = groups and sum(other.rows for other in groups[-1]) + item.rows <= most
        if has_room and axis.size(item.inputs) <= 2 * axis.size(groups[-1][0].inputs) + 4:
            groups[-1].append(item)
        else:
            groups.append([item])
    for group, more in zip(groups, itertools.cycle((1, 2, 3))):
        yield group, min(lengths[-1], axis.size(group[-1].inputs) + more)
    unpadded = axis.size(short.inputs)
    for length in sorted({*lengths, *range(unpadded + 1, unpadded + 5)}):
        if unpadded < length <= lengths[-1]:
            yield [short], length


def _padded(inputs: Arrays, padding: Padding, length: int) -> Arrays:
    padded = dict(inputs)
    for name, fill in padding.fills.items():
        rows, unpadded, *rest = inputs[name].shape
        filling = np.full((rows, length - unpadded, *rest), fill, inputs[name].dtype)
        padded[name] = np.concatenate([inputs[name], filling], axis=1)
    return padded


def _fault(answers: NativeAnswers, padding: Padding, batches: Sequence[_Batch]) -> str | None:
    inputs = [join([_padded(item.inputs, padding, length) for item in items]) for items, length in batches]
    for (items, length), answer in zip(batches, answers.ask(inputs), strict=True):
        if isinstance(answer, Lost):
            return f"the model rejects {items[0].title} padded to length {length} ({answer.reason})"
        start = 0
        for item in items:
            for name, want in item.answer.items():
                got = answer[name][start : start + item.rows]
                if name in padding.per_token:
                    got = got[:, : want.shape[1]]
                allowance = answers.tolerance.allowance(name, want, item.noise.get(name, 0.0))
                if fault := compare(name, got, want, allowance).fault:
                    if item.kind != "sample":
                        fault += f". {skip_advice([item.kind])}"
                    return f"padding {item.title} to length {length} changes its answer: {fault}"
            start += item.rows
    return None
