"""Moved to `repo_builder.folders`."""

from pathlib import Path
from typing import Any

from repo_builder import folders
from repo_builder.folders import rendering
from repo_builder.folders import stamp_release as stamp_release
from repo_builder.folders import steps_of as steps_of
from repo_builder.triton import config


class ModelFolder:
    def __init__(self, candidate: Any, signature: Any, serving: Any, sample: Any) -> None:
        self.model: Any = folders.servable_of(candidate, signature, serving, [sample])

    def config_text(self, name: str) -> str:
        return rendering.model_text(name, self.model.signature, self.model.config)

    def write(self, folder: Path) -> Any:
        folders.write(self.model, folder)
        return config.read(folder)
