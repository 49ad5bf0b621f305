"""Hash all that decides a model's artifacts: its weights, code, samples and tools. It runs in the worker."""

import ast
import hashlib
import importlib.util
import pickle
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from repo_builder.inspection import first_run
from repo_builder.inspection.loading import Loaded
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.onnx_session import onnx_files
from repo_builder.system import files, templating
from repo_builder.worker import capture
from repo_builder.worker.user_code import is_users, user_modules


class _Hasher(capture.Pickler):
    """Pickles the user's code by value, with the globals that it reads, and leaves out what differs by process."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        super().__init__(types.SimpleNamespace(write=self.digest.update), pickle.HIGHEST_PROTOCOL)

    def reducer_override(self, item: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
            content = item.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
            return str, (f"{item.dtype}{item.shape}{hashlib.sha256(content).hexdigest()}",), vars(item) or None
        if isinstance(item, OnnxFunction):
            return str, ([files.sha256(file) for file in onnx_files(item.path).values()],)
        reduced = super().reducer_override(item)
        if isinstance(item, type) and isinstance(reduced, tuple) and len(reduced) > 2:  # by value, with a random id
            return str, (item.__qualname__,), (item.__bases__, reduced[2])
        return reduced


def fingerprint(loaded: Loaded) -> str | None:
    """None for a model that cannot be pickled, and so cannot be known to be the same."""
    subject, samples = loaded.subject, loaded.samples
    # A model may read files or settings while it runs, so its answers count too.
    with capture.files_read() as read:
        native = first_run.first_call(subject, samples)
        try:
            answers = [native.call(sample.inputs) for sample in samples.items[:2]]
        except Exception:  # inspection says what is wrong
            return None
    hasher = _Hasher()
    try:
        for module in user_modules():
            cloudpickle.register_pickle_by_value(module)
        hasher.dump((subject.model, dict(subject.names), subject.hooks, subject.arguments, answers))
        hasher.dump([(drawn.layout, drawn.items) for drawn in (samples, loaded.raw)])
        sources = {*_user_sources(), *map(Path, read), *_own_sources()}
        hasher.dump(([files.sha256(path) for path in sorted(sources)], sys.version, sorted(_installed())))
    except Exception:
        return None
    return hasher.digest.hexdigest()


def _user_sources() -> set[Path]:
    """The user's modules, with those that are imported only when some branch runs."""
    found: set[Path] = set()
    waiting = [Path(str(module.__file__)) for module in user_modules()]
    while waiting:
        if (path := waiting.pop()) in found:
            continue
        found.add(path)
        if path.name == "__init__.py":
            waiting += path.parent.rglob("*.py")
        for name in _imported_by(path) - sys.modules.keys():
            spec = importlib.util.find_spec(name)
            if spec and spec.origin and is_users(spec.origin):
                waiting.append(Path(spec.origin))
    return found


def _imported_by(path: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}


def _own_sources() -> Iterator[Path]:
    yield from Path(__file__).parents[1].rglob("*.py")
    yield from files.files_in(templating.FOLDER)


def _installed() -> Iterator[str]:
    """Each installed package's name and version, from the name of its metadata folder."""
    return (path.name for entry in sys.path for path in Path(entry).glob("*.*-info"))
