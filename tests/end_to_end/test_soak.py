"""Every kind of model on one server, for ten minutes, while clients misbehave and releases are deployed.

SOAK_SECONDS shortens it, SOAK_FOLDER keeps its builds for the next run, and SOAK_MODELS chooses some by name.
"""

import contextlib
import itertools
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import soak_models
import tiny_hub
from helpers import cli, serve

import repo_builder
from repo_builder.errors import RepoBuilderError

SECONDS = float(os.environ.get("SOAK_SECONDS", "600"))
MINUTE = 60
CLIENTS = 16
MISUSED = 0.1  # of the requests
MOST_GROWTH_MIB = 64  # of all the server's processes together


class Client:
    """Keeps count of what it sent, and notes whatever went otherwise than it should."""

    def __init__(self, number, subjects, patient, impatient):
        self.rng = np.random.default_rng(number)
        self.subjects, self.patient, self.impatient = subjects, patient, impatient
        self.sent, self.faults = Counter(), Counter()

    def run(self, done):
        while not done.is_set():
            name = str(self.rng.choice(list(self.subjects)))
            way = "good"
            if self.rng.random() < MISUSED:
                way = str(self.rng.choice(["bad", "oversized", "cancelled"]))
            self.sent[name, way] += 1
            try:
                self.send(name, way)
            except Exception as error:
                self.faults[f"{name}, {way}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"] += 1

    def send(self, name, way):
        subject, served = self.subjects[name], self.patient[name]
        if way == "good":
            subject.good(served, self.rng)
        elif way == "cancelled" and subject.cancelled:
            subject.cancelled(served, self.rng)
        elif way == "cancelled":
            with contextlib.suppress(RepoBuilderError):
                subject.good(self.impatient[name], self.rng)
        else:
            misuse = subject.oversized if way == "oversized" else subject.bad[self.rng.integers(len(subject.bad))]
            try:
                misuse(served, self.rng)
            except RepoBuilderError as error:
                assert "Deadline" not in str(error), "it was not refused, but left waiting"  # noqa: PT017
            else:
                raise AssertionError("it was answered")


def memory_mib(server):
    """By the model of each stub, and the rest under "server". A page that processes share counts once."""
    sizes = Counter()
    for process in psutil.Process(server.process._guard.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = "server"
            if process.name().startswith("triton_python"):
                owner = process.cmdline()[-2].partition(".")[0]
            rollup = dict(line.split()[:2] for line in Path(f"/proc/{process.pid}/smaps_rollup").open())  # noqa: SIM115
            sizes[owner] += (int(rollup["Pss_Anon:"]) + int(rollup["Pss_Shmem:"])) / 1024
    return sizes


def deploy_each_minute(server, names):
    """Returns the server's memory at the end of each minute."""
    releases = itertools.cycle(itertools.product(["second", "first"], names))
    started = time.monotonic()
    readings = []
    for minute in range(1, max(2, round(SECONDS / MINUTE)) + 1):
        if names:
            repository, name = next(releases)
            run = cli("deploy", repository, "--name", name, "--url", server.grpc_url, "--force", "--json")
            assert run.code == 0, server.death() or run.stderr
            assert not run.json["unchanged"]
        time.sleep(max(1, started + minute * min(MINUTE, SECONDS / 2) - time.monotonic()))
        assert server.death() is None
        readings.append(memory_mib(server))
    return readings


@pytest.mark.slow
def test_no_client_hurts_another_and_memory_stays_flat(monkeypatch):
    if folder := os.environ.get("SOAK_FOLDER"):
        Path(folder).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
    names = os.environ.get("SOAK_MODELS", ",".join(soak_models.SUBJECTS)).split(",")
    tiny_hub.seeded()
    subjects = {name: soak_models.SUBJECTS[name]() for name in names}

    done = threading.Event()
    with serve("first") as server, contextlib.ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:

        def connected(timeout):
            url = server.grpc_url
            return {name: stack.enter_context(repo_builder.connect(url, name, timeout=timeout)) for name in names}

        patient, impatient = connected(timeout=60), connected(timeout=0.002)
        clients = [Client(number, subjects, patient, impatient) for number in range(CLIENTS)]
        running = [pool.submit(client.run, done) for client in clients]
        try:
            readings = deploy_each_minute(server, [name for name in soak_models.DEPLOYED if name in names])
        finally:
            done.set()
        for one in running:
            one.result()

    sent = sum((client.sent for client in clients), Counter())
    totals = [round(reading.total()) for reading in readings]
    growth = {owner: round(size) for owner, size in (readings[-1] - readings[0]).most_common(5)}
    print(f"{sent.total()} requests. MiB after each minute: {totals}. Most growth: {growth}.")
    faults = sum((client.faults for client in clients), Counter())
    assert not faults, "\n".join(f"{times} times {fault}" for fault, times in faults.most_common(20))
    assert len(sent) == 4 * len(names), "some model was not used in every way"
    assert max(totals) - totals[0] < MOST_GROWTH_MIB, (totals, growth)
