"""Read a config.pbtxt, and spell tensors as one does."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from repo_builder.domain import TensorSpec
from repo_builder.domain.graph import REQUIRES_PARAMETER as REQUIRES_PARAMETER
from repo_builder.domain.graph import Fields
from repo_builder.runtime.structure import Array

FILE = "config.pbtxt"

OUR_PREFIX = "build_repo."  # of the parameters that only build-repo reads
LAYOUT_PARAMETER = "build_repo.layout"
PRECISION_PARAMETER = "build_repo.precision"
PARTS_PARAMETER = "build_repo.parts"
STATE_PARAMETER = "build_repo.state"
RELEASE_PARAMETER = "build_repo.release"


@dataclass(frozen=True)
class Tensor:
    """An input or output, as a config lists it."""

    name: str
    data_type: str
    dims: tuple[int, ...]
    per_row_scalar: bool
    optional: bool
    ragged: bool = False
    squeezed: bool = False  # its backend drops the axes of size 1

    @classmethod
    def of(cls, spec: TensorSpec, is_batched: bool) -> Tensor:
        """With batching, `dims` leaves out axis 0. It may not be empty, so one value per row is [1], reshaped to []."""
        dims = spec.shape[1:] if is_batched else spec.shape
        return cls(spec.name, data_type(spec.dtype), dims or (1,), per_row_scalar=not dims, optional=spec.optional)

    def as_fields(self) -> Fields:
        dims = [str(size) for size in self.dims]
        listed = {"name": self.name, "data_type": self.data_type, "dims": dims, "optional": self.optional}
        if self.per_row_scalar:
            return listed | {"reshape": {}}
        return listed


def data_type(dtype: str) -> str:
    return "TYPE_" + str(np_to_triton_dtype(np.dtype(dtype))).replace("BYTES", "STRING")


def raw_bytes(array: Array) -> bytes:
    """A tensor as Triton reads it: row-major, with each string after its length in four bytes."""
    if array.dtype == object and array.size:
        return bytes(serialize_byte_tensor(array).item())
    return array.tobytes()


def parse(text: str) -> ModelConfig:
    return text_format.Parse(text, ModelConfig())


def read(folder: Path) -> ModelConfig:
    return parse((folder / FILE).read_text(encoding="utf-8"))


def unparse(config: ModelConfig) -> str:
    return text_format.MessageToString(config, as_utf8=False)


def required_by(config: ModelConfig) -> dict[str, str]:
    """The models that it calls which have releases of their own, each with the id that it was checked with."""
    if REQUIRES_PARAMETER not in config.parameters:
        return {}
    return dict(json.loads(config.parameters[REQUIRES_PARAMETER].string_value))


def callees_of(config: ModelConfig) -> list[str]:
    """The models of its own release that its code calls."""
    if PARTS_PARAMETER not in config.parameters:
        return []
    parts = json.loads(config.parameters[PARTS_PARAMETER].string_value)
    return [name for name in parts if name not in required_by(config)]


def steps_of(config: ModelConfig) -> list[str]:
    """The models of its own release that it calls: as an ensemble, or from its code."""
    steps = [step.model_name for step in config.ensemble_scheduling.step]
    return [*(name for name in steps if name not in required_by(config)), *callees_of(config)]


def layout_of(config: ModelConfig) -> Mapping[str, Any] | None:
    """The call structure that a build stored in a config."""
    if LAYOUT_PARAMETER not in config.parameters:
        return None
    layout: Mapping[str, Any] = json.loads(config.parameters[LAYOUT_PARAMETER].string_value)
    return layout
