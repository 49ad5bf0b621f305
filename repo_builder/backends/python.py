"""The native code itself, on Triton's `python` backend."""

import ast
import inspect
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import ModuleType

from repo_builder import runtime
from repo_builder.backends import engines
from repo_builder.backends.requirements import requirements
from repo_builder.domain import Settings
from repo_builder.interfaces import Backend, ConversionError, Job, Limits, Making, Packaging, Recipe, TextGenerator
from repo_builder.options.secrets import is_secret
from repo_builder.options.values import flag
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import DTYPES, Node
from repo_builder.system import templating
from repo_builder.worker import capture, sample_code
from repo_builder.worker.portable import Sources
from repo_builder.worker.user_code import user_modules

_RUNTIME_FILES = (
    "__init__.py",
    "loading.py",
    "native.py",
    "numpy2_fix.py",
    "ragged.py",
    "request_limits.py",
    "serving.py",
    "states.py",
    "source_code.py",
    "structure.py",
    "values.py",
)
_TEMPLATE_DEFAULTS: dict[str, object] = {
    "pads_to": None,
    "request_check": None,
    "files": {},
    "without_torch": False,
    "secrets": {},
    "has_parts": False,
    "allows_tf32": False,
}


def _write_files(job: Job, content: NativeModel | Recipe | TextGenerator) -> list[str]:
    if isinstance(content, TextGenerator):
        engines.with_transformers(job, content)
        return []
    if isinstance(content, Recipe):
        return _write_recipe(job, content)
    # The very object that gave the reference answers, with the user's classes and functions inside the pickle.
    # A model with no Python file has no second route, so this one must suit a server with another Python.
    sources = None if job.network.loaded_model.code.module else Sources()
    imported = capture.dump((content.model, content.classes), job.folder / "model.pkl", sources)
    has_bytecode = not sources or sources.has_bytecode
    write_pickled(
        job.folder,
        job.signature.layout,
        imported,
        has_bytecode,
        uses_torch="torch" in imported,
        request_check=job.network.loaded_model.io.request_check,
        allows_tf32=job.precision == "tf32",
    )
    return []


def write_pickled(
    folder: Path, layout: Node, imported: Iterable[str], has_bytecode: bool = True, **values: object
) -> None:
    """Write all else that a version folder with a model.pkl needs. `values` are for the template of its model.py."""
    python = sys.version_info[:2] if has_bytecode else None  # the only version that can load it
    _write_code(folder / "code", model_file=None)
    _write_glue(folder, layout, imported, {"route": "pickle", "python": python, **values})


def _write_recipe(job: Job, recipe: Recipe) -> list[str]:
    arguments = {name: str(value) if isinstance(value, Path) else value for name, value in recipe.arguments.items()}
    # The folder gets published. So a secret comes from the server's environment, if it is in the build's.
    secrets = {name: f"BUILD_REPO_{name.upper()}" for name, value in arguments.items() if is_secret(name, value)}
    arguments = _without(secrets, arguments, recipe.module)
    try:
        ast.literal_eval(ascii(arguments))
    except (ValueError, SyntaxError):
        raise ConversionError("get_model()'s arguments are not plain values that can be written down") from None
    if recipe.weights:
        recipe.weights.rename(job.folder / "weights.pt")
    values = {
        "route": "source",
        "module": recipe.module.__name__,
        "file": f"{recipe.module.__name__}.py",
        "arguments": arguments,
        "request_check": job.network.loaded_model.io.request_check,
        "has_weights": bool(recipe.weights),
        "secrets": {name: variable for name, variable in secrets.items() if variable in os.environ},
    }
    _write_code(job.folder / "code", recipe.module)
    _write_glue(job.folder, job.signature.layout, _imported_by([recipe.module, *user_modules()]), values)
    return [_note_on_secret(name, variable) for name, variable in secrets.items()]


def _without(secrets: Collection[str], arguments: Mapping[str, object], model_file: ModuleType) -> dict[str, object]:
    """A secret that get_model() cannot be called without is passed as None."""
    parameters = inspect.signature(model_file.get_model).parameters
    public = {name: value for name, value in arguments.items() if name not in secrets}
    for name in secrets:
        if name in parameters and parameters[name].default is inspect.Parameter.empty:
            public[name] = None
    return public


def _note_on_secret(name: str, variable: str) -> str:
    if variable in os.environ:
        return f"The server must have {flag(name)} in its environment, as {variable}."
    return f"{flag(name)} is a secret, so the server calls get_model() without it. If it needs that, set {variable}."


def _imported_by(modules: Iterable[ModuleType]) -> set[str]:
    """The modules that their source imports anywhere, by absolute name."""
    imported: set[str] = set()
    for module in modules:
        for node in ast.walk(ast.parse(_file_of(module).read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imported.add(node.module)
    return imported


def _file_of(module: ModuleType) -> Path:
    return Path(str(module.__file__))


def _write_code(folder: Path, model_file: ModuleType | None) -> None:
    """The user's modules go along for imports that happen while the model runs."""
    sources = {}
    if model_file:
        sources[f"{model_file.__name__}.py"] = _file_of(model_file).read_bytes()
    for module in user_modules():
        path = module.__name__.replace(".", "/")
        if _file_of(module).name == "__init__.py":
            path += "/__init__"
        sources[f"{path}.py"] = _file_of(module).read_bytes()
    for path, content in sample_code.without_samples(sources).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _write_glue(folder: Path, layout: Node, imported: Iterable[str], values: Mapping[str, object]) -> None:
    """model.py, the files of ours that it imports, and requirements.txt."""
    (folder / "triton_glue").mkdir(exist_ok=True)
    for name in _RUNTIME_FILES:
        shutil.copyfile(Path(runtime.__file__).with_name(name), folder / "triton_glue" / name)
    text = templating.render("model.py.j2", layout=layout, **{**_TEMPLATE_DEFAULTS, **values})
    (folder / "model.py").write_text(text, encoding="utf-8")
    (folder / "requirements.txt").write_text(requirements({"numpy", *imported}), encoding="utf-8")


BACKEND = Backend(
    name="python",
    triton_name="python",
    takes="callable",
    served_as=lambda model: model.as_one_model(Settings({"INTRA_OP_THREAD_COUNT": str(model.serving.threads)})),
    making=Making(
        write_files=_write_files, key=lambda _: sorted(name for name in os.environ if name.startswith("BUILD_REPO_"))
    ),
    limits=Limits(
        dtypes=DTYPES | {"object"},
        state_keeper="code",  # there, Triton's own state silently stays at its first value
        takes_any_call=True,
    ),
    packaging=Packaging(runs_code=True),
)
