"""`connect`: call a served model as if it were the native one."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from repo_builder.client import generation
from repo_builder.client.arguments import Arguments
from repo_builder.client.sequence import Conversation, without_states
from repo_builder.errors import UsageError
from repo_builder.options.values import above_zero, boolean, checked, path
from repo_builder.runtime import structure
from repo_builder.runtime.rows import join, shared_rows, take_rows
from repo_builder.runtime.structure import Arrays, Node
from repo_builder.triton.access import Access, parse_headers
from repo_builder.triton.client import Client, Model, RequestError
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
        self._arguments = Arguments(model, self._layout)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if takes := self._prompt_name:
            prompts = list(args)
            if takes in kwargs:
                prompts.append(kwargs.pop(takes))
            if len(prompts) != 1:
                raise UsageError(f"{self._model.name} generates text. Pass one prompt, or a list of them.")
            return generation.text(self._model, takes, prompts[0], kwargs)
        if self._model.keeps_state:
            raise UsageError(f"{self._model.name} keeps state. Call it within `with served.sequence() as step:`.")
        return self._call(self._infer, *args, **kwargs)

    def stream(self, prompt: object, **settings: object) -> Iterator[str]:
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

    def _call(self, infer: Callable[[Arrays], Arrays], /, *args: object, **kwargs: object) -> Any:
        inputs, as_torch = self._arguments.as_tensors(args, kwargs)
        outputs = infer(inputs)
        lead = inputs.get(self._layout.get("rows_from", ""))

        def leaf(node: Node) -> object:
            array = outputs[node["name"]]
            if node.get("squeezed") and lead is not None and len(lead) == 1:  # as the native model does
                node = {**node, "rank": node["rank"] - 1}
                array = array[0, ...]
            return structure.from_array(node, array, as_torch=as_torch and node["form"] == "torch")

        return structure.rebuild(self._layout["result"], leaf, {})

    def profile(self, /, *args: object, **kwargs: object) -> tuple[float, dict[str, Any]]:
        """Repeat this call for about a second. Returns its median latency in ms, and a dict of details.

        With no arguments it sends a sample that the build saved or, where this machine has none, zeros.
        """
        from repo_builder.client.profile import profile

        if self._prompt_name:
            raise UsageError(f"{self._model.name} generates text, so one latency says little. Run build-repo compare.")
        inputs = None
        if args or kwargs:
            inputs, _ = self._arguments.as_tensors(args, kwargs)
        return profile(self._model, self._infer, inputs)

    def _infer(self, inputs: Arrays) -> Arrays:
        """Rows are independent wherever there is batching, so a call with too many goes in pieces."""
        limit = self._model.config.max_batch_size
        if self._layout.get("by_row"):
            limit = 1
        elif self._layout.get("whole_calls"):
            limit = 0
        rows = shared_rows(inputs) or 0
        if not limit or rows <= limit:
            return self._model(inputs)
        pieces = [take_rows(inputs, start, start + limit) for start in range(0, rows, limit)]
        return join(self._model.together(pieces))

    def close(self) -> None:
        self._model.client.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _plain_layout(model: Model) -> Node:
    """A model that we did not build takes its inputs in order or by name, and returns a dict of its outputs."""

    def rank_of(tensor: Any) -> int:
        if model.is_column(tensor):
            return 1
        if model.config.max_batch_size:
            return 1 + len(tensor.dims)
        return len(tensor.dims)

    def tree(tensors: Any) -> Node:
        ranks = {tensor.name: rank_of(tensor) for tensor in tensors}
        items = [{"type": "tensor", "name": name, "form": "torch", "rank": rank} for name, rank in ranks.items()]
        return {"type": "dict", "keys": list(ranks), "items": items}

    call, result = tree(model.config.input), tree(model.config.output)
    parameters: Node = {"positional": call["keys"], "rest": None, "defaults": {}}
    return {"version": 1, "parameters": parameters, "call": call, "result": result}
