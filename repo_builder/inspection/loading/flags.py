"""Turn the parameters of a model file's functions into command-line flags."""

import argparse
import difflib
import enum
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from repo_builder.errors import UsageError
from repo_builder.options import BuildOptions
from repo_builder.options.flags import RESERVED, Parser, contested
from repo_builder.options.secrets import hide_in
from repo_builder.options.values import boolean, flag

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _Numbers(argparse.Action):
    """Numbers of the type in `const`, apart or with commas between, as build-repo's own lists are written."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, words: Any, _: str | None = None) -> None:
        try:
            setattr(namespace, self.dest, [self.const(part) for word in words for part in word.split(",") if part])
        except ValueError:
            raise argparse.ArgumentError(self, f"invalid {self.const.__name__} values: {' '.join(words)!r}") from None


def make_parser(functions: Sequence[Callable[..., Any]], updates: Sequence[Callable[..., Any]]) -> Parser:
    """`updates` are the files' `update_argparser` functions. What they define is not derived again."""
    advice = "Add --help to list the model file's flags."
    parser = Parser(advice, usage=argparse.SUPPRESS, add_help=False, conflict_handler="resolve")
    group = parser.add_argument_group("the model file's own flags")
    for update in updates:
        update(parser)
    defined = {action.dest: action for action in parser._actions}
    for function in functions:
        for name, parameter in _parameters(function).items():
            required = parameter.default is parameter.empty
            if name in defined:
                defined[name].required |= required and defined[name].default is argparse.SUPPRESS
            elif name not in RESERVED:
                default = "required" if required else f"default: {parameter.default!r}".replace("%", "%%")
                defined[name] = group.add_argument(
                    *dict.fromkeys([flag(name), f"--{name}"]),
                    required=required,
                    default=argparse.SUPPRESS,  # each function keeps its own default
                    help=f"passed to {function.__name__}() ({default})",
                    **_conversion(_annotation(function, parameter)),
                )
                if defined[name].type is boolean and f"no_{name}" not in RESERVED:
                    group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", default=argparse.SUPPRESS)
    return parser


def parse(
    parser: argparse.ArgumentParser, functions: Sequence[Callable[..., Any]], options: BuildOptions
) -> tuple[list[dict[str, Any]], list[str]]:
    """The keyword arguments for each function, and notes for the user."""
    typed, clashes = {word.partition("=")[0] for word in options.model_argv}, []
    for action in parser._actions:
        action.required &= action.dest not in options.model_args
        if (lost := options.taken.intersection(action.option_strings)) and typed.isdisjoint(action.option_strings):
            clash = f"{min(lost)} is this command's own flag, so it does not set `{action.dest}` in the model file"
            advice = f"To set that, end the command with: -- {min(lost)} VALUE"
            if action.required:
                raise UsageError(f"{clash}. {advice}")
            clashes.append(f"{clash}. {advice}")
    parsed, unknown = parser.parse_known_args(options.model_argv)
    values = {**vars(parsed), **options.model_args}
    takes_any = list(map(_takes_any, functions))
    if not any(takes_any):
        known = {name for function in functions for name in _parameters(function)}
        unknown += [name for name in options.model_args if name not in known]
    if unknown and not options.ignore_unknown_parameters:
        flags = [*parser._option_string_actions, *map(flag, RESERVED)]
        close = difflib.get_close_matches(flag(unknown[0].lstrip("-").partition("=")[0]), flags, 1, 0.8)
        hint = f"did you mean {close[0]}?" if close else "--ignore-unknown-parameters would skip them"
        parser.error(f"unknown arguments: {' '.join(hide_in(unknown))} ({hint})")
    notes = clashes + ([f"Ignored unknown arguments: {' '.join(hide_in(unknown))}."] if unknown else [])

    arguments = []
    for function, everything in zip(functions, takes_any, strict=True):
        parameters = _parameters(function)
        for name in sorted((parameters.keys() & RESERVED) - values.keys()):
            clash = f"{flag(name)} is build-repo's own flag, so it cannot set `{name}` in {function.__name__}()"
            if parameters[name].default is inspect.Parameter.empty:
                raise UsageError(f"{clash}. Rename that parameter, or give it a default.")
            notes.append(f"{clash}, which keeps its default.")
        arguments.append({name: value for name, value in values.items() if everything or name in parameters})
    return arguments, notes


def declared(parser: Parser, functions: Sequence[Callable[..., Any]], options: BuildOptions) -> set[str]:
    """The contested options that these functions would have been given before we had an option of that name."""
    named = {name for function in functions for name in _parameters(function)}
    keywords = options.model_args if any(map(_takes_any, functions)) else named
    return {name for name in contested(options) if name in keywords or flag(name) in parser._option_string_actions}


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return {name: p for name, p in inspect.signature(function).parameters.items() if p.kind in _NAMED}


def _annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if isinstance(annotation, str):  # one at a time: the return type may name what only a type checker imports
        holder = types.SimpleNamespace(__annotations__={"it": annotation})
        try:
            annotation = typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["it"]
        except Exception:
            annotation = parameter.empty
    if annotation is not parameter.empty:
        return annotation
    if isinstance(parameter.default, (list, tuple)) and parameter.default:
        return types.GenericAlias(list, type(parameter.default[0]))
    return type(parameter.default)


def _conversion(annotation: Any) -> dict[str, Any]:
    """The `add_argument` settings that read a value of this type."""
    origin, inner = typing.get_origin(annotation), [a for a in typing.get_args(annotation) if a is not type(None)]
    if origin in (typing.Union, types.UnionType):
        return _conversion(float if float in inner else inner[0])
    if origin is typing.Literal:
        return {"type": type(inner[0]), "choices": inner}
    if (origin or annotation) in (list, tuple, Sequence):
        item = _conversion(inner[0] if inner else str)
        if item["type"] in (int, float):
            return {"type": str, "nargs": "+", "action": _Numbers, "const": item["type"]}
        return {**item, "nargs": "+"}
    if annotation is bool:
        return {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
        by_text = {text: item for item in annotation for text in (item.name, str(item.value))}
        return {"type": lambda text: by_text.get(text, text), "choices": list(annotation)}
    return {"type": annotation if annotation in (int, float, Path) else str}
