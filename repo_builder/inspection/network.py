"""The first stage: everything that can be learned from the native model, saved as a `Reference` and its cases."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from repo_builder.accuracy import rounding
from repo_builder.accuracy.axes import Axis, Member, empty_axes, find_axes, resize, row_axis
from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import Case, Padding, Range, Reference, Signature, TensorSpec
from repo_builder.inspection.loading import first_run, limits
from repo_builder.inspection.loading.native_runner import NativeRunner
from repo_builder.inspection.loading.samples import Sample, Samples
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.inspection.probing import probes, reach, refused
from repo_builder.inspection.probing.exploring import Explorer
from repo_builder.inspection.probing.marks import marks_in
from repo_builder.inspection.probing.native_answers import Answered, NativeAnswers, make_runner
from repo_builder.inspection.probing.probes import Probe
from repo_builder.inspection.proofs import batching, sequences, state
from repo_builder.inspection.proofs.batching import Proof
from repo_builder.inspection.proofs.padding import prove_padding
from repo_builder.interfaces import LoadedModel, Network
from repo_builder.options import BuildOptions, ModelOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node, optional_names, tensors


@dataclass(frozen=True)
class _Probed:
    """What probing has found."""

    axes: tuple[Axis, ...]  # with the ranges that the model takes
    rows: Axis | None  # axis 0 of every input, if that varies
    batching: Proof
    probes: list[Answered]
    more: list[Answered]  # the merges, other numbers of rows, and the ends of the ranges
    odd: list[Answered]  # each needs its answer or an error
    explorer: Explorer

    @property
    def batch_axis(self) -> Axis | None:
        return self.rows if self.batching.limit else None


def inspect(
    loaded_model: LoadedModel,
    drawn: Samples,
    options: BuildOptions,
    store: CaseStore,
    given: Sequence[Probe] = (),
    *,
    is_chain: bool = False,
    is_part: bool = False,
    untouched: Snapshot | None = None,
) -> tuple[Network, Reference]:
    """`given` are further probes, whose shapes also show which axes vary."""
    store.folder.mkdir(parents=True)
    samples = drawn.items

    # How the model is called, and what it answers to the samples.
    native = first_run.first_call(loaded_model, drawn)
    runner = make_runner(loaded_model, samples, native, store.folder / "probes.log", options)
    axes, given = _varying_axes(native, runner, samples, given, options)
    native = first_run.with_result(native, loaded_model, samples, axes, runner)
    states = sequences.paired(native, options)
    answers = _sample_answers(native, runner, samples, untouched or Snapshot(), for_gpu=options.for_gpu)

    # What it answers to other inputs, and whether they may be merged.
    probed = _probe(answers, samples, axes, given, options, is_chain=is_chain)
    proof = probed.batching
    axes = _with_batch_range(probed, options.max_batch)
    kept = [item for item in [*proof.samples, *probed.probes, *probed.more] if item.kind not in options.skip_probes]
    kept = _within_limits(kept, answers)
    kept.sort(key=lambda item: {"sample": 0, "batch": 1}.get(item.kind, 2))  # the plainest failure is found first

    # The cases and the signature.
    ranges = _reaching(axes, [probe.inputs for probe in given if probe.title not in answers.dropped])
    saver = _Saver(store, first_run.input_names(native), ranges, bool(proof.limit))
    cases = saver.save_all(kept, meant_to_be_empty=probed.explorer.meant_to_be_empty())
    can_come = partial(_can_come, options.skip_probes, states)
    odd_cases = saver.save_odd(_within_limits(list(filter(can_come, probed.odd)), answers))
    sequences.try_refused_as_first_steps(answers, states, has_rows=bool(probed.rows))
    to_refuse = [item for item in answers.refused if can_come(item.probe)]
    refused_cases = saver.save_refused(refused.telling(to_refuse, thorough=answers.thorough))
    judged = {case.title for case in (*odd_cases, *refused_cases)}
    inputs = _input_specs(samples, ranges, native.layout["call"])
    outputs = _output_specs([*kept, *probed.probes], bool(proof.limit))
    signature = Signature(inputs, outputs, native.layout, proof.limit, proof.words)
    signature = sequences.with_states(signature, states, has_rows=bool(probed.rows))

    reference = Reference(
        source=loaded_model.source.name,
        signature=signature,
        sequences=_sequence_cases(answers, signature, saver, has_rows=bool(probed.rows)),
        cases=cases,
        scales=answers.tolerance.scales,
        coarsest_float=answers.tolerance.coarsest_float,
        rounding=dict(answers.tolerance.rounding),
        weight_bytes=loaded_model.weights.size or 0,
        is_slow=answers.is_slow,
        random_outputs=tuple(answers.random_outputs),
        has_verify="get_verify_function" in loaded_model.code.hooks,
        is_chain=is_chain,
        dropped_probes={title: why for title, why in answers.dropped.items() if title not in judged},
        notes=(*loaded_model.notes, *drawn.notes, *answers.notes),
        ranges=_stated_ranges(axes),
        nan_cases=odd_cases,
        refused=refused_cases,
        made_up=loaded_model.samples.made_up,
        origin=loaded_model.origin,
    )
    masks = probed.explorer.masks
    if not is_chain and not is_part:
        reference = _with_padding(reference, answers, kept, axes, masks)

    samples.clear()  # they are on disk now, and every fork would carry them
    labels = {case.id: item.label for case, item in zip(cases, kept, strict=True) if item.label is not None}
    further = replace(answers, samples=answers.samples[:1], unstable=[]).further
    return Network(
        loaded_model, native, axes, runner.forks, labels, further, probed.explorer.decisions(), masks
    ), reference


def _within_limits(items: Sequence[Answered], answers: NativeAnswers) -> list[Answered]:
    """Drop the probes that the server would refuse. The native model knows nothing of our limits."""
    kept = []
    for item in items:
        if reason := limits.refusal(answers.loaded_model.io.request_check, item.kind, item.title, item.inputs):
            answers.dropped[item.title] = reason
        else:
            kept.append(item)
    return kept


def _can_come(skipped_kinds: Collection[str], states: Collection[str], item: Answered | Probe) -> bool:
    """Whether a client could send it. A state stays on the server, so no client can put NaN there."""
    kept = [array for name, array in item.inputs.items() if name in states and array.dtype.kind == "f"]
    return item.kind not in skipped_kinds and all(np.isfinite(array).all() for array in kept)


def _scalars(native: NativeModel) -> set[str]:
    return {node["name"] for _, node in tensors(native.layout["call"]) if node["rank"] == 0}


def _varying_axes(
    native: NativeModel, runner: NativeRunner, samples: Sequence[Sample], given: Sequence[Probe], options: ModelOptions
) -> tuple[tuple[Axis, ...], list[Probe]]:
    """The axes, and the `given` probes with those that keep an axis open."""

    def accepts(inputs: Arrays) -> bool:
        return list(runner.ask(lambda item: native.call(item) is not None, [inputs])) == [True]

    find = partial(find_axes, scalars=_scalars(native), accepts=accepts, max_batch=options.max_batch)
    sample_inputs = [sample.inputs for sample in samples]
    axes = find(sample_inputs, shapes=options.shape)
    given = [*given, *_at_other_sizes(samples[0], runner.loaded_model.io.open_axes, axes)]
    if given:
        with_probes = find(sample_inputs + [probe.inputs for probe in given], shapes=())
        axes = _with_those_in(with_probes, axes, samples)
    return axes, given


def _at_other_sizes(sample: Sample, members: Sequence[Member], axes: Sequence[Axis]) -> list[Probe]:
    """For the axes that must stay open though no sample varies on them. Those of one size change together."""
    by_size: dict[int, list[Member]] = {}
    for name, index in members:
        if name in sample.inputs and not any((name, index) in axis.members for axis in axes):
            by_size.setdefault(sample.inputs[name].shape[index], []).append((name, index))
    opened = [Axis(tuple(group), 1, size, 2 * size) for size, group in by_size.items()]
    return [
        Probe("length", f"{sample.title} with {axis} doubled", resize(sample.inputs, axis, axis.high))
        for axis in opened
    ]


def _with_those_in(with_probes: Sequence[Axis], axes: Sequence[Axis], samples: Sequence[Sample]) -> tuple[Axis, ...]:
    """Add the axes that vary only beyond the samples. They are probed around the samples' sizes, like any other."""
    members = {member for axis in axes for member in axis.members}
    sizes = {axis: axis.size(samples[0].inputs) for axis in with_probes if members.isdisjoint(axis.members)}
    added = [replace(axis, typical=max(1, size), high=max(2, 2 * size)) for axis, size in sizes.items()]
    return tuple(sorted([*axes, *added], key=lambda axis: not axis.leading))


def _sample_answers(
    native: NativeModel, runner: NativeRunner, samples: Sequence[Sample], untouched: Snapshot, *, for_gpu: bool
) -> NativeAnswers:
    """State is looked for before noise is measured, or a model with state would pass for a noisy one."""
    answers = NativeAnswers.of_samples(samples, native, runner)
    repeats = 3 if answers.thorough else 1
    state.check(answers, answers.samples[:8] * repeats, untouched)
    answers.samples = answers.with_noise(answers.samples)
    if for_gpu:
        answered = [(sample.answer, sample.noise) for sample in answers.samples]
        answers.tolerance = rounding.measured(answers.tolerance, answered)
    return answers


def _probe(
    answers: NativeAnswers,
    samples: Sequence[Sample],
    axes: Sequence[Axis],
    given: Sequence[Probe],
    options: BuildOptions,
    *,
    is_chain: bool,
) -> _Probed:
    loaded_model = answers.loaded_model
    scalars = _scalars(answers.native)
    rows = row_axis(axes, first_run.input_names(answers.native))
    explorer = Explorer(answers, samples, axes, rows, scalars)
    wanted = batching.Wanted.of(options)
    ceiling = batching.largest_batch(answers, wanted)

    sample_inputs = [sample.inputs for sample in samples]
    from_the_source = loaded_model.source.probes(loaded_model, answers.native, sample_inputs, options.max_batch)
    tried = explorer.within_rows([*given, *itertools.starmap(Probe, from_the_source)])
    tried += explorer.along_rows(ceiling, batched=True)
    with_nan = answers.examine(probes.nan_probes(samples, axes, answers.sweeps))
    if options.check_nan:  # they then need their answers, like any other probe
        tried += with_nan
        with_nan = []
    with_nan += answers.examine(probes.infinity_probes(samples, axes, answers.sweeps))
    _check_state(answers, [*tried, *with_nan, *answers.unstable])
    answers.check_shapes(axes, tried)

    mergeable = [item for item in tried if not (is_chain and item.outsized)]
    proof = batching.prove_batching(answers, mergeable, rows, scalars, wanted, ceiling)
    if proof.limit and explorer.coupling:
        proof = Proof(0, explorer.coupling, answers.samples)
    more = list(proof.merges)
    if rows and not proof.limit:  # a request may then hold any number of rows
        with_other_rows = explorer.along_rows(options.max_batch, batched=False)
        _check_state(answers, with_other_rows)
        more += with_other_rows

    answered = [*answers.samples, *tried, *more, *answers.unstable]
    narrowed, edges = reach.narrowed(answers, axes, answered, rows if proof.limit else None)
    more += answers.examine(edges)
    return _Probed(narrowed, rows, proof, tried, more, [*with_nan, *answers.odd], explorer)


def _check_state(answers: NativeAnswers, items: Sequence[Answered]) -> None:
    """A large model is asked again about all other sizes, and about a quarter of the other values."""
    if not items or answers.random_outputs:
        return
    if not answers.sweeps:
        items = [item for number, item in enumerate(items) if item.kind == "length" or number % 4 == 0]
    state.check(answers, items)


def _with_batch_range(probed: _Probed, max_batch: int) -> tuple[Axis, ...]:
    """The batch axis goes as far as merging was proved."""
    axes = list(probed.axes)
    if batch_axis := probed.batch_axis:
        axes[axes.index(batch_axis)] = replace(batch_axis, low=1, typical=max_batch, high=probed.batching.limit)
    return tuple(axes)


def _reaching(axes: Sequence[Axis], inputs: Sequence[Arrays]) -> list[Axis]:
    """The axes, each wide enough for these inputs."""
    return [replace(axis, high=max([axis.high, *map(axis.size, inputs)])) for axis in axes]


def _stated_ranges(axes: Sequence[Axis]) -> tuple[Range, ...]:
    stated = [axis for axis in axes if axis.stated]
    return tuple(Range(name, index, axis.low, axis.high) for axis in stated for name, index in axis.members)


@dataclass(frozen=True)
class _Saver:
    """Writes inputs and their answers to the store, as cases."""

    store: CaseStore
    input_names: Sequence[str]
    ranges: Sequence[Axis]
    batched: bool

    def save_all(self, items: Sequence[Answered], meant_to_be_empty: set[Member]) -> tuple[Case, ...]:
        cases = []
        for number, item in enumerate(items):
            is_oddly_empty = bool(empty_axes(item.inputs) - meant_to_be_empty)
            cases.append(replace(self.save(number, item), may_refuse=is_oddly_empty))
        return tuple(cases)

    def save_odd(self, items: Sequence[Answered]) -> tuple[Case, ...]:
        return tuple(replace(self.save(f"odd-{number}", item), may_refuse=True) for number, item in enumerate(items))

    def save_refused(self, items: Sequence[refused.Refused]) -> tuple[Case, ...]:
        cases = []
        for number, item in enumerate(items):
            unanswered = Answered(item.probe.kind, item.probe.title, item.probe.inputs, answer={})
            cases.append(replace(self.save(f"refused-{number}", unanswered), refusal=item.error))
        return tuple(cases)

    def save(self, number: int | str, item: Answered) -> Case:
        noise = {name: min(moved, 1e300) for name, moved in item.noise.items()}  # JSON has no infinity
        shapes = tuple(item.inputs[name].shape if name in item.inputs else () for name in self.input_names)
        far = item.kind != "sample" and not self._is_in_range(item.inputs)
        rows = item.rows if self.batched else 1
        case = Case(f"{item.kind}-{number}", item.kind, item.title, rows, shapes, noise, far)
        self.store.save(case, item.inputs, item.answer)
        return case

    def _is_in_range(self, inputs: Arrays) -> bool:
        return all(
            axis.low <= inputs[name].shape[index] <= axis.high
            for axis in self.ranges
            for name, index in axis.members
            if name in inputs
        )


def _sequence_cases(answers: NativeAnswers, signature: Signature, saver: _Saver, *, has_rows: bool) -> tuple[Case, ...]:
    """A sequence's case counts its steps in the place of rows."""
    if not signature.states:
        return ()
    loops = sequences.run(answers, signature, has_rows)
    return tuple(replace(saver.save(number, item), rows=steps, far=False) for number, (steps, item) in enumerate(loops))


def _with_padding(
    reference: Reference, answers: NativeAnswers, items: Sequence[Answered], axes: Sequence[Axis], masks: frozenset[str]
) -> Reference:
    """Add whether the server may pad requests, and how clients pad their own."""
    padding = prove_padding(answers, items, axes, masks, reference.signature)
    marks = marks_in([sample.inputs for sample in answers.samples], masks, reference.signature)
    if isinstance(padding, Padding):
        return replace(reference, padding=padding, marks=marks)
    return replace(reference, no_padding=padding, marks=marks)


def _input_specs(samples: Sequence[Sample], axes: Sequence[Axis], call: Node) -> tuple[TensorSpec, ...]:
    varying = {member: axis for axis in axes for member in axis.members}
    optional = optional_names(call)
    specs = []
    for _, node in tensors(call):
        name = node["name"]
        array = next(sample.inputs[name] for sample in samples if name in sample.inputs)
        bounds = []
        for index, size in enumerate(array.shape):
            if axis := varying.get((name, index)):
                bounds.append((-1, axis.low, axis.typical, axis.high))
            else:
                bounds.append((size, size, size, size))
        shape, low, typical, high = zip(*bounds, strict=True)
        specs.append(TensorSpec(name, array.dtype.name, shape, low, typical, high, name in optional))
    return tuple(specs)


def _output_specs(items: Sequence[Answered], batched: bool) -> tuple[TensorSpec, ...]:
    """An axis is fixed if it has one size in all the answers. A config cannot fix it at 0."""
    specs = []
    for name, first in items[0].answer.items():
        by_axis = zip(*(item.answer[name].shape for item in items), strict=True)
        shape = [sizes[0] if len(set(sizes)) == 1 and sizes[0] else -1 for sizes in by_axis]
        if batched:
            shape[0] = -1
        specs.append(TensorSpec(name, first.dtype.name, tuple(shape)))
    return tuple(specs)
