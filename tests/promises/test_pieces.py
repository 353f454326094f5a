"""A slow collection is made in pieces, and can be saved between them, with no change to any result."""

import numpy as np
import pytest
from support import outcome, small, summary, train
from support.envs import Walk
from support.games import TakeTurns

import steadyrl as rl
from steadyrl.collect import env_pool

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("config", "workers"),
    [
        (small(Walk, env_config={"length": 5}, policy_lag=1, model={"memory": "gru", "memory_size": 4}), 2),
        (small(TakeTurns, env_config={"moves": 5}, collect_steps=66, policies={"a": {}, "b": {}}), 0),
    ],
    ids=["lagged", "turn-based"],
)
def test_a_run_that_is_saved_in_mid_collection_ends_like_one_made_whole(tmp_path, monkeypatch, config, workers):
    config = config | {"stop": {"steps": 192}}
    with monkeypatch.context() as patch:
        patch.setattr(env_pool.PieceSizer, "first_of", lambda self, steps, *_, **__: steps)
        train(config, tmp_path / "whole")
    monkeypatch.setattr(env_pool, "PIECE_SECONDS", 0.0)
    calls = []

    def interrupt():
        calls.append(None)
        if len(calls) == 90:
            raise KeyboardInterrupt

    with rl.Trainer(config, out=tmp_path / "parts") as trainer, pytest.raises(KeyboardInterrupt):
        trainer._session.run.source.on_progress = interrupt
        trainer.run()
    assert summary(tmp_path / "parts")["steps"] == config["collect_steps"]
    with rl.Trainer.resume(tmp_path / "parts", workers=workers, env=config["env"]) as trainer:
        assert trainer._session.run.source.state()["collected"]["steps"] > 20
        trainer.run()
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_an_interrupted_collection_keeps_the_weights_that_it_began_with(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    with rl.Trainer(small(Walk), out=tmp_path) as trainer:
        run = trainer._session.run
        began_with = run.learners["default"].weights.snapshot()
        monkeypatch.setattr(run.source, "on_progress", interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        trainer.load_weights({name: tensor + 1 for name, tensor in trainer.weights().items()})
        (pending,) = run.source.state()["orders"]
        np.testing.assert_equal(pending["weights"]["default"], began_with)


def test_pieces_take_about_a_minute_and_a_quick_request_goes_whole():
    sizer, steps = env_pool.PieceSizer(), range(1000, 3000)
    assert sizer.first_of(steps, 8, whole_ticks=True) == range(1000, 1008)
    sizer.measure(8, 12.0)
    assert sizer.first_of(steps, 8, whole_ticks=True) == range(1000, 1040)
    sizer.measure(8, 240.0)
    assert [len(sizer.first_of(steps, 8, whole_ticks=it)) for it in (True, False)] == [8, 2]
    sizer.measure(200, 0.1)
    assert sizer.first_of(steps, 8, whole_ticks=True) == steps
