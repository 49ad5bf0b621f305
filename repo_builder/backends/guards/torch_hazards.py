"""Find where a graph of torch's operators can raise on a request's values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from repo_builder.backends.guards.bounds import Bounds
from repo_builder.backends.guards.origins import in_words
from repo_builder.backends.guards.sizes import Size, explained, telling_runs
from repo_builder.backends.guards.torch_graph import Assertion, Call, Flow, TorchGraph, Variable
from repo_builder.interfaces import Job
from repo_builder.runtime.structure import Arrays

_EMBEDDINGS = ("embedding", "embedding_bag", "embedding_bag_forward_only")
_ALONG_AN_AXIS = ("gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_BY_A_LIST = ("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put")
_DIVISIONS = ("floor_divide", "remainder", "fmod")  # and `div` with a rounding mode
#: These can raise on values in ways of their own, or give a result whose size follows from values.
_UNCHECKED = re.compile(
    r"linalg_(?!.*norm|cross|vecdot|det|slogdet|matmul|multi_dot|diagonal).*|.*inverse|cholesky.*|svd|lu_solve"
    r"|multinomial|bernoulli|poisson|normal|binary_cross_entropy|nll_loss.*|cross_entropy_loss|ctc_loss|multi.*_loss"
    r"|bincount|histc|histogram.*|nonzero|nonzero_numpy|argwhere|masked_select|masked_scatter|unique.*|max_unpool.*"
    r"|pack_padded_sequence|take|take_along_dim|put|index_reduce|sparse_.*_tensor|tolist"
)
#: These do so on one argument.
_UNCHECKED_ARGUMENTS = {
    **dict.fromkeys(_EMBEDDINGS, "offsets"),
    **dict.fromkeys(("quantile", "nanquantile"), "q"),
    "repeat_interleave": "repeats",
    "narrow": "start",
    "tensor_split": "tensor_indices_or_sections",
}
_KNOWN_LIBRARIES = re.compile(r"(aten|prim|prims|python|higher_order)::.*|quantized::(?!embedding).*")
_TO_A_NUMBER = ("item", "Int", "IntImplicit", "ScalarImplicit", "local_scalar_dense")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "Bool", "not", "format", "assert_scalar")
_KEEP_BOUNDS = ("view", "reshape", "squeeze", "unsqueeze", "flatten", "expand", "contiguous", "detach", "select")


@dataclass(frozen=True)
class Lookup:
    places: Variable
    size: Size
    wraps: bool  # a negative place counts from the end


@dataclass
class Findings:
    lookups: list[Lookup] = field(default_factory=list)
    divisors: list[Variable] = field(default_factory=list)
    assertions: list[Assertion] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # what can fail, and has no check


class Search:
    def __init__(self, graph: TorchGraph, job: Job) -> None:
        self.flow = Flow(graph)
        self._graph = graph
        self._job = job
        self._found = Findings()
        self._runs: list[Arrays] = []
        self._producers = {result: call for call in reversed(graph.calls) for result in call.results}

    def findings(self) -> Findings:
        for call in self._graph.calls:
            for one in call.with_inner():
                if names := self._unchecked(one):
                    self._give_up(one, names)
            for inner in list(call.with_inner())[1:]:
                self._within(call, inner)
            if self.flow.of(*self._operands(call)):
                self._take(call)
        return self._found

    def _give_up(self, call: Call, names: frozenset[str]) -> None:
        self._found.obstacles.append(f"its {call.operator} can fail on the values in {in_words(names)}")

    def _unchecked(self, call: Call) -> frozenset[str]:
        """The inputs on whose values it can fail in a way that has no check."""
        finds_places = call.name == "where" and len(call.arguments) == 1
        if finds_places or _UNCHECKED.fullmatch(call.name) or not _KNOWN_LIBRARIES.fullmatch(call.operator):
            return self.flow.of(*call.reads)
        if call.name in _TO_A_NUMBER and not self._is_only_compared(call):  # so it may become a size or an index
            return self.flow.of(*call.reads)
        return self.flow.of(call.arguments.get(_UNCHECKED_ARGUMENTS.get(call.name, "")))

    def _is_only_compared(self, call: Call) -> bool:
        calls = (one for outer in self._graph.calls for one in outer.with_inner())
        return all(user.name in _COMPARISONS for user in calls if not set(call.results).isdisjoint(user.reads))

    def _within(self, outer: Call, inner: Call) -> None:
        """A guard cannot tell whether a branch would have been taken."""
        names = self.flow.of(*self._operands(inner))
        if inner.assertion and outer.name == "If":
            names |= self.flow.of(outer.reads[0])
        if names:
            self._give_up(inner, names)

    @staticmethod
    def _operands(call: Call) -> list[object]:
        """On whose values it can fail in a way that has a check."""
        if call.assertion:
            return [call.assertion.condition]
        if call.name in (*_EMBEDDINGS, *_BY_A_LIST):
            return [call.arguments.get("indices")]
        if call.name in (*_ALONG_AN_AXIS, "index_fill"):
            return [call.arguments.get("index")]
        if call.name == "one_hot":
            return [call.arguments.get("self")]
        if call.name in _DIVISIONS or call.arguments.get("rounding_mode"):
            return [call.arguments.get("other")]
        return []

    def _take(self, call: Call) -> None:
        arguments = call.arguments
        (operand,) = self._operands(call)
        if call.assertion:
            self._found.assertions.append(call.assertion)
        elif call.name in _BY_A_LIST and isinstance(operand, (list, tuple)):
            self._take_list(call, operand)
        elif not isinstance(operand, Variable) or call.name in _BY_A_LIST:
            self._give_up(call, self.flow.of(operand))
        elif "other" in arguments:
            if self._is_whole(operand) and self._is_whole(arguments.get("self")):
                self._found.divisors.append(operand)
        elif call.name in _EMBEDDINGS:
            self._look_up(call, operand, self._size_of(arguments["weight"], 0), wraps=False)
        elif call.name == "one_hot":
            classes = arguments.get("num_classes")
            self._look_up(
                call, operand, Size(classes) if isinstance(classes, int) and classes > 0 else None, wraps=False
            )
        else:
            size = self._size_of(arguments["self"], arguments["dim"])
            self._look_up(call, operand, size, wraps=call.name == "index_fill")

    def _take_list(self, call: Call, indices: Sequence[object]) -> None:
        """As in `x[:, ids]`. A mask covers several axes, and only one number can safely be put at all its places."""
        axis = 0
        for places in indices:
            example = self._seen(places)[0]
            is_mask = isinstance(example, torch.Tensor) and example.dtype in (torch.bool, torch.uint8)
            if isinstance(places, Variable) and self.flow.of(places):
                if not is_mask:
                    self._look_up(call, places, self._size_of(call.arguments["self"], axis), wraps=True)
                elif not self._is_one_number(call.arguments.get("values")):
                    self._give_up(call, self.flow.of(places))
            axis += example.ndim if isinstance(example, torch.Tensor) and is_mask else 1

    def _look_up(self, call: Call, places: Variable, size: Size | None, *, wraps: bool) -> None:
        if size is None:
            self._give_up(call, self.flow.of(places))
            return
        bounds = self._bounds_of(places)
        if not (bounds and bounds.lie_within(size, wraps=wraps)):
            self._found.lookups.append(Lookup(places, size, wraps))

    def _bounds_of(self, places: Variable) -> Bounds | None:
        """For indices that layers have computed. Those that are cheap are judged again in the guard's own graph."""
        call = self._producers.get(places)
        if call is None or any(one.writes for one in self.flow.calls_for([places]) if places in one.reads[:1]):
            return None
        first = call.arguments.get("self")
        if call.name in _KEEP_BOUNDS and isinstance(first, Variable):
            return self._bounds_of(first)
        if call.name in ("clamp", "clip"):
            low, high = call.arguments.get("min"), call.arguments.get("max")
            return Bounds(low, high) if isinstance(low, int) and isinstance(high, int) else None
        if call.name == "remainder" and isinstance(divisor := call.arguments.get("other"), int) and divisor > 0:
            return Bounds(0, divisor - 1)
        gives_places = call.name in ("max", "min", "topk", "sort") and places in call.results[1:]
        if gives_places or call.name in ("argmax", "argmin", "argsort"):
            size = self._size_of(first, call.arguments.get("dim"))
            return Bounds.of_places(size) if size else None
        return None

    def _size_of(self, tensor: object, axis: object) -> Size | None:
        if not (isinstance(tensor, Variable) and isinstance(axis, int)):
            return None
        sizes = [example.shape[axis] for example in self._seen(tensor) if isinstance(example, torch.Tensor)]
        used = {
            variable for call in self.flow.calls_for([tensor]) for one in call.with_inner() for variable in one.reads
        }
        if used.isdisjoint(self._graph.inputs) and tensor not in self._graph.inputs:  # a weight
            return Size(sizes[0])
        return explained(sizes, self._runs, self._job.signature)

    def _is_whole(self, argument: object) -> bool:
        example = self._seen(argument)[0]
        if isinstance(example, torch.Tensor):
            return not example.is_floating_point()
        return isinstance(example, int)

    def _is_one_number(self, argument: object) -> bool:
        return all(isinstance(example, torch.Tensor) and example.ndim == 0 for example in self._seen(argument))

    def _seen(self, argument: object) -> list[object]:
        """What it is on a few requests."""
        if not isinstance(argument, Variable):
            return [argument]
        self._runs = self._runs or telling_runs(self._job)
        run = self._graph.runner(self.flow.calls_for([argument]), [argument])
        return [run(inputs)[0] for inputs in self._runs]
