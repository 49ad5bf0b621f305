"""Share the user's options out among the models that are adopted together."""

import json
from dataclasses import replace

from repo_builder.commands.adoption.keeping import AS_IT_IS
from repo_builder.commands.adoption.survey import Survey
from repo_builder.domain import NATIVE_BACKEND, ORIGINAL_BACKEND
from repo_builder.errors import UsageError
from repo_builder.folders.overlaying import OUTER
from repo_builder.options import BuildOptions
from repo_builder.options.values import flag
from repo_builder.triton import own_warmup
from repo_builder.triton.overlay import Overlay

#: These speak of one model's tensors or files.
_FOR_ONE_MODEL = ("config", "candidate", "shape", "state", "task", "max_metric_drop")
#: These bound the model that clients call, and would be too strict or too loose for a part of it.
_FOR_THE_WHOLE = ("max_latency_ms", "max_regression", "max_slowdown", "min_agreement", "against")
#: These need a build, so a model that is kept as written cannot honour them.
_FOR_A_BUILD = (*_FOR_ONE_MODEL, "max_latency_ms")


def refuse_without_a_name(options: BuildOptions) -> None:
    if stated := _stated(options, _FOR_ONE_MODEL):
        raise UsageError(f"{flag(stated[0])} is for one model. Say which with --name, or adopt REPOSITORY/NAME.")


def refuse_for_keeping(name: str, options: BuildOptions) -> None:
    if stated := _stated(options, _FOR_A_BUILD):
        raise UsageError(f"{name} is kept as it was written, so {flag(stated[0])} cannot apply to it. Leave it out.")


def _stated(options: BuildOptions, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(options, name) not in (None, ())]


def _without(options: BuildOptions, names: tuple[str, ...]) -> BuildOptions:
    return replace(options, **{name: getattr(BuildOptions, name) for name in names})


def for_model(name: str, main: str | None, survey: Survey, given: BuildOptions) -> BuildOptions:
    """`main` is the model that the user has named."""
    options = replace(given, dataloader=survey.samples.files.get(name))
    if not options.dataloader:
        options = replace(options, label=None)
    if name != main:
        options = replace(_without(options, _FOR_ONE_MODEL), name=name)
        options = replace(options, config=_handed_down(name, main, survey, given))
        if given.report_dir:
            options = replace(options, report_dir=given.report_dir / name)
        if not options.dataloader:
            options = replace(options, model_argv=(), model_args={})
        if not survey.is_outermost(name):
            options = replace(_without(options, _FOR_THE_WHOLE), precisions=("fp32",))
    if survey.originals.copies[name].steps:  # an ensemble has nothing of its own to tune
        return replace(options, only=(AS_IT_IS,), backends=(), precisions=())
    if survey.calls.required_by(name):  # the user's choice of conversions is for its callees
        only = tuple(candidate for candidate in options.only if candidate.startswith(f"{ORIGINAL_BACKEND}-"))
        return replace(options, only=only, backends=(), precisions=())
    return options


def _handed_down(name: str, main: str | None, survey: Survey, given: BuildOptions) -> tuple[str, ...]:
    """Of an ensemble's config fields, those for the steps that do its work.

    Python around a network is taken to prepare and finish for it. Where all is Python, all steps work.
    """
    configs = survey.originals.configs
    if not (main and given.config and survey.originals.copies[main].steps and name in configs):
        return ()
    steps = [step for step in survey.calls.required_by(main) if "ensemble_scheduling" not in configs.get(step, {})]
    networks = [step for step in steps if configs.get(step, {}).get("backend") != NATIVE_BACKEND]
    overlay = Overlay.of(given)
    stated = {}
    if name in (networks or steps):
        stated = {key: value for key, value in overlay.stated.items() if key not in (*OUTER, "name", "model_warmup")}
    inputs = [tensor["name"] for tensor in configs[name]["input"]]
    if name in steps and overlay.warmups and own_warmup.fits(overlay.warmups, inputs, inputs):
        stated["model_warmup"] = overlay.warmups
    return (json.dumps(stated),) if stated else ()
