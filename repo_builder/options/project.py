"""build-repo.toml: a project's models and pipelines, each as a layer of options."""

import json
import os
import re
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from repo_builder.errors import UsageError, brief
from repo_builder.options import OPTIONS, BuildOptions, CandidateOptions, LimitOptions, options_of, values
from repo_builder.options.pipeline import MOST_STEPS, PipelineError, PipelineStep, in_running_order, nearest

FILE = "build-repo.toml"
_MOST_BYTES = 1 << 20
_SECTIONS = ("defaults", "models", "pipelines")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string", dict: "object"}
_NOUNS = {"boolean": "true or false", "integer": "a whole number", "number": "a number", "string": "text in quotes"}
Table = dict[str, Any]


@dataclass(frozen=True)
class Key:
    """What one key of a model's table holds."""

    kind: str  # as JSON Schema names it
    help: str
    many: bool = False  # a list of them, or one
    is_path: bool = False

    @property
    def noun(self) -> str:
        one = _NOUNS.get(self.kind, "a table")
        return f"{one}, or a list of such" if self.many else one


def _key(hint: Any, text: str) -> Key:
    kind = next(part for part in (*typing.get_args(hint), hint) if part in _JSON_TYPES)
    return Key(_JSON_TYPES[kind], text, typing.get_origin(hint) is tuple, kind is Path)


_HINTS = typing.get_type_hints(BuildOptions)
KEYS = {
    "model": Key("string", "a saved model, a Triton model's folder, hf:NAME, or a Python file with get_model()"),
    "args": Key("object", "the parameters of the model file's own functions"),
    **{name: _key(_HINTS[name], option.help) for name, option in OPTIONS.items()},
    "config": Key("object", "fields of Triton's ModelConfig, or the name of a .pbtxt file with them"),
}
#: These decide how one model is made. A pipeline joins models that are made already.
NOT_FOR_PIPELINES = frozenset(
    {"model", "task", "state", "batch_limit", *options_of(CandidateOptions), *options_of(LimitOptions)} - {"no_cache"}
)
STEP_KEYS = ("model", "inputs", "outputs")


@dataclass(frozen=True)
class Entry:
    """A model, or a pipeline of models."""

    model: Path | str | None  # None for a pipeline
    options: Table  # a layer for `make_options`
    steps: tuple[PipelineStep, ...] = ()


@dataclass(frozen=True)
class Project:
    file: Path
    models: dict[str, Entry]  # and then the pipelines
    environments: tuple[str, ...]
    configs: dict[str, Table]  # every `config` table, in any environment, by its place in the file

    def chosen(self, names: Collection[str]) -> dict[str, Entry]:
        for name in names:
            if name not in self.models:
                raise UsageError(f"{self.file} has no model {name}.{nearest(name, self.models)}")
        return {name: self.models[name] for name in names or self.models}


@dataclass(frozen=True)
class _Section:
    """The top of the file, or one environment."""

    defaults: Table
    models: dict[str, Table]
    pipelines: dict[str, Table]


def find(stated: Path | None = None) -> Path:
    """In this folder, or the nearest above it."""
    places = [folder / FILE for folder in (Path.cwd(), *Path.cwd().parents)]
    if stated and stated.is_dir():
        places = [stated / FILE]
    elif stated:
        places = [stated]
    if file := next((place for place in places if place.is_file()), None):
        return file
    raise UsageError(f"{places[0]} does not exist. Write one with build-repo init, or build one model with --model.")


def load(file: Path, environment: str | None = None) -> Project:
    reader = _Reader(file)
    top = reader.table(_parsed(file), "", (*_SECTIONS, "env"))
    sections = [reader.section({key: top[key] for key in _SECTIONS if key in top}, "")]
    environments = {
        name: reader.section(table, f"env.{name}.") for name, table in reader.table(top.get("env", {}), "env").items()
    }
    if environment in environments:
        sections.append(environments[environment])
    elif environment is not None:
        raise UsageError(f"{file} has no [env.{environment}].{nearest(environment, environments)}")
    names = dict.fromkeys(name for section in sections for name in section.models)
    models = {name: _model_entry(file, name, sections) for name in names}
    if not models:
        raise UsageError(f'{file} lists no model. Add [models.NAME], with model = "FILE".')
    for name in dict.fromkeys(name for section in sections for name in section.pipelines):
        models[name] = _pipeline_entry(file, name, sections, names)
    if len({(entry.options["output"], entry.options["name"]) for entry in models.values()}) < len(models):
        raise UsageError(f"{file} gives two models one `name`. Change one.")
    return Project(file, models, tuple(environments), reader.configs)


def _model_entry(file: Path, name: str, sections: list[_Section]) -> Entry:
    layers = [layer for section in sections for layer in (section.defaults, section.models.get(name, {}))]
    options = _merged(file, name, layers)
    if "model" not in options:
        raise UsageError(f'{file}: [models.{name}] has no `model`. Add one, as in model = "{name}.py".')
    return Entry(options.pop("model"), options)


def _pipeline_entry(file: Path, name: str, sections: list[_Section], models: Collection[str]) -> Entry:
    place = f"{file}: [pipelines.{name}]"
    if name in models:
        raise UsageError(f"{place} has the name of a model. Rename one of them.")
    layers = []
    for section in sections:
        shared = {key: value for key, value in section.defaults.items() if key not in {*NOT_FOR_PIPELINES, "args"}}
        layers += [shared, section.pipelines.get(name, {})]
    options = _merged(file, name, layers)
    if not options.get("steps"):
        raise UsageError(f'{place} has no `steps`. Add them, as in steps = [{{ model = "{min(models)}" }}].')
    steps: tuple[PipelineStep, ...] = options.pop("steps")
    for step in steps:
        if step.model not in models:
            raise UsageError(f"{place}: {step} is not under [models].{nearest(step.model, models)}")
    try:
        in_running_order(steps)
    except PipelineError as error:
        raise PipelineError(f"{place}: {error}") from None
    return Entry(None, options, steps)


def _merged(file: Path, name: str, layers: list[Table]) -> Table:
    """A later layer wins, but `config` tables add up, and `args` are merged key by key."""
    options: Table = {"name": name, "output": file.parent / BuildOptions.output, "config": (), "model_args": {}}
    for layer in layers:
        config = (*options["config"], *layer.get("config", ()))
        arguments = _deep(options["model_args"], layer.get("args", {}))
        options |= {**layer, "config": config, "model_args": arguments}
    options.pop("args", None)
    values.check_name(options["name"])
    return options


def _parsed(file: Path) -> Table:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise UsageError(f"{file} is over the limit of 1 MiB. Move data into files of their own.")
        text = file.read_text("utf-8-sig")
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        # With escapes, since the cause may be a space or a quote that only looks like the right one.
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
        raise UsageError(f"{file} is not TOML: {brief(str(error))}. Correct {brief(ascii(line), 100)}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{file} cannot be read: {brief(str(error))}. It must be TOML, saved as UTF-8.") from None


def _deep(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    both = {key: value for key, value in over.items() if isinstance(value, dict) and isinstance(base.get(key), dict)}
    return {**base, **over, **{key: _deep(base[key], value) for key, value in both.items()}}


def _advice(unknown: str, keys: Collection[str]) -> str:
    if unknown in KEYS and "steps" in keys:
        return " It is for one model, so put it under [models.NAME]."
    if unknown in KEYS:
        return " Put it under [defaults] or [models.NAME]."
    if "args" in keys:
        return f"{nearest(unknown, keys)} The model file's own parameters go in `args`."
    return nearest(unknown, keys)


def _tensor_names(given: object, place: str, prefix: str = "") -> dict[str, str]:
    """A model's tensor may be called `batch.ids`, which TOML reads as a table within a table unless it is quoted."""
    if not isinstance(given, dict) or not given:
        raise UsageError(f'{place} must give the pipeline\'s name for each tensor, as in {{ x = "query" }}.')
    names = {}
    for key, value in given.items():
        if isinstance(value, str) and value.strip():
            names[prefix + key] = value
        else:
            names |= _tensor_names(value, place, f"{prefix}{key}.")
    return names


class _Reader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.configs: dict[str, Table] = {}

    def table(self, given: object, place: str, keys: Collection[str] | None = None) -> Table:
        """Known `keys` may be in any letter case, and spelt like their flags."""
        if not isinstance(given, dict):
            raise UsageError(f"{self._file}: {place} must be a table. Start it with [{place}].")
        where = f" in [{place}]" if place else ""
        table = {}
        for written, value in given.items():
            key = written
            if keys is not None:
                key = written.lower().replace("-", "_")
                if key not in keys:
                    raise UsageError(f"{self._file}: unknown key {brief(written, 60)}{where}.{_advice(key, keys)}")
            if key in table:
                raise UsageError(f"{self._file}: {key} is given twice{where}. Remove one.")
            table[key] = value
        return table

    def section(self, given: object, prefix: str) -> _Section:
        table = self.table(given, prefix.rstrip("."), _SECTIONS)
        models = self.table(table.get("models", {}), f"{prefix}models")
        defaults = self._layer(table.get("defaults", {}), f"{prefix}defaults", KEYS.keys() - {"name"})
        layers = {name: self._layer(layer, f"{prefix}models.{name}", KEYS) for name, layer in models.items()}
        stated = self.table(table.get("pipelines", {}), f"{prefix}pipelines")
        pipelines = {name: self._pipeline(layer, f"{prefix}pipelines.{name}") for name, layer in stated.items()}
        return _Section(defaults, layers, pipelines)

    def _pipeline(self, given: object, place: str) -> Table:
        table = self.table(given, place, {*KEYS, "steps"} - NOT_FOR_PIPELINES)
        if "steps" not in table:
            return self._layer(table, place, KEYS)
        steps = table.pop("steps")
        if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
            raise UsageError(f'{self._file}: {place}.steps must be a list of tables, as in [{{ model = "NAME" }}].')
        if len(steps) > MOST_STEPS:
            raise UsageError(f"{self._file}: {place} has over {MOST_STEPS} steps. Join some of its models into one.")
        parsed = tuple(self._step(step, number, f"{place}.steps") for number, step in enumerate(steps, start=1))
        return {**self._layer(table, place, KEYS), "steps": parsed}

    def _step(self, given: Table, number: int, place: str) -> PipelineStep:
        step = self.table(given, place, STEP_KEYS)
        where = f"{self._file}: step {number} of {place}"
        if not isinstance(step.get("model"), str):
            raise UsageError(f'{where} names no model. Add model = "NAME", as in [models.NAME].')
        names = {
            side: _tensor_names(step[side], f"{where}: `{side}`") for side in ("inputs", "outputs") if side in step
        }
        return PipelineStep(number, step["model"], names.get("inputs"), names.get("outputs"))

    def _layer(self, given: object, place: str, keys: Collection[str]) -> Table:
        return {key: self._value(key, value, f"{place}.{key}") for key, value in self.table(given, place, keys).items()}

    def _value(self, name: str, value: Any, place: str) -> Any:
        key = KEYS[name]
        items = value if key.many and isinstance(value, list) else [value]
        self._check_type(name, items, f"{place} must be {key.noun}, and is {brief(repr(value), 60)}.")
        if key.is_path or name in ("model", "config"):
            self._check_paths([item for item in items if isinstance(item, str)], place)
        if name == "args":
            return {str(parameter).replace("-", "_"): item for parameter, item in value.items()}
        if name == "model":
            return value if value.startswith(values.HUB) else self._path(value)
        if key.is_path and key.many:
            value = [self._path(item) for item in items]
        elif key.is_path or (name == "config" and isinstance(value, str)):
            value = self._path(value)
        return self._parse(name, value, place)

    def _parse(self, name: str, value: object, place: str) -> object:
        try:
            if isinstance(value, dict):
                self.configs[place] = value
                return OPTIONS[name].parse(json.dumps(value, default=str))
            return OPTIONS[name].parse(value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self._file}: {place} is {brief(repr(value), 60)}: {error}.") from None

    def _path(self, written: str) -> Path:
        return self._file.parent / Path(written).expanduser()

    def _check_type(self, name: str, items: list[object], fault: str) -> None:
        kinds = {KEYS[name].kind}
        if KEYS[name].kind == "number" or name in ("gpus", "label"):
            kinds.add("integer")
        if name == "config":
            kinds.add("string")
        if any(_JSON_TYPES.get(type(item)) not in kinds for item in items):
            raise UsageError(f"{self._file}: {fault}")

    def _check_paths(self, paths: Collection[str], place: str) -> None:
        for path in paths:
            if not path:
                raise UsageError(f"{self._file}: {place} is empty. Give it a path, or remove it.")
            # TOML reads "out\table" as holding a tab.
            if re.search(r"[\b\t\n\f\r\x1b]", path) or ("\\" in path and os.sep == "/"):
                raise UsageError(f"{self._file}: {place} has a backslash or its escape. Put / between folders.")
