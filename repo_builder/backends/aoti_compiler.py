"""Compile a saved `torch.export` program with AOTInductor. Arguments: PROGRAM PACKAGE DEVICE PRECISION.

It runs in a process of its own, since CUDA cannot start in a fork and the compiler starts workers. That process gets
this file as text, so it imports nothing of ours.
"""

import sys

import torch
import torch._inductor
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_map

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A call from the package into cuBLAS follows the server's own setting, which is TF32 off. Only a kernel that the
# compiler writes itself has the choice built in.
_OWN_PRODUCT_KERNELS = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}


def compile_package(source: str, target: str, device: str, precision: str) -> None:
    program = move_to_device_pass(torch.export.load(source), device)
    program.example_inputs = tree_map(lambda tensor: tensor.to(device), program.example_inputs)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    settings = dict(_OWN_PRODUCT_KERNELS) if precision == "tf32" else {}
    half_type = _HALF_TYPES.get(precision)
    if half_type:
        _prepare_for_autocast(program)
    # The compiler traces the program again, and so records autocast's casts.
    with torch.no_grad(), torch.autocast(device, half_type, enabled=bool(half_type), cache_enabled=False):
        torch._inductor.aoti_compile_and_package(program, package_path=target, inductor_configs=settings)


def _prepare_for_autocast(program: ExportedProgram) -> None:
    """Let the values inside it have other types than at its export, and cast its outputs back to theirs."""
    graph = program.graph
    for node in list(graph.nodes):
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            graph.erase_node(node)
    (output,) = graph.find_nodes(op="output")
    casts = []
    for value, spec in zip(output.args[0], program.graph_signature.output_specs, strict=True):
        with graph.inserting_before(output):
            cast = graph.call_function(torch.ops.aten.to.dtype, (value, value.meta["val"].dtype))
        cast.meta.update(value.meta)
        spec.arg = type(spec.arg)(cast.name)
        casts.append(cast)
    output.args = (tuple(casts),)
    program.graph_module.recompile()


if __name__ == "__main__":
    compile_package(*sys.argv[1:])
