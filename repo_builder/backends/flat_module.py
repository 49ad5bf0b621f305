"""Wrap a torch model so that it takes and returns a flat tuple of tensors.

The wrapper is generated source, not a closure, because `torch.jit.script` compiles source.
"""

from __future__ import annotations

import keyword
import sys
import types
from collections.abc import Collection
from typing import Any

from repo_builder import templating
from repo_builder.backends import scriptable
from repo_builder.backends.backend import ConversionError, Job
from repo_builder.runtime.structure import Node, from_array, rebuild, tensors, unbind
from repo_builder.source.user_code import recorded_calls

_RESERVED = {"self", "torch", "result", "build", "model", "Optional", "Tensor", "int", "float", "bool", "list"}


def example_tensors(job: Job) -> tuple[Any, ...]:
    import torch

    return tuple(torch.from_numpy(array) for array in job.example().values())


def flat_module(job: Job, *, script: bool = False, model: Any = None, layout: Node | None = None) -> Any:
    """The wrapper around the native model, or around another `model` with its own `layout`."""
    import torch

    native = job.host.native
    model, layout = native.model if model is None else model, layout or native.layout
    if any(node["form"] == "numpy" for _, node in tensors(layout["call"])):
        raise ConversionError("the model takes NumPy arrays, so there is no torch graph to export")
    with recorded_calls() as calls:
        mutated = _mutated_inputs(job)
    # Tracers follow a number only as a tensor. A scripted model says for itself which it takes.
    as_numbers: Collection[str] = ()
    if script or isinstance(model, torch.jit.ScriptModule):
        scriptable.restate(calls, job.scratch)
        model = torch.jit.script(model)
        as_numbers = [a.name for a in model.forward.schema.arguments if "Tensor" not in str(a.type)]

    names = [spec.name for spec in job.signature.inputs]
    usable = all(n.isascii() and n.isidentifier() and not keyword.iskeyword(n) and n not in _RESERVED for n in names)
    variables = {name: name if usable else f"input_{index}" for index, name in enumerate(names)}
    built: list[Node] = []

    def expression(node: Node, numbers: bool) -> str:
        if node["type"] == "constant":
            return ascii(node["value"])
        if node["type"] == "tensor":
            value = variables[node["name"]] + (".reshape([])" if node["rank"] == 0 else "")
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
            _output(layout["result"], *results[spec.name], spec.shape, spec.dtype) for spec in job.signature.outputs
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
    import torch

    native, example = job.host.native, job.example()
    given = {}

    def leaf(node: Node) -> Any:
        given[node["name"]] = from_array(node, example[node["name"]], as_torch=True)
        return given[node["name"]]

    args, kwargs = unbind(native.layout["parameters"], rebuild(native.layout["call"], leaf, native.classes))
    with torch.no_grad():
        native.model(*args, **kwargs)
    return {name for name, value in given.items() if isinstance(value, torch.Tensor) and value._version}


def _output(result: Node, path: tuple[Any, ...], leaf: Node, shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    """How the template reaches one output, and what it must do to give it the signature's form."""
    access, node = "result", result
    for key in path:
        index = node["keys"].index(key)
        access += f".{key}" if node["type"] == "dataclass" else f"[{key!a}]" if node["type"] == "dict" else f"[{index}]"
        node = node["items"][index]
    return {
        "access": access,
        "cast": None if leaf["form"] == "torch" else dtype,
        "scalar": leaf["rank"] == 0,
        # Counted from the end, so that they hold whether or not axis 0 was squeezed away.
        "tail": [(size, axis - len(shape)) for axis, size in enumerate(shape)][1:] if leaf.get("squeezed") else None,
    }
