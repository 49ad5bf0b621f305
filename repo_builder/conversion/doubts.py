"""Hold an artifact to the sizes at which its exporter's assumptions, or its frozen decisions, leave it in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import resize
from repo_builder.accuracy.compare import compare
from repo_builder.errors import describe
from repo_builder.interfaces import Exported, Job, Runner
from repo_builder.runtime.structure import Arrays


@dataclass(frozen=True)
class Fault:
    words: str
    within: bool  # the range that --shape states, if it states one


@dataclass(frozen=True)
class _Probe:
    inputs: Arrays
    within: bool


def faults(run: Runner, job: Job, export: Exported) -> Iterator[Fault]:
    """Triton accepts any size on a varying axis."""
    gate = job.gate
    if "length" in gate.options.skip_probes or gate.reference.random_outputs:
        return
    probes = _probes(job, export)
    replies = job.network.examine([probe.inputs for probe in probes.values()]) if probes else []
    for (title, probe), reply in zip(probes.items(), replies, strict=True):
        if reply:
            for difference in _differences(run, job, probe.inputs, *reply):
                yield Fault(f'probe "{title}": {difference}', probe.within)
    for place, within in export.unsettled.items():
        yield Fault(f"it froze a decision on a size, at {place}, and cannot be shown right on every side of it", within)


def _probes(job: Job, export: Exported) -> dict[str, _Probe]:
    """By title: the example at each size that is in doubt, unless a case has those shapes already."""
    if not export.doubts:
        return {}
    example = job.example()
    checked_shapes = {case.shapes for case in job.gate.reference.cases}
    probes = {}
    for doubt in export.doubts:
        whole = next(axis for axis in job.network.axes if doubt.members[0] in axis.members)
        axis = replace(whole, members=doubt.members)
        if not sides.can_run(example, axis, doubt.size):
            continue
        inputs = resize(example, axis, doubt.size)
        if tuple(array.shape for array in inputs.values()) not in checked_shapes:
            which = str(axis) if axis == whole else f"only {axis.in_full}"
            probes[f"{which} of size {doubt.size}"] = _Probe(inputs, axis.allows(doubt.size))
    return probes


def _differences(run: Runner, job: Job, inputs: Arrays, expected: Arrays, noise: dict[str, float]) -> Iterator[str]:
    try:
        answer = run(inputs)
    except Exception as error:
        yield f"it raised {describe(error, 200)}"
        return
    for name, want in expected.items():
        allowance = job.gate.tolerance.allowance(name, want, noise[name], probe=True)
        if fault := compare(name, answer[name], want, allowance).fault:
            yield fault
