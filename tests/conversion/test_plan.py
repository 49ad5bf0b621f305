"""Which routes a build tries."""

from dataclasses import replace
from pathlib import Path

import pytest

from repo_builder.conversion import plan, request
from repo_builder.domain import Artifact, Padding, Reference, ServerInfo, Signature, TensorSpec
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import make_options

pytestmark = pytest.mark.unit

CPU = ServerInfo("embedded", "2.51.0", 2)
GPU = ServerInfo("container", "2.72.0", 8, "gpu", compute_capability="9.0", tensorrt="11.0")
ROWS = TensorSpec("x", "float32", (-1, 4))
SIGNATURE = Signature((ROWS,), (replace(ROWS, name="y"),), {"call": {"type": "dict", "keys": [], "items": []}}, 8, "")
MODULE = Reference("module", SIGNATURE, (), {}, "float32", 100)
GENERATOR = replace(
    MODULE, source="generation", signature=replace(SIGNATURE, layout=SIGNATURE.layout | {"generation": {}})
)
PADDED = replace(MODULE, padding=Padding({"x": 0}, (), 1, 8))
STRINGS = replace(MODULE, signature=replace(SIGNATURE, inputs=(replace(ROWS, dtype="object"),)))


@pytest.fixture(autouse=True)
def every_tool_is_installed(monkeypatch):
    monkeypatch.setattr("repo_builder.system.machine.has_bf16", lambda: False)
    monkeypatch.setattr("repo_builder.backends.tensorrt.tools.obstacle", lambda _: None)


def planned(reference=MODULE, server=CPU, *, failing=(), unserved=(), has_model=True, **stated):
    """Every round's attempts in words, where each conversion passes unless its name starts with one of `failing`."""
    options, done, words = make_options({"name": "m", **stated}), {}, []
    for number in range(plan.rounds()):
        so_far = list(done.values())
        for attempt in plan.plan_round(number, so_far, reference, options, server, has_model=has_model):
            candidate = attempt.candidate
            name = candidate.name
            if not candidate.passing:
                done[name] = candidate
                words.append(f"{name}: {candidate.reason}")
                continue
            base = f" from {attempt.base.folder}" if attempt.base else ""
            words.append(f"{name}{base}{' as a base' if attempt.only_a_base else ''}")
            artifact = Artifact(Path(name), (), (), seconds=len(done), is_base=attempt.is_base)
            if name.startswith(failing):
                done[name] = candidate.failed("exported", "wrong")
            elif attempt.only_a_base or name.startswith(unserved):
                done[name] = replace(candidate, status="skipped", artifact=artifact)
            else:
                done[name] = replace(candidate, artifact=artifact)
    return words


NO_GPU = "tensorrt-fp32: needs an NVIDIA GPU"
CASES = {
    "the default": (
        {},
        [
            *("onnx-fp32", "onnx-legacy-fp32", "torchscript-fp32", "torchscript-trace-fp32", NO_GPU, "python-fp32"),
            *("onnx-unoptimised-fp32 from onnx-fp32", "torchscript-frozen-fp32 from torchscript-fp32"),
            *("split-fp32", "split-bls-fp32"),
        ],
    ),
    "one backend": ({"backends": "python"}, ["python-fp32"]),
    "a fallback for native code": ({"backends": "python", "failing": "python"}, ["python-fp32", "python-source-fp32"]),
    "fallbacks for a graph": (
        {"backends": "onnx", "failing": "onnx"},
        ["onnx-fp32", "onnx-legacy-fp32", "onnx-unoptimised-fp32", "onnx-script-fp32"],
    ),
    "a large model": (
        {"reference": replace(MODULE, weight_bytes=1 << 30), "backends": "onnx"},
        ["onnx-fp32", "onnx-unoptimised-fp32 from onnx-fp32"],
    ),
    "a derived candidate alone": (
        {"only": "onnx-dynamic-int8"},
        ["onnx-fp32 as a base", "onnx-legacy-fp32 as a base", "onnx-dynamic-int8 from onnx-fp32"],
    ),
    "a stated gate, with padding": (
        {"reference": PADDED, "backends": "onnx", "min_cosine": 0.9, "failing": ("onnx-fp32", "onnx-dynamic")},
        [
            *("onnx-fp32", "onnx-legacy-fp32", "onnx-unoptimised-fp32 from onnx-legacy-fp32"),
            *("onnx-dynamic-int8 from onnx-legacy-fp32", "onnx-static-int8 from onnx-legacy-fp32"),
            *("onnx-ragged-fp32 from onnx-legacy-fp32", "onnx-ragged-int8 from onnx-static-int8"),
        ],
    ),
    "a precision that rests on a failed trace": (
        {"only": "torchscript-bf16", "failing": "torchscript-trace"},
        [
            *("torchscript-fp32 as a base", "torchscript-trace-fp32 as a base"),
            "torchscript-bf16: it is made as torchscript-trace-fp32 is, which failed: wrong",
        ],
    ),
    "made-up samples": (
        {"reference": replace(MODULE, made_up=True), "backends": "torchscript", "precisions": "fp32,bf16"},
        ["torchscript-fp32", "torchscript-trace-fp32", "torchscript-frozen-fp32 from torchscript-fp32"],
    ),
    "a type that a backend cannot carry": (
        {"reference": STRINGS, "backends": "torchscript,python"},
        ["torchscript-fp32: Triton's pytorch backend cannot carry x, which is strings", "python-fp32"],
    ),
    "a source with no graph": (
        {"reference": replace(MODULE, source="function"), "backends": "onnx"},
        ["onnx-fp32: a function on NumPy arrays cannot be converted to it"],
    ),
    "a backend without the precision": (
        {"backends": "python", "precisions": "int8"},
        ["python-fp32: it has no int8 form, and --precisions allows no other"],
    ),
    "a package with no graph": (
        {"server": GPU, "backends": "tensorrt", "has_model": False},
        ["tensorrt-fp32: no graph that it could start from passed"],
    ),
    "a plan": (
        {"server": GPU, "only": "tensorrt-fp16"},
        [
            *("onnx-fp32 as a base", "onnx-legacy-fp32 as a base", "onnx-fp16 from onnx-fp32 as a base"),
            "tensorrt-fp16 from onnx-fp16",
        ],
    ),
    "files": (
        {"backends": "python", "candidate": ["a/net.onnx", "b/net.onnx", "net-fp16.plan"]},
        ["python-fp32", "onnx-file-net", "onnx-file-net-1", "tensorrt-file-net-fp16: needs an NVIDIA GPU"],
    ),
    "a text generator": (
        {"reference": GENERATOR},
        ["python-fp32", "ctranslate2-fp32", "openvino-fp32", "vllm-fp32: needs an NVIDIA GPU"],
    ),
}


@pytest.mark.parametrize(("given", "expected"), CASES.values(), ids=CASES)
def test_the_attempts_of_each_round(given, expected):
    assert sorted(planned(**given)) == sorted(expected)


def test_aoti_stands_in_only_where_no_onnx_graph_passes():
    assert "aoti-fp32" not in planned()
    assert "aoti-fp32" in planned(failing="onnx")


def test_transformers_running_batch_stands_in_on_a_gpu_where_vllm_does_not_pass():
    assert "continuous-fp32" not in planned(GENERATOR, GPU)
    assert "continuous-fp32" in planned(GENERATOR, GPU, failing="vllm")
    assert "continuous-fp32" not in planned(GENERATOR)
    assert "continuous-fp32" in planned(GENERATOR, backends="continuous")


def names_in(words):
    """Of the candidates that are made to be served."""
    return {line.split()[0] for line in words if ":" not in line and not line.endswith("as a base")}


def test_tf32_is_tried_wherever_a_backend_allows_it_once_a_gate_is_stated():
    assert not any("tf32" in line for line in planned(PADDED, GPU))
    assert not any("tf32" in line for line in planned(PADDED, replace(GPU, compute_capability="7.5"), min_cosine=0.9))
    words = planned(PADDED, GPU, min_cosine=0.9)
    assert {name for name in names_in(words) if name.endswith("tf32")} == {
        *("onnx-tf32", "onnx-trt-tf32", "onnx-ragged-tf32", "torchscript-tf32", "python-tf32"),
        *("tensorrt-tf32", "tensorrt-ragged-tf32"),
    }
    assert {"onnx-ragged-tf32 from onnx-ragged-fp32", "tensorrt-tf32 from onnx-tf32"} <= set(words)


def test_a_server_without_onnx_runtime_gets_aoti_in_each_precision():
    server = replace(GPU, kind="embedded", missing_backends={"onnxruntime": "no CUDA", "tensorrt": "none"})
    words = planned(server=server, min_cosine=0.9)
    assert "onnx-fp32: no CUDA" in words
    assert {"aoti-fp32", "aoti-tf32", "aoti-fp16", "aoti-bf16", "torchscript-fp16"} <= names_in(words)


def test_a_bf16_model_is_tried_in_its_own_type_unasked_and_in_no_other_of_16_bits():
    network = replace(MODULE, coarsest_float="bfloat16", rounding={"y": 0.02})
    assert {name for name in names_in(planned(network, GPU)) if "fp32" not in name} == {"onnx-bf16", "tensorrt-bf16"}
    generator = replace(GENERATOR, coarsest_float="bfloat16")
    expected = {"python-fp32", "ctranslate2-fp32", "vllm-fp32", "ctranslate2-int8"}
    assert names_in(planned(generator, GPU, min_top1=0.9)) == expected


def test_made_up_samples_cannot_judge_a_lower_precision():
    with pytest.raises(UsageError, match="made-up samples"):
        planned(replace(MODULE, made_up=True), precisions="int8")


def test_splitting_on_a_gpu_is_refused_as_being_for_cpus():
    with pytest.raises(UsageError, match="split is for CPUs, and this build is for a GPU"):
        request.check(make_options({"name": "m", "backends": "split"}), GPU)
    with pytest.raises(UnavailableError, match="tensorrt needs an NVIDIA GPU"):
        request.check(make_options({"name": "m", "backends": "tensorrt"}), CPU)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("7.5", ("fp32", "fp16", "int8")), ("9.0", ("fp32", "tf32", "fp16", "bf16", "int8", "fp8"))],
)
def test_a_gpu_gets_the_precisions_that_it_has(capability, expected):
    server = replace(GPU, compute_capability=capability)
    assert request.precisions(make_options({"name": "m", "min_top1": 0.9}), server) == expected
