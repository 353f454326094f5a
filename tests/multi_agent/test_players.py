"""Who plays: scripts, random players, a function for `policy_map`, and policies with algorithms of their own."""

import random

import numpy as np
import pytest
from gymnasium import spaces
from support import outcome, rows, same_bits, small, train
from support.crowds import OneRound, RockPaperScissors
from support.probes import one_hot

import steadyrl as rl
from steadyrl.tasks import FiveInARow

OFF_POLICY = {"learning_starts": 64, "batch_size": 16, "updates_per_step": 0.05}


def mostly_rock(obs, rng):
    return rng.choice(3, p=[0.5, 0.3, 0.2])


def paper(obs):
    return 1


def test_a_policy_learns_the_best_answer_to_a_script(tmp_path):
    algorithm = {"name": "dqn", "loss": "squared", "epsilon": 1, "n_step": 1, "lr": [[0, 0.02], [6000, 0]]}
    algorithm |= {"batch_size": 512, "updates_per_step": 0.02, "learning_starts": 500}
    config = small(RockPaperScissors, scripted={"bot": mostly_rock}, policy_map={"left": "learner", "right": "bot"})
    config |= {"algorithm": algorithm, "num_envs": 50, "collect_steps": 500, "report_every": 6000}
    train(config | {"stop": {"steps": 6000}, "episode_window": 6000}, tmp_path)
    policy, row = rl.load_policy(tmp_path), rows(tmp_path)[-1]
    assert [policy.value([0], mask=one_hot(it, 3)) for it in range(3)] == pytest.approx([-0.1, 0.3, -0.2], abs=0.06)
    assert row["scripted"]["bot"]["return_mean"] == -row["policies"]["learner"]["return_mean"]
    assert row["scripted"]["bot"]["win_rate"] == row["policies"]["learner"]["loss_rate"]


def test_a_frozen_opponent_keeps_its_bits_while_the_other_learns_to_beat_it(tmp_path):
    config = small(RockPaperScissors, policies={"left": {}, "right": {}}, algorithm={"lr": 0.03}, stop={"steps": 1e4})
    with rl.Trainer(config, out=tmp_path) as trainer:
        for _ in range(4):
            trainer.train()
        trainer.freeze("right")
        frozen = trainer.weights("right")
        for _ in range(15):
            trainer.train()
        assert same_bits(trainer.weights("right"), frozen)
    right = rl.load_policy(tmp_path, "right", seed=0)
    shares = np.bincount([right.act([0], sample=True) for _ in range(300)], minlength=3)
    assert rl.load_policy(tmp_path, "left").act([0]) == np.argmax(np.roll(shares, 1) - np.roll(shares, -1))


@pytest.mark.parametrize("name", ["dqn", "rainbow", "apex", "sac"])
def test_ppo_plays_another_algorithm_and_neither_makes_an_illegal_move(tmp_path, name):
    """The task raises on one."""
    white = {"algorithm": {"name": name, **OFF_POLICY}, "model": {"hidden": [8]}}
    config = small(FiveInARow, env_config={"size": 3, "line": 3}, policies={"black": {}, "white": white})
    policies = train(config | {"evaluation": {"every": 256, "episodes": 2}}, tmp_path)["policies"]
    assert policies["white"]["updates"] == int(0.05 * (256 - 64))
    assert policies["black"]["updates"] >= 8
    assert rl.load_policy(tmp_path, "white").act({"observation": np.zeros((3, 3, 2))}, mask=one_hot(7, 9)) == 7


class Everything(OneRound):
    taken = []  # noqa: RUF012

    def action_space(self, agent):
        reach = spaces.Box(np.float32([2, -np.inf]), np.float32([4, np.inf]))
        return spaces.Dict({"pick": spaces.Discrete(4, start=-1), "reach": reach})

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {agent: {"action_mask": np.int8([1, 0, 1, 1])} for agent in self.agents}

    def pay(self, left, right):
        assert self.action_space("right").contains(right)
        self.taken.append([right["pick"], *right["reach"]])
        return {}


def test_the_random_player_is_uniform_over_what_is_legal(tmp_path):
    config = small(Everything, policy_map={"left": "default", "right": "random"}, num_envs=64, collect_steps=1024)
    train(config | {"algorithm": {"epochs": 1}}, tmp_path)
    pick, bounded, free = np.array(Everything.taken).T
    assert np.bincount(pick.astype(int) + 1) / 1024 == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.05)
    assert [bounded.mean(), bounded.std(), free.mean(), free.std()] == pytest.approx([3, 3**-0.5, 0, 1], abs=0.1)


def test_a_script_is_called_on_its_own_turns_with_what_it_asks_for(tmp_path):
    def first_empty(obs, mask, agent):
        own, others = obs["observation"].sum((0, 1))
        assert (agent, others - own, mask.tolist()) == ("white", 1, obs["action_mask"].tolist())
        calls.append(agent)
        return mask.argmax()

    calls = []
    config = small(FiveInARow, env_config={"size": 9}, num_envs=4, collect_steps=32, stop={"steps": 32})
    train(config | {"scripted": {"bot": first_empty}, "policy_map": {"black": "default", "white": "bot"}}, tmp_path)
    assert len(calls) == 16


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        (lambda obs: 99, rl.InputError, r"scripted.bot gave white 99. Return one of Discrete\(9\)"),
        (lambda obs: None, rl.InputError, "scripted.bot gave white None"),
        (lambda obs, mask: mask.argmin(), rl.InputError, "which is masked"),
        (lambda obs: 1 / 0, rl.RunError, "(?s)scripted.bot failed as white.*ZeroDivisionError"),
    ],
)
def test_a_script_that_goes_wrong_is_named(tmp_path, script, error, message):
    config = small(FiveInARow, env_config={"size": 3, "line": 3}, scripted={"bot": script})
    with pytest.raises(error, match=message):
        train(config | {"policy_map": {"black": "default", "white": "bot"}}, tmp_path)


def test_a_function_seats_each_episode(tmp_path):
    class Noting(RockPaperScissors):
        def pay(self, left, right):
            played.append((left, right))
            return super().pay(left, right)

    def seats(agent, episode):
        return "paper" if (agent == "left") == (episode % 3 == 0) else "default"

    played = []
    train(small(Noting, scripted={"paper": paper}, policy_map=seats), tmp_path)
    assert {pair[episode % 3 != 0] for episode, pair in enumerate(played)} == {1}
    assert {pair[episode % 3 == 0] for episode, pair in enumerate(played)} == {0, 1, 2}


def test_functions_in_files_travel_with_the_run(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def rock(obs):\n    return 0\n\n"
        "def seats(agent, episode):\n    return 'rock' if (agent == 'left') == episode % 2 else 'default'\n"
    )
    file = tmp_path / "mine.py"
    config = small(RockPaperScissors, scripted={"rock": f"{file}:rock"}, policy_map=f"{file}:seats")
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 128}}, tmp_path / "parts")
    file.unlink()
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 256}).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    result = rl.evaluate(tmp_path / "parts")
    assert result["scripted"]["rock"]["return_mean"] == -result["policies"]["default"]["return_mean"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy_map": {"left": "a"}}, "gives right no policy"),
        ({"policy_map": {"*": "a", "middle": "a"}}, "middle, which matches no agent"),
        ({"policy_map": {"*": "random"}}, "nothing would learn"),
        ({"policy_map": {"*": "a"}, "policies": {"a": {}, "b": {}}}, "policies.b plays no agent"),
        ({"policy_map": lambda agent, episode: "defualt"}, "Did you mean default"),
        ({"policy_map": lambda agent: "default"}, r"is called with \(agent, episode number\)"),
        ({"policy_map": lambda agent, episode: random.choice(["default", "random"])}, "gave two answers"),
        ({"policy_map": lambda agent, episode: "b" if episode == 300 else "default"}, "'b' in episode 300"),
        ({"policy_map": lambda agent, episode: "default", "self_play": True}, "cannot be a function"),
        ({"scripted": {"a": paper}, "policies": {"a": {}}}, "has the name of a policy"),
        ({"scripted": {"a": 3}}, "scripted.a is 3, which is no function"),
        ({"teams": ["left", "*"], "self_play": True}, "puts left in 2 teams"),
        ({"self_play": True, "policy_map": {"left": "a", "right": "random"}}, "needs two or more agents"),
        ({"self_play": {"pol": 3}}, "Did you mean pool"),
        ({"stop": {"self_play.rating": 100}}, "self_play is off"),
        ({"evaluation": {"every": 64, "opponent": "randon"}}, "Did you mean random"),
        ({"evaluation": {"every": 64, "policy": "default"}}, "no effect without evaluation.opponent"),
    ],
)
def test_a_mistake_in_the_seating_is_explained(tmp_path, settings, message):
    with pytest.raises(rl.InputError, match=message):
        train(small(RockPaperScissors, stop={"steps": 320}, algorithm={"epochs": 1}) | settings, tmp_path)
