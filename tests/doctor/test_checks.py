"""Each check on rows written by hand: one history that shows its fault, and a near one that does not."""

import pytest
from support import PROJECT

from steadyrl.doctor.findings import CODES, UPDATE, Finding, as_event, ranked
from steadyrl.doctor.settings import DoctorSettings

ROWS = 12
ALGORITHM = {"batch_size": 64, "learning_starts": 0, "guards": True, "target_kl": None}
CONFIG = {"num_envs": 4, "episode_window": 20, "algorithm": ALGORITHM}
HEALTH = {"reward_min": -1.0, "reward_max": 0.5, "reward_size": 0.5, "terminations": 3, "continuous": 2}
STEADY = {"updates": 5000, "lr": 1e-3, "gamma": 0.9, "episodes": 500, "entropy": [1 - row / 100 for row in range(ROWS)]}


def findings(health=(), source=(), **figures):
    runner = DoctorSettings().runner(CONFIG | dict(source))
    for row in range(ROWS):
        own = {name: it[row] if isinstance(it, list) else it for name, it in (STEADY | figures).items()}
        own["health"] = HEALTH | dict(health)
        runner.add_row({"steps": 2000 * (row + 1), "policies": {"default": own}})
    return runner.examine()


def jump(before, after, row=6):
    return [before] * row + [after] * (ROWS - row)


def at_bound(share):
    return {"at_bound": {"action[1]": {"share": share, "low": -0.1, "high": 0.1}}}


RISING, FALLING = [2.0**row for row in range(ROWS)], [10.0**-row for row in range(ROWS)]
LEARNED = {"return_mean": [0, 0, 50, 100, 100, 100, *[10] * 6], "return_std": 5}
CASES = [
    ("std_collapse", {"log_std_mean": jump(-1, -8)}, {"log_std_mean": jump(-1, -8, 11)}),
    ("entropy_frozen", {"entropy": 7.0}, {"entropy": 7.0, "lr": 0}),
    ("action_saturation", {"health": at_bound(0.9)}, {"health": at_bound(0.35)}),
    (
        "entropy_target",
        {"temperature": RISING, "entropy": 1.3, "entropy_target": 2.6, "lr": 0},
        {"temperature": RISING, "entropy": -6.01, "entropy_target": -6, "lr": 0},
    ),
    ("entropy_target", {"temperature": FALLING, "entropy_target": -50}, {"temperature": FALLING, "entropy_target": 0}),
    ("kl_spike", {"kl_max": jump(0.02, 4)}, {"kl_max": jump(0.02, 0.3)}),
    ("gradient_explosion", {"grad_norm": jump(2, 5000)}, {"grad_norm": RISING}),
    ("value_divergence", {"q_mean": jump(5, -60)}, {"q_mean": jump(5, -60), "gamma": 0.99}),
    ("value_divergence", {"q_mean": jump(5, 60)}, {"q_mean": jump(5, 60), "curiosity_bonus_max": 3}),
    (
        "no_reward_signal",
        {"health": {"reward_max": -1.0, "terminations": 0}},
        {"health": {"reward_max": -1.0, "terminations": 9}},
    ),
    ("reward_scale", {"health": {"reward_size": 1e5}}, {"health": {"reward_size": 100}}),
    ("low_update_ratio", {"updates_per_step": 0.01}, {"updates_per_step": 0.02}),
    ("low_update_ratio", {"updates": 6, "epochs": 1}, {"updates": 24, "epochs": 1}),
    ("performance_collapse", LEARNED, LEARNED | {"return_std": 100}),
    ("endless_episodes", {"episodes": 0}, {"episodes": 1}),
]


@pytest.mark.parametrize(("code", "faulty", "healthy"), CASES)
def test_a_fault_is_named_and_its_healthy_twin_is_not(code, faulty, healthy):
    assert [finding["code"] for finding in findings(**faulty)] == [code]
    assert findings(**healthy) == []


def test_actions_on_a_bound_are_a_note_until_the_means_run_away():
    severities = [findings(at_bound(0.9), logit_size_max=mean)[0]["severity"] for mean in (4, 40)]
    assert severities == ["note", "warning"]


def test_a_blow_up_says_when_it_began_and_which_signal_moved_first():
    found = findings(log_std_min=jump(-1, -5, 4), grad_norm=jump(1, 50, 5), kl_max=jump(0.02, 9))
    assert [(it["code"], it["began"]) for it in found] == [("kl_spike", 14_000)]
    assert (
        "first signal to move was the least log standard deviation, from -1 to -5 by step 10,000" in found[0]["message"]
    )
    assert found[0]["message"].endswith("Try: algorithm.lr=0.0003 algorithm.target_kl=0.05")


def test_causes_come_before_their_symptoms():
    expected = [
        Finding("observation_outliers", "", began=900),
        Finding("gradient_explosion", "", began=100),
        Finding("kl_spike", "", began=200),
        Finding("non_finite", "", began=200, severity="error", subject=UPDATE),
        Finding("reused_observation", "", severity="note"),
    ]
    assert ranked(map(as_event, reversed(expected))) == list(map(as_event, expected))


def test_a_remedy_is_for_the_policy_at_fault():
    told = as_event(Finding("mine", "Bad.", overrides={"algorithm.lr": 0.1, "env_config.x": [1, 2]}), "red")
    assert told["message"] == "In policy red: Bad. Try: policies.red.algorithm.lr=0.1 'env_config.x=[1, 2]'"


def test_every_code_has_an_entry_in_the_docs():
    page = (PROJECT / "docs" / "doctor.md").read_text()
    assert [code for code in CODES if f"| `{code}` |" not in page] == []


@pytest.mark.parametrize(
    ("source", "remedies"),
    [
        ({}, ["max_episode_steps"]),
        ({"data": {"share": 0.5}}, ["max_episode_steps"]),
        ({"listen": {"port": 0}}, ["send /end"]),
        ({"data": {"share": 1.0}}, []),
    ],
)
def test_endless_episodes_have_the_remedy_that_suits_the_source(source, remedies):
    for finding, remedy in zip(findings(source=source, episodes=0), remedies, strict=True):
        assert finding["code"] == "endless_episodes" and remedy in finding["message"]
