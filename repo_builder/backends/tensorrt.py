"""TensorRT plans, for Triton's `tensorrt` backend. Builds run on the CPU, so it is only ever listed as skipped."""

from __future__ import annotations

from repo_builder.backends.backend import Backend, as_signed

BACKEND = Backend(
    name="tensorrt",
    triton_name="tensorrt",
    routes=(),
    describe=as_signed,
    dtypes=frozenset(["bool", "float16", "float32", "int8", "int32", "int64", "uint8"]),
    devices=("gpu",),
    suffixes=(".plan", ".engine", ".trt"),
)
