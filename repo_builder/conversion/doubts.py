"""Hold an artifact to the sizes at which its exporter's assumptions, or its frozen decisions, leave it in doubt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from repo_builder.accuracy import sides
from repo_builder.accuracy.axes import resize
from repo_builder.accuracy.compare import compare
from repo_builder.errors import describe
from repo_builder.interfaces import Exported, Job, Runner


@dataclass(frozen=True)
class Fault:
    words: str
    within: bool  # the range that --shape states, if it states one


def faults(run: Runner, job: Job, export: Exported) -> Iterator[Fault]:
    """Triton accepts any size on a varying axis."""
    gate = job.gate
    if "length" in gate.options.skip_probes or gate.reference.random_outputs:
        return
    known, example = {case.shapes for case in gate.reference.cases}, job.example() if export.doubts else {}
    asked = {}
    for doubt in export.doubts:
        whole = next(axis for axis in job.network.axes if doubt.members[0] in axis.members)
        axis = replace(whole, members=doubt.members)
        title = f"{axis if axis == whole else f'only {axis.in_full}'} of size {doubt.size}"
        if sides.can_run(example, axis, doubt.size):
            inputs = resize(example, axis, doubt.size)
            if tuple(array.shape for array in inputs.values()) not in known:
                asked[title] = inputs, axis.allows(doubt.size)
    replies = job.network.examine([inputs for inputs, _ in asked.values()]) if asked else []
    for (title, (inputs, within)), reply in zip(asked.items(), replies, strict=True):
        if not reply:
            continue
        want, noise = reply
        try:
            got = run(inputs)
        except Exception as error:
            yield Fault(f'probe "{title}": it raised {describe(error, 200)}', within)
            continue
        for name in want:
            allowance = gate.tolerance.allowance(name, want[name], noise[name], probe=True)
            if fault := compare(name, got[name], want[name], allowance).fault:
                yield Fault(f'probe "{title}": {fault}', within)
    for place, within in export.unsettled.items():
        yield Fault(f"it froze a decision on a size, at {place}, and cannot be shown right on every side of it", within)
