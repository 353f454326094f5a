"""With several agents too, neither workers nor a stop change a result, and nothing is compiled twice."""

import pytest
from support import outcome, small, train
from support.crowds import Knockout, Relay, SavedShifts, Shifts, any_legal, in_rotation

import steadyrl as rl
from steadyrl.nets import program

BOARD = {"env": "steadyrl.tasks:FiveInARow", "env_config": {"size": 4, "line": 3}}
CROWD = {"shifts": {"a": (0, 3), "b": (2, 6), "c": (1, 2)}, "spread": 4}
DQN = {"algorithm": {"name": "dqn", "learning_starts": 30, "batch_size": 8, "updates_per_step": 0.05}}
POOL = {"every": 50, "pool": 3}

CASES = {
    "turn-based, with PPO against DQN": small("tictactoe_v3", policies={"player_1": {}, "player_2": DQN}),
    "parallel, with a central critic": small("simple_spread_v4", env_config={"max_cycles": 7}, central_critic=True),
    "joining and leaving": small(Shifts, env_config=CROWD, central_critic=True),
    "an env that saves itself": small(SavedShifts, env_config=CROWD, episode_window=100),
    "dicts": small(Relay, env_config={"moves": 7}, policies={"0": {}, "1": {}}),
    "late dismissal": small(Knockout, observations={"frame_stack": 2}),
    "scripts and a function": small(**BOARD, scripted={"bot": any_legal}, policy_map=in_rotation),
    "self-play": small(**BOARD, self_play=POOL, policy_lag=1, evaluation={"every": 200, "opponent": "random"}),
    "recurrent self-play": small(
        **BOARD, self_play=POOL, model={"memory": "gru", "memory_size": 4, "sequence_length": 4}
    ),
    "self-play of PPO and DQN": small(**BOARD, self_play=POOL, policies={"black": {}, "white": DQN}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_stops_and_goes_on_with_workers_is_the_same_run(tmp_path, case):
    config = CASES[case] | {"num_envs": 5, "collect_steps": 37, "report_every": 70, "stop": {"steps": 290}}
    config |= {"episode_window": config.get("episode_window", 4)}
    train(config, tmp_path / "whole")
    train(config | {"stop": {"steps": 140}}, tmp_path / "parts")
    rl.Trainer.resume(tmp_path / "parts", {"stop.steps": 290}, workers=2).run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    assert outcome(tmp_path / "whole")["exact"]


def test_neither_a_changing_crowd_nor_a_growing_pool_compiles_anything_more(tmp_path, monkeypatch):
    """A program that met a new shape would raise, so it is enough to count those that are made."""
    made = []
    monkeypatch.setattr(program, "compile_step", lambda step, threads: made.append(step) or step)
    config = small(Shifts, env_config=CROWD, self_play={"every": 64, "pool": 50}, numerics={"compile": True})
    with rl.Trainer(config | {"stop": {"steps": 1e4}}, out=tmp_path) as trainer:
        snapshots = [trainer.train()["self_play"]["snapshots"] for _ in range(12)]
    assert snapshots == list(range(2, 14))
    assert len(made) == len(["update", "assessment", "actor", "past actor 0", "past actor 1"])
