"""The report, as a browser shows it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import cli, refusal, train, write_lines

from accel_train.runs.folder import RunFolder
from accel_train.tracking.progress import describe_metrics
from accel_train.tracking.report import History

MARKUP = "</td></script><img src=x onerror=\"document.title='run'\"> {{ 7 * 7 }} &amp;"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{each}" for each in quiet])


@pytest.fixture
def report(browser):
    """report(*runs): their page, which must need nothing else and raise no error."""
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def show(*runs):
        page.goto(Path(cli("report", *runs).stdout.strip()).absolute().as_uri())
        return page

    yield show
    page.close()
    assert len(set(requests)) == 1
    assert not errors


def written(folder, metrics, settings=None, samples=(), **facts):
    """A run folder, made without training."""
    Path(folder).mkdir(parents=True)
    usual = {"name": "run", "status": "running", "step": 0, "total_steps": 10**6, "world_size": 1, "precision": "fp32"}
    RunFolder(Path(folder)).record(**usual | facts)
    Path(folder, "config.yaml").write_text(yaml.safe_dump(settings or {}))
    write_lines(f"{folder}/metrics.jsonl", metrics)
    write_lines(f"{folder}/samples.jsonl", samples)
    return folder


def cells(page, table):
    return [[cell.strip() for cell in row.split("\t")] for row in page.locator(f"{table} tr").all_inner_texts()]


def points(shape):
    return [tuple(map(float, pair.split(","))) for pair in shape.get_attribute("points").split()]


@pytest.mark.browser
def test_runs_are_overlaid_with_their_stages_samples_and_differences(job, report):
    settings = job("bert") | {"train.steps": 4, "stages.short.share": 0.5, "stages.long.data.max_length": 48}
    settings |= {"data.validation_fraction": 0.3, "eval.generate_examples": 1, "eval.every": 2}
    slow, fast = train("slow", settings), train("fast", settings | {"optimizer.lr": 0.5, "train.stop_after": 3})
    page = report("slow", "fast")
    assert [row[1:3] for row in cells(page, "#runs")[1:]] == [["finished", "4 of 4"], ["stopped", "3 of 4"]]
    assert cells(page, "#differing")[1:] == [["train.stop_after", "null", "3"], ["optimizer.lr", "0.05", "0.5"]]
    assert ["eval/loss", *(f"{run.values('eval/loss')[-1]:.4g}" for run in (slow, fast))] in cells(page, "#scores")
    logged = {name for line in Path("slow/metrics.jsonl").read_text().splitlines() for name in json.loads(line)}
    assert set(page.locator("figcaption").evaluate_all("all => all.map(each => each.firstChild.data.trim())")) == (
        logged - {"step", "train/stage"}
    )
    last = json.loads(Path("slow/samples.jsonl").read_text().splitlines()[-1])
    assert page.locator(".samples[open] .text").first.text_content() == last["input"]

    chart = page.locator("[data-metric='train/loss']")
    drawn, losses = points(chart.locator("polyline").first), slow.values("train/loss")
    assert sorted(range(4), key=lambda at: -drawn[at][1]) == sorted(range(4), key=losses.__getitem__)
    assert chart.locator(".stage text").all_text_contents() == ["short", "long"]
    assert float(chart.locator(".stage line").last.get_attribute("x1")) == drawn[1][0]
    page.get_by_label("fast", exact=True).uncheck()
    assert [curve.is_visible() for curve in chart.locator(".curve").all()] == [True, False]
    chart.locator("svg").hover()
    assert page.locator("#readout").inner_text() == f"slow {losses[1]:.4g} at step 2"


@pytest.mark.browser
def test_text_stays_text_and_credentials_stay_out(report):
    metrics = [{"step": step, MARKUP: 1, "train/stage": f"{MARKUP}{step}"} for step in (1, 2)]
    sample = {"step": 2, "input": MARKUP, "output": "日本語\n\x1b[2J\ud800", "reference": "<!--"}
    settings = {"task": {"prefix": MARKUP}, "data": {"train": ["s3://me:hunter2@bucket/a"]}}
    page = report(written("<i>run", metrics, settings, [sample], name=MARKUP))
    page.locator("svg").hover()
    assert page.title() == "<i>run · accel-train"
    assert (page.locator("img, i").count(), page.locator("script").count()) == (0, 1)
    assert page.locator(".samples .text").all_text_contents() == [MARKUP, "日本語\n\\x1b[2J\\ud800", "<!--"]
    assert page.locator("figcaption").inner_text() == page.locator("#runs small").inner_text() == MARKUP
    assert cells(page, "#settings")[1:] == [["data.train", "[s3://***@bucket/a]"], ["task.prefix", MARKUP]]


@pytest.mark.browser
def test_a_long_run_in_progress_is_a_small_page_that_keeps_its_spike(report):
    rows = (
        {"step": step, "train/loss": 9 if step == 500_010 else 2, "train/grad_norm": None}
        for step in range(10, 1_000_000, 10)
    )
    long, new = written("a/run", rows), written("b/run", [])
    with Path(long, "metrics.jsonl").open("a") as file:
        file.write('{"step": 1000000, "train/lo')
    with RunFolder(Path(long)).locked():
        page = report(long, new)
    assert [row[:3] for row in cells(page, "#runs")[1:]] == [
        ["a/run run", "running", "999,990 of 1,000,000"],
        ["b/run run", "interrupted", "0 of 1,000,000"],
    ]
    assert Path("report.html").stat().st_size < 50_000
    x, y = min(points(page.locator("polygon")), key=lambda point: point[1])
    assert y < float(page.locator("text.y", has_text="8").get_attribute("y"))
    assert x == pytest.approx((50 + 328) / 2, abs=1)
    assert "No metrics" in report(new).inner_text("body")


@pytest.mark.browser
def test_a_count_of_examples_is_no_curve_and_is_not_rounded(report):
    metrics = {"eval/loss": 0.123456, "eval/examples": 20001}
    page = report(written("run", [{"step": step, **metrics} for step in (1, 2)]))
    assert cells(page, "#scores")[1:] == [["eval/loss", "0.1235"], ["eval/examples", "20,001"]]
    assert page.content().count("eval/examples") == 1
    assert describe_metrics(metrics) == "loss 0.1235  examples 20,001"


def test_it_imports_no_torch():
    run = written("run", [{"step": 1, "train/loss": 2.0}])
    command = [sys.executable, "-X", "importtime", "-m", "accel_train", "report", run, "-o", "pages/run.html"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "jinja2" in imported
    assert "torch" not in imported
    assert "train/loss" in Path("pages/run.html").read_text()


@pytest.mark.quick
def test_mistakes_are_named_and_nothing_is_overwritten():
    run = written("run", [{"step": 1, "train/loss": 2.0}, "{oops"])
    assert "nowhere is not a run folder" in refusal("report", "nowhere")
    assert "run/metrics.jsonl:2" in refusal("report", run)
    Path("report.html").write_text("mine")
    assert "--output" in refusal("report", run)
    assert Path("report.html").read_text() == "mine"


@pytest.mark.quick
def test_a_validation_does_not_move_a_stages_start():
    rows = [{"step": 5, "eval/loss": 1}, {"step": 9, "train/stage": "short"}, {"step": 10, "eval/loss": 1}]
    history = History.read("run", {"step": 12}, {}, [*rows, {"step": 12, "train/stage": "long"}], [])
    assert history.stages == {"short": 0, "long": 9}
