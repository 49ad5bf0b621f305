"""The three report files, from real builds, and the page in a real browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import jsonschema
import numpy as np
import pytest
from helpers import DOUBLE, ROOT, SEARCH, UNPROBED, build_cli, scaling_graph, serve, write
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import repo_builder
from repo_builder import report
from repo_builder.domain import Candidate, OutputError, StageCheck, Sweep, SweepPoint
from repo_builder.errors import brief
from repo_builder.kinds.snippets import literal
from repo_builder.options import make_options
from repo_builder.report import document, drawing, pages, plots, words
from repo_builder.workspace import Workspace

ODD = "<img src=x onerror=alert(1)>|[b](c)*$d$'\""
SLOW = f"""
import time
import numpy as np

def get_model(factor: float = 2.0):
    return lambda x: (time.sleep(0.005), x * np.float32(factor))[1], {{"inputs": ["x"], "outputs": [{ODD!r}]}}

def get_dataloader():
    return [np.random.default_rng(n).standard_normal((n, 3), dtype=np.float32) for n in (1, 2, 3)]
"""
SCHEMA = json.loads((ROOT / "docs" / "report.schema.json").read_text())
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
shared = pytest.mark.xdist_group("report")


class Written:
    def __init__(self, run):
        self.run, self.page = run, Path(run.json["report"])
        self.json = json.loads(self.page.with_suffix(".json").read_text(), parse_constant=pytest.fail)
        self.markdown = self.page.with_suffix(".md").read_text()
        self.candidates = {candidate["name"]: candidate for candidate in self.json["candidates"]}
        self.workspace = Workspace(Path(self.json["repository"]), self.json["model"])
        jsonschema.validate(self.json, SCHEMA)


@pytest.fixture(scope="module")
def success(tmp_path_factory):
    """A second release, with a candidate of every status."""
    folder = tmp_path_factory.mktemp("success") / "a #1 fôlder"
    model = write(folder / "m.py", SLOW)
    assert build_cli(model, "--factor", "3", cwd=folder).code == 0
    files = [f"--candidate={scaling_graph(folder / f'{name}.onnx', k)}" for name, k in (("right", 2), ("off", 2.01))]
    flags = ["--warmup-runs=2", "--timed-runs=5", "--profile-ops", "--report-dir=out", "--max-latency-ms=60000"]
    run = build_cli(model, *files, *flags, SEARCH, "--concurrency=1", cwd=folder)
    assert run.json["promoted"] == "onnx-file-right", run.stderr
    return Written(run)


@pytest.fixture(scope="module")
def failure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failure")
    model = write(folder / "m.py", SLOW + "def get_verify_function():\n    return lambda *_: False\n")
    run = build_cli(model, "--candidate", scaling_graph(folder / "off.onnx", 2.01), cwd=folder)
    assert run.code == 1
    return Written(run)


@pytest.fixture(scope="module")
def unloadable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unloadable")
    run = build_cli(write(folder / "m.py", f"raise ValueError({ODD!r} + '\\x1b[2J\\x9b')"), cwd=folder)
    assert run.code == 2
    return Written(run)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is missing: run tests/setup/chromium.sh")
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline, timeout=180_000)


@pytest.fixture
def show(browser):
    """Open a page. By the test's end it must have logged nothing, and asked for nothing but itself."""
    context, events, opened = browser.new_context(), [], []

    def open_page(path, width=1280):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(str(event)))
        page.on("request", lambda request: events.append(request.url))
        opened.append(page.goto(path.as_uri(), timeout=180_000).url)
        return page

    yield open_page
    context.close()
    assert events == opened


def markdown_rows(text):
    """The cells of every table row, as a reader sees them."""
    rows = []
    for token in (tokens := iter(MARKDOWN.parse(text))):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "td_open":
            rows[-1].append("".join(child.content for child in next(tokens).children))
    return [row for row in rows if row]


@shared
@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize("build", ["success", "failure", "unloadable"])
def test_the_page_opens_cleanly_by_itself_and_fits_the_window(request, show, build, width):
    written = request.getfixturevalue(build)
    page = show(Path(shutil.copy(written.page, "alone.html")).absolute(), width)
    assert page.inner_text("h1") == written.json["verdict"]
    page.eval_on_selector_all("details", "all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert ODD in page.inner_text("body")
    assert page.locator("img, script").count() == 0
    ids = page.eval_on_selector_all("[id]", "all => all.map(element => element.id)")
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([\w-]+)', written.page.read_text())) <= set(ids)


@shared
def test_the_first_screen_gives_the_verdict_and_every_plot_is_drawn(success, show):
    page, winner = show(success.page), success.candidates["onnx-file-right"]
    header = page.locator("header")
    assert header.bounding_box()["height"] < 720
    for fact in (
        "Promoted onnx-file-right as version 2",
        f"{winner['throughput'] / success.candidates['python-fp32']['throughput']:.2f}x",
        f"The gate allows {winner['allowed_error']:.2g}",
        f"Triton {success.run.json['server_version']}",
        success.json["processor"],
        "--server container",
    ):
        assert fact in header.inner_text()
    assert page.locator("figure:has(svg use) h3").all_inner_texts() == [
        "Throughput against p99 latency",
        "Speed against error",
        "Error per sample",
        "Error per stage",
        "Throughput by batch size",
    ]
    assert {"latency budget", "gate"} <= {text.strip() for text in page.locator("svg text").all_text_contents()}


@shared
@pytest.mark.parametrize("build", ["success", "failure"])
def test_the_three_files_and_the_json_output_agree(request, show, build):
    written = request.getfixturevalue(build)
    for key in ("model", "version", "promoted", "max_batch_size", "server", "error", "notes", "unchanged"):
        assert written.json[key] == written.run.json[key]
    assert written.candidates.keys() == written.run.candidates.keys() >= {"onnx-file-off", "tensorrt-fp32"}
    in_html = show(written.page).locator("#candidates tbody").all()
    for entry, row, body in zip(written.json["candidates"], markdown_rows(written.markdown), in_html, strict=True):
        for key in ("status", "reason", "max_abs_error", "throughput", "p99_ms", "speedup", "log", "reproduce"):
            assert entry[key] == written.run.candidates[entry["name"]][key]
        figures = [entry[key] for key in ("max_abs_error", "throughput", "p99_ms", "speedup")]
        shown = [None if cell == "-" else float(cell.replace(",", "").rstrip("x")) for cell in row[2:6]]
        assert shown == [figure and pytest.approx(figure, rel=0.05) for figure in figures]
        assert [row[0], row[1], row[6]] == [entry["name"], entry["status"], entry["reason"] or ""]
        cells = body.locator("tr").first.locator("th, td").all_inner_texts()
        assert cells[:6] == ([*row[:2], row[6]] if entry["status"] == "skipped" else row[:6])
        assert (entry["reason"] or "") in body.inner_text()


@shared
def test_a_failure_links_to_its_log_and_shows_its_command(success, show):
    wrong = success.candidates["onnx-file-off"]
    body = show(success.page).locator("#candidates tbody", has_text="onnx-file-off")
    target = unquote(urlsplit(body.get_by_role("link").evaluate("link => link.href")).path)
    assert Path(target) == Path(wrong["log"])
    assert body.locator("pre.command").text_content() == wrong["reproduce"]
    assert wrong["gate_share"] > 1 >= success.candidates["onnx-file-right"]["gate_share"]


@shared
def test_the_json_holds_the_raw_figures_behind_the_tables(success):
    rows = success.json["benchmarks"]
    assert [(row["latency"]["batch_size"], row["model"]) for row in rows] == [
        (size, model) for size in (1, 2, 4, 8) for model in ("native", "onnx-file-right")
    ]
    for native, row in zip(rows[::2], rows[1::2], strict=True):
        latency, timings = row["latency"], row["latency"]["timings_ms"]
        assert (latency["warmup_runs"], latency["timed_runs"], len(timings)) == (2, 5, 5)
        assert row["shapes"] == {"x": [latency["batch_size"], 3]}
        assert min(native["latency"]["timings_ms"]) >= 5  # it sleeps for that long
        assert row["speedup"] == pytest.approx(native["latency"]["median_ms"] / np.median(timings))
    (check,) = success.candidates["onnx-file-off"]["checks"]
    peaks = [np.abs(np.random.default_rng(n).standard_normal((n, 3), dtype=np.float32)).max() for n in (1, 2, 3)]
    assert [error["max_abs"] for error in check["errors"]] == pytest.approx(0.01 * np.array(peaks), rel=1e-3)
    trial = success.candidates["python-fp32"]["trial"]
    assert set(trial["server_ms"]) == {"queue", "input", "compute", "output"}
    assert trial["server_ms"]["compute"] >= 5
    assert success.json["configs"] == {"m": (success.workspace.model / "config.pbtxt").read_text()}


@shared
def test_the_change_from_the_previous_release(success):
    previous = success.json["previous"]
    assert (previous["version"], previous["breaks_clients"]) == (1, None)
    assert {"what": "candidate", "before": "python-fp32", "after": "onnx-file-right"} in previous["changes"]
    assert {'-backend: "python"', '+backend: "onnxruntime"'} <= set(previous["config_diff"].splitlines())
    assert "python-fp32 → onnx-file-right" in success.markdown


@shared
def test_the_winners_operators_are_profiled_and_a_numpy_function_gets_a_note(success):
    (profile,) = success.json["operator_profiles"]
    assert [(op["name"], op["calls"]) for op in profile["operators"]] == [("Mul", 1)]
    events = json.loads(success.page.with_name(profile["trace"]).read_text())["traceEvents"]
    assert sum(event["name"] == "model_run" for event in events) == profile["runs"]
    assert any("native model found no torch or ONNX operators" in note for note in success.json["notes"])


def run_snippet(text, server):
    done = subprocess.run([sys.executable, write("client.py", text), server.grpc_url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@shared
def test_the_snippet_on_the_page_runs_against_a_real_server(success, show):
    text = show(success.page).locator("#snippet").text_content()
    assert text == success.json["client_snippet"]
    with serve(success.workspace.repository) as server:
        printed = run_snippet(text, server)
    assert printed == f"{ODD} (1, 3) {2 * np.random.default_rng(1).standard_normal(3, dtype=np.float32)}\n"


def test_a_default_build_of_a_torch_model_has_a_full_table_and_a_snippet_that_runs(linear, linear_server):
    written = Written(linear)
    assert written.page == written.workspace.root / "report" / "report.html"
    kinds = [row["model"].partition("-")[0] for row in written.json["benchmarks"]]
    assert set(kinds) == {"native", "torchscript", "onnx"}
    assert not written.json["operator_profiles"]
    printed = run_snippet(written.json["client_snippet"], linear_server)
    assert re.findall(r"^\w+ \(.*?\)", printed, re.MULTILINE) == ["logits (1, 3)", "best (1, 1)"]


@pytest.mark.builds
def test_an_ensemble_of_strings_has_every_config_a_snippet_that_runs_and_a_profile():
    text = """
    import numpy as np

    def get_model(): return lambda x: x * np.float32(2)
    def get_preprocess(): return lambda text: np.array([[len(t), t.count("a")] for t in text], "f4")
    def get_postprocess(): return lambda y: {"label": [f"é{row[0]:.0f}" for row in y]}
    def get_dataloader(): return [{"text": [text]} for text in ("it's \\"ça\\"", "banana", "a b c")]
    """
    written = Written(build_cli(write("m.py", text), UNPROBED))
    assert [name.rpartition(".")[2] for name in written.json["configs"]] == ["m", "pre", "model", "post"]
    assert written.json["benchmarks"][0]["shapes"] == {"x": [1, 2]}
    assert written.page.read_text().count(">BYTES<") == 2
    with serve() as server, repo_builder.connect(server.grpc_url, "m") as served:
        assert run_snippet(written.json["client_snippet"], server) == f"label (1, 1) [{'é18'.encode()}]\n"
        assert served.profile(["one", "two"])[1]["batch_size"] == 2
        assert served.profile()[1]["inputs"] == "saved sample"
        shutil.rmtree(".build-repo")
        assert served.profile()[1]["inputs"] == "zeros"


@pytest.mark.parametrize(
    "array",
    [
        np.array([[0.1, -3e38, 1e-45]], "f4"),
        np.array([[True], [False]]),
        np.array([2**63 - 1]),
        np.array([0.1], "f2"),
        np.array([[b"it's \xff\n"]], object),
        np.full((1, 3, 40), 7, "u1"),
        np.zeros((1, 0), "f4"),
    ],
)
def test_the_snippet_spells_arrays_exactly(array):
    np.testing.assert_array_equal(eval(literal(array)), array, strict=True)


@shared
def test_writing_again_adds_the_sweep_and_lower_precisions_and_keeps_the_benchmarks(success, show, tmp_path):
    result = success.workspace.last_build()
    points = tuple(SweepPoint(name, n, 100.0 * n, 1.0, 2.5) for name in ("onnx-file-right", "native") for n in (1, 4))
    scored = replace(result.winner.checks[-1], scores={"cosine": 0.995})
    lossy = replace(result.winner, precision="int8", fallback_ratio=0.125, checks=(scored,))
    base = replace(result.winner, name="base", status="skipped", reason="not asked for", trial=None, trials=())
    changed = replace(
        result,
        options=replace(result.options, report_dir=tmp_path, min_cosine=0.98),
        candidates=(lossy, base, *(c for c in result.candidates if c.name != lossy.name)),
        sweep=Sweep(points, tmp_path / "csv", (ODD,)),
        perf_analyzer=("perf_analyzer", "-m", "m"),
        unchanged=True,
    )
    page, markdown = show(report.added_to(changed, success.workspace).report), Path("report.md").read_text()
    data = json.loads(Path("report.json").read_text())
    jsonschema.validate(data, SCHEMA)
    assert data["benchmarks"] == success.json["benchmarks"]
    assert data["candidates"][0]["gate_share"] == pytest.approx(0.25)
    assert (page.locator("svg").count(), page.locator("#compare svg").count()) == (6, 1)
    assert page.locator("#compare tbody tr").count() == len(data["sweep"]["points"]) == 4
    assert ["onnx-file-right", "4", "400.0", "2.50"] in markdown_rows(markdown)
    for fact in ("cosine 0.995 (--min-cosine 0.98), 12.5% of its nodes stay in fp32", "stays promoted as version 2"):
        assert fact in page.inner_text("header")
        assert fact in markdown
    assert "perf_analyzer -m m" in page.inner_text("#client")


@shared
def test_writing_an_unchanged_report_draws_nothing(success):
    code = (
        "import sys; from pathlib import Path; from repo_builder import report; "
        "from repo_builder.workspace import Workspace; from dataclasses import replace; "
        "w = Workspace(Path(sys.argv[1]), 'm'); r = w.last_build(); "
        "report.added_to(replace(r, unchanged=True, options=replace(r.options, report_dir=Path.cwd())), w); "
        "print({'matplotlib', 'torch', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, success.workspace.repository], text=True) == "set()\n"
    assert Path("report.html").read_text().count("<svg") == 5


@shared
def test_a_report_without_plots_is_still_written(success, monkeypatch, tmp_path):
    monkeypatch.setattr(drawing, "svg", lambda *_: 1 / 0)
    result = success.workspace.last_build()
    written = report.added_to(replace(result, options=replace(result.options, report_dir=tmp_path)), success.workspace)
    assert "The plots could not be drawn: ZeroDivisionError" in written.report.read_text()


@pytest.mark.builds
def test_each_build_replaces_the_report_and_says_what_it_did_to_the_repository():
    model, mine = write("m.py", SLOW), write("out/mine.txt", "the user's")
    unwritable = Written(build_cli(model, UNPROBED, "--report-dir", mine / "below a file"))
    assert (unwritable.run.code, unwritable.page.parent) == (0, unwritable.workspace.root / "report")
    assert any("could not be written to" in note for note in unwritable.run.json["notes"])

    renamed = write("m.py", SLOW.replace(repr(ODD), "'y'"))
    trial = Written(build_cli(renamed, UNPROBED, "--no-promote", "--report-dir", "out"))
    assert trial.json["verdict"] == "python-fp32 won, and was not promoted"
    assert "output y is new" in trial.json["previous"]["breaks_clients"]
    assert 'name: "y"' in trial.json["configs"]["m"]

    refused = Written(build_cli(model, UNPROBED, "--only", "nothing", "--report-dir", "out"))
    assert refused.json["error"] == refused.run.json["error"]
    assert "**Still promoted:** version 1" in refused.markdown
    assert sorted(os.listdir("out")) == ["mine.txt", "report.html", "report.json", "report.md"]  # noqa: PTH208


def test_a_profiler_that_breaks_costs_only_a_note(monkeypatch):
    monkeypatch.setattr("repo_builder.domain.measurements.save", lambda *_: 1 / 0)
    result = repo_builder.build(write("m.py", DOUBLE), time_budget=0.2)
    assert result.version == 1
    assert any("no benchmark table: ZeroDivisionError" in note for note in result.notes)
    assert "ZeroDivisionError" in result.report.read_text()


@given(st.text(st.sampled_from("ab1 _*`[]()<>&;#|\\~!$-+.:/\n\x1b\u202e"), max_size=24))
@example(ODD)
@example("_a_ __b__ a__b c_ _")
@example("1. &amp; http://example.com")
def test_any_text_stays_text_in_markdown(text):
    escaped, plain = pages.markdown_text(text), brief(text)
    assert markdown_rows(f"| a | b |\n|-|-|\n| {escaped} | b |") == [[plain, "b"]]
    inline = [child for token in MARKDOWN.parse(f"- {escaped}") for child in token.children or ()]
    assert [(child.type, child.content) for child in inline] == [("text", plain)] * bool(plain)


def test_markdown_neither_links_nor_notifies():
    assert pages.markdown_text("@team #1 https://x www.x output__0") == r"@&#8203;team \#1 https:\//x www\.x output__0"


def test_the_frontier_keeps_what_nothing_beats_on_both_counts():
    assert list(plots.frontier([(5, 50), (1, 10), (2, 8), (5, 60), (9, 60), (3, 30)])) == [(1, 10), (3, 30), (5, 60)]


@pytest.mark.parametrize("values", [[0.0], [1.0], [5e-324, 1.7e308], [0.0, 1e-9, 3.0]])
def test_any_errors_can_be_drawn_within_the_axes(values):
    series = plots.Series("a", plots.Style("red"), tuple(enumerate(values)))
    plot = plots.Plot("k", "", "", plots.Axis("x", whole=True), plots.Axis("y", log=True), (series,))
    heights = [float(y) for y in re.findall(r'<use [^>]* y="([^"]+)"', drawing.svg(plot, None))]
    assert len(heights) == len(values)
    assert heights == sorted(set(heights), reverse=True)
    assert 0 < min(heights) <= max(heights) < 190


@pytest.mark.parametrize(
    ("flags", "scores", "share"),
    [
        ({}, {}, 0.5),
        ({"max_l2": 0.4}, {}, 0.75),
        ({"min_cosine": 0.9}, {"cosine": 0.99, "top1": 0.5}, 0.1),
        ({"min_cosine": 0.9, "atol": 0.2}, {"cosine": 0.99}, 0.5),
        ({"min_top1": 1}, {"top1": 1.0}, 0),
        ({"max_metric_drop": 0.01}, {"metric_drop": 0.02}, 2),
        ({"max_metric_drop": 0.01}, {"metric_drop": -0.02}, 0),
    ],
)
def test_the_share_of_the_gate_follows_the_tightest_stated_bound(flags, scores, share):
    check = StageCheck("served", 1, (OutputError("sample-0", "y", 0.1, 0.1, 0.3, 0.99, 0.2),), scores=scores)
    candidate = Candidate("a", "onnx", "int8" if scores else "fp32", checks=(check,))
    assert document.gate_share(candidate, make_options({"name": "m", **flags})) == pytest.approx(share)
    assert words.scores_of(candidate) == scores


def test_the_manual_explains_every_field_of_the_schema():
    explained = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "report.md").read_text()))
    fields = {name for part in (SCHEMA, *SCHEMA["$defs"].values()) for name in part.get("properties", ())}
    assert not fields - explained
    assert set(SCHEMA["properties"]) == set(document.Report.__annotations__)
