"""The TensorRT routes, up to the finished plan.

TensorRT itself needs a GPU. TensorRT-RTX has the same builder API and needs none, so it stands in for the `tensorrt`
package here: the parser, the profile checks and the plans are real, though Triton could not load them.
"""

import importlib.util
import os
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import DOUBLE, ROOT, build_cli, inspect, scaling_graph, write
from rendering import config_text, settings_of, write_model
from stand_ins import on_path, require

from repo_builder.accuracy import landmarks
from repo_builder.accuracy.cases import CaseStore
from repo_builder.accuracy.gate import Gate
from repo_builder.backends import onnx as onnx_backend
from repo_builder.backends import profiles, tensorrt
from repo_builder.backends.tensorrt import tools, trtexec
from repo_builder.backends.tensorrt.tools import Order
from repo_builder.commands import model as commands
from repo_builder.conversion import making, plan, request
from repo_builder.domain import Artifact, Candidate, ServerInfo, ServingConfig
from repo_builder.errors import UnavailableError
from repo_builder.inspection.loading import loading
from repo_builder.interfaces import ConversionError, Job
from repo_builder.lab import lint
from repo_builder.options import make_options
from repo_builder.system.cache import Cache
from repo_builder.triton import config
from repo_builder.worker.parent import Worker

TEXT = """
import numpy as np

def get_model():
    return lambda x: np.maximum(x, 0)

def get_dataloader():
    return [np.random.default_rng(n).standard_normal((2, n, 4), dtype=np.float32) for n in {lengths}]
"""
SERVER = ServerInfo("local", "2.51.0", 2, "gpu", gpu="NVIDIA L4", compute_capability="8.9", tensorrt="10.5.0")


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path, request):
    if "whole_build" not in request.node.name:
        monkeypatch.setenv("BUILD_REPO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A local server whose TensorRT is the stand-in's version."""
    require(importlib.util.find_spec("tensorrt_rtx_bindings"), "needs the tensorrt-rtx-cu13 packages of the dev extra")
    write("site/tensorrt.py", "from tensorrt_rtx_bindings import *\nfrom tensorrt_rtx_bindings import __version__\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/site{os.pathsep}{ROOT}")
    return replace(SERVER, home=tmp_path, tensorrt=metadata.version("tensorrt-rtx-cu13-bindings").rpartition(".")[0])


def graph(path, operator="Relu", domain=""):
    x, y = (onnx.helper.make_tensor_value_info(name, 1, ["batch", "length", 4]) for name in ("x", "output__0"))
    node = onnx.helper.make_node(operator, ["x"], ["output__0"], domain=domain)
    opsets = [onnx.helper.make_opsetid(name, 1 if name else 20) for name in {"", domain}]
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y]), opset_imports=opsets, ir_version=10), path
    )
    return Path(path).absolute()


def job_for(server, lengths=(5, 9, 12), **options):
    """As for a package: there is no model, only a graph."""
    reference, store = inspect(TEXT.format(lengths=lengths), **options)
    base = Artifact(graph("base/model.onnx").parent, reference.signature.inputs, reference.signature.outputs)
    folders = [Path(name).absolute() for name in ("files", "scratch")]
    for folder in folders:
        folder.mkdir()
    stated = make_options({"name": "m", **options})
    return Job(None, None, Gate.of(reference, store, stated), stated, server, *folders, base)


def convert(job, route=0):
    export = tensorrt.BACKEND.making.derived[route].make(job)
    return export, tensorrt.BACKEND.making.describe(job)


def faults(job, artifact, max_batch):
    candidate, gate = Candidate("tensorrt-fp32", "tensorrt", "fp32", artifact=artifact), job.gate
    sample, folder = gate.store.inputs(gate.reference.samples[0]), Path(f"m{max_batch}")
    parsed = write_model(folder, candidate, job.signature, ServingConfig(max_batch), sample)
    parsed.instance_group[0].kind = parsed.instance_group[0].KIND_GPU
    return lint.faults(parsed, folder, tensorrt.BACKEND, artifact)


def test_a_dynamic_model_gets_a_real_plan(server):
    job = job_for(server)
    export, artifact = convert(job)
    (x,) = artifact.inputs
    assert (x.shape, x.min_shape, x.opt_shape, x.max_shape) == ((-1, -1, 4), (1, 1, 4), (8, 9, 4), (16, 24, 4))
    assert (job.folder / "model.plan").stat().st_size > 1000
    assert artifact.facts == {"max_batch": 16, "tensorrt": server.tensorrt, "compute_capability": "8.9"}
    assert "sizes 1 to 24 on axis 1 of x" in export.notes[1]
    assert tools.timing_cache(server).stat().st_size
    for case in (case for case in job.gate.reference.cases if not case.far):
        assert np.all(np.array(x.min_shape) <= case.shapes[0])
        assert np.all(np.array(x.max_shape) >= case.shapes[0])
    assert faults(job, artifact, 16) == []
    assert faults(job, artifact, 17) == ["max_batch_size is 17, and the plan was built for batches of up to 16"]


def test_static_shapes_fix_the_inputs_and_what_follows_them(server):
    job = job_for(server, (6, 6), static_shapes=True, shape=["x:1x4:6x4:32x4"])
    _, artifact = convert(job)
    (x,), (y,) = artifact.inputs, artifact.outputs
    assert (x.shape, x.min_shape, x.max_shape, y.shape) == ((-1, 6, 4), (1, 6, 4), (8, 6, 4), (-1, 6, 4))
    assert {case.kind for case in job.gate.reference.cases if not case.fits(artifact.inputs)} <= {
        "length",
        "mixed",
    }
    assert faults(job, artifact, 8) == []


def test_static_shapes_need_samples_of_one_shape(server):
    with pytest.raises(ConversionError, match="one size on axis 1 of x, and the samples have 5 to 12"):
        convert(job_for(server, static_shapes=True))


@pytest.mark.builds
def test_each_precisions_graph_becomes_a_plan(server, monkeypatch):
    """The build's own rounds, short of serving: TensorRT is strict about types, and about Q/DQ nodes."""
    monkeypatch.setattr(
        tensorrt, "BACKEND", replace(tensorrt.BACKEND, limits=replace(tensorrt.BACKEND.limits, obstacle=lambda _: None))
    )  # RTX counts from 1
    rng, make = np.random.default_rng(0), onnx.helper
    weights = {"a": (64, 128), "b": (128,), "c": (128, 64)}
    nodes = [("MatMul", "x a", "h"), ("Add", "h b", "i"), ("Relu", "i", "j"), ("MatMul", "j c", "y")]
    network = make.make_graph(
        [make.make_node(operator, inputs.split(), [output], output) for operator, inputs, output in nodes],
        "mlp",
        *([make.make_tensor_value_info(name, 1, ["n", "length", 64])] for name in "xy"),
        [onnx.numpy_helper.from_array(rng.standard_normal(s, np.float32) / 8, name) for name, s in weights.items()],
    )
    onnx.save(make.make_model(network, opset_imports=[make.make_opsetid("", 20)], ir_version=10), "mlp.onnx")
    text = TEXT.format(lengths=(5, 9)).replace("n, 4)", "n, 64)")
    model = write("m.py", text.replace("lambda x: np.maximum(x, 0)", repr(str(Path("mlp.onnx").absolute()))))
    options, here = (
        make_options({"name": "m", "backends": "tensorrt", "min_cosine": 0.99, "skip_probes": "scale,outlier"}),
        Path.cwd(),
    )
    done = []
    with Worker(options.step_timeout) as worker:
        held, reference, _ = commands.inspect(worker, worker.hold(loading.load, model, options), options, here)
        gate = Gate.of(reference, CaseStore.of(here), options)
        job = Job(held.network, held.user_check, gate, options, server, here / "made", here)
        for number in range(plan.rounds()):
            attempts = list(plan.plan_round(number, done, gate.reference, options, server))
            done += worker.call(making.convert, job, attempts, Cache(here, None))
    plans = {c.name: c.reason or any(c.artifact.folder.rglob("model.plan")) for c in done if c.backend == "tensorrt"}
    precisions = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
    assert plans == {f"tensorrt-{form}{precision}": True for precision in precisions for form in ("", "ragged-")}, done
    narrow = next(candidate for candidate in done if candidate.name == "onnx-fp8")
    assert (narrow.status, narrow.fallback_ratio) == ("skipped", 0)
    assert 0.99 < narrow.checks[-1].scores["cosine"] < 0.9999
    assert onnx_backend.BACKEND.candidate_files.precision_of(narrow.artifact.folder / "model.onnx") == "fp8"


@pytest.mark.parametrize("stated", [{"precisions": "fp8"}, {"only": "tensorrt-fp8"}])
def test_fp8_needs_a_gpu_that_has_it(stated):
    request.check(make_options({"name": "m", **stated}), SERVER)
    with pytest.raises(UnavailableError, match="on this GPU"):
        request.check(make_options({"name": "m", **stated}), replace(SERVER, compute_capability="8.6"))


@pytest.mark.builds
def test_lengths_that_spread_get_a_profile_each_and_the_gate_reaches_every_one(server):
    job = job_for(server, (3, 4, 5, 20, 24, 50, 60, 70))
    export, artifact = convert(job, route=1)
    artifact = replace(artifact, facts=artifact.facts | export.facts, device="gpu")
    assert export.facts["typical"] == [[(8, 60, 4)], [(8, 24, 4)], [(8, 4, 4)]]
    assert artifact.inputs[0].max_shape == (16, 140, 4)

    serving = ServingConfig(12, cuda_graphs=True)
    candidate = Candidate("tensorrt-profiles-fp32", "tensorrt", "fp32", artifact=artifact)
    parsed = config.parse(config_text(candidate, job.signature, serving))
    assert (list(parsed.instance_group[0].profile), parsed.optimization.cuda.graphs) == (["0", "1", "2"], True)
    wanted = settings_of(candidate, job.signature, serving).landmarks
    assert wanted == tuple(((rows, length, 4),) for length in (60, 24, 4) for rows in (1, 12))
    chosen = [trtexec._profile_for(artifact, {"x": np.zeros((1, length, 4))}) for length in (5, 6, 24, 25)]
    assert chosen == [2, 1, 1, 0]
    assert not list(tensorrt.BACKEND.on_server.faults(parsed, artifact))
    del parsed.instance_group[0].profile[1:]
    assert "must list them all" in next(tensorrt.BACKEND.on_server.faults(parsed, artifact))
    for shapes in wanted:
        case = landmarks.case_at(job.gate, shapes)
        x, (y,) = job.gate.store.inputs(case)["x"], job.gate.store.answer(case).values()
        assert (x.shape, landmarks.find(job.gate, case.id)) == (shapes[0], case)
        np.testing.assert_array_equal(y, np.maximum(x, 0))


def tritons_choice(bounds, shape):
    """As tensorrt_backend's src/instance_state.cc: of the profiles that fit, the first at the least distance. That
    sets each typical size after the batch against the request's axis before it."""
    distances = {}
    for number, (least, typical, greatest) in enumerate(bounds):
        if all(low <= size <= high for low, size, high in zip(least, shape, greatest, strict=True)):
            compared = zip(typical, (shape[0], *shape[:-1]), strict=True)
            distances[number] = sum(abs(wanted - size) for wanted, size in compared)
    return min(distances, key=distances.get)


def test_triton_gives_every_batch_the_profile_that_was_tuned_for_its_length():
    job = job_for(SERVER, (3, 4, 5, 20, 24, 50, 60, 70))
    tuned = profiles.by_length(job.gate, profiles.profiled_inputs(job.gate, 128))
    bounds = [(x.min_shape, x.opt_shape, x.max_shape) for (x,) in tuned]
    for rows in (1, 8, 24, 64, 128):
        chosen = [tritons_choice(bounds, (rows, length, 4)) for length in range(1, 141)]
        assert chosen == [2] * 5 + [1] * 19 + [0] * 116


def test_inputs_that_share_a_length_are_split_alike_and_another_length_keeps_its_range():
    text = """
    import numpy as np

    def get_model():
        return lambda ids, mask, query: (ids * mask).sum(1) + query.sum(1)

    def get_dataloader():
        return [tuple(np.ones((1, n), "f4") for n in (m, m, k)) for m, k in ((4, 9), (30, 7), (40, 8))]
    """
    reference, store = inspect(text)
    gate = replace(job_for(SERVER).gate, reference=reference, store=store)
    tuned = profiles.by_length(gate, profiles.profiled_inputs(gate, 8))
    ranges = [[(spec.min_shape[1], spec.max_shape[1]) for spec in specs] for specs in tuned]
    assert ranges == [[(5, 80), (5, 80), (1, 18)], [(1, 4), (1, 4), (1, 18)]]
    assert "one size on axis 1 of ids and axis 1 of mask" in next(profiles.shared_length_note(reference))


def test_a_profile_ends_where_the_model_does():
    body = "x + np.zeros((512, 4), 'f4')[: x.shape[1]] + x[:, 6][:, None]"
    reference, store = inspect(TEXT.format(lengths=(101, 300)).replace("np.maximum(x, 0)", body))
    (x,) = profiles.profiled_inputs(Gate.of(reference, store, make_options({"name": "m"})), 8)
    assert (x.min_shape, x.max_shape) == ((1, 7, 4), (8, 512, 4))
    assert {7, 512} <= {case.shapes[0][1] for case in reference.cases}


def test_two_lengths_that_share_a_limit_get_a_profile_that_the_model_takes_at_its_greatest():
    text = """
    import numpy as np

    def get_model():
        return lambda a, b: (np.concatenate([a, b], 1) + np.arange(100, dtype="f4")[: a.shape[1] + b.shape[1]]).sum(1)

    def get_dataloader():
        return [(np.ones((1, m), "f4"), np.ones((1, n), "f4")) for m, n in ((30, 10), (5, 40))]
    """
    a, b = (spec.max_shape[1] for spec in inspect(text)[0].signature.inputs)
    assert (a >= 30, b >= 40, 98 <= a + b <= 100) == (True, True, True)


def test_a_profile_beyond_a_position_table_is_a_failed_conversion(server):
    """TensorRT only warns, and builds a plan that Triton then cannot load."""
    make = onnx.helper
    constants = {"table": np.ones((512, 4), "f4"), "zero": np.array([0])}
    nodes = [
        make.make_node("Shape", ["x"], ["length"], start=1, end=2),
        make.make_node("Slice", ["table", "zero", "length", "zero"], ["positions"]),
        make.make_node("Add", ["x", "positions"], ["y"]),
    ]
    ends = ([make.make_tensor_value_info(name, 1, ["n", "length", 4])] for name in "xy")
    network = make.make_graph(nodes, "g", *ends, [onnx.numpy_helper.from_array(v, k) for k, v in constants.items()])
    onnx.save(make.make_model(network, opset_imports=[make.make_opsetid("", 20)], ir_version=10), "g.onnx")
    build(server, Path("g.onnx").absolute(), {"x": ((1, 1, 4), (2, 300, 4), (4, 512, 4))})
    with pytest.raises(ConversionError, match="not self-consistent"):
        build(server, Path("g.onnx").absolute(), {"x": ((1, 1, 4), (2, 300, 4), (4, 600, 4))})


def test_onnx_runtimes_tensorrt_gets_the_same_profile():
    job = replace(job_for(SERVER), precision="tf32")
    export = next(route for route in onnx_backend.BACKEND.making.derived if route.label == "trt").make(job)
    artifact = replace(job.base, facts=export.facts, device="gpu", accelerator=export.accelerator)
    candidate = Candidate("onnx-trt-tf32", "onnx", "tf32", artifact=artifact)
    parsed = config.parse(config_text(candidate, job.signature, ServingConfig(8)))
    given = parsed.optimization.execution_accelerators.gpu_execution_accelerator[0].parameters
    assert [given[f"trt_profile_{end}_shapes"] for end in ("min", "opt", "max")] == ["x:1x1x4", "x:8x9x4", "x:16x24x4"]
    assert (
        onnx_backend.BACKEND.on_server.bounded(parsed),
        candidate.within_limit(ServingConfig(64)).max_batch_size,
    ) == (
        True,
        16,
    )


@pytest.mark.parametrize(
    ("banner", "package", "builder"),
    [
        ("100500", "11.4.0", "trtexec"),
        ("100500", "10.5.0", "trtexec"),
        ("110100", "10.5.0", "package"),
        ("110100", None, None),
    ],
)
def test_the_builder_is_whichever_matches_the_server(monkeypatch, tmp_path, banner, package, builder):
    monkeypatch.setattr(tools, "package_version", lambda: package)
    on_path(monkeypatch, "trtexec", f'echo "&&&& RUNNING TensorRT.trtexec [TensorRT v{banner}] [b18] # trtexec --help"')
    server = replace(SERVER, home=tmp_path)
    assert (tools.uses_trtexec(server), tools.obstacle(server) is None) == (builder == "trtexec", bool(builder))


def test_a_plan_leaves_room_on_the_gpu(monkeypatch, tmp_path):
    """This stand-in for trtexec needs 10 MiB a row."""
    monkeypatch.setattr(tools, "package_version", lambda: None)
    script = r"""rows=$(echo "$*" | sed -n 's/.*--maxShapes=x:\([0-9]*\).*/\1/p')
    echo "[I] [TRT] Total Activation Memory: $((${rows:-0} * 10485760)) bytes"; echo plan >model.plan"""
    on_path(monkeypatch, "trtexec", script)
    job = job_for(replace(SERVER, home=tmp_path, gpu_memory_mb=16000), batch_limit=1024)
    assert (job.signature.batch_limit, convert(job)[1].facts["max_batch"]) == (1024, 256)


def build(server, path, shapes):
    tools.build(Order(path, shapes, tf32=False), server, Path.cwd(), Path("model.plan"), reuse_timings=True)


@pytest.mark.parametrize(
    ("operator", "bounds", "words"),
    [
        (("Relu",), ((1, 1, 5), (2, 2, 5), (4, 4, 5)), "(?i)dimension.*profile|profile.*dimension"),
        (("Relu",), ((9, 1, 4), (2, 2, 4), (4, 4, 4)), "(?i)profile|min"),
        (("Unheard", "ours"), ((1, 1, 4), (2, 2, 4), (4, 4, 4)), "(?i)plugin|Unheard"),
    ],
)
def test_the_builders_own_error_is_the_reason(server, operator, bounds, words):
    with pytest.raises(ConversionError, match=words):
        build(server, graph("g.onnx", *operator), {"x": bounds})
    assert not Path("model.plan").exists()


def test_a_damaged_timing_cache_is_replaced_and_a_fixed_graph_needs_no_profile(server):
    cache = write(tools.timing_cache(server), "not timings")
    build(server, scaling_graph("g.onnx", 2, batch=4), {})
    assert Path("model.plan").stat().st_size > 1000
    assert cache.read_bytes() != b"not timings"


def test_a_package_of_another_version_is_refused(server):
    with pytest.raises(ConversionError, match=rf"package is {server.tensorrt}.* server runs 10\.5\.0"):
        build(replace(server, tensorrt="10.5.0"), graph("g.onnx"), {})


# As TensorRT reports it: a warning for each kernel that it skips, and then an error that does not name memory.
SKIPPED = """[W] [TRT] Tactic Device request: 4364MB Available: 3788MB. Device memory is insufficient to use tactic.
[W] [TRT] UNSUPPORTED_STATE: Skipping tactic 3 due to insufficient memory on requested size of 4575985664.
"""
NO_KERNEL = "[E] Error[10]: Error Code 10: Internal Error (Could not find any implementation for node Relu_0.)"


def failing_trtexec(monkeypatch, words, when="*"):
    """With no package, a trtexec on this machine builds. This stand-in notes each try."""
    monkeypatch.setattr(tools, "package_version", lambda: None)
    script = f"""test "$1" = --help && exit
    echo try >>'{Path.cwd()}/tries'
    case "$*" in {when}) echo '{words}'; exit 1;; esac
    echo "$@" >model.plan"""
    on_path(monkeypatch, "trtexec", script)


@pytest.mark.parametrize(
    ("words", "tries", "reason"),
    [
        (SKIPPED + NO_KERNEL, 2, "^the GPU's memory ran out: lower --batch-sizes.*Relu_0"),
        (NO_KERNEL, 2, "^Error.*any implementation"),
        (SKIPPED + "[E] Error[4]: Assertion failed", 1, "^Error.*Assertion"),
    ],
    ids=["memory", "no kernel", "another error"],
)
def test_memory_is_blamed_only_where_the_builder_names_it_as_the_cause(monkeypatch, tmp_path, words, tries, reason):
    failing_trtexec(monkeypatch, words)
    with pytest.raises(ConversionError, match=reason):
        convert(job_for(replace(SERVER, home=tmp_path)))
    assert len(Path("tries").read_text().split()) == tries


@pytest.mark.parametrize("words", ["[12/25] [E] Error[2]: OutOfMemory", SKIPPED + NO_KERNEL], ids=["error", "warnings"])
def test_a_build_that_runs_out_of_memory_settles_for_the_batch_that_was_asked(monkeypatch, tmp_path, words):
    failing_trtexec(monkeypatch, words, when="*--maxShapes=x:16x*")
    job = job_for(replace(SERVER, home=tmp_path))
    assert convert(job)[1].facts["max_batch"] == 8
    assert (job.folder / "model.plan").read_text().endswith("--optShapes=x:8x9x4 --maxShapes=x:8x24x4\n")


def test_trtexec_gets_only_flags_that_10_and_11_both_parse():
    shapes = {"ids": ((1, 1), (8, 16), (16, 64)), "a:0": ((1,), (8,), (16,))}
    assert tools.trtexec_arguments(Order(Path("m.onnx"), shapes, tf32=False), "/g", "/out") == [
        "--onnx=/g/m.onnx",
        "--saveEngine=/out/model.plan",
        "--timingCacheFile=/out/timing.cache",
        "--stronglyTyped",
        "--skipInference",
        "--noTF32",
        "--minShapes=ids:1x1,a:0:1",
        "--optShapes=ids:8x16,a:0:8",
        "--maxShapes=ids:16x64,a:0:16",
    ]
    several = tools.trtexec_arguments(Order(Path(), shapes, True, [{"ids": ((1, 1), (8, 4), (16, 8))}]), "", "")
    assert [several[-8], *several[-4::3]] == ["--profile=0", "--profile=1", "--maxShapes=ids:16x8"]
    assert tools.trtexec_arguments(Order(Path(), {}, tf32=True), "m.onnx", ".")[-1] == "--skipInference"
    with pytest.raises(ConversionError, match="without a comma"):
        tools.trtexec_arguments(Order(Path(), {"a,b": shapes["a:0"]}, tf32=True), "m.onnx", ".")


@pytest.mark.parametrize(
    ("version", "package", "words"),
    [(None, "10.5.0", "no TensorRT backend"), ("8.6.3", "8.6.3", "need 10 or later"), ("10.5.0", "11.1.0", "refuse")],
)
def test_a_server_that_no_plan_would_load_on_is_refused_up_front(monkeypatch, version, package, words):
    monkeypatch.setattr(tools, "package_version", lambda: package)
    with pytest.raises(Exception, match=words) as raised:
        request.check(
            make_options({"name": "m", "backends": "tensorrt"}), replace(SERVER, home=Path(), tensorrt=version)
        )
    assert raised.value.exit_code == 3


@pytest.mark.builds
def test_a_whole_build_without_a_gpu_skips_tensorrt_or_exits_3(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    model = write("m.py", DOUBLE)
    run = build_cli(model, "--server=embedded", "--candidate", write("mine.plan", "a plan"))
    for name in ("tensorrt-fp32", "tensorrt-file-mine"):
        assert (run.candidates[name]["status"], run.candidates[name]["reason"]) == ("skipped", "needs an NVIDIA GPU")
    assert build_cli(model, "--server=embedded", "--backends=tensorrt").code == 3
