"""A build's result so far, which each stage adds to."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from repo_builder.domain import BuildResult, Candidate


@dataclass
class Progress:
    result: BuildResult

    def note(self, *notes: str) -> None:
        self.result = replace(self.result, notes=tuple(dict.fromkeys((*self.result.notes, *notes))))

    def record(self, candidates: Iterable[Candidate]) -> None:
        """Each takes the place of any earlier one of its name."""
        by_name = {candidate.name: candidate for candidate in (*self.result.candidates, *candidates)}
        self.result = replace(self.result, candidates=tuple(by_name.values()))

    def candidate(self, name: str) -> Candidate | None:
        return next((candidate for candidate in self.result.candidates if candidate.name == name), None)

    def forget(self, names: Collection[str]) -> None:
        """So that they are made again."""
        kept = tuple(candidate for candidate in self.result.candidates if candidate.name not in names)
        self.result = replace(self.result, candidates=kept)

    @property
    def passing(self) -> list[Candidate]:
        return [candidate for candidate in self.result.candidates if candidate.passing]
