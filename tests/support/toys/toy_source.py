"""A text file with a polynomial's coefficients, the highest power first."""

from pathlib import Path

import numpy as np

from repo_builder.interfaces import Exported, Route, Source
from repo_builder.sources import function


class Polynomial:
    def __init__(self, path):
        self.coefficients = [float(word) for word in path.read_text().split()]

    def __call__(self, x):
        return np.polyval(np.float32(self.coefficients), x)


def _coefficients(job):
    return job.network.loaded_model.model.coefficients


SOURCE = Source(
    name="polynomial",
    noun="a polynomial",
    open=lambda given: Polynomial(given) if isinstance(given, Path) and given.suffix == ".poly" else None,
    parameters=function.parameters,
    exports={
        "coefficients": (
            Route("", lambda job: Exported(_coefficients(job))),
            Route("backwards", lambda job: Exported(_coefficients(job)[::-1])),  # wrong, for the gate to catch
        )
    },
)
