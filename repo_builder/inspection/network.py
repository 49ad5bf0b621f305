"""The first stage: everything that can be learned from the native model, saved as a `Reference` and its cases."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from repo_builder.accuracy.axes import Axis, Member, find_axes, resize, row_axis
from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import Case, Range, Reference, Signature, TensorSpec
from repo_builder.inspection.loading import first_run
from repo_builder.inspection.loading.samples import Sample, Samples
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.inspection.probing import probes, reach
from repo_builder.inspection.probing.exploring import Explorer
from repo_builder.inspection.probing.marks import marks_in
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers, make_examiner
from repo_builder.inspection.proofs import sequences, state
from repo_builder.inspection.proofs.batching import Proof, largest_batch, prove_batching
from repo_builder.inspection.proofs.padding import prove_padding
from repo_builder.interfaces import LoadedModel, Network
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays, Node, optional_names, tensors


def inspect(
    loaded_model: LoadedModel,
    drawn: Samples,
    options: BuildOptions,
    store: CaseStore,
    given: Sequence[probes.Probe] = (),
    *,
    is_chain: bool = False,
    is_part: bool = False,
    untouched: Snapshot | None = None,
) -> tuple[Network, Reference]:
    """`given` are further probes, whose shapes also show which axes vary."""
    store.folder.mkdir(parents=True)
    samples, native = drawn.items, first_run.first_call(loaded_model, drawn)
    runner = make_examiner(loaded_model, samples, native, store.folder / "probes.log", options)
    scalars = {node["name"] for _, node in tensors(native.layout["call"]) if node["rank"] == 0}

    def accepts(inputs: Arrays) -> bool:
        return list(runner.ask(lambda item: native.call(item) is not None, [inputs])) == [True]

    find = partial(find_axes, scalars=scalars, accepts=accepts, shapes=options.shape, max_batch=options.max_batch)
    axes = find([sample.inputs for sample in samples])
    given = [*given, *_at_other_sizes(samples[0], loaded_model.io.open_axes, axes)]
    if given:
        seen = [sample.inputs for sample in samples] + [probe.inputs for probe in given]
        axes = _with_those_in(find(seen, shapes=()), axes, samples)
    native = first_run.with_result(native, loaded_model, samples, axes, runner)
    states = sequences.paired(native, options)
    study = NativeAnswers.of_samples(samples, native, runner)
    state.check(study, study.samples[:8] * (3 if study.thorough else 1), untouched or Snapshot())
    study.samples = study.with_noise(study.samples)

    names = [node["name"] for _, node in tensors(native.layout["call"])]
    rows = row_axis(axes, names)
    explorer = Explorer(study, samples, axes, rows, scalars)
    ceiling = largest_batch(study, options)
    own = loaded_model.source.probes(loaded_model, native, [sample.inputs for sample in samples], options.max_batch)
    tried = explorer.within_rows([*given, *itertools.starmap(probes.Probe, own)]) + explorer.along_rows(
        ceiling, batched=True
    )
    with_nan = study.examine(probes.nan_probes(samples, axes, study.thorough))
    tried, with_nan = ([*tried, *with_nan], []) if options.check_nan else (tried, with_nan)
    _check_state(study, [*tried, *with_nan, *study.unstable])
    study.check_shapes(axes, tried)
    mergeable = [item for item in tried if not (is_chain and item.outsized)]
    proof = prove_batching(study, mergeable, rows, scalars, options, ceiling)
    if proof.limit and explorer.coupling:
        proof = Proof(0, explorer.coupling, study.samples)
    extra = list(proof.merges)
    if rows and not proof.limit:
        sized = explorer.along_rows(options.max_batch, batched=False)
        _check_state(study, sized)
        extra += sized
    axes, edges = reach.narrowed(
        study, axes, [*study.samples, *tried, *extra, *study.unstable], rows if proof.limit else None
    )
    extra += study.examine(edges)

    kept = [item for item in [*proof.samples, *tried, *extra] if item.kind not in options.skip_probes]
    kept.sort(key=lambda item: {"sample": 0, "batch": 1}.get(item.kind, 2))  # the plainest failure is found first
    if rows and proof.limit:
        axes = tuple(replace(a, low=1, typical=options.max_batch, high=proof.limit) if a is rows else a for a in axes)
    taken = [probe.inputs for probe in given if probe.title not in study.dropped]
    ranges = [replace(axis, high=max([axis.high, *map(axis.size, taken)])) for axis in axes]
    save = partial(_save, store, names, ranges, bool(proof.limit))
    cases = tuple(itertools.starmap(save, enumerate(kept)))
    inputs = _input_specs(samples, ranges, native.layout["call"])
    outputs = _output_specs([*kept, *tried], bool(proof.limit))
    stated = [axis for axis in axes if axis.stated and not (axis is rows and proof.limit)]
    labels = {case.id: item.label for case, item in zip(cases, kept, strict=True) if item.label is not None}
    signature = Signature(inputs, outputs, native.layout, proof.limit, proof.words)
    signature = sequences.with_states(signature, states, bool(rows))
    loops = sequences.run(study, signature, bool(rows)) if states else []
    loop_cases = [replace(save(number, item), rows=steps, far=False) for number, (steps, item) in enumerate(loops)]
    padding = None if is_chain or is_part else prove_padding(study, kept, axes, explorer.masks, signature)
    reference = Reference(
        source=loaded_model.source.name,
        signature=signature,
        sequences=tuple(loop_cases),
        cases=cases,
        scales=study.tolerance.scales,
        coarsest_float=study.tolerance.coarsest_float,
        weight_bytes=loaded_model.weights.size or 0,
        random_outputs=tuple(study.random_outputs),
        has_verify="get_verify_function" in loaded_model.code.hooks,
        is_chain=is_chain,
        dropped_probes=study.dropped,
        notes=(*loaded_model.notes, *drawn.notes, *study.notes),
        ranges=tuple(Range(name, index, axis.low, axis.high) for axis in stated for name, index in axis.members),
        nan_cases=tuple(itertools.starmap(save, enumerate(with_nan))),
        made_up=loaded_model.samples.made_up,
        origin=loaded_model.origin,
        padding=None if isinstance(padding, str) else padding,
        no_padding=padding if isinstance(padding, str) else None,
        marks=() if is_chain or is_part else marks_in([s.inputs for s in study.samples], explorer.masks, signature),
    )
    samples.clear()  # they are on disk now, and every fork would carry them
    further = replace(study, samples=study.samples[:1], unstable=[]).further
    network = Network(loaded_model, native, axes, runner.forks, labels, further, explorer.decisions(), explorer.masks)
    return network, reference


def _check_state(study: NativeAnswers, items: Sequence[Answered]) -> None:
    """A large model is asked again about all other sizes, and about a share of the other values."""
    if items and not study.random_outputs:
        state.check(study, [i for n, i in enumerate(items) if study.thorough or i.kind == "length" or not n % 4])


def _at_other_sizes(sample: Sample, members: Sequence[Member], known: Sequence[Axis]) -> list[probes.Probe]:
    """For the axes that must stay open though no sample varies on them. Those of one size change together."""
    groups: dict[int, list[Member]] = {}
    for name, index in members:
        if name in sample.inputs and not any((name, index) in axis.members for axis in known):
            groups.setdefault(sample.inputs[name].shape[index], []).append((name, index))
    axes = {Axis(tuple(group), 1, size, 2 * size): 2 * size for size, group in groups.items()}
    return [
        probes.Probe("length", f"{sample.title} with {axis} doubled", resize(sample.inputs, axis, size))
        for axis, size in axes.items()
    ]


def _with_those_in(seen: Sequence[Axis], known: Sequence[Axis], samples: Sequence[Sample]) -> tuple[Axis, ...]:
    """Add the axes that vary only beyond the samples. They are probed around the samples' sizes, like any other."""
    members = {member for axis in known for member in axis.members}
    sizes = {axis: axis.size(samples[0].inputs) for axis in seen if members.isdisjoint(axis.members)}
    added = [replace(axis, typical=max(1, size), high=max(2, 2 * size)) for axis, size in sizes.items()]
    return tuple(sorted([*known, *added], key=lambda axis: not axis.leading))


def _save(
    store: CaseStore, names: Sequence[str], axes: Sequence[Axis], batched: bool, number: int, item: Answered
) -> Case:
    noise = {name: min(moved, 1e300) for name, moved in item.noise.items()}  # JSON has no infinity
    shapes = {name: item.inputs[name].shape if name in item.inputs else () for name in names}
    far = item.kind != "sample" and any(
        not axis.low <= shapes[name][index] <= axis.high
        for axis in axes
        for name, index in axis.members
        if shapes[name]
    )
    rows = item.rows if batched else 1
    case = Case(f"{item.kind}-{number}", item.kind, item.title, rows, tuple(shapes.values()), noise, far)
    store.save(case, item.inputs, item.answer)
    return case


def _input_specs(samples: Sequence[Sample], axes: Sequence[Axis], call: Node) -> tuple[TensorSpec, ...]:
    varying, optional = {member: axis for axis in axes for member in axis.members}, optional_names(call)

    def spec(name: str) -> TensorSpec:
        array = next(sample.inputs[name] for sample in samples if name in sample.inputs)
        found = [(size, varying.get((name, index))) for index, size in enumerate(array.shape)]
        bounds = [(-1, axis.low, axis.typical, axis.high) if axis else (size,) * 4 for size, axis in found]
        shape, low, typical, high = zip(*bounds, strict=True)
        return TensorSpec(name, array.dtype.name, shape, low, typical, high, name in optional)

    return tuple(spec(node["name"]) for _, node in tensors(call))


def _output_specs(items: Sequence[Answered], batched: bool) -> tuple[TensorSpec, ...]:
    specs = []
    for name, first in items[0].answer.items():
        sizes = zip(*(item.answer[name].shape for item in items), strict=True)
        shape = [seen[0] or -1 if len(set(seen)) == 1 else -1 for seen in sizes]
        specs.append(TensorSpec(name, first.dtype.name, (-1 if batched else shape[0], *shape[1:])))
    return tuple(specs)
