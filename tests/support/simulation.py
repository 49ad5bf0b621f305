"""A lab whose clock and rates are simulated, so that the machine's speed plays no part in a test of the search."""

import contextlib
import random
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from repo_builder.domain import Artifact, Candidate, ServerInfo
from repo_builder.lab.lab import ServingFault
from repo_builder.options import make_options
from repo_builder.system.cache import Cache
from repo_builder.triton.overlay import Overlay
from repo_builder.tuning import budget, load, search, space, trials, verdict

GPU = ServerInfo("local", "", 16, "gpu", gpus=1)


@dataclass
class Simulation:
    """`rates` has a function for each candidate, of a config and a number of clients. It gives None for no memory."""

    monkeypatch: object
    rates: dict
    seconds_to_load: float = 2.0
    info: ServerInfo = GPU
    noise: float = 0.0
    seed: int = 0
    batch: object = lambda *_: 1  # a candidate's mean batch under a config
    between_tokens: tuple = ()  # the seconds of a step, for a model that generates text
    log, was_crowded, overlay = Path(), False, Overlay()

    def __post_init__(self):
        self.now, self.loaded, self.tried, self.random = 0.0, set(), set(), random.Random(self.seed)
        self.load_seconds = dict.fromkeys(self.rates, self.seconds_to_load)
        for module in (budget, trials):
            self.monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.monkeypatch.setattr(load, "measure", self.measure)
        self.monkeypatch.setattr(load.Generators, "needed_for", lambda *_: [])

    def measure(self, served, _requests, clients, seconds, *_):
        name, config = served
        self.tried.add((name, config, clients))
        rate = self.rates[name](config, clients)
        self.now += max(seconds, 2 * clients / rate) + clients / rate
        timed = rate * self.random.lognormvariate(0, self.noise)
        return load.Window(
            timed, [clients / rate], self.batch(name, config), 1, {"compute": 8 / rate}, self.between_tokens
        )

    @contextlib.contextmanager
    def serving(self, candidate, config):
        self.now += 0 if self.is_loaded(candidate, config) else self.load_seconds[candidate.name]
        if self.rates[candidate.name](config, 1) is None:
            self.tried.add((candidate.name, config, 0))
            raise ServingFault("served", "CUDA out of memory")
        self.loaded.add((candidate.name, config))
        yield candidate.name, config

    def is_loaded(self, candidate, config):
        return (candidate.name, config) in self.loaded

    def fits(self, *_):
        return True

    def gpu_mb(self, *_):
        return None

    def prepare(self, _):
        pass

    def search(self, batch_limit=1024, *, brief=False, **stated):
        """The search, and its winner's name and trial. A candidate's backend is the first word of its name, or ONNX."""
        options = make_options({"name": "m", **stated})
        signature = SimpleNamespace(batch_limit=batch_limit, batched=bool(batch_limit))
        plain = space.plain_config(signature, options, self.info)
        run = search.Search(self, signature, [], options, plain, None, Cache(Path("cache"), None), brief=brief)
        backends = {name: name.partition("-")[0] if "-" in name else "onnx" for name in self.rates}
        run.run([Candidate(n, backend, "fp32", artifact=Artifact(Path(), (), ())) for n, backend in backends.items()])
        winner, _ = verdict.confirm(run, options, lambda candidate, _: candidate, lambda _: None)
        return run, winner.name, winner.trial
