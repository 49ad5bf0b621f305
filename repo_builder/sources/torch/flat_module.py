"""Wrap a torch model so that it takes and returns a flat tuple of tensors.

The wrapper is generated source, not a closure, because `torch.jit.script` compiles source.
"""

import keyword
import sys
import types
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from repo_builder.domain import Signature, TensorSpec
from repo_builder.interfaces import ConversionError, Job
from repo_builder.runtime.structure import Key, Node, rebuild, tensors, unbind
from repo_builder.sources.torch import scriptable
from repo_builder.system import templating
from repo_builder.worker.user_code import recorded_calls

#: Names that the wrapper's source needs for itself.
_RESERVED = {"self", "torch", "result", "build", "model", "Optional", "Tensor", "int", "float", "bool", "list"}
_RESERVED |= {"Dict", "List", "Tuple", "Union", "isinstance"}


def example_tensors(job: Job) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(array) for array in job.example().values())


def flat_module(
    job: Job, *, script: bool = False, model: torch.nn.Module | None = None, layout: Node | None = None
) -> torch.nn.Module:
    """The wrapper around the native model, or around another `model` with its own `layout`."""
    native = job.network.native
    inner: Any = native.model if model is None else model
    layout = layout or native.layout
    if any(node["form"] == "numpy" for _, node in tensors(layout["call"])):
        raise ConversionError("the model takes NumPy arrays, so there is no torch graph to export")
    with recorded_calls() as calls:
        mutated = _mutated_inputs(job)
    # Tracers follow a number only as a tensor. A scripted model says for itself which it takes.
    as_numbers: list[str] = []
    if script or isinstance(inner, torch.jit.ScriptModule):
        with scriptable.restated(calls, job.scratch):  # a model that cannot fork has its other routes in this process
            scriptable.compile_dataclasses(reversed(native.classes.values()))
            inner = torch.jit.script(inner)
        as_numbers = [given.name for given in inner.forward.schema.arguments if "Tensor" not in str(given.type)]
    result_type = inner.forward.schema.returns[0].type if script else None

    call = _CallWriter(_variables(job.signature), mutated)
    source = templating.render(
        "flat_module.py.j2",
        variables=list(call.variables.values()),
        arguments=call.arguments(layout, as_numbers),
        rows=call.variables.get(layout.get("rows_from", "")),
        outputs=_outputs(job.signature, layout["result"], result_type),
    )
    classes: list[object] = []
    for node in call.class_nodes:
        if script:
            classes.append(native.classes[node["class"]])
        else:
            classes.append(_maker(node, native.classes))
    wrapper: torch.nn.Module = _imported(source, classes, job).Flat(inner).eval()
    if script:
        wrapper = torch.jit.script(wrapper)
    return wrapper


def _imported(source: str, classes: list[object], job: Job) -> types.ModuleType:
    """The source as a module, with these as Class0, Class1 and so on. TorchScript needs it to have a file."""
    print(source)  # into the log, since the exporters' messages quote its lines
    path = job.scratch / "flat_module.py"
    path.write_text(source, encoding="utf-8")
    module = sys.modules["flat_module"] = types.ModuleType("flat_module")
    module.__file__ = str(path)
    for number, container_class in enumerate(classes):
        setattr(module, f"Class{number}", container_class)
    exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    return module


def _variables(signature: Signature) -> dict[str, str]:
    """The wrapper's parameter for each input. They have the tensors' names, unless any of those would not do."""
    names = [spec.name for spec in signature.inputs]
    variables = {name: f"input_{index}" for index, name in enumerate(names)}
    sent = [name for name in names if signature.is_on_the_wire(name)]
    if all(name.isascii() and _is_name(name) and name not in _RESERVED for name in sent):
        variables.update(zip(sent, sent, strict=True))
    return variables


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)


@dataclass
class _CallWriter:
    """Writes the source that builds the model's arguments from the wrapper's tensors."""

    variables: Mapping[str, str]  # by input
    mutated: Collection[str]  # the inputs of which the model gets a copy
    class_nodes: list[Node] = field(default_factory=list)  # those that the source builds as Class0, Class1 and so on

    def arguments(self, layout: Node, as_numbers: Collection[str]) -> list[str]:
        """The source of each. The parameters in `as_numbers` get Python's numbers, where the samples have those."""
        nodes = dict(zip(layout["call"]["keys"], layout["call"]["items"], strict=True))
        by_name: dict[str, str | list[str]] = {}
        for name, node in nodes.items():
            by_name[name] = self._expression(node, name in as_numbers)
        rest = layout["parameters"]["rest"]
        if rest in nodes:
            by_name[rest] = [self._expression(item, False) for item in nodes[rest]["items"]]
        passed, keywords = unbind(layout["parameters"], by_name)
        for name, value in keywords.items():
            if _is_name(name):
                passed.append(f"{name}={value}")
            else:
                passed.append(f"**{{{name!a}: {value}}}")
        return passed

    def _expression(self, node: Node, as_numbers: bool) -> str:
        if node["type"] == "constant":
            return ascii(node["value"])
        if node["type"] == "tensor":
            return self._tensor(node, as_numbers)
        items = [self._expression(item, as_numbers) for item in node["items"]]
        if node["type"] == "list":
            return f"[{', '.join(items)}]"
        if "class" in node:
            self.class_nodes.append(node)
            return f"Class{len(self.class_nodes) - 1}({', '.join(items)})"
        if node["type"] == "dict":
            return "{" + ", ".join(f"{key!a}: {item}" for key, item in zip(node["keys"], items, strict=True)) + "}"
        return "(" + "".join(f"{item}, " for item in items) + ")"

    def _tensor(self, node: Node, as_number: bool) -> str:
        value = self.variables[node["name"]]
        if node["rank"] == 0:
            value += ".reshape([])"
        if "batch_axis" in node:
            value += f".movedim(0, {node['batch_axis']}).contiguous()"
        if node.get("bfloat16"):
            value += ".to(torch.bfloat16)"
        if as_number and node["form"] in ("int", "float", "bool"):
            return f"{node['form']}({value})"
        if node["name"] in self.mutated:
            value += ".clone()"
        return value


def _maker(node: Node, classes: dict[str, type]) -> Callable[..., object]:
    """Builds the node's class from its members as the native call does, which need not be as its `__init__` would."""

    def make(*values: object) -> object:
        return rebuild({**node, "items": [{"type": "constant", "value": value} for value in values]}, str, classes)

    return make


def _mutated_inputs(job: Job) -> set[str]:
    """The inputs that the model writes to. An artifact gets copies of those, as its inputs are not its own."""
    native = job.network.native
    example = job.example()
    given: dict[str, object] = {}

    def leaf(node: Node) -> object:
        given[node["name"]] = native.argument(node, example[node["name"]])
        return given[node["name"]]

    native.call_with(leaf, example)
    return {name for name, value in given.items() if isinstance(value, torch.Tensor) and value._version}


@dataclass(frozen=True)
class _Output:
    """How the template reaches one output, and what it must do to give it the signature's form."""

    narrowed: list[tuple[str, str, str]]  # on the way to it, each a variable, its value and the type to assert
    access: str
    cast: str | None  # the dtype to make a tensor of, for a number or an array
    widened: bool  # from bfloat16
    batch_axis: int | None
    scalar: bool
    #: If its batch axis may have been squeezed away: the size and position of each other axis. Positions are counted
    #: from the end, so that they hold either way.
    tail: list[tuple[int, int]] | None


def _outputs(signature: Signature, result: Node, result_type: Any) -> list[_Output]:
    """`result_type` is the result's TorchScript type, if the wrapper is to be scripted."""
    leaves = {node["name"]: (path, node) for path, node in tensors(result)}
    outputs = []
    for number, spec in enumerate(signature.outputs):
        path, leaf = leaves[spec.name]
        access, narrowed = _access(result, path, result_type, f"_part_{number}")
        outputs.append(
            _Output(
                narrowed,
                access,
                cast=None if leaf["form"] == "torch" else spec.dtype,
                widened=bool(leaf.get("bfloat16")),
                batch_axis=leaf.get("batch_axis"),
                scalar=leaf["rank"] == 0,
                tail=_tail(spec) if leaf.get("squeezed") else None,
            )
        )
    return outputs


def _tail(spec: TensorSpec) -> list[tuple[int, int]]:
    return [(size, axis - len(spec.shape)) for axis, size in enumerate(spec.shape)][1:]


def _access(node: Node, path: tuple[Key, ...], script_type: Any, prefix: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The source for this part of the result, and the variables that it goes through.

    In TorchScript a dict of unlike values holds a union, which must be put in a variable and narrowed.
    """
    access = "result"
    narrowed: list[tuple[str, str, str]] = []
    for key in path:
        index = node["keys"].index(key)
        if node["type"] == "dataclass":
            access += f".{key}"
        elif node["type"] == "dict":
            access += f"[{key!a}]"
        else:
            access += f"[{index}]"
        node = node["items"][index]
        script_type = _member_type(script_type, index)
        if script_type is not None and script_type.kind() == "UnionType":
            script_type = _type_in_union(script_type, node)
            if script_type is not None:
                variable = f"{prefix}_{len(narrowed)}"
                narrowed.append((variable, access, script_type.annotation_str))
                access = variable
    return access, narrowed


def _member_type(container: Any, index: int) -> object:
    if container is None:
        return None
    if container.kind() == "TupleType":
        return container.elements()[index]
    if container.kind() in ("DictType", "ListType"):
        return container.containedTypes()[-1]
    return None


def _type_in_union(union: Any, node: Node) -> object:
    """The one of its types that this node's values have."""
    kind = node.get("form") or node["type"].removeprefix("named")
    if kind == "torch":
        kind = "tensor"
    return next((member for member in union.containedTypes() if member.kind() == f"{kind.title()}Type"), None)
