"""What `torch.save` wrote: a whole module, or weights with no code."""

import contextlib
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.options import ModelOptions
from repo_builder.worker.user_code import running

#: Before torch 1.6, a file was no ZIP archive, and began with this pickled number.
_OLD_FORMAT = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def read(given: Path | str, options: ModelOptions) -> object:
    if not (isinstance(given, Path) and given.is_file() and _is_from_torch_save(given)):
        return None
    content = _load_trusted(given) if options.trust_code else _load_untrusted(given)
    if isinstance(content, Mapping):
        raise UsageError(
            f"{given.name} is a state_dict or a checkpoint: it holds weights, but not the model's code. Give --model a "
            "Python file whose get_model() makes the module, calls load_state_dict() on it, and returns it."
        )
    if not callable(content):
        raise UsageError(
            f"{given.name} holds a {type(content).__name__}, and no model. Save the module, or its script."
        )
    return content


def _load_trusted(file: Path) -> object:
    import torch

    sys.path.append(str(file.parent))  # for the user's own classes
    with running(f"{file.name} cannot be loaded", "Load it in a Python file's get_model()."):
        return torch.load(file, map_location="cpu", weights_only=False)


def _load_untrusted(file: Path) -> object:
    import torch

    content = None
    with contextlib.suppress(Exception):  # it names a class, which could run any code
        content = torch.load(file, map_location="cpu", weights_only=True)
    if content is None:
        raise UsageError(
            f"{file.name} is a pickle from torch.save, and loading it runs code. If it is a whole module that "
            "you trust, pass --trust-code. If it is a checkpoint, load it in a Python file's get_model()."
        )
    return content


def _is_from_torch_save(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        with file.open("rb") as content:
            return content.read(len(_OLD_FORMAT)) == _OLD_FORMAT
    with zipfile.ZipFile(file) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and "constants.pkl" not in names  # only TorchScript has constants
