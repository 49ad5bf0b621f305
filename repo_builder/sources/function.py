"""Any callable on NumPy arrays. The other sources share its "callable" form."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path

from repo_builder.interfaces import (
    ConversionError,
    Exported,
    Job,
    Parameters,
    Recipe,
    Route,
    Source,
    When,
    none_passed,
)

AS_IT_IS = Route("", lambda job: Exported(job.network.native))


def _split(label: str, precision: str = "fp32", *, served: bool = False) -> Route:
    """With its parts in the host's own process, or `served` as models of their own."""
    if precision == "fp32":
        candidate = ""  # of each part: its fastest
        when = When(round=2, devices=("cpu",))
    else:
        candidate = f"onnx-{label}-{precision}"
        when = When(round=3, devices=("cpu",), rests_on="split-fp32")
    exported = Exported(candidate, facts={"served": served})
    return Route(label, lambda _: exported, precision, when=when)


SPLITS = _split(""), _split("bls", served=True), _split("dynamic", "int8"), _split("static", "int8")


def from_its_file(save_weights: Callable[[Job], Path | None] = lambda _: None) -> Route:
    """For a model that cannot be pickled, or a server on another Python: call get_model() there."""

    def make(job: Job) -> Exported:
        code = job.network.loaded_model.code
        if code.module is None:
            raise ConversionError("a model in memory has no file to load it from")
        return Exported(Recipe(code.module, code.arguments, save_weights(job)))

    return Route("source", make, when=When(round=1, wanted=none_passed))


def parameters(function: Callable[..., object]) -> Parameters:
    """One with no signature, such as a built-in, is taken to accept anything."""
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return Parameters([], [], [], "args", any_keyword=True)
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Parameters(
        positional=[p.name for p in named if p.kind is not p.KEYWORD_ONLY],
        names=[p.name for p in named],
        required=[p.name for p in named if p.default is p.empty],
        rest=next((p.name for p in declared if p.kind is p.VAR_POSITIONAL), None),
        any_keyword=any(p.kind is p.VAR_KEYWORD for p in declared),
        unnamed=sum(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in named),
        defaults={p.name: p.default for p in named if is_plain(p.default)},
    )


def is_plain(value: object) -> bool:
    """Whether a default is one that JSON can hold."""
    return type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))


def _open(given: object) -> object:
    if callable(given) and not isinstance(given, type):
        return given
    return None


SOURCE = Source(
    name="function",
    noun="a function on NumPy arrays",
    open=_open,
    parameters=parameters,
    exports={"callable": (AS_IT_IS, from_its_file()), "parts": SPLITS},
    text_lists=True,
)
