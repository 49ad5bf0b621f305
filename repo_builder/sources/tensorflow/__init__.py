"""A Keras model, a SavedModel or a TensorFlow function. Triton's TensorFlow backend is gone, so it becomes ONNX."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from repo_builder.interfaces import Route, Source, When, none_passed
from repo_builder.options import ModelOptions
from repo_builder.runtime.values import holds_tensors
from repo_builder.system.extras import required
from repo_builder.tables import later
from repo_builder.worker.user_code import running

_KERAS = (".keras", ".h5", ".hdf5")


def _read(given: Path | str, options: ModelOptions) -> object:
    if isinstance(given, str):
        return None
    if given.name == "saved_model.pb":
        given = given.parent
    if not ((given / "saved_model.pb").is_file() or given.suffix.lower() in _KERAS):
        return None
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    with required("tensorflow", given.name):
        import tensorflow  # noqa: F401
    advice = "Load it in a Python file's get_model(), with any layers of your own. A Lambda layer needs --trust-code."
    with running(f"{given.name} cannot be loaded", advice):
        return later(f"{__name__}.models:load")(given, options.trust_code)


def _open(given: object) -> object:
    if not sys.modules.get("tensorflow"):
        return None
    return later(f"{__name__}.models:wrapped")(given)


def _claim(function: Callable[..., object], call: Callable[[Callable[..., object]], object]) -> object:
    """A plain function is TensorFlow's if its result holds that framework's tensors."""
    if sys.modules.get("tensorflow") and holds_tensors(call(function), "tensorflow"):
        return later(f"{__name__}.models:of_function")(function)
    return None


SOURCE = Source(
    name="tensorflow",
    noun="a TensorFlow model",
    open=_open,
    parameters=lambda model: model.parameters,
    exports={
        "onnx": (Route("", later(f"{__name__}.exports:to_onnx")),),
        "callable": (
            Route("", later(f"{__name__}.exports:saved")),
            Route("pickled", later(f"{__name__}.exports:pickled"), when=When(round=1, wanted=none_passed)),
        ),
    },
    suffixes=(*_KERAS, ".pb"),
    read=_read,
    adapt=later(f"{__name__}.models:adapt"),
    claim=_claim,
    identity=later(f"{__name__}.exports:identity"),
    forks=False,
    checks_operands=True,
    weights=later(f"{__name__}.models:weights"),
    text_lists=True,
)
