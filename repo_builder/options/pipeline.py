"""A pipeline's steps as a project file states them, and the order in which they can run."""

import difflib
import graphlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from repo_builder.errors import UsageError

MOST_STEPS = 64


class PipelineError(UsageError):
    """Its steps do not fit together."""


@dataclass(frozen=True)
class PipelineStep:
    number: int  # its place in the file, from 1
    model: str  # as in [models.NAME]
    #: The pipeline's name for each of the model's tensors. None if they all keep their own.
    inputs: Mapping[str, str] | None = None
    outputs: Mapping[str, str] | None = None

    def __str__(self) -> str:
        return f"step {self.number} ({self.model})"

    @property
    def takes(self) -> list[str]:
        return list((self.inputs or {}).values())

    @property
    def gives(self) -> list[str]:
        return list((self.outputs or {}).values())


def nearest(word: str, known: Collection[str]) -> str:
    """A sentence to follow the one that says that `word` is unknown."""
    return "".join(f" Did you mean {key}?" for key in difflib.get_close_matches(word, known, 1, 0))


def givers(steps: Sequence[PipelineStep]) -> dict[str, PipelineStep]:
    """The step that gives each of the pipeline's tensors."""
    giver_of: dict[str, PipelineStep] = {}
    for step in steps:
        for name in step.gives:
            if name in giver_of:
                raise PipelineError(f"{giver_of[name]} and {step} both give {name}. Give one of them another name.")
            giver_of[name] = step
    return giver_of


def in_running_order(steps: Sequence[PipelineStep]) -> list[PipelineStep]:
    """Each step after those that it takes a tensor from."""
    giver_of = givers(steps)
    by_number = {step.number: step for step in steps}
    needs = {step.number: [giver_of[name].number for name in step.takes if name in giver_of] for step in steps}
    try:
        return [by_number[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        cycle = [by_number[number] for number in error.args[1]]
        links = [_link_in_words(giver, taker) for giver, taker in itertools.pairwise(cycle)]
        raise PipelineError(f"its steps form a cycle: {', and '.join(links)}. Rename one of those tensors.") from None


def _link_in_words(giver: PipelineStep, taker: PipelineStep) -> str:
    name = next(name for name in giver.gives if name in taker.takes)
    return f"{giver} gives {name} to {taker}"


def check_joined(steps: Sequence[PipelineStep]) -> None:
    """A misspelt name would make one more input and one more output, and leave the steps in two groups."""
    joined = [steps[0]]
    apart = list(steps[1:])
    while apart:
        shared = {name for step in joined for name in (*step.takes, *step.gives)}
        joining = [step for step in apart if not shared.isdisjoint([*step.takes, *step.gives])]
        if not joining:
            raise PipelineError(
                f"{apart[0]} takes {', '.join(apart[0].takes)}, but {joined[-1]} gives {', '.join(joined[-1].gives)}, "
                "and no tensor joins the two. Give one name to the tensor that passes between them."
            )
        joined += joining
        apart = [step for step in apart if step not in joining]
