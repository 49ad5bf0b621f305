"""Horner's rule, as a generated model for Triton's Python backend."""

from repo_builder.domain import Settings
from repo_builder.interfaces import Backend, Making, Packaging

_MODEL = """
import functools, json
import numpy as np, triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.output = json.loads(args["model_config"])["output"][0]["name"]

    def execute(self, requests):
        inputs = [np.from_dlpack(request.inputs()[0]) for request in requests]
        answers = [functools.reduce(lambda y, c: y * x + np.float32(c), {}, 0 * x) for x in inputs]
        return [pb.InferenceResponse([pb.Tensor.from_dlpack(self.output, y)]) for y in answers]
"""

BACKEND = Backend(
    name="horner",
    triton_name="python",
    takes="coefficients",
    served_as=lambda model: model.as_one_model(Settings({"rule": f"horner in {model.precision}"})),
    making=Making(
        write_files=lambda job, coefficients: (job.folder / "model.py").write_text(_MODEL.format(coefficients))
    ),
    packaging=Packaging(runs_code=True),
)
