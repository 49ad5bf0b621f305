"""Tree ensembles: what is promoted, beside the same estimator in an unbatched Python-backend model."""

import contextlib
from functools import partial
from statistics import geometric_mean

from benchmarks.bench import Bench
from benchmarks.rounds import Ratio, interleaved
from benchmarks.running import build, once, show
from benchmarks.serving import EAGER


def trees(folder, arguments):
    import joblib
    import numpy as np
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier
    from xgboost import XGBClassifier

    rows, classes = make_classification(5200, 30, n_informative=12, random_state=0)
    models = {
        "random forest": RandomForestClassifier(100, max_depth=12, random_state=0),
        "XGBoost": XGBClassifier(n_estimators=300, max_depth=6, n_jobs=1),
    }

    def column(home, model):
        joblib.dump(model.fit(rows[200:], classes[200:]), home / "m.joblib")
        np.save(home / "rows.npy", rows[:200])
        flags = ["--dataloader", home / "rows.npy", "--trust-code"]
        result, seconds, _ = build(home / "build", home / "m.joblib", *flags)
        with contextlib.ExitStack() as stack:
            bench = Bench(stack, home, result)
            timers = {"promoted": bench.analyse, "eager": partial(bench.analyse, bench.candidate("python"), EAGER)}
            rates = interleaved(timers, arguments.rounds)
        return {
            "promoted": f"{result.promoted}; {result.winner.trial.config}",
            "samples/s": f"{geometric_mean(rates['promoted']):.0f}",
            "over eager": Ratio.of(rates["promoted"], rates["eager"]),
            "cold build": f"{seconds:.0f} s",
        }

    homes = {name: folder / name.replace(" ", "-") for name in models}
    show({name: once(home / "cells.pickle", partial(column, home, models[name])) for name, home in homes.items()})
