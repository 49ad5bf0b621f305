"""Load the user's model file, or the objects that stand in for one."""

import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import flags, opening, sample_files
from repo_builder.inspection.loading.sample_files import drawing
from repo_builder.interfaces import AdoptedFolder, GivenSamples, Interface, LoadedModel, ModelCode
from repo_builder.options import BuildOptions
from repo_builder.options.flags import Parser
from repo_builder.runtime.frames import is_frame
from repo_builder.sources import SOURCES
from repo_builder.worker.user_code import running

HOOKS = ("get_verify_function", "get_metric", "get_preprocess", "get_postprocess")
NO_DATALOADER = (
    "defines no get_dataloader(). Add `def get_dataloader(): ...`, returning an iterable of samples, or name a file "
    "of them with --dataloader."
)
_NOT_MODELS = {
    ".plan": "which cannot be judged without the model that it was made from. Give that, and this as a --candidate",
    ".safetensors": "which holds only weights. Give its Hugging Face folder, or a Python file that loads it",
    ".bin": "which holds only weights. Give its Hugging Face folder, or a Python file that loads it",
    ".ckpt": "which holds only weights. Give a Python file whose get_model() loads it",
}


@dataclass(frozen=True)
class InMemory:
    """A model and its samples from the caller's process."""

    pickled: bytes
    search_path: tuple[str, ...]


@dataclass(frozen=True)
class _Code:
    """The user's Python files, if there are any: the model's, and then the samples'."""

    modules: list[ModuleType]
    get_model: Callable[..., Any] | None
    get_samples: Callable[..., Any] | None

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [function for function in (self.get_model, self.get_samples) if function]


Given = Path | str | InMemory | AdoptedFolder  # a str is a name on the Hub


def check_source(source: Given, options: BuildOptions) -> None:
    if isinstance(source, Path) and not source.exists():
        hub = " For a model on the Hugging Face Hub, write hf:NAME." * (not is_saved_model(source))
        raise UsageError(f"{source} does not exist. Give --model a saved model or a Python file.{hub}")
    if options.dataloader and not options.dataloader.exists():
        raise UsageError(f"{options.dataloader} does not exist. Give --dataloader a file of samples, or a Python file.")
    if options.dataloader and sample_files.holds_data(options.dataloader):
        sample_files.reader_of(options.dataloader)  # refuses an unknown suffix, before the model is loaded
    if isinstance(source, Path) and source.is_file() and source.suffix.lower() in _NOT_MODELS:
        raise UsageError(f"--model cannot take {source.name}, {_NOT_MODELS[source.suffix.lower()]}.")
    if isinstance(source, Path) and not is_saved_model(source) and source.suffix.lower() not in (".py", ""):
        endings = ", ".join(dict.fromkeys(suffix for own in SOURCES.values() for suffix in own.suffixes))
        raise UsageError(f"--model cannot take {source.name}. Its name must end in .py, or in one of {endings}.")


def is_saved_model(given: Given) -> bool:
    if not isinstance(given, Path):
        return True
    return given.is_dir() or any(given.suffix.lower() in source.suffixes for source in SOURCES.values())


def load_model(source: Given, options: BuildOptions) -> LoadedModel:
    """Its samples are the user's, if any code gives them."""
    code = _open(source if isinstance(source, (Path, str)) else None, options.dataloader)
    arguments, notes = flags.parse(_parser(code), code.functions, options)
    given: Any = source
    loader: Any = None
    folder, model_arguments = Path.cwd(), {}
    if isinstance(source, InMemory):
        sys.path[:0] = source.search_path
        with running("the model could not be passed to the worker", "Put it in a model file instead."):
            given, loader = pickle.loads(source.pickled)
    elif code.get_model and isinstance(source, Path):
        folder, model_arguments = Path(source).parent, arguments[0]
        with running("get_model() failed"):
            given = code.get_model(**model_arguments)
    model, kind, names = opening.opened(given, folder, options)
    has_loader, triples = loader is not None, False
    if code.get_samples and not has_loader:
        has_loader, triples = True, not hasattr(code.modules[-1], "get_dataloader")
        with running(f"{code.get_samples.__name__}() failed"):
            loader = code.get_samples(**arguments[-1])
            if callable(loader) and not isinstance(loader, Iterable):
                loader = loader()
        if is_frame(loader):
            loader = drawing.from_frame(loader, options)
    hooks = {}
    for name in HOOKS:
        if owner := next((module for module in code.modules if hasattr(module, name)), None):
            with running(f"{name}() failed"):
                hooks[name] = getattr(owner, name)()
            if not callable(hooks[name]):
                raise UsageError(f"{name}() returned {type(hooks[name]).__name__}. It must return a function.")
    module = code.modules[0] if code.get_model else None
    loaded_model = LoadedModel(
        model,
        kind,
        GivenSamples(loader, triples, has_loader),
        notes=tuple(notes),
        code=ModelCode(module, model_arguments, hooks),
        io=Interface(names),
    )
    with running(f"{kind.noun} could not be set up"):
        loaded_model = kind.adapt(loaded_model, options)
    if options.task and not loaded_model.judging.judge:
        raise UsageError(
            f"--task is for a Hugging Face folder, name or pipeline, and this is {kind.noun}. Leave it out."
        )
    return loaded_model


def flag_help(path: Path | str, dataloader: Path | None) -> str:
    return _parser(_open(path, dataloader)).format_help()


def _parser(code: _Code) -> Parser:
    updates = [module.update_argparser for module in code.modules if hasattr(module, "update_argparser")]
    with running("the model file's flags could not be set up"):
        return flags.make_parser(code.functions, updates)


def _open(given: Path | str | None, dataloader: Path | None) -> _Code:
    path = given if isinstance(given, Path) and not is_saved_model(given) else None
    holds_data = bool(dataloader and sample_files.holds_data(dataloader))
    loader_file = None if holds_data else dataloader or path
    sys.argv = [str(path or dataloader or "build-repo")]
    modules = [_import_file(file) for file in dict.fromkeys([path, loader_file]) if file]
    get_model, get_samples = getattr(modules[0], "get_model", None) if path else None, None
    if path and not callable(get_model):
        raise UsageError(f"{path} defines no get_model(). Add `def get_model(): ...`, returning {opening.MODELS}.")
    if loader_file:
        get_samples = getattr(modules[-1], "get_dataloader", None) or getattr(modules[-1], "get_dataloader_fn", None)
    if loader_file and dataloader and not callable(get_samples):
        raise UsageError(f"{dataloader} {NO_DATALOADER}")
    return _Code(modules, get_model, get_samples if callable(get_samples) else None)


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
