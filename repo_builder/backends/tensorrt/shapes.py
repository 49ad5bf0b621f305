"""The shapes that a TensorRT plan is built for."""

from collections.abc import Sequence
from dataclasses import replace

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import TensorSpec
from repo_builder.interfaces import ConversionError


def batch_ceilings(gate: Gate) -> list[int]:
    """The largest batch to build for, then what to settle for if memory runs out. 0 for a model without batching."""
    signature, options = gate.reference.signature, gate.options
    if not signature.batched:
        return [0]
    # The search may raise the maximum batch as far as batching was proved, so leave it the room.
    room = options.max_batch if options.static_shapes else max(options.max_batch, signature.batch_limit)
    return list(dict.fromkeys([room, options.max_batch]))


def profiled_inputs(gate: Gate, max_batch: int) -> tuple[TensorSpec, ...]:
    """Each input with the plan's least, typical and greatest shape. Its `shape` is what the config must say."""
    reference, options, specs = gate.reference, gate.options, []
    for position, spec in enumerate(reference.signature.inputs):
        shape, bounds = list(spec.shape), []
        for axis, size in enumerate(spec.shape):
            if size >= 0:
                bounds.append((size, size, size))
            elif axis == 0 and max_batch:
                # From 1 even with static shapes: Triton's batcher sends whatever has arrived.
                bounds.append((1, min(options.max_batch, max_batch), max_batch))
            elif options.static_shapes:
                shape[axis] = _only_size(spec, axis, [case.shapes[position][axis] for case in reference.samples])
                bounds.append((shape[axis],) * 3)
            else:
                sizes = [case.shapes[position][axis] for case in reference.cases if not case.far]
                low, high = min(spec.min_shape[axis], *sizes), max(spec.max_shape[axis], *sizes)
                bounds.append((low, spec.opt_shape[axis], high))
        low_shape, opt_shape, high_shape = zip(*bounds, strict=True)
        specs.append(replace(spec, shape=tuple(shape), min_shape=low_shape, opt_shape=opt_shape, max_shape=high_shape))
    return tuple(specs)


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
