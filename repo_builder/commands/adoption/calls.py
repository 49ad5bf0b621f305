"""Which models call which."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Calls:
    """It holds no cycle, since a model that waits for itself would never answer."""

    direct: dict[str, list[str]] = field(default_factory=dict)  # by caller

    def add(self, caller: str, callees: Iterable[str]) -> None:
        for callee in callees:
            if callee not in self.direct.setdefault(caller, []) and caller not in self.with_callees([callee]):
                self.direct[caller].append(callee)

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
