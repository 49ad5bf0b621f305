"""Whether the embedded server picks what NVIDIA's own backends do, and what its pick costs on those."""

import contextlib
import sys
from functools import partial

from benchmarks import serving
from benchmarks.bench import Bench
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import EXAMPLES, build, once, show

_CASES = EXAMPLES.with_name("tests") / "cases"
SMALL = {
    "early_exit": [EXAMPLES / "early_exit.py"],
    **{name: [_CASES / f"{name}.py"] for name in ("ordinary_classifier", "masked_attention", "transformer_length")},
}


def _model(home, model, flags, arguments):
    embedded = build(home / "embedded", model, *flags, "--server", "embedded")[0]
    native = build(home / "native", model, *flags, "--triton-dir", arguments.triton_dir)[0]
    theirs = next(candidate for candidate in native.candidates if candidate.name == embedded.promoted)
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, home / "native", native)
        timers = {"embedded": partial(bench.analyse, theirs, embedded.winner.trial.config), "native": bench.analyse}
        rates = interleaved(timers, arguments.rounds)
    return {
        **{f"{side.server} picks": f"{side.promoted}; {side.winner.trial.config}" for side in (embedded, native)},
        "same backend": embedded.winner.backend == native.winner.backend,
        "same candidate": embedded.promoted == native.promoted,
        "the embedded pick over the other": Ratio.of(rates["embedded"], rates["native"]),
    }


def winners(folder, arguments):
    if not arguments.triton_dir:
        print("`native` needs --triton-dir, and is left out.", file=sys.stderr)
        return
    columns = {}
    row = "the embedded pick over the other"
    for name, (model, *flags) in (SMALL | {"minilm-mixed": serving.MODELS["minilm-mixed"]}).items():
        columns[name] = once(folder / f"{name}.pickle", partial(_model, folder / name, model, flags, arguments))
        show({name: columns[name]}, sys.stderr)
    show({**columns, "geometric mean": {row: Ratio.mean([cells[row] for cells in columns.values()])}})
