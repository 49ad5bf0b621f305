"""Say what a model does with NaN in an input. Runtimes differ on that too often for it to fail one by default."""

from collections.abc import Callable

import numpy as np

from repo_builder.accuracy.compare import compare
from repo_builder.accuracy.gate import Gate
from repo_builder.errors import RepoBuilderError
from repo_builder.runtime.structure import Arrays


def note_on(gate: Gate, run: Callable[[Arrays], Arrays]) -> str | None:
    """Where it gives an ordinary-looking answer that the native model does not. An error or a NaN would be noticed."""
    for case in gate.reference.nan_cases:
        try:
            answer = run(gate.store.inputs(case))
        except RepoBuilderError:
            return None
        for name, want in gate.store.answer(case).items():
            got = answer.get(name, want)
            if name in gate.reference.random_outputs or got.shape != want.shape:
                continue
            if want.dtype.kind == "f":
                judged = np.isfinite(got)
                if gate.lossy:  # a lower precision differs anyway, so only a NaN that it hides counts
                    judged &= ~np.isfinite(want)
                got = np.where(judged, got, want)
            elif gate.lossy:
                continue
            allowance = gate.tolerance.allowance(name, want, np.inf, probe=True)
            if fault := compare(name, got, want, allowance).fault:
                return (
                    f'turns NaN in an input into an ordinary-looking answer: for "{case.title}", {fault}. '
                    "If requests may hold NaN, --check-nan fails such a candidate."
                )
    return None
