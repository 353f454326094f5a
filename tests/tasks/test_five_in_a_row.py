import numpy as np
import pettingzoo
import pytest

from steadyrl.core.errors import InputError
from steadyrl.tasks import FiveInARow


def has_a_line(stones, length):
    turned = [stones, stones.T]
    diagonals = [it.diagonal(k) for it in (stones, stones[::-1]) for k in range(-len(stones), len(stones))]
    return any("1" * length in "".join(map(str, line)) for line in [*turned[0], *turned[1], *diagonals])


@pytest.mark.parametrize(("size", "line"), [(5, 5), (7, 5), (6, 3)])
def test_a_game_ends_when_a_search_of_the_whole_board_finds_a_line(size, line):
    env, generator = FiveInARow(size, line), np.random.default_rng(0)
    for _ in range(10):
        env.reset()
        for agent in env.agent_iter():
            obs, reward, over, _, _ = env.last()
            assert env.observation_space(agent).contains(obs)
            own, others = (has_a_line(obs["observation"][..., side], line) for side in (0, 1))
            assert (reward, over) == (own - others, own or others or not obs["action_mask"].any())
            env.step(None if over else generator.choice(obs["action_mask"].nonzero()[0]))


def test_three_in_a_row_is_pettingzoos_tic_tac_toe():
    ours, theirs, generator = FiveInARow(3, 3), pettingzoo.make("aec", "classic/tictactoe-v3"), np.random.default_rng(0)
    for _ in range(30):
        ours.reset()
        theirs.reset()
        for _, _ in zip(ours.agent_iter(), theirs.agent_iter(), strict=True):
            (obs, reward, over, _, _), (same_obs, *same) = ours.last(), theirs.last()
            assert [reward, over] == same[:2]
            assert np.array_equal(obs["observation"], same_obs["observation"])
            action = None if over else generator.choice(obs["action_mask"].nonzero()[0])
            ours.step(action)
            theirs.step(action)


def test_a_taken_point_and_a_board_too_small_to_win_on_are_refused():
    env = FiveInARow(5)
    env.step(6)
    assert env.render().splitlines()[1] == ". X . . ."
    with pytest.raises(ValueError, match="white played 6, which is not an empty point"):
        env.step(6)
    with pytest.raises(InputError, match=r"env_config\.size is 4"):
        FiveInARow(4)
