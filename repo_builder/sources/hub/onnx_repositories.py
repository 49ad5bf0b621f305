"""A repository that holds only ONNX files: which of them is the model, and the data files that it needs."""

import re
from pathlib import Path, PurePosixPath

from repo_builder.errors import UsageError, brief
from repo_builder.options.values import HUB
from repo_builder.runtime.model_files import OnnxFunction
from repo_builder.runtime.onnx_session import onnx_files
from repo_builder.sources.hub.checkpoints import Checkpoint
from repo_builder.sources.hub.objects import OnnxRepository
from repo_builder.worker.user_code import running

_GRAPHS_FOLDER = "onnx"  # where the Hub's repositories keep them, below the tokenizer
_TORCH_WEIGHTS = re.compile(r".*\.safetensors|(.*/)?(pytorch|adapter)_model.*\.bin")


def named(given: Path | str) -> tuple[Path | str, str | None]:
    """The repository, and the graph within it if the user has named one, as in hf:OWNER/NAME/onnx/model.onnx."""
    if isinstance(given, Path):
        if given.is_dir():
            return given, None
        folder = given.parent
        if folder.name == _GRAPHS_FOLDER and not (folder / "config.json").exists():
            folder = folder.parent
        return folder, str(given.relative_to(folder))
    name, at, revision = given.partition("@")
    parts = name.split("/", 2)
    if len(parts) < 3 or not name.endswith(".onnx"):
        return given, None
    return f"{parts[0]}/{parts[1]}{at}{revision}", parts[2]


def holds_only_onnx(checkpoint: Checkpoint) -> bool:
    return bool(_graphs(checkpoint)) and not any(map(_TORCH_WEIGHTS.fullmatch, checkpoint.files))


def load(checkpoint: Checkpoint, file: str | None) -> OnnxRepository:
    """`file` is the graph that the user has named."""
    file = _chosen(checkpoint, file)
    path = checkpoint.path(file)
    with running(f"{file} is not an ONNX file", "Name another of its graphs."):
        _, *data_files = onnx_files(path)
    for name in data_files:
        data_file = str(PurePosixPath(file).parent / name)
        if ".." in PurePosixPath(name).parts or not _has(checkpoint, data_file):
            raise UsageError(f"{file} keeps its weights in {name}, which {checkpoint.given} lacks. Name another graph.")
        checkpoint.path(data_file)
    graph = OnnxFunction(path)
    with running(f"ONNX Runtime cannot load {file}", "Name another of its graphs."):
        _ = graph.session
    return OnnxRepository(graph, file, checkpoint)


def _has(checkpoint: Checkpoint, file: str) -> bool:
    if checkpoint.revision is None:
        return checkpoint.path(file).is_file()
    return file in checkpoint.files


def _graphs(checkpoint: Checkpoint) -> list[str]:
    return [file for file in checkpoint.files if file.endswith(".onnx")]


def _chosen(checkpoint: Checkpoint, file: str | None) -> str:
    """Its only graph, or the one named model.onnx. By custom that is the whole model, at full precision."""
    graphs = _graphs(checkpoint)
    listed = brief(", ".join(graphs), 400) or "none"
    if file and not _has(checkpoint, file):
        raise UsageError(f"{checkpoint.given} has no {file}. Its graphs are: {listed}.")
    if file:
        return file
    usual = [graph for graph in graphs if PurePosixPath(graph).name == "model.onnx"]
    for choices in (graphs, usual):
        if len(choices) == 1:
            return choices[0]
    place = checkpoint.name if checkpoint.revision is None else f"{HUB}{checkpoint.name}"
    raise UsageError(
        f"{checkpoint.given} has several graphs, and no one model.onnx: {listed}. Name one, as in "
        f"--model {place}/{graphs[0]}."
    )
