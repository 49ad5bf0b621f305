"""A host is the user's own code, with some of its submodules run by ONNX Runtime. This is pickled with it, by value."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .onnx_session import NO_OPTIMISATION, open_session

if TYPE_CHECKING:
    from .structure import Array

Run = Callable[[list["Array"]], list["Array"]]
#: A call or result, less its tensors' sizes and values: its tree, and for each leaf either a tensor's dtype and rank,
#: or anything else's type and value.
Form = tuple[pytree.TreeSpec, tuple[tuple[object, Any], ...]]


def taken_apart(value: object) -> tuple[Form, list[torch.Tensor]]:
    """A call's or result's form, and its tensors."""
    leaves, tree = pytree.tree_flatten(value)
    kinds = tuple((leaf.dtype, leaf.ndim) if isinstance(leaf, torch.Tensor) else (type(leaf), leaf) for leaf in leaves)
    return (tree, kinds), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def put_together(form: Form, tensors: Sequence[object]) -> Any:
    """The reverse of `taken_apart`."""
    tree, kinds = form
    remaining = iter(tensors)
    leaves = [next(remaining) if isinstance(kind, torch.dtype) else value for kind, value in kinds]
    return pytree.tree_unflatten(leaves, tree)


def _leaf_types(form: Form) -> list[object]:
    return [kind for kind, _ in form[1]]


class Part:
    """Stands in for a submodule's `forward`. A call that is unlike those that were checked goes to that itself."""

    def __init__(self, module: torch.nn.Module, call: Form, result: Form) -> None:
        self.module = module
        self.call = call
        self.result = result
        self.inputs: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}  # each with its least and greatest shape
        self.ties: list[list[tuple[int, int]]] = []  # axes, by input, that had one size in every checked call
        self.outputs: list[str] = []
        self.batch = 0  # the most rows at a time, if its rows do not affect each other
        self.optimise = True

    def attach(self, run: Run) -> None:
        """From now on, the module's calls come here."""
        self._native = self.module.forward
        self._run = run
        self._ranks = [rank for kind, rank in self.result[1] if isinstance(kind, torch.dtype)]
        self.module.forward = self

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        form, tensors = taken_apart((args, kwargs))
        if not self._is_checked(form, [tuple(tensor.shape) or (1,) for tensor in tensors]):
            return self._native(*args, **kwargs)
        try:
            answers = self._run_in_batches([np.ascontiguousarray(tensor.detach().numpy()) for tensor in tensors])
        except Exception:  # the graph has refused it. The module then answers, or raises what its caller expects.
            return self._native(*args, **kwargs)
        # A scalar has travelled with one axis, and one value a row with two.
        shaped = (answer.reshape(answer.shape[:rank]) for answer, rank in zip(answers, self._ranks, strict=True))
        return put_together(self.result, list(map(torch.from_numpy, shaped)))

    def _is_checked(self, form: Form, shapes: list[tuple[int, ...]]) -> bool:
        # The types go first, since the value of a leaf that was never checked may not be comparable.
        if _leaf_types(form) != _leaf_types(self.call) or form != self.call:
            return False
        first_limited_axis = 1 if self.batch else 0
        for shape, (least, greatest) in zip(shapes, self.inputs.values(), strict=True):
            sizes = list(zip(least, shape, greatest, strict=True))[first_limited_axis:]
            if 0 in shape or not all(low <= size <= high for low, size, high in sizes):
                return False
        return all(len({shapes[number][axis] for number, axis in tie}) == 1 for tie in self.ties)

    def _run_in_batches(self, arrays: list[Array]) -> list[Array]:
        if not self.batch or len(arrays[0]) <= self.batch:
            return self._run(arrays)
        starts = range(0, len(arrays[0]), self.batch)
        answers = [self._run([array[start : start + self.batch] for array in arrays]) for start in starts]
        return [np.concatenate(pieces) for pieces in zip(*answers, strict=True)]

    def in_process(self, path: Path, threads: int) -> Run:
        session = open_session(path, level=0 if self.optimise else NO_OPTIMISATION, threads=threads, spins=False)
        return lambda arrays: session.run(self.outputs, dict(zip(self.inputs, arrays, strict=True)))

    def on_the_server(self, name: str) -> Run:
        """Calls the Triton model of this name, by BLS."""
        import triton_python_backend_utils as pb_utils

        def run(arrays: list[Array]) -> list[Array]:
            sent = (array[:, None] if self.batch and array.ndim == 1 else array for array in arrays)
            inputs = list(map(pb_utils.Tensor, self.inputs, sent))
            request = pb_utils.InferenceRequest(model_name=name, inputs=inputs, requested_output_names=self.outputs)
            reply = request.exec()
            if reply.has_error():
                raise RuntimeError(f"{name}: {reply.error().message()}")
            return [pb_utils.get_output_tensor_by_name(reply, output).as_numpy().copy() for output in self.outputs]

        return run


class Host:
    def __init__(self, model: Callable[..., object], parts: Sequence[Part]) -> None:
        self.model = model
        self.parts = parts

    def attach(self, folder: Path, config: dict[str, Any], threads: int) -> None:
        """The parts are models of their own if the config names them, and else are run from the version folder."""
        names = json.loads(config["parameters"].get("build_repo.parts", {}).get("string_value", "[]"))
        for number, part in enumerate(self.parts):
            if names:
                part.attach(part.on_the_server(names[number]))
            else:
                part.attach(part.in_process(folder / f"part{number}" / "model.onnx", threads))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)
