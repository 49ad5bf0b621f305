"""Keep a large file as its difference from another. Candidates hold the same weights, in files that all differ.

A packed file becomes a folder, NAME.packed. Its `0` is a hard link to a whole file, and each of `1`, `2` and so on is
compressed against the content before it. The last is the file's own. So a packed folder depends on nothing outside it.
"""

import shutil
from pathlib import Path

from backports import zstd

from repo_builder.system import files

SUFFIX = ".packed"
LEAST, MOST = 4 << 20, 1 << 30  # bytes: a smaller file is not worth it, and a match can lie only 2 GiB back
_WINDOW = 31


def pack(file: Path, base: Path) -> Path:
    """`base` is a whole file, or one that is packed."""
    draft = file.with_name(f"{file.name}.draft")
    if base.is_dir():
        files.link_tree(base, draft)
    else:
        draft.mkdir()
        files.link(base, draft / "0")
    settings = zstd.CompressionParameter
    options = {settings.compression_level: 1, settings.enable_long_distance_matching: 1, settings.window_log: _WINDOW}
    difference = zstd.compress(file.read_bytes(), options=options, zstd_dict=_as_prefix(_content(draft)))  # type: ignore[arg-type]
    (draft / str(len(list(draft.iterdir())))).write_bytes(difference)
    packed = draft.rename(file.with_name(file.name + SUFFIX))
    file.unlink()
    return packed


def is_packed(folder: Path) -> bool:
    return bool(_packed_in(folder))


def unpack_tree(source: Path, target: Path) -> None:
    """Copy a folder by hard links, with each packed file whole again. A damaged one raises OSError."""
    files.link_tree(source, target)
    for packed in _packed_in(target):
        try:
            packed.with_suffix("").write_bytes(_content(packed))
        except zstd.ZstdError as error:
            raise OSError(f"{packed} is damaged") from error
        shutil.rmtree(packed)


def _packed_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob(f"*{SUFFIX}") if (path / "0").is_file() and (path / "1").is_file()]


def _content(packed: Path) -> bytes:
    whole, *differences = sorted(packed.iterdir(), key=lambda path: int(path.name))
    content = whole.read_bytes()
    for difference in differences:
        options = {zstd.DecompressionParameter.window_log_max: _WINDOW}
        content = zstd.decompress(difference.read_bytes(), _as_prefix(content), options)  # type: ignore[arg-type]
    return content


def _as_prefix(content: bytes) -> tuple[zstd.ZstdDict, int]:
    return zstd.ZstdDict(content, is_raw=True).as_prefix
