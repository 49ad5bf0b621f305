"""An ONNX file, as the model or as a --candidate."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from repo_builder import interfaces, profilers
from repo_builder.domain.measurements import Spent
from repo_builder.interfaces import ConversionError, Exported, Job, Network, Parameters, Route, Source, Weights
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.onnx_session import NO_OPTIMISATION, onnx_files
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.function import AS_IT_IS
from repo_builder.worker.user_code import running


def _open(given: Any) -> OnnxFunction | None:
    if isinstance(given, Path) and given.suffix.lower() == ".onnx":
        with running(f"ONNX Runtime cannot load {given.name}", "Export it again."):
            given = OnnxFunction(given)
            _ = given.session
    return given if isinstance(given, OnnxFunction) else None


def _parameters(model: OnnxFunction) -> Parameters:
    names = [tensor.name for tensor in model.session.get_inputs()]
    return Parameters(names, names, names)


def _export(job: Job, *, optimise: bool = True) -> Exported:
    """Put the graph's tensors in the signature's order: by name if they share the names, and otherwise as they are."""
    import onnx_ir as ir

    model, signature = ir.load(job.file or job.network.subject.model.path), job.signature
    sides = ("inputs", model.graph.inputs, signature.inputs), ("outputs", model.graph.outputs, signature.outputs)
    for side, values, specs in sides:
        listed = {value.name: value for value in values if side == "outputs" or not value.is_initializer()}
        named = all(spec.name in listed for spec in specs)
        if len(listed) != len(specs) and (side == "inputs" or not named):
            raise ConversionError(f"the file has {side} {list(listed)}, and the model {[spec.name for spec in specs]}")
        values.clear()
        values.extend([listed[spec.name] for spec in specs] if named else listed.values())
    return Exported(model, optimise=optimise)


def _profile(network: Network, inputs: Arrays, trace: Path) -> Spent:
    """get_model() may have renamed the graph's inputs, and its scalars have no axis."""
    model = network.subject.model
    names = _parameters(model).names
    bind = replace(network.native, model=lambda *args, **kwargs: {**dict(zip(names, args, strict=False)), **kwargs})
    given = {name: np.asarray(value) for name, value in bind.call(inputs).items()}
    return profilers.with_onnxruntime(model.path, given, trace, level=NO_OPTIMISATION)


_UNOPTIMISED = Route("unoptimised", partial(_export, optimise=False), round=1, wanted=interfaces.default_is_wrong)
SOURCE = Source(
    name="onnx",
    noun="an ONNX file",
    open=_open,
    parameters=_parameters,
    exports={"onnx": (Route("", _export), _UNOPTIMISED), "callable": (AS_IT_IS,)},
    weights=lambda model: Weights(sum(file.stat().st_size for file in onnx_files(model.path).values())),
    from_file={"onnx": _export},
    profile=_profile,
)
