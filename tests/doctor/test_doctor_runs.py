import json
import shlex

import pytest
from support import PROJECT, events, outcome, rows, small, train
from support.faults import Model
from typer.testing import CliRunner

import steadyrl as rl
from steadyrl.cli import app
from steadyrl.core.documents import parse_overrides
from steadyrl.extend import Finding

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TARGET = "support.faults:Target"
QUICK = {"collect_steps": 256, "report_every": 512, "stop": {"steps": 1024}, "algorithm": {"minibatch_size": 256}}
OUTLIERS = {"spoil": [0, 1, 300], "every": 100}
OWN_CHECK = """
from steadyrl.extend import Finding

def short_episodes(chart):
    if (began := chart.since("length_mean", lambda length: length < 20)) is not None:
        yield Finding("short_episodes", f"Episodes last {chart.last('length_mean'):g} steps.", began=began)
"""


def quick(**settings):
    return small(TARGET, **(QUICK | settings))


def run_command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def codes(findings):
    return [finding["code"] for finding in findings]


def pasted(finding):
    return parse_overrides(shlex.split(finding["message"].partition("Try: ")[2]))


def test_a_saturated_deviation_is_named_before_any_update_and_the_pasted_remedy_frees_it(tmp_path):
    short = {"numerics": {"compile": False, "threads": 1}, "collect_steps": 64, "report_every": 64, "stop.steps": 128}
    config = rl.Config(PROJECT / "examples" / "ppo-three-networks.yaml", short)
    train(config, tmp_path / "dead")
    finding = run_command("doctor", tmp_path / "dead", "--json")[0]
    assert (finding["code"], finding["steps"]) == ("dead_parameters", 0)
    assert "deviation" in finding["message"]
    assert "log_std.0, log_std.2, log_std.4" in finding["message"]
    assert "dead_parameters" not in codes(train(rl.Config(config, pasted(finding)), tmp_path / "mended")["findings"])
    entropies = [{it["policies"]["default"]["entropy"] for it in rows(tmp_path / run)} for run in ("dead", "mended")]
    assert list(map(len, entropies)) == [1, 2]


@pytest.mark.parametrize(("fault", "layers"), [("zero head", None), ("detached", "value"), ("dead units", "mean.0")])
def test_layers_without_a_gradient_are_named(fault, layers, tmp_path):
    config = quick(stop={"steps": 4096}, collect_steps=4096, num_envs=32)
    config |= {"model": {"custom": Model, "config": {"fault": fault}}}
    found = [it["message"].partition(",")[0] for it in train(config, tmp_path)["findings"]]
    assert found == ([f"No gradient reaches {layers}"] if layers else [])


def test_an_initial_value_for_no_parameter_is_refused(tmp_path):
    with pytest.raises(rl.InputError, match=r"Did you mean model\.log_std"):
        train(small(TARGET, model={"initial_values": {"model.logstd": 1}}), tmp_path)


@pytest.mark.parametrize(
    ("settings", "code", "evidence"),
    [
        ({"env_config": OUTLIERS}, "observation_outliers", "obs[1] reached 300"),
        ({"env_config": {"gain": 1e5}, "observations": {"normalize": False}}, "observation_scale", "obs[2] is usually"),
    ],
)
def test_the_pasted_remedy_removes_the_finding(settings, code, evidence, tmp_path):
    (finding,) = train(config := quick(**settings), tmp_path / "faulty")["findings"]
    assert finding["code"] == code
    assert evidence in finding["message"]
    assert train(rl.Config(config, pasted(finding)), tmp_path / "mended")["findings"] == []


@pytest.mark.parametrize(
    ("env_config", "code", "evidence"),
    [
        (
            {"space": 1, "spoil": [77, 2, 1.5]},
            "observation_out_of_space",
            "component 2 was 1.5, and its bounds are [-1, 1]",
        ),
        ({"habit": "reuses its array"}, "reused_observation", "rewrote the array of obs"),
        ({"habit": "drops its seed"}, "nondeterministic_env", "ignores its seed"),
    ],
)
def test_a_fault_of_the_env_is_told_once_in_training_and_by_check_env(env_config, code, evidence, tmp_path):
    train(quick(env_config=env_config), tmp_path)
    (finding,) = events(tmp_path, "finding")
    assert finding["code"] == code
    assert evidence in finding["message"]
    assert [it["message"] for it in run_command("doctor", tmp_path, "--json")] == [finding["message"]]
    assert codes(run_command("check-env", tmp_path / "config.yaml", "--json")) == [code, "env_speed"]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("seed=1", []),
        ("env_config.habit=seeds itself", ["nondeterministic_env"]),
        ("env_config.length=0", ["endless_episodes"]),
        ("env_config={spoil: [0, reward, nan], every: 1}", ["non_finite"]),
        ("env_config={gain: 1000}", []),
    ],
)
def test_check_env_finds_what_only_a_trial_shows(setting, expected):
    assert codes(run_command("check-env", TARGET, "num_envs=2", setting, "--json")) == [*expected, "env_speed"]


def test_check_env_tries_the_model():
    found = run_command("check-env", PROJECT / "examples" / "ppo-three-networks.yaml", "--json")
    assert codes(found) == ["dead_parameters", "env_speed"]


def test_check_env_shows_an_env_s_own_error():
    (finding,) = run_command("check-env", TARGET, "env_config.spoil=[1, 9, 0]", "--json", status=1)
    assert finding["code"] == "env_error"
    assert "IndexError" in finding["message"]


def test_monitoring_changes_no_weight(tmp_path):
    model = {"custom": Model, "config": {"fault": "dropout"}}
    config = quick(stop={"steps": 6144}, collect_steps=2048, num_envs=32, env_config=OUTLIERS) | {"model": model}
    watched, alone = (train(config | {"doctor": {"enabled": on}}, tmp_path / str(on)) for on in (True, False))
    assert watched["policies"] == alone["policies"]
    assert (codes(watched["findings"])[:1], alone["findings"]) == (["observation_outliers"], [])


def test_evidence_and_findings_are_the_same_with_workers_and_across_a_resume(tmp_path):
    config = quick(env_config={"spoil": [0, 1, 300], "every": 10, "length": 10}, collect_steps=100, algorithm={})
    whole = train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 700}}, tmp_path / "parts")
    parts = rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 1024}, workers=2).run()
    assert outcome(tmp_path / "whole") == outcome(tmp_path / "parts")
    assert whole["findings"] == parts["findings"] != []


def test_findings_are_printed_as_they_come_and_again_at_the_end(tmp_path, capsys):
    train(quick(env_config=OUTLIERS), tmp_path, verbose=True)
    live, closing = capsys.readouterr().out.split("What the doctor found")
    assert live.count("warning: observation_outliers") == closing.count("warning: observation_outliers") == 1


def test_a_code_can_be_ignored(tmp_path):
    assert train(quick(env_config=OUTLIERS, doctor={"ignore": ["observation_outliers"]}), tmp_path)["findings"] == []
    with pytest.raises(rl.InputError, match="Did you mean kl_spike"):
        rl.Config(quick(doctor={"ignore": ["kl_spikes"]}))


def test_a_check_of_one_s_own_gives_the_same_live_and_afterwards(tmp_path):
    (tmp_path / "mine.py").write_text(OWN_CHECK)
    check = f"{tmp_path / 'mine.py'}:short_episodes"
    live = train(small(TARGET, doctor={"checks": [check]}), tmp_path / "with")["findings"]
    train(small(TARGET), tmp_path / "without")
    assert live == run_command("doctor", tmp_path / "without", "--check", check, "--json")
    assert live == run_command("doctor", tmp_path / "with", "--json")
    assert [it["message"] for it in live] == ["Episodes last 10 steps. It began by step 64."]


def test_a_check_that_raises_does_not_end_the_run(tmp_path):
    ending = train(small(TARGET, doctor={"checks": [lambda chart: Finding("x", str(1 / 0))]}), tmp_path)
    assert (ending["status"], codes(ending["findings"])) == ("finished", ["check_failed"])


def test_two_runs_are_told_apart(tmp_path):
    train(small(TARGET), tmp_path / "a")
    train(small(TARGET, changes=[{"steps": 128, "set": {"algorithm.lr": 0.001}}]), tmp_path / "b")
    told = {it["code"]: it["message"] for it in run_command("doctor", tmp_path / "a", tmp_path / "b", "--json")}
    assert told["settings_differ"].startswith("changes: null against")
    assert told["runs_part"].startswith("They are equal up to step 128, and part by step 192")
    assert "step 128: Set algorithm.lr = 0.001" in told["runs_part"]
    assert "equal in all 4 shared reports" in run_command("doctor", tmp_path / "a", tmp_path / "a")
