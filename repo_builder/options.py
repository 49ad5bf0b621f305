"""What the user asked for. Imports nothing heavy: `--help` reads its defaults from here."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from repo_builder.errors import UsageError

BACKENDS = ("onnx", "torchscript", "tensorrt", "python")
PRECISIONS = ("fp32", "fp16", "bf16", "int8")
DEVICES = ("auto", "cpu", "gpu")
SERVERS = ("auto", "container", "local", "embedded")
OBJECTIVES = ("throughput", "latency")
PROBES = (
    "length",
    "scale",
    "negate",
    "zero",
    "outlier",
    "offset",
    "integer",
    "mask",
    "scalar",
    "text",
    "mixed",
    "trace",
)
DEFAULT_BUDGET = (20.0, 150.0)  # seconds: for a quick model, and the most for a slow one


@dataclass(frozen=True)
class BuildOptions:
    """One field per build flag, named like it."""

    name: str
    output: Path = Path("model_repository")
    force: bool = False
    no_promote: bool = False
    keep: int | None = None
    trust_code: bool = False

    # The model and its samples
    dataloader: Path | None = None
    label: str | None = None
    max_samples: int = 200
    batch_sizes: tuple[int, ...] = (1, 2, 4, 8)
    shape: tuple[str, ...] = ()
    ignore_unknown_parameters: bool = False

    # Candidates. No backends means all that this machine can run; no precisions means all that the gates allow.
    backends: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ()
    candidate: tuple[Path, ...] = ()
    only: tuple[str, ...] = ()
    step_timeout: float = 900.0
    static_shapes: bool = False
    max_fallback_ratio: float = 0.3
    no_cache: bool = False

    # The server
    device: str = "auto"
    server: str = "auto"
    image: str | None = None
    triton_dir: Path | None = None

    # The gate
    atol: float | None = None
    rtol: float | None = None
    max_l2: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None
    max_metric_drop: float | None = None
    skip_probes: tuple[str, ...] = ()

    # Speed
    objective: str = "throughput"
    max_latency_ms: float | None = None
    concurrency: int | None = None
    time_budget: float | None = None  # if None, the search sets one within DEFAULT_BUDGET

    # The report
    report_dir: Path | None = None
    profile_ops: bool = False
    warmup_runs: int | None = None
    timed_runs: int | None = None

    #: Parameters of the model file's own functions: as typed on the command line, and as Python values.
    model_argv: tuple[str, ...] = ()
    model_args: Mapping[str, Any] = field(default_factory=dict)

    @property
    def max_batch(self) -> int:
        return max(self.batch_sizes)

    @property
    def states_a_gate(self) -> bool:
        """Whether the user has said how much error a lossy candidate may have."""
        stated = (self.atol, self.rtol, self.min_cosine, self.min_top1, self.max_metric_drop)
        return any(value is not None for value in stated)

    @property
    def clients(self) -> int:
        """How many requests are kept in flight while measuring."""
        return self.concurrency or (1 if self.objective == "latency" else 2 * self.max_batch)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_name(model_file: Path) -> str:
    """The file's stem, with accents dropped and "_" for whatever else a name cannot hold."""
    letters = "".join(c for c in unicodedata.normalize("NFKD", model_file.stem) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", letters).lstrip(".-")[:128]
    return name if name.strip("_") else "model"


def check_name(name: str) -> str:
    """A model's name is a folder name and part of a URL, so it is held to what is safe in both."""
    if not re.fullmatch(r"\w[\w.-]{0,127}", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a Triton model. Pass --name with letters, digits, '_', '-' or '.'.")
    return name


def make_options(values: Mapping[str, Any]) -> BuildOptions:
    """Check and convert options given as text or as Python values. Unknown names go to the model file."""
    known = {option.name for option in fields(BuildOptions)}
    given = {name: value for name, value in values.items() if name in known and value is not None}
    for name in given.keys() & _CONVERTERS.keys():
        given[name] = checked(name, given[name], _CONVERTERS[name])
    given["model_args"] = {**given.get("model_args", {}), **{k: v for k, v in values.items() if k not in known}}
    return BuildOptions(**given)


def checked(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{flag(name)} {value}: {error}.") from None


def _number(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[Any], Any]:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"from {low} to {high}" if high < math.inf else f"above {low}" if above else f"of {low} or more"

    def convert(value: Any) -> Any:
        try:
            number = kind(str(value))
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and low <= number <= high) or (above and number == low):
            raise ValueError(f"expected {noun} {bounds}")
        return number

    return convert


def _choice(choices: Collection[str]) -> Callable[[Any], str]:
    def convert(value: Any) -> str:
        if str(value).lower() not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return str(value).lower()

    return convert


def _several(convert: Callable[[Any], Any], *, commas: bool = True) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str) and commas:
            value = value.replace(",", " ").split() or [""]
        elif isinstance(value, str) or not isinstance(value, Iterable):
            value = [value]
        return tuple(dict.fromkeys(convert(item) for item in value))

    return convert_all


def whole_numbers(value: Any) -> tuple[int, ...]:
    return tuple(sorted(_several(_number(int, 1))(value or "")))


def _path(value: Any) -> Path:
    return Path(value).expanduser().absolute()


seconds = _number(float, 0, above=True)

_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "name": check_name,
    "output": _path,
    "dataloader": _path,
    "label": str,
    "max_samples": _number(int, 1),
    "batch_sizes": whole_numbers,
    "shape": _several(str, commas=False),
    "backends": _several(_choice(BACKENDS)),
    "precisions": _several(_choice(PRECISIONS)),
    "candidate": _several(_path, commas=False),
    "only": _several(str),
    "step_timeout": seconds,
    "device": _choice(DEVICES),
    "server": _choice(SERVERS),
    "image": str,
    "triton_dir": _path,
    "max_fallback_ratio": _number(float, 0, 1),
    "min_cosine": _number(float, 0, 1),
    "min_top1": _number(float, 0, 1),
    "max_metric_drop": _number(float, 0),
    "atol": _number(float, 0),
    "rtol": _number(float, 0),
    "max_l2": _number(float, 0),
    "skip_probes": _several(_choice(PROBES)),
    "objective": _choice(OBJECTIVES),
    "max_latency_ms": _number(float, 0, above=True),
    "concurrency": _number(int, 1),
    "time_budget": seconds,
    "keep": _number(int, 1),
    "report_dir": _path,
    "warmup_runs": _number(int, 0),
    "timed_runs": _number(int, 1),
    "model_argv": tuple,
}
