"""Hand-written models that are adopted with no samples."""

import numpy as np
import pytest
from hand_written import adopt
from helpers import UNTIMED, serve, write

import repo_builder

MIXED = """
backend: "python"
max_batch_size: 4
input { name: "x" data_type: TYPE_BF16 dims: 3 optional: true }
input { name: "number" data_type: TYPE_STRING dims: 1 optional: true }
output { name: "y" data_type: TYPE_BF16 dims: 3 }
"""
DOUBLES_EITHER = """
import torch
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", 2 * self.given(request))]) for request in requests]

    def given(self, request):
        (tensor,) = request.inputs()
        if tensor.name() == "x":
            return torch.from_dlpack(tensor.to_dlpack())
        return torch.tensor([[int(text)] * 3 for (text,) in tensor.as_numpy()], dtype=torch.bfloat16)
"""


@pytest.mark.builds
def test_bf16_and_numbers_as_strings_of_which_a_request_has_either():
    write("old/m/config.pbtxt", MIXED)
    write("old/m/1/model.py", DOUBLES_EITHER)
    _, promoted = adopt("m", "--only=original-fp32", *UNTIMED)
    assert all(tensor.optional for tensor in promoted.input)
    x = np.array([[1, 2.5, -3]], np.float32)
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as model:
        np.testing.assert_array_equal(model(x=x)["y"], 2 * x)
        assert server.client.model("m")({"number": np.array([[b"7"]], object)})["y"].tolist() == [[14] * 3]
