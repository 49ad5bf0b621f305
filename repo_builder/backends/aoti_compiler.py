"""Compile a saved `torch.export` program with AOTInductor. Arguments: PROGRAM PACKAGE DEVICE PRECISION INPUTS.

It runs in a process of its own, since CUDA cannot start in a fork and the compiler starts workers. That process gets
this file as text, so it imports nothing of ours.

A package trusts its inputs. On a wrong size it reads past a buffer, and on a wrong index it ends the process. So checks
are added here, each of which throws an error outside the kernels.
"""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch import Tensor
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.virtualized import V
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.fx import Node
from torch.utils._pytree import tree_map

_HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A call from the package into cuBLAS follows the server's own setting, which is TF32 off. Only a kernel that the
# compiler writes itself has the choice built in.
_OWN_PRODUCT_KERNELS = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
#: Operators that take a tensor, an axis and indices, and refuse a negative one.
_ALONG_AN_AXIS = ("index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_DIVISIONS = ("floor_divide", "remainder", "fmod", "div")


def compile_package(source: str, target: str, device: str, precision: str, inputs: str = "[]") -> None:
    """`inputs` is JSON: for each input, its name and the axes on which it may be empty."""
    program = move_to_device_pass(torch.export.load(source), device)
    program.example_inputs = tree_map(lambda tensor: tensor.to(device), program.example_inputs)
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    settings = dict(_OWN_PRODUCT_KERNELS) if precision == "tf32" else {}
    half_type = _HALF_TYPES.get(precision)
    if half_type:
        _prepare_for_autocast(program)
    _check_values(program)
    # The compiler traces the program again, and so records autocast's casts.
    autocast = torch.autocast(device, half_type, enabled=bool(half_type), cache_enabled=False)
    with torch.no_grad(), autocast, _checking_sizes(program, json.loads(inputs)):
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


@contextlib.contextmanager
def _checking_sizes(program: ExportedProgram, inputs: Sequence[tuple[str, list[int]]]) -> Iterator[None]:
    """Have the package start with checks in C++. In the graph, the compiler would take them for true."""
    declare: Any = CppWrapperCpu.write_wrapper_decl
    shapes = [node.meta["val"].shape for node in _user_inputs(program)]

    def declare_and_check(wrapper: Any) -> None:
        declare(wrapper)
        if V.graph.is_const_graph:
            return
        for (name, may_be_empty), shape, variable in zip(inputs, shapes, V.graph.graph_inputs, strict=False):
            for axis, size in enumerate(shape):
                if isinstance(size, int):  # Triton checks those
                    continue
                assumed = wrapper.codegen_sizevar(V.graph.graph_inputs[variable].get_size()[axis])
                for test, words in _size_checks(program, size, assumed, may_be_empty=axis in may_be_empty):
                    refusal = re.sub(r'[^ -~]|[\\"]', "?", f"refused: axis {axis} of {name} {words}")
                    throw = f'throw std::runtime_error("{refusal}");'
                    wrapper.prefix.writeline(f"    if ({variable}.sizes()[{axis}] {test}) {throw}")

    with mock.patch.object(CppWrapperCpu, "write_wrapper_decl", declare_and_check):
        yield


def _size_checks(
    program: ExportedProgram, size: torch.SymInt, assumed: str, *, may_be_empty: bool
) -> Iterator[tuple[str, str]]:
    """Each as the C++ that follows a wrong size, and its words. `assumed` is the size that the kernels go by."""
    if not may_be_empty:
        yield "== 0", "is empty"
    yield f"!= {assumed}", "does not match the other sizes"
    bounds = program.range_constraints.get(size.node.expr)
    if bounds and bounds.lower > 2:  # the exporter sets 0 and 1 aside, and the gate tries those
        yield f"< {bounds.lower}", f"must have size {bounds.lower} or more"
    if bounds and bounds.upper.is_Integer:
        yield f"> {bounds.upper}", f"must have size {bounds.upper} or less"


def _user_inputs(program: ExportedProgram) -> list[Node]:
    names = program.graph_signature.user_inputs
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


def _check_values(program: ExportedProgram) -> None:
    """Check each assertion, and each index and divisor that follows from the inputs' values."""
    from_values = set(_user_inputs(program))
    for node in list(program.graph.nodes):
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "").removesuffix("_")
        if name not in ("sym_size", "sym_numel") and from_values.intersection(node.all_input_nodes):
            from_values.add(node)
        if name == "_assert_async":
            node.target = _require
        elif node in from_values:
            with program.graph.inserting_before(node):
                _check_operands(node, name, from_values)
    program.graph_module.recompile()


def _check_operands(node: Node, name: str, from_values: set[Node]) -> None:
    def checked(check: Any, operand: Any, *more: object) -> Any:
        if not (isinstance(operand, Node) and operand in from_values and _holds_integers(operand)):
            return operand
        call = node.graph.call_function(check, (operand, *more))  # type: ignore[arg-type]
        call.meta["val"] = operand.meta["val"]
        return call

    args: Any = node.args
    if name == "embedding":
        node.update_arg(1, checked(_index, args[1], args[0], 0, False))
    elif name in _ALONG_AN_AXIS:
        node.update_arg(2, checked(_index, args[2], args[0], args[1], False))
    elif name in ("index", "index_put"):
        node.update_arg(1, [checked(_index, index, args[0], axis, True) for axis, index in _by_axis(args[1])])
    elif name == "one_hot" and len(args) > 1 and args[1] != -1:
        node.update_arg(0, checked(_within, args[0], 0, args[1]))
    elif name in _DIVISIONS and _holds_integers(node):
        node.update_arg(1, checked(_divisor, args[1]))


def _by_axis(indices: Sequence[Node | None]) -> Iterator[tuple[int, Node | None]]:
    """A mask stands for as many axes as it has."""
    axis = 0
    for index in indices:
        yield axis, index
        is_mask = index is not None and index.meta["val"].dtype == torch.bool
        axis += index.meta["val"].ndim if index is not None and is_mask else 1


def _holds_integers(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def _require(holds: Tensor, refusal: str = "refused: it fails a check of the model") -> None:
    torch.ops.aten._assert_scalar(holds.long().item() > 0, refusal)


def _index(indices: Tensor, table: Tensor, axis: int, counts_from_the_end: bool) -> Tensor:
    size = table.shape[axis]
    return _within(indices, -size if counts_from_the_end else 0, size)


def _within(indices: Tensor, start: int, stop: int) -> Tensor:
    """A kernel may run before the check, so it gets indices that do no harm."""
    are_right = (indices >= start) & (indices < stop)
    _require(are_right.all(), "refused: an index is out of range")
    return torch.where(are_right, indices, 0)


def _divisor(divisor: Tensor) -> Tensor:
    _require((divisor != 0).all(), "refused: it makes the model divide by 0")
    return torch.where(divisor != 0, divisor, 1)


if __name__ == "__main__":
    compile_package(*sys.argv[1:])
