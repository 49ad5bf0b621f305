"""The shapes that TensorRT builds for: in a plan, or within ONNX Runtime."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case, Reference, TensorSpec
from repo_builder.interfaces import ConversionError


def batch_ceilings(gate: Gate) -> list[int]:
    """The largest batch to build for, then what to settle for if memory runs out. 0 for a model without batching."""
    signature, options = gate.reference.signature, gate.options
    if not signature.batched:
        return [0]
    # The search may raise the maximum batch as far as batching was proved, so leave it the room.
    room = options.max_batch if options.static_shapes else max(options.max_batch, signature.batch_limit)
    steps = (size for size in (room // 4, room // 16) if size > 2 * options.max_batch)
    return list(dict.fromkeys([room, *steps, options.max_batch]))


def profiled_inputs(gate: Gate, max_batch: int, *, static: bool = False) -> tuple[TensorSpec, ...]:
    """Each input with the plan's least, typical and greatest shape. Its `shape` is what the config must say."""
    reference, options, specs = gate.reference, gate.options, []
    for position, spec in enumerate(reference.signature.inputs):
        shape, bounds = list(spec.shape), []
        for axis, size in enumerate(spec.shape):
            if size >= 0:
                bounds.append((size, size, size))
            elif axis == 0 and max_batch:
                # From 1 even with static shapes: Triton's batcher sends whatever has arrived.
                bounds.append((1, min(max(options.max_batch, max_batch // 8), max_batch), max_batch))
            elif static:
                shape[axis] = _only_size(spec, axis, [case.shapes[position][axis] for case in reference.samples])
                bounds.append((shape[axis],) * 3)
            else:
                sizes = [case.shapes[position][axis] for case in reference.cases if not case.far]
                low, high = min(spec.min_shape[axis], *sizes), max(spec.max_shape[axis], *sizes)
                bounds.append((low, spec.opt_shape[axis], high))
        low_shape, opt_shape, high_shape = zip(*bounds, strict=True)
        specs.append(replace(spec, shape=tuple(shape), min_shape=low_shape, opt_shape=opt_shape, max_shape=high_shape))
    return tuple(specs)


def length_groups(reference: Reference) -> list[list[Case]]:
    """The samples, shortest first within each group: over half as long as the longest, over a quarter, and the rest."""

    def length(case: Case) -> int:
        pairs = zip(reference.signature.inputs, case.shapes, strict=True)
        skip = reference.signature.batched
        return sum(math.prod(shape[skip:]) for spec, shape in pairs if -1 in spec.shape[skip:])

    samples, groups = sorted(filter(length, reference.samples), key=length), dict[int, list[Case]]()
    for case in samples:
        groups.setdefault(min(2, int(math.log2(length(samples[-1]) / length(case)))), []).append(case)
    return [groups[number] for number in sorted(groups)]


def by_length(gate: Gate, whole: Sequence[TensorSpec]) -> Iterator[tuple[TensorSpec, ...]]:
    """A profile for each group of samples, tuned to its median. The first takes all that `whole` does."""
    skip = gate.reference.signature.batched
    for number, group in enumerate(length_groups(gate.reference)):
        specs = []
        for position, spec in enumerate(whole):
            shapes = [case.shapes[position][skip:] for case in group]
            greatest = (*spec.max_shape[:skip], *map(max, zip(*shapes, strict=True))) if number else spec.max_shape
            typical = (*spec.opt_shape[:skip], *shapes[len(shapes) // 2])
            specs.append(replace(spec, opt_shape=typical, max_shape=greatest))
        yield tuple(specs)


def limits(inputs: Sequence[TensorSpec], batched: bool) -> Iterator[str]:
    """The other backends take any size on a varying axis. TensorRT refuses those beyond its profile."""
    for spec in inputs:
        for axis in (axis for axis in range(batched, len(spec.shape)) if spec.shape[axis] < 0):
            low, high = spec.min_shape[axis], spec.max_shape[axis]
            yield f"The plan takes sizes {low} to {high} on axis {axis} of {spec.name}; --shape sets that range."


def _only_size(spec: TensorSpec, axis: int, sizes: Sequence[int]) -> int:
    if min(sizes) != max(sizes):
        raise ConversionError(
            f"--static-shapes needs one size on axis {axis} of {spec.name}, and the samples have {min(sizes)} to "
            f"{max(sizes)}. Pad them to one size, or leave the flag out"
        )
    return sizes[0]


def outputs_for(gate: Gate, inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    """Fixed inputs fix the output axes that follow them, and Triton holds a config to every size that a plan fixes."""
    signature = gate.reference.signature
    if [spec.shape for spec in inputs] == [spec.shape for spec in signature.inputs]:
        return signature.outputs
    seen: dict[tuple[str, int], set[int]] = {}
    for case in (case for case in gate.reference.cases if case.fits(inputs) and not case.far):
        for name, array in gate.store.answer(case).items():
            for axis in range(signature.batched, array.ndim):
                seen.setdefault((name, axis), set()).add(array.shape[axis])
    fixed = {key: sizes.pop() or -1 for key, sizes in seen.items() if len(sizes) == 1}
    return tuple(
        replace(spec, shape=tuple(fixed.get((spec.name, axis), size) for axis, size in enumerate(spec.shape)))
        for spec in signature.outputs
    )
