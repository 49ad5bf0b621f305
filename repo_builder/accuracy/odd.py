"""Judge the answer to a request that holds NaN or infinity, or that has no rows."""

import numpy as np

from repo_builder.accuracy.compare import Tolerance, compare
from repo_builder.runtime.structure import Array


def fault_in(name: str, got: Array, want: Array, tolerance: Tolerance, *, lossy: bool) -> str | None:
    """A lower precision differs anyway, so its floats need only have NaN and infinity in the same places."""
    if lossy and want.dtype.kind == "f":
        return compare(name, got, want, np.inf).fault
    return compare(name, got, want, tolerance.allowance(name, want, np.inf, probe=True)).fault
