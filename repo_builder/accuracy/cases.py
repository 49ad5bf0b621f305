"""The arrays of a build's cases, on disk. Reading them unpickles nothing."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from repo_builder.domain import Case
from repo_builder.runtime.structure import Arrays


@dataclass(frozen=True)
class CaseStore:
    folder: Path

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
    """Tensor names can be any text, so the arrays go by number, and their names in a JSON list beside them."""
    np.savez(path, *arrays.values(), names=np.array(json.dumps(list(arrays))))


def read_arrays(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as file:
        return {name: file[f"arr_{number}"] for number, name in enumerate(json.loads(file["names"].item()))}
