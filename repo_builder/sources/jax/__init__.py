"""A JAX function, or a Flax module."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.interfaces import Parameters, Route, Source, When, none_passed
from repo_builder.runtime.frameworks import OnJax
from repo_builder.runtime.values import holds_tensors
from repo_builder.sources import function
from repo_builder.tables import later


def _open(given: Any) -> OnJax | None:
    """A Linen module is bound, or comes with its variables."""
    linen, nnx = sys.modules.get("flax.linen"), sys.modules.get("flax.nnx")
    if linen and isinstance(given, linen.Module):
        if given.scope is None:
            raise UsageError("the Flax module has no variables. Give module.bind(variables), or (module, variables).")
        given = given.unbind()
    if linen and isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], linen.Module):
        return OnJax(functools.partial(given[0].apply, given[1]))
    if nnx and isinstance(given, nnx.Module):
        given.eval()
        return OnJax(given)
    return None


def _parameters(model: OnJax) -> Parameters:
    """`apply` hides those of the module that it runs."""
    inner = getattr(model.function, "func", None)
    owner = getattr(inner, "__self__", None) if getattr(inner, "__name__", "") == "apply" else None
    return function.parameters(owner.__call__ if callable(owner) else model.function)


def _claim(model: Any, call: Callable[[Any], Any]) -> OnJax | None:
    """One that fails on NumPy's arrays may work on JAX's."""
    if not sys.modules.get("jax"):
        return None
    result = call(model)
    return OnJax(model) if holds_tensors(call(OnJax(model)) if result is None else result, "jax") else None


SOURCE = Source(
    name="jax",
    noun="a JAX model",
    open=_open,
    parameters=_parameters,
    exports={
        "onnx": (Route("", later(f"{__name__}.to_onnx:export")),),
        "callable": (
            Route("", later(f"{__name__}.to_onnx:compiled")),
            Route("eager", function.AS_IT_IS.make, when=When(round=1, wanted=none_passed)),
        ),
    },
    claim=_claim,
    identity=later(f"{__name__}.to_onnx:identity"),
    forks=False,
)
