"""What the files of a hand-written repository say, before any of it runs."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.triton import config

_MOST_BYTES = 4 << 20  # of a file that is searched for names
_MOST_SETTINGS = 64 << 10  # a larger file is data, such as a vocabulary with every common word
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg")
_QUOTED = re.compile(r"""(?=["']([^"'\\\n{%]{1,200}))""")  # up to any field of a format


def is_model_folder(given: object) -> bool:
    if not (isinstance(given, Path) and given.is_dir()):
        return False
    if (given / config.FILE).is_file():
        return True
    if _is_a_saved_model(given):
        return False
    numbered = [folder for folder in given.iterdir() if folder.name.isdecimal() and folder.is_dir()]
    return any(any(version.glob("model.*")) for version in numbered)


def is_repository(given: object) -> bool:
    if not (isinstance(given, Path) and given.is_dir()) or is_model_folder(given):
        return False
    if _is_a_saved_model(given):
        return any(given.glob(f"*/{config.FILE}"))
    return any(map(is_model_folder, given.iterdir()))


def _is_a_saved_model(folder: Path) -> bool:
    """transformers', or TensorFlow's."""
    return (folder / "config.json").exists() or (folder / "saved_model.pb").exists()


def models_in(repository: Path) -> list[str]:
    """A neighbour that cannot be read is none."""
    names = []
    for folder in sorted(repository.iterdir()):
        with contextlib.suppress(PermissionError):
            if is_model_folder(folder):
                names.append(folder.name)
    return names


def refuse_overwriting(given: Path, output: Path) -> None:
    """`given` is a repository, or one model in it."""
    homes = {given.resolve(), given.parent.resolve() / given.name}  # the two differ for a link
    repositories = homes if is_repository(given) else {home.parent for home in homes}
    target = output.resolve()
    if target in repositories or any(target.is_relative_to(home) for home in homes):
        raise UsageError(
            f"--output {output} is within what is adopted, and the original is never written to. Choose another "
            "--output, and then serve or deploy that."
        )


def steps_named(folder: Path) -> list[str]:
    """An ensemble's steps, from a config that cannot be parsed."""
    return re.findall(r"""\bmodel_name\s*:\s*["']([^"']+)["']""", _text(folder / config.FILE))


def makes_requests(folder: Path) -> bool:
    """Whether its Python code can call other models."""
    return any(re.search(r"InferenceRequest\s*\(|import.*InferenceRequest", _text(file)) for file in _code(folder))


def mentioned(folder: Path, names: Collection[str]) -> list[str]:
    """The models that its code or settings name, for the calls that no sample reaches.

    A text such as "expert_" counts for every name that starts with it.
    """
    code = "\n".join(map(_text, _code(folder)))
    quoted = set(_QUOTED.findall(code))
    stems = tuple(text for text in quoted if len(text) > 3 and text.endswith(("_", "-", ".")))
    settings = [folder / config.FILE, *(file for file in folder.rglob("*") if file.suffix in _SETTINGS)]
    words = {word for file in settings for word in re.findall(r"[\w.-]+", _values_in(file))}
    return [name for name in names if name != folder.name and (name in quoted | words or name.startswith(stems))]


def _values_in(file: Path) -> str:
    text = _text(file)
    if file.name == config.FILE:
        return " ".join(re.findall(r"string_value\s*:(.*)", text))
    if len(text) > _MOST_SETTINGS:
        return ""
    return " ".join(re.findall(r"[:=](.*)", text))


def _code(folder: Path) -> list[Path]:
    return list(folder.rglob("*.py"))


def _text(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > _MOST_BYTES:
        return ""
    return file.read_text("utf-8", errors="replace")
