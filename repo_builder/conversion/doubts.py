"""Hold an artifact to the sizes at which its exporter's assumptions, or its frozen decisions, leave it in doubt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import empty_axes, resize
from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.gate import Gate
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


@dataclass(frozen=True)
class Doubted:
    """An input of such a size, with the native model's answer."""

    title: str
    inputs: Arrays
    within: bool
    answer: Arrays  # empty if the native model refuses it
    noise: dict[str, float]

    @property
    def may_be_refused(self) -> bool:
        return not self.answer or bool(empty_axes(self.inputs))

    def fault_in(self, gate: Gate, answer: Arrays) -> str | None:
        if not self.answer:
            return "it answers what the native model refuses"
        for name, want in self.answer.items():
            allowance = gate.tolerance.allowance(name, want, self.noise[name], probe=True)
            if fault := compare(name, answer[name], want, allowance).fault:
                return fault
        return None


def examined(job: Job, export: Exported) -> list[Doubted]:
    probes = _probes(job, export) if _are_probed(job.gate) else {}
    if not probes:
        return []
    replies = job.network.examine([probe.inputs for probe in probes.values()])
    return [
        Doubted(title, probe.inputs, probe.within, *reply)
        for (title, probe), reply in zip(probes.items(), replies, strict=True)
        if reply
    ]


def faults(run: Runner, gate: Gate, export: Exported, doubted: Sequence[Doubted]) -> Iterator[Fault]:
    """Triton accepts any size on a varying axis. Those that may be refused are left to `refusing`."""
    if not _are_probed(gate):
        return
    for item in doubted:
        if not item.may_be_refused and (fault := _fault(run, gate, item)):
            yield Fault(f'probe "{item.title}": {fault}', item.within)
    for place, within in export.unsettled.items():
        yield Fault(f"it froze a decision on a size, at {place}, and cannot be shown right on every side of it", within)


def _are_probed(gate: Gate) -> bool:
    return "length" not in gate.options.skip_probes and not gate.reference.random_outputs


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


def _fault(run: Runner, gate: Gate, item: Doubted) -> str | None:
    try:
        answer = run(item.inputs)
    except Exception as error:
        return f"it raised {describe(error, 200)}"
    return item.fault_in(gate, answer)
