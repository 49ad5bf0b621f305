"""Load the user's model file, or the objects that stand in for one."""

import importlib.machinery
import importlib.util
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.inspection.loading import flags, opening, sample_files
from repo_builder.inspection.loading.sample_files import drawing
from repo_builder.interfaces import AdoptedFolder, GivenSamples, Interface, LoadedModel, ModelCode
from repo_builder.interfaces.pipeline import Pipeline
from repo_builder.options import BuildOptions, ModelOptions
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
    get_model: Callable[..., object] | None
    get_samples: Callable[..., object] | None

    @property
    def functions(self) -> list[Callable[..., object]]:
        return [function for function in (self.get_model, self.get_samples) if function]


Given = Path | str | InMemory | AdoptedFolder | Pipeline  # a str is a name on the Hub


def check_source(source: Given, options: ModelOptions) -> None:
    """Refuse what the files' names alone show to be wrong, before a worker starts."""
    if isinstance(source, Path) and not source.exists():
        message = f"{source} does not exist. Give --model a saved model or a Python file."
        if not is_saved_model(source):
            message += " For a model on the Hugging Face Hub, write hf:NAME."
        raise UsageError(message)
    if options.dataloader and not options.dataloader.exists():
        raise UsageError(f"{options.dataloader} does not exist. Give --dataloader a file of samples, or a Python file.")
    if options.dataloader and sample_files.holds_data(options.dataloader):
        sample_files.reader_of(options.dataloader)  # refuses an unknown suffix
    if isinstance(source, Path):
        _check_suffix(source)


def _check_suffix(path: Path) -> None:
    suffix = path.suffix.lower()
    if path.is_file() and suffix in _NOT_MODELS:
        raise UsageError(f"--model cannot take {path.name}, {_NOT_MODELS[suffix]}.")
    if not is_saved_model(path) and suffix not in (".py", ""):
        endings = ", ".join(dict.fromkeys(ending for source in SOURCES.values() for ending in source.suffixes))
        raise UsageError(f"--model cannot take {path.name}. Its name must end in .py, or in one of {endings}.")


def is_saved_model(given: Given) -> bool:
    if not isinstance(given, Path):
        return True
    return given.is_dir() or any(given.suffix.lower() in source.suffixes for source in SOURCES.values())


def load_model(source: Given, options: BuildOptions) -> LoadedModel:
    """Its samples are the user's, if any code gives them."""
    code = _open(source if isinstance(source, (Path, str)) else None, options.dataloader)
    arguments, notes = flags.parse(_parser(code), code.functions, options)
    given: object = source
    loader = None
    folder = Path.cwd()
    model_arguments = {}
    if isinstance(source, InMemory):
        sys.path[:0] = source.search_path
        with running("the model could not be passed to the worker", "Put it in a model file instead."):
            given, loader = pickle.loads(source.pickled)
    elif code.get_model and isinstance(source, Path):
        folder = source.parent
        model_arguments = arguments[0]
        with running("get_model() failed"):
            given = code.get_model(**model_arguments)
    model, kind, names = opening.opened(given, folder, options)

    if loader is not None:
        samples = GivenSamples(loader)
    elif code.get_samples:
        samples = _call_dataloader(code.get_samples, code.modules[-1], arguments[-1], options)
    else:
        samples = GivenSamples((), has_loader=False)
    module = code.modules[0] if code.get_model else None
    model_code = ModelCode(module, model_arguments, _hooks(code.modules))
    loaded_model = LoadedModel(model, kind, samples, notes=tuple(notes), code=model_code, io=Interface(names))
    with running(f"{kind.noun} could not be set up"):
        loaded_model = kind.adapt(loaded_model, options)
    if options.task and not loaded_model.judging.judge:
        raise UsageError(
            f"--task is for a Hugging Face folder, name or pipeline, and this is {kind.noun}. Leave it out."
        )
    return loaded_model


def _call_dataloader(
    get_samples: Callable[..., Any], module: ModuleType, arguments: Mapping[str, object], options: ModelOptions
) -> GivenSamples:
    with running(f"{get_samples.__name__}() failed"):
        loader = get_samples(**arguments)
        if callable(loader) and not isinstance(loader, Iterable):
            loader = loader()
    if is_frame(loader):
        loader = drawing.from_frame(loader, options)
    return GivenSamples(loader, yields_triples=not hasattr(module, "get_dataloader"))  # but get_dataloader_fn


def _hooks(modules: Sequence[ModuleType]) -> dict[str, Callable[..., object]]:
    """What get_metric() and its like return, each from the first file that defines it."""
    hooks = {}
    for name in HOOKS:
        module = next((module for module in modules if hasattr(module, name)), None)
        if module is None:
            continue
        with running(f"{name}() failed"):
            hook = getattr(module, name)()
        if not callable(hook):
            raise UsageError(f"{name}() returned {type(hook).__name__}. It must return a function.")
        hooks[name] = hook
    return hooks


def flag_help(path: Path | str, dataloader: Path | None) -> str:
    return _parser(_open(path, dataloader)).format_help()


def _parser(code: _Code) -> Parser:
    updates = [module.update_argparser for module in code.modules if hasattr(module, "update_argparser")]
    with running("the model file's flags could not be set up"):
        return flags.make_parser(code.functions, updates)


def _open(given: Path | str | None, dataloader: Path | None) -> _Code:
    path = given if isinstance(given, Path) and not is_saved_model(given) else None
    loader_file = dataloader or path
    if dataloader and sample_files.holds_data(dataloader):
        loader_file = None
    sys.argv = [str(path or dataloader or "build-repo")]  # the file may parse these when it is imported
    modules = [_import_file(file) for file in dict.fromkeys([path, loader_file]) if file]
    get_model = get_samples = None
    if path:
        get_model = getattr(modules[0], "get_model", None)
        if not callable(get_model):
            raise UsageError(f"{path} defines no get_model(). Add `def get_model(): ...`, returning {opening.MODELS}.")
    if loader_file:
        get_samples = getattr(modules[-1], "get_dataloader", None) or getattr(modules[-1], "get_dataloader_fn", None)
        if not callable(get_samples):
            if dataloader:
                raise UsageError(f"{dataloader} {NO_DATALOADER}")
            get_samples = None  # the samples may yet be made up
    return _Code(modules, get_model, get_samples)


def _import_file(path: Path) -> ModuleType:
    """Import a file under its own name, so that its neighbours can import it too, unless a library has that name."""
    name = path.stem
    is_importable = name.isidentifier() and name != "__main__"
    with running(f"{path.name} could not be imported"):
        namesake = _origin_of(name) if is_importable else None
        if namesake == path.resolve() and name in sys.modules:
            return sys.modules[name]
        shadows = namesake not in (None, path.resolve())
        if shadows:
            sys.path.append(str(path.parent))
        else:
            sys.path.insert(0, str(path.parent))
        if shadows or not is_importable:
            name = "model_file_" + "".join(letter if letter.isalnum() else "_" for letter in name)
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        # Bytecode is keyed on whole-second times, so a quick edit could be missed. It would litter, too.
        sys.dont_write_bytecode = True
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _origin_of(name: str) -> Path | None:
    """Where `import name` would now lead."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).resolve()
