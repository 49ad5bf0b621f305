"""Write a source's export, with the refusals that its exporter lost."""

import onnx_ir as ir

from repo_builder.backends.onnx import graphs, operators, refusals
from repo_builder.interfaces import Job


def save(job: Job, model: ir.Model) -> None:
    refusals.from_flags(model)
    if job.network.loaded_model.source.checks_operands:
        operators.add_checks(job, model)
    graphs.save(job, model)
