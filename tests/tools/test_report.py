"""The page of `steadyrl report` and `steadyrl watch`, as Chromium shows it."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from support import small, stored_runs, train
from support.commands import call

import steadyrl as rl
from steadyrl import tune
from steadyrl.doctor.findings import Finding, as_event
from steadyrl.report.runs import ShownRun
from steadyrl.runs import columns
from steadyrl.runs.curves import interquartile_mean
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.listing import find

HOSTILE = '<script>window.broken=1</script><img src=x onerror="window.broken=1">'
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from steadyrl.cli import main; main()"
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=120_000)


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


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`steadyrl watch`: its folder and its port."""
    folder = tmp_path_factory.mktemp("watched")
    command = [sys.executable, "-c", WITHOUT_TORCH, "watch", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        yield folder, int(process.stdout.readline().rpartition(":")[2] or pytest.fail(process.stderr.read()))
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.fixture
def watched(server):
    yield server[0]
    for path in server[0].iterdir():
        shutil.rmtree(path)


@pytest.fixture
def live(browser, server, watched):
    """The live page, with shorter pauses. It must raise nothing, and ask only its own server."""
    page, url, trouble = browser.new_page(viewport={"width": 1000, "height": 500}), f"http://127.0.0.1:{server[1]}/", []
    page.set_default_timeout(120_000)
    page.add_init_script("const wait = setTimeout; window.setTimeout = (f, ms) => wait(f, ms >= 2000 ? 200 : ms)")
    page.on("pageerror", lambda it: trouble.append(it))
    page.on("request", lambda it: it.url.startswith((url, "data:", "blob:")) or trouble.append(it.url))
    page.goto(url)
    yield page
    assert not page.evaluate("window.broken")
    page.close()
    assert not trouble


def rows_of(returns, first=1, custom=None):
    rows = (
        {"steps": 10 * n, "return_mean": value, "custom": custom or {}, "policies": {"red": {"entropy": 1 / n}}}
        | {"time": {"seconds": 2.0 * n, "learning_seconds": 1.5, "collecting_seconds": 0.25}}
        for n, value in enumerate(returns, first)
    )
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def append(run, text):
    with (run / "metrics.jsonl").open("a") as file:
        file.write(text)


def until_drawn(page, curves):
    """Waits until the first chart has just these values, by the name of each run or group."""
    drawn = (
        "document.querySelector('.plot')?.data?.filter(it => typeof it.text === 'string').map(it => [it.text, it.y])"
    )
    page.wait_for_function(
        f"wanted => JSON.stringify({drawn}) === JSON.stringify(wanted)", arg=[*map(list, curves.items())]
    )


def write_run(path, returns, *, seed=0, lr=0.1, custom=None, events=()):
    folder = RunFolder.create(path)
    folder.write_config({"env": "Toy", "seed": seed, "algorithm": {"lr": lr}})
    folder.metrics.path.write_text(rows_of(returns, custom=custom))
    folder.write_summary({"status": "finished"})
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


def test_an_evaluation_between_two_reports_is_drawn_at_its_own_step(tmp_path):
    run = stored_runs.write_run(tmp_path / "run", {500: 0, 1000: 0, 1500: 0}, evaluations={600: 7})
    (shown := ShownRun(entry := find(run)[0])).update(entry)
    assert np.array(shown.curve("evaluation.return_mean", "steps")).tolist() == [[600], [7]]


def test_seeds_are_pooled_and_runs_compared(show, tmp_path):
    for seed, level in enumerate([1, 2, 4, 100]):
        write_run(tmp_path / f"run-{seed}", [None, level, 2 * level], seed=seed)
    change = {"steps": 20, "kind": "set", "message": "Set algorithm.lr = 0.", "changes": {"algorithm.lr": 0}}
    finding = as_event(Finding("stuck", "Nothing moves.", overrides={"model.hidden": [8, 8]}, severity="error"))
    finding |= {"steps": 30, "kind": "finding"}
    write_run(tmp_path / "other", [5, 6, 7], lr=0.5, events=[change, finding])
    assert call("report", tmp_path).returncode == 0
    page = show(tmp_path / "report.html")

    *_, band, mean, marks = traces(page)
    assert (mean["text"], mean["x"][0], mean["y"][0], mean["y"][-1]) == ("lr 0.1 (4 seeds)", 20, 3, 6)
    left_edge = band["y"][0], band["y"][-1]  # the outline goes from the lower left corner to the upper left
    low, high = rl.compare([1, 2, 4, 100]).configs[0]["interval"]
    assert low < 1 and left_edge == pytest.approx((1, high), rel=1e-5)  # no seed was ever below 1
    assert marks["x"] == [20, 30]
    told = ["error: stuck other at step 30", "Nothing moves.", "Try 'model.hidden=[8, 8]'"]
    assert page.locator("article p").all_text_contents() == told
    assert cells(page, "Changes and events") == [["other", "20", "set", "Set algorithm.lr = 0."]]
    assert cells(page, "Settings in force")[:2] == [["other", "0", "0since step 20, was 0.5"], ["run-0", "0", "0.1"]]
    assert cells(page, "Where the time went")[0] == ["other", "4.5 s", "0.75 s", "0.75 s"]
    assert traces(page, "entropy")[0]["y"] == [1, 0.5, 0.333333]

    page.get_by_label("lr 0.1").uncheck()
    page.get_by_role("combobox").select_option("seconds")
    traces(page)
    page.wait_for_function("() => document.querySelector('.plot').layout.xaxis.ticksuffix === ' s'")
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
    append(run, '{"steps": 5')  # the run is still writing this row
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


def test_a_real_run_shows_its_health_and_plays_its_video(show, live, watched, tmp_path):
    evaluation = {"every": 128, "episodes": 1, "video": True, "video_steps": 5}
    train(small("CartPole-v1", evaluation=evaluation, algorithm={"lr": [[0, 0.001], [64, 0.002]]}), tmp_path)
    page = show(rl.make_report(tmp_path).save(tmp_path / "report.html"))
    assert traces(page, "evaluation.return_mean")[0]["x"] == [128, 256]
    assert traces(page, "updates")[0]["y"] == [4, 8, 12, 16]
    assert page.get_by_label("Video of").locator("option").all_text_contents() == ["step 256", "step 128"]
    page.wait_for_function("() => document.querySelector('video').videoWidth === 600")

    shutil.copytree(tmp_path, watched / "run")
    live.wait_for_function("() => document.querySelector('video')?.videoWidth === 600")
    assert live.locator("video").get_attribute("src").endswith("256.mp4")
    assert cells(live, "Settings in force") == [["algorithm.lr", "0.002follows [[0, 0.001], [64, 0.002]]"]]


def test_a_study_has_a_sortable_table_and_each_parameter_against_the_score(show, tmp_path):
    space = {"width": tune.grid_search([2, 10, 5]), "kind": tune.grid_search(["a", HOSTILE]), "fixed": 1}
    tune.run(lambda config: {"score": -config["width"]}, config=space, metric="score", mode="max", out=tmp_path)
    page = show(rl.make_report(tmp_path).save(tmp_path / "report.html"))
    assert page.locator("figcaption").all_text_contents() == ["width", "kind"]
    (points,) = traces(page, "width")
    assert sorted(zip(points["x"], points["y"])) == [(2, -2), (2, -2), (5, -5), (5, -5), (10, -10), (10, -10)]
    assert sorted(page.locator(".plot").nth(1).locator(".xtick").all_text_contents()) == [HOSTILE, "a"]
    assert cells(page, f"Study {tmp_path.name}")[0][3:5] == ["-2", "2"]
    for wanted in (["2", "5", "10"], ["10", "5", "2"]):
        page.get_by_role("button", name="width").click()
        assert [row[4] for row in cells(page, f"Study {tmp_path.name}")[::2]] == wanted


def test_a_damaged_row_and_a_wrong_folder_are_named(tmp_path):
    append(run := write_run(tmp_path / "run", [1, 2]), "oops\n")
    with pytest.warns(RuntimeWarning, match="metrics.jsonl:3 is damaged"):
        rl.make_report(run)
    for command in ("report", "watch"):
        result = call(command, tmp_path / "runs")
        assert (result.returncode, "does not exist. Did you mean run?" in result.stderr) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "already in use. Choose another with --port" in call("watch", run, "--port", taken.getsockname()[1]).stderr
        )


def test_only_new_rows_are_parsed_until_a_resume_cuts_the_file(tmp_path, monkeypatch):
    parsed, parse = [], columns._parsed
    monkeypatch.setattr(columns, "_parsed", lambda lines: parsed.extend(lines) or parse(lines))
    reader = columns.ColumnReader(path := tmp_path / "metrics.jsonl")
    for text, returns, count in [
        ("", [], 0),
        (rows_of([5, 5]), [5, 5], 2),
        (rows_of([5, 5, 5])[:-9], [5, 5], 0),
        (rows_of([5, 5, 5, 7]), [5, 5, 5, 7], 2),
        (rows_of([5, 5, 1, 2, 3]), [5, 5, 1, 2, 3], 5),  # cut back, and grown past its earlier end
        (rows_of([5]), [5], 1),
    ]:
        path.write_text(text), parsed.clear(), reader.update()
        assert (list(reader.columns.get("return_mean", [])), len(parsed)) == (returns, count)


def test_the_live_page_follows_runs_that_appear_grow_resume_end_and_go(live, watched):
    expect(live.locator("main")).to_contain_text("No runs yet")
    first = RunFolder.open(write_run(watched / "a" / "seed-0", [1, 2]), write=True)
    first.write_summary({"status": "running"})
    until_drawn(live, {"a/seed-0": [1, 2]})
    expect(live.get_by_role("status")).to_contain_text("1 running")

    append(first.path, rows_of([3, 4], first=3)[:-9])
    until_drawn(live, {"a/seed-0": [1, 2, 3]})
    first.metrics.path.write_text(rows_of([1]))
    write_run(watched / "a" / "seed-1", [5], seed=1)
    until_drawn(live, {"a/seed-0": [1], "a/seed-1": [5], "a (2 seeds)": [3]})

    first.events.append({"steps": 10, "kind": "set", "message": HOSTILE, "changes": {"algorithm.lr": HOSTILE}})
    first.events.append({"steps": 10, "kind": {"tag": "p", "properties": {"innerHTML": HOSTILE}, "children": []}})
    expect(live.get_by_label("Changes and events").locator("tbody tr")).to_have_count(2)
    expect(live.get_by_label("Settings in force")).to_contain_text(f"{HOSTILE}since step 10, was 0.1")
    first.close()
    expect(live.locator("aside")).to_contain_text("1 killed")

    for name in ("config.yaml", "events.jsonl", "summary.json", "run.json"):
        (write_run(watched / f"bad-{name}", [9], lr=name) / name).write_text("[oops\n")
    append(write_run(watched / "bad-row", [9], lr=1), "oops\n" + rows_of([8], first=2))
    shutil.rmtree(watched / "a")
    bad = {f"bad-{name}": [9] for name in ("config.yaml", "events.jsonl", "row", "run.json", "summary.json")}
    until_drawn(live, bad | {"bad-row": [9, 8]})
    expect(live.get_by_label("Could not be read").locator("p")).to_contain_text(list(bad))


def test_many_runs_share_traces_but_each_point_keeps_its_run(live, watched):
    for number in range(31):
        write_run(watched / f"run-{number}", [number, -number], lr=number)
    live.wait_for_function("() => document.querySelector('.plot')?.data?.flatMap(it => it.y).length === 3 * 31")
    *lines, _ = traces(live)
    points = {(name, x, y) for it in lines for name, x, y in zip(it["text"], it["x"], it["y"]) if x is not None}
    assert len(lines) == 10  # one for each colour
    assert points == {(f"run-{n}", x, y) for n in range(31) for x, y in [(10, n), (20, -n)]}


def test_selection_zoom_and_scroll_last_through_a_refresh_and_a_reload(live, watched):
    returns = np.sin(np.arange(20_000) / 999).round(3).tolist()
    run, _ = write_run(watched / "long", returns), write_run(watched / "other", [1, 2], lr=1)
    live.get_by_label("other", exact=True).uncheck()
    live.wait_for_function("() => document.querySelector('.plot').data?.length === 2")
    box = live.locator(".plot .nsewdrag").first.bounding_box()
    live.mouse.move(box["x"] + 300, box["y"] + 50), live.mouse.down()
    live.mouse.move(box["x"] + 330, box["y"] + 50, steps=2), live.mouse.up()
    is_in_full_detail = "() => document.querySelector('.plot')?.data?.[0].x.every((x, n, all) => x === all[0] + 10 * n)"
    live.wait_for_function(is_in_full_detail)
    live.get_by_text("More curves").click()
    live.evaluate("scrollTo(0, 150)")

    def view():
        zoom = live.evaluate("document.querySelector('.plot').layout.xaxis.range")
        hidden = not live.get_by_label("other", exact=True).is_checked()
        return (
            zoom,
            live.evaluate("scrollY"),
            hidden,
            live.locator("details[open]").last.locator("summary").inner_text(),
        )

    before = view()
    assert before[1:] == (150, True, "More curves") and before[0][1] - before[0][0] < 20_000
    append(run, rows_of([7], first=20_001))
    expect(live.get_by_label("Runs", exact=True)).to_contain_text("200,010")
    assert view() == before
    live.reload()
    live.wait_for_function(is_in_full_detail)
    assert view() == before


def test_the_server_gives_only_what_the_page_needs_and_only_to_it(server, watched, tmp_path):
    def ask(path, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", server[1])
        connection.request(method, path, headers={name.replace("_", "-"): it for name, it in headers.items()})
        response = connection.getresponse()
        return response.status, response.read()

    (videos := write_run(watched / "run", [1], lr="http://me:hunter22@proxy.invalid") / "videos").mkdir()
    (videos / "step-1.mp4").write_text("film")
    (private := tmp_path / "private").write_text("private")
    (videos / "step-2.mp4").symlink_to(private)
    for name in ("one", "two"):
        tune.run(lambda config: {"score": 1}, config={}, metric="score", mode="max", out=watched / name)
    status, overview = ask("/overview", Host="localhost:9000")  # as through a tunnel
    assert (status, b"proxy.invalid" in overview, b"hunter22" in overview) == (200, True, False)
    assert [(it["name"], it["status"]) for it in json.loads(overview)["studies"]] == [
        ("one", "finished"),
        ("two", "finished"),
    ]
    assert ask("/video?run=run&file=step-1.mp4") == (200, b"film")
    for path in ("/video?run=run&file=step-2.mp4", "/video?run=run&file=../config.yaml", "/run/config.yaml"):
        assert ask(path)[0] == 404
    assert ask("/chart", "POST")[0] == 400
    assert ask("/", Host="localhost.example")[0] == ask("/overview", Sec_Fetch_Site="cross-site")[0] == 403
