"""scikit-learn estimators and pipelines, and XGBoost and LightGBM models: as objects, pickles or their own files."""

import inspect
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.interfaces import Parameters, Route, Source, When, none_passed
from repo_builder.options import ModelOptions
from repo_builder.runtime.estimator import Estimator
from repo_builder.sources import function
from repo_builder.system.extras import required
from repo_builder.tables import later
from repo_builder.worker.user_code import running

_PICKLES = (".joblib", ".pkl", ".pickle")
_BOOSTERS = (".json", ".ubj", ".bst", ".xgb", ".model", ".txt", ".lgb")
_WRAPPERS = {"classifier": "XGBClassifier", "regressor": "XGBRegressor", "ranker": "XGBRanker"}
_LIBRARIES = ("sklearn", "xgboost", "lightgbm", "joblib", "pandas", "scipy")


def _read(given: Path | str, options: ModelOptions) -> object:
    # TorchScript, under whatever name, is a ZIP file.
    if isinstance(given, str) or given.suffix.lower() not in SOURCE.suffixes or zipfile.is_zipfile(given):
        return None
    if given.is_dir():
        return None
    if given.suffix.lower() in _PICKLES:
        if not options.trust_code:
            raise UsageError(
                f"{given.name} is a pickle, and loading one runs code. If you trust it, pass --trust-code."
            )
        return _unpickled(given)
    with given.open("rb") as file:
        is_lightgbm = file.read(7).lstrip(b"\xef\xbb\xbf").startswith(b"tree")
    advice = "Give a file that its save_model() wrote. Samples go to --dataloader."
    with running(f"{given.name} is neither an XGBoost nor a LightGBM model", advice), required("sklearn", given.name):
        if is_lightgbm:
            import lightgbm

            return lightgbm.Booster(model_str=given.read_text(encoding="utf-8-sig"))
        return _xgboost_model(given)


def _xgboost_model(path: Path) -> object:
    """As the wrapper that saved it, if one did, since only that stops at the best iteration."""
    import xgboost

    content = bytearray(path.read_bytes() or b" ")
    booster = xgboost.Booster(model_file=content)
    saved_by = booster.attr("scikit_learn")
    if not saved_by:
        return booster
    kind = json.loads(saved_by).get("_estimator_type")  # a forest predicts as its boosted twin does
    if kind not in _WRAPPERS:
        raise UsageError(
            f"{path.name} was saved by an XGBoost estimator of the type {kind!r}, which is not known here. "
            "Load it in a Python file's get_model()."
        )
    model = getattr(xgboost, _WRAPPERS[kind])()
    model.load_model(content)
    return model


def _unpickled(path: Path) -> object:
    sys.path.append(str(path.parent))  # for the user's own classes
    advice = "Load it in a Python file's get_model(), beside the classes it names."
    with running(f"{path.name} cannot be loaded", advice):
        with required("sklearn", path.name):
            import joblib

        try:
            return joblib.load(path)
        except ModuleNotFoundError as error:
            if error.name not in _LIBRARIES:
                raise
            with required("sklearn", path.name):
                raise


def _is_estimator(given: object) -> bool:
    homes = {kind.__module__.partition(".")[0] for kind in type(given).__mro__}
    return not homes.isdisjoint(_LIBRARIES[:3]) and hasattr(given, "predict") and not callable(given)


def _open(given: object) -> object:
    """A bound `predict` or `predict_proba` is called as it is, and so keeps a function's tensors."""
    if inspect.ismethod(given) and given.__name__ in ("predict", "predict_proba") and _is_estimator(given.__self__):
        return given
    if _is_estimator(given):
        return given
    return None


def _parameters(model: Callable[..., object]) -> Parameters:
    if isinstance(model, Estimator):
        return Parameters(model.names, model.names, model.names)
    return function.parameters(model)


SOURCE = Source(
    name="estimator",
    noun="an estimator",
    open=_open,
    parameters=_parameters,
    exports={
        "onnx": (
            Route("", later(f"{__name__}.exports:exact")),
            Route("library", later(f"{__name__}.exports:by_library"), when=When(round=1, wanted=none_passed)),
        ),
        "trees": (Route("", later(f"{__name__}.exports:as_trees")),),
        "callable": (function.AS_IT_IS, function.from_its_file()),
    },
    suffixes=(*_PICKLES, *_BOOSTERS),
    read=_read,
    adapt=later(f"{__name__}.adapting:adapt"),
    probes=later(f"{__name__}.probes:probes"),
    text_lists=True,
)
