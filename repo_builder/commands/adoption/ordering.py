"""The steps of an ensemble that could put its responses, or a sequence's requests, out of order.

More instances of a step may let one request overtake another. That happens now and then, so no check is sure to see it.
"""

from repo_builder.commands.adoption import talking
from repo_builder.commands.adoption.survey import Survey


def keepers_of_order(survey: Survey, name: str) -> list[str]:
    """The models that must stay as written for this one's sake, with all that they call."""
    steps = survey.originals.copies[name].steps
    if talking.sequence_batchers(survey.originals, survey.calls, name):
        return survey.calls.with_callees(steps)
    return survey.calls.with_callees(fed_by_a_stream(survey, name))


def fed_by_a_stream(survey: Survey, name: str) -> list[str]:
    """The steps that are run once for each response of an earlier one."""
    configs = survey.originals.configs
    waiting = list(configs[name].get("ensemble_scheduling", {}).get("step", ()))
    streams = [step for step in waiting if talking.is_streamed(configs[step["model_name"]])]
    tensors = {tensor for step in streams for tensor in step.get("output_map", {}).values()}
    fed = []
    while step := next((step for step in waiting if tensors & {*step.get("input_map", {}).values()}), None):
        waiting.remove(step)
        fed.append(step["model_name"])
        tensors |= {*step.get("output_map", {}).values()}
    return fed
