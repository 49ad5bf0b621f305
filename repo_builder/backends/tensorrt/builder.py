"""Build one plan with the `tensorrt` package, for TensorRT 10 and 11.

Run as a script, in a process of its own: CUDA cannot be used in a fork of a process that has used it. Errors are
printed as trtexec prints them, so that one reader serves both.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    import tensorrt as trt


class BuildOrder(TypedDict):
    """The script's one argument, as JSON."""

    onnx: str
    profiles: list[dict[str, list[list[int]]]]
    tf32: bool
    version: str  # the server's TensorRT
    plan: str
    timing_cache: str


def _logger() -> trt.ILogger:
    import tensorrt as trt

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: trt.ILogger.Severity, message: str) -> None:
            if severity == trt.ILogger.Severity.WARNING:
                print(f"[W] {message}", flush=True)
            elif int(severity) < int(trt.ILogger.Severity.WARNING):
                print(f"[E] {message}", flush=True)
            elif "Memory" in message:
                print(f"[I] {message}", flush=True)

    return Logger()


def _start_timings(config: trt.IBuilderConfig, cache: Path) -> trt.ITimingCache:
    timings = config.create_timing_cache(cache.read_bytes() if cache.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # damaged, or from another GPU
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings


def build(order: BuildOrder) -> None:
    import tensorrt as trt

    if trt.__version__.split(".")[:3] != order["version"].split("."):
        sys.exit(
            f"[E] the tensorrt package is {trt.__version__}, and the server runs {order['version']}, which would "
            f"refuse its plans. Install tensorrt=={order['version']}.*"
        )

    logger = _logger()
    if hasattr(trt, "init_libnvinfer_plugins"):  # some ONNX operators are plugins, which Triton also loads
        trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    # By name: the flag's value differs between 10 and 11.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(order["onnx"]):
        sys.exit("\n".join(f"[E] {parser.get_error(number)}" for number in range(parser.num_errors)))

    config = builder.create_builder_config()
    if not order["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    for shapes in order["profiles"]:
        profile = builder.create_optimization_profile()
        for name, bounds in shapes.items():
            profile.set_shape(name, *bounds)
        config.add_optimization_profile(profile)
    cache = Path(order["timing_cache"])
    timings = _start_timings(config, cache)  # it must outlive the build

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit("[E] TensorRT built no plan")
    Path(order["plan"]).write_bytes(plan)
    timings = config.get_timing_cache()
    if timings is not None:
        cache.write_bytes(timings.serialize())


if __name__ == "__main__":
    try:
        build(json.loads(sys.argv[-1]))
    except Exception as error:
        print(f"[E] {type(error).__name__}: {error}", flush=True)
        raise
