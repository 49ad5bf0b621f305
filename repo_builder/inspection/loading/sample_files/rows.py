"""What passes between the readers of sample files and the rest."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repo_builder.inspection.loading.sample_files.drawing import Quota


@dataclass(frozen=True)
class Row:
    title: str
    cells: dict[str, Any]  # by column; "0", "1" and so on where the file names none
    whole: bool = False  # its arrays are a sample as they are, and lack no batch axis


@dataclass(frozen=True)
class Cell:
    """Text from a table, which may be meant as a number."""

    text: str
    #: What its column has before decimals, and between thousands. Either is "" where the table does not show it.
    point: str = "."
    group: str = ""


@dataclass(frozen=True)
class Request:
    names: Sequence[str]  # of the model's inputs
    label: str | None
    trust_code: bool
    quota: Quota


@dataclass(frozen=True)
class Drawn:
    rows: list[Row]
    total: int  # of the rows in the file
    table: Any = None  # the same rows as Arrow has them, if the file is Parquet


Reader = Callable[[Path, Request], Drawn]


def find(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, or else the only one that differs from it in case or spacing alone."""
    if name in columns:
        return name
    alike = [column for column in columns if folded(column) == folded(name)]
    return alike[0] if len(alike) == 1 else None


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
