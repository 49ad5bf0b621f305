"""Finish the winner's folder as it will be promoted, so that the last gate sees its real version numbers and files."""

from dataclasses import dataclass, replace
from pathlib import Path

from repo_builder.backends import original
from repo_builder.domain import ServingConfig
from repo_builder.domain.graph import Fields
from repo_builder.folders.config_file import save_config
from repo_builder.folders.writing import stamp_release
from repo_builder.triton import config, fields

#: The largest batch of an adopted model that took any number of rows. Triton merges requests only under some limit.
ANY_ROWS = 1 << 20


@dataclass(frozen=True)
class NextRelease:
    """A model that the build has written takes its release's number."""

    number: int = 1

    def as_promoted(self, serving: ServingConfig) -> ServingConfig:
        return serving

    def finish(self, folder: Path, *, is_original: bool) -> None:
        stamp_release(folder)  # first, since the id is the same under any number
        (folder / "1").rename(folder / str(self.number))


@dataclass(frozen=True)
class AsAdopted:
    """An adopted folder keeps its own numbers, which clients name and its code may use, and all its files."""

    source: Path  # the copy of it that is served
    served: tuple[int, ...]
    policy: Fields
    model_files: frozenset[Path]  # within `source`: those that a converted model replaces
    takes_any_rows: bool = False

    def as_promoted(self, serving: ServingConfig) -> ServingConfig:
        """Requests are merged only as far as was tuned, but one by itself may be as large as it could be before."""
        if not (self.takes_any_rows and serving.max_batch_size):
            return serving
        return replace(serving, max_batch_size=ANY_ROWS, preferred_batch=serving.batch)

    def finish(self, folder: Path, *, is_original: bool) -> None:
        if not is_original:
            self._surround(folder)
        stamp_release(folder)

    def _surround(self, folder: Path) -> None:
        """A converted model takes the place of the one version that is served."""
        (version,) = self.served
        (folder / "1").rename(folder / str(version))
        original.link_files(self.source, folder, leave_out=self.model_files)
        written = {"version_policy": self.policy} | fields.of(config.read(folder))
        save_config(folder, fields.message(written))


Placement = NextRelease | AsAdopted
