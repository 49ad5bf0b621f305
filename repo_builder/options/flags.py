"""Options as flags, on a command line that they share with the model file's own.

A name that was free in the first release belongs to any model file that declares it. So where there is a model file,
a later option is parsed at first only as `--build.NAME`. Its plain flag waits among the file's arguments until the
file has been asked.
"""

import argparse
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from repo_builder.errors import UsageError
from repo_builder.options import OPTIONS, BuildOptions, make_options, options_of
from repo_builder.options.values import flag

#: The flags of a build. A model file's parameter of the same name is set after `--`.
OWN_FLAGS = frozenset([*map(flag, OPTIONS), "--model", "--package", "--json", "--verbose", "--help"])
PREFIX = "build."
#: The names that were ours from the start. Never add to them: that would take a flag from users' model files.
RESERVED = frozenset(
    "atol backends batch_sizes candidate concurrency dataloader device force help ignore_unknown_parameters image json "  # noqa: SIM905
    "keep label max_fallback_ratio max_l2 max_latency_ms max_metric_drop max_samples min_cosine min_top1 model "
    "model_args model_argv name no_cache no_promote objective only output precisions profile_ops report_dir rtol "
    "server shape skip_probes static_shapes step_timeout time_budget timed_runs triton_dir trust_code verbose "
    "warmup_runs".split()
)
LATER = [name for name in OPTIONS if name not in RESERVED]


class Parser(argparse.ArgumentParser):
    """It raises where argparse would exit, and takes no abbreviation, which could swallow a model file's flag."""

    def __init__(self, advice: str, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._advice = advice

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. {self._advice}")

    def format_help(self) -> str:
        return super().format_help().replace(f"--{PREFIX}", "--")


class Once(argparse.Action):
    """For a flag that names a thing to work on. Given twice, the first would be dropped in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, spelling: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{spelling} is given twice, and this command takes one. Run it once for each")
        setattr(namespace, self.dest, value)


def add_group(
    parser: argparse.ArgumentParser, group: type, *, shared: bool = False, first: Mapping[str, str] = {}
) -> None:
    """`shared` is for a command that takes a model file. `first` has flags that name a file, with their help."""
    section = parser.add_argument_group(group.__doc__)
    for spelling, text in first.items():
        section.add_argument(spelling, metavar="FILE", action=Once, help=text)
    for name in options_of(group):
        if plain := not (shared and name in LATER):
            _add(section, name, flag(name))
        if shared:
            _add(section, name, flag(PREFIX + name), hidden=plain)


def _add(section: Any, name: str, spelling: str, *, hidden: bool = False) -> None:
    option = OPTIONS[name]
    text = argparse.SUPPRESS if hidden else option.help + " (repeatable)" * option.repeated
    reading = {"action": "append" if option.repeated else "store", "metavar": option.metavar}
    section.add_argument(
        spelling, dest=name, default=None, help=text, **(reading if option.metavar else {"action": "store_true"})
    )


def from_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `build()` as a layer of options, with the later names among the model file's arguments."""
    plain = {name: value for name, value in keywords.items() if name in LATER}
    rest = {name.removeprefix(PREFIX): value for name, value in keywords.items() if name not in plain}
    return rest | {"model_args": {**(rest.get("model_args") or {}), **plain}}


def contested(options: BuildOptions) -> list[str]:
    """The later options that were given by their plain names."""
    typed = {word.partition("=")[0] for word in options.model_argv}
    return [name for name in LATER if flag(name) in typed or name in options.model_args]


def reclaim(options: BuildOptions, declared: Collection[str] = ()) -> BuildOptions:
    """Take back each contested option that the model file has not `declared`."""
    parser, names = Parser("See build-repo --help.", add_help=False), {*contested(options)} - {*declared}
    for name in names:
        _add(parser, name, flag(name))
    parsed, rest = parser.parse_known_args(options.model_argv)
    keywords = dict(options.model_args)
    ours = {name: keywords.pop(name) for name in names & keywords.keys()}
    theirs = {"model_argv": rest, "model_args": keywords}
    return replace(make_options(vars(parsed), ours, options.given, theirs), taken=options.taken) if names else options


def as_words(options: BuildOptions) -> list[str]:
    """A command line that states these options, and the model file's arguments."""
    words = []
    for name in OPTIONS:
        value = getattr(options, name)
        if value != getattr(BuildOptions, name, None):
            words += _option_as_words(name, value)
    for_the_model = [f"{flag(name)}={value}" for name, value in options.model_args.items()]
    for_the_model += options.model_argv
    if any(word.partition("=")[0] in (*OWN_FLAGS, "-h", "-v") for word in for_the_model):
        words.append("--")
    return words + for_the_model


def _option_as_words(name: str, value: object) -> list[str]:
    option = OPTIONS[name]
    if not option.metavar:  # a switch
        return [flag(name)]
    if not isinstance(value, tuple):
        return [f"{flag(name)}={value}"]
    if option.repeated:
        return [f"{flag(name)}={item}" for item in value]
    return [f"{flag(name)}={','.join(map(str, value))}"]
