"""A folder of images or audio."""

import collections
import os
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from repo_builder.errors import UsageError
from repo_builder.inspection.loading.sample_files.drawing import draw
from repo_builder.inspection.loading.sample_files.rows import Drawn, Request, Row

LABEL = "(its folder)"  # the column that is the label of a file in a folder of its class
MEDIA = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"),
)


def read(path: Path, request: Request) -> Drawn:
    """The classes take turns."""
    drawn, total = draw(_files(path), request.quota, itemgetter(0))
    if not drawn:
        raise UsageError(f"{path} holds no images or audio. Give it files that end in one of: {', '.join(MEDIA)}.")
    mean_size = sum((folder / name).stat().st_size for folder, name in drawn) / len(drawn)
    drawn, _ = draw(drawn, request.quota.fitting(mean_size), itemgetter(0))
    classes = collections.defaultdict(list)
    for folder, name in drawn:
        classes[folder].append(folder / name)
    rows = []
    for _turn, file in sorted(pair for files in classes.values() for pair in enumerate(files)):
        cells: dict[str, object] = {"0": file.read_bytes()}
        if path not in classes:  # with files at the top too, the folders are no classes
            cells[LABEL] = file.parent.name
        rows.append(Row(str(file.relative_to(path)), cells))
    return Drawn(rows, total)


def _files(path: Path) -> Iterator[tuple[Path, str]]:
    """Each one's folder and name, in the order of their names. Hidden ones are left out."""
    visited = set()
    for parent, folders, names in os.walk(path, followlinks=True):
        folder = Path(parent)
        if folder.resolve() in visited:  # links may form a loop
            folders.clear()
            continue
        visited.add(folder.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(MEDIA) and not name.startswith(".") and (folder / name).is_file():
                yield folder, name
