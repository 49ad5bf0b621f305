"""Wrap a torch model so that it takes and returns a flat tuple of tensors.

The wrapper is generated source, not a closure, because `torch.jit.script` compiles source.
"""

import keyword
import sys
import types
from collections.abc import Collection
from typing import Any

import torch

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import ConversionError, Job
from repo_builder.runtime.structure import Node, rebuild, tensors, unbind
from repo_builder.sources.torch import scriptable
from repo_builder.system import templating
from repo_builder.worker.user_code import recorded_calls

_RESERVED = {"self", "torch", "result", "build", "model", "Optional", "Tensor", "int", "float", "bool", "list"}
_RESERVED |= {"Dict", "List", "Tuple", "Union", "isinstance"}


def example_tensors(job: Job) -> tuple[Any, ...]:
    return tuple(torch.from_numpy(array) for array in job.example().values())


def flat_module(job: Job, *, script: bool = False, model: Any = None, layout: Node | None = None) -> Any:
    """The wrapper around the native model, or around another `model` with its own `layout`."""
    native = job.network.native
    model, layout = native.model if model is None else model, layout or native.layout
    if any(node["form"] == "numpy" for _, node in tensors(layout["call"])):
        raise ConversionError("the model takes NumPy arrays, so there is no torch graph to export")
    with recorded_calls() as calls:
        mutated = _mutated_inputs(job)
    # Tracers follow a number only as a tensor. A scripted model says for itself which it takes.
    as_numbers: Collection[str] = ()
    returned = None
    if script or isinstance(model, torch.jit.ScriptModule):
        with scriptable.restated(calls, job.scratch):  # a model that cannot fork has its other routes in this process
            scriptable.compile_dataclasses(reversed(native.classes.values()))
            model = torch.jit.script(model)
        returned = model.forward.schema.returns[0].type
        as_numbers = [a.name for a in model.forward.schema.arguments if "Tensor" not in str(a.type)]

    names = [spec.name for spec in job.signature.inputs]
    sent = [name for name in names if name not in job.signature.states]
    usable = all(n.isascii() and n.isidentifier() and not keyword.iskeyword(n) and n not in _RESERVED for n in sent)
    variables = {name: name if usable and name in sent else f"input_{index}" for index, name in enumerate(names)}
    built: list[Node] = []

    def expression(node: Node, numbers: bool) -> str:
        if node["type"] == "constant":
            return ascii(node["value"])
        if node["type"] == "tensor":
            value = variables[node["name"]] + (".reshape([])" if node["rank"] == 0 else "")
            value += f".movedim(0, {node['batch_axis']}).contiguous()" if "batch_axis" in node else ""
            value += ".to(torch.bfloat16)" if node.get("bfloat16") else ""
            if node["form"] in ("int", "float", "bool") and numbers:
                return f"{node['form']}({value})"
            return f"{value}.clone()" if node["name"] in mutated else value
        items = [expression(item, numbers) for item in node["items"]]
        if node["type"] == "dict" and "class" not in node:
            return "{" + ", ".join(f"{key!a}: {item}" for key, item in zip(node["keys"], items, strict=True)) + "}"
        if node["type"] == "list":
            return f"[{', '.join(items)}]"
        if "class" not in node:
            return f"({''.join(f'{item}, ' for item in items)})"
        built.append(node)
        return f"Class{len(built) - 1}({', '.join(items)})"

    call = dict(zip(layout["call"]["keys"], layout["call"]["items"], strict=True))
    arguments: dict[str, Any] = {key: expression(node, key in as_numbers) for key, node in call.items()}
    if (rest := layout["parameters"]["rest"]) in call:
        arguments[rest] = [expression(item, False) for item in call[rest]["items"]]
    args, kwargs = unbind(layout["parameters"], arguments)
    passed = [
        *args,
        *(f"{key}={value}" if _is_name(key) else f"**{{{key!a}: {value}}}" for key, value in kwargs.items()),
    ]

    results = {node["name"]: (path, node) for path, node in tensors(layout["result"])}
    source = templating.render(
        "flat_module.py.j2",
        variables=list(variables.values()),
        arguments=passed,
        rows=variables.get(layout.get("rows_from", "")),
        outputs=[
            _output(number, layout["result"], *results[spec.name], spec, returned if script else None)
            for number, spec in enumerate(job.signature.outputs)
        ],
    )
    print(source)  # into the log, since the exporters' messages quote its lines
    path = job.scratch / "flat_module.py"
    path.write_text(source, encoding="utf-8")
    module = sys.modules["flat_module"] = types.ModuleType("flat_module")
    module.__file__ = str(path)
    for number, node in enumerate(built):
        setattr(module, f"Class{number}", native.classes[node["class"]] if script else _maker(node, native.classes))
    exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    wrapper = module.Flat(model).eval()
    return torch.jit.script(wrapper) if script else wrapper


def _is_name(text: Any) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


def _maker(node: Node, classes: dict[str, type]) -> Any:
    def make(*values: Any) -> Any:
        return rebuild({**node, "items": [{"type": "constant", "value": value} for value in values]}, str, classes)

    return make


def _mutated_inputs(job: Job) -> set[str]:
    """The inputs that the model writes to. An artifact gets copies of those, as its inputs are not its own."""
    native, example = job.network.native, job.example()
    given = {}

    def leaf(node: Node) -> Any:
        given[node["name"]] = native.argument(node, example[node["name"]])
        return given[node["name"]]

    native.call_with(leaf, example)
    return {name for name, value in given.items() if isinstance(value, torch.Tensor) and value._version}


def _member_type(container: Any, index: int) -> Any:
    kind = container.kind() if container is not None else None
    if kind == "TupleType":
        return container.elements()[index]
    return container.containedTypes()[-1] if kind in ("DictType", "ListType") else None


def _script_kind(node: Node) -> str:
    kind = node.get("form") or node["type"].removeprefix("named")
    return f"{'tensor' if kind == 'torch' else kind}".title() + "Type"


def _output(
    number: int, result: Node, path: tuple[Any, ...], leaf: Node, spec: TensorSpec, scripted: Any
) -> dict[str, Any]:
    """How the template reaches one output, and what it must do to give it the signature's form.

    `scripted` is the result's TorchScript type. A dict of unlike values holds a union, which must be narrowed.
    """
    access, node, shape = "result", result, spec.shape
    narrowed: list[tuple[str, str, str]] = []  # a variable, its value and its type
    for key in path:
        index = node["keys"].index(key)
        access += f".{key}" if node["type"] == "dataclass" else f"[{key!a}]" if node["type"] == "dict" else f"[{index}]"
        node, scripted = node["items"][index], _member_type(scripted, index)
        if scripted is not None and scripted.kind() == "UnionType":
            scripted = next((t for t in scripted.containedTypes() if t.kind() == _script_kind(node)), None)
            if scripted is not None:
                variable = f"_part_{number}_{len(narrowed)}"
                narrowed.append((variable, access, scripted.annotation_str))
                access = variable
    return {
        "narrowed": narrowed,
        "access": access,
        "cast": None if leaf["form"] == "torch" else spec.dtype,
        "widened": leaf.get("bfloat16"),
        "batch_axis": leaf.get("batch_axis"),
        "scalar": leaf["rank"] == 0,
        # Counted from the end, so that they hold whether or not axis 0 was squeezed away.
        "tail": [(size, axis - len(shape)) for axis, size in enumerate(shape)][1:] if leaf.get("squeezed") else None,
    }
