"""The search's time: how much there is, and how much of it each step may use."""

import time

from repo_builder.options import CLIMBING_BUDGET, DEFAULT_BUDGET

_LOADS, _WINDOWS = 3, 18  # what it takes to try the other configs and settle the close calls
_CLIMB = 30  # further loads and windows, to raise the batch


class Budget:
    """The clock starts at once. With no `stated` seconds, the total follows from how slow the model turns out to be."""

    def __init__(self, stated: float | None, *, climbs: bool = False) -> None:
        self._stated = stated
        self._started = time.monotonic()
        self._screening = 0.0  # the seconds that it took to time every candidate once
        self._most = DEFAULT_BUDGET[1]
        self._steps = 0
        if climbs:
            self._most = CLIMBING_BUDGET
            self._steps = _CLIMB
        self._total = stated or self._most
        #: Seconds to time a config for. A slow model takes longer, until every client has had a timed answer.
        self.window = min(2.0, max(0.1, (stated or DEFAULT_BUDGET[0]) / 50))

    @property
    def longest_window(self) -> float:
        return self._total / 4

    def share_out(self, load: float, window: float) -> None:
        """Every candidate has been timed once, and the leader took these seconds. Shares are of what is left now."""
        self._screening = time.monotonic() - self._started
        needed = self._screening + (_LOADS + self._steps) * load + (_WINDOWS + 3 * self._steps) * window
        self._total = self._stated or min(self._most, max(DEFAULT_BUDGET[0], needed))

    def give_back(self, seconds: float) -> None:
        """These went on something else than the search. A stated budget bounds that too."""
        if not self._stated:
            self._started += seconds

    def allows(self, seconds: float, share: float = 1.0) -> bool:
        """Whether work of this length, begun now, would end within that share."""
        ends = time.monotonic() - self._started + seconds
        return ends <= self._screening + share * (self._total - self._screening)
