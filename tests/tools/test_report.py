"""The report, as Chromium shows it."""

import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import small, train
from support.commands import call

import steadyrl as rl
from steadyrl import tune
from steadyrl.report import columns
from steadyrl.runs.curves import interquartile_mean
from steadyrl.runs.folder import RunFolder

HOSTILE = '<script>window.broken=1</script><img src=x onerror="window.broken=1">'
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *NO_NETWORK])


@pytest.fixture
def show(browser):
    """Opens a file, and afterwards checks that the page raised nothing and asked for nothing."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 1200, "height": 600}), []
    context.set_default_timeout(120_000)
    page = context.new_page()
    page.on("pageerror", lambda it: trouble.append(it))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda it: it.url.startswith(("file:", "data:", "blob:")) or trouble.append(it.url))

    def open_file(path, wait_for=".scatterlayer .trace"):
        page.goto(path.as_uri())
        page.wait_for_selector(wait_for, state="attached")
        return page

    yield open_file
    assert not page.evaluate("window.broken")
    context.close()
    assert not trouble


def write_run(path, returns, *, seed=0, lr=0.1, custom=None, events=()):
    folder = RunFolder.create(path)
    folder.write_config({"env": "Toy", "seed": seed, "algorithm": {"lr": lr}})
    rows = (
        {"steps": 10 * n, "return_mean": value, "custom": custom or {}, "policies": {"red": {"entropy": 1 / n}}}
        | {"time": {"seconds": 2.0 * n, "learning_seconds": 1.5, "collecting_seconds": 0.25}}
        for n, value in enumerate(returns, 1)
    )
    folder.metrics.path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for event in events:
        folder.events.append(event)
    folder.close()
    return path


def traces(page, title="return_mean"):
    plot = page.locator("figure", has=page.get_by_text(title, exact=True)).first.locator(".plot")
    plot.scroll_into_view_if_needed()
    plot.locator(".scatterlayer").first.wait_for(state="attached")
    return plot.evaluate("plot => plot.data")


def cells(page, heading):
    rows = page.locator("section", has=page.get_by_role("heading", name=heading, exact=True)).locator("tbody tr")
    return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def test_the_interquartile_mean_leaves_out_a_quarter_at_each_end():
    assert interquartile_mean(np.array([[100.0, 1, 2, 3, 4, 6, 7, -50]])) == [3.75]


def test_seeds_are_pooled_and_runs_compared(show, tmp_path):
    for seed, level in enumerate([1, 2, 4, 100]):
        write_run(tmp_path / f"seed-{seed}", [None, level, 2 * level], seed=seed)
    change = {"steps": 20, "kind": "set", "message": "Set algorithm.lr = 0."}
    finding = {"steps": 30, "kind": "finding", "code": "stuck", "severity": "error", "message": "Nothing moves."}
    write_run(tmp_path / "other", [5, 6, 7], lr=0.5, events=[change, finding])
    assert call("report", tmp_path).returncode == 0
    page = show(tmp_path / "report.html")

    *_, low, high, mean, marks = traces(page)
    assert (mean["text"], mean["x"][0], mean["y"][0], mean["y"][-1]) == ("lr 0.1 (4 seeds)", 20, 3, 6)
    assert 1 <= low["y"][0] < 3 < high["y"][0] <= 100
    assert marks["x"] == [20, 30]
    assert cells(page, "Findings and changes")[1] == ["other", "30", "error: stuck", "Nothing moves."]
    assert cells(page, "Config differences") == [["seed", *"00123"], ["algorithm.lr", "0.5", *["0.1"] * 4]]
    assert cells(page, "Where the time went")[0] == ["other", "4.5 s", "0.75 s", "0.75 s"]
    assert traces(page, "entropy")[0]["y"] == [1, 0.5, 0.333333]

    page.get_by_label("4 seeds").uncheck()
    page.get_by_role("combobox").select_option("seconds")
    traces(page)
    page.wait_for_function("() => document.querySelector('.plot').layout.xaxis.title.text === 'seconds'")
    assert [trace["x"] for trace in traces(page)] == [[2, 4, 6], [4, 6]]


def test_names_stay_text_in_light_and_dark_and_in_a_notebook(show, tmp_path):
    finding = {"steps": 10, "kind": "finding", "code": HOSTILE, "severity": "note", "message": HOSTILE}
    run = write_run(tmp_path / "<b>bold", [1, 2], lr=HOSTILE, custom={HOSTILE: 1}, events=[finding])
    report = rl.make_report(run)
    page = show(report.save(tmp_path / "report.html"))
    assert page.locator("h1").text_content() == "<b>bold"
    assert f"custom.{HOSTILE}" in page.locator("figcaption").all_text_contents()
    page.evaluate("Plotly.Fx.hover(document.querySelector('.plot'), [{curveNumber: 0, pointNumber: 0}])")
    assert "<b>bold" in page.locator(".hovertext").text_content()

    def brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"it => getComputedStyle(it).{style}")
        return np.mean(json.loads(f"[{colour[4:-1]}]"))

    assert brightness("figure", "backgroundColor") - brightness(".xtick text", "fill") > 120
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.querySelector('.plot').layout.font.color > '#8'")
    assert brightness(".xtick text", "fill") - brightness("figure", "backgroundColor") > 120

    (tmp_path / "notebook.html").write_text(report._repr_html_(), "utf-8")
    frame = show(tmp_path / "notebook.html", "iframe").frame_locator("iframe")
    frame.locator(".scatterlayer .trace").first.wait_for(state="attached")


def test_a_long_run_is_thinned_but_keeps_its_spikes(show, tmp_path):
    returns = np.sin(np.arange(50_000) / 999)
    returns[12_345], returns[40_001] = 77, -55
    run = write_run(tmp_path / "long", returns.tolist())
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 5')  # the run is still writing this row
    curve = traces(show(rl.make_report(run).save(tmp_path / "report.html")))[0]
    assert len(curve["x"]) <= 2000
    assert {(123_460, 77), (400_020, -55), (10, 0)} <= set(zip(curve["x"], curve["y"]))


def test_a_file_that_several_processes_read_gives_every_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(columns, "usable_cpus", lambda: 3)
    rows = [{"steps": n, "note": "text", "late": {"x": n / 2} if n > 6 else None} for n in range(12)]
    (path := tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row):60}\n" for row in rows))
    found = columns.read_columns(path)
    assert found["steps"].tolist() == list(range(12))
    np.testing.assert_array_equal(found["late.x"], [np.nan] * 7 + [3.5, 4, 4.5, 5, 5.5])


def test_a_real_run_shows_its_health_and_plays_its_video(show, tmp_path):
    train(small("CartPole-v1", evaluation={"every": 128, "episodes": 1, "video": True, "video_steps": 5}), tmp_path)
    page = show(rl.make_report(tmp_path).save(tmp_path / "report.html"))
    assert traces(page, "evaluation.return_mean")[0]["x"] == [128, 256]
    assert traces(page, "updates")[0]["y"] == [4, 8, 12, 16]
    assert page.locator("video").count() == 2
    page.wait_for_function("() => [...document.querySelectorAll('video')].every(video => video.videoWidth === 600)")


def test_a_study_has_a_sortable_table_and_each_parameter_against_the_score(show, tmp_path):
    space = {"width": tune.grid_search([2, 10, 5]), "kind": tune.grid_search(["a", HOSTILE]), "fixed": 1}
    tune.run(lambda config: {"score": -config["width"]}, config=space, metric="score", mode="max", out=tmp_path)
    page = show(rl.make_report(tmp_path).save(tmp_path / "report.html"))
    assert page.locator("figcaption").all_text_contents() == ["width", "kind"]
    (points,) = traces(page, "width")
    assert sorted(zip(points["x"], points["y"])) == [(2, -2), (2, -2), (5, -5), (5, -5), (10, -10), (10, -10)]
    assert sorted(page.locator(".plot").nth(1).locator(".xtick").all_text_contents()) == [HOSTILE, "a"]
    assert cells(page, "Trials")[0][3:5] == ["-2", "2"]
    for wanted in (["2", "5", "10"], ["10", "5", "2"]):
        page.get_by_role("button", name="width").click()
        assert [row[4] for row in cells(page, "Trials")[::2]] == wanted


def test_a_damaged_row_and_a_wrong_folder_are_named(tmp_path):
    run = write_run(tmp_path / "run", [1, 2])
    with (run / "metrics.jsonl").open("a") as file:
        file.write("oops\n")
    assert "metrics.jsonl:3 is damaged" in call("report", run).stderr
    assert "Did you mean run?" in call("report", tmp_path / "runs").stderr
