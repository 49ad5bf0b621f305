"""`connect`: call a served model as if it were the native one."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from repo_builder.client import generation
from repo_builder.client.sequence import Conversation, without_states
from repo_builder.errors import UsageError
from repo_builder.options.values import above_zero, boolean, checked, path
from repo_builder.runtime import frames, structure
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, Node, StructureError
from repo_builder.triton.access import Access, parse_headers
from repo_builder.triton.client import Client, Model, RequestError, numpy_type
from repo_builder.triton.config import layout_of


def connect(
    url: str,
    name: str,
    *,
    version: int | str | None = None,
    timeout: float = 600.0,
    headers: Mapping[str, str] | None = None,
    tls: bool = False,
    ca_cert: str | os.PathLike[str] | None = None,
    client_cert: str | os.PathLike[str] | None = None,
    client_key: str | os.PathLike[str] | None = None,
) -> ServedModel:
    """Connect to a model on any Triton. `url` is a gRPC address, or HTTP if it starts with http:// or https://.

    `timeout` is for each call, in seconds. The rest are as the flags of `build-repo check`.
    """
    lines = parse_headers(f"{key}: {value}" for key, value in (headers or {}).items())
    authority, certificate, key = (path(file) if file else None for file in (ca_cert, client_cert, client_key))
    access = Access(checked("tls", tls, boolean), authority, certificate, key, lines)
    return ServedModel(
        find_model(Client(url, checked("timeout", timeout, above_zero), access), name, str(version or ""))
    )


def find_model(client: Client, name: str, version: str = "") -> Model:
    try:
        return client.model(name, version)
    except RequestError as error:
        try:
            ready = ", ".join(sorted(model for model, fault in client.states().items() if not fault)) or "none"
        except RequestError:
            ready = "not listed"
        raise UsageError(f"{client.url} does not serve {name} ({error}). Its models: {ready}.") from error


class ServedModel(AbstractContextManager["ServedModel"]):
    """Called like the native model, from any number of threads. Tensors in give tensors out; arrays give arrays."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._layout = layout_of(model.config) or _plain_layout(model)
        if self._layout["version"] > structure.LAYOUT_VERSION:
            raise UsageError(f"{model.name} was built by a newer build-repo. Upgrade build-repo to call it.")
        self._layout = without_states(self._layout)
        self._prompt_name = self._layout.get("generation", {}).get("takes")
        self._dtypes = {tensor.name: np.dtype(numpy_type(tensor.data_type)) for tensor in model.config.input}
        self._forms = self._stated_forms()

    def _stated_forms(self) -> dict[str, frames.Form]:
        """By argument, how an estimator's cells travel."""
        call, stated = self._layout["call"], self._layout.get("columns", {})
        return {
            key: frames.Form.from_stated(self._dtypes[node["name"]].name, stated[key])
            for key, node in zip(call["keys"], call["items"], strict=True)
            if key in stated
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if takes := self._prompt_name:
            if len(prompts := [*args, *([kwargs.pop(takes)] if takes in kwargs else [])]) != 1:
                raise UsageError(f"{self._model.name} generates text. Pass one prompt, or a list of them.")
            return generation.text(self._model, takes, prompts[0], kwargs)
        if self._model.keeps_state:
            raise UsageError(f"{self._model.name} keeps state. Call it within `with served.sequence() as step:`.")
        return self._call(self._infer, *args, **kwargs)

    def stream(self, prompt: Any, **settings: Any) -> Iterator[str]:
        """Generated text, piece by piece. Closing it cancels the request. `settings` are such as `max_tokens`."""
        if not (takes := self._prompt_name):
            raise UsageError(f"{self._model.name} generates no text. Call it directly.")
        return generation.pieces(self._model, generation.request(takes, prompt, {**settings, "stream": True}))

    @contextlib.contextmanager
    def sequence(self) -> Iterator[Callable[..., Any]]:
        """One sequence, from a state of zeros. What this yields is called like the model, without its state."""
        if not self._model.keeps_state:
            raise UsageError(f"{self._model.name} keeps no state. Call it directly, or build it with --state.")
        with contextlib.closing(Conversation(self._model)) as conversation:
            yield functools.partial(self._call, conversation.send)

    def _call(self, infer: Callable[[Arrays], Arrays], /, *args: Any, **kwargs: Any) -> Any:
        inputs, as_torch = self._flatten(args, kwargs)
        outputs = infer(inputs)
        lead = inputs.get(self._layout.get("rows_from", ""))

        def leaf(node: Node) -> Any:
            array = outputs[node["name"]]
            if node.get("squeezed") and lead is not None and len(lead) == 1:  # as the native model does
                node, array = {**node, "rank": node["rank"] - 1}, array[0, ...]
            return structure.from_array(node, array, as_torch=as_torch and node["form"] == "torch")

        return structure.rebuild(self._layout["result"], leaf, {})

    def profile(self, /, *args: Any, **kwargs: Any) -> tuple[float, dict[str, Any]]:
        """Repeat this call for about a second. Returns its median latency in ms, and a dict of details.

        With no arguments it sends a sample that the build saved or, where this machine has none, zeros.
        """
        from repo_builder.client.profile import profile

        if self._prompt_name:
            raise UsageError(f"{self._model.name} generates text, so one latency says little. Run build-repo compare.")
        return profile(self._model, self._infer, self._flatten(args, kwargs)[0] if args or kwargs else None)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arrays, bool]:
        parameters, call = self._layout["parameters"], self._layout["call"]
        try:
            if len(args) == 1 and not kwargs and frames.is_frame(args[0]):
                bound = self._columns(args[0])
            else:
                bound = {name: self._cells(name, v) for name, v in structure.bind(parameters, args, kwargs).items()}
            arguments = structure.with_defaults(parameters, call, bound)
            inputs = structure.flatten(call, arguments, "")
            for node, value, where in structure.leaves(call, arguments, ""):
                given, dtype = inputs[node["name"]], self._dtypes[node["name"]]
                # A Python number has no width of its own. A tensor does, and changing it could lose data.
                fits = (
                    np.can_cast(given.dtype, dtype, "same_kind")
                    if type(value) in (bool, int, float)
                    else given.dtype == dtype
                )
                if not fits:
                    raise StructureError(f"{where} is {given.dtype}, but the model takes {dtype}")
                inputs[node["name"]] = given.astype(dtype, copy=False)
        except StructureError as error:
            raise UsageError(
                f"cannot call {self._model.name}: {error}. Pass arguments like the build's samples."
            ) from None
        return inputs, _holds_torch(arguments)

    def _cells(self, name: str, value: Any) -> Any:
        """One argument of an estimator, as its tensor. A column of strings alone is taken to be that already."""
        if not (form := self._forms.get(name)):
            return value
        if frames.is_series(value):
            return frames.to_tensor(value, form, name)
        if form.tensor == "object" and isinstance(value, (list, np.ndarray)):
            cells = np.array(value, object)
            kind = structure.string_kind(cells)
            if kind is None or (kind == "str" and cells.ndim > 1):
                return frames.to_tensor(cells, form, name)
        return value

    def _columns(self, frame: Any) -> dict[str, Any]:
        """A DataFrame as arguments: the columns that they name, or all of it for a model that takes one matrix."""
        call, columns = self._layout["call"], frames.columns_in(frame)
        nodes = {key: node for key, node in zip(call["keys"], call["items"], strict=True) if node["type"] == "tensor"}
        arguments = {}
        for key, node in nodes.items():
            if key not in columns and (len(nodes), node["rank"]) != (1, 2):
                raise StructureError(f"the DataFrame has no column {key}")
            values, dtype = columns[key] if key in columns else frame.to_numpy(), self._dtypes[node["name"]]
            if key in self._forms:
                arguments[key] = frames.to_tensor(values, self._forms[key], key)
            elif dtype.kind != "O":
                arguments[key] = frames.to_tensor(values, frames.Form(dtype.name), key)
            else:
                arguments[key] = frames.as_text(values) if key in columns else values
        return arguments

    def _infer(self, inputs: Arrays) -> Arrays:
        """Rows are independent wherever there is batching, so a call with too many goes in pieces."""
        limit = self._model.config.max_batch_size
        if self._layout.get("by_row") and (rows := shared_rows(inputs) or 0) > 1:
            return join(self._model.together([take_rows(inputs, row, row + 1) for row in range(rows)]))
        if not limit or self._layout.get("whole_calls") or (rows := shared_rows(inputs) or 0) <= limit:
            return self._model(inputs)
        return join(self._model.together([take_rows(inputs, at, at + limit) for at in range(0, rows, limit)]))

    def close(self) -> None:
        self._model.client.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _holds_torch(value: Any) -> bool:
    return structure.is_torch(value) or any(map(_holds_torch, (structure.members(value) or {}).values()))


def _plain_layout(model: Model) -> Node:
    """A model that we did not build takes its inputs in order or by name, and returns a dict of its outputs."""

    def tree(tensors: Any) -> Node:
        batched = model.config.max_batch_size > 0
        ranks = {t.name: 1 if model.is_column(t) else len(t.dims) + batched for t in tensors}
        items = [{"type": "tensor", "name": name, "form": "torch", "rank": rank} for name, rank in ranks.items()]
        return {"type": "dict", "keys": list(ranks), "items": items}

    call, result = tree(model.config.input), tree(model.config.output)
    parameters: Node = {"positional": call["keys"], "rest": None, "defaults": {}}
    return {"version": 1, "parameters": parameters, "call": call, "result": result}
