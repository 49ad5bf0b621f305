"""Which models call which."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Calls:
    """It holds no cycle, since a model that waits for itself would never answer."""

    direct: dict[str, list[str]] = field(default_factory=dict)  # by caller
    _guesses: set[tuple[str, str]] = field(default_factory=set)  # of callers and callees

    def add(self, caller: str, callees: Iterable[str]) -> None:
        """These calls are certain, so a guess that would make a cycle with one was wrong."""
        for callee in callees:
            for first, second in sorted(self._guesses):
                if first in self.with_callees([callee]) and caller in self.with_callees([second]):
                    self._guesses.remove((first, second))
                    self.direct[first].remove(second)
            self._guesses.discard((caller, callee))
            self._join(caller, callee)

    def guess(self, caller: str, callees: Iterable[str]) -> None:
        self._guesses |= {(caller, callee) for callee in callees if self._join(caller, callee)}

    def _join(self, caller: str, callee: str) -> bool:
        """Returns whether that is a new call."""
        if callee in self.direct.setdefault(caller, []) or caller in self.with_callees([callee]):
            return False
        self.direct[caller].append(callee)
        return True

    def with_callees(self, names: Iterable[str]) -> list[str]:
        """These and all that they call, however deep. Each comes after those that it calls."""
        ordered: dict[str, None] = {}

        def visit(name: str) -> None:
            if name not in ordered:
                for callee in self.direct.get(name, ()):
                    visit(callee)
                ordered[name] = None

        for name in names:
            visit(name)
        return list(ordered)

    def required_by(self, name: str) -> list[str]:
        return self.with_callees([name])[:-1]

    def callers_of(self, name: str, among: Iterable[str]) -> list[str]:
        return [caller for caller in among if name in self.required_by(caller)]
