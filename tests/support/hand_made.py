"""Candidates for a lab, made by hand with no build before it. Their native model is y = 2x, on rows of three."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from helpers import write

from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Opinion, gates_of
from repo_builder.domain import Artifact, BuildResult, Candidate, Case, Chain, Reference, Signature, Stage, TensorSpec
from repo_builder.lab.admission import ServedChecks
from repo_builder.options import make_options

X = np.float32([[1, -2, 3]])
INPUTS, OUTPUTS = ((TensorSpec(name, "float32", (-1, 3)),) for name in "xy")
SIGNATURE = Signature(INPUTS, OUTPUTS, {}, 8, "by construction")
_PYTHON = """
import json, os, pathlib
import numpy as np, triton_python_backend_utils as pb

def answer(x, config):
{body}

class TritonPythonModel:
    def initialize(self, args):
        self.config = json.loads(args["model_config"])

    def execute(self, requests):
        return [self.respond(np.from_dlpack(request.inputs()[0])) for request in requests]

    def respond(self, x):
        try:
            y = answer(x, self.config)
        except Exception as error:
            return pb.InferenceResponse([], error=pb.TritonError(str(error)))
        return pb.InferenceResponse([pb.Tensor.from_dlpack(self.config["output"][0]["name"], y)])
"""


def python_files(folder, *lines):
    """A version folder for Triton's Python backend. The lines make its one output from its one input, `x`."""
    return write(Path(folder, "model.py"), _PYTHON.format(body="\n".join(f"    {line}" for line in lines))).parent


def candidate(name, folder, **facts):
    """Its backend is the first word of its name."""
    return Candidate(name, name.partition("-")[0], "fp32", artifact=Artifact(folder, INPUTS, OUTPUTS, facts))


def build_result(*, with_stage=False, **options):
    """With a stage, that adds 1 to x first."""
    folder = Path("build").absolute()
    cases = tuple(Case(f"sample-{rows}", "sample", f"{rows} rows", rows, ((rows, 3),)) for rows in (1, 2, 4, 8))
    reference = Reference("module", SIGNATURE, cases, {"y": 1.0}, "float32", 4)

    def save(store, name, shift):
        store.folder.mkdir(parents=True)
        for case in cases:
            x = X.repeat(case.rows, 0)
            store.save(case, {name: x}, {"y": 2 * (x + shift)})

    settings = make_options({"name": "m", **options})
    result = BuildResult("m", settings.output, options=settings, reference=reference, folder=folder)
    if not with_stage:
        save(CaseStore.of(folder), "x", 0)
        return result
    save(CaseStore.of(folder), "raw", 1)
    save(CaseStore.of(folder, inner=True), "x", 0)
    whole = replace(SIGNATURE, inputs=(replace(INPUTS[0], name="raw"),))
    pre = Stage(replace(whole, outputs=INPUTS), Artifact(python_files("pre", "return x + 1"), whole.inputs, INPUTS))
    chain = Chain(reference, pre, None, can_merge=False)
    return replace(result, reference=replace(reference, signature=whole, is_chain=True), chain=chain)


def checks_on(lab, result):
    return ServedChecks(lab, *gates_of(result), lambda *_: Opinion())
