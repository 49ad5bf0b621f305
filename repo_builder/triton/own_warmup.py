"""A `model_warmup` that the user wrote, which takes the place of the build's."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from repo_builder.triton import fields
from repo_builder.triton.fields import Fields


def resolve(warmups: Sequence[Fields], home: Path) -> None:
    """Give each data file its whole path. It lies beside the config or, as Triton has it, in warmup/ there."""
    for warmup in warmups:
        warmup.setdefault("batch_size", 1)  # or Triton would skip it
    for tensor in _from_files(warmups):
        file = home / "warmup" / tensor["input_data_file"]
        if not file.is_file():
            file = home / tensor["input_data_file"]
        tensor["input_data_file"] = str(file.absolute())


def data_files(warmups: Sequence[Fields]) -> list[Path]:
    return list(dict.fromkeys(Path(tensor["input_data_file"]) for tensor in _from_files(warmups)))


def fits(warmups: Sequence[Fields], required: Collection[str], optional: Collection[str]) -> bool:
    """Whether they are requests for a model with these inputs."""
    return all({*required} <= warmup.get("inputs", {}).keys() <= {*required, *optional} for warmup in warmups)


def stored_names(warmups: Sequence[Fields]) -> dict[Path, str]:
    """The name that each data file has in a model's warmup folder."""
    return {file: f"own_{number}" for number, file in enumerate(data_files(warmups))}


def as_stored(warmups: Sequence[Fields]) -> list[Fields]:
    """A copy that names its files as a model's folder has them."""
    stored: list[Fields] = fields.of(fields.message({"model_warmup": warmups})).get("model_warmup", [])
    names = stored_names(warmups)
    for tensor in _from_files(stored):
        tensor["input_data_file"] = names[Path(tensor["input_data_file"])]
    return stored


def _from_files(warmups: Sequence[Fields]) -> Iterator[Fields]:
    return (tensor for warmup in warmups for tensor in warmup.get("inputs", {}).values() if "input_data_file" in tensor)
