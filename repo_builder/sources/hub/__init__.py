"""A Hugging Face model: by name, in a folder, or as an object of transformers, sentence-transformers or timm.

It becomes a network between two stages, which the library's own call then judges from end to end.
"""

import sys
from pathlib import Path

from repo_builder.interfaces import Source
from repo_builder.options import ModelOptions
from repo_builder.sources import function
from repo_builder.sources.hub.checkpoints import ADAPTER_CONFIG
from repo_builder.sources.hub.objects import OnnxRepository, Towers, is_timm_model
from repo_builder.sources.hub.task_choice import embeds_both
from repo_builder.tables import later

_CLASSES = {"transformers.pipelines": "Pipeline", "sentence_transformers.base.model": "BaseModel"}


def _read(given: Path | str, options: ModelOptions) -> object:
    if isinstance(given, str) or _is_a_checkpoint(given) or (given.suffix == ".onnx" and options.task):
        return later(f"{__name__}.fetching:load")(given, options)
    return None


def _is_a_checkpoint(folder: Path) -> bool:
    if any((folder / name).is_file() for name in ("config.json", "modules.json", ADAPTER_CONFIG)):
        return True
    has_tokenizer = (folder / "tokenizer.json").is_file()
    return any(folder.glob("onnx/*.onnx")) or (has_tokenizer and any(folder.glob("*.onnx")))


def _open(given: object) -> object:
    if isinstance(given, (Towers, OnnxRepository)) or is_timm_model(given):
        return given
    if isinstance(given, tuple) and len(given) == 2:
        for model, processor in (given, given[::-1]):
            if embeds_both(model) and hasattr(processor, "image_processor"):
                return Towers(model, processor)
    for module, name in _CLASSES.items():
        if module in sys.modules and isinstance(given, getattr(sys.modules[module], name)):
            return given
    return None


SOURCE = Source(
    name="hub",
    noun="a Hugging Face model",
    open=_open,
    parameters=function.parameters,
    exports={},
    read=_read,
    adapt=later(f"{__name__}.tasks:adapt"),
)
