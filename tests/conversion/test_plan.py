"""Which routes a build tries."""

import pytest

from repo_builder.conversion import plan
from repo_builder.domain import ServerInfo
from repo_builder.options import make_options

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", ("fp32", "fp16", "int8")), ("9.0", ("fp32", "fp16", "bf16", "int8", "fp8"))]
)
def test_a_gpu_gets_the_precisions_that_it_has(capability, expected):
    server = ServerInfo("container", "2.72.0", 8, "gpu", compute_capability=capability)
    assert plan.precisions(make_options({"name": "m", "min_top1": 0.9}), server) == expected
