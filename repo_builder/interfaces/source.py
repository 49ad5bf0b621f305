"""A source is a way that a model can be given. It offers forms."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repo_builder.accuracy.sides import Decision
from repo_builder.domain.measurements import Spent
from repo_builder.interfaces.model import (
    Flow,
    LoadedModel,
    Network,
    Parameters,
    Weights,
)
from repo_builder.interfaces.route import (
    Exported,
    Job,
    Route,
)
from repo_builder.options import ModelOptions
from repo_builder.runtime.native import NativeModel
from repo_builder.runtime.structure import Arrays

if TYPE_CHECKING:
    pass


TitledInput = tuple[str, str, Arrays]  # its kind, its title and its tensors


@dataclass(frozen=True)
class Source:
    """What a model can be given as. The parent reads these, so import a framework only inside a function."""

    name: str
    noun: str  # for messages
    #: The callable model, or None if `given` is not of this source. It is a file's Path, a name or any object.
    open: Callable[[object], object]
    parameters: Callable[[Any], Parameters]
    #: By form: "onnx" is an onnx_ir model, "torchscript" a ScriptModule and "program" an ExportedProgram, each with
    #: the signature's tensors in order, "callable" is a NativeModel, a Recipe or a TextGenerator, "trees" is a Trees,
    #: "parts" is the name of the candidate to take of each of the job's parts, "writer" and "hub writer" are a
    #: TextGenerator, and "folder" is an AdoptedFolder with how to configure it.
    #: An ONNX model may have further outputs, named "refused: WHY". It refuses a request for which one of them is true.
    exports: Mapping[str, tuple[Route, ...]]
    suffixes: tuple[str, ...] = ()  # of the files that --model accepts
    #: Loads what a Path or name holds, for any source to open. None if it is not this source's to load.
    read: Callable[[Path | str, ModelOptions], object] = lambda _given, _options: None
    #: Says what the model knows of itself, and puts it and the user's samples in the form in which they are served.
    adapt: Callable[[LoadedModel, ModelOptions], LoadedModel] = lambda loaded_model, _: loaded_model
    #: A plain function shows its framework only when it runs. Given one, and a way to try any callable on the first
    #: sample, this returns the callable model if it is of this source.
    claim: Callable[[Callable[..., object], Callable[[Callable[..., object]], object]], object] = (
        lambda _function, _call: None
    )
    #: Inputs of its own for the gate, by kind and title, given the samples and the largest batch.
    probes: Callable[[LoadedModel, NativeModel, Sequence[Arrays], int], Iterable[TitledInput]] = lambda *_: ()
    #: What the cache's key hashes for the model, given a sample.
    identity: Callable[[NativeModel, Arrays], object] = lambda native, _: native.model
    forks: bool = True  # False if its framework is known not to work after a fork
    weights: Callable[[Any], Weights] = lambda _: Weights()
    tensors: str = "numpy"  # or "torch": what the model is called with
    checks_operands: bool = False  # whether its operators raise on a negative index, or on an integer divisor of 0
    text_lists: bool = False  # whether a list of strings is data even if no sample changes it
    #: By form, how to read a --candidate file, which may stand for a model of any source.
    from_file: Mapping[str, Callable[[Job], Exported]] = field(default_factory=dict)
    profile: Callable[[Network, Arrays, Path], Spent] | None = None  # by default, torch's profiler
    # A model of a source that lacks the next three is judged by its answers alone.
    #: What the model's Python code decides from these inputs.
    decisions: Callable[[NativeModel, Arrays], list[Decision]] | None = None
    #: Follows the inputs through the operators; by rows, if the flag is set.
    follow: Callable[[NativeModel, Arrays, bool], Flow] | None = None
    #: Within it, the model's operators round as another runtime's may.
    other_rounding: Callable[[], AbstractContextManager[None]] | None = None
