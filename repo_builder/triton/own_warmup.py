"""A `model_warmup` that the user wrote, which takes the place of the build's."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from repo_builder.triton import config, fields
from repo_builder.triton.fields import Fields


def resolve(warmups: Sequence[Fields], home: Path) -> None:
    """Give each data file its whole path. It lies beside the config or, as Triton has it, in warmup/ there."""
    for warmup in warmups:
        warmup.setdefault("batch_size", 1)  # or Triton would skip it
    for tensor in _from_files(warmups):
        usual = home / "warmup" / tensor["input_data_file"]
        tensor["input_data_file"] = str((usual if usual.is_file() else home / tensor["input_data_file"]).absolute())


def data_files(warmups: Sequence[Fields]) -> list[Path]:
    return list(dict.fromkeys(Path(tensor["input_data_file"]) for tensor in _from_files(warmups)))


def fits(warmups: Sequence[Fields], required: Collection[str], optional: Collection[str]) -> bool:
    """Whether they are requests for a model with these inputs."""
    return all({*required} <= warmup.get("inputs", {}).keys() <= {*required, *optional} for warmup in warmups)


def as_stored(warmups: Sequence[Fields]) -> list[Fields]:
    """With the names that their files have in a model's folder."""
    stored: list[Fields] = fields.of(fields.message({"model_warmup": warmups})).get("model_warmup", [])
    sources = data_files(warmups)
    for tensor in _from_files(stored):
        tensor["input_data_file"] = f"own_{sources.index(Path(tensor['input_data_file']))}"
    return stored


def lay_over(warmups: Sequence[Fields], folder: Path) -> None:
    """If this model takes their inputs. An ensemble cannot be warmed up itself, so there that is one of its steps."""
    parsed = config.read(folder)
    required = [tensor.name for tensor in parsed.input if not tensor.optional]
    if not warmups or parsed.ensemble_scheduling.step or not fits(warmups, required, [t.name for t in parsed.input]):
        return
    for unused in {tensor.input_data_file for warmup in parsed.model_warmup for tensor in warmup.inputs.values()}:
        if unused:
            (folder / "warmup" / unused).unlink(missing_ok=True)
    for number, file in enumerate(data_files(warmups)):
        (folder / "warmup").mkdir(exist_ok=True)
        shutil.copyfile(file, folder / "warmup" / f"own_{number}")
    written = fields.of(parsed) | {"model_warmup": as_stored(warmups)}
    (folder / "config.pbtxt").write_text(config.unparse(fields.message(written)), encoding="ascii")


def _from_files(warmups: Sequence[Fields]) -> Iterator[Fields]:
    return (tensor for warmup in warmups for tensor in warmup.get("inputs", {}).values() if "input_data_file" in tensor)
