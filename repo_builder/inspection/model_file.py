"""Load the user's model file, or the objects that stand in for one."""

import functools
import importlib.machinery
import importlib.util
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.inspection import flags
from repo_builder.interfaces import Source, Subject
from repo_builder.options import BuildOptions
from repo_builder.options.flags import Parser
from repo_builder.sources import SOURCES
from repo_builder.worker.user_code import running

HOOKS = ("get_verify_function", "get_metric", "get_preprocess", "get_postprocess")


@dataclass(frozen=True)
class InMemory:
    """A model and its samples from the caller's process."""

    pickled: bytes
    search_path: tuple[str, ...]


def check_source(source: Path | InMemory, options: BuildOptions) -> None:
    for flag, path in (("--model", source), ("--dataloader", options.dataloader)):
        if isinstance(path, Path) and not path.is_file():
            raise UsageError(
                f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give {flag} a Python file."
            )
    if isinstance(source, Path) and source.suffix.lower() in (".onnx", ".pt", ".pth", ".plan", ".safetensors"):
        raise UsageError(
            f"--model takes a Python file, not {source.name}. Write one whose get_model() returns that model."
        )


def load_subject(source: Path | InMemory, options: BuildOptions) -> Subject:
    if isinstance(source, InMemory):
        sys.path[:0] = source.search_path
        with running("the model could not be passed to the worker", "Put it in a model file instead."):
            given, samples = pickle.loads(source.pickled)
        model, kind, names = _prepare(given, Path.cwd())
        return Subject(model, kind, samples, names=names)

    modules, get_model, get_samples = _open(source, options.dataloader)
    functions = [get_model, get_samples]
    (model_arguments, sample_arguments), notes = flags.parse(_parser(modules, functions), functions, options)
    with running("get_model() failed"):
        given = get_model(**model_arguments)
    model, kind, names = _prepare(given, source.parent)
    triples = not hasattr(modules[-1], "get_dataloader")
    with running(f"{get_samples.__name__}() failed"):
        loader = get_samples(**sample_arguments)
        if callable(loader) and not isinstance(loader, Iterable):
            loader = loader()
    hooks = {}
    for name in HOOKS:
        if owner := next((module for module in modules if hasattr(module, name)), None):
            with running(f"{name}() failed"):
                hooks[name] = getattr(owner, name)()
            if not callable(hooks[name]):
                raise UsageError(f"{name}() returned {type(hooks[name]).__name__}. It must return a function.")
    return Subject(model, kind, loader, triples, names, hooks, modules[0], model_arguments, tuple(notes))


def flag_help(path: Path, dataloader: Path | None) -> str:
    modules, *functions = _open(path, dataloader)
    return _parser(modules, functions).format_help()


def declared_options(path: Path, options: BuildOptions) -> set[str]:
    modules, *functions = _open(path, options.dataloader)
    return flags.declared(_parser(modules, functions), functions, options)


def _parser(modules: list[ModuleType], functions: list[Callable[..., Any]]) -> Parser:
    with running("the model file's flags could not be set up"):
        return flags.make_parser(functions, [m.update_argparser for m in modules if hasattr(m, "update_argparser")])


@functools.cache  # a file may be asked for its flags before it is loaded
def _open(path: Path, dataloader: Path | None) -> tuple[list[ModuleType], Callable[..., Any], Callable[..., Any]]:
    sys.argv = [str(path)]
    modules = [_import_file(file) for file in dict.fromkeys([path, dataloader or path])]
    get_model = getattr(modules[0], "get_model", None)
    if not callable(get_model):
        raise UsageError(
            f"{path} defines no get_model(). Add `def get_model(): ...`, returning a torch module, a function on "
            "NumPy arrays, or the path of an ONNX or TorchScript file."
        )
    get_samples = getattr(modules[-1], "get_dataloader", None) or getattr(modules[-1], "get_dataloader_fn", None)
    if not callable(get_samples):
        raise UsageError(
            f"{dataloader or path} defines no get_dataloader(). Add `def get_dataloader(): ...`, returning an "
            "iterable of samples, or name a file that has one with --dataloader."
        )
    return modules, get_model, get_samples


def _import_file(path: Path) -> ModuleType:
    """Import a file under its own name, so that its neighbours can import it too, unless a library has that name."""
    name, folder = path.stem, str(path.parent)
    with running(f"{path.name} could not be imported"):
        found = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
        ours = found is not None and found.origin is not None and Path(found.origin).resolve() == path.resolve()
        if ours and name in sys.modules:
            return sys.modules[name]
        shadows = found is not None and found.origin is not None and not ours
        sys.path.insert(len(sys.path) if shadows else 0, folder)
        if shadows or not name.isidentifier() or name == "__main__":
            name = "model_file_" + "".join(c if c.isalnum() else "_" for c in name)
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # Bytecode is keyed on whole-second times, so a quick edit could be missed. It would litter, too.
        sys.dont_write_bytecode = True
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _prepare(given: Any, folder: Path) -> tuple[Any, Source, dict[str, list[str]]]:
    """The callable model, its source, and the tensor names that came with it."""
    names = {}
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping):
        given, raw = given
        if odd := raw.keys() - {"inputs", "outputs"}:
            raise UsageError(f'get_model() returned names under {min(odd)!r}. Use "inputs" and "outputs".')
        names = {side: [items] if isinstance(items, str) else list(items) for side, items in raw.items()}
    if isinstance(given, (str, os.PathLike)):
        given = next((p.absolute() for p in (Path(given), folder / given) if p.is_file()), os.fspath(given))
    for name in reversed(list(SOURCES)):
        if (model := SOURCES[name].open(given)) is not None:
            return model, SOURCES[name], names
    if isinstance(given, str):
        raise UsageError(f"{Path(given).absolute()} does not exist. Give the path of an ONNX or TorchScript file.")
    raise UsageError(
        f"the model is {'a class' if isinstance(given, type) else type(given).__name__}, which cannot be served. "
        "Return a torch module, a function on NumPy arrays, or the path of an ONNX or TorchScript file."
    )
