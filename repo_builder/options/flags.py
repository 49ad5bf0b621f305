"""Options as flags, on a command line that they share with the model file's own."""

import argparse
from collections.abc import Mapping
from typing import Any, NoReturn

from repo_builder.errors import UsageError
from repo_builder.options import OPTIONS, BuildOptions, options_of
from repo_builder.options.values import flag

#: The flags of a build. A model file's parameter of the same name is set after `--`.
OWN_FLAGS = frozenset([*map(flag, OPTIONS), "--model", "--package", "--json", "--verbose", "--help"])


class Parser(argparse.ArgumentParser):
    """It raises where argparse would exit, and takes no abbreviation, which could swallow a model file's flag."""

    def __init__(self, advice: str, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)
        self._advice = advice

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. {self._advice}")


class Once(argparse.Action):
    """For a flag that names a thing to work on. Given twice, the first would be dropped in silence."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, spelling: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(f"{spelling} is given twice, and this command takes one. Run it once for each")
        setattr(namespace, self.dest, value)


def add_group(parser: argparse.ArgumentParser, group: type, *, first: Mapping[str, str] = {}) -> None:
    """`first` has flags that name a file, with their help."""
    section = parser.add_argument_group(group.__doc__)
    for spelling, text in first.items():
        section.add_argument(spelling, metavar="FILE", action=Once, help=text)
    for name, option in options_of(group).items():
        if not option.metavar:
            section.add_argument(flag(name), action="store_true", default=None, help=option.help)
        elif option.repeated:
            section.add_argument(
                flag(name), action="append", metavar=option.metavar, help=f"{option.help} (repeatable)"
            )
        else:
            section.add_argument(flag(name), metavar=option.metavar, help=option.help)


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
