"""The first stage: everything that can be learned from the native model, saved as a `Reference` and its cases."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from repo_builder.accuracy.axes import Axis, find_axes, row_axis
from repo_builder.accuracy.cases import CaseStore
from repo_builder.domain import Case, Reference, Signature, TensorSpec
from repo_builder.inspection import first_run, probes, text_probes
from repo_builder.inspection.batching import prove_batching
from repo_builder.inspection.samples import Sample, Samples
from repo_builder.inspection.study import Answered, Study, make_examiner
from repo_builder.interfaces import Network, Subject
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays, tensors


def inspect(
    subject: Subject,
    drawn: Samples,
    options: BuildOptions,
    store: CaseStore,
    given: Sequence[probes.Probe] = (),
    *,
    is_chain: bool = False,
) -> tuple[Network, Reference]:
    """`given` are further probes, whose shapes also show which axes vary."""
    store.folder.mkdir(parents=True)
    samples, native = drawn.items, first_run.first_call(subject, drawn)
    examiner = make_examiner(subject, samples, native, store.folder / "probes.log", options)
    scalars = {node["name"] for _, node in tensors(native.layout["call"]) if node["rank"] == 0}

    def accepts(inputs: Arrays) -> bool:
        return list(examiner.ask(lambda item: native.call(item) is not None, [inputs])) == [True]

    find = partial(find_axes, scalars=scalars, accepts=accepts, shapes=options.shape, max_batch=options.max_batch)
    axes = find([sample.inputs for sample in samples])
    if given:
        seen = [sample.inputs for sample in samples] + [probe.inputs for probe in given]
        axes = _with_those_in(find(seen, shapes=()), axes, samples)
    native = first_run.with_result(native, subject, samples, axes, examiner)
    study = Study.of_samples(samples, native, examiner)
    thorough = study.thorough

    rows = row_axis(axes, list(samples[0].inputs))
    others = [axis for axis in axes if axis is not rows]
    tried = study.examine(
        [
            *probes.value_probes(samples, axes, scalars, thorough, examiner.hints),
            *probes.size_probes(samples, axes, others, thorough),
            *text_probes.probes(samples),
            *given,
        ]
    )
    study.check_repeats(tried)
    study.check_shapes(axes, tried)
    mergeable = [item for item in tried if not (is_chain and item.outsized)]
    proof = prove_batching(study, mergeable, rows, scalars, options)
    extra = list(proof.merges)
    if rows and not proof.limit:
        sized = probes.size_probes(samples, axes, [rows], thorough)
        extra += study.examine(
            replace(p, kind="batch") if rows.size(p.inputs) <= options.max_batch else p for p in sized
        )

    kept = [item for item in [*proof.samples, *tried, *extra] if item.kind not in options.skip_probes]
    kept.sort(key=lambda item: {"sample": 0, "batch": 1}.get(item.kind, 2))  # the plainest failure is found first
    cases = tuple(_save(store, number, item, bool(proof.limit)) for number, item in enumerate(kept))
    if rows and proof.limit:
        axes = tuple(replace(a, low=1, typical=options.max_batch, high=proof.limit) if a is rows else a for a in axes)
    reach = [replace(a, high=max(a.high, *(a.size(item.inputs) for item in kept))) if given else a for a in axes]
    inputs, outputs = _input_specs(samples[0].inputs, reach), _output_specs([*kept, *tried], bool(proof.limit))
    labels = {case.id: item.label for case, item in zip(cases, kept, strict=True) if item.label is not None}
    reference = Reference(
        source=subject.source.name,
        signature=Signature(inputs, outputs, native.layout, proof.limit, proof.words),
        cases=cases,
        scales=study.tolerance.scales,
        coarsest_float=study.tolerance.coarsest_float,
        weight_bytes=subject.weights.size or 0,
        random_outputs=tuple(study.random_outputs),
        has_verify="get_verify_function" in subject.hooks,
        is_chain=is_chain,
        dropped_probes=study.dropped,
        notes=(*subject.notes, *drawn.notes, *study.notes),
    )
    samples.clear()  # they are on disk now, and every fork would carry them
    return Network(subject, native, axes, examiner.forks, labels), reference


def _with_those_in(seen: Sequence[Axis], known: Sequence[Axis], samples: Sequence[Sample]) -> tuple[Axis, ...]:
    """Add the axes that vary only beyond the samples. They are probed around the samples' sizes, like any other."""
    members = {member for axis in known for member in axis.members}
    sizes = {axis: axis.size(samples[0].inputs) for axis in seen if members.isdisjoint(axis.members)}
    added = [replace(axis, typical=max(1, size), high=max(2, 2 * size)) for axis, size in sizes.items()]
    return tuple(sorted([*known, *added], key=lambda axis: not axis.leading))


def _save(store: CaseStore, number: int, item: Answered, batched: bool) -> Case:
    noise = {name: min(moved, 1e300) for name, moved in item.noise.items()}  # JSON has no infinity
    shapes = tuple(array.shape for array in item.inputs.values())
    case = Case(f"{item.kind}-{number}", item.kind, item.title, item.rows if batched else 1, shapes, noise)
    store.save(case, item.inputs, item.answer)
    return case


def _input_specs(first: Arrays, axes: Sequence[Axis]) -> tuple[TensorSpec, ...]:
    varying = {member: axis for axis in axes for member in axis.members}

    def shape(name: str, bound: str | None) -> tuple[int, ...]:
        return tuple(
            size if (name, index) not in varying else getattr(varying[name, index], bound) if bound else -1
            for index, size in enumerate(first[name].shape)
        )

    return tuple(
        TensorSpec(name, array.dtype.name, *(shape(name, bound) for bound in (None, "low", "typical", "high")))
        for name, array in first.items()
    )


def _output_specs(items: Sequence[Answered], batched: bool) -> tuple[TensorSpec, ...]:
    specs = []
    for name, first in items[0].answer.items():
        sizes = zip(*(item.answer[name].shape for item in items), strict=True)
        shape = [seen[0] or -1 if len(set(seen)) == 1 else -1 for seen in sizes]
        specs.append(TensorSpec(name, first.dtype.name, (-1 if batched else shape[0], *shape[1:])))
    return tuple(specs)
