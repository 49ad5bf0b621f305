"""The embedded server's three backends, on a repository that is partly built and partly written by hand."""

import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import tritonclient.grpc as triton
from helpers import build_cli, cli, scaling_graph, serve, write
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import repo_builder

pytestmark = pytest.mark.xdist_group("embedded")

DTYPES = ["bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
UNSIGNED = ["uint16", "uint32", "uint64"]  # NVIDIA's PyTorch backend has none of these
CARRIED = {"python": DTYPES + UNSIGNED, "onnxruntime": DTYPES + UNSIGNED, "pytorch": DTYPES}
# Nothing runs until four rows have come, so which requests merge does not depend on timing.
BY_FOURS = "dynamic_batching { preferred_batch_size: [4] max_queue_delay_microseconds: 100000000 }"

# Each backend's model returns its inputs, and looks `row` up in a table of four squares.
ECHO = f"""
import numpy as np

def get_model():
    def echo(row, **values):
        return {{"square": (np.arange(4) ** 2)[row], **{{f"same_{{name}}": value for name, value in values.items()}}}}
    return echo

def get_dataloader():
    names = {CARRIED["python"]}
    return [{{"row": np.array([[n]]), **{{name: np.full((1, 6), n, name) for name in names}}}} for n in (1, 2)]
"""


class TorchEcho(torch.nn.Module):
    def forward(self, row, *values):
        return (torch.arange(4) ** 2)[row], *(value.clone() for value in values)


def onnx_echo(path):
    def info(name, dtype, width):
        return onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["n", width]
        )

    names = CARRIED["onnxruntime"]
    graph = onnx.helper.make_graph(
        [
            onnx.helper.make_node("Gather", ["table", "row"], ["square"]),
            *(onnx.helper.make_node("Identity", [name], [f"same_{name}"]) for name in names),
        ],
        "echo",
        [info("row", "int64", 1), *(info(name, name, 6) for name in names)],
        [info("square", "int64", 1), *(info(f"same_{name}", name, 6) for name in names)],
        [onnx.numpy_helper.from_array(np.arange(4) ** 2, "table")],
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=10), path)


def write_config(folder, backend):
    def listed(first, prefix):
        types = {f"{prefix}{name}": (np_to_triton_dtype(np.dtype(name)), 6) for name in CARRIED[backend]}
        entries = {first: ("INT64", 1), **types}.items()
        return ", ".join(f'{{ name: "{name}" data_type: TYPE_{kind} dims: [{n}] }}' for name, (kind, n) in entries)

    (folder / "1").mkdir(parents=True)
    text = f'backend: "{backend}" max_batch_size: 4 input [{listed("row", "")}] output [{listed("square", "same_")}]'
    write(folder / "config.pbtxt", f"# written by hand\n{text}\n{BY_FOURS}\n")


def request(backend, row, rows=1):
    """No two values alike, with each type's extremes: a stub that repeats or narrows a value cannot pass."""
    rng, arrays = np.random.default_rng(row), {"row": np.full((rows, 1), row)}
    for name in CARRIED[backend]:
        if name == "bool":
            arrays[name] = np.resize([row % 2 == 0, True, False, False, True], (rows, 6))
        elif name.startswith("float"):
            arrays[name] = rng.standard_normal((rows, 6)).astype(name)
            arrays[name][0, 1:4] = np.finfo(name).max, np.nan, -np.inf
        else:
            limits = np.iinfo(name)
            arrays[name] = rng.integers(limits.min, limits.max, (rows, 6), name)
            arrays[name][0, 1:3] = limits.min, limits.max
    return arrays


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    run = build_cli(write(folder / "echo.py", ECHO), "--name", "python", "--skip-probes", "integer,mixed", cwd=folder)
    assert run.code == 0, run.stderr
    repository = folder / "model_repository"
    built = repository / "python/config.pbtxt"
    built.write_text(re.sub(r"dynamic_batching \{.*\}", BY_FOURS, built.read_text()))
    for backend in ("onnxruntime", "pytorch"):
        write_config(repository / backend, backend)
    onnx_echo(repository / "onnxruntime/1/model.onnx")
    example = tuple(map(torch.from_numpy, request("pytorch", 0).values()))
    torch.jit.trace(TorchEcho(), example).save(repository / "pytorch/1/model.pt")
    with repo_builder.serve(repository) as server, triton.InferenceServerClient(server.grpc_url) as client:
        yield client


def infer(client, backend, arrays):
    inputs = [triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array)
    try:
        return client.infer(backend, inputs, client_timeout=90)
    except InferenceServerException as error:
        return error


def assert_echoed(result, arrays):
    assert not isinstance(result, Exception), result
    for name, sent in arrays.items():
        output, want = ("square", sent**2) if name == "row" else (f"same_{name}", sent)
        np.testing.assert_array_equal(result.as_numpy(output), want, strict=True)


def executions(client, backend):
    return client.get_inference_statistics(backend).model_stats[0].execution_count


@pytest.mark.parametrize("backend", CARRIED)
@pytest.mark.parametrize("sizes", [(4,), (1, 2, 1)], ids=["alone", "merged"])
def test_every_dtype_comes_back_as_it_was_sent(client, backend, sizes):
    requests, before = [request(backend, row, rows) for row, rows in enumerate(sizes)], executions(client, backend)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: infer(client, backend, arrays), requests))
    for result, arrays in zip(results, requests, strict=True):
        assert_echoed(result, arrays)
    assert executions(client, backend) - before <= 1  # the statistics may come after the answer


@pytest.mark.parametrize("backend", CARRIED)
def test_a_bad_request_fails_those_merged_with_it_as_on_nvidias_backends_but_not_in_our_own_code(client, backend):
    requests = [request(backend, row) for row in (1, 99, 2, 3)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: infer(client, backend, arrays), requests))
    assert "out of" in str(results[1])
    for number in (0, 2, 3):
        if backend == "python":
            assert_echoed(results[number], requests[number])
        else:
            assert "out of" in str(results[number])


def test_a_python_model_written_by_hand_gets_and_gives_right_values_under_this_numpy():
    text = """
    import numpy as np, triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            words, x = (pb.get_input_tensor_by_name(requests[0], name).as_numpy() for name in ("words", "x"))
            columns = pb.Tensor("columns", x.T)
            assert columns.as_numpy().tolist() == x.T.tolist()
            said = np.array([*words[::-1], np.__version__], dtype=object)
            return [pb.InferenceResponse([pb.Tensor("said", said), columns])]
    """
    write("model_repository/m/1/model.py", text)
    tensor = '{} {{ name: "{}" data_type: TYPE_{} dims: {} }}\n'.format
    listed = [("input", "words", "STRING", [-1]), ("input", "x", "FP64", [2, 3])]
    listed += [("output", "said", "STRING", [-1]), ("output", "columns", "FP64", [3, 2])]
    write("model_repository/m/config.pbtxt", 'backend: "python"\n' + "".join(tensor(*entry) for entry in listed))
    words, x = np.array([b"", b"\x00\xff", "é".encode()], dtype=object), np.arange(6.0).reshape(2, 3)
    with serve() as server:
        answer = server.client.model("m")({"words": words, "x": x})
    assert answer["said"].tolist() == [*words[::-1], np.__version__.encode()]
    np.testing.assert_array_equal(answer["columns"], x.T)


def bare_model(name, config=None):
    Path(f"model_repository/{name}/1").mkdir(parents=True)
    scaling_graph(f"model_repository/{name}/1/model.onnx", 2.0)
    if config:
        Path(f"model_repository/{name}/config.pbtxt").write_bytes(config.encode())


def test_serve_completes_a_config_that_lists_no_tensors():
    bare_model("terse", 'backend: "onnxruntime"\r\nmax_batch_size: 16\r\n')
    bare_model("by_platform", 'platform: "onnxruntime_onnx"')
    bare_model("no_config")
    x = np.arange(6, dtype="f4").reshape(2, 3)
    with repo_builder.serve() as server:
        for name in ("terse", "by_platform", "no_config"):
            with repo_builder.connect(server.grpc_url, name) as served:
                np.testing.assert_array_equal(served(x)["y"], 2 * x)


@pytest.mark.parametrize(
    ("config", "cause"),
    [('backend: "onnxruntime"\nmax_bach_size: 4', "max_bach_size"), ('name: "other" backend: "onnxruntime"', "other")],
)
def test_serve_says_what_is_wrong_with_an_edited_config(config, cause):
    bare_model("m", config)
    run = cli("serve", "--http-port", "0", "--grpc-port", "0")
    assert run.code == 1
    assert re.search(rf"cannot load m: .*{cause}", run.stderr), run.stderr


@pytest.mark.parametrize(("busy", "free"), [("--http-port", "--grpc-port"), ("--grpc-port", "--http-port")])
def test_serve_names_a_busy_port(busy, free):
    bare_model("m")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = cli("serve", busy, port, free, "0")
    assert run.code == 3
    assert re.search(rf":{port}: Address already in use.*{busy}", run.stderr), run.stderr


def test_serve_wants_a_repository():
    bare_model("m", 'backend: "onnxruntime"')
    assert "one model, not a repository" in cli("serve", "model_repository/m").stderr
    shutil.rmtree("model_repository")
    run = cli("serve")
    assert (run.code, "not a folder" in run.stderr) == (2, True)
