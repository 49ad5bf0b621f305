"""build-repo.toml: a project's models, each as a layer of options."""

import difflib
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
from repo_builder.options import OPTIONS, BuildOptions, values

FILE = "build-repo.toml"
_MOST_BYTES = 1 << 20
_SECTIONS = ("defaults", "models")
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


@dataclass(frozen=True)
class Entry:
    model: Path | str
    options: Table  # a layer for `make_options`


@dataclass(frozen=True)
class Project:
    file: Path
    models: dict[str, Entry]
    environments: tuple[str, ...]
    configs: dict[str, Table]  # every `config` table, in any environment, by its place in the file

    def chosen(self, names: Collection[str]) -> dict[str, Entry]:
        for name in (name for name in names if name not in self.models):
            raise UsageError(f"{self.file} has no model {name}.{_nearest(name, self.models)}")
        return {name: self.models[name] for name in names or self.models}


def find(stated: Path | None = None) -> Path:
    """In this folder, or the nearest above it."""
    places = (
        [stated / FILE if stated.is_dir() else stated]
        if stated
        else [p / FILE for p in (Path.cwd(), *Path.cwd().parents)]
    )
    if file := next((place for place in places if place.is_file()), None):
        return file
    raise UsageError(f"{places[0]} does not exist. Write one with build-repo init, or build one model with --model.")


def load(file: Path, environment: str | None = None) -> Project:
    reader = _Reader(file)
    top = reader.table(_parsed(file), "", (*_SECTIONS, "env"))
    sections: dict[str | None, tuple[Table, dict[str, Table]]] = {
        None: reader.section({key: top[key] for key in _SECTIONS if key in top}, "")
    }
    for name, table in reader.table(top.get("env", {}), "env").items():
        sections[name] = reader.section(table, f"env.{name}.")
    environments = tuple(filter(None, sections))
    if environment not in sections:
        raise UsageError(f"{file} has no [env.{environment}].{_nearest(str(environment), environments)}")
    used, models = [sections[name] for name in dict.fromkeys([None, environment])], {}
    for name in dict.fromkeys(name for _, own in used for name in own):
        options: Table = {"name": name, "output": file.parent / BuildOptions.output, "config": (), "model_args": {}}
        for layer in (layer for defaults, own in used for layer in (defaults, own.get(name, {}))):
            args = _deep(options["model_args"], layer.get("args", {}))
            options |= {**layer, "config": (*options["config"], *layer.get("config", ())), "model_args": args}
        options.pop("args", None)
        if "model" not in options:
            raise UsageError(f'{file}: [models.{name}] has no `model`. Add one, as in model = "{name}.py".')
        values.check_name(options["name"])
        models[name] = Entry(options.pop("model"), options)
    if not models:
        raise UsageError(f'{file} lists no model. Add [models.NAME], with model = "FILE".')
    if len({(entry.options["output"], entry.options["name"]) for entry in models.values()}) < len(models):
        raise UsageError(f"{file} gives two models one `name`. Change one.")
    return Project(file, models, environments, reader.configs)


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


def _nearest(word: str, known: Collection[str]) -> str:
    return "".join(f" Did you mean {key}?" for key in difflib.get_close_matches(word, known, 1, 0))


class _Reader:
    def __init__(self, file: Path) -> None:
        self._file, self.configs = file, dict[str, Table]()

    def table(self, given: Any, place: str, keys: Collection[str] | None = None) -> Table:
        """Known `keys` may be in any letter case, and spelt like their flags."""
        if not isinstance(given, dict):
            raise UsageError(f"{self._file}: {place} must be a table. Start it with [{place}].")
        table = {}
        for written, value in given.items():
            key, where = written if keys is None else written.lower().replace("-", "_"), f" in [{place}]" * bool(place)
            if keys is not None and key not in keys:
                advice = " Put it under [defaults] or [models.NAME]." if key in KEYS else _nearest(key, keys)
                advice += " The model file's own parameters go in `args`." * ("args" in keys and key not in KEYS)
                raise UsageError(f"{self._file}: unknown key {brief(written, 60)}{where}.{advice}")
            if key in table:
                raise UsageError(f"{self._file}: {key} is given twice{where}. Remove one.")
            table[key] = value
        return table

    def section(self, given: Any, prefix: str) -> tuple[Table, dict[str, Table]]:
        table = self.table(given, prefix.rstrip("."), _SECTIONS)
        models = self.table(table.get("models", {}), f"{prefix}models")
        defaults = self._layer(table.get("defaults", {}), f"{prefix}defaults", KEYS.keys() - {"name"})
        return defaults, {name: self._layer(own, f"{prefix}models.{name}", KEYS) for name, own in models.items()}

    def _layer(self, given: Any, place: str, keys: Collection[str]) -> Table:
        return {key: self._value(key, value, f"{place}.{key}") for key, value in self.table(given, place, keys).items()}

    def _value(self, name: str, value: Any, place: str) -> Any:
        key, home = KEYS[name], self._file.parent
        items = value if key.many and isinstance(value, list) else [value]
        kinds = {
            key.kind,
            *["integer"] * (key.kind == "number" or name in ("gpus", "label")),
            *["string"] * (name == "config"),
        }
        if any(_JSON_TYPES.get(type(item)) not in kinds for item in items):
            noun = _NOUNS.get(key.kind, "a table") + ", or a list of such" * key.many
            raise UsageError(f"{self._file}: {place} must be {noun}, and is {brief(repr(value), 60)}.")
        if key.is_path or name in ("model", "config"):
            self._check_paths([item for item in items if isinstance(item, str)], place)
        if name == "args":
            return {str(parameter).replace("-", "_"): item for parameter, item in value.items()}
        if name == "model":
            return value if value.startswith(values.HUB) else home / Path(value).expanduser()
        if isinstance(value, dict):
            self.configs[place] = value
        if key.is_path or (name == "config" and isinstance(value, str)):
            value = [home / Path(item).expanduser() for item in items] if key.many else home / Path(value).expanduser()
        try:
            return OPTIONS[name].parse(json.dumps(value, default=str) if isinstance(value, dict) else value)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self._file}: {place} is {brief(repr(value), 60)}: {error}.") from None

    def _check_paths(self, paths: Collection[str], place: str) -> None:
        for path in paths:
            if not path:
                raise UsageError(f"{self._file}: {place} is empty. Give it a path, or remove it.")
            # TOML reads "out\table" as holding a tab.
            if re.search(r"[\b\t\n\f\r\x1b]", path) or ("\\" in path and os.sep == "/"):
                raise UsageError(f"{self._file}: {place} has a backslash or its escape. Put / between folders.")
