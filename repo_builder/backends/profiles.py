"""The shapes that TensorRT builds for: in a plan, or within ONNX Runtime."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case, Reference, TensorSpec
from repo_builder.interfaces import ConversionError

_MOST_PROFILES = 3  # each costs an execution context in every instance


def batch_ceilings(gate: Gate, *, static: bool) -> list[int]:
    """The largest batch to build for, then what to settle for if memory runs out. 0 for a model without batching."""
    signature = gate.reference.signature
    asked = gate.max_batch
    if not signature.batched:
        return [0]
    if static:
        return [asked]
    # The search may raise the maximum batch as far as batching was proved, so leave it the room.
    largest = max(asked, signature.batch_limit)
    steps = (size for size in (largest // 4, largest // 16) if size > 2 * asked)
    return list(dict.fromkeys([largest, *steps, asked]))


def profiled_inputs(gate: Gate, max_batch: int, *, static: bool = False) -> tuple[TensorSpec, ...]:
    """Each input with the plan's least, typical and greatest shape. Its `shape` is what the config must say."""
    reference = gate.reference
    specs = []
    for position, spec in enumerate(reference.signature.inputs):
        shape = list(spec.shape)
        bounds = []
        for axis, size in enumerate(spec.shape):
            if size >= 0:
                bounds.append((size, size, size))
            elif axis == 0 and max_batch:
                # From 1 even with static shapes: Triton's batcher sends whatever has arrived.
                typical = min(max(gate.max_batch, max_batch // 8), max_batch)
                bounds.append((1, typical, max_batch))
            elif static:
                shape[axis] = _only_size(spec, axis, [case.shapes[position][axis] for case in reference.samples])
                bounds.append((shape[axis],) * 3)
            else:
                sizes = [case.shapes[position][axis] for case in reference.cases if not (case.far or case.may_refuse)]
                least = min(spec.min_shape[axis], *sizes)
                greatest = max(spec.max_shape[axis], *sizes)
                bounds.append((least, spec.opt_shape[axis], greatest))
        min_shape, opt_shape, max_shape = zip(*bounds, strict=True)
        specs.append(replace(spec, shape=tuple(shape), min_shape=min_shape, opt_shape=opt_shape, max_shape=max_shape))
    return tuple(specs)


def _only_size(spec: TensorSpec, axis: int, sizes: Sequence[int]) -> int:
    if min(sizes) != max(sizes):
        raise ConversionError(
            f"--static-shapes needs one size on axis {axis} of {spec.name}, and the samples have {min(sizes)} to "
            f"{max(sizes)}. Pad them to one size, or leave the flag out"
        )
    return sizes[0]


def _axes_after_the_batch(spec: TensorSpec, batched: bool) -> range:
    return range(1 if batched else 0, len(spec.shape))


@dataclass(frozen=True)
class Length:
    """A size that varies. Several axes may share it, as those of token ids and of their mask do."""

    places: tuple[tuple[int, int], ...]  # each is an input's position and one of its axes

    def of(self, case: Case) -> int:
        position, axis = self.places[0]
        return case.shapes[position][axis]

    def set_in(self, shape: Sequence[int], position: int, size: int) -> tuple[int, ...]:
        """The shape of the input at this position, with this size for the length."""
        return tuple(size if (position, axis) in self.places else old for axis, old in enumerate(shape))


def main_length(reference: Reference) -> Length | None:
    """The length whose sizes lie furthest apart in the samples. None if only the batch varies."""
    signature = reference.signature
    places_by_sizes: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for position, spec in enumerate(signature.inputs):
        for axis in _axes_after_the_batch(spec, signature.batched):
            if spec.shape[axis] < 0:
                sizes = tuple(case.shapes[position][axis] for case in reference.samples)
                places_by_sizes.setdefault(sizes, []).append((position, axis))
    if not places_by_sizes:
        return None
    widest = max(places_by_sizes, key=lambda sizes: max(sizes) / max(1, min(sizes)))
    return Length(tuple(places_by_sizes[widest]))


def length_groups(reference: Reference) -> list[list[Case]]:
    """The samples, shortest first within each group: over half as long as the longest, over a quarter, and the rest."""
    length = main_length(reference)
    if length is None:
        return []
    samples = sorted((case for case in reference.samples if length.of(case) > 0), key=length.of)
    groups: dict[int, list[Case]] = {}
    for case in samples:
        halvings = int(math.log2(length.of(samples[-1]) / length.of(case)))
        groups.setdefault(min(halvings, _MOST_PROFILES - 1), []).append(case)
    return [groups[number] for number in sorted(groups)]


def by_length(gate: Gate, whole: Sequence[TensorSpec]) -> Iterator[tuple[TensorSpec, ...]]:
    """A profile for each group of samples, tuned to its median. Between them they take what `whole` does.

    Their ranges of the main length do not overlap, so that only one profile fits a request. Among several that fit,
    Triton means to take the nearest, but it compares each typical size with the request's previous axis.
    """
    length = main_length(gate.reference)
    assert length
    groups = length_groups(gate.reference)
    for number, group in enumerate(groups):
        median = group[len(group) // 2]
        specs = []
        for position, spec in enumerate(whole):
            typical = median.shapes[position]
            if gate.reference.signature.batched:
                typical = (spec.opt_shape[0], *typical[1:])
            least = spec.min_shape
            if number + 1 < len(groups):
                least = length.set_in(least, position, length.of(groups[number + 1][-1]) + 1)
            greatest = spec.max_shape
            if number > 0:
                greatest = length.set_in(greatest, position, length.of(group[-1]))
            specs.append(replace(spec, min_shape=least, opt_shape=typical, max_shape=greatest))
        yield tuple(specs)


def limits(inputs: Sequence[TensorSpec], batched: bool) -> Iterator[str]:
    """The other backends take any size on a varying axis. TensorRT refuses those beyond its profile."""
    for spec in inputs:
        for axis in _axes_after_the_batch(spec, batched):
            if spec.shape[axis] < 0:
                sizes = f"{spec.min_shape[axis]} to {spec.max_shape[axis]}"
                yield f"The plan takes sizes {sizes} on axis {axis} of {spec.name}; --shape sets that range."


def shared_length_note(reference: Reference) -> Iterator[str]:
    """A request fits no profile if the axes that share the main length fall in different ranges."""
    length = main_length(reference)
    if length and len(length.places) > 1:
        axes = (f"axis {axis} of {reference.signature.inputs[position].name}" for position, axis in length.places)
        yield f"A request must have one size on {' and '.join(axes)}, as every sample has."


def outputs_for(gate: Gate, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Fixed inputs fix the output axes that follow them, and Triton holds a config to every size that a plan fixes."""
    signature = gate.reference.signature
    if [spec.shape for spec in inputs] == [spec.shape for spec in signature.inputs]:
        return signature.outputs
    answers = (gate.store.answer(case) for case in gate.reference.cases if case.fits(inputs) and not case.far)
    sizes_seen: dict[tuple[str, int], set[int]] = {}  # by output and axis
    for answer in answers:
        for name, array in answer.items():
            for axis in range(1 if signature.batched else 0, array.ndim):
                sizes_seen.setdefault((name, axis), set()).add(array.shape[axis])
    # A config cannot state a size of 0.
    fixed = {place: sizes.pop() or -1 for place, sizes in sizes_seen.items() if len(sizes) == 1}
    return tuple(
        replace(spec, shape=tuple(fixed.get((spec.name, axis), size) for axis, size in enumerate(spec.shape)))
        for spec in signature.outputs
    )
