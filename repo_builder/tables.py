"""Every source and backend, by name. Their modules are imported on use, so `--help` can list them."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

#: A model is offered to these from the last to the first, so the most general ones stand at the top.
SOURCES = {
    "function": "repo_builder.sources.function",
    "module": "repo_builder.sources.torch.module",
    "adapter": "repo_builder.sources.hub.adapters",
    "torchscript": "repo_builder.sources.torch.scripted",
    "program": "repo_builder.sources.torch.program",
    "onnx": "repo_builder.sources.onnx_file",
    "estimator": "repo_builder.sources.estimators",
    "tensorflow": "repo_builder.sources.tensorflow",
    "jax": "repo_builder.sources.jax",
    "generation": "repo_builder.sources.hub.generation",
    "folder": "repo_builder.sources.triton_folder",
    "pipeline": "repo_builder.sources.pipeline",
    "hub": "repo_builder.sources.hub",
}
#: Roughly from the quickest to load to the slowest.
BACKENDS = {
    "onnx": "repo_builder.backends.onnx",
    "fil": "repo_builder.backends.fil",
    "torchscript": "repo_builder.backends.torchscript",
    "aoti": "repo_builder.backends.aoti",
    "tensorrt": "repo_builder.backends.tensorrt",
    "ctranslate2": "repo_builder.backends.ctranslate2",
    "openvino": "repo_builder.backends.openvino",
    "continuous": "repo_builder.backends.continuous",
    "vllm": "repo_builder.backends.vllm",
    "python": "repo_builder.backends.python",
    "original": "repo_builder.backends.original",
    "pipeline": "repo_builder.backends.pipeline",
    "split": "repo_builder.backends.split",
}


class Table(Mapping[str, T]):
    """The value that each of these modules has under the name `attribute`."""

    def __init__(self, modules: Mapping[str, str], attribute: str) -> None:
        self._modules, self._attribute = modules, attribute

    def __getitem__(self, name: str) -> T:
        return getattr(importlib.import_module(self._modules[name]), self._attribute)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


def later(place: str, **settings: Any) -> Callable[..., Any]:
    """The function at "module:name", imported when it is called. Its module may import a framework at the top."""
    module, _, name = place.partition(":")
    return lambda *args: getattr(importlib.import_module(module), name)(*args, **settings)
