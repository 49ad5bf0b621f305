"""Have the user's own torch module answer on the GPU.

Between such runs its weights are on the host, in their own type: exporters and pickles need them there, and the
server needs the GPU's memory. CUDA does not survive a fork, so it is started in a fork of the worker and ends with
that fork. A device-side assert breaks CUDA for a whole process, and so costs one fork and one answer.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from repo_builder.errors import describe
from repo_builder.inspection.loading.snapshot import Snapshot
from repo_builder.options import BuildOptions
from repo_builder.worker.forks import Lost, Task, isolated

if TYPE_CHECKING:
    import torch

Question = TypeVar("Question")
Answer = TypeVar("Answer")

DEVICE = "cuda"
#: What torch and the driver say in a fork of a process that has started CUDA.
_STARTED_BEFORE_THE_FORK = re.compile("forked subprocess|initialization (error|failed)")
_TYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class _OnTheGpu:
    """A run's first item, once the weights are there."""


@dataclass
class NativeGpu:
    module: torch.nn.Module
    log: Path
    timeout: float  # for moving the weights, and for each answer
    #: False where CUDA must run in the worker itself: the user's code has started it there, or cannot be forked.
    forks: bool = True
    #: Why the GPU is not to be used at all, as the end of a sentence that starts "since".
    ruled_out: str | None = None

    @classmethod
    def of(cls, module: torch.nn.Module, folder: Path, options: BuildOptions, *, forks: bool = True) -> NativeGpu:
        gpu = cls(module, folder / "gpu.log", options.step_timeout, forks)
        if options.device == "cpu":  # only `check` has that with a model for a GPU
            gpu.ruled_out = "a running server may need the GPU's memory"
        return gpu

    def ask(self, answer: Callable[[Question], Answer], questions: Sequence[Question]) -> list[Answer | Lost]:
        """`answer(question)` for each question while the module is on the GPU, or else why there is none."""
        import torch

        if self.ruled_out:
            return [Lost(self.ruled_out)] * len(questions)
        if not torch.cuda.is_available():
            return [Lost(f"this Python's torch, {torch.__version__}, cannot use CUDA")] * len(questions)
        answers: list[Answer | Lost] = []
        while waiting := questions[len(answers) :]:
            task = Task(partial(self._run, answer, waiting), self.log, self.forks)
            start, *results = (item for _, item in isolated([task], self.timeout))
            if not isinstance(start, Lost):
                answers += [result for result in results if not isinstance(result, _OnTheGpu)][: len(waiting)]
            elif self.forks and _STARTED_BEFORE_THE_FORK.search(start.reason):
                self.forks = False
            else:
                answers += [Lost(f"moving the model to the GPU {start.reason}")] * len(waiting)
        return answers

    def _run(
        self, answer: Callable[[Question], Answer], questions: Sequence[Question]
    ) -> Iterator[_OnTheGpu | Answer | Lost]:
        """It stops short after a question that breaks CUDA."""
        turn_off_tf32()
        with moved(self.module, DEVICE):
            yield _OnTheGpu()
            for question in questions:
                try:
                    result: Answer | Lost = answer(question)
                except Exception as error:
                    result = Lost(f"on the GPU the model raised {describe(error, 160)}")
                yield result
                if isinstance(result, Lost) and _is_cuda_broken():
                    return


def turn_off_tf32() -> None:
    """torch lets cuDNN use TF32 by default, and the user's code may have allowed it for matrix products too."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    if hasattr(torch.backends.cudnn, "conv"):  # from torch 2.9, these two would now inherit a wider setting
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cudnn.rnn.fp32_precision = "ieee"  # type: ignore[attr-defined]


def _is_cuda_broken() -> bool:
    """After a device-side assert, every CUDA call of the process fails."""
    import torch

    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@contextlib.contextmanager
def moved(module: torch.nn.Module, device: str) -> Iterator[None]:
    """The module's tensors on the host are kept, and put back. So the way back works even if CUDA no longer does."""
    import torch

    untouched = Snapshot(module)  # for what a call leaves on the device, such as a cache of positions
    weights = [(parameter, parameter.data) for parameter in module.parameters()]
    buffers = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
    ]
    try:
        module.to(device)
        yield
    finally:
        for parameter, data in weights:
            parameter.data = data
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        untouched.restore()
        with contextlib.suppress(RuntimeError):
            torch.cuda.empty_cache()


def notes_on(results: Sequence[object], dtype: str) -> list[str]:
    """Where the reference answers were made, given what `ask` returned. The host gave those that are `Lost`."""
    lost = [result for result in results if isinstance(result, Lost)]
    precision = _TYPES.get(dtype, dtype)
    if len(lost) == len(results):
        notes = [f"The reference answers were made on the CPU, since {lost[0].reason.rstrip('.')}."]
    else:
        notes = [f"The reference answers were made on the GPU, in {precision}, with TF32 off."]
        if lost:
            notes.append(f"{len(lost)} of them were asked of the CPU instead, since {lost[0].reason.rstrip('.')}.")
    if precision in ("fp16", "bf16"):
        notes.append(
            f"The model's own type is {precision}, which counts as full precision. A candidate that is named fp32 is "
            "at least as precise as that."
        )
    return notes
