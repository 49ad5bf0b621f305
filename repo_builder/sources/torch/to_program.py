"""A torch model in the "program" form, and what `torch.export` leaves in doubt."""

from typing import Any

import torch

from repo_builder.interfaces import Exported, Job
from repo_builder.sources.torch import assumptions
from repo_builder.sources.torch.flat_module import example_tensors, flat_module


def dynamic_shapes(job: Job) -> list[dict[int, Any]]:
    shapes = (spec.shape for spec in job.signature.inputs)
    return [{axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size < 0} for shape in shapes]


def exported(job: Job) -> Exported:
    torch.backends.mha.set_fastpath_enabled(False)  # it decides on the values of masks
    with torch.no_grad():
        program = torch.export.export(flat_module(job), example_tensors(job), dynamic_shapes=dynamic_shapes(job))
    return with_doubts(program, program, job)


def with_doubts(content: Any, program: Any, job: Job) -> Exported:
    """It keeps or refuses a decision on values that it meets, but sees nothing of the paths that it did not take."""
    known = job.network.decisions
    unseen = [place for place, always in known.on_values.items() if not always]
    frozen = f"the exporter did not keep a decision on the input's values, at {unseen[0]}" if unseen else known.caught
    doubts = assumptions.broken_at(program, job)
    assumes = doubts or assumptions.has_hidden_ones(program)
    return Exported(content, (), frozen, known.unsettled if assumes else {}, doubts)
