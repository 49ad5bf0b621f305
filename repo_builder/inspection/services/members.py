"""Load the user's own model behind a pipeline's member. All members share one worker, so each keeps its own imports."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Signature
from repo_builder.errors import UsageError
from repo_builder.inspection.loading import first_run, loading
from repo_builder.inspection.loading.model_file import Given
from repo_builder.inspection.services.chain import inspect_all
from repo_builder.interfaces.pipeline import NativeMember
from repo_builder.options import BuildOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.user_code import user_modules

_SAMPLES_TO_RECOGNISE = 2


@dataclass
class _Imports:
    """One member's modules and search path. Two members may each have a `utils.py` beside their files."""

    path: list[str] = field(default_factory=lambda: list(sys.path))
    modules: dict[str, ModuleType] = field(default_factory=dict)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer_path = list(sys.path)
        hidden = {name: sys.modules[name] for name in self.modules if name in sys.modules}
        sys.path[:] = self.path
        sys.modules.update(self.modules)
        count_before = len(sys.modules)
        try:
            yield
        finally:
            if len(sys.modules) != count_before:  # looking through them all is too slow to do at every call
                self.modules = {module.__name__: module for module in user_modules()}
            for name in self.modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)
            self.path = list(sys.path)
            sys.path[:] = outer_path


@dataclass(frozen=True)
class _WithItsImports:
    native: NativeModel
    imports: _Imports

    def __call__(self, inputs: Arrays) -> Arrays:
        with self.imports.in_use():
            return self.native(inputs)


def load_native(source: Given, options: BuildOptions, released: Gate) -> NativeMember:
    """`released` is the gate that was saved with the member's release."""
    imports = _Imports()
    with imports.in_use():
        loaded = loading.load(source, options)
        native = _from_end_to_end(loaded, options, released.reference.signature)
        _check_it_is_the_released_model(native, released, options.name)
    samples = [(sample.title, sample.inputs) for sample in loaded.raw.items]
    return NativeMember(_WithItsImports(native, imports), loaded.loaded_model, samples)


def _from_end_to_end(loaded: loading.Loaded, options: BuildOptions, signature: Signature) -> NativeModel:
    """The release says how the model is called. Only inspection can join it to the user's own stages."""
    loaded_model = loaded.loaded_model
    if loaded_model.judging.judge:
        return NativeModel(loaded_model.judging.judge, signature.layout, dict(loaded.raw.classes))
    if loaded_model.code.hooks.keys() & {"get_preprocess", "get_postprocess"}:
        with tempfile.TemporaryDirectory() as folder:
            return inspect_all(loaded, options, Path(folder)).whole.native
    return replace(first_run.first_call(loaded_model, loaded.samples), layout=signature.layout)


def _check_it_is_the_released_model(native: NativeModel, released: Gate, name: str) -> None:
    check = released.check("native", native, released.reference.samples[:_SAMPLES_TO_RECOGNISE])
    if check.fault:
        raise UsageError(
            f"{name} no longer answers as it did when it was promoted, so it cannot judge the pipeline "
            f"({check.fault}). Promote it again. If its weights are drawn at random, seed them or load them."
        )
