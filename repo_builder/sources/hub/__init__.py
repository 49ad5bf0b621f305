"""A Hugging Face model: by name, in a folder, or as an object of transformers or sentence-transformers.

It becomes a torch module between two stages, which the library's own call then judges from end to end.
"""

import sys
from pathlib import Path

from repo_builder.interfaces import Source
from repo_builder.options import ModelOptions
from repo_builder.sources import function
from repo_builder.tables import later

_CLASSES = {"transformers.pipelines": "Pipeline", "sentence_transformers.base.model": "BaseModel"}


def _read(given: Path | str, options: ModelOptions) -> object:
    """Load a Hub name, or a folder that one of the two libraries saved."""
    if isinstance(given, str) or any((given / name).is_file() for name in ("config.json", "modules.json")):
        return later(f"{__name__}.fetching:load")(given, options)
    return None


def _open(given: object) -> object:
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
