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
from repo_builder.options.flags import OWN_FLAGS, Parser
from repo_builder.options.secrets import hide_in
from repo_builder.options.values import boolean, flag

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
Function = Callable[..., object]


class _Numbers(argparse.Action):
    """Numbers of the type in `const`, apart or with commas between, as build-repo's own lists are written."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, words: Any, _: str | None = None
    ) -> None:
        try:
            setattr(namespace, self.dest, [self.const(part) for word in words for part in word.split(",") if part])
        except ValueError:
            raise argparse.ArgumentError(self, f"invalid {self.const.__name__} values: {' '.join(words)!r}") from None


class _TurnOff(argparse._StoreFalseAction):
    """The --no-NAME of a parameter that is a bool."""


def make_parser(functions: Sequence[Function], updates: Sequence[Function]) -> Parser:
    """`updates` are the files' `update_argparser` functions. What they define is not derived again."""
    advice = "Add --help to list the model file's flags."
    parser = Parser(advice, usage=argparse.SUPPRESS, add_help=False, conflict_handler="resolve")
    group = parser.add_argument_group("the model file's own flags")
    for update in updates:
        update(parser)
    actions = {action.dest: action for action in parser._actions}
    for function in functions:
        for name, parameter in _parameters(function).items():
            if name not in actions:
                actions[name] = _add_flag(group, function, parameter)
            elif parameter.default is parameter.empty and actions[name].default is argparse.SUPPRESS:
                actions[name].required = True
    return parser


def _add_flag(group: argparse._ArgumentGroup, function: Function, parameter: inspect.Parameter) -> argparse.Action:
    name = parameter.name
    required = parameter.default is parameter.empty
    default = "required" if required else f"default: {parameter.default!r}".replace("%", "%%")
    text = f"passed to {function.__name__}() ({default})"
    if flag(name) in OWN_FLAGS:
        text += "; give it after --"
    action = group.add_argument(
        *dict.fromkeys([flag(name), f"--{name}"]),
        required=required,
        default=argparse.SUPPRESS,  # each function keeps its own default
        help=text,
        **_conversion(_annotation(function, parameter)),
    )
    if action.type is boolean:
        group.add_argument(flag(f"no_{name}"), dest=name, action=_TurnOff, default=argparse.SUPPRESS)
    return action


def parse(
    parser: argparse.ArgumentParser, functions: Sequence[Function], options: BuildOptions
) -> tuple[list[dict[str, object]], list[str]]:
    """The keyword arguments for each function, and notes for the user."""
    notes = _clashes(parser, options)
    for action in parser._actions:
        if action.dest in options.model_args:
            action.required = False
    parsed, unknown = parser.parse_known_args(options.model_argv)
    values = {**vars(parsed), **options.model_args}

    if not any(map(_takes_any, functions)):
        declared_names = {name for function in functions for name in _parameters(function)}
        unknown += [name for name in options.model_args if name not in declared_names]
    if unknown:
        shown = " ".join(hide_in(unknown))
        if not options.ignore_unknown_parameters:
            parser.error(f"unknown arguments: {shown} ({_hint(parser, unknown[0])})")
        notes.append(f"Ignored unknown arguments: {shown}.")
    return [_arguments_of(function, values) for function in functions], notes


def _clashes(parser: argparse.ArgumentParser, options: BuildOptions) -> list[str]:
    """A note for each parameter that has not been set, and whose plain name sets something of ours instead."""
    typed = {word.partition("=")[0] for word in options.model_argv}
    already_set = {action.dest for action in parser._actions if typed.intersection(action.option_strings)}
    already_set.update(options.model_args)
    notes = []
    for action in parser._actions:
        if action.dest in already_set or isinstance(action, _TurnOff):
            continue
        if options.taken:
            ours = options.taken.intersection(action.option_strings)
        else:  # from Python or a project file, where a parameter goes by its name
            ours = OWN_FLAGS.intersection([flag(action.dest)])
        if not ours:
            continue
        spelling = min(ours)
        owner = "build-repo's" if spelling in OWN_FLAGS else "this command's"
        clash = f"{spelling} is {owner} own flag, so it does not set `{action.dest}` in the model file"
        if options.taken:
            remedy = f"end the command with: -- {spelling} VALUE"
        else:
            remedy = "pass it in `model_args`, or under `args` in a project file."
        if action.required:
            raise UsageError(f"{clash}. Rename that parameter, or {remedy}")
        notes.append(f"{clash}. To set that, {remedy}")
    return notes


def _hint(parser: argparse.ArgumentParser, unknown: str) -> str:
    name = unknown.lstrip("-").partition("=")[0]
    close = difflib.get_close_matches(flag(name), [*parser._option_string_actions, *OWN_FLAGS], 1, 0.8)
    if close and close[0] != unknown.partition("=")[0]:
        return f"did you mean {close[0]}?"
    return "--ignore-unknown-parameters would skip them"


def _arguments_of(function: Function, values: Mapping[str, object]) -> dict[str, object]:
    if _takes_any(function):
        return dict(values)
    parameters = _parameters(function)
    return {name: value for name, value in values.items() if name in parameters}


def _takes_any(function: Function) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return {name: p for name, p in inspect.signature(function).parameters.items() if p.kind in _NAMED}


def _annotation(function: Function, parameter: inspect.Parameter) -> object:
    annotation = parameter.annotation
    if isinstance(annotation, str):  # one at a time: the return type may name what only a type checker imports
        holder = types.SimpleNamespace(__annotations__={parameter.name: annotation})
        try:
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            annotation = typing.get_type_hints(holder, scope)[parameter.name]
        except Exception:
            annotation = parameter.empty
    if annotation is not parameter.empty:
        return annotation
    if isinstance(parameter.default, (list, tuple)) and parameter.default:
        return types.GenericAlias(list, type(parameter.default[0]))
    return type(parameter.default)


def _conversion(annotation: object) -> dict[str, Any]:
    """The `add_argument` settings that read a value of this type."""
    origin = typing.get_origin(annotation)
    inner = [argument for argument in typing.get_args(annotation) if argument is not type(None)]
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
    if annotation in (int, float, Path):
        return {"type": annotation}
    return {"type": str}
