"""What the user asked for. Each option is declared once, here, as a field named like its flag.

Its flag, check, place in a package, part in the cache's keys and reproducing command all follow from that.
`--help` reads this file, so it imports nothing heavy.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from repo_builder.options import values
from repo_builder.options.values import above_zero, choice, number, path, positive, several, share
from repo_builder.tables import BACKENDS

G = TypeVar("G")
#: Each precision, with the compute capability from which a GPU has it.
LEAST_CAPABILITY = {"fp32": 0.0, "tf32": 8.0, "fp16": 0.0, "bf16": 8.0, "int8": 0.0, "fp8": 8.9}
PRECISIONS = tuple(LEAST_CAPABILITY)
PROBES = (
    *("length", "scale", "negate", "zero", "outlier", "offset", "nan"),
    *("integer", "mask", "scalar", "text", "mixed", "trace"),
    *("threshold", "missing", "category"),
)
DEFAULT_BUDGET = (20.0, 150.0)  # seconds: for a quick model, and the most for a slow one
CLIMBING_BUDGET = 600.0  # the most, where the search also raises the batch
GPU_BATCH_LIMIT = 1024
_BUDGET = "{:g}, or up to {:g} for a slow model and {:g} on a GPU".format(*DEFAULT_BUDGET, CLIMBING_BUDGET)


@dataclass(frozen=True)
class Option:
    parse: Callable[..., object]
    metavar: str | None  # None for a switch
    help: str
    repeated: bool = False  # its flag is given once for each value
    packed: bool = False  # a package carries it. Only for what describes the model or its gate: never a path or image.
    needs_model: bool = False  # it cannot be stated for a package
    keyed: bool = True  # a change to it makes a rebuild start afresh
    strictest: float | None = None  # for a limit of the gate: the value that allows no error


def option(default: object, parse: Callable[..., object], metavar: str | None, text: str, **facts: Any) -> Any:
    """A field that is an option. `text` may quote the default as {}."""
    declared = Option(parse, metavar, text.format(default), **facts)
    return field(default=default, kw_only=default is not MISSING, metadata={"option": declared})


def switch(text: str, **facts: Any) -> Any:
    return option(False, values.boolean, None, text, **facts)


def one_of(*choices: str, text: str = "") -> Any:
    return option(choices[0], choice(choices), "|".join(choices), f"{text} (default: {{}})".lstrip())


def some_of(choices: Collection[str], metavar: str, text: str, **facts: Any) -> Any:
    return option((), several(choice(choices)), metavar, text.format(",".join(choices)), **facts)


def _backend(given: object) -> str:
    """Triton's own name for AOTInductor's platform is taken too."""
    return choice(BACKENDS)(str(given).replace("torch_aoti", "aoti"))


def repeated(parse: Callable[..., object], metavar: str, text: str, **facts: Any) -> Any:
    return option((), several(parse, commas=False), metavar, text, repeated=True, needs_model=True, **facts)


def limit(strictest: float, text: str, **facts: Any) -> Any:
    """A limit of the gate. `strictest` is the value that allows no error: 1 for a share, and 0 for an amount."""
    parse = share if strictest else values.amount
    return option(None, parse, "X", text, strictest=strictest, packed=True, **facts)


@dataclass(frozen=True)
class ModelOptions:
    """the model"""

    name: str = option(MISSING, values.check_name, "N", "the model's name in Triton (default: the file's stem)")
    dataloader: Path | None = option(
        None, path, "FILE", "the samples: a data file, a folder of images or audio, or a Python file", needs_model=True
    )
    task: str | None = option(
        None, values.task, "TASK", f"for a Hugging Face model: {', '.join(values.TASKS)}", needs_model=True
    )
    trust_code: bool = switch("load a pickle, a Hub model's own code, or the Python code in a --package")
    label: str | None = option(
        None, str, "INDEX_OR_KEY", "which item or column of a sample is its label, or 'none'", needs_model=True
    )
    max_samples: int = option(200, positive, "N", "use this many samples at most (default: {})")
    batch_sizes: tuple[int, ...] = option(
        (1, 2, 4, 8), values.whole_numbers, "1,2,4,8", "the largest is always accepted by what is promoted", packed=True
    )
    batch_limit: int | None = option(
        None,
        positive,
        "N",
        f"let the search raise the batch this far (default on a GPU: {GPU_BATCH_LIMIT})",
        needs_model=True,
    )
    shape: tuple[str, ...] = repeated(str, "NAME:MIN:OPT:MAX", "an input's range, as in x:1:16:64", packed=True)
    state: tuple[str, ...] = repeated(values.pair, "INPUT=OUTPUT", "keep this tensor on the server within a sequence")
    check_nan: bool = switch(
        "require the model's own answer to NaN in an input, where an error would do", needs_model=True
    )
    step_timeout: float = option(
        900.0, above_zero, "SECONDS", "limit for loading, and for each conversion (default: {:g})"
    )
    ignore_unknown_parameters: bool = switch("skip flags that the model file does not take")

    # The build works these two out from the rest, and neither is stored.
    #: Why the model may not be batched, whatever it allows.
    unbatched: str = field(default="", kw_only=True, compare=False, repr=False, metadata={"exclude": True})
    #: Whether a GPU will serve it. It then keeps its checkpoint's type, and gives the reference answers there.
    for_gpu: bool = field(default=False, kw_only=True, compare=False, repr=False, metadata={"exclude": True})

    @property
    def max_batch(self) -> int:
        return max(self.batch_sizes)


def request_limit(default: int | None, metavar: str, text: str, least: int = 1) -> Any:
    """It is written into the model's Python files, so a package carries it and cannot change it."""
    if default:
        text += " (default: {})"
    return option(default, number(int, least), metavar, text, packed=True, needs_model=True)


@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    """limits, past which the server refuses a request"""

    max_request_bytes: int = request_limit(128 << 20, "BYTES", "all the strings and files of a request")
    max_request_rows: int = request_limit(1024, "N", "the rows of a request to a Hugging Face task")
    max_text_bytes: int = request_limit(1 << 20, "BYTES", "one text or prompt")
    max_request_text_bytes: int = request_limit(4 << 20, "BYTES", "all the texts of a request to a Hugging Face task")
    max_input_tokens: int = request_limit(16_384, "N", "one text or prompt, for a model with no limit of its own")
    max_labels: int = request_limit(32, "N", "the candidate labels of one text, in zero-shot classification", least=4)
    max_image_pixels: int = request_limit(61_000_000, "N", "one image, as it is sent")
    max_image_side: int = request_limit(65_535, "PIXELS", "the longer side of an image")
    max_resized_pixels: int = request_limit(8_000_000, "N", "one image, as the model's processor resizes it")
    max_audio_seconds: int | None = request_limit(
        None, "SECONDS", "one clip (default: 120, or 3600 for Whisper or a pipeline with chunk_length_s)"
    )
    max_audio_rate: int = request_limit(384_000, "N", "a clip's sample rate times its channels")
    # The least values of these four are what the gate's own requests need.
    max_output_tokens: int = request_limit(32_768, "N", "the tokens that are generated for a request", least=32)
    max_stop_strings: int = request_limit(64, "N", "the stop strings of a request", least=2)
    max_stop_bytes: int = request_limit(1024, "BYTES", "one stop string", least=32)
    max_waiting_requests: int = request_limit(256, "N", "requests that wait to be generated", least=64)

    @property
    def request_limits(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in options_of(LimitOptions)}


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions:
    """the repository"""

    output: Path = option(Path("model_repository"), path, "REPO", "where to promote to (default: {})")
    force: bool = switch("replace a folder that build-repo did not write, or change what clients see", keyed=False)
    no_promote: bool = switch("do everything but change the repository")
    keep: int | None = option(None, positive, "N", "keep only the newest N releases (default: all)")
    config: tuple[str, ...] = option(
        (),
        values.configs,
        "FILE.pbtxt",
        "fields of your own for config.pbtxt; the search tunes the rest",
        repeated=True,
    )


@dataclass(frozen=True, kw_only=True)
class CandidateOptions:
    """candidates"""

    backends: tuple[str, ...] = option(
        (), several(_backend), "LIST", f"some of {','.join(BACKENDS)} (default: all that can run)"
    )
    precisions: tuple[str, ...] = some_of(
        PRECISIONS, "LIST", "some of {} (default: all that the gate allows)", packed=True
    )
    candidate: tuple[Path, ...] = repeated(path, "FILE", "add an ONNX, TorchScript or plan file")
    only: tuple[str, ...] = option((), several(str), "NAMES", "build just these candidates")
    max_fallback_ratio: float = option(
        0.3, share, "X", "share of a lower precision's nodes that may stay in fp32 (default: {})", packed=True
    )
    static_shapes: bool = switch("build TensorRT plans for the samples' shapes alone", packed=True)
    cache_mb: int = option(
        1024, positive, "MIB", "the keys and values that each instance of a chat model keeps (default: {})", packed=True
    )
    no_cache: bool = switch("convert and measure again, even what has not changed", keyed=False)


# A release's manifest stores this group. An older build-repo would check a release without a new field, so one takes
# a new format version.
@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """the accuracy gate (default: within 1e-4 of each output's scale)"""

    atol: float | None = limit(0, "allow atol + rtol * |expected| instead")
    rtol: float | None = limit(0, "without --atol, relative to the output's scale")
    max_l2: float | None = limit(0, "also bound each sample's L2 error, at every stage")
    min_cosine: float | None = limit(1, "for lower precisions: each sample's least cosine similarity")
    min_top1: float | None = limit(1, "for lower precisions: the least share of unchanged top-1 answers")
    max_metric_drop: float | None = limit(0, "for lower precisions: how far get_metric() may fall", needs_model=True)
    skip_probes: tuple[str, ...] = some_of(PROBES, "KINDS", f"leave out some of: {', '.join(PROBES)}", packed=True)

    @property
    def states_a_gate(self) -> bool:
        """Whether the user has said how much error a lossy candidate may have."""
        stated = (self.atol, self.rtol, self.min_cosine, self.min_top1, self.max_metric_drop)
        return any(value is not None for value in stated)

    def limits(self, margin: float = 1.0) -> dict[str, Any]:
        """The limits that are stated, each allowing only this share of its error."""
        limits = {}
        for name, declared in options_of(GateOptions).items():
            stated = getattr(self, name)
            if declared.strictest is not None and stated is not None:
                limits[name] = declared.strictest + margin * (stated - declared.strictest)
        return limits


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    """speed"""

    objective: str = one_of("throughput", "latency", text="latency ranks at one client")
    max_latency_ms: float | None = option(None, above_zero, "MS", "promote only what keeps its p99 within this")
    max_gpu_memory_mb: int | None = option(None, positive, "MIB", "promote only what takes at most this of each GPU")
    concurrency: int | None = option(
        None, positive, "N", "requests in flight while measuring (default: twice the largest batch)"
    )
    time_budget: float | None = option(None, above_zero, "SECONDS", f"for measuring and searching (default: {_BUDGET})")
    thorough: bool = switch("make every candidate, and give each the whole gate before it is timed")


@dataclass(frozen=True, kw_only=True)
class RetrainingOptions:
    """against the last release"""

    min_agreement: float | None = option(
        None, share, "X", "fail if a smaller share of the answers agree with its answers", keyed=False
    )
    max_regression: float | None = option(
        None, values.amount, "X", "fail if get_metric() falls by more; with no metric, as --max-slowdown", keyed=False
    )
    max_slowdown: float | None = option(
        None, number(float, 0, 100), "PERCENT", "fail if the winner is this much slower", keyed=False
    )
    against: str | None = option(
        None, str, "DIR_OR_URL", "take the last release from this store, and not from the repository", keyed=False
    )
    retune: bool = switch("search again, even if only the weights have changed", keyed=False)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """the server"""

    server: str = one_of("auto", "container", "local", "embedded", text="which Triton to run")
    image: str | None = option(None, str, "IMAGE", "for --server container (default: a pinned NVIDIA tag)")
    triton_dir: Path | None = option(None, path, "DIR", "for --server local (default: /opt/tritonserver)")
    device: str = one_of("auto", "cpu", "gpu")
    gpus: tuple[str, ...] = option(
        (), several(str), "LIST", "use only these, by nvidia-smi's index or UUID (default: all)"
    )


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """the report"""

    report_dir: Path | None = option(
        None, path, "DIR", "where report.html, .md and .json go (default: under .build-repo/)", keyed=False
    )
    profile_ops: bool = switch("add the costliest operators, and a trace for Perfetto")
    warmup_runs: int | None = option(None, number(int, 0), "N", "untimed runs for each row of the benchmark table")
    timed_runs: int | None = option(None, positive, "N", "timed runs for each row of the benchmark table")


@dataclass(frozen=True, kw_only=True)
class ModelArguments:
    """Parameters of the model file's own functions: as typed on the command line, and as Python values."""

    model_argv: tuple[str, ...] = ()
    model_args: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BuildOptions(
    ModelArguments,
    ReportOptions,
    ServerOptions,
    LimitOptions,
    RetrainingOptions,
    SpeedOptions,
    GateOptions,
    CandidateOptions,
    RepositoryOptions,
    ModelOptions,
):
    """Every option, in one flat set, as it is stored. A function that needs one group asks for that."""

    #: The options that were given, even if at their defaults. It is not stored.
    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False, metadata={"exclude": True})
    #: The flags of the command that is running, which so cannot reach the model file. It is not stored.
    taken: frozenset[str] = field(default=frozenset(), compare=False, repr=False, metadata={"exclude": True})

    @property
    def clients(self) -> int:
        """How many requests are kept in flight while measuring."""
        if self.concurrency:
            return self.concurrency
        if self.objective == "latency":
            return 1
        return 2 * self.max_batch

    @property
    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.stated}

    def part(self, group: type[G]) -> G:
        """Just the fields of this dataclass."""
        return group(**{name: getattr(self, name) for name in vars(group)["__dataclass_fields__"]})


@dataclass(frozen=True, kw_only=True)
class JobOptions(LimitOptions, CandidateOptions, ModelOptions):
    """What a route may read while it makes a candidate. The gate has its own options."""

    max_gpu_memory_mb: int | None = None


def options_of(group: Any) -> dict[str, Option]:
    return {item.name: item.metadata["option"] for item in fields(group) if "option" in item.metadata}


OPTIONS = options_of(BuildOptions)
GROUPS = BuildOptions.__bases__[:0:-1]  # those that have flags, in the order of --help


def make_options(*layers: Mapping[str, Any]) -> BuildOptions:
    """Check and convert options. Later layers win, None states nothing, and unknown names go to the model file."""
    our_names = {*OPTIONS, "model_argv", "model_args"}
    stated: dict[str, Any] = {}
    for layer in layers:
        stated |= {name: value for name, value in layer.items() if value is not None or name not in our_names}
    model_argv = tuple(stated.pop("model_argv", ()))
    model_args = dict(stated.pop("model_args", {}))
    ours: dict[str, Any] = {}
    for name, value in stated.items():
        if name in OPTIONS:
            ours[name] = values.checked(name, value, OPTIONS[name].parse)
        else:
            model_args[name] = value
    return BuildOptions(**ours, model_argv=model_argv, model_args=model_args, stated=frozenset(ours))
