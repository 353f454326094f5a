import json

import pytest
from support import script
from support.commands import call
from support.stored_runs import write_run, write_seeds

from steadyrl.runs import lock


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "runs"


def listed(*arguments):
    return {it["name"]: it for it in json.loads(call("ls", "--json", *arguments).stdout)}


def test_each_has_its_status_score_and_the_settings_that_set_it_apart(runs):
    write_run(runs / "alive", {10: 1, 20: 2.5}, "running", algorithm={"lr": 0.5})
    write_run(runs / "dead", {10: 1}, "running")
    write_run(runs / "deep" / "er", {10: None}, "failed", env="Pendulum-v1", num_envs=3)
    write_seeds(runs / "five", [1, 2, 3, 4, 100])
    with (runs / "alive" / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 30, "ret')
    with lock.acquire(runs / "alive"):
        found = listed()
    assert {name: (it["kind"], it["status"], it["steps"], it["score"]) for name, it in found.items()} == {
        "runs/alive": ("run", "running", 20, 2.5),
        "runs/dead": ("run", "killed", 10, 1),
        "runs/deep/er": ("run", "failed", 10, None),
        "runs/five": ("seeds", "finished", 1000, 3),
    }
    assert found["runs/alive"]["settings"] == {"env": "CartPole-v1", "algorithm.lr": 0.5}
    assert found["runs/deep/er"]["settings"] == {"env": "Pendulum-v1"}
    assert [it["settings"] for it in found["runs/five"]["runs"]] == [{"seed": seed} for seed in range(5)]
    assert "runs/five/seed-4" in call("ls", "runs/five").stdout


def test_a_study_has_the_score_of_its_best_trial(runs):
    (runs / "study").mkdir(parents=True)
    header = {"format_version": 1, "metric": "loss", "mode": "min", "seeds_per_config": 1}
    (runs / "study" / "study.json").write_text(json.dumps(header))
    rows = [{"trial": n, "point": n, "report": {"loss": 3 - n}, "status": "done"} for n in range(2)]
    (runs / "study" / "trials.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    study = listed()["runs/study"]
    assert (study["kind"], study["status"], study["score"]) == ("study", "finished", 2)


@pytest.mark.parametrize("content", [b"\xff\x00{[\n", b"[1]\n"])
@pytest.mark.parametrize("name", ["run.json", "summary.json", "config.yaml", "metrics.jsonl", "../seeds.json"])
def test_a_damaged_run_hides_no_other(runs, name, content):
    write_run(runs / "good", {10: 7})
    (write_seeds(runs / "bad", [1, 2]) / "seed-0" / name).write_bytes(content)
    found = listed()
    assert (found["runs/good"]["score"], found["runs/bad"]["status"]) == (7, "damaged")


def test_users_text_holds_no_control_codes_and_no_secrets(runs):
    write_run(runs / "a\x1b[2J\n", {10: 1}, env_config={"title\x9b": "\x1b]0;x\x07\u202e", "password": "hunter2-a"})
    write_run(runs / "b", {10: 1}, "\x1b[31m", env_config={"password": "hunter2-b"})
    failed = write_run(runs / "c", {10: 1}, env_config={"password": "hunter2-c"})
    (failed / "summary.json").write_text('{"status": "failed", "reason": "hunter2-c was refused"}')
    shown = call("ls").stdout
    assert len(shown.splitlines()) == 4 and shown.replace("\n", "").isprintable() and r"\x1b]0;x" in shown
    assert "hunter2" not in shown + call("ls", "--json").stdout


def test_listing_and_comparing_import_no_torch(runs):
    write_seeds(runs / "a", [1, 2])
    commands = "[app([it, 'runs'], standalone_mode=False) for it in ('ls', 'compare')]"
    done = script(
        f"import sys\nfrom steadyrl.cli import app\n{commands}\nassert 'torch' not in sys.modules", runs.parent
    )
    assert done.returncode == 0 and "runs/a" in done.stdout, done.stderr
