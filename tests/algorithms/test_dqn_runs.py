import functools

import numpy as np
import pytest
from gymnasium import spaces
from support import events, outcome, rows, summary, train
from support.envs import AnySpaces, Catch

import steadyrl as rl
from steadyrl.core.errors import InputError
from steadyrl.core.tree import merged


def config_for(name, env="CartPole-v1", **settings):
    config = {
        "env": env,
        "num_envs": 7,
        "collect_steps": 100,
        "report_every": 100,
        "stop": {"steps": 1000},
        "algorithm": {"name": name, "learning_starts": 200, "updates_per_step": 0.035, "batch_size": 16}
        | {"target_sync_every": 130, "replay": {"capacity": 300}},
        "model": {"hidden": [16]},
        "numerics": {"compile": False, "threads": 1},
    }
    return merged(config, settings)


def test_workers_and_a_resume_change_nothing_in_an_eager_run_with_stacked_frames(tmp_path):
    config = config_for("apex", algorithm={"average_over": 5}, observations={"frame_stack": 2})
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 500}}, tmp_path / "broken", workers=2)
    rl.Trainer.resume(tmp_path / "broken", {"stop.steps": 1000}, workers=7).run()
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert summary(tmp_path / "broken")["exact"] and not events(tmp_path / "broken", "eager")
    assert summary(tmp_path / "broken")["policies"]["default"]["updates"] == 28


def test_atari_resumes_exactly_in_another_process(tmp_path):
    pytest.importorskip("ale_py")
    config = config_for("apex", "ALE/Pong-v5", env_config={"frame_size": 24}, num_envs=2, stop={"steps": 800})
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 600}}, tmp_path / "broken")
    rl.Trainer.resume(tmp_path / "broken", {"stop.steps": 800}, workers=1).run()
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("compiled", [False, True])
def test_the_saved_policy_is_the_running_average_of_the_weights(tmp_path, compiled):
    algorithm = {"updates_per_step": 0.01, "learning_starts": 0, "lr": 0.05, "dueling": False, "average_over": 4}
    config = config_for("dqn", algorithm=algorithm, model={"hidden": []}, observations={"normalize": False})
    with rl.Trainer(merged(config, {"numerics": {"compile": compiled}}), out=tmp_path) as trainer:
        average = trainer.weights()
        for updates in range(1, 7):
            assert trainer.train()["policies"]["default"]["updates"] == updates
            average = {name: 0.75 * average[name] + 0.25 * now for name, now in trainer.weights().items()}
    (weight, bias), observation = (it.numpy() for it in average.values()), np.float32([0.1, -0.5, 0.05, 1])
    assert rl.load_policy(tmp_path).value(observation) == pytest.approx((weight @ observation + bias).max(), abs=1e-6)


def test_envs_are_played_by_the_average(tmp_path):
    eager_to_learn = {"epsilon": 0.3, "lr": 0.01, "updates_per_step": 0.2, "target_sync_every": 20}

    def lengths(name, **algorithm):
        train(config_for("dqn", algorithm=eager_to_learn | algorithm), tmp_path / name)
        return [row["length_mean"] for row in rows(tmp_path / name)]

    assert lengths("hardly moving", average_over=10**9) == lengths("still", lr=0) != lengths("learning")


def test_a_schedule_goes_on_from_where_the_run_stopped(tmp_path):
    train(config_for("dqn", algorithm={"epsilon": [[0, 1], [1000, 0]]}, stop={"steps": 600}), tmp_path)
    rl.Trainer.resume(tmp_path, {"stop.steps": 700}).run()
    assert [row["policies"]["default"]["epsilon"] for row in rows(tmp_path)[-2:]] == [0.4, 0.3]


@pytest.mark.parametrize("num_envs", [1, 39])
def test_the_ratio_is_printed_and_counted_whatever_the_number_of_envs(tmp_path, capsys, num_envs):
    config = config_for("dqn", num_envs=num_envs, report_every=200, stop={"steps": 400})
    train(config, tmp_path, verbose=True)
    assert "0.035 updates per step × batch 16 = 0.56 samples trained" in " ".join("".join(capsys.readouterr()).split())
    before, after = (row["policies"]["default"] for row in rows(tmp_path))
    assert (before["updates"], before["counted_updates_per_step"], after["updates"]) == (0, 0, 7)
    assert [after["counted_updates_per_step"], after["counted_samples_per_step"]] == pytest.approx([0.035, 0.56])
    assert after["q_max"] > after["q_mean"] and after["td_error"] > 0


def test_a_soft_sync_that_comes_seldom_is_pointed_out(tmp_path, capsys):
    train(config_for("dqn", algorithm={"tau": 0.005}, stop={"steps": 100}), tmp_path, verbose=True)
    assert "targets move by only 0.005 every 130 steps" in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize("cause", ["left out", "damaged"])
def test_a_resume_without_replay_says_so_and_refills_first(tmp_path, cause):
    train(config_for("dqn", algorithm={"replay": {"save": cause != "left out"}}, stop={"steps": 400}), tmp_path)
    for path in tmp_path.glob("checkpoints/segments/*/arrays-*"):
        path.write_bytes(b"")
    with pytest.warns(RuntimeWarning, match=f"{cause}.* refills for 200 steps"):
        assert not rl.Trainer.resume(tmp_path, {"stop.steps": 800}).run()["exact"]
    assert [row["policies"]["default"]["updates"] for row in rows(tmp_path)] == [0, 0, 3, 7, 7, 7, 10, 14]


def test_a_resume_may_change_the_number_of_envs(tmp_path):
    train(config_for("apex", stop={"steps": 400}), tmp_path)
    with pytest.warns(RuntimeWarning, match="num_envs"):
        ending = rl.Trainer.resume(tmp_path, {"stop.steps": 600, "num_envs": 3}).run()
    assert ending["policies"]["default"]["updates"] == 14


class PaysItsNumber(AnySpaces):
    def __init__(self, env_index):
        super().__init__(spaces.Discrete(2), spaces.Discrete(2))
        self.number = env_index

    def step(self, action):
        return 0, self.number, True, False, {}


def test_apex_is_scored_on_the_third_of_its_envs_that_explores_least(tmp_path):
    config = config_for("apex", PaysItsNumber, num_envs=6, collect_steps=60, stop={"steps": 120})
    assert train(config, tmp_path)["return_mean"] == 4.5


@pytest.mark.parametrize(
    "observation_space",
    [
        spaces.Discrete(3, start=5),
        spaces.MultiBinary([2, 3, 2]),
        spaces.Box(-1, 1, (), np.float64),
        spaces.Dict(image=Catch().observation_space, rest=spaces.Tuple([spaces.MultiDiscrete([[2, 3], [4, 5]])])),
    ],
    ids=lambda space: type(space).__name__,
)
@pytest.mark.parametrize("frame_stack", [1, 3])
def test_every_observation_space_trains_with_offset_actions(tmp_path, observation_space, frame_stack):
    actions = spaces.Discrete(3, start=-1)
    env = functools.partial(AnySpaces, observation_space, actions)
    ending = train(config_for("rainbow", env, observations={"frame_stack": frame_stack}, stop={"steps": 300}), tmp_path)
    assert ending["policies"]["default"]["updates"] == 3
    assert rl.load_policy(tmp_path).act(observation_space.sample()) in actions


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"replay": {"capacity": 10**12}}, r"algorithm.replay.capacity .* needs [\d,.]+ GB"),
        ({"replay": {"capacity": 50}}, "algorithm.replay.capacity .* Raise it to 100"),
        ({"atoms": 11}, "algorithm.atoms would have no effect"),
        ({"replay": {"priority_exponent": 1}}, "algorithm.replay.priority_exponent would have no effect"),
        ({"distributional": True, "support": [1, 1]}, "algorithm.support must be"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_written(tmp_path, algorithm, message):
    with pytest.raises(InputError, match=message):
        rl.Trainer(config_for("dqn", algorithm=algorithm), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
