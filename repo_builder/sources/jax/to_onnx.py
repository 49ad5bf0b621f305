"""A JAX model as ONNX, from its jaxpr on symbolic sizes.

jax2tf now emits only StableHLO, which tf2onnx cannot read, and jax2onnx installs a second ONNX Runtime.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.extend
import numpy as np

from repo_builder.domain import TensorSpec
from repo_builder.interfaces import ConversionError, Exported, Job
from repo_builder.runtime import structure
from repo_builder.runtime.frameworks import OnJax
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.sources.jax.primitives import RULES, Equation, reversed_along
from repo_builder.sources.sketch import Sketch

if TYPE_CHECKING:
    from jax.core import ShapedArray
    from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
    from onnx import GraphProto

_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call")
_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.BitXor: "Pow", ast.Pow: "Pow"}


def _traced(native: NativeModel, inputs: Mapping[str, object], outputs: Sequence[str] = ()) -> ClosedJaxpr:
    """On these arrays, or shapes of arrays. It gives these outputs in order, or else the model's own result."""

    def flat(*arrays: jax.Array) -> object:
        given = dict(zip(inputs, arrays, strict=True))

        def leaf(node: Node) -> jax.Array:
            if node["rank"] == 0:
                return given[node["name"]].reshape(())
            return given[node["name"]]

        result = native.call_with(leaf, given)
        if not outputs:
            return result
        named = {node["name"]: value for node, value, _ in structure.leaves(native.layout["result"], result, "")}
        return [named[name] for name in outputs]

    return jax.make_jaxpr(flat)(*inputs.values())


def identity(native: NativeModel, inputs: Arrays) -> object:
    """Pickles of Flax's modules differ from run to run. A jaxpr prints no constant of an inner function."""
    traced = _traced(native, inputs)
    text = jax.jit(jax.extend.core.jaxpr_as_fun(traced)).lower(*inputs.values()).as_text()
    return text, [np.asarray(constant) for constant in traced.consts]


def compiled(job: Job) -> Exported:
    """XLA compiles it anew for each shape, so only where the batch is all that varies."""
    native = job.network.native
    has_strings = any(node.get("value") for node in native.layout["call"]["items"])
    if has_strings or any(-1 in spec.shape[1:] for spec in job.signature.inputs):
        return Exported(native)
    function = native.model.function
    return Exported(replace(native, model=OnJax(jax.jit(lambda *args, **kwargs: function(*args, **kwargs)))))


def export(job: Job) -> Exported:
    g = Sketch()
    inputs = {g.name(): spec for spec in job.signature.inputs}
    # Axes that vary together share a symbol.
    symbols = {member: f"n{number}" for number, axis in enumerate(job.network.axes) for member in axis.members}
    scope = jax.export.SymbolicScope()
    sizes: dict[str, str] = {}  # by symbol, its value in the graph
    shapes = {}
    for value, spec in inputs.items():
        dimensions = []
        for axis, size in enumerate(spec.shape):
            if size < 0:
                symbol = symbols[spec.name, axis]
                sizes[symbol] = g.Gather(g.Shape(value), [axis])
                dimensions.append(symbol)
            else:
                dimensions.append(str(size))
        shape = jax.export.symbolic_shape(",".join(dimensions), scope=scope)
        shapes[spec.name] = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))
    traced = _traced(job.network.native, shapes, [spec.name for spec in job.signature.outputs])
    arguments = [g.cast(value, shapes[spec.name].dtype) for value, spec in inputs.items()]
    results = Translator(g, sizes).run(traced, arguments)
    outputs = [
        (g.cast(value, spec.dtype), spec.dtype) for value, spec in zip(results, job.signature.outputs, strict=True)
    ]
    return Exported(g.model(inputs, outputs), facts={"indexes_safely": True})  # JAX clamps every index


def _is_literal(atom: Var | Literal) -> bool:
    return hasattr(atom, "val")


def _may_raise(equation: JaxprEqn) -> bool:
    """A check, or a call of Python code, has an effect and no result that anything needs. So has a print."""
    if not equation.effects:
        return False
    inner = [one for jaxpr in jax.extend.core.jaxprs_in_params(equation.params) for one in jaxpr.eqns]
    if inner:
        return any(map(_may_raise, inner))
    return bool(equation.primitive.name != "debug_print")


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that its results depend on, in order. Flax leaves its random keys in, unused."""
    for equation in jaxpr.eqns:
        if _may_raise(equation):
            raise ConversionError(f"JAX's `{equation.primitive.name}` may raise an error, which ONNX would lose")
    needed = {atom for atom in jaxpr.outvars if not _is_literal(atom)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            equations.append(equation)
            needed.update(atom for atom in equation.invars if not _is_literal(atom))
    return equations[::-1]


class Translator:
    """Writes jaxprs into one graph. `sizes` has the graph's value for each symbol in the inputs' shapes."""

    def __init__(self, g: Sketch, sizes: dict[str, str]) -> None:
        self.g = g
        self._sizes = sizes

    def run(self, closed: ClosedJaxpr | Jaxpr, arguments: Sequence[str]) -> list[str]:
        """The values of its results."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [self.g.value(np.asarray(constant)) for constant in getattr(closed, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Var | Literal) -> str:
            if _is_literal(atom):
                return self.g.value(np.asarray(atom.val, atom.aval.dtype))
            return values[atom]

        for equation in _needed(jaxpr):
            results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, operands: list[str]) -> list[str]:
        name = equation.primitive.name
        settings = equation.params
        takes = [atom.aval for atom in equation.invars]
        gives = [atom.aval for atom in equation.outvars]
        if name in _CALLS:
            return self.run(settings.get("jaxpr") or settings["call_jaxpr"], operands)
        if name == "cond":
            return self._cond(operands, gives, settings["branches"])
        if name == "while":
            return self._while(operands, gives, settings)
        if name == "scan":
            return self._scan(operands, gives, settings)
        if name not in RULES:
            raise ConversionError(f"JAX's `{name}` has no ONNX form here")
        result = RULES[name](Equation(self.g, takes, gives[0], self.shape, settings), *operands)
        return [result] if isinstance(result, str) else result

    def shape(self, sizes: Sequence[int]) -> str:
        """A tensor of these sizes, each a number or a formula in the inputs' sizes."""
        if all(isinstance(size, (int, np.integer)) for size in sizes):
            return self.g.value(list(sizes))
        formulas = [ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes]
        return self.g.join(list(map(self._size, formulas)), 0)

    def _size(self, formula: ast.expr) -> str:
        """Its value, with shape [1]."""
        g = self.g
        if isinstance(formula, ast.Constant):
            return g.value([formula.value])
        if isinstance(formula, ast.Name):
            return self._sizes[formula.id]
        if isinstance(formula, ast.UnaryOp):
            return g.Neg(self._size(formula.operand))
        if isinstance(formula, ast.BinOp):
            return g.fold(_OPERATORS[type(formula.op)], [self._size(formula.left), self._size(formula.right)])
        assert isinstance(formula, ast.Call)  # of floordiv, mod, min or max
        function = ast.unparse(formula.func)
        left, right = map(self._size, formula.args)
        if function == "floordiv":
            return g.Div(g.Sub(left, g.Mod(left, right)), right)
        return g.fold(function.title(), [left, right])

    def _inner(self) -> Translator:
        """For a branch or a loop's body."""
        return Translator(self.g.inner(), self._sizes)

    def _as_body(
        self, takes: Sequence[tuple[str, ShapedArray]], results: Sequence[object], gives: Sequence[ShapedArray]
    ) -> GraphProto:
        """What has been written, as a graph from these values to these results. Each has its JAX type beside it."""
        specs = {name: TensorSpec(name, np.dtype(kind.dtype).name, (-1,) * len(kind.shape)) for name, kind in takes}
        return self.g.graph(specs, [(value, kind.dtype) for value, kind in zip(results, gives, strict=True)])

    def _cond(self, operands: list[str], gives: list[ShapedArray], branches: Sequence[ClosedJaxpr]) -> list[str]:
        """An If between the first branch and all the others. The first operand is the branch's number."""
        number, *arguments = operands
        if len(branches) == 1:
            return self.run(branches[0], arguments)
        number = self.g.cast(number, np.int64)
        first = self._inner()
        first_results = first.run(branches[0], arguments)
        others = self._inner()
        other_results = others._cond([others.g.Sub(number, np.int64(1)), *arguments], gives, branches[1:])
        then_branch = first._as_body([], first_results, gives)
        else_branch = others._as_body([], other_results, gives)
        is_first = self.g.Equal(number, np.int64(0))
        return self.g.several(len(gives), "If", is_first, then_branch=then_branch, else_branch=else_branch)

    def _loop(
        self,
        most_turns: str,
        starts: object,
        carried: Sequence[str],
        gives: Sequence[ShapedArray],
        step: Callable[[Translator, str, list[str]], Sequence[object]],
    ) -> list[str]:
        """`step` takes the body's translator, the turn's number and what is carried. Its first result says: go on."""
        body = self._inner()
        turn_type = jax.ShapeDtypeStruct((), np.int64)
        flag_type = jax.ShapeDtypeStruct((), np.bool_)
        turn, flag, *body_carried = (body.g.name() for _ in range(2 + len(carried)))
        results = step(body, turn, body_carried)
        takes = [(turn, turn_type), (flag, flag_type), *zip(body_carried, gives, strict=False)]
        graph = body._as_body(takes, results, [flag_type, *gives])
        return self.g.several(len(gives), "Loop", most_turns, starts, *carried, body=graph)

    def _while(self, operands: list[str], gives: list[ShapedArray], settings: Mapping[str, Any]) -> list[str]:
        test_constants, body_constants, first = _in_three(operands, settings["cond_nconsts"], settings["body_nconsts"])

        def step(body: Translator, _turn: str, carried: list[str]) -> list[str]:
            carried = body.run(settings["body_jaxpr"], [*body_constants, *carried])
            (goes_on,) = body.run(settings["cond_jaxpr"], [*test_constants, *carried])
            return [goes_on, *carried]

        (starts,) = self.run(settings["cond_jaxpr"], [*test_constants, *first])
        return self._loop("", starts, first, gives, step)  # ONNX takes "" for no limit

    def _scan(self, operands: list[str], gives: list[ShapedArray], settings: Mapping[str, Any]) -> list[str]:
        constants, first, series = _in_three(operands, settings["num_consts"], settings["num_carry"])
        if settings["reverse"]:
            series = [reversed_along(self.g, value, [0]) for value in series]

        def step(body: Translator, turn: str, carried: list[str]) -> list[object]:
            entries = [body.g.Gather(value, turn) for value in series]
            return [np.True_, *body.run(settings["jaxpr"], [*constants, *carried, *entries])]

        results = self._loop(self.g.Squeeze(self.shape([settings["length"]])), np.True_, first, gives, step)
        last = results[: len(first)]
        stacked = results[len(first) :]
        if settings["reverse"]:
            stacked = [reversed_along(self.g, value, [0]) for value in stacked]
        return [*last, *stacked]


def _in_three(values: list[str], first: int, second: int) -> tuple[list[str], list[str], list[str]]:
    """Groups of these lengths, and the rest."""
    return values[:first], values[first : first + second], values[first + second :]
