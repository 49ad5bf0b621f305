"""A host is the user's own code, with some of its submodules run by ONNX Runtime. This is pickled with it, by value."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .onnx_session import NO_OPTIMISATION, open_session

Run = Callable[[list[Any]], list[Any]]


def taken_apart(value: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """A call's or result's form, which is all but its tensors' sizes and values, and those tensors."""
    leaves, tree = pytree.tree_flatten(value)
    kinds = tuple((leaf.dtype, leaf.ndim) if isinstance(leaf, torch.Tensor) else (type(leaf), leaf) for leaf in leaves)
    return (tree, kinds), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def put_together(form: tuple[Any, ...], tensors: Sequence[Any]) -> Any:
    given = iter(tensors)
    return pytree.tree_unflatten([next(given) if isinstance(k, torch.dtype) else v for k, v in form[1]], form[0])


class Part:
    """Stands in for a submodule's `forward`. A call that is unlike those that were checked goes to that itself."""

    def __init__(self, module: Any, call: tuple[Any, ...], result: tuple[Any, ...]) -> None:
        self.module, self.call, self.result = module, call, result
        self.inputs: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {}  # each with its least and greatest shape
        self.ties: list[list[tuple[int, int]]] = []  # axes, by input, that had one size in every checked call
        self.outputs: list[str] = []
        self.batch, self.optimise = 0, True  # the most rows at a time, if its rows do not affect each other

    def attach(self, run: Run) -> None:
        self._native, self._run = self.module.forward, run
        self._ranks = [rank for kind, rank in self.result[1] if isinstance(kind, torch.dtype)]
        self.module.forward = self

    def _is_checked(self, form: tuple[Any, ...], shapes: list[tuple[int, ...]]) -> bool:
        if [kind for kind, _ in form[1]] != [kind for kind, _ in self.call[1]] or form != self.call:
            return False
        for shape, (least, greatest) in zip(shapes, self.inputs.values(), strict=True):
            sizes = list(zip(least, shape, greatest, strict=True))[bool(self.batch) :]
            if 0 in shape or not all(low <= size <= high for low, size, high in sizes):
                return False
        return all(len({shapes[number][axis] for number, axis in tie}) == 1 for tie in self.ties)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        form, tensors = taken_apart((args, kwargs))
        if not self._is_checked(form, [tuple(tensor.shape) or (1,) for tensor in tensors]):
            return self._native(*args, **kwargs)
        arrays = [np.ascontiguousarray(tensor.detach().numpy()) for tensor in tensors]
        if self.batch and len(arrays[0]) > self.batch:
            pieces = [
                self._run([a[at : at + self.batch] for a in arrays]) for at in range(0, len(arrays[0]), self.batch)
            ]
            answers = list(map(np.concatenate, zip(*pieces, strict=True)))
        else:
            answers = self._run(arrays)
        # A scalar has travelled with one axis, and one value a row with two.
        shaped = (a.reshape(a.shape[:rank]) for a, rank in zip(answers, self._ranks, strict=True))
        return put_together(self.result, list(map(torch.from_numpy, shaped)))

    def in_process(self, path: Path, threads: int) -> Run:
        session = open_session(path, level=0 if self.optimise else NO_OPTIMISATION, threads=threads, spins=False)
        return lambda arrays: session.run(self.outputs, dict(zip(self.inputs, arrays, strict=True)))

    def on_the_server(self, name: str) -> Run:
        import triton_python_backend_utils as pb_utils

        def run(arrays: list[Any]) -> list[Any]:
            sent = (array[:, None] if self.batch and array.ndim == 1 else array for array in arrays)
            inputs = list(map(pb_utils.Tensor, self.inputs, sent))
            reply = pb_utils.InferenceRequest(
                model_name=name, inputs=inputs, requested_output_names=self.outputs
            ).exec()
            if reply.has_error():
                raise RuntimeError(f"{name}: {reply.error().message()}")
            return [pb_utils.get_output_tensor_by_name(reply, output).as_numpy().copy() for output in self.outputs]

        return run


class Host:
    def __init__(self, model: Any, parts: Sequence[Part]) -> None:
        self.model, self.parts = model, parts

    def attach(self, folder: Path, config: dict[str, Any], threads: int) -> None:
        served = json.loads(config["parameters"].get("build_repo.parts", {}).get("string_value", "[]"))
        for number, part in enumerate(self.parts):
            path = folder / f"part{number}" / "model.onnx"
            part.attach(part.on_the_server(served[number]) if served else part.in_process(path, threads))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)
