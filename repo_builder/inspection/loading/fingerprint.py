"""Hash all that decides a model's artifacts: its weights, code, samples and tools. It runs in the worker."""

import hashlib
import os
import pickle
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from repo_builder.inspection.loading import first_run, surroundings
from repo_builder.inspection.loading.loading import Loaded
from repo_builder.inspection.loading.widening import check_depth
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.onnx_session import onnx_files
from repo_builder.system import files, templating
from repo_builder.worker import capture
from repo_builder.worker.host import report
from repo_builder.worker.user_code import user_modules


class _Hasher(capture.Pickler):
    """Pickles the user's code by value, with the globals that it reads, and leaves out what differs by process."""

    def __init__(self, homes: Iterable[Path]) -> None:
        self.digest = hashlib.sha256()
        self._homes = sorted((f"{home}{os.sep}" for home in homes), key=len, reverse=True)
        super().__init__(types.SimpleNamespace(write=self.digest.update), pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, item: object) -> bytes | None:
        """A path within the project, as it would be in any checkout."""
        if isinstance(item, Path) or (type(item) is str and item.startswith(os.sep)):
            text = f"{item}{os.sep}"
            for home in self._homes:
                if text.startswith(home):
                    return text.removeprefix(home).encode(errors="replace")
        return None

    def reducer_override(self, item: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
            content = item.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
            return str, (f"{item.dtype}{item.shape}{hashlib.sha256(content).hexdigest()}",), vars(item) or None
        if isinstance(item, OnnxFunction):
            return str, ([item.by_row, *map(files.sha256, onnx_files(item.path).values())],)
        if isinstance(item, np.ndarray) and item.dtype.names:  # as a tree's nodes are, with any bytes between fields
            return str, ([item[name].copy() for name in item.dtype.names],)
        attributes = getattr(item, "__dict__", None)
        if isinstance(attributes, dict) and "_stop_words_id" in attributes:  # a memory address, in scikit-learn
            return str, (type(item), attributes | {"_stop_words_id": None})
        reduced = super().reducer_override(item)
        if isinstance(item, type) and isinstance(reduced, tuple) and len(reduced) > 2:  # by value, with a random id
            return str, (item.__qualname__,), (item.__bases__, reduced[2])
        return reduced


def fingerprint(loaded: Loaded) -> str | None:
    """None for a model that cannot be pickled, and so cannot be known to be the same."""
    loaded_model = loaded.loaded_model
    samples = loaded.samples
    homes = {Path.cwd(), *(Path(str(module.__file__)).parent for module in user_modules())}
    hasher = _Hasher(homes - {Path(os.sep)})
    try:
        # A model may read files or settings while it runs, so its answers count too.
        with capture.files_read() as read, surroundings.variables_read() as variables:
            native = first_run.first_call(loaded_model, samples)
            for sample in samples.items:
                answer = native.call(sample.inputs)
                check_depth(answer, "the model's result")
                hasher.dump(answer)
                hasher.clear_memo()
                report()
        for module in user_modules():
            cloudpickle.register_pickle_by_value(module)
        model = loaded_model.source.identity(native, samples.items[0].inputs)
        hasher.dump(
            (
                model,
                dict(loaded_model.io.names),
                loaded_model.code.hooks,
                loaded_model.code.arguments,
                loaded_model.origin,
                loaded_model.samples.made_up,
            )
        )
        hasher.dump([(drawn.layout, drawn.items) for drawn in (samples, loaded.raw)])
        our_code = [files.sha256(path) for path in sorted(_own_sources())]
        hasher.dump((surroundings.digest(read, variables), our_code, sys.version))
    except Exception:  # if the model is at fault, inspection says how
        return None
    return hasher.digest.hexdigest()


def _own_sources() -> Iterator[Path]:
    yield from Path(__file__).parents[2].rglob("*.py")
    yield from files.files_in(templating.FOLDER)
