"""Save a model's config.pbtxt."""

from collections.abc import Mapping
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder.folders import rendering
from repo_builder.triton import config


def save_text(folder: Path, text: str) -> None:
    (folder / config.FILE).unlink(missing_ok=True)  # it may be a link to a release's own
    (folder / config.FILE).write_text(text, encoding="ascii")


def save_config(folder: Path, parsed: ModelConfig) -> None:
    save_text(folder, config.unparse(parsed))


def add_parameters(folder: Path, parameters: Mapping[str, str]) -> None:
    """At the end, so that the text before them stays as it is."""
    with (folder / config.FILE).open("a", encoding="ascii") as file:
        file.write(rendering.parameters_text(parameters))
