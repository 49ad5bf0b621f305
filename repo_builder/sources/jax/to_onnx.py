"""A JAX model as ONNX, from its jaxpr on symbolic sizes.

jax2tf now emits only StableHLO, which tf2onnx cannot read, and jax2onnx installs a second ONNX Runtime.
"""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.extend
import numpy as np

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import ConversionError, Exported, Job
from repo_builder.runtime import structure
from repo_builder.runtime.frameworks import OnJax
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources.jax.primitives import RULES, Equation
from repo_builder.sources.sketch import Sketch

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.BitXor: "Pow", ast.Pow: "Pow"}


def _traced(native: NativeModel, shapes: dict[str, Any], outputs: Sequence[str] = ()) -> Any:
    def flat(*arrays: Any) -> Any:
        given = dict(zip(shapes, arrays, strict=True))

        def leaf(node: Node) -> Any:
            return given[node["name"]] if node["rank"] else given[node["name"]].reshape(())

        result = native.call_with(leaf, given)
        if not outputs:
            return result
        named = {node["name"]: value for node, value, _ in structure.leaves(native.layout["result"], result, "")}
        return [named[name] for name in outputs]

    return jax.make_jaxpr(flat)(*shapes.values())


def identity(native: NativeModel, inputs: Arrays) -> object:
    """Pickles of Flax's modules differ from run to run. A jaxpr prints no constant of an inner function."""
    traced = _traced(native, inputs)
    text = jax.jit(jax.extend.core.jaxpr_as_fun(traced)).lower(*inputs.values()).as_text()
    return text, [np.asarray(constant) for constant in traced.consts]


def compiled(job: Job) -> Exported:
    """XLA compiles it anew for each shape, so only where the batch is all that varies."""
    native = job.network.native
    has_strings = any(node.get("value") for node in native.layout["call"]["items"])
    is_plain = not has_strings and not any(-1 in spec.shape[1:] for spec in job.signature.inputs)
    if not is_plain:
        return Exported(native)
    function = native.model.function
    return Exported(replace(native, model=OnJax(jax.jit(lambda *args, **kwargs: function(*args, **kwargs)))))


def export(job: Job) -> Exported:
    g, scope = Sketch(), jax.export.SymbolicScope()
    inputs, shapes, sizes = {g.name(): spec for spec in job.signature.inputs}, {}, dict[str, str]()
    symbols = {member: f"n{number}" for number, axis in enumerate(job.network.axes) for member in axis.members}
    for value, spec in inputs.items():
        names = [symbols[spec.name, axis] if size < 0 else str(size) for axis, size in enumerate(spec.shape)]
        sizes |= {name: g.Gather(g.Shape(value), [axis]) for axis, name in enumerate(names) if spec.shape[axis] < 0}
        dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
        shapes[spec.name] = jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(names), scope=scope), dtype)
    traced = _traced(job.network.native, shapes, [spec.name for spec in job.signature.outputs])
    values = [g.cast(value, shape.dtype) for value, shape in zip(inputs, shapes.values(), strict=True)]
    results = Translator(g, sizes).run(traced, values)
    outputs = [
        (g.cast(value, spec.dtype), spec.dtype) for value, spec in zip(results, job.signature.outputs, strict=True)
    ]
    return Exported(g.model(inputs, outputs))


class Translator:
    def __init__(self, g: Sketch, sizes: dict[str, str]) -> None:
        self.g, self._sizes = g, sizes

    def run(self, closed: Any, arguments: Sequence[str]) -> list[str]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [self.g.value(np.asarray(constant)) for constant in getattr(closed, "consts", ())]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> str:
            return self.g.value(np.asarray(atom.val, atom.aval.dtype)) if hasattr(atom, "val") else known[atom]

        needed, kept = {atom for atom in jaxpr.outvars if not hasattr(atom, "val")}, []
        for equation in reversed(jaxpr.eqns):  # Flax leaves its random keys in, unused
            if needed.intersection(equation.outvars):
                kept.append(equation)
                needed.update(atom for atom in equation.invars if not hasattr(atom, "val"))
        for equation in reversed(kept):
            results = self._equation(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, [results] if isinstance(results, str) else results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, values: list[str]) -> str | list[str]:
        name, settings = equation.primitive.name, equation.params
        takes, gives = ([atom.aval for atom in side] for side in (equation.invars, equation.outvars))
        if name in _CALLS:
            return self.run(settings.get("jaxpr") or settings["call_jaxpr"], values)
        if name in ("cond", "while", "scan"):
            return getattr(self, f"_{name}")(values, gives, **settings)  # type: ignore[no-any-return]
        if name not in RULES:
            raise ConversionError(f"JAX's `{name}` has no ONNX form here")
        return RULES[name](Equation(self.g, takes, gives[0], self.shape, settings), *values)

    def shape(self, sizes: Sequence[Any]) -> str:
        """A tensor of these sizes, each a number or a formula in the inputs' sizes."""
        if all(isinstance(size, (int, np.integer)) for size in sizes):
            return self.g.value(list(sizes))
        return self.g.join([self._size(ast.parse(str(size).replace("^", "**"), mode="eval").body) for size in sizes], 0)

    def _size(self, node: Any) -> str:
        g = self.g
        if isinstance(node, (ast.Constant, ast.Name)):
            return g.value([node.value]) if isinstance(node, ast.Constant) else self._sizes[node.id]
        if isinstance(node, ast.UnaryOp):
            return g.Neg(self._size(node.operand))
        if isinstance(node, ast.BinOp):
            return g.fold(_OPERATORS[type(node.op)], [self._size(node.left), self._size(node.right)])  # type: ignore[no-any-return]
        left, right = map(self._size, node.args)
        if node.func.id == "floordiv":
            return g.Div(g.Sub(left, g.Mod(left, right)), right)
        return g.fold(node.func.id.title(), [left, right])  # type: ignore[no-any-return]

    def _inner(self) -> "Translator":
        return Translator(self.g.inner(), self._sizes)

    def _body(self, takes: Sequence[tuple[str, Any]], gives: Sequence[tuple[str, Any]]) -> Any:
        """Each is a value with its JAX type."""
        specs = {name: TensorSpec(name, np.dtype(kind.dtype).name, (-1,) * len(kind.shape)) for name, kind in takes}
        return self.g.graph(specs, [(value, kind.dtype) for value, kind in gives])

    def _cond(self, values: list[str], gives: list[Any], branches: Sequence[Any], **_: Any) -> list[str]:
        if len(branches) == 1:
            return self.run(branches[0], values[1:])
        first, rest = self._inner(), self._inner()
        index = self.g.cast(values[0], np.int64)
        sides = {
            "then_branch": (first, first.run(branches[0], values[1:])),
            "else_branch": (rest, rest._cond([rest.g.Sub(index, np.int64(1)), *values[1:]], gives, branches[1:])),
        }
        bodies = {name: side._body([], list(zip(own, gives, strict=True))) for name, (side, own) in sides.items()}
        return self.g.several(len(gives), "If", self.g.Equal(index, np.int64(0)), **bodies)

    def _loop(self, count: str, goes: Any, start: Sequence[str], gives: Sequence[Any], step: Any) -> list[str]:
        """`step` takes the body's translator, the turn's number and what is carried. Its first result says: go on."""
        body, kinds = self._inner(), [jax.ShapeDtypeStruct((), kind) for kind in (np.int64, np.bool_)]
        names = [body.g.name() for _ in range(2 + len(start))]
        results = step(body, names[0], names[2:])
        graph = body._body(
            list(zip(names, [*kinds, *gives], strict=False)), list(zip(results, [kinds[1], *gives], strict=True))
        )
        return self.g.several(len(gives), "Loop", count, goes, *start, body=graph)

    def _while(self, values: list[str], gives: list[Any], **settings: Any) -> list[str]:
        ends = settings["cond_nconsts"], settings["cond_nconsts"] + settings["body_nconsts"]
        tested, fixed, start = values[: ends[0]], values[ends[0] : ends[1]], values[ends[1] :]

        def step(body: Translator, _: str, carried: list[str]) -> list[str]:
            carried = body.run(settings["body_jaxpr"], [*fixed, *carried])
            return [*body.run(settings["cond_jaxpr"], [*tested, *carried]), *carried]

        return self._loop("", self.run(settings["cond_jaxpr"], [*tested, *start])[0], start, gives, step)

    def _scan(self, values: list[str], gives: list[Any], **settings: Any) -> list[str]:
        ends = settings["num_consts"], settings["num_consts"] + settings["num_carry"]
        fixed, start, series = values[: ends[0]], values[ends[0] : ends[1]], values[ends[1] :]

        def turned(value: str) -> str:
            return self.g.Slice(value, [-1], [-(2**62)], [0], [-1]) if settings["reverse"] else value

        def step(body: Translator, turn: str, carried: list[str]) -> list[Any]:
            return [
                np.True_,
                *body.run(settings["jaxpr"], [*fixed, *carried, *(body.g.Gather(x, turn) for x in series)]),
            ]

        series = list(map(turned, series))
        results = self._loop(self.g.Squeeze(self.shape([settings["length"]])), np.True_, start, gives, step)
        return [*results[: len(start)], *map(turned, results[len(start) :])]
