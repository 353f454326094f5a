"""A run as an object, and `steadyrl play`."""

import base64
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import imageio_ffmpeg
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import ImageGrab
from support import PROJECT, TESTS, outcome, read_lines, same_bits, small, train, wait_for
from support.commands import call
from support.envs import Walk
from support.games import TakeTurns
from support.pictures import Brightening
from support.stored_runs import write_run, write_seeds

import steadyrl as rl
from steadyrl import tune

HOSTILE = "_<img src=x onerror=alert(1)> $a^^$"
RELEASED = TESTS / "releases" / "format-1"


@pytest.fixture(autouse=True)
def _without_windows():
    matplotlib.use("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for seed in range(3):
        train(small("CartPole-v1", seed=seed, evaluation={"every": 128, "episodes": 2}), folder / f"seed-{seed}")
    return folder


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    train(small(Brightening, env_config={"length": 4}, stop={"steps": 64}), folder := tmp_path_factory.mktemp("drawn"))
    return folder


def brightness(path):
    _, *frames = imageio_ffmpeg.read_frames(str(path))
    return [np.frombuffer(frame, np.uint8).mean() for frame in frames]


def test_metrics_and_plots_are_the_runs_rows(seeds):
    run, rows = rl.load_run(seeds / "seed-0"), read_lines(seeds / "seed-0" / "metrics.jsonl")
    entropy = [row["policies"]["default"]["entropy"] for row in rows]
    assert (run.status, run.steps, run.config.seed, run.settings["model.hidden"]) == ("finished", 256, 0, [16])
    assert run.metrics["steps"].dtype == "int64" and run.metrics["policies.default.entropy"].tolist() == entropy
    training, evaluation = run.plot().lines
    returns = [[row["steps"], row["return_mean"]] for row in rows if row["return_mean"] is not None]
    assert training.get_xydata().tolist() == returns
    assert evaluation.get_xydata().tolist() == [[row["steps"], row["evaluation"]["return_mean"]] for row in rows[1::2]]
    _, second = run.plot("length_mean", "entropy", x="seconds")
    assert second.lines[0].get_xydata().tolist() == [[row["time"]["seconds"], it] for row, it in zip(rows, entropy)]
    with pytest.raises(rl.InputError, match="Did you mean entropy"):
        run.plot("entrpy")
    with pytest.raises(rl.InputError, match="Did you mean seed-"):
        rl.load_run(seeds / "seed-7")


def test_a_folder_of_seeds_draws_a_band(seeds, tmp_path):
    runs = rl.load_run(seeds)
    assert [run.config.seed for run in runs] == [0, 1, 2] and runs[-1].out == seeds / "seed-2"
    last = runs.metrics.groupby("run")["policies.default.entropy"].last()
    ax = runs.plot("entropy")
    (line,), (band, _) = ax.lines, ax.collections
    assert line.get_ydata()[-1] == pytest.approx(last.mean(), rel=1e-5) and "3 seeds" in line.get_label()
    ends = [y for x, y in band.get_paths()[0].vertices if x == 256]
    (low, high), seen = rl.compare(last).configs[0]["interval"], runs.metrics["policies.default.entropy"]
    assert (min(ends), max(ends)) == pytest.approx((max(low, seen.min()), min(high, seen.max())), rel=1e-5)
    shutil.copytree(seeds, tmp_path / "all")
    shutil.copytree(seeds / "seed-0", tmp_path / "repeat")
    labels = [it.get_label() for it in rl.load_run(tmp_path).plot("entropy").lines]
    assert labels == ["all (3 seeds)", "repeat"]


def test_folders_of_seeds_are_not_mixed_and_a_short_seed_hides_no_other(tmp_path):
    write_seeds(tmp_path / "a", [1, 2, 3]), write_seeds(tmp_path / "b", [1, 2, 3, 4, 5], steps=9000)
    write_run(tmp_path / "b" / "seed-5", {4600: 1}, "failed", seed=5)
    ax = rl.load_run(tmp_path).plot(label=0.5)
    assert [it.get_label() for it in ax.lines] == ["0.5, a (3 seeds)", "0.5, b (6 seeds)"]
    assert [it[-1].tolist() for it in ax.collections[-1].get_segments()[:5]] == [[9000, n] for n in range(1, 6)]
    assert ax.get_xlim()[1] >= 9000


def test_a_trainer_answers_with_its_present_weights_and_trains_on_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = small(lambda: Walk(), checkpoint={"every": 128, "keep": 2})
    train(config, "whole")
    trainer = rl.Trainer(config)
    other = rl.load_run(trainer.out, code={"env": Walk})
    assert len(trainer.metrics) == 0 and other.status == "running" and "running" in trainer._repr_html_()
    while not trainer.done:
        trainer.train()
        weights = trainer.weights()
        assert same_bits(weights, {key: it for key, it in trainer.policy().state_dict().items() if key in weights})
        assert trainer.evaluate(episodes=2) == other.evaluate(episodes=2)
        assert other.steps == trainer.steps == other.metrics["steps"].iloc[-1]
    assert outcome(trainer.out) == outcome(tmp_path / "whole")
    assert trainer.evaluate(episodes=1, checkpoint=128)["steps"] == 128
    assert other.config.env is Walk


def test_each_policy_has_its_curve_and_its_own_code(tmp_path):
    def body(size):
        return lambda input_size: torch.nn.Linear(input_size, size)

    policies = {"_a": {"model": {"encoder": body(5)}}, "b": {"model": {"encoder": body(7)}}}
    config = small(TakeTurns, policies=policies, policy_map=dict(zip(TakeTurns().possible_agents, policies)))
    trainer = rl.Trainer(config, out=tmp_path)
    trainer.run()
    assert [it.get_text().strip() for it in trainer.plot().get_legend().get_texts()] == list(policies)
    assert any(len(it) == 7 for it in trainer.policy("b").state_dict().values() if it.ndim)
    assert set(trainer.evaluate(episodes=2)["policies"]) == set(policies)
    assert trainer.evaluate(episodes=2, against=trainer, policy="b")["episodes"] == 2


def test_an_offline_run_plots_its_loss(tmp_path):
    data = next((PROJECT / "src/steadyrl/recipes/shipped").glob("*.npz"))
    settings = {key: it for key, it in small(None).items() if key in ("report_every", "stop", "model", "numerics")}
    train({"data": str(data), "algorithm": {"name": "bc", "batch_size": 16}, **settings}, tmp_path)
    run = rl.load_run(tmp_path)
    assert run.plot().lines[0].get_ydata().tolist() == run.metrics["policies.default.loss"].dropna().tolist()
    assert "bc" in run._repr_html_()


def test_runs_and_studies_of_the_first_release_open(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "released")
    for name in ("evaluation-callbacks", "self-play"):
        run = rl.load_run(folder / name, trust_code=True)
        assert run.metrics["steps"].iloc[-1] == run.steps == run.evaluate(episodes=1)["steps"] == 96
        assert run.plot().lines and run.status in run._repr_html_()
        assert run.findings == json.loads(call("doctor", folder / name, "--json", "--trust-code").stdout)
    trials = [it.folder for it in tune.load(folder / "config-study").trials]
    assert [run.out for run in rl.load_run(folder / "config-study")] == trials
    assert rl.load_run(trials[0]).policy() and rl.load_run(folder / "config-study").plot("entropy").lines


def test_runs_in_a_store_open(tmp_path):
    url = f"memory://{tmp_path.name}/runs"
    trainers = [rl.Trainer(small(Walk, seed=seed, stop={"steps": 64}), out=f"{url}/{seed}") for seed in (0, 1)]
    assert [it.run()["steps"] for it in trainers] == [64, 64]
    run, runs = rl.load_run(f"{url}/1"), rl.load_run(url)
    assert run.evaluate(episodes=1, checkpoint=64) == trainers[1].evaluate(episodes=1)
    assert run.metrics.equals(trainers[1].metrics) and os.fspath(runs[1]) == f"{url}/1"
    assert runs.metrics["run"].tolist() == ["0", "1"] and runs.plot("entropy").lines


def test_a_killed_run_shows_what_it_has_and_users_text_stays_text(seeds, tmp_path):
    folder = shutil.copytree(seeds / "seed-0", tmp_path / HOSTILE)
    (folder / "summary.json").write_text('{"status": "running", "steps": 0}')
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 3')
    with (folder / "config.yaml").open("a") as file:
        file.write(f"env_config: {json.dumps({HOSTILE: HOSTILE, 'password': 'hunter2222'})}\n")
    with (folder / "events.jsonl").open("a") as file:
        finding = {"kind": "finding", "steps": 1, "code": "mine", "severity": "warning", "message": HOSTILE}
        file.write(json.dumps(finding | {"overrides": {}, "policy": None}) + "\n")
    run = rl.load_run(folder)
    assert (run.status, run.summary["status"], run.steps, len(run.metrics)) == ("killed", "killed", 256, 4)
    for page in (it._repr_html_() for it in (run, run.findings, rl.load_run(tmp_path))):
        assert "&lt;img" in page and "<img" not in page and "hunter2222" not in page
    ax = run.plot("entropy", label=HOSTILE)
    ax.figure.canvas.draw()  # a formula with two carets could not be drawn
    assert len(ax.get_legend().get_texts()) == 1


def test_a_video_plays_in_a_page_and_play_writes_one_without_a_display(drawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
    video = rl.load_run(drawn).video(episodes=2)
    assert brightness(video.save("two.mp4")) == pytest.approx([0, 20, 40, 60, 80] * 2, abs=4)
    assert base64.b64decode(re.search(r'base64,(.*?)"', video._repr_html_())[1]) == (tmp_path / "two.mp4").read_bytes()
    assert f"Wrote {drawn.name}.mp4" in call("play", drawn, "env_config.length=2").stdout
    assert brightness(f"{drawn.name}.mp4") == pytest.approx([0, 20, 40], abs=4)
    assert "must end in .mp4" in call("play", drawn, "--video", "a.gif").stderr


@pytest.mark.skipif(not (shutil.which("Xvfb") and shutil.which("xdotool")), reason="needs Xvfb and xdotool")
def test_play_shows_a_window_until_it_is_closed(drawn, monkeypatch):
    def watch():
        seen = set()
        try:
            wait_for(lambda: seen.add(ImageGrab.grab(xdisplay=display).getpixel((320, 240))[0]) or len(seen) > 3)
        finally:
            subprocess.run(["xdotool", "mousemove", "320", "240", "key", "Escape"], check=True)
        return seen

    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", "640x480x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor() as threads:
        try:
            monkeypatch.setenv("DISPLAY", display := f":{server.stdout.readline().strip()}")
            monkeypatch.setenv("SDL_VIDEODRIVER", "x11")
            seen = threads.submit(watch)
            result = call("play", drawn)
            assert (result.returncode, result.stderr) == (0, "") and seen.result() <= {0, 20, 40, 60, 80}
        finally:
            server.terminate()
