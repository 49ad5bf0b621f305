"""A project of five models of mixed sources: an unchanged rebuild, beside the time to load them."""

import shutil
import subprocess
import sys
import time
from functools import partial

from benchmarks.running import EXAMPLES, once, show
from benchmarks.serving import load_seconds
from repo_builder.options import project
from repo_builder.workspace import Workspace

PROJECT = """
[defaults]
time_budget = 5
[models]
ranker.model = "ranker.py"
graph.model = "graph.onnx"
forest = { model = "forest.joblib", dataloader = "rows.npy", trust_code = true }
minilm = { model = "hf:sentence-transformers/all-MiniLM-L6-v2", dataloader = "texts.txt" }
legacy.model = "old/legacy"
"""


def _write(folder):
    import joblib
    import numpy as np
    import torch
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    sys.path.append(str(EXAMPLES))
    from sentences import SENTENCES

    subprocess.run([sys.executable, "-m", "repo_builder", "init"], cwd=folder, check=True, capture_output=True)
    (folder / "build-repo.toml").write_text(PROJECT)
    (folder / "texts.txt").write_text("\n".join(SENTENCES))
    rows, classes = make_classification(200, 10, random_state=0)
    joblib.dump(RandomForestClassifier(20, random_state=0).fit(rows, classes), folder / "forest.joblib")
    np.save(folder / "rows.npy", rows[:32])
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {name: {0: "rows"} for name in "xy"}}
    torch.onnx.export(torch.nn.Linear(8, 4), (torch.ones(2, 8),), folder / "graph.onnx", dynamo=False, **names)
    (folder / "old/legacy/1").mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / "graph.onnx", folder / "old/legacy/1/model.onnx")


def _build_seconds(folder):
    started = time.monotonic()
    with (folder / "log.txt").open("ab") as log:
        subprocess.run([sys.executable, "-m", "repo_builder", "build"], cwd=folder, check=True, stdout=log, stderr=log)
    return time.monotonic() - started


def _measure(folder):
    _write(folder)
    cold = _build_seconds(folder)
    again = _build_seconds(folder)
    loading = sum(
        load_seconds(entry.model, Workspace(folder / "model_repository", name).last_build().options)
        for name, entry in project.load(folder / project.FILE).models.items()
        if name != "legacy"  # only a server can load an adopted folder
    )
    return {"cold build": f"{cold:.0f} s", "unchanged rebuild": f"{again:.1f} s", "loading": f"{loading:.1f} s"}


def rebuild(folder, _):
    show({"five models": once(folder / "cells.pickle", partial(_measure, folder))})
