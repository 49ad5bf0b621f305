"""The arrays of a build's cases, on disk. Reading them unpickles nothing."""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder.domain import Case
from repo_builder.runtime.structure import Array, Arrays


@dataclass(frozen=True)
class CaseStore:
    folder: Path

    @classmethod
    def of(cls, build: Path, *, inner: bool = False) -> CaseStore:
        """In a build's folder: the cases from end to end, or those of the model inside a chain."""
        return cls(build / ("chain/cases" if inner else "cases"))

    def save(self, case: Case, inputs: Arrays, answer: Arrays) -> None:
        write_arrays(self.inputs_file(case), inputs)
        write_arrays(self.folder / f"{case.id}.answer.npz", answer)

    def inputs_file(self, case: Case) -> Path:
        return self.folder / f"{case.id}.inputs.npz"

    def inputs(self, case: Case) -> Arrays:
        return read_arrays(self.inputs_file(case))

    def answer(self, case: Case) -> Arrays:
        return read_arrays(self.folder / f"{case.id}.answer.npz")


def write_arrays(path: Path, arrays: Arrays) -> None:
    """Tensor names can be any text, so the arrays go by number, and their names in a JSON list beside them.

    An array of strings is stored as their lengths, with their joined bytes in `bytes_<number>`.
    """
    stored: dict[str, Any] = {"names": np.array(json.dumps(list(arrays)))}
    for number, array in enumerate(arrays.values()):
        if array.dtype == object:
            stored[f"bytes_{number}"] = np.frombuffer(b"".join(array.flat), dtype=np.uint8)
            array = np.array([len(item) for item in array.flat], dtype=np.int64).reshape(array.shape)
        stored[f"arr_{number}"] = array
    np.savez(path, **stored)


def read_arrays(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as file:
        return {name: _read_array(file, number) for number, name in enumerate(json.loads(file["names"].item()))}


def _read_array(file: Mapping[str, Array], number: int) -> Array:
    array = file[f"arr_{number}"]
    if f"bytes_{number}" not in file:
        return array
    joined = io.BytesIO(file[f"bytes_{number}"].tobytes())
    return np.array([joined.read(length) for length in array.flat], dtype=object).reshape(array.shape)
