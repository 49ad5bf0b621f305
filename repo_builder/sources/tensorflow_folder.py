"""A folder for Triton's TensorFlow backend, which NVIDIA has dropped.

Its copy is moved to the Python backend, where TensorFlow itself runs it. That is the reference, and it is also what is
promoted if the graph cannot be converted to ONNX.
"""

from __future__ import annotations

import ast
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from repo_builder import runtime
from repo_builder.domain.graph import Fields
from repo_builder.errors import brief
from repo_builder.interfaces import ConversionError, NotApplicable
from repo_builder.runtime.frameworks import without_optimizer_state
from repo_builder.system import extras, files
from repo_builder.system.processes import Guarded
from repo_builder.triton import versions

if TYPE_CHECKING:
    import onnx_ir as ir

NOTE = "was written for the TensorFlow backend, which NVIDIA has dropped. TensorFlow itself gave its reference answers."
_FILES = {"tensorflow_savedmodel": "model.savedmodel", "tensorflow_graphdef": "model.graphdef"}  # by platform
_BACKEND = "tensorflow"  # Triton's name for it
_FACTS = "tensorflow.json"
_GLUE = "triton_glue"
_OURS = (_FACTS, _GLUE, "model.py", "requirements.txt")
_MODEL = '''"""TensorFlow on Triton's Python backend. It needs the packages in requirements.txt."""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location("triton_glue", Path(__file__).parent / "triton_glue" / "__init__.py")
sys.modules["triton_glue"] = importlib.util.module_from_spec(spec)

from triton_glue.tensorflow_model import TritonPythonModel
'''
_OPSET = 18  # the newest that tf2onnx writes


def on_python(copy: Path, stated: Fields) -> Fields:
    """Move the copy of a TensorFlow folder, and return its new config's fields. Any other folder stays as it is."""
    version_folders = [copy / str(number) for number in versions.in_folder(copy)]
    file = _model_file(stated, version_folders)
    if not file:
        return stated
    parameters = {key: value.get("string_value") for key, value in stated.get("parameters", {}).items()}
    facts = {
        "file": file,
        "tag": parameters.get("TF_GRAPH_TAG") or "serve",
        "signature": parameters.get("TF_SIGNATURE_DEF"),
        "init_ops": parameters.get("TF_INIT_OPS_FILE"),
    }
    for folder in version_folders:
        _write_python_model(folder, facts)
    # Its accelerators were that backend's own.
    kept = {key: value for key, value in stated.items() if key not in ("platform", "default_model_filename")}
    kept.get("optimization", {}).pop("execution_accelerators", None)
    return kept | {"backend": "python"}


def _model_file(stated: Fields, version_folders: Sequence[Path]) -> str | None:
    """Its name within a version folder, if Triton would give this model to the TensorFlow backend."""
    platform, backend, name = (stated.get(key) for key in ("platform", "backend", "default_model_filename"))
    if backend and backend != _BACKEND:
        return None
    if platform:
        return (name or _FILES[platform]) if platform in _FILES else None
    if name:
        return name if backend or name in _FILES.values() else None
    return next((file for file in _FILES.values() for folder in version_folders if (folder / file).exists()), None)


def _write_python_model(folder: Path, facts: Fields) -> None:
    for name in _OURS:
        if (folder / name).exists():  # that backend read none of them
            (folder / name).rename(folder / f"adopted.{name}")
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")
    (folder / "model.py").write_text(_MODEL, encoding="utf-8")
    (folder / "requirements.txt").write_text(_requirements(), encoding="utf-8")
    (folder / _GLUE).mkdir()
    for name in _with_imports("tensorflow_model.py"):
        shutil.copyfile(Path(runtime.__file__).with_name(name), folder / _GLUE / name)
    (folder / _GLUE / "__init__.py").touch()


def _requirements() -> str:
    """The TensorFlow that is installed here, under whichever name. A container needs none to be."""
    packages = set(metadata.packages_distributions().get("tensorflow", ()))
    return "".join(f"{name}=={metadata.version(name)}\n" for name in sorted(packages)) or "tensorflow\n"


def _with_imports(name: str) -> set[str]:
    """A file of `runtime`, and all of those that it needs."""
    needed = set()
    waiting = [name]
    while waiting:
        needed.add(file := waiting.pop())
        for node in ast.walk(ast.parse(Path(runtime.__file__).with_name(file).read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                modules = [node.module] if node.module else [alias.name for alias in node.names]
                waiting += {f"{module}.py" for module in modules} - needed
    return needed


def is_moved(version_folder: Path) -> bool:
    return (version_folder / _FACTS).is_file() and (version_folder / _GLUE).is_dir()


def model_files(version_folder: Path) -> frozenset[Path]:
    """The graph, and all that runs it. An ONNX file takes their place."""
    paths = [version_folder / name for name in (_facts(version_folder)["file"], *_OURS)]
    return frozenset(inner for path in paths for inner in (path, *path.rglob("*")))


def _facts(version_folder: Path) -> Fields:
    facts: Fields = json.loads((version_folder / _FACTS).read_text("utf-8"))
    return facts


def to_onnx(version_folder: Path, config: Fields, scratch: Path) -> ir.Model:
    """With the tensors under their names in the config. tf2onnx reads files only as a command."""
    import onnx_ir as ir

    if not importlib.util.find_spec("tf2onnx"):
        raise NotApplicable(f"converting it needs tf2onnx. Run: {extras.command('tensorflow')}")
    scratch = Path(tempfile.mkdtemp(dir=scratch))
    graph, log = scratch / "model.onnx", scratch / "tf2onnx.log"
    command = [sys.executable, "-m", "tf2onnx.convert", f"--opset={_OPSET}", f"--output={graph}"]
    command += _source(version_folder, config, scratch)
    with (
        log.open("wb") as output,
        Guarded(command, output=output, env=os.environ | {"TMPDIR": str(scratch)}) as process,
    ):
        process.wait()
    lines = log.read_text(errors="replace").splitlines() or ["no output"]
    if unsupported := [line.partition("ERROR - ")[2] for line in lines if "Unsupported ops" in line]:
        raise ConversionError(f"tf2onnx: {brief(unsupported[0], 200)}")
    if not graph.is_file():
        raise ConversionError(f"tf2onnx failed: {brief(lines[-1], 200)}")
    return ir.load(graph)


def _loadable_copy(saved_model: Path, copy: Path) -> Path:
    files.link_tree(saved_model, copy)
    for graph in copy.glob("saved_model.pb"):  # it may be in text form instead, as TensorFlow 1 wrote it
        content = without_optimizer_state(graph.read_bytes())
        graph.unlink()  # it is a link to the original
        graph.write_bytes(content)
    return copy


def _source(version_folder: Path, config: Fields, scratch: Path) -> list[str]:
    """tf2onnx's arguments for this model."""
    facts = _facts(version_folder)
    file = version_folder / facts["file"]
    if file.is_dir():
        signature = [f"--signature_def={facts['signature']}"] if facts["signature"] else []
        copy = _loadable_copy(file, scratch / "saved")
        return [f"--saved-model={copy}", f"--tag={facts['tag']}", *signature]
    arguments = [f"--graphdef={file}"]
    for side in ("input", "output"):
        names = [tensor["name"] for tensor in config[side]]
        in_the_graph = [name if ":" in name else f"{name}:0" for name in names]
        arguments += [f"--{side}s={','.join(in_the_graph)}", f"--rename-{side}s={','.join(names)}"]
    return arguments
