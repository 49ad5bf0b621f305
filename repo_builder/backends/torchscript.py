"""TorchScript, for Triton's `pytorch` backend."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder.accuracy.rules import Rule, SameSize, Sizes
from repo_builder.domain import Artifact, Settings
from repo_builder.interfaces import (
    Backend,
    CandidateFiles,
    Exported,
    InProcess,
    Job,
    Limits,
    Making,
    NotApplicable,
    OnServer,
    Packaging,
    Route,
    Runner,
    Start,
    When,
)
from repo_builder.options import LEAST_CAPABILITY
from repo_builder.runtime.structure import DTYPES, Arrays
from repo_builder.runtime.torchscript_binding import positions
from repo_builder.tables import later

if TYPE_CHECKING:
    import torch
    from tritonclient.grpc.model_config_pb2 import ModelConfig

FILE = "model.pt"
_TRACE = "torchscript-trace-fp32"
_TRACED_CONVOLUTION = "aten::_convolution"  # its last argument says whether it may use TF32
_CUDNN_OPERATOR = re.compile(r"aten::(conv(_transpose)?\dd|convolution|lstm|gru|rnn_tanh|rnn_relu)")


def _frozen_base(job: Job) -> torch.jit.ScriptModule:
    """With its weights as constants, so that batch norms and the like are folded away."""
    import torch

    assert job.base
    base = torch.jit.load(job.base.folder / FILE, map_location="cpu")
    frozen: torch.jit.ScriptModule = torch.jit.freeze(base.eval())
    return frozen


def _frozen(job: Job) -> Exported:
    _frozen_base(job).save(job.folder / FILE)
    return Exported()


def _in_tf32(job: Job) -> Exported:
    """NVIDIA's backend has no setting for TF32, and libtorch's default keeps matrix products in fp32."""
    module = _frozen_base(job)
    convolutions = [node for node in _nodes(module.graph) if node.kind() == _TRACED_CONVOLUTION]
    if not convolutions:
        raise NotApplicable("Triton's pytorch backend can use TF32 only in convolutions, and it has none")
    allowed = module.graph.insertConstant(True)  # type: ignore[attr-defined]
    allowed.node().moveBefore(next(iter(module.graph.nodes())))
    for node in convolutions:
        node.replaceInput(node.inputsSize() - 1, allowed)
    module.save(job.folder / FILE)
    return Exported(notes=("Only its convolutions run in TF32.",))


def _confine(artifact: Artifact, rules: Sequence[Rule]) -> None:
    import torch

    arguments = dict(zip((spec.name for spec in artifact.inputs), artifact.facts["arguments"], strict=True))
    listed = ", ".join(arguments.values())
    lines = [f"def forward(self, {listed}):"]
    for rule in rules:
        message = re.sub(r"[^ -~]|[\\'\"]", "?", rule.refusal)  # TorchScript's strings are ASCII
        lines += [f"    if {_is_broken(rule, arguments)}:", f"        raise ValueError('{message}')"]
    holder = torch.nn.Module()
    holder.inner = torch.jit.load(artifact.folder / FILE, map_location="cpu")
    outer = torch.jit.script(holder)
    outer.define("\n".join([*lines, f"    return self.inner({listed})", ""]))
    (artifact.folder / FILE).unlink()  # it may be a link to the cache's copy
    outer.eval().save(artifact.folder / FILE)


def _is_broken(rule: Rule, arguments: Mapping[str, str]) -> str:
    """As TorchScript's source. `arguments` has the variable for each input."""
    if isinstance(rule, SameSize):
        return " != ".join(f"{arguments[name]}.size({axis})" for name, axis in (rule.first, rule.second))
    tensor = arguments[rule.name]
    if isinstance(rule, Sizes):
        return f"{tensor}.size({rule.axis}) < {rule.low} or {tensor}.size({rule.axis}) > {rule.high}"
    if not rule.refuses_infinity:
        return f"bool({tensor}.isnan().any())"
    if not rule.refuses_nan:
        return f"bool({tensor}.isinf().any())"
    return f"bool(({tensor} - {tensor}).isnan().any())"


def _describe(job: Job) -> Artifact:
    import torch

    module = torch.jit.load(job.folder / FILE, map_location="cpu")
    with torch.no_grad():
        result = module(*map(torch.from_numpy, job.example().values()))
    facts = {
        "arguments": [argument.name for argument in module.forward.schema.arguments[1:]],
        "ranks": [tensor.dim() for tensor in result],
        "training": bool(getattr(module, "training", False)),
        "tf32": any(map(_allows_tf32, _nodes(module.inlined_graph))),
    }
    returned = zip(job.signature.outputs, result, strict=True)
    outputs = tuple(replace(spec, dtype=str(tensor.dtype).removeprefix("torch.")) for spec, tensor in returned)
    return Artifact(job.folder, job.signature.inputs, outputs, facts)


def _nodes(block: torch.Graph | torch.Block) -> Iterator[torch.Node]:
    for node in block.nodes():
        yield node
        for nested in node.blocks():
            yield from _nodes(nested)


def _allows_tf32(node: torch.Node) -> bool:
    """libtorch lets cuDNN use it, and NVIDIA's backend has no setting for that. Only a trace can say no."""
    if node.kind() == _TRACED_CONVOLUTION:
        allowed: object = list(node.inputs())[-1].toIValue()
        return allowed is not False
    return bool(_CUDNN_OPERATOR.fullmatch(node.kind()))


def tf32_caveat(artifact: Artifact) -> str | None:
    if artifact.device == "gpu" and artifact.facts.get("tf32"):
        return "From compute capability 8, its convolutions and recurrent layers run in TF32, which keeps 10 bits."
    return None


def _load(artifact: Artifact, threads: int) -> tuple[Runner, str]:
    import torch

    torch.set_num_threads(threads)
    on_gpu = artifact.device == "gpu" and torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    module = torch.jit.load(artifact.folder / FILE, map_location=device)

    def run(inputs: Arrays) -> Arrays:
        with torch.inference_mode(), torch.jit.optimized_execution(artifact.optimise):  # type: ignore[attr-defined]
            result = module(*[torch.tensor(inputs[spec.name], device=device) for spec in artifact.inputs])
        return {spec.name: tensor.detach().cpu().numpy() for spec, tensor in zip(artifact.outputs, result, strict=True)}

    return run, artifact.device if on_gpu else "cpu"


def _faults(config: ModelConfig, artifact: Artifact) -> Iterator[str]:
    """The backend has no names to go by, so tensors that bind in the wrong order raise no error there."""
    for side, listed, specs, arguments in (
        ("inputs", config.input, artifact.inputs, artifact.facts["arguments"]),
        ("outputs", config.output, artifact.outputs, ()),
    ):
        names = [tensor.name for tensor in listed]
        bound_to = dict(zip(names, positions(names, arguments), strict=True))
        if bound_to != {spec.name: position for position, spec in enumerate(specs)}:
            yield f"the PyTorch backend would bind the {side} {names} in the wrong order; rename them in get_model()"
    if 0 in artifact.facts["ranks"]:
        yield "the PyTorch backend cannot return a tensor of rank 0"
    if artifact.facts["training"]:
        yield "the file is in training mode, and the PyTorch backend never calls eval()"
    if "INTER_OP_THREAD_COUNT" in config.parameters:
        yield "INTER_OP_THREAD_COUNT makes libtorch throw when the model is loaded a second time"


def _precision_of(file: Path) -> str:
    """By the kinds of storage that its pickles name. They are not loaded."""
    with zipfile.ZipFile(file) as archive:
        pickles = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    kinds = {b"Int8Storage": "int8", b"BFloat16Storage": "bf16", b"HalfStorage": "fp16"}
    return next((precision for kind, precision in kinds.items() if kind in pickles), "fp32")


_FROM_A_FILE = Start(starts_from="torchscript")
_DERIVED = (
    Route("frozen", _frozen, start=_FROM_A_FILE, when=When(round=2)),
    Route(
        "",
        _in_tf32,
        "tf32",
        start=replace(_FROM_A_FILE, prefers=_TRACE),
        when=When(round=2, rests_on=_TRACE, devices=("gpu",), least_capability=LEAST_CAPABILITY["tf32"]),
    ),
)

BACKEND = Backend(
    name="torchscript",
    triton_name="pytorch",
    takes="torchscript",
    served_as=lambda model: model.as_one_model(Settings({"INTRA_OP_THREAD_COUNT": str(model.serving.threads)})),
    making=Making(
        write_files=lambda job, module: module.save(job.folder / FILE),
        derived=_DERIVED,
        describe=_describe,
        confine=_confine,
        guard=later("repo_builder.backends.guards.of_torchscript:guard"),
    ),
    on_server=OnServer(faults=_faults, caveat=tf32_caveat, shares_threads=True),
    in_process=InProcess(
        load=_load,
        stages=lambda _: {"exported": False},  # a fault that only optimising shows is put down to the server
        first_calls=2,  # it profiles the first, and compiles during the second
    ),
    limits=Limits(
        state_keeper=None,  # NVIDIA's backend has state only where every tensor is named like x__0
        dtypes=DTYPES - {"uint16", "uint32", "uint64"},
    ),
    candidate_files=CandidateFiles(suffixes=(".pt", ".pth", ".ts", ".torchscript"), precision_of=_precision_of),
    packaging=Packaging(data_files=r"model\.pt|guard/model\.onnx"),
)
