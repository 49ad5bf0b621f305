"""What is loaded on the build's server, and the memory that it takes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repo_builder.domain import ServingConfig
from repo_builder.lab.faults import ServingFault
from repo_builder.lab.gpu_memory import Meter
from repo_builder.lab.server import LabServer
from repo_builder.triton.client import Model


class Key(NamedTuple):
    candidate: str
    serving: ServingConfig
    name: str | None = None  # to promote it under; None for a trial


@dataclass
class Load:
    """One candidate under one config."""

    model: Model
    names: list[str]  # of all its models, each after those that it calls
    footprint: int  # an estimate of its bytes on the host
    fills_the_gpu: bool = False
    gpu_mb: int | None = None


class Loads:
    """Keeps as many loaded as there is room for, since the search comes back to them."""

    def __init__(self, server: LabServer, meter: Meter) -> None:
        self._server = server
        self._meter = meter
        self._loads: dict[Key, Load] = {}  # least recently used first
        server.on_stop = self._loads.clear

    def __iter__(self) -> Iterator[Key]:
        return iter(self._loads)

    def get(self, key: Key) -> Load | None:
        return self._loads.get(key)

    def use(self, key: Key, load: Load) -> None:
        """Record it as the most recently used."""
        self._loads.pop(key, None)
        self._loads[key] = load

    @property
    def footprint(self) -> int:
        return sum(load.footprint for load in self._loads.values())

    @property
    def fill_the_gpu(self) -> bool:
        return any(load.fills_the_gpu for load in self._loads.values())

    def start_metering(self) -> None:
        self._meter.read()

    def charge(self, key: Key) -> None:
        """Put the GPU memory that has gone since the last reading down to this model."""
        load = self._loads.get(key)
        taken = self._meter.read() if load else None
        if load is None or taken is None:
            return
        load.gpu_mb = (load.gpu_mb or 0) + taken
        if fault := self._meter.excess(load.gpu_mb):
            self._server.stop()
            raise ServingFault("served", fault, out_of_memory=True)

    def make_room(self, excess: int, *, for_the_winner: bool) -> None:
        """Unload the least recently used, to free `excess` bytes. For the winner, all go if any must."""
        gpu_excess = self._gpu_excess(for_the_winner=for_the_winner)
        leaving = []
        for key, load in self._loads.items():
            if excess <= 0 and gpu_excess <= 0:
                break
            leaving.append(key)
            gpu_excess -= load.gpu_mb or 0
            if not for_the_winner:
                excess -= load.footprint
        self.unload(leaving)

    def _gpu_excess(self, *, for_the_winner: bool) -> float:
        """The MiB to give back. Those that stay may hold as much as is then free, and nothing beside the winner."""
        free = self._meter.free()
        if free is None:
            return 0
        in_use = sum(load.gpu_mb or 0 for load in self._loads.values())
        return in_use if for_the_winner else (in_use - free) / 2

    def unload(self, keys: Sequence[Key]) -> None:
        with self.unloading(keys):
            pass

    @contextlib.contextmanager
    def unloading(self, keys: Sequence[Key]) -> Iterator[None]:
        """They go while the block runs."""
        leaving = [self._loads.pop(key) for key in keys]
        # A new embedded server is quicker than an unload. An engine that fills the GPU gives its memory back late.
        is_quicker = not self._loads and self._server.info.kind == "embedded"
        if leaving and (is_quicker or any(load.fills_the_gpu for load in leaving)):
            self._server.stop()
        with self._server.unloading([name for load in leaving for name in reversed(load.names)]):
            yield
