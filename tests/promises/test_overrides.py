"""What is said to a resume is used, and a command that is only repeated changes nothing."""

import shutil

import gymnasium as gym
import pytest
from support import events, off_policy, outcome, parts, rows, small, train
from support.envs import Walk
from support.games import TakeTurns

import steadyrl as rl
from steadyrl.core.documents import Document, to_yaml
from steadyrl.core.tree import merged

SEATS = {"a": "one", "b": "two"}


class Levels(Walk):
    def __init__(self, level=0, length=10):
        super().__init__(length=length)
        self.level = level

    def reconfigure(self, level):
        assert level < 99, "there is no such level"
        self.level = level

    def step(self, action):
        return *super().step(action)[:4], {"metrics": {"level": self.level}}


def until(steps, config, **overrides):
    return rl.Config(config, {"stop.steps": steps, **{f"algorithm.{key}": it for key, it in overrides.items()}})


def rates(run, policy="default"):
    return [row["policies"][policy]["lr"] for row in rows(run)]


def pair(one, two, **settings):
    return small(TakeTurns, policies={"one": one, "two": two}, policy_map=SEATS, **settings)


@pytest.mark.parametrize(
    "config",
    [
        small(Walk, algorithm={"value_clip": None}),
        small(Walk, algorithm={"name": "P-P-O"}),
        pair({"algorithm": {"lr": 0.01}}, {"algorithm": {"lr": 0}}, algorithm={"lr": 0.5}),
        pair({"algorithm": "ppo"}, {}),
    ],
    ids=["null", "spelling", "overridden by all", "bare name"],
)
def test_a_repeated_command_changes_nothing(config, tmp_path):
    train(config, tmp_path / "whole")
    for steps in (128, 256):
        train(until(steps, config), tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_an_edit_to_a_repeated_command_applies_once_and_can_be_taken_back(tmp_path):
    config = small(Walk)
    train(until(64, config, lr=0.1), tmp_path, resume=True)
    with rl.Trainer(until(192, config, lr=0.2), out=tmp_path, resume=True) as trainer:
        trainer.train()
        trainer.set(lr=0)
    train(until(192, config, lr=0.2), tmp_path, resume=True)
    train(until(256, config, lr=0.1), tmp_path, resume=True)
    assert rates(tmp_path) == [0.1, 0.2, 0, 0.1]


def test_a_key_that_is_deleted_from_a_repeated_command_takes_its_default_again(tmp_path):
    plain = small(Walk, env_config={"length": 5})
    algorithm = {"lr": 0.1, "kl_penalty": 0.2, "kl_penalty_target": 0.5}
    extras = {"stop": {"steps": None, "custom.distance": {"below": 1e9}}, "evaluation": {"every": 64, "episodes": 1}}
    assert train(merged(plain, {"algorithm": algorithm, **extras}), tmp_path / "run")["steps"] == 128
    with rl.Trainer(until(256, plain), out=tmp_path / "run", resume=True) as trainer:
        trainer.train()
        trainer.set(lr=0)
        trainer.run()
    train(until(320, plain), tmp_path / "run", resume=True)  # the deletion applies once, and undoes no `set`
    with rl.Trainer(until(320, plain), out=tmp_path / "new") as new:
        assert rates(tmp_path / "run") == [0.1, 0.1, new.config.algorithm.lr, 0, 0]
    now, fresh = (Document.read(tmp_path / run / "config.yaml").data for run in ("run", "new"))
    assert now.pop("changes") and now == merged(fresh, {"algorithm": {"lr": 0.1}})


def test_a_deleted_section_is_turned_off_and_a_policy_falls_back_on_its_own_default(tmp_path):
    train(pair({"algorithm": {"clip": 0.9}}, {}, self_play={"pool": 2}, stop={"steps": 64}), tmp_path)
    with pytest.warns(RuntimeWarning, match="self_play"):
        train(pair({}, {}, stop={"steps": 128}), tmp_path, resume=True)
    before, after = rows(tmp_path)
    assert ("self_play" in before, "self_play" in after) == (True, False)
    assert (before["policies"]["one"]["clip"], after["policies"]["one"]["clip"]) == (0.9, 0.2)


@pytest.mark.parametrize("setting", [{"seed": 1}, {"algorithm": {"reward_scale": 2}}, {"policies": {"a": {}, "b": {}}}])
def test_deleting_what_cannot_change_is_refused(setting, tmp_path):
    train(until(64, small(TakeTurns, **setting)), tmp_path)
    for _ in range(2):
        with pytest.raises(rl.InputError, match="cannot change in a run"):
            train(small(TakeTurns), tmp_path, resume=True)


def test_a_repeated_config_that_names_other_code_gets_it_from_its_own_folder(tmp_path):
    (tmp_path / "own.py").write_text(
        "from support.envs import Walk\n\ndef make():\n    return Walk()\n\n"
        + "".join(
            f"class {name}:\n    def on_report(self, run, row):\n        return {{'{name}': 1}}\n" for name in "AB"
        )
    )
    for steps, name in [(64, "A"), (128, "A"), (192, "B")]:
        config = small("own.py:make", callbacks=[f"own.py:{name}"], stop={"steps": steps})
        (tmp_path / "config.yaml").write_text(to_yaml(config))
        train(tmp_path / "config.yaml", tmp_path / "run", resume=True)
    assert [row["custom"].keys() & set("AB") for row in rows(tmp_path / "run")] == [{"A"}, {"A"}, {"B"}]
    assert [list(event["changes"]) for event in events(tmp_path / "run", "config_changed")] == [["callbacks"]]


def test_an_edit_at_the_top_level_leaves_a_policys_own_value_alone(tmp_path):
    config = pair({}, {"algorithm": {"lr": 0}})
    for steps, lr in [(64, 0.1), (128, 0.2), (192, 0)]:
        train(until(steps, config, lr=lr), tmp_path, resume=True)
    assert (rates(tmp_path, "one"), rates(tmp_path, "two")) == ([0.1, 0.2, 0], [0, 0, 0])


@pytest.mark.parametrize(("key", "other"), [("algorithm.lr", 0.3), ("policies.one.algorithm.lr", 0.9)])
def test_a_change_from_before_a_kill_does_not_undo_a_later_one(key, other, tmp_path):
    with rl.Trainer(pair({}, {}, algorithm={"lr": 0.1}, checkpoint={"every": 128}), out=tmp_path / "run") as trainer:
        for _ in range(3):
            trainer.train()
        trainer.set(lr=0.9, clip=0.5)
        shutil.copytree(tmp_path / "run", killed := tmp_path / "killed")
    rl.Trainer.resume(killed, {key: 0.3}).run()
    assert (rates(killed, "one"), rates(killed, "two")[-1]) == ([0.1, 0.1, 0.3, 0.3], other)
    assert rows(killed)[-1]["policies"]["one"]["clip"] == 0.5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("level", [1, 2])
def test_an_env_setting_given_to_resume_replaces_a_live_change_that_failed(level, tmp_path):
    config = small(Levels, env_config={"level": 1}, episode_window=4, resources={"max_faults": 2})
    with rl.Trainer(config, out=tmp_path) as trainer:
        trainer.train()
        with pytest.raises(rl.InputError, match=r"env_config\.length .*reconfigure"):
            trainer.set({"env_config.length": 3})
        trainer.set({"env_config.level": 99})
        with pytest.raises(rl.RunError, match="no such level"):
            trainer.run()
    rl.Trainer.resume(tmp_path, {"env_config.level": level}).run()
    assert rows(tmp_path)[-1]["custom"]["level"] == level


def test_a_switch_can_be_turned_off_though_the_run_recorded_its_settings(tmp_path):
    train(off_policy("dqn", Walk, algorithm={"replay": {"prioritized": True}}), tmp_path)
    overrides = {"algorithm.replay.prioritized": False, "stop.steps": 320}
    with pytest.raises(rl.InputError, match="priority_floor would have no effect"):
        rl.Trainer.resume(tmp_path, overrides | {"algorithm.replay.priority_floor": 0.1})
    rl.Trainer.resume(tmp_path, overrides).run()
    assert events(tmp_path, "config_changed")[0]["changes"]["algorithm.replay.prioritized"] is False


def test_what_would_throw_away_settings_or_the_optimisers_state_is_refused(tmp_path):
    train(small(Walk, algorithm={"optimizer": "torch.optim:RMSprop"}), tmp_path)
    for overrides in ({"algorithm": "ppo"}, {"algorithm.optimizer": "adam"}):
        with pytest.raises(rl.InputError, match=r"cannot change in a run.*initial_weights"):
            rl.Trainer.resume(tmp_path, overrides)


def test_code_that_is_given_again_goes_only_to_the_policies_that_had_some(tmp_path):
    def encoder(input_size):
        return parts.Noisy(input_size)

    train(pair({"model": {"encoder": encoder}}, {}), tmp_path)
    assert rl.Trainer.resume(tmp_path, {"stop.steps": 320}, code={"model.encoder": encoder}).run()["exact"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_envs_that_start_afresh_start_where_the_curriculum_stands(tmp_path):
    train(small(Levels, env_config={"level": {"schedule": [[0, 1], [64, 5]]}}, episode_window=4), tmp_path)
    rl.Trainer.resume(tmp_path, {"num_envs": 8, "stop.steps": 384}).run()
    assert rows(tmp_path)[-1]["custom"]["level"] == 5


def test_a_repeated_config_gives_the_env_its_tuples_again(tmp_path):
    def make(shape):
        assert shape == (2, 3)
        return Walk()

    for steps in (64, 128):
        assert train(until(steps, small(make, env_config={"shape": (2, 3)})), tmp_path, resume=True)["exact"]


def test_a_wrapper_whose_statistics_no_checkpoint_has_is_named(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"NormalizeObservation .*observations\.normalize"):
        rl.Trainer(small(lambda: gym.wrappers.NormalizeObservation(Walk())), out=tmp_path).close()
