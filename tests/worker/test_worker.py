"""Values that stay in the worker, and work that is isolated from it."""

import atexit
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from repo_builder.worker.forks import Lost, Task, isolated
from repo_builder.worker.parent import Worker

pytestmark = [pytest.mark.unit, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def test_one_worker_holds_several_values_and_a_handle_stands_for_its_value_anywhere():
    with Worker(60) as worker:
        first, second = worker.hold(list, "ab"), worker.hold(list, "c")
        worker.call(list.extend, first.there, second.there)
        assert worker.call(partial(dict, first=first.there), both=[first, second]) == {
            "first": ["a", "b", "c"],
            "both": [["a", "b", "c"], ["c"]],
        }


def steps(*actions):
    print("started", flush=True)
    return (action() for action in actions)


def test_each_way_to_stop_short_costs_only_the_rest_of_that_task():
    endings = [int, partial(os._exit, 3), partial(time.sleep, 600), partial(int, "x")]
    tasks = [Task(partial(steps, str, ending, str), Path(f"{n}.log")) for n, ending in enumerate(endings)]
    found = sorted(isolated(tasks, 2, lead=60, width=4), key=lambda pair: pair[0])
    (*whole, _, crashed, _, hung, _, raised) = [item for _, item in found]
    assert (whole, crashed) == (["", 0, ""], Lost("crashed: its process exited with status 3"))
    assert (hung.hung, raised.hung, raised.reason[:17]) == (True, False, "raised ValueError")


def test_work_that_cannot_fork_runs_in_this_process_and_still_has_its_log():
    tasks = [Task(partial(steps, os.getpid), Path(f"{forks}.log"), forks) for forks in (False, True)]
    pids = dict(isolated(tasks, 60))
    assert pids[0] == os.getpid() != pids[1]
    assert Path("False.log").read_text() == "started\n"


def test_a_library_gets_to_delete_its_temporary_files_and_a_handler_that_hangs_is_ended():
    with Worker(60) as worker:
        worker.hold(atexit.register, time.sleep, 600)  # the handlers run last to first
        folder = worker.hold(tempfile.TemporaryDirectory, dir=Path.cwd())
        path = Path(worker.call(getattr, folder.there, "name"))
        assert path.is_dir()
    assert not path.exists()


def test_the_libraries_in_a_worker_are_told_to_send_no_usage_data(monkeypatch):
    names = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")
    for name in names:
        monkeypatch.delenv(name, raising=False)
    with Worker(60) as worker:
        assert [worker.call(os.getenv, name) for name in names] == ["1", "1"]
