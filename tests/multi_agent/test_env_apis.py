"""Turn-based, parallel and dict-style envs: who acts when, and whose reward is whose."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from support import rows, small, train
from support.crowds import Knockout, OnlyRightSees, Relay, Shifts, WithState
from support.games import TakeTurns
from support.probes import one_hot

import steadyrl as rl
from steadyrl.core.envs import ONGOING, TERMINATED, TRUNCATED
from steadyrl.core.spaces import GLOBAL_STATE
from steadyrl.learning.learner import Learner


def one_env(env, names, steps, collect_steps=4, **settings):
    config = {
        "num_envs": 1,
        "collect_steps": collect_steps,
        "stop": {"steps": steps},
        "algorithm": {"minibatch_size": 2},
    }
    return small(env, policies={name: {} for name in names}, **config | settings)


def scores(run, key="return_mean"):
    return {name: policy[key] for name, policy in rows(run)[-1]["policies"].items()}


def test_the_losers_only_move_is_terminal_and_carries_the_loss(tmp_path, transitions):
    train(one_env(TakeTurns, "ab", 3, 3, env_config={"moves": 3}), tmp_path)
    returns, (first, second) = scores(tmp_path), transitions
    assert sorted(returns.values()) == [-1, 1]
    assert [(reward, end) for _, reward, _, end in first] == [(0, ONGOING), (returns["a"], TERMINATED)]
    assert [(reward, end) for _, reward, _, end in second] == [(returns["b"], TERMINATED)]
    assert scores(tmp_path, "win_rate") == {name: float(it > 0) for name, it in returns.items()}
    assert scores(tmp_path, "loss_rate") == {name: float(it < 0) for name, it in returns.items()}


def test_the_games_under_a_multi_episode_wrapper_are_one_episode(tmp_path, transitions):
    twice = [{"MultiEpisodeEnv": {"num_episodes": 2}}]
    train(one_env(TakeTurns, "ab", 4, wrappers=twice), tmp_path)
    returns, (first, second) = scores(tmp_path), transitions
    assert (rows(tmp_path)[-1]["episodes"], rows(tmp_path)[-1]["length_mean"]) == (1, 4)
    for name, own in (("a", first), ("b", second)):
        assert [(abs(reward), end) for _, reward, _, end in own] == [(1, ONGOING), (1, TERMINATED)]
        assert sum(reward for _, reward, _, _ in own) == returns[name]
    assert returns["a"] == -returns["b"]


@pytest.mark.parametrize("silent", [False, True])
def test_an_agent_may_leave_at_the_end_of_a_collection(tmp_path, transitions, silent):
    shifts = {"a": (0, 8), "b": (0, 12)}
    train(one_env(Shifts, "ab", 16, 8, env_config={"shifts": shifts, "silent": silent}), tmp_path)
    assert scores(tmp_path) == {"a": 8, "b": 12}
    assert rows(tmp_path)[-1]["return_mean"] == 10
    first, _ = transitions
    assert [end for *_, end in first] == [ONGOING] * 7 + [TERMINATED] + [ONGOING] * 4


def test_agents_may_join_late_and_each_keeps_its_own_metrics(tmp_path, transitions):
    train(one_env(Shifts, "abc", 8, env_config={"shifts": {"a": (0, 3), "b": (2, 8), "c": (5, 6)}}), tmp_path)
    assert scores(tmp_path) == {"a": 3, "b": 6, "c": 1}
    assert scores(tmp_path, "custom") == {"a": {"left_at": 3}, "b": {"left_at": 8}, "c": {"left_at": 6}}
    assert [[np.argmax(obs) for obs, *_ in own] for own in transitions] == [[0, 1, 2], [2, 3, 4, 5, 6, 7], [5]]


def test_each_agent_is_valued_up_to_its_own_end(tmp_path):
    algorithm = {"gamma": 0.9, "lr": [[0, 0.02], [2000, 0]], "minibatch_size": 250, "epochs": 10, "gae_lambda": 1}
    config = small(Shifts, policies={"short": {}, "long": {}}, num_envs=50, collect_steps=250, algorithm=algorithm)
    train(config | {"stop": {"steps": 2000}}, tmp_path)
    values = [rl.load_policy(tmp_path, name).value(one_hot(0, 6)) for name in ("short", "long")]
    assert values == pytest.approx([1.9, 4.0951], abs=0.03)


@pytest.mark.parametrize("removes", [True, False])
def test_a_dead_agent_is_paid_until_it_is_selected(tmp_path, transitions, removes):
    train(one_env(Knockout, "abc", 8, env_config={"removes": removes}), tmp_path)
    assert scores(tmp_path) == {"a": 107, "b": 7, "c": 5}
    assert rows(tmp_path)[-1]["length_mean"] == 7
    a, _, c = transitions
    assert a == [(0, 3, 3, ONGOING), (3, 102, 5, ONGOING), (5, 2, 7, TERMINATED)]
    assert c == [(2, 3, 5, TERMINATED)]


def test_a_time_limit_truncates_those_who_wait_but_not_one_who_is_already_dead(tmp_path, transitions):
    train(one_env(Knockout, "abc", 4, max_episode_steps=4), tmp_path)
    assert [own[-1] for own in transitions] == [(3, 1, 4, TRUNCATED), (1, 3, 4, TRUNCATED), (2, 2, 4, TERMINATED)]


@pytest.mark.parametrize(("flag", "end"), [("terminated", TERMINATED), ("truncated", TRUNCATED)])
def test_a_dict_env_may_take_turns_idle_and_differ_in_its_spaces(tmp_path, transitions, flag, end):
    train(one_env(Relay, "01", 4, env_config={"flag": flag}), tmp_path)
    assert scores(tmp_path) == {"0": 4, "1": 2}
    assert (rows(tmp_path)[-1]["length_mean"], rows(tmp_path)[-1]["custom"]) == (4, {"moves": 4})
    first, second = transitions
    assert [(obs, reward, how) for obs, reward, _, how in first] == [(0, 2, ONGOING), (2, 2, end)]
    assert second == [([1, 1], 1, [3, 3], ONGOING), ([3, 3], 0, [4, 4], end)]


def test_a_real_turn_based_game_scores_as_in_pettingzoos_own_loop(tmp_path):
    train(small("tictactoe_v3", policies={"player_1": {}, "player_2": {}}), tmp_path)
    env, returns, moves = pettingzoo.make("aec", "classic/tictactoe-v3"), {}, 0
    policies = {agent: rl.load_policy(tmp_path, agent) for agent in env.possible_agents}
    env.reset()
    for agent in env.agent_iter():
        obs, returns[agent], terminated, _, _ = env.last()
        env.step(None if terminated else policies[agent].act(obs))
        moves += not terminated
    result = rl.evaluate(tmp_path, episodes=1)
    assert {name: own["return_mean"] for name, own in result["policies"].items()} == returns
    assert result["length_mean"] == moves


def test_real_agents_whose_spaces_differ_need_policies_of_their_own(tmp_path):
    config = small("simple_tag_v4", env_config={"max_cycles": 5}, stop={"steps": 64})
    with pytest.raises(rl.InputError, match="adversary_0 and agent_0 share the policy default, but their spaces"):
        train(config, tmp_path)
    train(config | {"policy_map": {"adversary_*": "hunters", "agent_0": "prey"}}, tmp_path)
    assert [rl.load_policy(tmp_path, it).observation_space.shape for it in ("hunters", "prey")] == [(16,), (14,)]
    result = rl.evaluate(tmp_path, against="random", episodes=2)
    assert list(result["policies"]) == ["hunters", "prey"]


class Unannounced(Shifts):
    def __init__(self):
        super().__init__({"a": (0, 4), "b": (2, 4)})
        self.possible_agents = ["a"]


class LateMask(Shifts):
    def step(self, actions):
        *others, infos = super().step(actions)
        return *others, {agent: {"action_mask": np.int8([1, 0])} for agent in infos}


class NeverMovesOn(Knockout):
    def step(self, action):
        if action is not None:
            super().step(action)


@pytest.mark.parametrize(
    ("env", "message"),
    [(Unannounced, "agent 'b' that it did not announce"), (LateMask, "none at its reset"), (NeverMovesOn, "c again")],
)
def test_an_env_that_breaks_its_api_is_told_how(tmp_path, env, message):
    with pytest.raises(rl.InputError, match=message):
        train(small(env), tmp_path)


@pytest.mark.parametrize(("env", "state"), [(WithState, lambda it: [it, 0, 0]), (OnlyRightSees, lambda it: [0, it])])
def test_a_central_critic_sees_what_the_actor_does_without(tmp_path, env, state):
    algorithm = {"lr": [[0, 0.02], [640, 0]], "epochs": 5, "minibatch_size": 128}
    train(small(env, central_critic=True, algorithm=algorithm, stop={"steps": 640}), tmp_path)
    policy = rl.load_policy(tmp_path)
    assert [policy.value([0], global_state=state(sign)) for sign in (-1, 1)] == pytest.approx([-1, 1], abs=0.1)
    assert policy.observation_space == spaces.Box(-1, 1, (1,), np.float32)
    assert policy.act([0]) in (0, 1)
    with pytest.raises(rl.InputError, match="global_state="):
        policy.value([0])


def test_in_a_turn_based_env_the_global_state_is_current_and_blank_for_those_who_left(tmp_path, monkeypatch):
    rollouts = []
    monkeypatch.setattr(Learner, "learn", lambda self, rollout, steps, live: rollouts.append(rollout))
    train(one_env(Knockout, "abc", 7, 7, central_critic=True), tmp_path)
    states = rollouts[0].obs[GLOBAL_STATE].reshape(-1, 3, 8)
    assert states.argmax(-1)[:3].tolist() == [[0, 0, 0], [3, 3, 3], [5, 5, 0]]
    assert states.sum(-1)[2].tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (small("CartPole-v1"), "needs an env with several agents"),
        (small(WithState, model={"shared": True}), "no critic reads"),
        ({"env": WithState, "algorithm": "dqn"}, "no critic reads"),
        (small(WithState, model={"actor_keys": ["obs", GLOBAL_STATE]}), "only critics get"),
    ],
)
def test_a_central_critic_that_cannot_work_is_refused(tmp_path, config, message):
    with pytest.raises(rl.InputError, match=message):
        train(config | {"central_critic": True}, tmp_path)
