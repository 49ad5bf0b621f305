"""Seeded histories of one store: writers that run at once and are cut short, and what must hold after each round.

Run by test_store_histories.py as `store_histories.py ADDRESS SEED...`. It is a script, since it forks.
"""

import errno
import gc
import itertools
import json
import logging
import os
import random
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import s3fs
from releases import release, workspace

from repo_builder.errors import RepoBuilderError
from repo_builder.release import bucket, deploy, history, interface, lease, storage
from repo_builder.release.ledger import Ledger

DISK_CHANGES = {"open", "os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "ctypes.dlsym"}
S3_CHANGES = {"put_object", "copy_object", "delete_object", "delete_objects"}
#: Each has a history of its own. All but the last releases were never published.
CHECKOUTS = {"a": [(2, None)], "b": [(7, None), (15, (3, 5))], "c": [(21, (3, 7))], "d": [(9, None), (4, None)]}


@dataclass(frozen=True)
class Writer:
    checkout: str
    rolls_back: bool = False
    stop_at: int | None = None  # the number of its changes that get through
    how: str = "kill"


def stop_at(step, how, in_s3):
    """Gives a counter of this process's changes to the store or the disk."""
    counter = itertools.count()

    def change():
        number = next(counter)
        if step is None or number < step:
            return
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "interrupt" and number == step:
            raise KeyboardInterrupt
        if how == "outage":
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def on_disk(event, arguments):
        if event in DISK_CHANGES and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            change()

    async def call_s3(self, method, *args, real=s3fs.S3FileSystem._call_s3, **kwargs):
        if method in S3_CHANGES:
            change()
        return await real(self, method, *args, **kwargs)

    if in_s3:
        s3fs.S3FileSystem._call_s3 = call_s3
    else:
        sys.addaudithook(on_disk)
    return counter


def start(writer, address):
    """In a process of its own, which writes to a pipe what it would tell its user."""
    reading, writing = os.pipe()
    gc.freeze()  # or the child would collect, and so close, this process's connections
    if child := os.fork():
        os.close(writing)
        return child, reading
    code = 1
    try:
        os.chdir(writer.checkout)
        counter = stop_at(writer.stop_at, writer.how, "://" in address)
        try:
            if writer.rolls_back:
                done = deploy.roll_back(workspace(), None, address, None)
            else:
                done = deploy.deploy(workspace(), None, address)
            os.write(writing, json.dumps([done.version, done.release.release_id, next(counter)]).encode())
        except (RepoBuilderError, OSError, KeyboardInterrupt) as error:
            os.write(writing, json.dumps([None, str(error), None]).encode())
        code = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(code)


class History:
    def __init__(self, address, releases):
        self.address, self.releases, self.acknowledged, self.may_be_empty = address, releases, {}, True
        self.store = storage.open_store(address, workspace())
        self.ledger = Ledger.of(self.store, "m")
        self.root = self.store.root if "://" in address else address

    def round(self, *writers):
        """Returns how many changes each writer made, if it ended by saying that it had published."""
        counts = []
        for writer, (child, pipe) in zip(writers, [start(writer, self.address) for writer in writers], strict=True):
            with os.fdopen(pipe) as said:
                version, release_id, changes = json.loads(said.read() or "[null, null, null]")
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL), writer
            assert version or writer.rolls_back or writer.stop_at is not None, f"{writer} was refused: {release_id}"
            if version:
                assert self.acknowledged.setdefault(version, release_id) == release_id, f"two releases are {version}"
                self.may_be_empty = False
            counts.append(changes)
        self.check()
        return counts

    def let_the_lease_lapse(self):
        """Every writer has ended, so this only saves the wait. Within a round, a dead writer's is waited out."""
        for path in self.ledger.system.glob(f"{self.ledger.root.rpartition('/')[0]}/lock.*"):
            self.ledger.system.rm_file(path)

    def delete_the_model(self):
        if self.store.names("m"):
            self.ledger.system.rm(f"{self.root}/m", recursive=True)
        self.may_be_empty = True
        self.check()

    def served(self):
        """The id of what a Triton would load from there, each of whose files must be that release's own."""
        config = interface.parse(self.store.read("m/config.pbtxt"))
        if config is None:
            return None
        own = self.releases[interface.release_id(config)]
        (version,) = config.version_policy.specific.versions or [int(n) for n in self.store.names("m") if n.isdigit()]
        wanted = {f"m/{path}": file for path, file in own.content(version).items() if path.startswith(f"{version}/")}
        for step in own.manifest.steps:
            wanted |= {f"{step}/{path}": file for path, file in own.step_content(step).items()}
        for warmup in config.model_warmup:
            wanted[f"m/warmup/{warmup.inputs['x'].input_data_file}"] = own.models / "m/warmup/input_0"
        wrong = [path for path, file in wanted.items() if self.store.read(path) != file.read_bytes()]
        if self.may_be_empty and wrong == [f"m/{version}/model.onnx"] and self.store.read(wrong[0]) is None:
            return None  # a first publication, whose model takes its name last
        assert not wrong, f"half a release is served: {wrong}"
        return own.manifest.release_id

    def check(self):
        served, listing = self.served(), self.ledger.listing()
        assert served or self.may_be_empty, "nothing is served"
        assert (listing.current and listing.current.release_id) == served, "the history misnames what is served"
        listed = {record.version: record.release_id for record in listing.records}
        assert len(listed) == len(listing.records), "a number is listed twice"
        assert self.acknowledged.items() <= listed.items(), f"of {self.acknowledged}, only {listed} are left"

    def check_copies(self):
        listing = self.ledger.listing()
        for record in listing.records:
            copy = self.ledger.fetch(listing, record, Path("copy").absolute())
            assert not copy.damage()
            assert record.release_id in self.releases, "it lists a release that nobody published"


def run(seed, address, releases):
    """An even seed stops a publication at step `seed // 2`, and an odd one a rollback. Chance picks the rest."""
    chance, past = random.Random(seed), History(address, releases)
    first, second, third = chance.sample(sorted(CHECKOUTS), 3)
    past.round(Writer(first), Writer(second))
    (changes,) = past.round(Writer(third, rolls_back=bool(seed % 2), stop_at=seed // 2))
    past.let_the_lease_lapse()
    if chance.random() < 0.25:
        past.delete_the_model()
    ways, most = (["kill", "outage"], 30) if "://" in address else (["kill", "outage", "interrupt"], 100)
    stops = [None, chance.randrange(most), chance.choice([None, chance.randrange(most)])]
    checkouts = chance.sample(sorted(CHECKOUTS), 3)
    past.round(
        *(Writer(c, chance.random() < 0.3, s, chance.choice(ways)) for c, s in zip(checkouts, stops, strict=True))
    )
    past.check_copies()
    return changes


def main(address, *seeds):
    logging.disable(logging.WARNING)
    os.fsync = lambda _: None  # only a power cut needs it
    bucket.TICK, lease.LEASE = 0, 6
    releases = {}
    for checkout, made in CHECKOUTS.items():
        Path(checkout).mkdir()
        os.chdir(checkout)
        for factor, steps in made:
            record = release(factor, steps=steps).manifest
        releases[record.release_id] = history.promoted(workspace())
        os.chdir("..")
    for seed in map(int, seeds):
        print(seed, end=" ", flush=True)
        print(run(seed, f"{address}/{seed}/models", releases), flush=True)
        shutil.rmtree(Path(address, str(seed)), ignore_errors=True)


main(*sys.argv[1:])
