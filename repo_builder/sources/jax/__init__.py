"""A JAX function, or a Flax module."""

import functools
import sys
from collections.abc import Callable

from repo_builder.errors import UsageError
from repo_builder.interfaces import Parameters, Route, Source, When, none_passed
from repo_builder.runtime.frameworks import OnJax
from repo_builder.runtime.values import holds_tensors
from repo_builder.sources import function
from repo_builder.tables import later


def _open(given: object) -> OnJax | None:
    """A Linen module is bound, or comes with its variables."""
    linen = sys.modules.get("flax.linen")
    nnx = sys.modules.get("flax.nnx")
    if linen and isinstance(given, linen.Module):
        if given.scope is None:
            raise UsageError("the Flax module has no variables. Give module.bind(variables), or (module, variables).")
        given = given.unbind()
    if linen and isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], linen.Module):
        module, variables = given
        return OnJax(functools.partial(module.apply, variables))
    if nnx and isinstance(given, nnx.Module):
        given.eval()
        return OnJax(given)
    return None


def _parameters(model: OnJax) -> Parameters:
    """A partial of a Linen module's `apply` hides those of the module that it runs."""
    method = getattr(model.function, "func", None)
    module = getattr(method, "__self__", None)
    if getattr(method, "__name__", "") == "apply" and callable(module):
        return function.parameters(module.__call__)
    return function.parameters(model.function)


def _claim(model: Callable[..., object], call: Callable[[Callable[..., object]], object]) -> OnJax | None:
    """A plain function is JAX's if its result holds that framework's arrays."""
    if not sys.modules.get("jax"):
        return None
    result = call(model)
    if result is None:  # one that fails on NumPy's arrays may work on JAX's
        result = call(OnJax(model))
    if holds_tensors(result, "jax"):
        return OnJax(model)
    return None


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
