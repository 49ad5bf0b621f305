"""A torch model in the "program" form, and what `torch.export` leaves in doubt."""

import torch

from repo_builder.interfaces import Exported, Job
from repo_builder.sources.torch import assumptions, conditions
from repo_builder.sources.torch.flat_module import example_tensors, flat_module


def dynamic_shapes(job: Job) -> list[dict[int, object]]:
    shapes = (spec.shape for spec in job.signature.inputs)
    return [{axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size < 0} for shape in shapes]


def exported(job: Job) -> Exported:
    torch.backends.mha.set_fastpath_enabled(False)  # it decides on the values of masks
    wrapper = flat_module(job)
    with torch.no_grad(), conditions.carrying(wrapper, job.network.decisions, _assert_not) as carrier:
        program = torch.export.export(wrapper, example_tensors(job), dynamic_shapes=dynamic_shapes(job))
    return carrier.with_verdict(with_doubts(program, program, job))


def _assert_not(fault: torch.Tensor, refusal: str) -> None:
    torch.ops.aten._assert_async.msg(fault.logical_not(), refusal)


def with_doubts(content: object, program: torch.export.ExportedProgram, job: Job) -> Exported:
    """It keeps or refuses a decision on values that it meets, but sees nothing of the paths that it did not take."""
    decisions = job.network.decisions
    frozen = decisions.caught
    unseen = [place for place, always in decisions.on_values.items() if not always]
    if unseen:
        frozen = f"the exporter did not keep a decision on the input's values, at {unseen[0]}"
    doubts = assumptions.broken_at(program, job)
    assumes_sizes = doubts or assumptions.has_hidden_ones(program)
    unsettled = decisions.unsettled if assumes_sizes else {}
    return Exported(content, frozen_decision=frozen, unsettled=unsettled, doubts=doubts)
